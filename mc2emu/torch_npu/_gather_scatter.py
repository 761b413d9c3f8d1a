"""The vendor's all-gather + matmul and matmul + reduce-scatter."""

from __future__ import annotations

from typing import Any

import numpy as np

from mc2emu.torch_npu import _shapes
from mc2emu.torch_npu._fused import check_operands, run, weights
from mc2emu.torch_npu._kinds import HALVES, WORDS, DTypeCode, kind_of
from mc2emu.torch_npu._registration import registered
from mc2emu.torch_npu._rules import Group, calling_on, either, rule
from mc2emu.torch_npu._tensors import Tensor, TensorArg, arg, as_torch, optional_args

_OPTIONS = {"bias": "bias", "x1_scale": "pertoken_scale", "x2_scale": "dequant_scale"}


@registered(_shapes.all_gather_mm)
def npu_all_gather_base_mm(
    self: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    gather_index: int = 0,
    gather_output: bool = True,
    comm_turn: int = 0,
    output_dtype: DTypeCode | None = None,
    comm_mode: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Gather the ranks' (m, k) rows, and return (rows @ x2 + bias, rows).

    Without `gather_output`, the second result is empty. int8 operands need comm_mode "aiv" and an
    `x2_scale` of shape (1, n) or (n,); `x1_scale` is (m, 1). Their result is float16 if `x2_scale`
    is packed, and otherwise `output_dtype`, by default bfloat16.
    """
    with calling_on(hcom, world_size) as group:
        either(gather_index, "gather_index", 0)
        _check_ranks(group)
        x1, others = arg(self, "x1"), optional_args(bias=bias, x1_scale=x1_scale, x2_scale=x2_scale)
        b = arg(x2, "x2")
        _check_bias(x1, others, comm_mode)
        arguments = plain_or_int8(x1, b, others, comm_turn, output_dtype, comm_mode)
        arguments["return_gathered"] = gather_output
        result = run("all_gather_matmul", group, comm_mode, arguments, b)
        product, rows = result if gather_output else (result, np.empty(0, x1.array.dtype))
        return as_torch(product), as_torch(rows)


@registered(_shapes.mm_reduce_scatter)
def npu_mm_reduce_scatter_base(
    self: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    *,
    reduce_op: str | None = "sum",
    bias: Tensor | None = None,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    comm_turn: int = 0,
    output_dtype: DTypeCode | None = None,
    comm_mode: str | None = None,
) -> Tensor:
    """Sum self @ x2 + bias over the ranks, and return this rank's share of the rows.

    Every rank adds its own bias. int8 operands are as in npu_all_gather_base_mm.
    """
    with calling_on(hcom, world_size, reduce_op) as group:
        _check_ranks(group)
        x1, others = arg(self, "x1"), optional_args(bias=bias, x1_scale=x1_scale, x2_scale=x2_scale)
        b = arg(x2, "x2")
        _check_bias(x1, others, comm_mode)
        arguments = plain_or_int8(x1, b, others, comm_turn, output_dtype, comm_mode)
        return as_torch(run("matmul_reduce_scatter", group, comm_mode, arguments, b))


def _check_ranks(group: Group) -> None:
    rule(group.size <= 32, f"world_size may be at most 32, got {group.size}")


def _check_bias(x1: TensorArg, others: dict[str, TensorArg], comm_mode: str | None) -> None:
    if "bias" in others and comm_mode != "aiv":
        others["bias"].expect_kind(x1.kind)


def plain_or_int8(
    x1: TensorArg,
    x2: TensorArg,
    others: dict[str, TensorArg],
    comm_turn: int,
    output_dtype: DTypeCode | None,
    comm_mode: str | None,
) -> dict[str, Any]:
    """Check 16-bit or int8 operands, bias and scales. Return the Communicator's arguments."""
    check_operands(x1, x2, comm_turn, axes=(2,))
    x1.expect_kind(*HALVES, "int8")
    x2.expect_kind(x1.kind, why="like x1")
    rule(comm_mode == "aiv" or not x2.is_nz, "x2 in the NZ format needs comm_mode 'aiv'")
    m, n, out = x1.shape[0], x2.shape[1], None
    if x1.kind == "int8":
        rule(comm_mode == "aiv", f"int8 operands need comm_mode 'aiv', got {comm_mode!r}")
        rule("x2_scale" in others, "int8 operands need x2_scale")
    else:
        rule(others.keys() <= {"bias"}, f"x1_scale and x2_scale are for int8, not {x1.kind}")
    if scale := others.get("x1_scale"):
        scale.expect_kind("float32")
        scale.expect_shape((m, 1), (m,))
    if scale := others.get("x2_scale"):
        scale.expect_kind("float32", *WORDS)
        scale.expect_shape((1, n), (n,))
        out = "float16" if scale.kind in WORDS else "bfloat16"
    # The device ignores output_dtype with 16-bit operands, and with a packed scale.
    if output_dtype is not None and x1.kind not in HALVES and out != "float16":
        out = kind_of(output_dtype, "output_dtype")
    if bias := others.get("bias"):
        bias.expect_kind(out or x1.kind, "float32")
        bias.expect_shape((n,))
    return {
        "a": x1.array,
        **weights(x1, x2),
        **{_OPTIONS[name]: tensor.array for name, tensor in others.items()},
        **({"dequant_scale": scale.values} if scale else {}),
        "out_dtype": out,
    }
