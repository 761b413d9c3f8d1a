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
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from mc2emu._operators import AnyCall, bind_collective, vendor_name
from mc2emu.algorithms._contracts import ALL_GATHER
from mc2emu.collectives._collective import Collective
from mc2emu.files._trace import Slice
from mc2emu.formats._dtypes import DType
from mc2emu.machines._auto import with_places
from mc2emu.machines._facts import call_facts
from mc2emu.machines._setting import usual_machine
from mc2emu.timing._predict import predict

# The sums of the squares of a result and of its error, and the largest error.
Energies = tuple[float, float, float]


class Entry(NamedTuple):
    """A call that a rank has made."""

    kind: str
    call: AnyCall
    size: int  # in bytes, of the program's own tensor
    source: DType | None = None  # the dtype that the payload was converted from
    error: Energies | None = None
    dtype: str | None = None  # the program's, if the call only stands in for its bytes
    too_small: bool = False  # whether it stayed plain for its size, though the job has a format


class CallCost(NamedTuple):
    """One rank's bytes and predicted time for a call."""

    rank: int  # in the whole job
    kind: str
    ranks: int
    format: str
    algorithm: str
    size: int
    counts: bool  # true on one rank only, so that the report counts the call once
    bytes_sent: int
    predicted_us: float
    typical_error: float | None
    refusals: Sequence[str]
    uncalibrated: Sequence[str]
    too_small: bool
    timeline: Sequence[Slice]


class Ledger:
    """The log of one rank of one process group. It is written to each of `folders`."""

    def __init__(self, folders: Sequence[str], rank: int, places: Sequence[int]) -> None:
        self._folders, self._rank, self._places = folders, rank, tuple(places)
        self.is_kept = bool(folders)

    def note(self, entry: Entry) -> None:
        """Log a collective."""
        for folder in self._folders:
            _log_file(folder, os.getpid()).write(entry, self._rank, self._places)

    def note_operator(self, call: AnyCall) -> None:
        """Log a call of one of the vendor's functions."""
        if self.is_kept:
            size = int(call_facts(call, usual_machine()).facts["bytes"])
            self.note(Entry(vendor_name(call), call, size))

    def note_message(self, peer: int, size: int, sends: bool) -> None:
        """Log a send or a receive. It is timed as a two-rank all-gather with one empty input."""
        if self.is_kept and peer != self._rank:
            ends = (self._rank, peer) if sends else (peer, self._rank)
            call = bind_collective(ALL_GATHER.name, 2, (0,), np.dtype(np.uint8), "floor", {})
            entry = Entry("send", replace(call, lengths=(size, 0)), size)
            places = tuple(self._places[end] for end in ends)
            Ledger(self._folders, ends.index(self._rank), places).note(entry)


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
            print(json.dumps([number, entry.error, cost]), file=self._file, flush=True)


@cache
def _log_file(folder: str, process: int) -> _LogFile:
    return _LogFile(os.fdopen(tempfile.mkstemp(dir=folder, prefix=f"{time.time_ns()}-")[0], "w"))


def _cost_of(entry: Entry, rank: int, places: tuple[int, ...]) -> CallCost:
    call = entry.call
    got = predict(call, with_places(usual_machine(), places), entry.source)
    how = call.describe()
    moves_bytes = how["format"] == "uint8" and not call.turn.contract.reduces
    cost = CallCost(
        rank=places[rank],
        kind=entry.kind,
        ranks=len(places),
        format=entry.dtype or ("bytes" if moves_bytes else how["format"]),
        algorithm=how["algorithm"],
        size=entry.size,
        counts=rank == 0,
        bytes_sent=got.bytes_sent[rank],
        predicted_us=got.time_us,
        typical_error=got.typical_error,
        refusals=got.refusals,
        uncalibrated=got.uncalibrated,
        too_small=entry.too_small,
        timeline=got.timeline,
    )
    if isinstance(call, Collective) and call.ranks == 1:
        return cost._replace(
            predicted_us=0.0, typical_error=None, refusals=(), uncalibrated=(), timeline=()
        )
    if entry.dtype or entry.kind not in (call.op, vendor_name(call)):
        what = f"{entry.kind} of {entry.dtype}" if entry.dtype else entry.kind
        reason = f"no such {what} was measured, so it is timed as {call.op}"
        return cost._replace(typical_error=None, uncalibrated=(reason,))
    return cost


def read_ledger(folder: Path) -> Iterator[tuple[CallCost, Energies | None]]:
    """Yield every call of every process, each process's in order."""
    for path in sorted(folder.iterdir()):
        costs: list[CallCost] = []
        with path.open() as file:
            # A process may have been killed in the middle of its last line.
            for number, error, fields in (json.loads(x) for x in file if x.endswith("\n")):
                if fields:
                    costs.append(
                        CallCost(*fields)._replace(timeline=[Slice(*x) for x in fields[-1]])
                    )
                yield costs[number], error
