"""Reads and validates MSCCL's XML: thread blocks of steps on each rank's buffers of chunks."""

from __future__ import annotations

from typing import NamedTuple
from xml.parsers import expat

from mc2emu._arguments import one_of, parse_int, whole_number
from mc2emu._limits import PIECES, RANKS
from mc2emu.algorithms._contracts import SCHEDULED, Contract
from mc2emu.algorithms._schedule import ScheduleError

# The search for races keeps a bit for each pair of steps.
MOST_STEPS, MOST_CHUNKS = 1 << 16, 1 << 18
_NESTING = "algo", "gpu", "tb", "step"
_COLLECTIVES = {name.replace("_", ""): contract for name, contract in SCHEDULED.items()}
# Each type of step: the buffers that it reads, and whether it receives, stores in dst and sends.
_TYPES = {
    "s": (["src"], False, False, True),
    "r": ([], True, True, False),
    "rcs": ([], True, True, True),
    "rrc": (["src"], True, True, False),
    "rrs": (["src"], True, False, True),
    "rrcs": (["src"], True, True, True),
    "cpy": (["src"], False, True, False),
    "re": (["dst", "src"], False, True, False),
    "nop": ([], False, False, False),
}


class Address(NamedTuple):
    """A chunk of a rank's buffer: "i" for its input, "o" for its output or "s" for scratch."""

    buffer: str
    offset: int

    def __str__(self) -> str:
        return f"{self.buffer}[{self.offset}]"


class Instruction(NamedTuple):
    """A step. It adds what it reads and receives, and then stores the result, sends it or both."""

    line: int
    chunks: int
    reads: list[Address]
    source: int | None
    store: Address | None
    to: int | None
    channel: int
    after: tuple[int, int] | None  # a thread block of its rank, and the step that it waits for


class XmlAlgorithm:
    """The contents of a file."""

    contract: Contract
    ranks: int
    chunks: int  # of a rank's larger buffer
    in_place: bool

    def __init__(self, text: bytes) -> None:
        self.threads: dict[tuple[int, int], list[Instruction]] = {}  # by rank and thread block
        self._open: list[dict[str, str]] = []
        self._owners: dict[tuple[int, str, int, int], list[Instruction]] = {}  # of each connection
        self._elements = self._moved = 0
        self._parser = parser = expat.ParserCreate()
        parser.StartDoctypeDeclHandler = self._refuse_doctype
        parser.StartElementHandler = self._start
        parser.EndElementHandler = lambda _: self._open.pop()
        try:
            parser.Parse(text, True)
        except expat.ExpatError as error:
            raise ScheduleError(f"it is not well-formed XML: {error}") from None
        except (ValueError, TypeError, LookupError) as error:
            raise ScheduleError(f"line {parser.CurrentLineNumber}: {error}") from None

    def _refuse_doctype(self, *_: object) -> None:
        raise ValueError("a schedule may have no DOCTYPE, and so no entities")

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        depth = len(self._open)
        if _NESTING[depth : depth + 1] != (tag,):
            raise ValueError(f"<{tag}> is out of place; MSCCL nests {', '.join(_NESTING)}")
        self._open.append(attributes)
        self._elements += 1
        if self._elements > MOST_STEPS:
            raise ValueError(f"a schedule may have at most {MOST_STEPS:,} steps and thread blocks")
        (self._algo, self._gpu, self._tb, self._step)[depth]()

    def _algo(self) -> None:
        name = self._text("coll").replace("_", "")
        self.contract = _COLLECTIVES[one_of(name, "coll", _COLLECTIVES)]
        self.ranks = self._number("ngpus", 1, RANKS)
        self.chunks = self._number("nchunksperloop", 1, PIECES)
        self.in_place = bool(self._number("inplace", 0, 1))
        if not self.contract.regathers and self.chunks % self.ranks:
            raise ValueError(
                f"nchunksperloop must be a multiple of {self.ranks}, got {self.chunks}"
            )

    def _gpu(self) -> None:
        self._rank = self._number("id", 0, self.ranks - 1)

    def _tb(self) -> None:
        if (key := (self._rank, self._number("id", 0))) in self.threads:
            raise ValueError(f"rank {key[0]} has two thread blocks with id {key[1]}")
        self._thread = self.threads[key] = []
        self._peers = {key: self._number(key, -1, self.ranks - 1) for key in ("send", "recv")}
        self._channel = self._number("chan", 0)

    def _step(self) -> None:
        reads, receives, stores, sends = _TYPES[one_of(self._text("type"), "type", _TYPES)]
        if (number := self._number("s", 0)) != len(self._thread):
            raise ValueError(
                f"s must count a thread block's steps, so be {len(self._thread)}, not {number}"
            )
        count = self._number("cnt", 1, PIECES) if stores or sends else 0
        self._moved += count
        if self._moved > MOST_CHUNKS:
            raise ValueError(f"a schedule's steps may handle at most {MOST_CHUNKS:,} chunks in all")
        awaited = self._number("depid", -1)
        instruction = Instruction(
            self._parser.CurrentLineNumber,
            count,
            [self._address(side, count) for side in reads],
            self._peer("recv") if receives else None,
            self._address("dst", count) if stores else None,
            self._peer("send") if sends else None,
            self._channel,
            None if awaited < 0 else (awaited, self._number("deps", 0)),
        )
        self._thread.append(instruction)

    def _address(self, side: str, count: int) -> Address:
        buffer = one_of(self._text(f"{side}buf"), f"{side}buf", ("i", "o", "s"))
        offset = self._number(f"{side}off", 0)
        size = self._number("s_chunks", 0, depth=1) if buffer == "s" else self.size_of(buffer)
        if offset + count > size:
            raise ValueError(
                f"{side} ends at chunk {offset + count}, but buffer {buffer} has {size}"
            )
        return Address(buffer, offset)

    def size_of(self, buffer: str) -> int:
        """Count the chunks of a rank's input or output."""
        starts, ends = map(len, self.contract.holdings(0, self.ranks))
        return self.chunks * (starts if buffer == "i" else ends) // max(starts, ends)

    def _peer(self, key: str) -> int:
        if (peer := self._peers[key]) in (-1, self._rank):
            raise ValueError(
                f"this step needs another rank as its thread block's {key}, got {peer}"
            )
        connection = self._rank, key, peer, self._channel
        if self._owners.setdefault(connection, self._thread) is not self._thread:
            raise ValueError(f"two thread blocks have {key}={peer} and chan={self._channel}")
        return peer

    def _text(self, name: str, depth: int = -1) -> str:
        if name not in self._open[depth]:
            raise ValueError(f"<{_NESTING[: len(self._open)][depth]}> lacks the attribute {name}")
        return self._open[depth][name].strip()

    def _number(self, name: str, least: int, most: int = 2**31, depth: int = -1) -> int:
        return whole_number(parse_int(self._text(name, depth)), name, least, most)
