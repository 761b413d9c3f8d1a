"""Makes an Algorithm of an MSCCL file, by running its thread blocks on symbols.

MSCCL names places in buffers, and a schedule names pieces, so the run follows what each place
holds. Each message goes into the earliest step that its data and its thread block allow, which has
the same number on both ranks. So the schedule cannot deadlock, although MSCCL buffers its sends.
"""

from __future__ import annotations

import os
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from mc2emu._limits import read_small
from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.algorithms._checker import Piece
from mc2emu.algorithms._msccl_xml import Address, Instruction, XmlAlgorithm
from mc2emu.algorithms._schedule import Receive, ScheduleError, Send, Step, Sum, Terms


def is_msccl(spec: object) -> bool:
    """Tell whether an algorithm is given as the path of an XML file."""
    return isinstance(spec, str | os.PathLike) and str(spec).lower().endswith(".xml")


def read_msccl(spec: Any, read: Callable[[Path], bytes] = read_small) -> Algorithm:
    """Read a file's algorithm, whose name is that path. The same contents give the same object."""
    return _converted(str(spec), read(Path(spec).expanduser()))


@lru_cache(maxsize=16)
def _converted(name: str, text: bytes) -> Algorithm:
    try:
        run = _SymbolicRun(file := XmlAlgorithm(text))
    except ScheduleError as error:
        raise ScheduleError(f"{name}: {error}") from None
    steps = [[own[at] for at in sorted(own)] for own in run.steps]

    def schedule(rank: int, size: int) -> list[Step]:
        if size != file.ranks:
            raise ScheduleError(f"the file is written for {file.ranks} ranks")
        return [*steps[rank]]

    fields: dict[str, Any] = {file.contract.name: schedule, "lanes": run.lanes}
    if file.contract.regathers:
        fields |= {"blocks": file.chunks, "gathers": max(run.finishers.values(), default=1) == 1}
    return Algorithm(name, **fields)


@dataclass(eq=False, slots=True)
class _Chunk:
    """A value of a piece on one rank. A sum enters the schedule only when it is sent or kept."""

    piece: Piece
    count: int  # of the contributions in it
    ready: int  # the first step in which it can be sent
    source: int | None = None  # the peer from which it came
    terms: tuple[_Chunk, _Chunk] | None = None  # until it has entered the schedule


@dataclass(slots=True)
class _Cell:
    """A place in a buffer, and the instructions that have last used it."""

    chunk: _Chunk | None
    writer: int | None = None
    readers: list[int] = field(default_factory=list)


