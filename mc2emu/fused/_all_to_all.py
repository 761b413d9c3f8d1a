"""An even all-to-all before or after a matmul, which swaps the sharding of rows and of columns.

A turn covers some rows of the matmul, and sends one block of their columns to each rank.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Self

import numpy as np

from mc2emu.collectives._collective import Collective
from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import FLOAT32, Array, contiguous
from mc2emu.formats._rows import take_rows
from mc2emu.formats._tensor import QuantizedTensor, Tensor, as_tensor
from mc2emu.fused._call import Fused
from mc2emu.fused._jobs import Job, Rows, index_of
from mc2emu.fused._matmul_reduce import PRODUCTS_IN_FLIGHT
from mc2emu.fused._work import Device, Operands, Work
from mc2emu.tiling._structs import Mc2Msg
from mc2emu.tiling._turns import Problem


class _FusedAllToAll(Fused):
    def following(self, msg: Mc2Msg) -> Self:
        if (call := super().following(msg)).debug_mode:
            raise ValueError(
                f"msg.debug_mode is {msg.debug_mode}, but {self.op} has no debug modes"
            )
        return call

    def footprint(self) -> int:
        problem, kept = self.problem, 4 * self.problem.k if self.sends_a else 0
        return problem.m * (problem.n * (self.out.itemsize + 4) + kept)

    def _exchange(self, turn: int, rows: Rows, after: tuple[str, int]) -> Job:
        lengths = (sum(map(len, rows)),) * self.problem.ranks**2
        return Job("exchange", turn, rows, (after,), replace(self.turn, lengths=lengths))

    def _msg_fields(self) -> dict[str, int]:
        return {}

    @classmethod
    def _turn(cls, problem: Problem, given: dict[str, Any]) -> Collective:
        if problem.width % problem.ranks:
            raise ValueError(
                f"each rank takes an equal share of {'k' if cls.sends_a else 'n'}, but "
                f"{problem.ranks} ranks do not divide {problem.width}"
            )
        return replace(super()._turn(problem, given), shape=(problem.width // problem.ranks,))


class MatmulAllToAll(_FusedAllToAll):
    """Rank r gets the r-th block of columns of every rank's product."""

    def start(self, operands: Operands, device: Device) -> Work:
        return _MatmulAllToAllWork(self, operands, device)

    def _jobs(self, turns: list[Rows], rank: int) -> list[Job]:
        jobs: list[Job] = []
        for turn, rows in enumerate(turns):
            multiply = Job("multiply", turn, rows, (("exchange", turn - PRODUCTS_IN_FLIGHT),))
            jobs += multiply, self._exchange(turn, rows, ("multiply", turn))
        return jobs


class AllToAllMatmul(_FusedAllToAll):
    """Rank r multiplies the r-th block of rows of every rank's a, laid side by side."""

    sends_a = True

    @classmethod
    def as_multiplied(cls, a: Tensor, ranks: int) -> Tensor:
        if isinstance(a := as_tensor(a), QuantizedTensor):
            raise ValueError("a must be an array, not a QuantizedTensor; comm_format quantizes it")
        if a.ndim != 2:
            raise ValueError(f"a must be 2-D, got shape {a.shape}")
        if len(a) % ranks:
            raise ValueError(
                f"each rank takes an equal share, but {ranks} ranks do not divide a's {len(a)} rows"
            )
        return contiguous(a).reshape(len(a) // ranks, ranks * a.shape[1])

    @classmethod
    def as_given(cls, a: Tensor, ranks: int) -> Tensor:
        if isinstance(a, QuantizedTensor) or a.shape[1] % ranks:
            raise ValueError(f"a must be an array with k divisible by {ranks} ranks, got {a.shape}")
        return a.reshape(len(a) * ranks, a.shape[1] // ranks)

    def start(self, operands: Operands, device: Device) -> Work:
        return _AllToAllMatmulWork(self, operands, device)

    def _jobs(self, turns: list[Rows], rank: int) -> list[Job]:
        jobs: list[Job] = []
        for turn, rows in enumerate(turns):
            exchange = self._exchange(turn, rows, ("multiply", turn - PRODUCTS_IN_FLIGHT))
            jobs += exchange, Job("multiply", turn, rows, (("exchange", turn),))
        return jobs


class _MatmulAllToAllWork(Work):
    def __init__(self, call: Fused, operands: Operands, device: Device) -> None:
        self._call = call
        ranks, m, [width] = call.problem.ranks, call.problem.m, call.turn.shape
        super().__init__(operands.matmul, device, (ranks * m, width), call.out)
        self._by_source = self._result.reshape(ranks, m, width)

    def do(self, job: Job) -> None:
        call, rows = self._call, index_of(job.rows)
        shape = call.problem.ranks, sum(map(len, job.rows)), *call.turn.shape
        if job.call is None:
            dtype = FLOAT32 if call.converts else call.out
            product = self._product(take_rows(self._matmul.a, rows), rows, dtype)
            blocks = np.concatenate(np.split(product, shape[0], axis=1))
            self._in_flight[job.turn] = self._payload(blocks, call.turn, job.turn)
        else:
            got = _values(self._device.communicate(job.call, self._in_flight.pop(job.turn)))
            self._by_source[:, rows] = convert(got, call.out).reshape(shape)

    def result(self) -> Array:
        return self._result


class _AllToAllMatmulWork(Work):
    def __init__(self, call: Fused, operands: Operands, device: Device) -> None:
        self._call, problem, a = call, call.problem, np.asarray(operands.matmul.a)
        super().__init__(operands.matmul, device, (problem.m, problem.n), call.out)
        self._by_target = a.reshape(problem.ranks, problem.m, *call.turn.shape)
        self._gathered = np.empty_like(a) if call.keeps_gathered else None

    def do(self, job: Job) -> None:
        call, rows = self._call, index_of(job.rows)
        if job.call is None:
            self._result[rows] = self._product(self._in_flight.pop(job.turn), rows, call.out)
            return
        own = self._payload(np.concatenate(self._by_target[:, rows]), job.call, job.turn)
        got = _values(self._device.communicate(job.call, own))
        self._in_flight[job.turn] = joined = np.hstack(np.split(got, call.problem.ranks))
        if self._gathered is not None:
            self._gathered[rows] = convert(joined, self._gathered.dtype)

    def result(self) -> Array | tuple[Array, Array]:
        return self._result if self._gathered is None else (self._result, self._gathered)


def _values(x: Tensor) -> Array:
    return x.dequantize() if isinstance(x, QuantizedTensor) else x
