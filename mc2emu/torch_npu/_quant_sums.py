"""The vendor's sums of quantized tensors."""

from __future__ import annotations

from mc2emu.formats._format import SCALES, Format
from mc2emu.formats._layout import ceil_div
from mc2emu.formats._tensor import QuantizedTensor
from mc2emu.torch_npu import _shapes
from mc2emu.torch_npu._kinds import E8M0, FP4, FP8, DTypeCode, kind_of
from mc2emu.torch_npu._registration import registered
from mc2emu.torch_npu._rules import Group, calling_on, rule
from mc2emu.torch_npu._tensors import Tensor, TensorArg, arg, as_torch


@registered(_shapes.quant_all_reduce)
def npu_quant_all_reduce(
    x: Tensor,
    scales: Tensor,
    hcom: str,
    world_size: int,
    *,
    reduce_op: str | None = "sum",
    output_dtype: DTypeCode | None = None,
    x_dtype: DTypeCode | None = None,
    scales_dtype: DTypeCode | None = None,
) -> Tensor:
    """Sum x * scales over the ranks, into bfloat16 by default.

    `x` is (..., H). `scales` is float32 (..., H / 128), or e8m0 (..., H / 64, 2). Each rank starts
    the sum with its own tensor, so the ranks' last bits may differ.
    """
    with calling_on(hcom, world_size, reduce_op) as group:
        q = _payload(arg(x, "x", x_dtype), arg(scales, "scales", scales_dtype))
        return _sum("quant_all_reduce", group, q, output_dtype)


@registered(_shapes.quant_reduce_scatter)
def npu_quant_reduce_scatter(
    x: Tensor,
    scales: Tensor,
    hcom: str,
    world_size: int,
    *,
    reduce_op: str | None = "sum",
    output_dtype: DTypeCode | None = None,
    x_dtype: DTypeCode | None = None,
    scales_dtype: DTypeCode | None = None,
) -> Tensor:
    """Sum as npu_quant_all_reduce does, and return this rank's share of the rows, as 2-D."""
    with calling_on(hcom, world_size, reduce_op) as group:
        q = _payload(arg(x, "x", x_dtype), arg(scales, "scales", scales_dtype))
        return _sum("quant_reduce_scatter", group, q, output_dtype)


def _payload(x: TensorArg, scales: TensorArg) -> QuantizedTensor:
    if x.kind not in ("int8", "hifloat8", *FP8, *FP4, "int4"):
        raise ValueError(f"x must be int8, hifloat8 (by x_dtype) or an 8-bit float, got {x.kind}")
    if scales.kind not in ("float32", E8M0):
        raise ValueError(f"scales must be float32 or e8m0 (by scales_dtype), got {scales.kind}")
    rule(x.array.size, f"x may not be empty, got {x.shape}")
    x.expect_nd()
    scales.expect_nd()
    scale = "e8m0" if scales.kind == E8M0 else "float32"
    q = QuantizedTensor(x.array, scales.array, Format(x.kind, scale, SCALES[scale].group))
    *rows, groups = q.scales.shape
    scales.expect_shape((*rows, ceil_div(groups, 2), 2) if scale == "e8m0" else (*rows, groups))
    return q


def _sum(name: str, group: Group, q: QuantizedTensor, code: DTypeCode | None) -> Tensor:
    out = "bfloat16" if code is None else kind_of(code, "output_dtype")
    return as_torch(group.run(name, lambda _: {"x": q, "out_dtype": out}))
