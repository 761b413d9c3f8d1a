"""Runs a rank's program on real bytes, window by window.

A window is a slice of every piece, cut between units after ownership is settled, so windows change
no bit. They bound the scratch memory and keep it in cache.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from mc2emu.collectives._collective import Collective
from mc2emu.collectives._ownership import Ownership
from mc2emu.collectives._program import Home, Program
from mc2emu.formats import _kernel
from mc2emu.formats._dtypes import Bytes
from mc2emu.formats._layout import Span, Stored, byte_ranges, ceil_div, round_up
from mc2emu.formats._tensor import Tensor, empty, stored
from mc2emu.fused._call import Fused
from mc2emu.runtime._links import Links
from mc2emu.runtime._neighbours import Neighbours

_WINDOW_ELEMENTS = 1 << 21  # of one piece
_SCRATCH_BYTES = 64 << 20
_CACHE_LINE = 64


class _Window(NamedTuple):
    """For each slot, its elements and where their planes lie in its home."""

    spans: list[Span]
    cuts: list[list[slice]]


class _Executable:
    """A collective bound to byte ranges for one rank, ready to run any number of times."""

    def __init__(self, call: Collective, rank: int, paced: bool) -> None:
        self.ownership = Ownership(call)
        self.scratch_bytes = 0
        self._program = Program(call, rank)
        # Every wait costs a turn on a core. Only paced links show what the schedule holds back.
        self._steps = self._program.steps if paced else self._program.merged_steps()
        self._scale_rule = call.scale_rule
        lanes = call.algorithm.lanes
        self._tags = [s.piece.block * lanes + s.piece.lane for s in self._program.slots]
        self._result_start = self.ownership.block(rank).start if call.op == "reduce_scatter" else 0

        # Every rank must cut alike, so this rests on the most values that any of them holds.
        affordable = _SCRATCH_BYTES // (4 * max(call.trace().most_values, 1))
        count = ceil_div(self.ownership.largest_piece(), min(_WINDOW_ELEMENTS, affordable))
        self._windows = [self._bind(window, count) for window in range(count)]

    def run(self, links: Links, source: Stored, result: Stored, scratch: Bytes) -> None:
        """Move and sum. `scratch` must hold `scratch_bytes`."""
        homes = {Home.INPUT: source.planes, Home.RESULT: result.planes, Home.SCRATCH: [scratch] * 2}
        slots = self._program.slots
        planes = [homes[slot.home] for slot in slots]
        for window in self._windows:
            buffers = [
                Stored(slot.encoding, [plane[cut] for plane, cut in zip(home, cuts, strict=False)])
                for slot, home, cuts in zip(slots, planes, window.cuts, strict=True)
            ]
            self._run_window(links, buffers, window.spans)

    def _run_window(self, links: Links, buffers: list[Stored], spans: list[Span]) -> None:
        for step in self._steps:
            for post, transfers in (links.receive, step.receives), (links.send, step.sends):
                for peer, slot in transfers:
                    for plane in buffers[slot].planes:
                        if plane.size:
                            post(plane, peer, self._tags[slot])
            # Slots are written once in a window, so only its end needs the sends to be over.
            links.wait(for_sends=step is self._steps[-1])
            for terms, out, from_zero in step.additions:
                _kernel.add(
                    [buffers[term] for term in terms],
                    buffers[out],
                    spans[out],
                    from_zero=from_zero,
                    rounding=self._program.rounding,
                    scale_rule=self._scale_rule,
                )

    def _bind(self, index: int, count: int) -> _Window:
        window, used = _Window([], []), 0
        for piece, encoding, home in self._program.slots:
            span = self.ownership.piece(piece, index, count)
            shift = self._result_start if home is Home.RESULT else 0
            cuts = []
            moved = Span(span.start - shift, span.stop - shift, span.width)
            for start, stop in byte_ranges(encoding, moved):
                if home is Home.SCRATCH:
                    cuts.append(slice(used, used + stop - start))
                    used += round_up(stop - start, _CACHE_LINE)
                else:
                    cuts.append(slice(start, stop))
            window.spans.append(span)
            window.cuts.append(cuts)
        self.scratch_bytes = max(self.scratch_bytes, used)
        return window


class Executor:
    """Runs one rank's collectives, keeping what it has bound and its scratch for the next call."""

    def __init__(self, links: Links, neighbours: Neighbours) -> None:
        self.links = links
        self.neighbours = neighbours
        self.prepare = lru_cache(maxsize=64)(
            partial(_Executable, rank=links.rank, paced=links.paced)
        )
        self.journals: list[Callable[[Collective | Fused], None]] = []
        self._scratch: Bytes = np.empty(0, np.uint8)

    def note(self, call: Collective | Fused) -> None:
        """Tell those who record of a call that the ranks have agreed on."""
        for journal in self.journals:
            journal(call)

    def run(self, call: Collective, x: Tensor) -> Tensor:
        """Take this rank's part with a contiguous tensor, within a phase, and return its result."""
        executable, rank = self.prepare(call), self.links.rank
        result = empty(executable.ownership.result_shape(rank), call.out, call.scale_rule)
        source, target = stored(x), stored(result)
        if call.op == "all_gather":
            place = target.cut(executable.ownership.block(rank))
            for plane, own in zip(place.planes, source.planes, strict=True):
                plane[:] = own
            source = target
        if self._scratch.size < executable.scratch_bytes:
            self._scratch = np.empty(executable.scratch_bytes, np.uint8)
        executable.run(self.links, source, target, self._scratch)
        return result
