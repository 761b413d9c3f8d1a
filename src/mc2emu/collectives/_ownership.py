"""Binds pieces to ranges of elements, by cutting a tensor's sequence of units."""

from __future__ import annotations

import math
from itertools import accumulate, pairwise

from mc2emu.algorithms._algorithm import block_count
from mc2emu.algorithms._checker import Piece
from mc2emu.collectives._collective import Collective
from mc2emu.formats._layout import Span, ceil_div, whole


def share(items: range, parts: int, index: int) -> range:
    """Return one of the parts that np.array_split would cut."""
    size, longer = divmod(len(items), parts)
    return items[index * size + min(index, longer) : (index + 1) * size + min(index + 1, longer)]


class Ownership:
    """Which elements of the whole tensor each block and piece of a collective covers."""

    def __init__(self, call: Collective) -> None:
        self._call = call
        _, count, self._width = whole(call.whole_shape)
        self._unit = call.unit
        self._row_units = ceil_div(self._width, self._unit)
        self._blocks = self._cut(range(count // self._width * self._row_units))

    def block(self, block: int) -> Span:
        """Return the elements of a block."""
        return self._span(self._blocks[block])

    def piece(self, piece: Piece, window: int = 0, windows: int = 1) -> Span:
        """Return the elements of a piece, or one of `windows` near-equal parts of them."""
        return self._span(share(self._lane(piece), windows, window))

    def largest_piece(self) -> int:
        """Bound the elements of a piece."""
        units = max(len(self._lane(Piece(block, 0))) for block in range(len(self._blocks)))
        return units * min(self._unit, self._width)

    def result_shape(self, rank: int) -> tuple[int, ...]:
        """Return the shape of what a rank gets."""
        shape = self._call.whole_shape
        if self._call.op != "reduce_scatter":
            return shape
        if len(shape) == 2:
            return len(share(range(shape[0]), self._call.ranks, rank)), shape[1]
        start, stop, _ = self.block(rank)
        return (stop - start,)

    def _lane(self, piece: Piece) -> range:
        units = self._blocks[piece.block]
        step = self._row_units if self._call.lanes_by_rows else 1
        starts = share(units[::step], self._call.algorithm.lanes, piece.lane)
        return range(starts.start, starts.stop)

    def _cut(self, units: range) -> list[range]:
        call, shape = self._call, self._call.whole_shape
        blocks = block_count(call.algorithm, call.op, call.ranks)
        if call.op == "all_gather":
            return [units[start:stop] for start, stop in pairwise(self._gathered_bounds())]
        if call.op == "reduce_scatter" and len(shape) == 2:
            rows = (share(range(shape[0]), blocks, block) for block in range(blocks))
            return [units[r.start * self._row_units : r.stop * self._row_units] for r in rows]
        return [share(units, blocks, block) for block in range(blocks)]

    def _gathered_bounds(self) -> list[int]:
        call = self._call
        ends = [0, *accumulate(call.lengths)]
        if call.shape:
            return [end * math.prod(call.shape[:-1]) * self._row_units for end in ends]
        for rank, end in enumerate(ends[1:]):
            if end % self._unit and end < ends[-1]:
                raise ValueError(
                    f"1-D {call.payload} tensors join only between groups of {self._unit}, but "
                    f"rank {rank} has {call.lengths[rank]} elements; give them shape (1, H) instead"
                )
        return [ceil_div(end, self._unit) for end in ends]

    def _span(self, units: range) -> Span:
        return Span(self._position(units.start), self._position(units.stop), self._width)

    def _position(self, unit: int) -> int:
        row, group = divmod(unit, self._row_units)
        return row * self._width + group * self._unit
