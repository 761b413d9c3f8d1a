"""The family that adds a residual to an all-reduced product, and takes the RMS norm."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from mc2emu.calls._call import Arguments, Device, Request, Rule, Work
from mc2emu.calls._costs import NORM, VectorPass
from mc2emu.calls._jobs import VECTOR, Job, Rows, index_of
from mc2emu.formats._dtypes import Array
from mc2emu.formats._tensor import Spec
from mc2emu.fused._call import Fused
from mc2emu.fused._matmul_reduce import MatmulReduce, ReduceWork
from mc2emu.machines._chips import Chip
from mc2emu.npu._operands import check_leading
from mc2emu.npu._rms_norm import EPSILON, AddRmsNorm, parse_epsilon


class MatmulReduceNorm(MatmulReduce):
    """The vector cores normalize each turn as soon as its all-reduce has finished."""

    result_names = "y", "norm"

    @classmethod
    def bind(cls, request: Request) -> Self:
        parse_epsilon(request.arguments.get("epsilon", EPSILON))
        return super().bind(request)

    def sample_tensors(self, rng: np.random.Generator) -> dict[str, Array]:
        residual = rng.standard_normal(self.outputs(0)[0].shape).astype(self.out)
        gamma = rng.uniform(0.5, 1.5, self.matmul.n).astype(self.out)
        return {"residual": residual, "gamma": gamma}

    def outputs(self, rank: int) -> tuple[Spec, ...]:
        [y] = super().outputs(rank)
        shape = self.request.arguments.get("residual", y).shape
        fits = shape[-1:] == y.shape[-1:] and math.prod(shape) == math.prod(y.shape)
        return (y._replace(shape=shape) if fits else y,) * 2

    def start(self, arguments: Arguments, device: Device) -> Work:
        return _NormWork(self, arguments, device)

    def main_result(self, result: Any) -> Array:
        return np.stack(result)

    def _rules(self) -> Iterator[Rule]:
        yield from super()._rules()
        if (epsilon := self.request.arguments.get("epsilon", EPSILON)) >= 1:
            yield "epsilon", "takes an epsilon below 1", epsilon

    def _nonempty(self, chip: Chip) -> str:
        return "kn"

    def _jobs(self, turns: list[Rows], rank: int) -> list[Job]:
        jobs, last = super()._jobs(turns, rank), "gather" if self.static_int8 else "reduce"
        for turn, rows in enumerate(turns):
            elements = sum(map(len, rows)) * self.problem.n
            cost = VectorPass("norm", 4 * self.out.itemsize, NORM, elements, track="norm")
            jobs.append(
                Job(VECTOR, "norm", turn, (cost,), rows, (("multiply", turn), (last, turn)))
            )
        return jobs


class _NormWork(ReduceWork):
    def __init__(self, call: Fused, arguments: Arguments, device: Device) -> None:
        super().__init__(call, arguments, device)
        m, _, n, leading, *_ = call.matmul
        epsilon = call.request.arguments.get("epsilon", EPSILON)
        self._norm = AddRmsNorm(arguments["residual"], arguments["gamma"], epsilon, m, n)
        check_leading(self._norm.shape[:-1], "residual", leading)
        self._normed = np.empty_like(self._result)
        self.agreed["epsilon"] = self._norm.epsilon
        # The number of vector cores selects the chip's kernel.
        self._cores = 2 * call.machine.cube_cores if call.request.target.chip else None

    def do(self, job: Job) -> None:
        if job.engine == VECTOR:
            rows = index_of(job.rows)
            both = self._norm.apply(self._result[rows], rows, self._cores)
            self._result[rows], self._normed[rows] = both
        else:
            super().do(job)

    def result(self) -> tuple[Array, Array]:
        return super().result(), self._normed.reshape(self._shape)
