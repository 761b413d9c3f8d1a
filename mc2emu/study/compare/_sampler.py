"""Measures the error of a call on a sample of rows, with the emulator's own bits."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache, lru_cache

import numpy as np

from mc2emu._memory import require_memory
from mc2emu.collectives._collective import Collective
from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import PLAIN_DTYPES, Array, contiguous, kernel_input
from mc2emu.formats._format import Encoding, Format
from mc2emu.formats._rows import as_rows, take_rows
from mc2emu.formats._tensor import QuantizedTensor, Tensor
from mc2emu.fused._call import Fused
from mc2emu.npu._cube import Cube
from mc2emu.npu._matmul import Matmul
from mc2emu.npu._operands import accumulation_of, values_of
from mc2emu.npu._weights import Weights
from mc2emu.study._inputs import Generated, rounding_seed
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

    def __init__(self, data: UserData, rows: int, seed: int) -> None:
        self._given, self._kind, self._rows, self._seed = data.tensors, data.kind, rows, seed
        self._checked_bytes = 0
        self._operand = cache(self._sampled)
        self._product = cache(self._multiplied)
        self._gather_errors = cache(self._multiplied_after_gather)
        self._total = lru_cache(1)(self._summed)

    @np.errstate(all="ignore")
    def errors(self, call: Collective | Fused) -> Errors:
        """Measure against float64 sums of the unquantized values. An RMS norm is left out."""
        if isinstance(call, Collective):
            *leading, width = call.largest_shapes[0]
            rows, turn = math.prod(leading), call
        else:
            rows, width, turn = call.problem.m, call.problem.width, call.turn
        rows = self._rows if self._given else min(rows, self._rows)
        width = width if self._given or isinstance(call, Fused) else min(width, _WIDEST)
        need = _SAMPLE_BYTES * self._rows * width * turn.ranks
        if need > self._checked_bytes:  # a later call finds the sample in memory already
            require_memory(need, f"error_rows {self._rows} on {turn.ranks} ranks")
            self._checked_bytes = need

        if isinstance(call, Fused) and call.sends_a:
            shape = rows, call.problem.k, call.problem.n
            return self._gather_errors(shape, turn.ranks, turn.payload, turn.scale_rule, call.out)
        k = call.problem.k if isinstance(call, Fused) and "input" not in self._given else None
        values = self._values(turn.ranks, rows, k, width)
        # The seeds that `run` uses. A fused operator's sample is rounded as its first turn.
        stream = (0,) if isinstance(call, Fused) else ()
        seeds = [rounding_seed(self._seed, rank, *stream) for rank in range(turn.ranks)]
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
            return Generated((self._rows, width), self._kind, self._seed).read(rank, 0)[rank]
        x = as_rows(tensors[rank])
        count = x.shape[0]
        rows = np.random.default_rng(self._seed).choice(
            count, min(count, self._rows), replace=False
        )
        return take_rows(x, np.sort(rows))

    def _weights(self, rank: int, k: int, n: int) -> Tensor:
        if "b" in self._given:
            return self._given["b"][rank]
        require_memory(12 * k * n, f"weights of shape {(k, n)}")
        shape = (n, k) if isinstance(self._kind, Format) else (k, n)
        return Generated(shape, self._kind, self._seed, stream=1).read(rank, 0)[rank]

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
        return measure([convert(cube.multiply(sent), out)], [a.astype(np.float64) @ weights])


def _plain(x: Tensor) -> Array:
    """Decode a tensor, unless the kernels read its dtype: a float32 copy would take more memory."""
    return values_of(x) if isinstance(x, QuantizedTensor) or x.dtype not in PLAIN_DTYPES else x
