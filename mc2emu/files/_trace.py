"""Chrome's trace format, which Perfetto opens: a process per rank, and a thread per track."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple, Self

from mc2emu._version import STAMP

_ENGINES = "call", "launch", "cube", "vector", "norm", "comm", "links"


class Slice(NamedTuple):
    """An interval of work on one track of one rank."""

    track: str
    name: str
    turn: int | None
    start_us: float
    stop_us: float
    bytes: int | None = None
    category: str | None = None  # by default the first word of the track

    def later(self, us: float) -> Self:
        """Return the same slice, `us` later."""
        return self._replace(start_us=us + self.start_us, stop_us=us + self.stop_us)


def write_trace(ranks: Sequence[Sequence[Slice]], clock: str, file: BinaryIO) -> None:
    """Write each rank's slices, timed from the earliest start.

    `clock` is stored as metadata, and says whether times are measured or predicted.
    """
    origin = min((piece.start_us for slices in ranks for piece in slices), default=0.0)
    tracks = [*_ENGINES, *(f"link to rank {to}" for to in range(len(ranks)))]
    tracks = list(dict.fromkeys([*tracks, *(piece.track for own in ranks for piece in own)]))
    events = [e for rank, own in enumerate(ranks) for e in _events(rank, own, tracks, origin)]
    trace = {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"clock": clock} | STAMP}
    file.write(json.dumps(trace).encode())


def _events(
    rank: int, slices: Sequence[Slice], tracks: list[str], origin: float
) -> Iterator[dict[str, object]]:
    # Perfetto reserves id 0 for the idle task, and needs thread ids to be unique across processes.
    pid = rank + 1
    tids = {track: (pid + 1) * len(tracks) + index for index, track in enumerate(tracks)}
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": f"rank {rank}"}}
    for track in sorted({piece.track for piece in slices}, key=tracks.index):
        thread = {"pid": pid, "tid": tids[track]}
        yield {"ph": "M", "name": "thread_name", **thread, "args": {"name": track}}
    for track, name, turn, start, stop, size, category in slices:
        details = {"turn": turn, "bytes": size}
        yield {
            "ph": "X",
            "name": name if turn is None else f"{name} turn {turn}",
            "cat": category or track.split()[0],
            "pid": pid,
            "tid": tids[track],
            "ts": round(start - origin, 3),
            "dur": round(round(stop - origin, 3) - round(start - origin, 3), 3),
            "args": {key: value for key, value in details.items() if value is not None},
        }
