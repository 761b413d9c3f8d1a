"""QuantizedTensor, and helpers that take both quantized and plain tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mc2emu.formats import _kernel
from mc2emu.formats._codec import Codec
from mc2emu.formats._dtypes import (
    FLOAT32,
    Array,
    DType,
    as_array,
    bytes_of,
    contiguous,
    describe,
    in_native_order,
    kernel_input,
    new_array,
    plain_dtype,
)
from mc2emu.formats._format import (
    ELEMENTS,
    Encoding,
    Format,
    has_tensor_scale,
    parse_format,
    parse_scale_rule,
)
from mc2emu.formats._layout import (
    Stored,
    as_shape,
    ceil_div,
    data_width,
    pack_nibbles,
    planes_of,
    whole,
)
from mc2emu.formats._noise import parse_seed
from mc2emu.formats._tensor_scale import LEAST


@dataclass(frozen=True, init=False, eq=False, repr=False)
class QuantizedTensor:
    """A tensor as packed elements and the scales of their groups.

    For a shape (..., H), `data` is (..., ceil(H * bits / 8)) and `scales` is
    (..., ceil(H / group)). Each has its ml_dtypes type where one fits, else uint8. An asymmetric
    format's scales have one more axis, of the scale and the zero point or minimum. A codec's bytes
    are all in `data`.

    `tensor_scale` multiplies every scale of a format such as nvfp4, and is None for the others. It
    is one float32. In a tensor that was joined from parts with different ones, it is an array with
    one for each entry of the first axis of `scales`.

    `quantize` makes one. The constructor wraps bytes made elsewhere, without a copy if possible.
    It also takes uint8 views, flat arrays if `shape` is given, unpacked ml_dtypes arrays of 4-bit
    elements, and the NPU's MX scale shape (..., ceil(H / 64), 2). When a collective quantizes sums
    of this tensor, it uses `scale_rule` and, for stochastic rounding, `seed`.
    """

    data: Array
    scales: Array
    format: Format
    shape: tuple[int, ...]
    scale_rule: str
    seed: int = 0
    tensor_scale: Any = None

    def __init__(
        self,
        data: Array,
        scales: Array,
        format: str | Format,
        shape: Sequence[int] | int | None = None,
        scale_rule: str = "floor",
        seed: int = 0,
        tensor_scale: ArrayLike | None = None,
    ) -> None:
        format = parse_format(format)
        data, shape = _checked_data(data, format, shape)
        object.__setattr__(self, "data", data)
        object.__setattr__(self, "scales", _checked_scales(scales, format, shape))
        object.__setattr__(self, "format", format)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "scale_rule", parse_scale_rule(scale_rule))
        object.__setattr__(self, "seed", parse_seed(seed))
        set_tensor_scale(self, tensor_scale)

    @property
    def nbytes(self) -> int:
        """The bytes of data, scales and any tensor scale together."""
        return sum(x.nbytes for x in (self.data, self.scales, self.tensor_scale) if x is not None)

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
    if not isinstance(x, QuantizedTensor):
        return _kernel.flat(x)
    planes = bytes_of(x.data), bytes_of(x.scales)
    if x.tensor_scale is None:
        return Stored(x.format, planes)
    return Stored(x.format, planes, by_group(x.tensor_scale, x.format, x.shape))


def by_group(tensor_scale: Array, format: Format, shape: tuple[int, ...]) -> float | Array:
    """Return a tensor's one tensor scale, or else that of each of its groups."""
    if not tensor_scale.ndim:
        return float(tensor_scale)
    groups = math.prod(shape[:-1]) * ceil_div(shape[-1], format.group)
    return tensor_scale.repeat(groups // len(tensor_scale))


def by_row(x: QuantizedTensor) -> Array:
    """Return the tensor scale of each entry of the first axis of the scales."""
    return np.full(len(x.scales), x.tensor_scale, FLOAT32)


def set_tensor_scale(x: QuantizedTensor, value: ArrayLike | None) -> None:
    """Check a tensor scale and give it to `x`. Equal ones become one."""
    if (value is None) == has_tensor_scale(x.format):
        raise ValueError(
            f"a tensor in {x.format} needs its tensor_scale, such as q.tensor_scale"
            if value is None
            else f"the format {x.format} takes no tensor_scale from its tensors"
        )
    if value is not None:
        scales = kernel_input(value, "tensor_scale").astype(FLOAT32)
        if scales.shape not in ((), (1,), x.scales.shape[:1]):
            raise ValueError(
                f"tensor_scale must be one number or {len(x.scales)}, got shape {scales.shape}"
            )
        if not np.all(np.isfinite(scales) & (scales >= 0)):
            raise ValueError(f"tensor_scale must be finite and not negative, got {scales}")
        first = scales.flat[0] if scales.size else LEAST
        value = first if np.all(scales == first) else scales
    object.__setattr__(x, "tensor_scale", value)


def as_tensor(x: Tensor) -> Tensor:
    """Return a QuantizedTensor unchanged, and convert anything else with as_array."""
    return x if isinstance(x, QuantizedTensor) else as_array(x)


def decoded(x: Tensor) -> Array:
    """Return a tensor's values."""
    return x.dequantize() if isinstance(x, QuantizedTensor) else x


def seed_of(x: Tensor) -> int:
    """Return the default seed for stochastic rounding of a tensor's sums."""
    return x.seed if isinstance(x, QuantizedTensor) else 0


class Spec(NamedTuple):
    """A tensor without its data."""

    shape: tuple[int, ...]
    encoding: Encoding
    scale_rule: str = "floor"


def spec_of(x: object) -> Spec:
    """Describe a tensor. A Spec is returned as it is."""
    if isinstance(x, QuantizedTensor):
        return Spec(x.shape, x.format, x.scale_rule)
    if isinstance(x, Spec):
        return x
    array = as_array(x)
    return Spec(array.shape, in_native_order(array.dtype))


def empty(
    shape: tuple[int, ...],
    encoding: Encoding,
    scale_rule: str = "floor",
    allocate: Callable[[tuple[int, ...], DType], Array] = new_array,
) -> Tensor:
    """Allocate a tensor, with one call of `allocate` for each plane."""
    if not isinstance(encoding, Format):
        return allocate(shape, encoding)
    data, scales = (allocate(*plane) for plane in planes_of(encoding, shape))
    tensor_scale = LEAST if has_tensor_scale(encoding) else None
    return QuantizedTensor(data, scales, encoding, shape, scale_rule, 0, tensor_scale)


def zeros(shape: tuple[int, ...], encoding: Encoding, scale_rule: str = "floor") -> Tensor:
    """Make a tensor of zeros."""
    x = empty(shape, encoding, scale_rule)
    if isinstance(encoding, Codec):
        _kernel.add([stored(np.zeros(shape, FLOAT32))], stored(x), whole(shape))
    else:
        for plane in stored(x).planes:
            plane.fill(0)
    return x


def _checked_data(
    data: Array, format: Format, shape: Sequence[int] | int | None
) -> tuple[Array, tuple[int, ...]]:
    element = ELEMENTS.get(format.element)
    typed = element.dtype_name if element and element.bits in (4, 8) else "uint8"
    data = _checked_array(data, "data", typed, format)
    unpacked = element is not None and element.bits == 4 and data.dtype != np.uint8
    if shape is None:
        width = data.shape[-1] * format.group // data_width(format, format.group)
        shape = data.shape if unpacked else (*data.shape[:-1], width)
    shape = as_shape(shape)
    if not shape or min(shape) < 0:
        raise ValueError(f"shape must have an axis, and no negative length, got {shape}")
    packed, dtype = planes_of(format, shape)[0]
    if not _has_shape_or_is_flat(data, wanted := shape if unpacked else packed):
        raise ValueError(f"data for {format} {shape} must have shape {wanted}, got {data.shape}")
    data = data.reshape(wanted)
    return pack_nibbles(data) if unpacked else data.view(dtype), shape


def _checked_scales(scales: Array, format: Format, shape: tuple[int, ...]) -> Array:
    wanted, dtype = planes_of(format, shape)[1]
    scales = _checked_array(scales, "scales", dtype.name, format)
    if scales.shape[-1] * scales.itemsize % dtype.itemsize == 0:
        typed = scales.view(dtype)
        if _has_shape_or_is_flat(typed, wanted):
            return typed.reshape(wanted)
        *rows, groups = wanted
        paired = *rows, ceil_div(groups, 2), 2
        if format.scale == "e8m0" and _has_shape_or_is_flat(typed, paired):
            return contiguous(typed.reshape(*rows, 2 * paired[-2])[..., :groups])
    raise ValueError(
        f"scales for {format} {shape} must be {dtype} of shape {wanted}, "
        f"got {scales.dtype} of shape {scales.shape}"
    )


def _checked_array(original: Array, argument: str, dtype_name: str, format: Format) -> Array:
    array = contiguous(original)
    if array.dtype != np.uint8 and array.dtype.name != dtype_name:
        raise TypeError(
            f"{argument} for {format} must be an array of {dtype_name} or uint8, "
            f"got {describe(original)}"
        )
    if array.ndim == 0:
        raise ValueError(f"{argument} must have at least one axis")
    return array


def _has_shape_or_is_flat(array: Array, shape: tuple[int, ...]) -> bool:
    return array.shape in (shape, (math.prod(shape),))
