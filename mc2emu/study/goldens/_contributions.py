"""Read each rank's terms for chosen elements of a sum, as a correct or a faulty kernel would."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mc2emu.formats._dtypes import FLOAT32, Array
from mc2emu.formats._format import ELEMENTS
from mc2emu.formats._layout import ceil_div
from mc2emu.formats._tensor import QuantizedTensor, Tensor
from mc2emu.reference._elements import values
from mc2emu.reference._scales import scale_values


class Contributions:
    """All ranks' payloads, read by flat row-major index. An index past the end wraps around."""

    def __init__(self, payloads: Sequence[Tensor]) -> None:
        self._payloads, first = payloads, payloads[0]
        self.format = first.format if isinstance(first, QuantizedTensor) else None
        self.ranks, self.size = len(payloads), math.prod(first.shape)
        self.width = math.prod(first.shape[-1:])
        self.group = self.format.group if self.format else 1
        self.row_groups = ceil_div(self.width, self.group)
        self.packed = self.format is not None and ELEMENTS[self.format.element].bits == 4

    def group_of(self, at: Array) -> Array:
        """Return the index of each element's scale."""
        row, column = np.divmod(at, self.width)
        number: Array = row * self.row_groups + column // self.group
        return number

    def elements(self, at: Array, swapped: bool = False) -> Array:
        """Return each rank's unscaled elements. With `swapped`, read the other nibble of a byte."""
        at = at % self.size
        return np.stack([self._elements(x, at, swapped) for x in self._payloads])

    def scales(self, groups: Array) -> Array:
        """Return each rank's scales, which are 1 for a plain payload."""
        scales = [np.ones(groups.shape, FLOAT32)] * len(self._payloads)
        for rank, x in enumerate(self._payloads):
            if isinstance(x, QuantizedTensor):
                scales[rank] = scale_values(x.scales.take(groups, mode="wrap"))
        return np.stack(scales)

    @np.errstate(all="ignore")
    def values(self, at: Array) -> Array:
        """Return each rank's terms."""
        terms: Array = self.elements(at) * self.scales(self.group_of(at))
        return terms

    def _elements(self, x: Tensor, at: Array, swapped: bool) -> Array:
        if isinstance(x, np.ndarray):
            return x.take(at).astype(FLOAT32)
        table, codes = values(x.format.element), x.data.view(np.uint8)
        if not self.packed:
            return table.take(codes.take(at))
        row, column = np.divmod(at, self.width)
        pairs = codes.take(row * codes.shape[-1] + column // 2)
        nibbles: Array = pairs >> 4 * (column % 2 ^ swapped) & 0xF
        return table.take(nibbles)
