"""Logs a rank's calls with their predictions, for `mc2emu exec` to add up when the job is over.

Each process appends lines of JSON to a file of its own, so a rank that is killed loses nothing. A
line holds the index of a CallCost, the call's error, and, on its first use, the CallCost itself.
"""

from __future__ import annotations

import json
import os
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from mc2emu._operators import ROOTED
from mc2emu.calls._call import Call, bind
from mc2emu.files._trace import Slice
from mc2emu.formats._tensor import Spec
from mc2emu.machines._scope import Refusal
from mc2emu.machines._setting import usual_machine
from mc2emu.machines._target import target_of
from mc2emu.timing._predict import predict

# The sums of the squares of a result and of its error, and the largest error.
Energies = tuple[float, float, float]
_RAW = "uint8", "uint16", "uint32", "uint64"  # what stands in for a tensor that only moves
_REASONS = "refusals", "uncalibrated"


class Entry(NamedTuple):
    """A call that a rank has made."""

    call: Call
    kind: str | None = None  # the program's name for it, if that is not the vendor's
    size: int | None = None  # in bytes, of the program's own tensor, if that is not the payload
    error: Energies | None = None
    dtype: str | None = None  # the program's, if the call only stands in for its bytes
    too_small: bool = False  # whether it stayed plain for its size, though the job has a format
    group: str = ""  # its description
    group_ranks: Sequence[int] = ()


class CallCost(NamedTuple):
    """One rank's bytes and predicted time for a call."""

    rank: int  # in the whole job
    kind: str
    group: str
    group_ranks: Sequence[int]
    machine: str
    ranks: int
    format: str
    algorithm: str
    size: int
    counts: bool  # true on one rank only, so that the report counts the call once
    bytes_sent: int
    predicted_us: float
    typical_error: float | None
    refusals: Sequence[Refusal]
    uncalibrated: Sequence[Refusal]
    too_small: bool
    timeline: Sequence[Slice]


class Ledger:
    """The log of one rank of one process group. It is written to each of `folders`."""

    def __init__(self, folders: Sequence[str], rank: int, places: Sequence[int]) -> None:
        self._folders, self._rank, self.places = folders, rank, tuple(places)
        self.description = ""  # the program's name for the group
        self.is_kept = bool(folders)

    def note(self, call: Call, **details: Any) -> None:
        """Log a call, with any further fields of an Entry."""
        self._write(Entry(call, **details), self._rank, self.places)

    def note_message(self, peer: int, size: int, sends: bool) -> None:
        """Log a send or a receive."""
        if self.is_kept and peer != self._rank:
            ends = (self._rank, peer) if sends else (peer, self._rank)
            places = tuple(self.places[end] for end in ends)
            x, target = Spec((size,), np.dtype(np.uint8)), target_of(usual_machine(), places)
            call = bind(ROOTED["send"], 2, {"x": x}, target)
            self._write(Entry(call), ends.index(self._rank), places)

    def _write(self, entry: Entry, rank: int, places: tuple[int, ...]) -> None:
        for folder in self._folders:
            entry = entry._replace(group=self.description, group_ranks=self.places)
            _log_file(folder, os.getpid()).write(entry, rank, places)


class _LogFile:
    """The log file that all of a process's ledgers share."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self._lock = file, threading.Lock()
        self._numbers: dict[object, int] = {}

    def write(self, entry: Entry, rank: int, places: tuple[int, ...]) -> None:
        key = entry._replace(error=None), rank, places
        with self._lock:
            cost = None if key in self._numbers else _cost_of(entry, rank, places)
            number = self._numbers.setdefault(key, len(self._numbers))
            line = json.dumps([number, entry.error, cost and _stored(cost)])
            print(line, file=self._file, flush=True)


@cache
def _log_file(folder: str, process: int) -> _LogFile:
    return _LogFile(os.fdopen(tempfile.mkstemp(dir=folder, prefix=f"{time.time_ns()}-")[0], "w"))


def _cost_of(entry: Entry, rank: int, places: tuple[int, ...]) -> CallCost:
    call, got, (op, facts) = entry.call, predict(entry.call), entry.call.facts
    how, kind = call.describe(), entry.kind or op
    cost = CallCost(
        rank=places[rank],
        kind=kind,
        group=entry.group,
        group_ranks=entry.group_ranks,
        machine=call.machine.name,
        ranks=len(places),
        format=entry.dtype or ("bytes" if how["format"] in _RAW else how["format"]),
        algorithm=how["algorithm"],
        size=int(facts["bytes"]) if entry.size is None else entry.size,
        counts=rank == 0,
        bytes_sent=got.bytes_sent[rank],
        predicted_us=got.time_us,
        typical_error=got.typical_error,
        refusals=got.refusals,
        uncalibrated=got.uncalibrated,
        too_small=entry.too_small,
        timeline=got.timeline,
    )
    if not got.time_us:
        return cost._replace(typical_error=None, refusals=(), uncalibrated=())
    if entry.dtype or kind not in (call.op, op):
        what = f"{kind} of {entry.dtype}" if entry.dtype else kind
        reason = Refusal(f"no such {what}", "op", f"was measured, so it is timed as {call.op}")
        return cost._replace(typical_error=None, uncalibrated=(reason,))
    return cost


def _stored(cost: CallCost) -> CallCost:
    """Keep the fields of each reason, which JSON would write as its sentence."""
    reasons: Any = {key: [x.__getnewargs__() for x in getattr(cost, key)] for key in _REASONS}
    return cost._replace(**reasons)


def _loaded(cost: CallCost) -> CallCost:
    reasons: Any = {key: [Refusal(*x) for x in getattr(cost, key)] for key in _REASONS}
    return cost._replace(timeline=[Slice(*x) for x in cost.timeline], **reasons)


def read_ledger(folder: Path) -> Iterator[tuple[CallCost, Energies | None]]:
    """Yield every call of every process, each process's in order."""
    for path in sorted(folder.iterdir()):
        costs: list[CallCost] = []
        with path.open() as file:
            # A process may have been killed in the middle of its last line.
            for number, error, fields in (json.loads(x) for x in file if x.endswith("\n")):
                if fields:
                    costs.append(_loaded(CallCost(*fields)))
                yield costs[number], error
