"""What each job of a fused operator does with one rank's tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np

from mc2emu.collectives._collective import Collective
from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import FLOAT32, Array
from mc2emu.formats._rows import put_rows, take_rows
from mc2emu.formats._tensor import QuantizedTensor, Tensor, zeros
from mc2emu.fused._call import Fused
from mc2emu.fused._jobs import Job, Rows, in_slices
from mc2emu.npu._matmul import Matmul
from mc2emu.npu._rms_norm import AddRmsNorm
from mc2emu.npu._static_int8 import StaticInt8
from mc2emu.runtime._executor import Executor
from mc2emu.tiling._turns import COMMUNICATION_ONLY, CUBE_ONLY


class Operator(ABC):
    """A call in progress. What a debug mode's idle engine would have made counts as zeros."""

    def __init__(self, call: Fused, matmul: Matmul, executor: Executor, rows: int) -> None:
        self.result = np.zeros((rows, call.problem.n), call.out)
        self._call, self._matmul, self._executor = call, matmul, executor
        self._rank = executor.links.rank
        # What one engine has made for the other, by turn.
        self._in_flight: dict[int | None, Tensor] = {}

    @abstractmethod
    def work(self, job: Job) -> None:
        """Do a job."""

    def _product(self, a: Tensor, rows: slice | Array, wide: bool = False) -> Array:
        accumulator = self._matmul.cube.multiply(a)
        if timeline := self._executor.links.timeline:
            timeline.multiplied(rows, accumulator)
        return self._matmul.finish(accumulator, rows, FLOAT32 if wide else self._call.out)


class MatmulReduce(Operator):
    """Multiplies, and then all-reduces or reduce-scatters."""

    def __init__(
        self,
        call: Fused,
        matmul: Matmul,
        executor: Executor,
        static: StaticInt8 | None,
        norm: AddRmsNorm | None,
    ) -> None:
        super().__init__(call, matmul, executor, call.problem.slice_rows)
        self.normed = np.empty_like(self.result[: None if norm else 0])
        self._static, self._norm = static, norm

    def work(self, job: Job) -> None:
        rows = _index(job.rows)
        if job.call is not None:
            self._communicate(job, job.call, rows)
        elif job.kind == "multiply":
            self._multiply(job, rows)
        elif self._norm:
            self.result[rows], self.normed[rows] = self._norm.apply(self.result[rows], rows)

    def _multiply(self, job: Job, rows: slice | Array) -> None:
        call = self._call
        alone = call.debug_mode == CUBE_ONLY
        product = self._product(take_rows(self._matmul.a, rows), rows, call.converts and not alone)
        if alone:
            # Every slice has the same rows of the turn, and the first slice's are the result's.
            slices = call.problem.slices
            own = np.split(product, slices)[self._rank % slices]
            self.result[_index(job.rows[: len(job.rows) // slices])] = own
        elif self._static:
            padding = (0, -len(product) % call.problem.ranks), (0, 0)
            self._in_flight[job.turn] = np.pad(self._static.quantize(product), padding)
        else:
            self._in_flight[job.turn] = convert(product, call.turn.payload, call.turn.scale_rule)

    def _communicate(self, job: Job, call: Collective, rows: slice | Array) -> None:
        payload = self._in_flight.pop(job.turn, None)
        got = self._executor.run(
            call, zeros(call.shape, call.payload) if payload is None else payload
        )
        assert isinstance(got, np.ndarray)
        if not self._static:
            self.result[rows] = got
        elif job.kind == "reduce":
            self._in_flight[job.turn] = self._static.requantize(got)
        else:
            self.result[rows] = self._static.dequantize(got[: len(job.rows[0])])


class GatherMatmul(Operator):
    """All-gathers, and multiplies the rows as they come."""

    def __init__(self, call: Fused, matmul: Matmul, executor: Executor) -> None:
        problem = call.problem
        super().__init__(call, matmul, executor, problem.ranks * problem.m)
        self._own = matmul.a
        if isinstance(matmul.a, np.ndarray):
            self._own = convert(matmul.a, call.turn.payload, call.turn.scale_rule)
        self._own_rows = slice(self._rank * problem.m, (self._rank + 1) * problem.m)
        self._kept = None
        if call.keeps_gathered:
            rule = self._own.scale_rule if isinstance(self._own, QuantizedTensor) else "floor"
            self._kept = zeros((len(self.result), problem.k), call.turn.payload, rule)
            put_rows(self._kept, self._own_rows, self._own)
        if (own_scales := matmul.per_token) is not None:
            matmul.per_token = np.zeros(len(self.result), FLOAT32)
            matmul.per_token[self._own_rows] = own_scales

    def gathered(self) -> Tensor:
        """Return all ranks' rows as they were multiplied, in the dtype or format of a."""
        kept, a = self._kept, self._matmul.a
        assert kept is not None
        if isinstance(a, QuantizedTensor):
            return kept
        return (
            kept.dequantize(a.dtype)
            if isinstance(kept, QuantizedTensor)
            else convert(kept, a.dtype)
        )

    def work(self, job: Job) -> None:
        rows, scales = _index(job.rows), self._matmul.per_token
        if job.call is None:
            self.result[rows] = self._product(self._operand(job), rows)
        elif job.kind == "scales" and scales is not None:
            put_rows(scales, slice(None), self._executor.run(job.call, scales[self._own_rows]))
        else:
            self._gather(job, self._executor.run(job.call, take_rows(self._own, rows)))

    def _operand(self, job: Job) -> Tensor:
        if job.turn is None:
            return self._own
        if job.turn in self._in_flight:
            return self._in_flight.pop(job.turn)
        return zeros((sum(map(len, job.rows)), self._call.problem.k), self._call.turn.payload)

    def _gather(self, job: Job, got: Tensor) -> None:
        problem, height = self._call.problem, sum(map(len, job.rows))
        if self._kept is not None:
            put_rows(self._kept, _index(in_slices(job.rows, range(problem.ranks), problem.m)), got)
        if self._call.debug_mode != COMMUNICATION_ONLY and problem.ranks > 1:
            before, after = (
                range(self._rank * height),
                range((self._rank + 1) * height, got.shape[0]),
            )
            self._in_flight[job.turn] = take_rows(got, _index((before, after)))


def _index(rows: Rows) -> slice | Array:
    """Index some rows, without a copy if they are one range."""
    ranges = [r for r in rows if r] or [range(0)]
    if len(ranges) == 1:
        return slice(ranges[0].start, ranges[0].stop)
    return np.concatenate([np.arange(r.start, r.stop) for r in ranges])
