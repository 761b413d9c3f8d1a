"""Quantized tensors, and what they have in common with plain ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from mc2emu.formats import _kernel
from mc2emu.formats._dtypes import (
    Array,
    DType,
    as_array,
    bytes_of,
    contiguous,
    describe,
    new_array,
    plain_dtype,
)
from mc2emu.formats._format import (
    ELEMENTS,
    SCALES,
    Encoding,
    Format,
    parse_format,
    parse_scale_rule,
)
from mc2emu.formats._layout import Stored, as_shape, ceil_div, data_width, pack_nibbles, whole


@dataclass(frozen=True, init=False, eq=False, repr=False)
class QuantizedTensor:
    """A tensor as packed elements and the scales of their groups.

    For a shape (..., H), `scales` is (..., ceil(H / group)) and `data` is (..., H), or
    (..., ceil(H / 2)) for 4-bit elements. Each has its ml_dtypes type where one fits, else uint8.

    `quantize` makes one; the constructor wraps bytes made elsewhere, without a copy where it can.
    It also takes uint8 views, flat arrays if `shape` is given, unpacked ml_dtypes arrays of 4-bit
    elements, and the NPU's MX scale shape (..., ceil(H / 64), 2). `scale_rule` is the rule by which
    a collective quantizes sums of this tensor.
    """

    data: Array
    scales: Array
    format: Format
    shape: tuple[int, ...]
    scale_rule: str

    def __init__(
        self,
        data: Array,
        scales: Array,
        format: str | Format,
        shape: Sequence[int] | int | None = None,
        scale_rule: str = "floor",
    ) -> None:
        format = parse_format(format)
        data, shape = _fit_data(data, format, shape)
        object.__setattr__(self, "data", data)
        object.__setattr__(self, "scales", _fit_scales(scales, format, shape))
        object.__setattr__(self, "format", format)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "scale_rule", parse_scale_rule(scale_rule))

    @property
    def nbytes(self) -> int:
        """The bytes of data and scales together."""
        return self.data.nbytes + self.scales.nbytes

    def dequantize(self, dtype: DTypeLike = "float32") -> Array:
        """Return each element times its scale, rounded to float32 and then to `dtype`.

        As on the NPU, the e8m0 scale code 0 is +0.0 and 255 is NaN.
        """
        out = new_array(self.shape, plain_dtype(dtype, "dtype"))
        _kernel.add([stored(self)], stored(out), whole(self.shape))
        return out

    def __repr__(self) -> str:
        return f"<QuantizedTensor {self.format} {self.shape}, scale_rule={self.scale_rule!r}>"


Tensor: TypeAlias = QuantizedTensor | Array


def stored(x: Tensor) -> Stored:
    """View a quantized tensor or a contiguous array as bytes."""
    if isinstance(x, QuantizedTensor):
        return Stored(x.format, (bytes_of(x.data), bytes_of(x.scales)))
    return Stored(x.dtype, (bytes_of(x),))


def as_tensor(x: Tensor) -> Tensor:
    """Take an argument that is quantized, or else anything that as_array takes."""
    return x if isinstance(x, QuantizedTensor) else as_array(x)


def payload_of(x: Tensor) -> tuple[Tensor, Encoding, str]:
    """Return an argument as a contiguous tensor, with its encoding and scale rule."""
    if isinstance(x, QuantizedTensor):
        return x, x.format, x.scale_rule
    array = contiguous(x)
    return array, array.dtype, "floor"


def empty(shape: tuple[int, ...], encoding: Encoding, scale_rule: str = "floor") -> Tensor:
    """Allocate a tensor."""
    if not isinstance(encoding, Format):
        return new_array(shape, encoding)
    *rows, width = shape
    data = new_array((*rows, data_width(encoding, width)), np.dtype(np.uint8))
    scales = np.empty((*rows, ceil_div(width, encoding.group)), SCALES[encoding.scale].storage)
    return QuantizedTensor(data, scales, encoding, shape, scale_rule)


def zeros(shape: tuple[int, ...], encoding: Encoding, scale_rule: str = "floor") -> Tensor:
    """Make a tensor of zeros, which in every encoding are bytes of 0."""
    x = empty(shape, encoding, scale_rule)
    for plane in stored(x).planes:
        plane.fill(0)
    return x


def _fit_data(
    data: Array, format: Format, shape: Sequence[int] | int | None
) -> tuple[Array, tuple[int, ...]]:
    element = ELEMENTS[format.element]
    data = _typed(data, "data", element.dtype_name, format)
    unpacked = element.bits == 4 and data.dtype != np.uint8
    if shape is None:
        per_byte = 1 if unpacked else 8 // element.bits
        shape = (*data.shape[:-1], data.shape[-1] * per_byte)
    shape = as_shape(shape)
    if not shape or min(shape) < 0:
        raise ValueError(f"shape must have an axis, and no negative length, got {shape}")
    wanted = shape if unpacked else (*shape[:-1], data_width(format, shape[-1]))
    if not _fits(data, wanted):
        raise ValueError(f"data for {format} {shape} must have shape {wanted}, got {data.shape}")
    data = data.reshape(wanted)
    return pack_nibbles(data) if unpacked else data.view(element.storage), shape


def _fit_scales(scales: Array, format: Format, shape: tuple[int, ...]) -> Array:
    dtype: DType = SCALES[format.scale].storage
    scales = _typed(scales, "scales", dtype.name, format)
    *rows, width = shape
    groups = ceil_div(width, format.group)
    wanted, paired = (*rows, groups), (*rows, ceil_div(groups, 2), 2)
    if scales.shape[-1] * scales.itemsize % dtype.itemsize == 0:
        typed = scales.view(dtype)
        if _fits(typed, wanted):
            return typed.reshape(wanted)
        if format.scale == "e8m0" and _fits(typed, paired):
            return contiguous(typed.reshape(*rows, 2 * paired[-2])[..., :groups])
    raise ValueError(
        f"scales for {format} {shape} must be {dtype} of shape {wanted}, "
        f"got {scales.dtype} of shape {scales.shape}"
    )


def _typed(given: Array, argument: str, dtype_name: str, format: Format) -> Array:
    array = contiguous(given)
    if array.dtype != np.uint8 and array.dtype.name != dtype_name:
        raise TypeError(
            f"{argument} for {format} must be an array of {dtype_name} or uint8, "
            f"got {describe(given)}"
        )
    if array.ndim == 0:
        raise ValueError(f"{argument} must have at least one axis")
    return array


def _fits(array: Array, shape: tuple[int, ...]) -> bool:
    return array.shape in (shape, (math.prod(shape),))
