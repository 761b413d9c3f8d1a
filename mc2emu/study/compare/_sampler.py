"""Measures the error of a call on a sample of rows, with the emulator's own bits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache

import numpy as np

from mc2emu._memory import require_memory
from mc2emu.calls._call import Call
from mc2emu.calls._workload import Workload, generated
from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import PLAIN_DTYPES, Array, contiguous, kernel_input
from mc2emu.formats._format import Encoding, Format
from mc2emu.formats._noise import rounding_seed
from mc2emu.formats._rows import as_rows, take_rows
from mc2emu.formats._tensor import QuantizedTensor, Spec, Tensor, decoded
from mc2emu.npu._cube import Cube
from mc2emu.npu._matmul import Matmul
from mc2emu.npu._operands import accumulation_of, values_of
from mc2emu.npu._weights import Weights
from mc2emu.reference._checks import reference_for
from mc2emu.study._measures import Errors, measure
from mc2emu.study.compare._replay import replayed_sums
from mc2emu.study.compare._user_data import UserData

# The longest row to generate; a longer one has the same error.
_WIDEST = 1 << 16
# For each element of the sample: itself, its payload and a rank's result, each at most float32.
_SAMPLE_BYTES = 3 * 4


class Sampler:
    """Up to `rows` rows of each rank's data: the user's, or else generated.

    A rank's sample is multiplied once, whatever the number of ranks, algorithms and formats.
    """

    def __init__(self, data: UserData, problems: Sequence[Workload], rows: int, seed: int) -> None:
        available = data.lengths.get("m") or max(x.sizes.get("m", rows) for x in problems)
        self._given, self._kind, self._seed = data.tensors, data.kind, seed
        self._rows, self._checked_bytes = min(rows, available), 0
        self._known: dict[object, Errors] = {}
        self._operand = cache(self._sampled)
        self._product = cache(self._multiplied)
        self._gather_errors = cache(self._multiplied_after_gather)
        self._total = lru_cache(1)(self._summed)
        self._arguments = lru_cache(1)(lambda x: x.sample(self._rows, seed, self._given))

    @np.errstate(all="ignore")
    def errors(self, problem: Workload, call: Call) -> Errors:
        """Measure against float64 arithmetic on the unquantized values."""
        if (arguments := self._arguments(problem)) is None:
            return self._replayed(problem, call)
        bound, operator = call.request.arguments, problem.operator
        names = (operator.options & bound.keys()) - {"algorithm", *arguments[0]}
        options = {name: bound[name] for name in names}
        if (key := (problem, *sorted(options.items(), key=str))) not in self._known:
            options["machine"] = call.request.target.named_machine
            reference = reference_for(operator.name, arguments, options)
            values = [decoded(call.main_result(x)) for x in reference.results()]
            self._known[key] = measure(values, reference.exact())
        return self._known[key]

    def _replayed(self, problem: Workload, call: Call) -> Errors:
        """Replay one turn's collective. Any RMS norm after it is left out."""
        turn, row = call.turn, problem.row_size(problem.operator)
        rows, k, n = problem.sizes.values()
        rows, width = self._rows if self._given else min(rows, self._rows), problem.sizes[row]
        width = width if self._given or k else min(width, _WIDEST)
        need = _SAMPLE_BYTES * self._rows * width * turn.ranks
        if need > self._checked_bytes:  # a later call finds the sample in memory already
            require_memory(need, f"error_rows {self._rows} on {turn.ranks} ranks")
            self._checked_bytes = need
        if row == "k":
            out = call.outputs(0)[0].encoding
            return self._gather_errors((rows, k, n), turn.ranks, turn.payload, turn.scale_rule, out)
        # The seeds that `run` uses. A fused operator's sample is rounded as its first turn.
        seeds = [rounding_seed(self._seed, rank, *[0] * bool(k)) for rank in range(turn.ranks)]
        k = None if "input" in self._given else k
        values = self._values(turn.ranks, rows, k, width)
        payloads = [
            convert(contiguous(x), turn.payload, turn.scale_rule, seed)
            for x, seed in zip(values, seeds, strict=True)
        ]
        if not turn.contract.reduces:
            return measure(map(values_of, payloads), (x.astype(np.float64) for x in values))
        sampled = replace(turn, shape=values[0].shape, lanes_by_rows=False)
        sums = replayed_sums(sampled, payloads, seeds[0])
        return measure(sums, [self._total(turn.ranks, rows, k, width)] * len(sums))

    def _values(self, ranks: int, rows: int, k: int | None, width: int) -> list[Array]:
        """Return what each rank contributes: its tensor, or with a `k` its product."""
        if k is None:
            return [_plain(self._operand(rank, width))[:rows] for rank in range(ranks)]
        return [self._product(rank, k, width)[:rows] for rank in range(ranks)]

    def _summed(self, ranks: int, rows: int, k: int | None, width: int) -> Array:
        total = np.zeros((), np.float64)
        for x in self._values(ranks, rows, k, width):
            total = total + values_of(x)
        return total

    def _sampled(self, rank: int, width: int) -> Tensor:
        """Return rows of what a rank sends, or of its a."""
        tensors = self._given.get("input") or self._given.get("a")
        if tensors is None:
            return generated(Spec((self._rows, width), self._kind), self._seed, rank)
        x = as_rows(tensors[rank])
        count, rng = x.shape[0], np.random.default_rng(self._seed)
        rows = rng.choice(count, min(count, self._rows), replace=False)
        return take_rows(x, np.sort(rows))

    def _weights(self, rank: int, k: int, n: int) -> Tensor:
        if "b" in self._given:
            return self._given["b"][rank]
        require_memory(12 * k * n, f"weights of shape {(k, n)}")
        shape = (n, k) if isinstance(self._kind, Format) else (k, n)
        return generated(Spec(shape, self._kind), self._seed, rank, stream=1)

    def _multiplied(self, rank: int, k: int, n: int) -> Array:
        a = self._operand(rank, k)
        return kernel_input(Matmul(a, self._weights(rank, k, n), {}).cube.multiply(a), "a product")

    def _multiplied_after_gather(
        self, shape: tuple[int, int, int], ranks: int, payload: Encoding, rule: str, out: np.dtype
    ) -> Errors:
        """Multiply a sample of all ranks' rows by rank 0's weights. The algorithm has no effect."""
        rows, k, n = shape
        held = [_plain(self._operand(rank, k))[:rows] for rank in range(ranks)]
        step = math.ceil(len(held[0]) * ranks / self._rows)
        parts = [values_of(x[-rank * len(x) % step :: step]) for rank, x in enumerate(held)]
        a = sent = np.concatenate(parts)
        if payload != self._kind:
            payloads = (
                convert(contiguous(x), payload, rule, rounding_seed(self._seed, rank, 0))
                for rank, x in enumerate(parts)
            )
            sent = np.concatenate(list(map(values_of, payloads)))
        b = self._weights(0, k, n)
        weights = values_of(b).T if isinstance(self._kind, Format) else values_of(b)
        cube = Cube(Weights(weights), None, accumulation_of(self._kind, self._kind, {}))
        product = convert(kernel_input(cube.multiply(sent), "a product"), out)
        return measure([product], [a.astype(np.float64) @ weights])


def _plain(x: Tensor) -> Array:
    """Decode a tensor, unless the kernels read its dtype: a float32 copy would take more memory."""
    return values_of(x) if isinstance(x, QuantizedTensor) or x.dtype not in PLAIN_DTYPES else x
