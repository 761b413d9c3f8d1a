"""Measures the error of a call on a sample of rows, with the emulator's own bits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from mc2emu._memory import require_memory
from mc2emu.collectives._collective import Collective
from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import Array, kernel_input
from mc2emu.formats._format import Encoding, Format
from mc2emu.formats._rows import as_rows, take_rows
from mc2emu.formats._tensor import Tensor
from mc2emu.fused._call import Fused
from mc2emu.npu._matmul import Matmul
from mc2emu.npu._operands import values_of
from mc2emu.runtime._communicator import perform
from mc2emu.runtime._spawn import spawn
from mc2emu.study._inputs import Generated
from mc2emu.study._measures import Errors, measure
from mc2emu.study.compare._user_data import UserData

# Of a generated row; a longer one has the same error.
_WIDEST = 1 << 16


class Sampler:
    """Up to `rows` rows of each rank's data: the user's, or else generated.

    A rank's sample is multiplied once, whatever the number of ranks, algorithms and formats.
    """

    def __init__(self, data: UserData, rows: int, seed: int) -> None:
        self._given, self._kind, self._rows, self._seed = data.tensors, data.kind, rows, seed
        self._operand = cache(self._sampled)
        self._product = cache(self._multiplied)
        self._gather_errors = cache(self._multiplied_after_gather)

    def errors(self, call: Collective | Fused) -> Errors:
        """Measure against float64 sums of the unquantized values. An RMS norm is left out."""
        if isinstance(call, Collective):
            *leading, width = call.largest_shapes[0]
            rows, turn = math.prod(leading), call
        else:
            rows, width, turn = call.problem.m, call.problem.width, call.turn
        rows = self._rows if self._given else min(rows, self._rows)
        width = width if self._given or isinstance(call, Fused) else min(width, _WIDEST)
        require_memory(
            16 * self._rows * width * turn.ranks, f"error_rows {self._rows} on {turn.ranks} ranks"
        )

        if isinstance(call, Fused) and call.sends_a:
            shape = rows, call.problem.k, call.problem.n
            return self._gather_errors(shape, turn.ranks, turn.payload, turn.scale_rule, call.out)
        if isinstance(call, Fused) and "input" not in self._given:
            values = [self._product(r, call.problem.k, width)[:rows] for r in range(turn.ranks)]
        else:
            values = [values_of(self._operand(r, width))[:rows] for r in range(turn.ranks)]
        return _errors(turn, values)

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
        """All ranks' rows, thinned out, meet rank 0's weights. No algorithm changes a gather."""
        rows, k, n = shape
        a = np.concatenate([values_of(self._operand(rank, k))[:rows] for rank in range(ranks)])
        a = np.ascontiguousarray(a[:: math.ceil(len(a) / self._rows)])
        b = self._weights(0, k, n)
        weights = values_of(b).T if isinstance(self._kind, Format) else values_of(b)
        sent = a if str(payload) == str(self._kind) else values_of(convert(a, payload, rule))
        return measure([convert(sent @ weights, out)], [(a @ weights).astype(np.float64)])


@np.errstate(all="ignore")
def _errors(call: Collective, values: Sequence[Array]) -> Errors:
    payloads = [convert(x, call.payload, call.scale_rule) for x in values]
    if not call.contract.reduces:
        return measure(list(map(values_of, payloads)), [x.astype(np.float64) for x in values])
    call = replace(call, shape=values[0].shape, lanes_by_rows=False)
    results = spawn(lambda comm: perform(comm, call, payloads[comm.rank])[1], call.ranks)
    total = sum(values, np.zeros((), np.float64))
    if call.contract.scatters:
        return measure([np.concatenate(results)], [total])
    distinct = results[:1] if call.algorithm.gathers else results
    return measure(distinct, [total] * len(distinct))
