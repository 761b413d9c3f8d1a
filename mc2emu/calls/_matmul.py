"""A matmul on one rank, and what it has in common with the fused operators."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from mc2emu.calls._call import Arguments, Call, Device, Request, Work
from mc2emu.calls._costs import LAUNCH, Multiply, mixed_launch, product_of
from mc2emu.calls._jobs import CUBE, Job, JobGraph
from mc2emu.collectives._collective import collective
from mc2emu.formats._dtypes import Array, DType
from mc2emu.formats._format import distinct_name
from mc2emu.formats._tensor import Spec
from mc2emu.machines._scope import SAME, Refusal
from mc2emu.npu._matmul import Matmul, MatmulSpec, matmul_spec


@dataclass(frozen=True, kw_only=True, eq=False)
class MatmulCall(Call):
    """A call that multiplies a rank's a and b."""

    operands = "a", "b"
    tensors = frozenset(
        {"bias", "late_bias", "x3", "dequant_scale", "pertoken_scale"}
        | {"antiquant_scale", "antiquant_offset", "comm_quant_scale_1", "comm_quant_scale_2"}
        | {"residual", "gamma"}
    )
    data = frozenset({"seed"})
    sends_a: ClassVar[bool] = False  # True: a is sent before the matmul; False: its product after

    matmul: MatmulSpec
    out: DType

    @classmethod
    def given_shape(cls, m: int, k: int, ranks: int) -> tuple[int, int]:
        """Return the shape in which the caller passes an a that is multiplied as (m, k)."""
        return m, k

    def sample_tensors(self, rng: np.random.Generator) -> dict[str, Array]:
        """Generate random values for the tensors that the operator needs besides a and b."""
        return {}

    def summary(self) -> dict[str, Any]:
        sizes = dict(zip("mkn", self.matmul, strict=False)) | {"operands": str(self.matmul)}
        return super().summary() | {"matmul": sizes}

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"out_dtype": str(self.out)}

    def _facts(self) -> dict[str, str | int]:
        m, k, n, _, a, b, *_ = self.matmul
        b_dtype = SAME if b == a else distinct_name(b)
        return {"m": m, "k": k, "n": n, "dtype": distinct_name(a), "b_dtype": b_dtype, "bytes": 0}


class LocalMatmul(MatmulCall):
    """Its collective is one of a single rank, which no job runs."""

    @classmethod
    def bind(cls, request: Request) -> Self:
        operator, _, arguments, _ = request
        matmul = matmul_spec(arguments["a"], arguments["b"], arguments)
        turn = collective(
            operator.contract, 1, (0, matmul.n), out := matmul.out(arguments), "floor", {}
        )
        return cls(request=request, turn=turn, matmul=matmul, out=out)

    @property
    def engine(self) -> None:
        return None

    @property
    def refusals(self) -> tuple[Refusal, ...]:
        return ()

    def start(self, arguments: Arguments, device: Device) -> Work:
        return _LocalWork(
            self, Matmul(arguments["a"], arguments["b"], arguments, self.matmul), device
        )

    def outputs(self, rank: int) -> tuple[Spec, ...]:
        return (Spec((*self.matmul.leading, self.matmul.n), self.out),)

    def footprint(self) -> int:
        return self.matmul.m * self.matmul.n * self.out.itemsize

    def agreed(self) -> dict[str, Any]:
        return {"collective": self.op}

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"algorithm": None}

    def _graph(self, rank: int) -> JobGraph:
        m, k, n, _, a, b, transposed, _ = self.matmul
        cost = Multiply(product_of(k, n, a, b, self.out, transposed), ((m,),))
        launch = LAUNCH, *mixed_launch(cost.product, self.out.name)
        return JobGraph([Job(CUBE, "multiply", None, (cost,))], launch=launch)


class _LocalWork(Work):
    def __init__(self, call: LocalMatmul, matmul: Matmul, device: Device) -> None:
        self._call, self._matmul, self._device = call, matmul, device

    def do(self, job: Job) -> None:
        matmul = self._matmul
        self._result = matmul.product(matmul.a, slice(None), self._call.out, self._device.observe)

    def result(self) -> Array:
        return self._result.reshape(self._call.outputs(0)[0].shape)
