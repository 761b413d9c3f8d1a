"""A matmul's b, which is decoded a few columns at a time and never as a whole."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mc2emu._arguments import whole_number
from mc2emu.formats._convert import rounded
from mc2emu.formats._dtypes import Array, DType, contiguous
from mc2emu.formats._layout import ceil_div
from mc2emu.formats._rows import take_rows
from mc2emu.formats._tensor import QuantizedTensor, Tensor
from mc2emu.npu._operands import floats, is_plain, values_of

_PANEL_ELEMENTS = 1 << 20


class Weights:
    """A plain (k, n) array, or a quantized (n, k) tensor."""

    def __init__(self, b: Tensor) -> None:
        self._b = b
        shape: tuple[int, ...] = b.shape[::-1] if isinstance(b, QuantizedTensor) else b.shape
        self.k, self.n = shape

    def panels(self, *dtypes: DType) -> Iterator[tuple[slice, Array]]:
        """Yield ranges of columns and their float32 values, or b itself if it is of `dtypes`."""
        if is_plain(self._b, dtypes):
            yield slice(None), self._b
            return
        step = max(_PANEL_ELEMENTS // max(self.k, 1) // 32, 1) * 32
        for columns in (slice(first, first + step) for first in range(0, self.n, step)):
            yield columns, self._decoded(columns)

    def _decoded(self, columns: slice) -> Array:
        if isinstance(self._b, QuantizedTensor):
            return values_of(take_rows(self._b, columns)).T
        return values_of(self._b[:, columns])


class Antiquantized(Weights):
    """Low-bit b as (b + offset) * scale, each step rounded to the `dtype` that the Cube takes."""

    def __init__(self, b: Tensor, dtype: DType, options: Mapping[str, Any]) -> None:
        super().__init__(b)
        self._dtype = dtype
        group = whole_number(options.get("antiquant_group_size") or 0, "antiquant_group_size", 0)
        self._group_of_row = np.arange(self.k) // group if group else slice(None)
        shapes = [(ceil_div(self.k, group), self.n)] if group else [(1,), (self.n,)]
        self._steps = []
        for name, step in ("antiquant_offset", np.add), ("antiquant_scale", np.multiply):
            if options.get(name) is not None:
                table = np.atleast_2d(floats(options[name], name, *shapes))
                self._steps.append((step, np.broadcast_to(table, (len(table), self.n))))

    @np.errstate(all="ignore")
    def _decoded(self, columns: slice) -> Array:
        values = super()._decoded(columns)
        for step, by in self._steps:
            values = rounded(contiguous(step(values, by[self._group_of_row, columns])), self._dtype)
        return values