class _SymbolicRun:
    """A clock is a step's number, and a bit mask of the instructions that are known to be over."""

    def __init__(self, file: XmlAlgorithm) -> None:
        self._file, contract = file, file.contract
        self.lanes = 1 if contract.regathers else file.chunks // file.ranks
        self.steps = [defaultdict[int, list[Send | Receive | Sum]](list) for _ in range(file.ranks)]
        self.finishers = Counter[Piece]()  # how many ranks compute each complete sum
        self._whole = file.ranks if contract.reduces else 1
        self._blocks = file.chunks if contract.regathers else None
        self._cells: dict[tuple[int, Address], _Cell] = {}
        self._lines: list[int] = []  # of the instructions that have run
        # What the checker will see: each rank's value of a piece, and the terms that await a Sum.
        self._held: dict[tuple[int, Piece], _Chunk] = {}
        self._inbox = defaultdict[tuple[int, Piece, int | None], deque[_Chunk]](deque)
        self._last_use = defaultdict[tuple[int, Piece], int](int)
        self._run_threads()
        for rank in range(file.ranks):
            self._keep_results(rank)

    def _run_threads(self) -> None:
        threads = self._file.threads
        # A message's key is (sender, receiver, channel), and a step's is ((rank, block), number).
        posted = defaultdict[object, deque[tuple[int, int, list[_Chunk]]]](deque)
        awaited = {
            ((r, x.after[0]), x.after[1]) for (r, _), own in threads.items() for x in own if x.after
        }

        def run(thread: tuple[int, int]) -> Iterator[tuple[object, Instruction | None]]:
            """Yield each key that it posts, and each that it waits for with the step that waits."""
            rank, at, past = thread[0], 0, 0
            for number, step in enumerate(threads[thread]):
                keys: list[object] = [((rank, step.after[0]), step.after[1])] if step.after else []
                keys += [] if step.source is None else [(step.source, rank, step.channel)]
                received: list[_Chunk] = []
                for key in keys:
                    while not posted[key]:
                        yield key, step
                    then, known, received = (
                        posted[key][0] if key in awaited else posted[key].popleft()
                    )
                    at, past = max(at, then), past | known
                past |= 1 << len(self._lines)
                sent = self._execute(rank, step, received, at, past)
                for key, chunks in ((rank, step.to, step.channel), sent), ((thread, number), []):
                    if chunks or key in awaited:
                        posted[key].append(
                            (max((x.ready for x in chunks), default=at), past, chunks)
                        )
                        yield key, None

        ready = deque(map(run, threads))
        waiting = defaultdict[object, list[tuple[Any, Instruction]]](list)
        while ready:
            for key, blocked in (running := ready.popleft()):
                if blocked:
                    waiting[key].append((running, blocked))
                    break
                ready += [other for other, _ in waiting.pop(key, ())]
        if stuck := sorted(step.line for own in waiting.values() for _, step in own):
            lines = ", ".join(map(str, stuck[:4]))
            raise ScheduleError(
                f"deadlock: {len(stuck)} thread blocks wait forever, at line {lines}"
            )
        for key, messages in posted.items():
            if messages and key not in awaited:
                line = self._lines[messages[0][1].bit_length() - 1]
                raise ScheduleError(f"line {line}: no step receives what this one sends")

    def _execute(
        self, rank: int, step: Instruction, received: list[_Chunk], at: int, past: int
    ) -> list[_Chunk]:
        """Run an instruction, and return the chunks that it sends, as the peer will hold them."""
        self._lines.append(step.line)
        sent = []
        try:
            if step.source is not None and len(received) != step.chunks:
                raise ScheduleError(f"cnt is {step.chunks}, but the sender's is {len(received)}")
            for index in range(step.chunks):
                terms = [self._access(rank, first, index, past) for first in step.reads]
                chunk = self._added([*terms, *received[index : index + 1]], at)
                if step.store:
                    self._access(rank, step.store, index, past, chunk)
                if step.to is not None:
                    sent.append(self._send(rank, step.to, chunk, at))
        except ScheduleError as error:
            raise ScheduleError(f"line {step.line}: {error}") from None
        return sent

    def _access(
        self, rank: int, first: Address, index: int, past: int, written: _Chunk | None = None
    ) -> _Chunk:
        """Read or write a place, and raise unless the conflicting uses before it are over."""
        cell = self._cell(rank, address := Address(first.buffer, first.offset + index))
        for other in cell.writer, *(cell.readers if written else ()):
            if other is not None and not past >> other & 1:
                raise ScheduleError(
                    f"this step races with line {self._lines[other]} for {address}; one of them "
                    "needs a depid"
                )
        if written:
            cell.chunk, cell.writer, cell.readers = written, len(self._lines) - 1, []
        else:
            cell.readers.append(len(self._lines) - 1)
        if cell.chunk is None:
            raise ScheduleError(f"{address} is read before anything has written it")
        return cell.chunk

    def _cell(self, rank: int, address: Address) -> _Cell:
        file, (buffer, offset) = self._file, address
        piece = None
        if buffer != "s":
            # In place, the smaller buffer is the rank's own part of the larger.
            start = {
                x: rank * self.lanes * (file.in_place and file.size_of(x) < file.chunks)
                for x in "io"
            }
            address = Address("i" if file.in_place else buffer, start[buffer] + offset)
            if address.buffer == "i":
                piece = self._piece(rank, "i", address.offset - start["i"])
        if (rank, address) not in self._cells:
            self._cells[rank, address] = _Cell(chunk := piece and _Chunk(piece, 1, 0))
            if chunk:
                self._held.setdefault((rank, chunk.piece), chunk)
        return self._cells[rank, address]

    def _piece(self, rank: int, buffer: str, offset: int) -> Piece | None:
        """Return the piece that a place in the input starts with, or in the output ends with."""
        blocks = self._file.contract.holdings(rank, self._file.ranks, self._blocks)[buffer == "o"]
        index, lane = divmod(offset, self.lanes)
        return Piece(blocks[index], lane) if 0 <= index < len(blocks) else None

    def _added(self, terms: list[_Chunk], at: int) -> _Chunk:
        if len(terms) == 1:
            return terms[0]
        # Addition commutes, so the larger sum may go first, which keeps the nesting shallow.
        first, second = sorted(terms, key=lambda term: (term.terms is None, -term.count))
        if first.piece != second.piece:
            raise ScheduleError(f"it adds {second.piece} to {first.piece}")
        if (count := first.count + second.count) > self._whole:
            raise ScheduleError(f"it adds more terms to {first.piece} than the collective has")
        return _Chunk(first.piece, count, max(at, first.ready, second.ready), terms=(first, second))

    def _send(self, rank: int, to: int, chunk: _Chunk, at: int) -> _Chunk:
        self._hold(rank, chunk)
        piece, finished = chunk.piece, chunk.count == self._whole
        # A finished piece replaces the peer's value as it arrives, so it waits for that one's use.
        at = max(at, chunk.ready, self._last_use[rank, piece], finished * self._last_use[to, piece])
        self._last_use[rank, piece] = at
        self.steps[rank][at].append(Send(to, *piece))
        self.steps[to][at].append(Receive(rank, *piece))
        arrived = _Chunk(piece, chunk.count, at + 1, rank)
        if finished:
            self._held[to, piece] = arrived
        else:
            self._inbox[to, piece, rank].append(arrived)
        return arrived

    def _hold(self, rank: int, chunk: _Chunk) -> None:
        """Make a chunk the rank's value of its piece, with a Sum if it is not that yet."""
        if self._held.get(key := (rank, chunk.piece)) is chunk:
            return
        at = self._last_use[key] = max(chunk.ready - 1, self._last_use[key])
        self.steps[rank][at].append(Sum(self._terms(rank, chunk), *chunk.piece))
        self._held[key], chunk.ready, chunk.terms = chunk, at + 1, None
        self.finishers[chunk.piece] += chunk.count == self._whole

    def _terms(self, rank: int, chunk: _Chunk) -> Terms:
        later = []
        while chunk.terms:
            chunk, term = chunk.terms
            later.append(term)
        parts = chunk, *reversed(later)
        return tuple(self._terms(rank, x) if x.terms else self._term(rank, x) for x in parts)

    def _term(self, rank: int, chunk: _Chunk) -> int:
        if self._held.get((rank, chunk.piece)) is chunk:
            return rank
        waiting = self._inbox[rank, chunk.piece, chunk.source]
        if chunk.source is None or not waiting or waiting.popleft() is not chunk:
            raise ScheduleError(
                f"rank {rank} keeps two values of {chunk.piece} in use, but mc2emu holds one sum "
                "or copy of a piece on a rank, and adds each peer's terms once, in order of arrival"
            )
        return chunk.source

    def _keep_results(self, rank: int) -> None:
        for offset in range(self._file.size_of("o")):
            chunk = self._cell(rank, address := Address("o", offset)).chunk
            wanted = self._piece(rank, "o", offset)
            if chunk is None or chunk.piece != wanted:
                found = chunk.piece if chunk else "nothing"
                raise ScheduleError(f"rank {rank} ends with {found} in {address}, not {wanted}")
            if chunk.count < self._whole:
                raise ScheduleError(
                    f"rank {rank} ends with only {chunk.count} of {self._whole} terms in {address}"
                )
            self._hold(rank, chunk)
