"""Where a tensor's elements lie in memory.

A tensor is stored in planes: its data and, if it is quantized, its scales. A range of elements
that splits no group is one range of bytes in each plane, so it can be sent or summed in place.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mc2emu.formats._codec import Codec
from mc2emu.formats._dtypes import UINT8, Array, Bytes, DType
from mc2emu.formats._format import ELEMENTS, SCALES, Encoding, Format

_NIBBLE_DTYPES = {element.dtype_name for element in ELEMENTS.values() if element.bits == 4}


class Span(NamedTuple):
    """Elements start..stop, counted in row-major order, of a tensor with rows `width` long."""

    start: int
    stop: int
    width: int


class Stored(NamedTuple):
    """Some elements as flat bytes: their data, then their scales if they have any."""

    encoding: Encoding
    planes: Sequence[Bytes]
    # Where the format has no constant one. An array has one for each group, and can only be read.
    tensor_scale: float | Array = 1.0


class Plane(NamedTuple):
    """One of the two arrays of a quantized tensor."""

    shape: tuple[int, ...]
    dtype: DType


def as_shape(shape: Sequence[int] | int) -> tuple[int, ...]:
    """Convert a shape to a tuple. As in NumPy, a single int is a 1-D shape."""
    return tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))


def whole(shape: Sequence[int]) -> Span:
    """Return the span of all the elements of a tensor."""
    count = math.prod(shape)
    return Span(0, count, shape[-1] if count and shape else 1)


def ceil_div(a: int, b: int) -> int:
    """Divide, rounding up."""
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    """Round a up to a multiple of b."""
    return ceil_div(a, b) * b


def element_size(encoding: Encoding) -> float:
    """Return an element's size in bytes on the NPU, excluding scales."""
    if isinstance(encoding, Codec):
        return encoding.nbytes / encoding.group
    if isinstance(encoding, Format):
        return ELEMENTS[encoding.element].bits / 8
    return 0.5 if encoding.name in _NIBBLE_DTYPES else encoding.itemsize


def data_width(format: Format, width: int) -> int:
    """Count the bytes that hold a row's elements."""
    if isinstance(format, Codec):
        return ceil_div(width, format.group) * format.nbytes
    return ceil_div(width * ELEMENTS[format.element].bits, 8)


def scale_bytes(format: Format) -> int:
    """Count the bytes of a group's scale and any offset. A codec's are part of its data."""
    if isinstance(format, Codec):
        return 0
    return SCALES[format.scale].storage.itemsize * (2 if ELEMENTS[format.element].offset else 1)


def planes_of(format: Format, shape: tuple[int, ...]) -> tuple[Plane, Plane]:
    """Describe the data and the scales of a tensor."""
    *rows, width = shape
    data = *rows, data_width(format, width)
    if isinstance(format, Codec):
        return Plane(data, UINT8), Plane((*rows, 0), UINT8)
    element, scales = ELEMENTS[format.element], (*rows, ceil_div(width, format.group))
    scales = (*scales, 2) if element.offset else scales
    return Plane(data, element.storage), Plane(scales, SCALES[format.scale].storage)


def byte_ranges(encoding: Encoding, span: Span) -> list[tuple[int, int]]:
    """Return a span's (start, stop) byte offsets in each plane."""
    if not isinstance(encoding, Format):
        return [(span.start * encoding.itemsize, span.stop * encoding.itemsize)]
    group, each = encoding.group, scale_bytes(encoding)
    row_data, row_groups = data_width(encoding, span.width), ceil_div(span.width, group)
    group_data, data, scales = data_width(encoding, group), [], []
    for position in span.start, span.stop:
        row, column = divmod(position, span.width)
        data.append(row * row_data + column // group * group_data)
        scales.append((row * row_groups + column // group) * each)
    return [(data[0], data[1]), (scales[0], scales[1])]


def byte_count(encoding: Encoding, span: Span) -> int:
    """Count the bytes of a span's data and scales."""
    return sum(stop - start for start, stop in byte_ranges(encoding, span))


def pack_nibbles(codes: Array) -> Bytes:
    """Pack 4-bit codes two to a byte along the last axis: the even index low, 0 as padding."""
    nibbles: Array = codes.view(np.uint8) & 0xF
    packed: Bytes = nibbles[..., 0::2].copy()
    packed[..., : codes.shape[-1] // 2] |= nibbles[..., 1::2] << 4
    return packed


def unpack_nibbles(packed: Bytes) -> Bytes:
    """Unpack 4-bit codes to one per byte. Any padding nibble is kept."""
    nibbles = np.stack([packed & 0xF, packed >> 4], -1)
    return nibbles.reshape(*packed.shape[:-1], 2 * packed.shape[-1])


def paired_scales(scales: Array) -> Bytes:
    """Lay out MX scale codes as the NPU does: (..., pairs, 2), with 0 as padding."""
    *rows, groups = scales.shape
    pairs = np.zeros((*rows, round_up(groups, 2)), np.uint8)
    pairs[..., :groups] = scales.view(np.uint8)
    return pairs.reshape(*rows, ceil_div(groups, 2), 2)


def bits_per_element(encoding: Encoding, width: int) -> float:
    """Return the bits per element of a row of `width` elements, including its scales."""
    return 8 * byte_count(encoding, whole((1, width or 1))) / (width or 1)
