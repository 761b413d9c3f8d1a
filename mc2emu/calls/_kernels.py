"""The kernels of one device, as calls that are bound from sizes. They are timed, and never run."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NoReturn, Self

from mc2emu.algorithms._contracts import ALL_GATHER
from mc2emu.calls import _costs as costs
from mc2emu.calls._call import Arguments, Call, Device, Request
from mc2emu.calls._jobs import CUBE, VECTOR, Job, JobGraph
from mc2emu.calls._vector_kernels import ELEMENTWISE, vector_kernel
from mc2emu.collectives._collective import collective
from mc2emu.formats._dtypes import BFLOAT16
from mc2emu.formats._layout import ceil_div
from mc2emu.machines._scope import SAME, CallFacts, Refusal

Shaped = tuple[Sequence[int], str]  # a shape and a dtype
_NO_COLLECTIVE = collective(ALL_GATHER, 1, (0,), BFLOAT16, "floor", {})
_VECTOR_BLOCK_BYTES = 32
# Speculative decoding checks a few tokens at once, with the kernel that decodes one.
MOST_DECODED = 16
CAUSAL_MASK = 2048, 2048  # the shape of the causal mask that stands for one of any size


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

    @property
    def _sizes(self) -> Arguments:
        return self.request.arguments

    def _one_job(self, engine: str, cost: costs.Cost, *launch: costs.Cost) -> JobGraph:
        return JobGraph([Job(engine, self.op, None, (cost,))], launch=launch)


class MatmulKernel(KernelCall):
    """It has the costs of LocalMatmul, but takes any dtypes."""

    def _graph(self, rank: int) -> JobGraph:
        cost = costs.Multiply(product := self._product(), ((self._sizes["m"],),))
        mixed = costs.mixed_launch(product, self._sizes["out_dtype"])
        return self._one_job(CUBE, cost, costs.LAUNCH, *mixed)

    def _facts(self) -> dict[str, str | int]:
        return {"m": self._sizes["m"], **self._product_facts()}

    def _product(self) -> costs.Product:
        sizes = self._sizes
        a, b, out = (dtype_size(sizes[name]) for name in ("dtype", "b_dtype", "out_dtype"))
        return costs.Product(sizes["k"], sizes["n"], a, b, out, sizes["transpose_b"])

    def _product_facts(self) -> dict[str, str | int]:
        k, n, a, b = (self._sizes[name] for name in ("k", "n", "dtype", "b_dtype"))
        return {"k": k, "n": n, "dtype": a, "b_dtype": SAME if b == a else b}


class GroupedKernel(MatmulKernel):
    """A grouped or a batched matmul."""

    def _graph(self, rank: int) -> JobGraph:
        cost = costs.GroupedMultiply(product := self._product(), self._sizes["groups"])
        mixed = costs.mixed_launch(product, self._sizes["out_dtype"])
        return self._one_job(CUBE, cost, costs.GROUPED_LAUNCH, *mixed)

    def _facts(self) -> dict[str, str | int]:
        groups = self._sizes["groups"]
        m, busy = sum(x * rows for x, rows in groups), sum(x for x, rows in groups if rows)
        return {"m": m, "groups": busy, **self._product_facts()}


class AttentionKernel(KernelCall):
    """Fused attention, forward or backward."""

    def _graph(self, rank: int) -> JobGraph:
        sizes = dict(self._sizes)
        return self._one_job(CUBE, costs.Attend(size=dtype_size(sizes.pop("dtype")), **sizes))

    def _facts(self) -> dict[str, str | int]:
        sizes, sequences = self._sizes, self._sizes["sequences"]
        decodes = all(q_len <= MOST_DECODED for _, q_len, _ in sequences)
        return {name: sizes[name] for name in ("dtype", "heads", "head_dim")} | {
            "phase": "backward" if sizes["backward"] else "decode" if decodes else "prefill",
            "tokens": sum(count * q_len for count, q_len, _ in sequences),
            "kv_len": max((kv_len for *_, kv_len in sequences), default=0),
        }


class VectorKernel(KernelCall):
    """Any operator that the vector cores run alone."""

    def _graph(self, rank: int) -> JobGraph:
        sizes, kernel = self._sizes, vector_kernel(self._sizes["kernel"])
        elements, width = sizes["elements"], max(sizes["width"], 1)
        rows = ceil_div(elements, width) if kernel.takes_rows else 0
        # Aligned rows are taken several at once, unless each has a scale to find.
        row_by_row = kernel.scales_rows or width * dtype_size(sizes["dtype"]) % _VECTOR_BLOCK_BYTES
        work = elements * kernel.instructions, rows, bool(row_by_row)
        return self._one_job(VECTOR, costs.VectorStream(sizes["read"], sizes["written"], *work))

    def _facts(self) -> dict[str, str | int]:
        sizes = self._sizes
        name = "elementwise" if sizes["kernel"] in ELEMENTWISE else sizes["kernel"]
        return {"kernel": name, "dtype": sizes["dtype"], "bytes": sizes["read"] + sizes["written"]}


def vector_sizes(
    kernel: str, inputs: Sequence[Shaped], outputs: Sequence[Shaped]
) -> dict[str, Any]:
    """Return the arguments of a vector kernel that reads and writes these tensors."""
    read, written = (
        int(sum(math.prod(shape) * dtype_size(dtype) for shape, dtype in own))
        for own in (inputs, outputs)
    )
    shape, dtype = max((*inputs, *outputs), key=lambda x: (math.prod(x[0]), dtype_size(x[1])))
    sizes = {"read": read, "written": written, "elements": math.prod(shape)}
    return {"kernel": kernel, "dtype": dtype, "width": (1, *shape)[-1], **sizes}
