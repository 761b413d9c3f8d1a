"""Converts a whole array to a dtype or a format."""

from __future__ import annotations

from typing import overload

from mc2emu.formats import _kernel
from mc2emu.formats._dtypes import FLOAT32, Array, DType
from mc2emu.formats._feedback import ErrorFeedback, keep_residual, with_residual
from mc2emu.formats._format import Encoding, Format, has_tensor_scale, is_stochastic
from mc2emu.formats._layout import whole
from mc2emu.formats._noise import derived
from mc2emu.formats._tensor import QuantizedTensor, Tensor, empty, set_tensor_scale, stored
from mc2emu.formats._tensor_scale import tensor_scale_for


@overload
def convert(x: Array, encoding: DType) -> Array: ...
@overload
def convert(
    x: Array, encoding: Format, scale_rule: str = ..., seed: int = ...
) -> QuantizedTensor: ...
@overload
def convert(x: Array, encoding: Encoding, scale_rule: str = ..., seed: int = ...) -> Tensor: ...
def convert(x: Array, encoding: Encoding, scale_rule: str = "floor", seed: int = 0) -> Tensor:
    """Cast or quantize a contiguous plain array. Return `x` if it has the dtype already."""
    if not isinstance(encoding, Format) and x.dtype == encoding:
        return x
    out = empty(x.shape, encoding, scale_rule)
    convert_into(out, x, seed)
    return out


def convert_into(out: Tensor, x: Array, seed: int, feedback: ErrorFeedback | None = None) -> None:
    """Cast or quantize `x` into `out`, which must have the same shape and not overlap it."""
    span = whole(x.shape)
    if not isinstance(out, QuantizedTensor):
        _kernel.add([stored(x)], stored(out), span)
        return
    if feedback is not None:
        x = with_residual(feedback, "payload", [stored(x)], span)
    object.__setattr__(out, "seed", seed)
    if has_tensor_scale(out.format):
        set_tensor_scale(out, tensor_scale_for(out.format, _kernel.largest_magnitude(x)))
    noise = derived(seed) if is_stochastic(out.format) else 0
    _kernel.add([stored(x)], stored(out), span, scale_rule=out.scale_rule, noise=noise)
    if feedback is not None:
        keep_residual(feedback, "payload", x, stored(out), span)


def rounded(x: Array, dtype: DType) -> Array:
    """Round a contiguous plain array to a dtype, and return it as float32."""
    return convert(convert(x, dtype), FLOAT32)
