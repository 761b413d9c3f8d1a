"""Single-device functions, with which programs prepare operands and compute expected results."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from mc2emu.formats._dtypes import plain_dtype
from mc2emu.npu._matmul import Matmul
from mc2emu.npu._scale_word import scale_word, scales_in
from mc2emu.torch_npu import _shapes
from mc2emu.torch_npu._costs import Kernel, Operand, matmul
from mc2emu.torch_npu._kinds import AS_BYTES, HALVES, WORDS, DTypeCode, kind_of
from mc2emu.torch_npu._operands import SMALL_FLOATS, scaled_floats
from mc2emu.torch_npu._registration import Args, by_autograd, registered
from mc2emu.torch_npu._rules import NotEmulatedError, either, not_emulated, require_feature
from mc2emu.torch_npu._tensors import (
    FRACTAL_NZ,
    ND,
    Tensor,
    TensorArg,
    arg,
    as_torch,
    optional_args,
)


@registered(backward=by_autograd)
def npu_format_cast(
    self: Tensor,
    acl_format: int,
    customize_dtype: DTypeCode | None = None,
    input_dtype: DTypeCode | None = None,
) -> Tensor:
    """Copy a tensor and mark it as ND (2) or NZ (29). The mark affects only argument checks.

    On the device the two dtypes set the shape of the NZ blocks. Here they are only checked.
    """
    for name, code in ("customize_dtype", customize_dtype), ("input_dtype", input_dtype):
        if code is not None:
            kind_of(code, name)
    if acl_format not in (ND, FRACTAL_NZ):
        raise NotEmulatedError(f"only ND and FRACTAL_NZ are emulated, not {acl_format!r}")
    copy = self.clone()
    copy.untyped_storage().npu_format = int(acl_format)
    return copy


@registered(backward=by_autograd)
def npu_dtype_cast(self: Tensor, dtype: DTypeCode, input_dtype: DTypeCode | None = None) -> Tensor:
    """Cast as torch does, between types that torch has. `input_dtype` says what `self` holds."""
    if (kind := kind_of(dtype, "dtype")) in AS_BYTES:
        raise NotEmulatedError(f"a cast to {kind} is not emulated; use a quantizer")
    if input_dtype is not None:
        if (source := kind_of(input_dtype, "input_dtype")) in AS_BYTES:
            raise NotEmulatedError(f"a cast from {source} is not emulated")
        if (held := getattr(torch, source)).itemsize != self.itemsize:
            raise ValueError(f"input is {self.dtype}, which cannot be read as {source}")
        self = self if held == self.dtype else self.view(held)
    return self.to(getattr(torch, kind), copy=True)


@registered(_shapes.trans_quant_param)
def npu_trans_quant_param(
    scale: Tensor, offset: Tensor | None = None, round_mode: int | None = 0
) -> Tensor:
    """Pack float32 scales into int64 words: truncated, or rounded with `round_mode` 1."""
    either(round_mode, "round_mode", 0, 1, None)
    tensors = optional_args(scale=scale, offset=offset).values()
    for tensor in tensors:
        tensor.expect_kind("float32")
    words = scale_word(*(tensor.array for tensor in tensors), nearest=bool(round_mode))
    return as_torch(words.view(np.int64))


def _matmul_cost(args: Args, y: Tensor) -> Kernel:
    kinds = map(_shapes.element_kind, (args.x1, args.x2), (args.x1_dtype, args.x2_dtype))
    return matmul(Operand.of(args.x1), Operand.of(args.x2), Operand.of(y).kind, *kinds)


@registered(_shapes.quant_matmul, cost=_matmul_cost)
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: DTypeCode | None = None,
    x1_dtype: DTypeCode | None = None,
    x2_dtype: DTypeCode | None = None,
    pertoken_scale_dtype: DTypeCode | None = None,
    scale_dtype: DTypeCode | None = None,
    group_sizes: Sequence[int] | None = None,
    y_scale: Tensor | None = None,
) -> Tensor:
    """Return x1 @ x2 * scale * pertoken_scale for a 2-D x2, computed as in the fused functions.

    int8 operands take an int32 bias, before the scales, and give float16 or bfloat16. 8-bit and
    4-bit floats take the scales of npu_mm_all_reduce_base, and a float32 bias after them.
    An int8 result, which is the default `output_dtype`, is not emulated.
    """
    a, b = arg(x1, "x1", x1_dtype), arg(x2, "x2", x2_dtype)
    others = optional_args(bias=bias) | {"dequant_scale": arg(scale, "scale", scale_dtype)}
    if pertoken_scale is not None:
        others["pertoken_scale"] = arg(pertoken_scale, "pertoken_scale", pertoken_scale_dtype)
    not_emulated(y_scale=y_scale)
    out = "int8" if output_dtype is None else kind_of(output_dtype, "output_dtype")
    if a.kind in SMALL_FLOATS:
        not_emulated(offset=offset)
        return _small_float_matmul(a, b, others, out, group_sizes)
    if any(group_sizes or ()):
        raise NotEmulatedError("group_sizes is not emulated for integer operands")
    kinds = a.kind, b.kind, others["bias"].kind if "bias" in others else "int32"
    if kinds != ("int8", "int8", "int32") or out not in HALVES or offset is not None:
        raise NotEmulatedError(
            "of integer operands, only int8 with an int32 bias, no offset, and a float16 or "
            "bfloat16 output_dtype is emulated"
        )
    others["dequant_scale"].expect_kind("float32", "bfloat16", *WORDS)
    options = {name: x.array for name, x in others.items()}
    if (others["dequant_scale"].kind, out) == ("float32", "float16") and pertoken_scale is None:
        # The device first packs such a scale into words.
        options["dequant_scale"] = scales_in(options["dequant_scale"].view(np.uint32))
    matmul = Matmul(a.array, b.array, options)
    return as_torch(matmul.whole(plain_dtype(out, "out")).reshape(*matmul.leading, b.shape[1]))


def _small_float_matmul(
    a: TensorArg,
    b: TensorArg,
    others: dict[str, TensorArg],
    out: str,
    group_sizes: Sequence[int] | None,
) -> Tensor:
    require_feature("has_mx", f"matmul of {a.kind}")
    if len(a.shape) not in (2, 3) or len(b.shape) != 2:
        raise NotEmulatedError(f"only a 2-D x2 is emulated, got {a.shape} and {b.shape}")
    rows, columns = others.get("pertoken_scale"), others["dequant_scale"]
    options = scaled_floats(a, b, rows, columns, others.get("bias"), out, group_sizes)
    options |= {"bias": None, "late_bias": options.get("bias")}
    matmul = Matmul(options["a"], options["b"], options)
    return as_torch(matmul.whole(plain_dtype(out, "out")).reshape(*matmul.leading, b.shape[1]))
