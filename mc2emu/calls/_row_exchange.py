"""Moves an expert-parallel operator's encoded rows between ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from mc2emu.collectives._collective import Collective
from mc2emu.formats._dtypes import Array, DType, new_array
from mc2emu.formats._tensor import Tensor


class Arrivals(NamedTuple):
    """The rows that an all-to-all delivered. They may still be in their senders' tables."""

    tables: list[Array]
    places: Array  # each row's index in the concatenated tables

    @staticmethod
    def of(rows: Array) -> Arrivals:
        """Wrap rows that are local and already in order."""
        return Arrivals([rows], np.arange(len(rows)))

    def take(self, rows: Array, columns: slice = slice(None)) -> Array:
        """Return a copy of some rows."""
        parts, places = [table[:, columns] for table in self.tables], self.places[rows]
        if len(parts) == 1 or not len(rows):
            return np.asarray(parts[0][places])
        # To gather from all tables in one pass, index a view with a row at every byte address.
        starts = [part.ctypes.data + part.strides[0] * np.arange(len(part)) for part in parts]
        addresses = np.concatenate(starts)[places]
        first = min((part for part in parts if len(part)), key=lambda part: part.ctypes.data)
        offsets = addresses - first.ctypes.data
        return np.asarray(as_strided(first, (offsets.max() + 1, first.shape[1]), (1, 1))[offsets])


class RowExchange:
    """Moves rows by running the all-to-all collective. A subclass can avoid the copies."""

    def __init__(self, communicate: Callable[[Collective, Tensor], Any]) -> None:
        self.communicate = communicate

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Return a table that is cheap to send from."""
        return new_array(shape, dtype)

    def send_rows(self, call: Collective, table: Array, rows: Array | None = None) -> Arrivals:
        """Send some rows of a table, or all. The result is valid until the operator ends."""
        return Arrivals.of(self.communicate(call, table if rows is None else table[rows]))
