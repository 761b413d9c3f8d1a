"""Translate the operands of the vendor's matmul + all-reduce to the Communicator's arguments."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mc2emu._arguments import whole_number
from mc2emu.formats._dtypes import FLOAT32, Array
from mc2emu.formats._format import Format
from mc2emu.formats._layout import ceil_div
from mc2emu.formats._tensor import QuantizedTensor
from mc2emu.torch_npu._fused import weights
from mc2emu.torch_npu._kinds import E8M0, FP4, FP8, HALVES, WORDS
from mc2emu.torch_npu._rules import NotEmulatedError, either, rule
from mc2emu.torch_npu._tensors import TensorArg

_BYTE_FLOATS = *FP8, "hifloat8"
SMALL_FLOATS = *_BYTE_FLOATS, *FP4
NEEDS_PACKING = "without pertoken_scale (npu_trans_quant_param packs a float32)"
_BLOCK = 128
_Others = Mapping[str, TensorArg]


def operands(
    x1: TensorArg,
    x2: TensorArg,
    others: _Others,
    out: str | None,
    antiquant_group_size: int,
    group_sizes: Sequence[int] | None,
) -> tuple[dict[str, Any], int]:
    """Check the operands, bias and scales. Return the Communicator's arguments, and n."""
    group = whole_number(antiquant_group_size, "antiquant_group_size", 0)
    blocks = None
    if x1.kind in SMALL_FLOATS:
        rule(out, f"{x1.kind} operands need y_dtype")
        arguments, blocks = _small_floats(x1, x2, others)
        result_kind, bias_kind = out or "bfloat16", "float32"
    elif x1.kind == "int8":
        arguments = _int8(x1, x2, others)
        scale = others.get("dequant_scale")
        result_kind = "bfloat16" if scale and scale.kind == "bfloat16" else "float16"
        bias_kind = "int32"
    else:
        arguments = _halves(x1, x2, others, group)
        result_kind = bias_kind = x1.kind
        out = None if x1.kind in HALVES else out  # the device ignores it
    rule(
        out in (None, result_kind), f"these operands give {result_kind}, so y_dtype cannot be {out}"
    )
    if (sizes := [*(group_sizes or ())]) and len(sizes) != 3:
        raise ValueError(f"group_sizes must be (m, n, k), got {sizes}")
    # The device infers a size that is given as 0, and reads none unless the scales have groups.
    if blocks and any(size not in (0, block) for size, block in zip(sizes, blocks, strict=False)):
        raise ValueError(f"group_sizes must be {blocks} for these scales, got {sizes}")

    n = arguments["b"].shape[not arguments["transpose_b"]]
    if bias := others.get("bias"):
        bias.expect_kind(bias_kind, why=f"with {x1.kind} operands")
        bias.expect_shape((n,))
    vectors = {name: x.values if "scale" in name else x.array for name, x in others.items()}
    options = {"antiquant_group_size": group, "out_dtype": out or result_kind}
    return vectors | options | arguments, n


def scaled_floats(
    x1: TensorArg,
    x2: TensorArg,
    rows: TensorArg | None,
    columns: TensorArg,
    bias: TensorArg | None,
    out: str | None,
    group_sizes: Sequence[int] | None,
) -> dict[str, Any]:
    """Check 8-bit or 4-bit float operands, and return the Communicator's arguments.

    `rows` and `columns` are the scales of x1 and x2. x1 may have one scale for all its rows.
    """
    if not rows or len(rows.shape) == 1:
        rule(not any(group_sizes or ()), f"these scales take no group_sizes, got {group_sizes}")
    if columns.kind == E8M0 and not x2.array.T.flags.c_contiguous:
        # Unlike matmul + all-reduce, these functions take MX weights that are stored as (k, n).
        if x2.kind in FP4:
            raise NotEmulatedError("an fp4 x2 is emulated only if it is transposed")
        columns.expect_shape((ceil_div(x2.shape[0], 64), x2.shape[1], 2))
        x2 = x2._replace(array=np.asfortranarray(x2.array))
        columns = columns._replace(array=columns.array.swapaxes(0, 1).copy().swapaxes(0, 1))
    if rows and rows.shape == (1,) and columns.array.size == 1:
        for scale in rows, columns:
            scale.expect_kind("float32")
        with np.errstate(all="ignore"):
            columns = columns._replace(array=rows.array * columns.array)
        rows = None
    elif rows and rows.shape == (1,):
        rows = rows._replace(array=rows.array.repeat(math.prod(x1.shape[:-1])))
    either(out, "the result's dtype", None, *HALVES, "float32")
    named = {"pertoken_scale": rows, "dequant_scale": columns, "bias": bias}
    return operands(x1, x2, {name: x for name, x in named.items() if x}, out, 0, group_sizes)[0]


