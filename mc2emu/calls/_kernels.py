"""The kernels of one device, as calls that are bound from sizes. They are timed, and never run."""

from __future__ import annotations

import re
from abc import abstractmethod
from functools import cache
from typing import Any, NoReturn, Self

from mc2emu.algorithms._contracts import ALL_GATHER
from mc2emu.calls._call import Arguments, Call, Device, Request
from mc2emu.calls._costs import LAUNCH, Attend, Cost, GroupedMultiply, Multiply, Product, Stream
from mc2emu.calls._jobs import CUBE, VECTOR, Job, JobGraph
from mc2emu.collectives._collective import collective
from mc2emu.formats._dtypes import BFLOAT16
from mc2emu.machines._scope import SAME, CallFacts, Refusal

_NO_COLLECTIVE = collective(ALL_GATHER, 1, (0,), BFLOAT16, "floor", {})


@cache
def dtype_size(name: str) -> float:
    """Return the bytes in an element, from the bits in its dtype's name. A bool has one byte."""
    bits = re.search(r"[1-9]\d*", name)
    return int(bits[0]) / 8 if bits else 1


class KernelCall(Call):
    """One job on one device. Its arguments are sizes, and its dtypes are torch's names."""

    operands = ()

    @classmethod
    def bind(cls, request: Request) -> Self:
        return cls(request=request, turn=_NO_COLLECTIVE)

    @abstractmethod
    def _job(self, **sizes: Any) -> tuple[str, Cost]:
        """Return the engine and the cost of its job."""

    @property
    def engine(self) -> None:
        return None

    @property
    def refusals(self) -> tuple[Refusal, ...]:
        return ()

    def measured_facts(self) -> CallFacts:
        return CallFacts(self.op, self._facts())

    def start(self, arguments: Arguments, device: Device) -> NoReturn:
        raise TypeError(f"{self.op} is only timed, and cannot be run")

    def outputs(self, rank: int) -> tuple[()]:
        return ()

    def footprint(self) -> int:
        return 0

    def agreed(self) -> dict[str, Any]:
        return {}

    def _graph(self, rank: int) -> JobGraph:
        engine, cost = self._job(**self.request.arguments)
        return JobGraph([Job(engine, self.op, None, (cost,))], launch=(LAUNCH,) * (engine == CUBE))

    def _facts(self) -> dict[str, str | int]:
        return {"dtype": self.request.arguments["dtype"], "bytes": 0}


def _product(k: int, n: int, dtype: str, b_dtype: str, out_dtype: str, transpose_b: bool) -> Product:
    return Product(k, n, *map(dtype_size, (dtype, b_dtype, out_dtype)), transpose_b)


class MatmulKernel(KernelCall):
    def _job(self, **sizes: Any) -> tuple[str, Cost]:
        m = sizes.pop("m")
        return CUBE, Multiply(_product(**sizes), ((m,),))

    def _facts(self) -> dict[str, str | int]:
        sizes = self.request.arguments
        b_dtype = SAME if sizes["b_dtype"] == sizes["dtype"] else sizes["b_dtype"]
        return super()._facts() | {x: sizes[x] for x in "mkn"} | {"b_dtype": b_dtype}


class GroupedKernel(KernelCall):
    def _job(self, **sizes: Any) -> tuple[str, Cost]:
        groups = tuple(sizes.pop("groups"))
        return CUBE, GroupedMultiply(_product(**sizes), groups)


class AttentionKernel(KernelCall):
    def _job(self, **sizes: Any) -> tuple[str, Cost]:
        return CUBE, Attend(size=dtype_size(sizes.pop("dtype")), **sizes)


class VectorKernel(KernelCall):
    def _job(self, **sizes: Any) -> tuple[str, Cost]:
        return VECTOR, Stream(sizes["read"] + sizes["written"])
