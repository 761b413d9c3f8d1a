"""The family that all-gathers the rows of a, and multiplies them as they arrive."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mc2emu.calls._call import Arguments, Device, Rule, Work
from mc2emu.calls._jobs import Job, Rows, behind, in_slices, index_of
from mc2emu.collectives._collective import collective
from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import FLOAT32, Array
from mc2emu.formats._rows import put_rows, row_arrays, take_rows
from mc2emu.formats._tensor import QuantizedTensor, Spec, Tensor, zeros
from mc2emu.fused._call import Factors, Fused
from mc2emu.fused._work import FusedWork
from mc2emu.machines._chips import chip_of
from mc2emu.machines._scope import Refusal, Scope
from mc2emu.tiling._turns import COMMUNICATION_ONLY

# How many turns the gathers may run ahead of the cube, which starts with the rank's own rows.
GATHERS_IN_FLIGHT = 8


class GatherMatmul(Fused):
    """A rank multiplies its own rows first, while the first turns are being gathered."""

    sends_a = True

    def footprint(self) -> int:
        problem, kept = self.problem, self.problem.k if self.keeps_gathered else 0
        return problem.m * (problem.ranks * (problem.n * self.out.itemsize + kept) + 4 * problem.n)

    def outputs(self, rank: int) -> tuple[Spec, ...]:
        problem, a = self.problem, self.request.arguments["a"]
        gathered = (a._replace(shape=(problem.multiplied_rows, problem.k)),) * self.keeps_gathered
        return Spec((problem.multiplied_rows, problem.n), self.out), *gathered

    def start(self, arguments: Arguments, device: Device) -> Work:
        return _GatherWork(self, arguments, device)

    def factors(self, rank: int, rows: Array) -> list[Factors]:
        block, row = np.divmod(rows, self.problem.m)
        return [Factors(s, np.where(block == s, row, -1), rank) for s in np.unique(block).tolist()]

    def unwritten(self, rank: int) -> slice | None:
        skips_own = self.followed is not None and self.followed.has_comm_out == 0
        return slice(rank * self.problem.m, (rank + 1) * self.problem.m) if skips_own else None

    def _rules(self) -> Iterator[Rule]:
        yield from super()._rules()
        if (chip := chip_of(self.machine)) and self.runs_in_aiv(chip):
            if self.comm_mode == "aiv" and not self.keeps_gathered:
                yield "return_gathered", "always returns the gathered rows under comm_mode 'aiv'"
            if "bias" in self.request.arguments:
                yield "bias", "takes no bias under comm_mode 'aiv'"

    def _limits(self, scope: Scope) -> list[Refusal]:
        """The kernel of "aiv" takes any k."""
        any_k = (chip := chip_of(self.machine)) and self.runs_in_aiv(chip)
        return [x for x in super()._limits(scope) if not (any_k and x.argument == "k")]

    def _jobs(self, turns: list[Rows], rank: int) -> list[Job]:
        ranks, m = self.problem.ranks, self.problem.m
        own, others = (range(m),), [other for other in range(ranks) if other != rank]
        jobs = [self._multiply(None, in_slices(own, [rank], m))]
        if "pertoken_scale" in self.request.arguments:
            options = {"algorithm": self.turn.algorithm}
            scales = collective(self.turn.contract, ranks, (m,), FLOAT32, "floor", options)
            jobs.append(self._transfer("scales", None, own, (), scales))
        for turn, rows in enumerate(turns):
            gather = replace(self.turn, lengths=(sum(map(len, rows)),) * ranks)
            after = behind("multiply", turn, GATHERS_IN_FLIGHT) if others else ()
            jobs.append(self._transfer("gather", turn, rows, after, gather))
            if others:
                jobs.append(self._multiply(turn, in_slices(rows, others, m), (("gather", turn),)))
        return jobs

    def _msg_fields(self) -> dict[str, int]:
        if self.keeps_gathered:
            return {"fun_id": 3, "workspace_off": 0, "has_comm_out": 1}
        return {"fun_id": 3, "use_buffer_type": 1}


class _GatherWork(FusedWork):
    def __init__(self, call: Fused, arguments: Arguments, device: Device) -> None:
        super().__init__(call, arguments, device)
        problem, matmul = call.problem, self._matmul
        self._own = matmul.a
        if isinstance(matmul.a, np.ndarray):
            self._own = self._payload(matmul.a, call.turn, None)
        self._own_rows = slice(device.rank * problem.m, (device.rank + 1) * problem.m)
        self._gathered = None
        if call.keeps_gathered:
            rule = self._own.scale_rule if isinstance(self._own, QuantizedTensor) else "floor"
            self._gathered = zeros((len(self._result), problem.k), call.turn.payload, rule)
            put_rows(self._gathered, self._own_rows, self._own)
        if (own_scales := matmul.per_token) is not None:
            matmul.per_token = np.zeros(len(self._result), FLOAT32)
            matmul.per_token[self._own_rows] = own_scales

    def result(self) -> Array | tuple[Array, Tensor]:
        """Any gathered rows have the values that were multiplied, in the dtype or format of a."""
        kept, a = self._gathered, self._matmul.a
        if kept is None:
            return self._result
        if not isinstance(a, QuantizedTensor):
            kept = (
                kept.dequantize(a.dtype)
                if isinstance(kept, QuantizedTensor)
                else convert(kept, a.dtype)
            )
        if rows := self._call.unwritten(self._device.rank):
            for plane in row_arrays(kept)[:2]:
                plane[rows].view(np.uint8).fill(0)
        return self._result, kept

    def do(self, job: Job) -> None:
        rows, scales = index_of(job.rows), self._matmul.per_token
        if job.collective is None:
            self._result[rows] = self._product(self._operand(job), rows, self._call.out)
        elif job.kind == "scales" and scales is not None:
            scales[:] = self._device.communicate(job.collective, scales[self._own_rows])
        else:
            self._gather(job, self._device.communicate(job.collective, take_rows(self._own, rows)))

    def _operand(self, job: Job) -> Tensor:
        if job.turn is None:
            return self._own
        if job.turn in self._in_flight:
            return self._in_flight.pop(job.turn)
        return zeros((sum(map(len, job.rows)), self._call.problem.k), self._call.turn.payload)

    def _gather(self, job: Job, got: Tensor) -> None:
        problem, height = self._call.problem, sum(map(len, job.rows))
        if self._gathered is not None:
            rows = in_slices(job.rows, range(problem.ranks), problem.m)
            put_rows(self._gathered, index_of(rows), got)
        if self._call.debug_mode != COMMUNICATION_ONLY and problem.ranks > 1:
            own = self._device.rank * height
            others = range(own), range(own + height, got.shape[0])
            self._in_flight[job.turn] = take_rows(got, index_of(others))
