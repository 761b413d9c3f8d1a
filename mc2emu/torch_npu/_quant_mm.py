"""The vendor's all-gather + matmul and matmul + reduce-scatter for low-bit operands."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mc2emu.formats._tensor import QuantizedTensor
from mc2emu.machines._chips import Chip
from mc2emu.torch_npu import _shapes
from mc2emu.torch_npu._fused import check_operands, run
from mc2emu.torch_npu._gather_scatter import plain_or_int8
from mc2emu.torch_npu._kinds import E8M0, FP4, HALVES, DTypeCode, kind_of
from mc2emu.torch_npu._operands import SMALL_FLOATS, scaled_floats
from mc2emu.torch_npu._registration import registered
from mc2emu.torch_npu._rules import Group, NotEmulatedError, calling_on, either, rule
from mc2emu.torch_npu._tensors import Tensor, TensorArg, arg, as_torch, optional_args


@registered(lambda args: (*_shapes.all_gather_mm(args), None))
def npu_all_gather_quant_mm(
    self: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    quant_scale: Tensor | None = None,
    block_size: int = 0,
    gather_index: int = 0,
    gather_output: bool = True,
    comm_turn: int = 0,
    group_sizes: Sequence[int] | None = None,
    amax_output: bool = False,
    y_dtype: DTypeCode | None = None,
    x1_dtype: DTypeCode | None = None,
    x2_dtype: DTypeCode | None = None,
    x1_scale_dtype: DTypeCode | None = None,
    x2_scale_dtype: DTypeCode | None = None,
    comm_mode: str | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Gather the ranks' low-bit rows, and return (their scaled product with x2, the rows, None).

    The scales are per tensor, per block of 128 x 128, or MX. With per-tensor scales, the bias is
    added before scaling, and each rank applies its own `x1_scale` to all gathered rows.
    Before the 950 it needs comm_mode "aiv".
    """
    arguments = dict(locals())
    with calling_on(hcom, world_size) as group:
        either(gather_index, "gather_index", 0)
        result = _run("all_gather_matmul", group, arguments, return_gathered=gather_output)
        y, rows = result if gather_output else (result, np.empty(0, f"u{self.element_size()}"))
        data = rows.data if isinstance(rows, QuantizedTensor) else rows
        return as_torch(y), as_torch(data).view(self.dtype), None


@registered(lambda args: (_shapes.mm_reduce_scatter(args), None))
def npu_quant_mm_reduce_scatter(
    self: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    reduce_op: str | None = "sum",
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    quant_scale: Tensor | None = None,
    block_size: int = 0,
    comm_turn: int = 0,
    group_sizes: Sequence[int] | None = None,
    amax_output: bool = False,
    y_dtype: DTypeCode | None = None,
    x1_dtype: DTypeCode | None = None,
    x2_dtype: DTypeCode | None = None,
    x1_scale_dtype: DTypeCode | None = None,
    x2_scale_dtype: DTypeCode | None = None,
    comm_mode: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Sum the ranks' scaled products in `y_dtype`, and return (this rank's share of rows, None).

    The scales are as in npu_all_gather_quant_mm. Every rank adds its bias after scaling.
    """
    arguments = dict(locals())
    with calling_on(hcom, world_size, reduce_op) as group:
        return as_torch(_run("matmul_reduce_scatter", group, arguments)), None


def _run(op: str, group: Group, arguments: Mapping[str, Any], **own: Any) -> Any:
    gathers, mode = "gather_index" in arguments, arguments["comm_mode"]
    rule(
        arguments["quant_scale"] is None
        and not (arguments["block_size"] or arguments["amax_output"]),
        "quant_scale, block_size and amax_output are reserved, and must be None, 0 and False",
    )
    x1 = arg(arguments["self"], "x1", arguments["x1_dtype"])
    x2 = arg(arguments["x2"], "x2", arguments["x2_dtype"])
    if x1.kind in ("int4", "int32"):
        raise NotEmulatedError("int4 operands are not emulated")
    others = optional_args(bias=arguments["bias"]) | {
        name: arg(arguments[name], name, arguments[f"{name}_dtype"])
        for name in ("x1_scale", "x2_scale")
        if arguments[name] is not None
    }
    code, turn, sizes = arguments["y_dtype"], arguments["comm_turn"], arguments["group_sizes"]
    out = None if code is None else kind_of(code, "y_dtype")
    rule(x1.kind in HALVES or out, f"{x1.kind} operands need y_dtype")
    usual = None if gathers else "aiv"
    if x1.kind in SMALL_FLOATS:
        check_operands(x1, x2, turn, axes=(2,))
        own |= _small_floats(x1, x2, others, out, sizes, gathers)
    else:
        own |= plain_or_int8(x1, x2, others, turn, code, mode or usual)
        result = own["out_dtype"] or x1.kind
        rule(out in (None, result), f"these operands give {result}, so y_dtype cannot be {out}")

    def rules(chip: Chip) -> Iterator[str]:
        if "aiv" in chip.comm_modes:
            if (mode or usual) != "aiv":
                yield f"comm_mode must be 'aiv', got {mode!r}"
        else:
            yield from (f"{x.name} must have the ND format, not NZ" for x in in_nz)
            if x1.kind in HALVES and any(sizes or ()):
                yield f"{x1.kind} operands take no group_sizes, got {sizes}"

    in_nz = [x for x in (x2, *others.values()) if x.is_nz]
    return run(op, group, mode, own, x2, own_rules=rules, usual_mode=usual)


def _small_floats(
    x1: TensorArg,
    x2: TensorArg,
    others: Mapping[str, TensorArg],
    out: str | None,
    group_sizes: Sequence[int] | None,
    gathers: bool,
) -> dict[str, Any]:
    if not others.keys() >= {"x1_scale", "x2_scale"}:
        raise ValueError(f"{x1.kind} operands need x1_scale and x2_scale")
    rows, columns = others["x1_scale"], others["x2_scale"]
    rule(
        len(rows.shape) > 1 or rows.shape == columns.shape == (1,),
        f"scales for whole tensors must have shape (1,), got {rows.shape} and {columns.shape}",
    )
    if gathers and len(rows.shape) == 2 and rows.kind != E8M0:
        m = x1.shape[0]
        rule(m % 128 == 0, f"with scales for blocks, x1 must have a multiple of 128 rows, got {m}")
    if gathers and x2.kind in FP4:
        rule(x2.array.T.flags.c_contiguous, "an fp4 x2 must be transposed: pass w.t()")
    own = scaled_floats(x1, x2, rows, columns, others.get("bias"), out, group_sizes)
    if not gathers or rows.kind == E8M0:
        own["late_bias"] = own.pop("bias", None)
    return own
