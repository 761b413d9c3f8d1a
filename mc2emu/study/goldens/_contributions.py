"""Reads chosen elements of a tensor, as a correct or a faulty kernel would."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import product
from typing import Any, TypeAlias

import numpy as np

from mc2emu.formats._codec import Codec
from mc2emu.formats._dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, contiguous
from mc2emu.formats._format import ELEMENTS, FORMAT_NAMES
from mc2emu.formats._layout import ceil_div, round_up
from mc2emu.formats._tensor import QuantizedTensor, Tensor, decoded
from mc2emu.reference._elements import values
from mc2emu.reference._scales import scale_values

TYPES, NZ, NO_SCALES = "one type read as another", "NZ read as ND", "scales left out"
OTHER_HALF = {FLOAT16: BFLOAT16, BFLOAT16: FLOAT16}
# The NPU's elements, and uint8, by the names of their dtypes.
_NARROW = {x.dtype_name: name for name, x in ELEMENTS.items() if name in (*FORMAT_NAMES, "uint8")}

# Maps a row and a column, and the height and width of their matrix, to a flat index.
Reordering: TypeAlias = Callable[[Array, Array, Array | int, int], Array]


class Misreadable:
    """A tensor, read by flat row-major index. An index past the end wraps around."""

    def __init__(self, x: Tensor) -> None:
        self._x = x = x if isinstance(x, QuantizedTensor) else contiguous(x)
        self.size, self.width = math.prod(x.shape), math.prod(x.shape[-1:])
        format = x.format if isinstance(x, QuantizedTensor) else None
        self.scaled = format is not None and not isinstance(format, Codec)
        self.group = format.group if format else 1
        self.row_groups = ceil_div(self.width, self.group)
        # The name of its elements' dtype, if they can be read by themselves.
        self.kind = x.dtype.name if isinstance(x, np.ndarray) else None
        if isinstance(x, QuantizedTensor) and x.tensor_scale is None:
            name = x.format.element
            self.kind = ELEMENTS[name].dtype_name if name in FORMAT_NAMES else None
        self.bits = ELEMENTS[_NARROW[self.kind]].bits if self.kind in _NARROW else None
        self.packed = self.scaled and self.bits == 4

    def group_of(self, at: Array) -> Array:
        """Return the index of each element's scale."""
        row, column = np.divmod(at, self.width)
        number: Array = row * self.row_groups + column // self.group
        return number

    def elements(self, at: Array, kind: str | None = None, swapped: bool = False) -> Array:
        """Return unscaled elements, read as a `kind`, or from the other nibble of each byte."""
        x, at, kind = self._x, at % self.size, kind or self.kind
        if kind is None:
            return np.nan_to_num(self._decoded.take(at) / self.scales(self.group_of(at)))
        if isinstance(x, np.ndarray) and not self.bits:
            return x.take(at).view(kind).astype(FLOAT32)
        codes, table = (
            (x if isinstance(x, np.ndarray) else x.data).view(np.uint8),
            values(_NARROW[kind]),
        )
        if not self.packed:
            return table.take(codes.take(at), mode="wrap")
        row, column = np.divmod(at, self.width)
        pairs = codes.take(row * codes.shape[-1] + column // 2)
        nibbles: Array = pairs >> 4 * (column % 2 ^ swapped) & 0xF
        return table.take(nibbles)

    def scales(self, groups: Array) -> Array:
        """Return scales, which are 1 if it has none."""
        if not (self.scaled and isinstance(x := self._x, QuantizedTensor)):
            return np.ones(groups.shape, FLOAT32)
        step = 2 if ELEMENTS[x.format.element].offset else 1
        return scale_values(x.scales.take(groups * step, mode="wrap"))

    def values(self, at: Array, kind: str | None = None) -> Array:
        """Return elements times their scales."""
        return self._scaled(self.elements(at, kind), at)

    def misreads(self) -> dict[tuple[str, str], Callable[[Array], Array]]:
        """Return the wrong ways to read it: by a kind of fault and a description, like `values`."""
        ways: dict[tuple[str, str], Callable[[Array], Array]] = {}
        if self.scaled:
            ways[NO_SCALES, "is read without its scales"] = self.elements
        for kind in other_types(self.kind):
            ways[TYPES, f"is {self.kind}, but is read as {kind}"] = partial(self.values, kind=kind)
        if self.packed:
            ways["swapped nibbles", "is unpacked high nibble first"] = lambda at: self._scaled(
                self.elements(at, swapped=True), at
            )
        bits = self.bits or (8 * np.dtype(self.kind).itemsize if self.kind else 16)
        for what, order in (
            reorderings(bits, self.size // self.width) if self.size > self.width else ()
        ):
            ways[NZ, what] = partial(self._reordered, order)
        return ways

    def _scaled(self, elements: Array, at: Array) -> Array:
        return elements * self.scales(self.group_of(at)) if self.scaled else elements

    def _reordered(self, order: Reordering, at: Array) -> Array:
        source = order(*np.divmod(at, self.width), self.size // self.width, self.width)
        return self._scaled(np.where(source < 0, 0, self.elements(source)), at)

    @cached_property
    def _decoded(self) -> Array:
        return decoded(self._x)


class Contributions:
    """All ranks' payloads. What it returns has the ranks along a first axis."""

    def __init__(self, payloads: Sequence[Tensor]) -> None:
        self.each = list(map(Misreadable, payloads))
        self.first = self.each[0]

    def elements(self, at: Array) -> Array:
        """Return each rank's unscaled elements."""
        return np.stack([x.elements(at) for x in self.each])

    def scales(self, groups: Array) -> Array:
        """Return each rank's scales."""
        return np.stack([x.scales(groups) for x in self.each])

    def values(self, at: Array) -> Array:
        """Return each rank's terms."""
        return np.stack([x.values(at) for x in self.each])


def other_types(kind: str | None) -> list[str]:
    """List the other dtypes of the same width, if that is at most 16 bits."""
    if kind not in _NARROW:
        return [str(other) for own, other in OTHER_HALF.items() if own.name == kind]
    bits = ELEMENTS[_NARROW[kind]].bits
    return [x for x, element in _NARROW.items() if ELEMENTS[element].bits == bits and x != kind]


def reorderings(bits: int, heights: Array | int) -> Iterator[tuple[str, Reordering]]:
    """Yield where each element comes from, if a kernel takes NZ for ND or the reverse.

    NZ has strips of 16 columns, or of 32 bytes, one after the other. Their rows should be padded
    to a multiple of 16. Padding has a negative index.
    """
    steps = (16, 1) if np.any(heights % 16) else (16,)
    for strip, step in product(dict.fromkeys([16, 256 // bits]), steps):
        how = f", in strips of {strip} columns" * (strip != 16) + ", unpadded" * (step == 1)
        yield f"is in NZ order, but is read as ND{how}", partial(_from_nz, strip, step)
        yield f"is in ND order, but is read as NZ{how}", partial(_to_nz, strip, step)


def _from_nz(strip: int, step: int, row: Array, column: Array, height: Any, width: int) -> Array:
    line, lane = np.divmod(row * width + column, strip)
    number, row = np.divmod(line, round_up(height, step))
    column = number * strip + lane
    return np.where((row < height) & (column < width), row * width + column, -1)


def _to_nz(strip: int, step: int, row: Array, column: Array, height: Any, width: int) -> Array:
    at = (column // strip * round_up(height, step) + row) * strip + column % strip
    return np.where(at < height * width, at, -1)
