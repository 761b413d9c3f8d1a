"""Takes a fused operator from its arguments to its result, on one rank."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any, TypeVar

from mc2emu.formats._dtypes import Array
from mc2emu.formats._tensor import Tensor
from mc2emu.fused._call import Fused, fused
from mc2emu.fused._jobs import jobs_of
from mc2emu.fused._options import check_names
from mc2emu.fused._work import GatherMatmul, MatmulReduce, Operator
from mc2emu.npu._matmul import Matmul
from mc2emu.npu._operands import check_leading
from mc2emu.npu._rms_norm import AddRmsNorm
from mc2emu.npu._static_int8 import StaticInt8
from mc2emu.runtime import _blas
from mc2emu.runtime._agreement import Signature, agree, spell
from mc2emu.runtime._executor import Executor
from mc2emu.runtime._overlap import run_jobs

_Operator = TypeVar("_Operator", bound=Operator)

# The tensors that all ranks or none must give; bias and x3 are up to each.
_SCALES = "dequant_scale", "pertoken_scale", "antiquant_offset"


class FusedCall:
    """A call whose arguments have been checked on this rank."""

    def __init__(
        self, executor: Executor, op: str, a: Tensor, b: Tensor, options: Mapping[str, Any]
    ) -> None:
        check_names(op, options)
        executor.links.require_threads()
        self._executor, self._options = executor, options
        self._matmul = matmul = Matmul(a, b, options)
        self._call = fused(op, executor.links.size, matmul.shape, *matmul.kinds, options)
        executor.neighbours.require_room(_footprint(self._call))
        self._fields = _spell(self._call, matmul, options)

    def matmul_all_reduce(self) -> Array:
        """Run it, and return the sum with the leading axes of a."""
        return self._reduce(None).result.reshape(*self._matmul.leading, self._call.problem.n)

    def matmul_reduce_scatter(self) -> Array:
        """Run it, and return this rank's rows."""
        return self._reduce(None).result

    def add_rms_norm(self, residual: Array, gamma: Array, epsilon: float) -> tuple[Array, Array]:
        """Run it, and return y and its norm in the shape of `residual`."""
        norm = AddRmsNorm(residual, gamma, epsilon, self._call.problem.m, self._call.problem.n)
        check_leading(norm.shape[:-1], "residual", self._matmul.leading)
        self._fields["epsilon"] = str(norm.epsilon)
        done = self._reduce(norm)
        return done.result.reshape(norm.shape), done.normed.reshape(norm.shape)

    def all_gather_matmul(self) -> Array | tuple[Array, Tensor]:
        """Run it, and return the product, with the gathered rows if they were asked for."""
        done = self._run(GatherMatmul(self._call, self._matmul, self._executor))
        return (done.result, done.gathered()) if self._call.keeps_gathered else done.result

    def _reduce(self, norm: AddRmsNorm | None) -> MatmulReduce:
        call, static = self._call, None
        if call.static_int8:
            first, second = (self._options[f"comm_quant_scale_{number}"] for number in (1, 2))
            static = StaticInt8(first, second, call.problem.n, call.out)
            digest = hashlib.blake2b(b"".join(s.tobytes() for s in static.scales), digest_size=4)
            self._fields["comm_quant scales"] = f"#{digest.hexdigest()}"
        return self._run(MatmulReduce(call, self._matmul, self._executor, static, norm))

    def _run(self, operator: _Operator) -> _Operator:
        links = self._executor.links
        jobs = jobs_of(self._call, links.rank)
        for call in {job.call for job in jobs if job.call}:
            self._executor.prepare(call)
        agree(links, Signature(self._fields))
        self._executor.note(self._call)
        with links.phase(), _blas.shared_among(self._executor.neighbours.on_cores):
            run_jobs(jobs, operator.work, links)
        return operator


def _footprint(call: Fused) -> int:
    """Count the bytes of a rank's result, and of one turn's float32 product beside it."""
    problem, turn = call.problem, max(call.cut.tile_m, call.cut.tail_m)
    if problem.collective == "all_gather":
        kept = problem.k if call.keeps_gathered else 0
        return problem.m * (problem.ranks * (problem.n * call.out.itemsize + kept) + 4 * problem.n)
    results = 2 if call.op.endswith("rms_norm") else 1
    return problem.n * (
        results * problem.slice_rows * call.out.itemsize + 4 * turn * problem.slices
    )


def _spell(call: Fused, matmul: Matmul, options: Mapping[str, Any]) -> dict[str, str]:
    """Spell out what the ranks must agree on."""
    fields = spell(call.turn)
    del fields["format"]  # which is out_dtype or comm_format
    return fields | {
        "collective": call.op,
        "shape": f"{(*matmul.leading, call.problem.k)} @ {matmul.shape[1:]}",
        "operands": call.operands,
        "out_dtype": str(call.out),
        "comm_format": str(call.turn.payload) if call.converts else "None",
        "comm_quant scales": "None",
        "turns": str(call.cut),
        "debug_mode": str(call.debug_mode),
        "scale_rule of a": getattr(matmul.a, "scale_rule", "None"),
        "antiquant_group_size": str(options.get("antiquant_group_size") or 0),
        "return_gathered": str(call.keeps_gathered),
        "accumulate": str(matmul.cube.accumulate),
        **{name: "None" if options.get(name) is None else "given" for name in _SCALES},
    }
