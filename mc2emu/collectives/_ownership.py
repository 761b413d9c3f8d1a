"""Binds pieces to ranges of elements, by cutting a tensor's sequence of units."""

from __future__ import annotations

import math
import operator
from functools import cache, lru_cache
from itertools import product

import numpy as np

from mc2emu.algorithms._checker import Piece
from mc2emu.collectives._collective import Collective
from mc2emu.formats._dtypes import Array
from mc2emu.formats._format import Encoding
from mc2emu.formats._layout import Span, byte_ranges, ceil_div, whole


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
        self._units = range(count // self._width * self._row_units)
        self._bounds = self._row_bounds() if call.contract.moves_rows else self._even_bounds()
        self._pieces: dict[tuple[Piece, int, int, int], Span] = {}
        self._shifts: dict[tuple[range, Encoding], dict[int, list[int]]] = {}
        # With a byte cut, the tensor passes through HCCL's window in loops of `_loop` elements.
        self._loop, self.loops = 0, 1
        if call.byte_cut and count:
            cut, units, blocks = call.byte_cut, self._units, call.blocks
            self._cut = cache(lambda loop: cut.pieces(units[self._part(loop)], len(units), blocks))
            looped = len(self._block(0)) if call.contract.scatters else count
            self._loop = call.byte_cut.loop_length(looped, call.ranks, call.contract.scatters)
            self.loops = ceil_div(looped, self._loop)

    def block(self, block: int) -> Span:
        """Return the elements of a block."""
        return self._span(self._block(block))

    def piece(self, piece: Piece, loop: int = 0, window: int = 0, windows: int = 1) -> Span:
        """Return the elements of a piece in a loop, or part `window` of `windows` of them."""
        if (span := self._pieces.get(key := (piece, loop, window, windows))) is None:
            span = self._pieces[key] = self._span(share(self._lane(piece, loop), windows, window))
        return span

    def repeats(self, piece: Piece) -> list[tuple[int, Span]]:
        """Return a piece's size in all loops, as spans with the number of loops like each."""
        if not self._loop:
            return [(1, self.piece(piece))]
        looped = self._block(piece.block) if self._call.contract.scatters else self._units
        full = len(looped) // self._loop
        return [(full, self.piece(piece)), (1, self.piece(piece, full))]

    def largest_piece(self) -> int:
        """Return an upper bound on the elements of any piece in one loop."""
        if self._call.byte_cut:
            pieces = product(range(self._call.blocks), range(self._call.algorithm.lanes))
            return max(len(self._lane(Piece(*piece))) for piece in pieces)
        units = len(self._lane(Piece(int(np.diff(self._bounds).argmax()), 0)))
        return units * min(self._unit, self._width)

    def kinds(self) -> tuple[list[int], Array]:
        """Group the blocks whose pieces have the same sizes.

        Returns one example block of each group, and the group of every block.
        """
        if self._call.byte_cut:
            return list(range(self._call.blocks)), np.arange(self._call.blocks)
        # Where a block begins matters only if a row ends in a short unit.
        columns = self._bounds[:-1] % self._row_units * bool(self._width % self._unit)
        lengths = np.diff(self._bounds)
        keys = np.unique(lengths, return_inverse=True)[1] * self._row_units + columns
        _, first, kinds = np.unique(keys, return_index=True, return_inverse=True)
        return first.tolist(), kinds

    def result_shape(self, rank: int) -> tuple[int, ...]:
        """Return the shape of a rank's result."""
        call, shape, ends = self._call, self._call.whole_shape, self._call.holdings(rank)[1]
        if call.contract.moves_rows:
            return (sum(call.lengths[ends.start : ends.stop : ends.step]), *call.shape)
        if call.contract.keeps_shape:
            return shape if ends else (0, *shape[1:])
        if len(shape) == 2:
            return len(share(range(shape[0]), call.ranks, rank)), shape[1]
        start, stop, _ = self.block(rank)
        return (stop - start,)

    def shifts(self, blocks: range, encoding: Encoding) -> dict[int, list[int]]:
        """Locate the blocks of a rank's tensor.

        For each block and plane (data, scales), returns the block's byte offset in the whole
        tensor minus its offset in the rank's tensor.
        """
        if known := self._shifts.get((blocks, encoding)):
            return known
        shifts, used = {}, [0, 0]
        for block in blocks:
            starts, stops = zip(*byte_ranges(encoding, self.block(block)), strict=True)
            shifts[block] = list(map(operator.sub, starts, used))
            used = list(map(operator.sub, stops, shifts[block]))
        return self._shifts.setdefault((blocks, encoding), shifts)

    def _block(self, block: int) -> range:
        return self._units[self._bounds[block] : self._bounds[block + 1]]

    def _part(self, loop: int) -> slice:
        return slice(loop * self._loop, (loop + 1) * self._loop)

    def _lane(self, piece: Piece, loop: int = 0) -> range:
        call, block = self._call, self._block(piece.block)
        if cut := call.byte_cut:
            if call.contract.regathers and self._loop:
                return self._cut(loop)[piece.block][piece.lane]
            return cut.lanes(block[self._part(loop)], call.ranks)[piece.lane]
        step = self._row_units if call.lanes_by_rows else 1
        starts = share(block[::step], call.algorithm.lanes, piece.lane)
        return range(starts.start, starts.stop)

    def _even_bounds(self) -> Array:
        """Return the units at which near-equal blocks begin and end."""
        shape, blocks = self._call.whole_shape, self._call.blocks
        step = self._row_units if self._call.contract.scatters and len(shape) == 2 else 1
        items = self._units[::step]
        return np.cumsum([0, *(step * len(share(items, blocks, b)) for b in range(blocks))])

    def _row_bounds(self) -> Array:
        """Return the units at which blocks of the call's `lengths` begin and end."""
        call = self._call
        ends = np.cumsum(np.array((0, *call.lengths), np.int64))
        if call.shape:
            return ends * (math.prod(call.shape[:-1]) * self._row_units)
        for block in np.flatnonzero((ends[1:] % self._unit > 0) & (ends[1:] < ends[-1])):
            raise ValueError(
                f"1-D {call.payload} tensors can be split and joined only between groups of "
                f"{self._unit}, but rank {block * call.ranks // call.blocks} sends "
                f"{call.lengths[block]} elements; give them two axes instead"
            )
        return -(-ends // self._unit)

    def _span(self, units: range) -> Span:
        return Span(self._position(units.start), self._position(units.stop), self._width)

    def _position(self, unit: int) -> int:
        row, group = divmod(unit, self._row_units)
        return row * self._width + group * self._unit


@lru_cache(maxsize=8)
def ownership_of(call: Collective) -> Ownership:
    """Return a cached Ownership, so that thread ranks share the spans that it has computed."""
    return Ownership(call)