def _halves(x1: TensorArg, x2: TensorArg, others: _Others, group: int) -> dict[str, Any]:
    """Return the arguments for float operands, or for weight-only quantization."""
    if x1.kind not in (*HALVES, "float32"):
        raise ValueError(
            f"x1 must be a float or int8, got {x1.kind}; "
            "give x1_dtype to read its bytes as another type"
        )
    rule(
        not others.keys() & {"dequant_scale", "pertoken_scale"},
        f"{x1.kind} operands take neither dequant_scale nor pertoken_scale",
    )
    if x2.kind in FP4:
        raise ValueError(f"x2 must be an 8-bit float, int8 or int4 with {x1.kind}, got {x2.kind}")
    if x2.kind in (*_BYTE_FLOATS, "int8", "int4") and "antiquant_scale" not in others:
        raise ValueError(f"{x2.kind} weights with a {x1.kind} x1 need antiquant_scale")
    if x2.kind == "int4":
        # Two to a byte, along the axis that is contiguous in memory.
        rows = x2.array.T if x2.transposed else x2.array
        codes = _unscaled(rows, "int4").dequantize().astype("int4")
        x2 = x2._replace(array=codes.T if x2.transposed else codes)
    k, n = x2.shape
    rule(
        group % 32 == 0 and (group < k or not group * k),
        f"antiquant_group_size must be 0 or a multiple of 32 below k = {k}, got {group}",
    )
    for name in others.keys() & {"antiquant_scale", "antiquant_offset"}:
        others[name].expect_kind(x1.kind, why="like x1")
        others[name].expect_shape(*([(ceil_div(k, group), n)] if group else [(1,), (n,), (1, n)]))
        alike = not group or min(k, n) < 2 or others[name].transposed == x2.transposed
        rule(alike, f"{name} must be a transposed view if x2 is one, and not otherwise")
    if (offset := others.get("antiquant_offset")) and (scale := others.get("antiquant_scale")):
        offset.expect_shape(scale.shape)
    arguments = {"a": x1.array, **weights(x1, x2)}
    if x2.kind == "hifloat8":
        return arguments | {"b": _unscaled(x2.array.T, x2.kind), "transpose_b": True}
    return arguments


def _int8(x1: TensorArg, x2: TensorArg, others: _Others) -> dict[str, Any]:
    if x2.kind != "int8":
        raise ValueError(f"x2 must be int8 like x1, got {x2.kind}")
    _check_vectors(x1, x2, others)
    if (scale := others.get("dequant_scale")) and "pertoken_scale" in others:
        scale.expect_kind("float32", "bfloat16", why="with pertoken_scale")
    elif scale:
        scale.expect_kind(*WORDS, "bfloat16", why=NEEDS_PACKING)
    return {"a": x1.array, **weights(x1, x2)}


