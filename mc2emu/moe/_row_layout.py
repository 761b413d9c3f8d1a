"""The caller's description of the rows that it gives to combine. Every rank checks all of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mc2emu.calls._call import Arguments
from mc2emu.formats._dtypes import Array, as_array
from mc2emu.moe._routing import Pairs, numbered_within, ordinals_of


class RowLayout(NamedTuple):
    """One rank's description. `counts` and `sources` are as dispatch returns them, or None."""

    rows: int  # the rows of x; any beyond those that dispatch sent are not read
    counts: Array | None
    sources: Array | None
    shifts: Array  # for each of the rank's own pairs, its row's offset from dispatch's order


def layout_of(arguments: Arguments, rows: int, places: Array, top_k: int) -> RowLayout:
    """Make the checks that need no other rank, and return this rank's layout."""
    counts, sources, ordinals = (_integers(arguments, x) for x in ("counts", "sources", "ordinals"))
    if sources is not None and sources.shape[1:] != (3,):
        raise ValueError(f"sources must be (rows, 3), got {sources.shape}")
    shifts = np.zeros(places.shape, np.int64)
    if ordinals is not None:
        routed = places[:, :top_k]
        if ordinals.size != routed.size:
            raise ValueError(f"ordinals must have shape {routed.shape}, got {ordinals.shape}")
        sent = routed >= 0
        own = ordinals.reshape(routed.shape)[sent]
        if not np.array_equal(numbered_within(routed[sent], own), own):
            raise ValueError("ordinals must number each expert's tokens 0, 1, 2 and so on")
        shifts[:, :top_k][sent] = own - ordinals_of(routed)[sent]
    return RowLayout(rows, counts, sources, shifts)


def rows_of(pairs: Pairs, layouts: Sequence[RowLayout]) -> Array:
    """Return each pair's row on its expert's rank. Raise if a layout contradicts the ids."""
    rows = pairs.row + pairs.column([layout.shifts for layout in layouts])
    for rank, (held, counts, sources, _) in enumerate(layouts):
        if held < (due := int(pairs.received[rank])):
            raise ValueError(f"x on rank {rank} has {held} rows, but the expert ids send it {due}")
        if counts is not None and counts.ravel().tolist() != pairs.counts(rank).ravel().tolist():
            raise ValueError(
                f"the counts of rank {rank} do not fit the expert ids and masks, which send it "
                f"{pairs.counts(rank).tolist()} rows by local expert and source"
            )
        if sources is not None:
            own, order = np.flatnonzero(pairs.target == rank), np.lexsort(sources[:due].T[::-1])
            if not np.array_equal(sources[order], pairs.sources(own)):
                raise ValueError(
                    f"the sources of rank {rank}'s rows are not the (rank, token, slot) that the "
                    "expert ids and masks send it"
                )
            rows[own] = order
    return np.asarray(rows)


def _integers(arguments: Arguments, name: str) -> Any:
    if arguments.get(name) is None:
        return None
    if (array := as_array(arguments[name])).dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must be integers, got {array.dtype}")
    return array.astype(np.int64)
