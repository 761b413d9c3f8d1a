"""The vendor's matmul + all-reduce, with and without an RMS norm."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from mc2emu.machines._chips import Chip
from mc2emu.torch_npu import _shapes
from mc2emu.torch_npu._fused import check_operands, run
from mc2emu.torch_npu._kinds import FP8, HALVES, WORDS, DTypeCode, kind_of
from mc2emu.torch_npu._operands import NEEDS_PACKING, SMALL_FLOATS, operands
from mc2emu.torch_npu._registration import registered
from mc2emu.torch_npu._rules import calling_on, either, rule
from mc2emu.torch_npu._tensors import Tensor, TensorArg, arg, as_torch, optional_args


@registered(_shapes.mm_all_reduce)
def npu_mm_all_reduce_base(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    *,
    reduce_op: str | None = "sum",
    bias: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    x3: Tensor | None = None,
    dequant_scale: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    comm_quant_scale_1: Tensor | None = None,
    comm_quant_scale_2: Tensor | None = None,
    antiquant_group_size: int = 0,
    comm_turn: int = 0,
    group_sizes: Sequence[int] | None = None,
    y_dtype: DTypeCode | None = None,
    x1_dtype: DTypeCode | None = None,
    x2_dtype: DTypeCode | None = None,
    dequant_scale_dtype: DTypeCode | None = None,
    pertoken_scale_dtype: DTypeCode | None = None,
    comm_quant_mode: int = 0,
    comm_mode: str | None = None,
) -> Tensor:
    """Sum x1 @ x2 + bias + x3 over the ranks. Every rank adds its own bias.

    These are the operands [NPU]. x2 is (k, n), and may be a transposed view. "16" is float16 or
    bfloat16, and "words" are the scales that npu_trans_quant_param returns.

        x1         x2               scales                                  bias     result
        16         the same                                                 as x1    as x1
        16         int8; int4 by    antiquant_scale, and optionally         as x1    as x1
                   x2_dtype         antiquant_offset
        16         e4m3, HiFloat8   antiquant_scale, for each column        as x1    as x1
        int8       int8             dequant_scale: bfloat16 or words; with  int32    bfloat16 if
                                    pertoken_scale, bfloat16 or float32              the scale is,
                                                                                     else float16
        fp8, hif8  the same         dequant_scale: words; with              float32  y_dtype
                                    pertoken_scale, also float32
        fp8, hif8  the same         both float32, for blocks of 128 x 128   none     y_dtype
        fp8, e2m1  the same,        both e8m0: (m, k / 64, 2), and          float32  y_dtype
                   transposed       (n, k / 64, 2) or a transposed view

    Scales for blocks apply to the operands before they are multiplied, and two int4 weights share a
    byte along the axis that is contiguous in memory; both are our choice.

    With the comm_quant scales the products are sent as int8, and with `comm_quant_mode=1` in the
    8-bit float type of x1.
    """
    with calling_on(hcom, reduce_op=reduce_op) as group:
        a, b = arg(x1, "x1", x1_dtype), arg(x2, "x2", x2_dtype)
        check_operands(a, b, comm_turn, axes=(2, 3))
        others = optional_args(
            bias=bias, antiquant_scale=antiquant_scale, antiquant_offset=antiquant_offset
        )
        for name, scale, code in [
            ("dequant_scale", dequant_scale, dequant_scale_dtype),
            ("pertoken_scale", pertoken_scale, pertoken_scale_dtype),
        ]:
            if scale is not None:
                others[name] = arg(scale, name, code)
            elif code is not None:
                raise ValueError(f"{name}_dtype is given without {name}")
        out = None if y_dtype is None else kind_of(y_dtype, "y_dtype")
        arguments, n = operands(a, b, others, out, antiquant_group_size, group_sizes)
        if a.kind in SMALL_FLOATS and pertoken_scale is None and "dequant_scale" in others:
            others["dequant_scale"].expect_kind(*WORDS, why=NEEDS_PACKING)

        epilogue = optional_args(
            x3=x3, comm_quant_scale_1=comm_quant_scale_1, comm_quant_scale_2=comm_quant_scale_2
        )
        for name, tensor in epilogue.items():
            tensor.expect_kind(arguments["out_dtype"], why="like the result")
            tensor.expect_shape(*([(*a.shape[:-1], n)] if name == "x3" else [(n,), (1, n)]))
            arguments[name] = tensor.array
        first, second = (epilogue.get(f"comm_quant_scale_{number}") for number in (1, 2))
        if first and second:
            second.expect_shape(first.shape)
        arguments |= _communication(comm_quant_mode, a)
        rules = partial(_nz_rules, a, b, others)
        return as_torch(run("matmul_all_reduce", group, comm_mode, arguments, b, own_rules=rules))


@registered(_shapes.mm_all_reduce_add_rms_norm)
def npu_mm_all_reduce_add_rms_norm(
    x1: Tensor,
    x2: Tensor,
    residual: Tensor,
    gamma: Tensor,
    hcom: str,
    *,
    reduce_op: str | None = "sum",
    epsilon: float = 1e-6,
    bias: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    dequant_scale: Tensor | None = None,
    antiquant_group_size: int = 0,
    comm_turn: int = 0,
) -> tuple[Tensor, Tensor]:
    """Return y = npu_mm_all_reduce_base(...) + residual, and its RMS norm times gamma.

    `residual` and both results are (b, s, n), even for a 2-D x1. This is MindSpeed's function.
    """
    with calling_on(hcom, reduce_op=reduce_op) as group:
        a, b = arg(x1, "x1"), arg(x2, "x2")
        a.expect_kind(*HALVES, "int8")
        check_operands(a, b, comm_turn, axes=(2, 3))
        others = optional_args(
            bias=bias,
            antiquant_scale=antiquant_scale,
            antiquant_offset=antiquant_offset,
            dequant_scale=dequant_scale,
        )
        arguments, n = operands(a, b, others, None, antiquant_group_size, None)
        added, factor = arg(residual, "residual"), arg(gamma, "gamma")
        for tensor in added, factor:
            tensor.expect_kind(arguments["out_dtype"], why="like the result")
        rule(len(added.shape) == 3, f"residual must be (b, s, {n}), got {added.shape}")
        factor.expect_shape((n,))
        arguments |= {"epsilon": epsilon, "residual": added.array, "gamma": factor.array}
        op, rules = "matmul_all_reduce_add_rms_norm", partial(_nz_rules, a, b, others)
        y, norm = run(op, group, None, arguments, b, own_rules=rules)
        return as_torch(y), as_torch(norm)


def _nz_rules(
    x1: TensorArg, x2: TensorArg, others: Mapping[str, TensorArg], chip: Chip
) -> Iterator[str]:
    if x2.is_nz and x1.kind in HALVES:
        scale = others.get("antiquant_scale")
        by_column = scale and scale.shape in (x2.shape[1:], (1, x2.shape[1]))
        if not (chip.nz_weights and x2.kind == "int8" and by_column):
            but = ", unless it is int8 with a scale for each column" * chip.nz_weights
            yield f"x2 must have the ND format, not NZ{but}"


def _communication(comm_quant_mode: int, x1: TensorArg) -> dict[str, Any]:
    either(comm_quant_mode, "comm_quant_mode", 0, 1)
    if comm_quant_mode == 0:
        return {}
    if x1.kind not in FP8:
        raise ValueError(f"comm_quant_mode 1 needs x1 in {' or '.join(FP8)}, got {x1.kind}")
    return {"comm_format": x1.kind, "deterministic": True}