def _small_floats(
    x1: TensorArg, x2: TensorArg, others: _Others
) -> tuple[dict[str, Any], list[int] | None]:
    """Return the arguments, and the (m, n, k) block of one scale if the scales vary along k."""
    if x2.kind not in SMALL_FLOATS:
        raise ValueError(f"x2 must be an 8-bit or 4-bit float like x1, got {x2.kind}")
    weights(x1, x2)
    columns, rows = others.get("dequant_scale"), others.get("pertoken_scale")
    folded_in = {"transpose_b": True, "dequant_scale": None, "pertoken_scale": None}
    if x1.kind in FP4 or x2.kind in FP4 or any(x and x.kind == E8M0 for x in (columns, rows)):
        return _mx(x1, x2, rows, columns) | folded_in, [1, 1, 32]
    if columns and rows and len(rows.shape) > 1:
        rule("bias" not in others, "scales for blocks of 128 x 128 cannot go with a bias")
        return _per_block(x1, x2, rows, columns) | folded_in, [_BLOCK] * 3
    _check_vectors(x1, x2, others)
    if columns:
        columns.expect_kind("float32", *WORDS, why="or e8m0")
    if "hifloat8" not in (x1.kind, x2.kind):
        return {"a": x1.array, **weights(x1, x2)}, None
    a, b = _unscaled(x1.array, x1.kind), _unscaled(x2.array.T, x2.kind)
    return {"a": a, "b": b, "transpose_b": True}, None


def _check_vectors(x1: TensorArg, x2: TensorArg, others: _Others) -> None:
    rule("dequant_scale" in others, f"{x1.kind} operands need dequant_scale")
    if scale := others.get("dequant_scale"):
        scale.expect_shape((1,), x2.shape[1:], (1, x2.shape[1]))
    if scale := others.get("pertoken_scale"):
        scale.expect_kind("float32")
        scale.expect_shape((math.prod(x1.shape[:-1]),))


def _mx(
    x1: TensorArg, x2: TensorArg, rows: TensorArg | None, columns: TensorArg | None
) -> dict[str, Any]:
    if not (rows and columns and rows.kind == columns.kind == E8M0):
        raise ValueError("MX operands need both dequant_scale and pertoken_scale in e8m0")
    if not x2.array.T.flags.c_contiguous:
        text = "an MX x2 must be transposed: pass w.t() for weights w of shape (n, k)"
        if x2.kind in FP4:
            raise ValueError(text)
        rule(False, text)
    *leading, width = x1.shape
    n, pairs = x2.shape[1], ceil_div(width * (2 if x1.kind in FP4 else 1), 64)
    # The scales of w are stored as (n, pairs, 2). Callers may or may not transpose them with w.
    scales = columns.array
    if scales.shape == (pairs, n, 2) and scales.swapaxes(0, 1).flags.c_contiguous:
        scales = scales.swapaxes(0, 1)
    columns._replace(array=scales).expect_shape((n, pairs, 2))
    rows.expect_shape((math.prod(leading), pairs, 2), (*leading, pairs, 2))
    return {
        "a": QuantizedTensor(x1.array, rows.array.ravel(), Format(x1.kind, "e8m0", 32)),
        "b": QuantizedTensor(x2.array.T, scales, Format(x2.kind, "e8m0", 32)),
    }


def _per_block(x1: TensorArg, x2: TensorArg, rows: TensorArg, columns: TensorArg) -> dict[str, Any]:
    def grouped(x: Array, kind: str, scales: Array) -> QuantizedTensor:
        per_row = scales.repeat(_BLOCK, axis=-2)[..., : x.shape[-2], :]
        return QuantizedTensor(x, per_row, Format(kind, "float32", _BLOCK))

    for x, scales in (x1, rows), (x2, columns):
        scales.expect_kind("float32", why="or e8m0")
        wanted = (*x.shape[:-2], *(ceil_div(length, _BLOCK) for length in x.shape[-2:]))
        if scales.shape != wanted:
            raise ValueError(
                f"a pertoken_scale of several axes is for blocks of 128 x 128, so {scales.name} "
                f"must have shape {wanted}; got {scales.shape}"
            )
    return {
        "a": grouped(x1.array, x1.kind, rows.array),
        "b": grouped(x2.array.T, x2.kind, columns.array.T),
    }


def _unscaled(data: Array, kind: str) -> QuantizedTensor:
    """Wrap elements that NumPy has no type for."""
    groups = ceil_div(data.shape[-1] * (2 if kind == "int4" else 1), _BLOCK)
    ones = np.ones((*data.shape[:-1], groups), FLOAT32)
    return QuantizedTensor(data, ones, Format(kind, "float32", _BLOCK))
