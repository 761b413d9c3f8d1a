"""Converts a whole array to a dtype or a format."""

from __future__ import annotations

from typing import overload

from mc2emu.formats import _kernel
from mc2emu.formats._dtypes import FLOAT32, Array, DType
from mc2emu.formats._format import Encoding, Format
from mc2emu.formats._layout import whole
from mc2emu.formats._tensor import QuantizedTensor, Tensor, empty, stored


@overload
def convert(x: Array, encoding: DType) -> Array: ...
@overload
def convert(x: Array, encoding: Format, scale_rule: str = ...) -> QuantizedTensor: ...
@overload
def convert(x: Array, encoding: Encoding, scale_rule: str = ...) -> Tensor: ...
def convert(x: Array, encoding: Encoding, scale_rule: str = "floor") -> Tensor:
    """Cast or quantize a contiguous plain array. One that needs neither is not copied."""
    if x.dtype == encoding:
        return x
    out = empty(x.shape, encoding, scale_rule)
    _kernel.add([stored(x)], stored(out), whole(x.shape), scale_rule=scale_rule)
    return out


def rounded(x: Array, dtype: DType) -> Array:
    """Round a contiguous plain array to a dtype, and return it as float32."""
    return convert(convert(x, dtype), FLOAT32)
