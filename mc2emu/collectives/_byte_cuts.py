"""How HCCL splits an unquantized sum among ranks and rings, which decides the order of addition.

A large tensor passes through HCCL's window in several loops, and each loop is split separately.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise

from mc2emu.algorithms._algorithm import Slicing
from mc2emu.formats._layout import ceil_div, round_up

DEFAULT_WINDOW = 200 << 20

_ONE_SHOT_BELOW = 102400
_MESH_STEP, _RING_STEP = 16384, 128


@dataclass(frozen=True)
class ByteCut(ABC):
    """A chip's splitting rule. `window` and `itemsize` are in bytes; ranges count elements."""

    window: int
    itemsize: int

    def loop_length(self, elements: int, ranks: int, scatters: bool) -> int:
        """Return the elements in a loop: of the tensor, or in a reduce-scatter of each block."""
        return elements

    @abstractmethod
    def slices(self, loop: range, elements: int, ranks: int) -> Sequence[range]:
        """Split one loop of an all-reduce into the slice that each rank owns."""

    def lanes(self, block: range, ranks: int) -> Sequence[range]:
        """Cut what a rank owns in one loop into lanes."""
        return [block]

    def pieces(self, loop: range, elements: int, ranks: int) -> Sequence[Sequence[range]]:
        """Split one loop of an all-reduce into the lanes of each block."""
        return [self.lanes(block, ranks) for block in self.slices(loop, elements, ranks)]


