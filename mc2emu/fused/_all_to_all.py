"""An even all-to-all before or after a matmul, which swaps the sharding of rows and of columns.

A turn covers some rows of the matmul, and sends one block of their columns to each rank.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Self

import numpy as np

from mc2emu.calls._call import Arguments, Device, Rule, Work
from mc2emu.calls._jobs import Job, Key, Rows, behind, index_of
from mc2emu.collectives._collective import Collective
from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import BFLOAT16, FLOAT32, Array, contiguous
from mc2emu.formats._format import Format
from mc2emu.formats._rows import take_rows
from mc2emu.formats._tensor import Spec, decoded
from mc2emu.fused._call import Factors, Fused
from mc2emu.fused._matmul_reduce import PRODUCTS_IN_FLIGHT
from mc2emu.fused._work import FusedWork
from mc2emu.machines._chips import Chip, chip_of
from mc2emu.tiling._structs import Mc2Msg
from mc2emu.tiling._turns import MessageError, Problem


class _FusedAllToAll(Fused):
    def following(self, msg: Mc2Msg) -> Self:
        if (call := super().following(msg)).debug_mode:
            raise MessageError(
                f"msg.debug_mode is {msg.debug_mode}, but {self.op} has no debug modes"
            )
        return call

    def footprint(self) -> int:
        problem, kept = self.problem, 4 * self.problem.k if self.sends_a else 0
        return problem.m * (problem.n * (self.out.itemsize + 4) + kept)

    def runs_in_aiv(self, chip: Chip) -> bool:
        return chip.aiv_all_to_all

    def _rules(self) -> Iterator[Rule]:
        yield from super()._rules()
        a, bias = self.matmul.a, self.request.arguments.get("bias")
        wanted = FLOAT32 if a == BFLOAT16 else a
        chip = chip_of(self.machine)
        if bias and chip and not chip.any_bias and bias.encoding != wanted:
            yield "bias", f"takes a {wanted} bias with {a} operands", bias.encoding

    def _exchange(self, turn: int, rows: Rows, after: tuple[Key, ...]) -> Job:
        lengths = (sum(map(len, rows)),) * self.problem.ranks**2
        return self._transfer("exchange", turn, rows, after, replace(self.turn, lengths=lengths))

    def _msg_fields(self) -> dict[str, int]:
        return {"prepare_position": 1}  # the server takes an all-to-all only from the kernel

    @classmethod
    def _turn(cls, problem: Problem, options: Arguments) -> Collective:
        width = _share(problem.width, "k" if cls.sends_a else "n", problem.ranks)
        return replace(super()._turn(problem, options), shape=(width,))


class MatmulAllToAll(_FusedAllToAll):
    """Rank r gets the r-th block of columns of every rank's product."""

    def outputs(self, rank: int) -> tuple[Spec, ...]:
        return (Spec((self.ranks * self.problem.m, *self.turn.shape), self.out),)

    def start(self, arguments: Arguments, device: Device) -> Work:
        return _MatmulAllToAllWork(self, arguments, device)

    def factors(self, rank: int, rows: Array) -> list[Factors]:
        (block, row), first_n = np.divmod(rows, self.problem.m), rank * self.turn.shape[0]
        sources = np.unique(block).tolist()
        return [Factors(s, np.where(block == s, row, -1), s, 0, first_n) for s in sources]

    def _jobs(self, turns: list[Rows], rank: int) -> list[Job]:
        jobs: list[Job] = []
        for turn, rows in enumerate(turns):
            multiply = self._multiply(turn, rows, behind("exchange", turn, PRODUCTS_IN_FLIGHT))
            jobs += multiply, self._exchange(turn, rows, (multiply.key,))
        return jobs


class AllToAllMatmul(_FusedAllToAll):
    """Rank r multiplies the r-th block of rows of every rank's a, laid side by side."""

    sends_a = True

    @classmethod
    def as_multiplied(cls, a: Spec, ranks: int) -> Spec:
        if isinstance(a.encoding, Format):
            raise ValueError("a must be an array, not a QuantizedTensor; comm_format quantizes it")
        if len(a.shape) != 2:
            raise ValueError(f"a must be 2-D, got shape {a.shape}")
        if (rows := a.shape[0]) % ranks:
            raise ValueError(
                f"each rank takes an equal share, but {ranks} ranks do not divide a's {rows} rows"
            )
        return a._replace(shape=(rows // ranks, ranks * a.shape[1]))

    @classmethod
    def given_shape(cls, m: int, k: int, ranks: int) -> tuple[int, int]:
        return m * ranks, _share(k, "k", ranks)

    def outputs(self, rank: int) -> tuple[Spec, ...]:
        m, k, n, _, a, *_ = self.matmul
        return Spec((m, n), self.out), *(Spec((m, k), a),) * self.keeps_gathered

    def start(self, arguments: Arguments, device: Device) -> Work:
        a = contiguous(arguments["a"]).reshape(self.matmul[:2])
        return _AllToAllMatmulWork(self, {**arguments, "a": a}, device)

    def factors(self, rank: int, rows: Array) -> list[Factors]:
        own, [width] = rank * self.problem.m + rows, self.turn.shape
        return [Factors(source, own, rank, source * width) for source in range(self.ranks)]

    def _jobs(self, turns: list[Rows], rank: int) -> list[Job]:
        jobs: list[Job] = []
        for turn, rows in enumerate(turns):
            exchange = self._exchange(turn, rows, behind("multiply", turn, PRODUCTS_IN_FLIGHT))
            jobs += exchange, self._multiply(turn, rows, (exchange.key,))
        return jobs


class _MatmulAllToAllWork(FusedWork):
    def do(self, job: Job) -> None:
        call, rows = self._call, index_of(job.rows)
        shape = call.problem.ranks, sum(map(len, job.rows)), *call.turn.shape
        if job.collective is None:
            dtype = FLOAT32 if call.converts else call.out
            product = self._product(take_rows(self._matmul.a, rows), rows, dtype)
            blocks = np.concatenate(np.split(product, shape[0], axis=1))
            self._in_flight[job.turn] = self._payload(blocks, call.turn, job.turn)
        else:
            got = decoded(self._device.communicate(job.collective, self._in_flight.pop(job.turn)))
            by_source = self._result.reshape(call.ranks, call.problem.m, *call.turn.shape)
            by_source[:, rows] = convert(got, call.out).reshape(shape)


class _AllToAllMatmulWork(FusedWork):
    def __init__(self, call: Fused, arguments: Arguments, device: Device) -> None:
        super().__init__(call, arguments, device)
        self._by_target = arguments["a"].reshape(call.ranks, call.problem.m, *call.turn.shape)
        self._gathered = np.empty_like(arguments["a"]) if call.keeps_gathered else None

    def do(self, job: Job) -> None:
        call, rows = self._call, index_of(job.rows)
        if job.collective is None:
            self._result[rows] = self._product(self._in_flight.pop(job.turn), rows, call.out)
            return
        own = self._payload(np.concatenate(self._by_target[:, rows]), job.collective, job.turn)
        got = decoded(self._device.communicate(job.collective, own))
        self._in_flight[job.turn] = joined = np.hstack(np.split(got, call.problem.ranks))
        if self._gathered is not None:
            self._gathered[rows] = convert(joined, self._gathered.dtype)

    def result(self) -> Array | tuple[Array, Array]:
        return self._result if self._gathered is None else (self._result, self._gathered)


def _share(length: int, name: str, ranks: int) -> int:
    if length % ranks:
        raise ValueError(
            f"each rank takes an equal share of {name}, but {ranks} ranks do not divide {length}"
        )
    return length // ranks
