"""The family that multiplies, and then all-reduces or reduce-scatters."""

from __future__ import annotations

import hashlib
from dataclasses import replace

import numpy as np

from mc2emu.algorithms._contracts import ALL_GATHER, REDUCE_SCATTER
from mc2emu.calls._call import Arguments, Device, Work
from mc2emu.calls._jobs import Job, Rows, behind, in_slices, index_of
from mc2emu.collectives._collective import Collective, collective
from mc2emu.formats._dtypes import FLOAT32, Array
from mc2emu.formats._layout import ceil_div
from mc2emu.formats._rows import take_rows
from mc2emu.formats._tensor import Spec, zeros
from mc2emu.fused._call import Factors, Fused
from mc2emu.fused._work import FusedWork
from mc2emu.npu._static_int8 import StaticInt8
from mc2emu.tiling._turns import CUBE_ONLY, Problem, element_bytes

# How many turns the cube may run ahead of the communication, or the reverse.
PRODUCTS_IN_FLIGHT = 3

_INT8 = np.dtype(np.int8)
_SCALES = "comm_quant_scale_1", "comm_quant_scale_2"


class MatmulReduce(Fused):
    """Sums the ranks' products.

    With static int8, each turn is a reduce-scatter and an all-gather.
    """

    def footprint(self) -> int:
        problem, turn = self.problem, max(self.cut.tile_m, self.cut.tail_m)
        results = len(self.outputs(0)) * problem.slice_rows * self.out.itemsize
        return problem.n * (results + 4 * turn * problem.slices)

    def outputs(self, rank: int) -> tuple[Spec, ...]:
        problem = self.problem
        leading = (problem.slice_rows,) if problem.contract.scatters else self.matmul.leading
        return (Spec((*leading, problem.n), self.out),)

    def start(self, arguments: Arguments, device: Device) -> Work:
        return ReduceWork(self, arguments, device)

    def factors(self, rank: int, rows: Array) -> list[Factors]:
        first = rank % self.problem.slices * self.problem.slice_rows
        return [Factors(source, first + rows, source) for source in range(self.ranks)]

    def _jobs(self, turns: list[Rows], rank: int) -> list[Job]:
        problem, jobs, slices = self.problem, [], range(self.problem.slices)
        last = "gather" if self.static_int8 else "reduce"
        for turn, rows in enumerate(turns):
            height = sum(map(len, rows)) * len(slices)
            product = in_slices(rows, slices, problem.slice_rows)
            jobs.append(self._multiply(turn, product, behind(last, turn, PRODUCTS_IN_FLIGHT)))
            share = ceil_div(height, problem.ranks)
            shape = share * problem.ranks if self.static_int8 else height, problem.n
            reduce = replace(self.turn, shape=shape)
            jobs.append(self._transfer("reduce", turn, rows, (("multiply", turn),), reduce))
            if self.static_int8:
                options, shape = {"algorithm": self.turn.algorithm}, (share, problem.n)
                gather = collective(ALL_GATHER, problem.ranks, shape, _INT8, "floor", options)
                jobs.append(self._transfer("gather", turn, rows, (("reduce", turn),), gather))
        return jobs

    def _msg_fields(self) -> dict[str, int]:
        problem = self.problem
        if problem.contract.scatters:
            arguments = {"recv_arg_index": 3, "comm_out_arg_index": 255}
            return {"fun_id": 1, "use_buffer_type": 1, "prepare_position": 1, **arguments}
        sent = problem.m * problem.n * element_bytes(problem.elements)
        if self.static_int8:
            sent = self.cut.padded_rows(problem.ranks) * problem.n
        buffer = 2 if problem.k > 0 and sent < 200 << 20 else 1  # 2: HCCL's window; 1: the output
        return {"fun_id": 2, "use_buffer_type": buffer, "notify_begin_cnt": 1, "recv_arg_index": 10}

    @classmethod
    def _turn(cls, problem: Problem, options: Arguments) -> Collective:
        if not (scales := options.keys() & _SCALES):
            return super()._turn(problem, options)
        if len(scales) == 1:
            raise ValueError("comm_quant_scale_1 and comm_quant_scale_2 must be given together")
        if formats := options.keys() & {"comm_format", "partial_format", "gather_format"}:
            raise ValueError(
                f"the comm_quant scales send int8, so they cannot be combined with {min(formats)}"
            )
        if not ((algorithm := options["algorithm"]).reduce_scatter and algorithm.all_gather):
            raise ValueError(
                f"the comm_quant scales need both phases of an all-reduce; "
                f"{algorithm.name} lacks them"
            )
        # The sums are whole numbers, so they are exact under any algorithm.
        turn = replace(super()._turn(problem, options), contract=REDUCE_SCATTER, payload=_INT8)
        return replace(turn, partial=FLOAT32, gather=FLOAT32, out=FLOAT32)


class ReduceWork(FusedWork):
    """Multiplies each turn's rows, reduces the product, and stores the sum in the result."""

    def __init__(self, call: Fused, arguments: Arguments, device: Device) -> None:
        super().__init__(call, arguments, device)
        self._static = self.agreed["comm_quant scales"] = None
        if call.static_int8:
            first, second = (arguments[name] for name in _SCALES)
            self._static = StaticInt8(first, second, call.problem.n, call.out)
            digest = hashlib.blake2b(np.concatenate(self._static.scales).tobytes(), digest_size=4)
            self.agreed["comm_quant scales"] = f"#{digest.hexdigest()}"

    def do(self, job: Job) -> None:
        if job.collective is None:
            self._multiply(job, index_of(job.rows))
        else:
            self._communicate(job, job.collective, index_of(job.rows))

    def _multiply(self, job: Job, rows: slice | Array) -> None:
        call = self._call
        cube_only = call.debug_mode == CUBE_ONLY
        dtype = FLOAT32 if call.converts and not cube_only else call.out
        product = self._product(take_rows(self._matmul.a, rows), rows, dtype)
        if cube_only:
            # Every slice has the same rows of the turn, and the first slice's are the result's.
            slices = call.problem.slices
            own = np.split(product, slices)[self._device.rank % slices]
            self._result[index_of(job.rows[: len(job.rows) // slices])] = own
        elif self._static:
            padding = (0, -len(product) % call.problem.ranks), (0, 0)
            self._in_flight[job.turn] = np.pad(self._static.quantize(product), padding)
        else:
            self._in_flight[job.turn] = self._payload(product, call.turn, job.turn)

    def _communicate(self, job: Job, call: Collective, rows: slice | Array) -> None:
        payload = self._in_flight.pop(job.turn, None)
        payload = zeros(call.shape, call.payload) if payload is None else payload
        got = self._device.communicate(call, payload, seed=self._seed(0, job.turn))
        assert isinstance(got, np.ndarray)
        if not self._static:
            self._result[rows] = got
        elif job.kind == "reduce":
            self._in_flight[job.turn] = self._static.requantize(got)
        else:
            self._result[rows] = self._static.dequantize(got[: len(job.rows[0])])
