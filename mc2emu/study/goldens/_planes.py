"""A tensor as the arrays that a device holds: its elements, and any scales."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from mc2emu.formats._codec import Codec
from mc2emu.formats._dtypes import FLOAT32, UINT8, Array, contiguous
from mc2emu.formats._format import ELEMENTS, Format, has_tensor_scale
from mc2emu.formats._layout import (
    Plane,
    ceil_div,
    element_size,
    pack_nibbles,
    paired_scales,
    planes_of,
    unpack_nibbles,
)
from mc2emu.formats._tensor import QuantizedTensor, Spec, Tensor, by_row

# What follows a tensor's name in the name of each of its arrays.
SUFFIXES = "", "_scales", "_tensor_scale"


def device_arrays(x: Tensor) -> dict[str, Array]:
    """Return a tensor's arrays, by their suffixes. 4-bit elements are two to a byte."""
    if not isinstance(x, QuantizedTensor):
        x = contiguous(x)
        return {"": pack_nibbles(x) if x.ndim and element_size(x.dtype) < 1 else x}
    arrays = [x.data, paired_scales(x.scales) if _is_paired(x.format) else x.scales]
    if x.tensor_scale is not None:
        arrays.append(by_row(x))
    return dict(zip(SUFFIXES, arrays[:1] if isinstance(x.format, Codec) else arrays, strict=False))


def device_layout(spec: Spec) -> dict[str, Plane]:
    """Describe the arrays that `device_arrays` returns, with the elements of a format as bytes."""
    shape, encoding, _ = spec
    if not isinstance(encoding, Format):
        packed = shape and element_size(encoding) < 1
        return {
            "": Plane((*shape[:-1], ceil_div(shape[-1], 2)), UINT8)
            if packed
            else Plane(shape, encoding)
        }
    data, scales = planes_of(encoding, shape)
    planes = [Plane(data.shape, UINT8), scales]
    if _is_paired(encoding):
        planes[1] = Plane((*shape[:-1], ceil_div(scales.shape[-1], 2), 2), UINT8)
    if has_tensor_scale(encoding):
        planes.append(Plane(scales.shape[:1], FLOAT32))
    return dict(zip(SUFFIXES, planes[:1] if isinstance(encoding, Codec) else planes, strict=False))


def from_device(spec: Spec, read: Callable[[str, Plane], Array]) -> Tensor:
    """Make a tensor of the arrays that `read` returns for each suffix."""
    shape, encoding, rule = spec
    data, *others = (read(*each) for each in device_layout(spec).items())
    if isinstance(encoding, Format):
        scales, *tensor_scale = others or [np.empty(*planes_of(encoding, shape)[1])]
        return QuantizedTensor(data, scales, encoding, shape, rule, 0, *tensor_scale)
    if data.dtype == encoding:
        return data
    return contiguous(unpack_nibbles(data)[..., : shape[-1]]).view(encoding)


def _is_paired(format: Format) -> bool:
    return format.scale == "e8m0" and not ELEMENTS[format.element].offset
