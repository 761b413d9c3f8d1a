"""Runs a rank's program on real bytes, window by window.

A window is a slice of every piece. Windows bound the scratch memory and keep it in cache. They are
cut between units, after the blocks have been assigned to ranks, so they do not change the result.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple, cast

import numpy as np

from mc2emu._pool import CACHE_LINE
from mc2emu.collectives._adder import Adder
from mc2emu.collectives._collective import Collective
from mc2emu.collectives._ownership import ownership_of
from mc2emu.collectives._program import Home
from mc2emu.collectives._tensor_scales import TensorScales, announced
from mc2emu.formats._dtypes import FLOAT32, Array, Bytes
from mc2emu.formats._feedback import ErrorFeedback
from mc2emu.formats._format import Encoding, is_stochastic
from mc2emu.formats._layout import Span, Stored, byte_ranges, ceil_div, element_size, round_up
from mc2emu.formats._out import apart_from, is_in_place
from mc2emu.formats._tensor import QuantizedTensor, Tensor, empty, set_tensor_scale, stored
from mc2emu.runtime._control import share_object
from mc2emu.runtime._links import Links
from mc2emu.runtime._neighbours import Neighbours
from mc2emu.runtime._routine import Routine
from mc2emu.runtime._sharing import Sharing
from mc2emu.runtime._tape import Tape
from mc2emu.runtime._transfers import MessageTransfer, SharedTransfer

_WINDOW_ELEMENTS = 1 << 21  # of one piece
_SCRATCH_BYTES = 64 << 20
# A staged window of this many bytes for each rank is still in the cache when its peer reads it.
_STAGED_BYTES = 1 << 20
# Messages are quicker for smaller pieces.
_SHARED_ELEMENTS = 1 << 17
_TAPED_ELEMENTS = 1 << 14  # of a whole sum


class _Windows(NamedTuple):
    """For each window and slot: its elements, and the byte range of each plane in its home."""

    spans: list[list[Span]]
    cuts: list[list[list[slice]]]
    scratch_bytes: int


class _Executable:
    """A routine bound to the byte ranges of one shape, ready to run any number of times."""

    def __init__(self, call: Collective, rank: int, routine: Routine) -> None:
        self._ownership = ownership = ownership_of(call)
        self.result_shape, self.routine = ownership.result_shape(rank), routine
        self.largest_piece = ownership.largest_piece()
        starts, ends = call.holdings(rank)
        self._shifts = {
            Home.INPUT: ownership.shifts(starts, call.payload),
            Home.RESULT: ownership.shifts(ends, call.out),
        }
        # A block that is not summed, and that this rank both starts and ends with, is only copied.
        self._kept = [
            [self._locate(home, block, call.out, ownership.block(block)) for home in self._shifts]
            for block in starts
            if block in ends and not call.contract.reduces
        ]
        # All ranks must use the same windows, so size them for the rank with the most values.
        self._longest_window = _SCRATCH_BYTES // (4 * max(call.trace().most_values, 1))
        cached = int(_STAGED_BYTES * call.ranks / element_size(call.payload))
        self._longest_staged = min(self._longest_window // 2, cached)
        self._windows: dict[bool, _Windows] = {}
        # No seed and no tensor scale may change the actions from one run to the next.
        varies = call.scale_exchange or any(map(is_stochastic, call.made_formats))
        small = call.contract.reduces and math.prod(call.shape) <= _TAPED_ELEMENTS
        self.can_tape, self.has_run = small and not varies, False
        self.tape: Tape | None = None

    def windows(self, staged: bool) -> _Windows:
        """Cut the pieces into windows. Both ranks map staged bytes, so staging halves the limit."""
        if staged not in self._windows:
            length = min(_WINDOW_ELEMENTS, self._longest_staged if staged else self._longest_window)
            self._windows[staged] = self._bind(ceil_div(self.largest_piece, length))
        return self._windows[staged]

    def run(
        self,
        transfer: MessageTransfer,
        adder: Adder,
        windows: _Windows,
        homes: Mapping[Home, Sequence[Bytes]],
        in_place: bool,
    ) -> None:
        """Run the transfers and additions, given the planes of each home."""
        tensors = homes[Home.INPUT], homes[Home.RESULT]
        for cuts in self._kept:
            for own, plane, there, here in zip(*tensors, *cuts, strict=True):
                plane[here] = own[there]
        slots = self.routine.program.slots
        for window, spans in enumerate(windows.spans):
            buffers = [
                Stored(encoding, [x[cut] for x, cut in zip(homes[home], cuts, strict=False)])
                for (_, encoding, home), cuts in zip(slots, windows.cuts[window], strict=True)
            ]
            # In place, a window overwrites only its own part of the input, so copy that part.
            for index in self.routine.read_late if in_place else ():
                if index not in transfer.staged:
                    buffers[index] = Stored(
                        slots[index].encoding, [buffers[index].planes[0].copy()]
                    )
            transfer.begin_window(window, buffers)
            for index, step in enumerate(self.routine.steps):
                transfer.exchange(index)
                for addition in step.additions:
                    terms, out = [buffers[term] for term in addition.terms], addition.out
                    adder.add(addition, terms, buffers[out], spans[out], transfer.take_mirrors(out))
            transfer.end_window()

    def _bind(self, count: int) -> _Windows:
        all_spans, all_cuts, most = [], [], 0
        for loop, index in product(range(self._ownership.loops), range(count)):
            spans, slot_cuts, used = [], [], 0
            for piece, encoding, home in self.routine.program.slots:
                span, cuts = self._ownership.piece(piece, loop, index, count), []
                if home is Home.SCRATCH:
                    for start, stop in byte_ranges(encoding, span):
                        cuts.append(slice(used, used + stop - start))
                        used += round_up(stop - start, CACHE_LINE)
                else:
                    cuts = self._locate(home, piece.block, encoding, span)
                spans.append(span)
                slot_cuts.append(cuts)
            all_spans.append(spans)
            all_cuts.append(slot_cuts)
            most = max(most, used)
        return _Windows(all_spans, all_cuts, most)

    def _locate(self, home: Home, block: int, encoding: Encoding, span: Span) -> list[slice]:
        ranges = zip(byte_ranges(encoding, span), self._shifts[home][block], strict=True)
        return [slice(start - shift, stop - shift) for (start, stop), shift in ranges]


class Executor:
    """Runs one rank's collectives, and caches their programs and scratch memory."""

    def __init__(self, links: Links, neighbours: Neighbours, sharing: Sharing) -> None:
        self.links, self.neighbours, self.sharing = links, neighbours, sharing
        self.routine = routine = lru_cache(64)(lambda call: Routine(call, links.rank, links.paced))
        self.prepare = lru_cache(64)(
            lambda call: _Executable(call, links.rank, routine(call.shapeless))
        )
        self._scratch: Bytes = np.empty(0, np.uint8)

    def run(
        self,
        call: Collective,
        x: Tensor,
        out: Tensor | None = None,
        seed: int = 0,
        feedback: ErrorFeedback | None = None,
        any_shared: bool = False,
    ) -> Tensor:
        """Run a collective on a contiguous tensor, within a phase. Return this rank's result.

        `any_shared`, the same on all ranks, says that some rank has a tensor in shared memory.
        """
        links, executable = self.links, self.prepare(call)
        shares, stages = self._choose(executable, any_shared)
        if executable.has_run and executable.can_tape and feedback is None and not shares:
            return (executable.tape or self._record(call, executable)).play(x, out)
        executable.has_run = True
        in_place = out is not None and call.contract.regathers and is_in_place(out, x)
        if out is None:
            out = empty(executable.result_shape, call.out, call.scale_rule)
        elif not in_place:
            x = apart_from(out, x)
        scales = self._tensor_scales(call, x)
        if scales and isinstance(out, QuantizedTensor):
            set_tensor_scale(out, scales.joined(links.rank))
        windows = executable.windows(stages)
        if self._scratch.size < windows.scratch_bytes:
            self._scratch = np.empty(windows.scratch_bytes, np.uint8)
        tensors = {Home.INPUT: stored(x).planes, Home.RESULT: stored(out).planes}
        homes = {**tensors, Home.SCRATCH: [self._scratch] * 2}
        adder = Adder(call, seed, feedback, scales)
        if not shares or (memory := self.sharing.memory) is None:
            messages = MessageTransfer(links, executable.routine)
            executable.run(messages, adder, windows, homes, in_place)
            return out
        # Scratch values and the copy of an in-place input must be written somewhere, so staging
        # them in the outbox costs nothing.
        staged = {Home.SCRATCH, Home.INPUT} if in_place else {Home.SCRATCH}
        if in_place:
            del tensors[Home.INPUT]  # it is overwritten while peers would read it
        staged = set(Home) if stages else staged
        routine, outbox = executable.routine, self.sharing.outbox
        with memory.in_use():
            transfer = SharedTransfer(links, routine, memory, windows.cuts, tensors, staged, outbox)
            executable.run(transfer, adder, windows, homes, in_place)
        return out

    def open_for(self, calls: Iterable[Collective]) -> None:
        """Open any shared memory that these calls need, before a worker thread runs them."""
        for call in calls:
            self._choose(self.prepare(call), any_shared=False)

    @staticmethod
    def is_large(piece: int) -> bool:
        """Tell whether a piece of this many elements is large enough for shared memory."""
        return piece >= _SHARED_ELEMENTS

    def _record(self, call: Collective, executable: _Executable) -> Tape:
        x, out = empty(call.shape, call.payload), empty(executable.result_shape, call.out)
        executable.tape = tape = Tape(x, cast(Array, out))
        windows = executable.windows(staged=False)
        homes = {Home.INPUT: stored(x).planes, Home.RESULT: stored(out).planes}
        homes[Home.SCRATCH] = [np.empty(windows.scratch_bytes, np.uint8)] * 2
        messages = MessageTransfer(tape.recorder(self.links), executable.routine)
        executable.run(messages, tape.recorder(Adder(call)), windows, homes, in_place=False)
        return tape

    def _tensor_scales(self, call: Collective, x: Tensor) -> TensorScales | None:
        if call.scale_exchange is None:
            return None
        own = announced(x)
        # NaN says that this rank's tensor was joined from parts, and has more scales than fit.
        numbers = self.run(call.scale_exchange, np.full(1, np.nan if own.ndim else own, FLOAT32))
        assert isinstance(numbers, np.ndarray)
        several = np.isnan(numbers).any()
        return TensorScales(call, share_object(self.links, own) if several else list(numbers))

    def _choose(self, executable: _Executable, any_shared: bool) -> tuple[bool, bool]:
        """Return whether to use shared memory, and whether to stage private tensors in it.

        All ranks must call this, and get the same answer.
        """
        if not self.is_large(executable.largest_piece):
            return False, False
        # Staging shortens the windows, and a ring would pay for that at each of its many waits.
        stages = self.sharing.staging_pays() and not executable.routine.waits_often
        shares = (stages or any_shared or self.links.shares_process) and self.sharing.open()
        return shares, shares and stages