class MeshCut(ByteCut):
    """Atlas A2's rule in a fused operator: rank 0 sums a small turn; others split at 16 KiB."""

    def loop_length(self, elements: int, ranks: int, scatters: bool) -> int:
        whole = scatters or self._one_pass(elements, ranks)
        return elements if whole else ranks * max(self.window // self.itemsize, 1)

    def slices(self, loop: range, elements: int, ranks: int) -> Sequence[range]:
        lengths = self._one_pass(elements, ranks) or [len(loop) // ranks] * (ranks - 1)
        slices = []
        for length in lengths[: ranks - 1]:
            slices.append(loop[:length])
            loop = loop[length:]
        return [*slices, loop]

    def _one_pass(self, elements: int, ranks: int) -> list[int] | None:
        """Return the length of each slice, if the all-reduce is cut without loops."""
        size = elements * self.itemsize
        if size < _ONE_SHOT_BELOW and ranks % 2 == 0:
            return [elements] + [0] * (ranks - 1)
        units, rest = divmod(size, _MESH_STEP)
        sizes = [(units // ranks + (rank < units % ranks)) * _MESH_STEP for rank in range(ranks)]
        sizes[-1] += rest
        fits = size > (ranks - 1) * _MESH_STEP and max(sizes) <= self.window
        return [size // self.itemsize for size in sizes] if fits else None


class RingCut(ByteCut):
    """Atlas A3's rule, in units of 128 bytes. A second ring needs two or more whole packages."""

    def loop_length(self, elements: int, ranks: int, scatters: bool) -> int:
        size = self.window // ranks // _RING_STEP * _RING_STEP if scatters else self.window
        return max(size, _RING_STEP) // self.itemsize

    def slices(self, loop: range, elements: int, ranks: int) -> Sequence[range]:
        length = self._part(loop, ranks)
        return [loop[rank * length : (rank + 1) * length] for rank in range(ranks)]

    def lanes(self, block: range, ranks: int) -> Sequence[range]:
        clockwise = self._part(block, 2 if ranks > 2 and ranks % 2 == 0 else 1)
        return block[:clockwise], block[clockwise:]

    def _part(self, elements: range, parts: int) -> int:
        return round_up(ceil_div(len(elements) * self.itemsize, parts), _RING_STEP) // self.itemsize


class AlignedCut(ByteCut):
    """The vector cores' rule within a server: one pass, in slices rounded up to 32 bytes."""

    def slices(self, loop: range, elements: int, ranks: int) -> Sequence[range]:
        length = round_up(ceil_div(len(loop), ranks) * self.itemsize, 32) // self.itemsize
        return [loop[rank * length : (rank + 1) * length] for rank in range(ranks)]


class RootCut(ByteCut):
    """HCCL's rule for a small sum on a mesh: rank 0 adds all of it."""

    def slices(self, loop: range, elements: int, ranks: int) -> Sequence[range]:
        return [loop, *[loop[len(loop) :]] * (ranks - 1)]


class PagedCut(RingCut):
    """Its rule for a larger one: a window at a time, in slices rounded up to 16 KiB."""

    def loop_length(self, elements: int, ranks: int, scatters: bool) -> int:
        return elements if scatters else super().loop_length(elements, ranks, scatters)

    def lanes(self, block: range, ranks: int) -> Sequence[range]:
        return [block]

    def _part(self, elements: range, parts: int) -> int:
        return round_up(ceil_div(len(elements) * self.itemsize, parts), _MESH_STEP) // self.itemsize


class FloorCut(ByteCut):
    """The vector cores' rule across servers: equal slices, and the rest to the last rank."""

    def slices(self, loop: range, elements: int, ranks: int) -> Sequence[range]:
        starts = [rank * (len(loop) // ranks) for rank in range(ranks)]
        return [loop[start:stop] for start, stop in pairwise([*starts, len(loop)])]


class PipelineCut(FloorCut):
    """The pipeline's rule: the same slices, of loops in which each nearly fills the window."""

    def loop_length(self, elements: int, ranks: int, scatters: bool) -> int:
        return ranks * max((self.window - _MESH_STEP) // self.itemsize, 1)


@dataclass(frozen=True)
class LevelCut(RingCut):
    """Each level of an algorithm cuts the slices of the one below, in units of 128 bytes."""

    slicing: Slicing

    def pieces(self, loop: range, elements: int, ranks: int) -> Sequence[Sequence[range]]:
        *lower, top = _level_sizes(self.slicing, ranks)
        rails = [loop]
        if lower and self.slicing.in_server:
            rails = [*self.slices(loop, elements, lower[0])]
        elif lower:
            rails += [loop[:0]] * (lower[0] - 1)
        lanes, blocks = [self.lanes(rail, ranks) for rail in rails], rails
        for count in *lower[1:], top:
            cuts = [self.slices(block, elements, count) for block in blocks]
            blocks = [own[index] for index in range(count) for own in cuts]
        if self.slicing.rule == "permuted":
            each = len(blocks) // top
            places = sorted(range(top), key=_nhr_owners(range(top)).__getitem__)
            blocks = [block for at in places for block in blocks[at * each : (at + 1) * each]]
        return [
            [
                block[max(lane.start - block.start, 0) : max(lane.stop - block.start, 0)]
                for lane in own
            ]
            for block, own in zip(blocks, cycle(lanes))
        ]

    def lanes(self, block: range, ranks: int) -> Sequence[range]:
        two_rings = self.slicing.in_server == 2
        return super().lanes(block, min(ranks, self.slicing.widths[0])) if two_rings else [block]


def own_cut(slicing: Slicing, blocks: int, window: int, itemsize: int) -> ByteCut | None:
    """Return the cut of one of HCCL's algorithms. With levels, it needs equal servers."""
    if slicing.rule == "floor":
        return PipelineCut(window, itemsize)
    fills = math.prod(_level_sizes(slicing, blocks)) == blocks
    return LevelCut(window, itemsize, slicing) if fills else None


def _level_sizes(slicing: Slicing, blocks: int) -> list[int]:
    sizes = []
    for width in slicing.widths:
        sizes.append(min(width, blocks))
        blocks //= sizes[-1]
    return [*sizes, blocks]


def _nhr_owners(ranks: range) -> list[int]:
    """List the owners of NHR's slices in memory, where those of one message are adjacent."""
    if len(ranks) <= 3:
        return [*ranks]
    order = list if len(ranks) % 2 else _nhr_owners
    return [*order(ranks[::2]), *order(ranks[1::2])]


BYTE_CUTS: dict[str, Callable[[int, int], ByteCut]] = {
    "mesh": MeshCut,
    "ring": RingCut,
    "aligned": AlignedCut,
    "floor": FloorCut,
    "root": RootCut,
    "paged": PagedCut,
}
