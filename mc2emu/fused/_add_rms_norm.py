"""The family that adds a residual to an all-reduced product, and takes the RMS norm."""

from __future__ import annotations

import numpy as np

from mc2emu.formats._dtypes import Array
from mc2emu.fused._call import Fused
from mc2emu.fused._jobs import Job, Rows, index_of
from mc2emu.fused._matmul_reduce import MatmulReduce, ReduceWork
from mc2emu.fused._work import Device, Operands, Work
from mc2emu.npu._operands import check_leading
from mc2emu.npu._rms_norm import EPSILON, AddRmsNorm


class MatmulReduceNorm(MatmulReduce):
    """The vector cores normalize each turn as soon as its all-reduce has finished."""

    results = 2

    def sample_tensors(
        self, rng: np.random.Generator, leading: tuple[int, ...]
    ) -> dict[str, Array]:
        residual = rng.standard_normal((*leading, self.problem.n)).astype(self.out)
        return {
            "residual": residual,
            "gamma": rng.uniform(0.5, 1.5, self.problem.n).astype(self.out),
        }

    def start(self, operands: Operands, device: Device) -> Work:
        return _NormWork(self, operands, device)

    def _jobs(self, turns: list[Rows], rank: int) -> list[Job]:
        last = "gather" if self.static_int8 else "reduce"
        norms = [Job("norm", t, rows, (("multiply", t), (last, t))) for t, rows in enumerate(turns)]
        return super()._jobs(turns, rank) + norms


class _NormWork(ReduceWork):
    def __init__(self, call: Fused, operands: Operands, device: Device) -> None:
        super().__init__(call, operands, device)
        given = operands.options
        epsilon = EPSILON if given.get("epsilon") is None else given["epsilon"]
        self._norm = AddRmsNorm(given["residual"], given["gamma"], epsilon, *self._result.shape)
        check_leading(self._norm.shape[:-1], "residual", self._matmul.leading)
        self._normed = np.empty_like(self._result)
        self.shared["epsilon"] = str(self._norm.epsilon)

    def do(self, job: Job) -> None:
        if job.kind == "norm":
            rows = index_of(job.rows)
            both = self._norm.apply(self._result[rows], rows, self._call.vector_cores)
            self._result[rows], self._normed[rows] = both
        else:
            super().do(job)

    def result(self) -> tuple[Array, Array]:
        return self._result.reshape(self._norm.shape), self._normed.reshape(self._norm.shape)
