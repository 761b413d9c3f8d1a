"""Logs a rank's calls and kernels, for `mc2emu exec` to add up when the job is over.

Each process appends lines of JSON to a file of its own. A call's line is written at once, so a rank
that is killed loses none. It holds the index of a CallCost, the call's error and Placement, and, on
its first use, the CallCost itself. Kernels are written many at a time, as a Batch.
"""

from __future__ import annotations

import json
import os
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mc2emu._operators import ROOTED
from mc2emu.calls._call import Call, bind
from mc2emu.files._trace import Slice
from mc2emu.formats._dtypes import UINT8, Array
from mc2emu.formats._tensor import Spec
from mc2emu.job._settings import JobSettings
from mc2emu.machines._machine import Machine, driven_by
from mc2emu.machines._scope import Refusal
from mc2emu.machines._setting import usual_machine
from mc2emu.machines._target import target_of
from mc2emu.timing._predict import predict
from mc2emu.timing._timetable import Timetable

# The sums of the squares of a result and of its error, and the largest error.
Energies = tuple[float, float, float]
MESSAGE = ROOTED["send"]  # the operator that both a send and a receive are logged as
_RAW = "uint8", "uint16", "uint32", "uint64"  # what stands in for a tensor that only moves
_REASONS = "refusals", "uncalibrated"


# The ledgers of the profilers that are running.
PROFILED: list[str] = []


class Placement(NamedTuple):
    """Where a call is in predicted time, in nanoseconds. A call on CPU tensors has no stream."""

    stream: str
    span: int  # which entry into the marked range launched it, from 1; or 0
    arrival: int = 0  # of this rank
    start: int = 0  # when the last rank arrived
    stop: int = 0


@dataclass
class Pace:
    """The predicted time of a stream, as the calls of one of its entries run."""

    stream: str
    span: int
    now: int = 0
    last_arrival: Callable[[], int] = int  # among the ranks of the call that has just run

    def place(self, ns: int, wait: int = 0) -> Placement:
        """Let a call's time pass, after any `wait` for peers that have drifted."""
        arrival, start = self.now, max(self.now + wait, self.last_arrival())
        self.now = start + ns
        return Placement(self.stream, self.span, arrival, start, self.now)


class KernelCost(NamedTuple):
    """An operator, and how far to trust the time of some of its kernels."""

    name: str
    typical_error: float | None
    uncalibrated: Sequence[str]
    profiled: Sequence[str]  # its type and its tensors, as the cells of the vendor's profiler


class Batch(NamedTuple):
    """What the device has done since the last batch."""

    rank: int
    kinds: Sequence[KernelCost]
    kernels: Sequence[int]  # five for each: its kind, stream, start, stop and span
    streams: Sequence[str]
    peak_bytes: int
    unknown_reads: Mapping[str, int]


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
    counts: int  # 1 on one rank only, so that the report counts the call once
    bytes_sent: int  # in a dry run, by all the ranks that this one stands for
    own_bytes: int
    predicted_us: float
    compute_us: float  # the part of that which is not exposed communication
    typical_error: float | None
    refusals: Sequence[Refusal]
    uncalibrated: Sequence[Refusal]
    too_small: bool
    window_mib: int  # the HCCL_BUFFSIZE that it needs, if its sizes decide that
    timeline: Sequence[Slice]


class Ledger:
    """One rank of one process group: it lets each call's time pass, and logs the call."""

    _last_stop = 0  # of any group's call

    def __init__(self, job: JobSettings, rank: int, places: Sequence[int]) -> None:
        self._job, self._rank, self.places = job, rank, tuple(places)
        self.description = ""  # the program's name for the group

    def note(self, call: Call, pace: Pace, **details: Any) -> None:
        """Log a call, with any further fields of an Entry."""
        copies = self._job.dry_ranks // len(self.places)
        self._write(Entry(call, **details), pace, self._rank, self.places, copies)

    def note_message(self, peer: int, size: int, sends: bool, pace: Pace) -> None:
        """Log a send or a receive."""
        if peer != self._rank and (pace.stream or self._job.ledgers):
            ends = (self._rank, peer) if sends else (peer, self._rank)
            places = tuple(self.places[end] for end in ends)
            call, copies = _message(size, usual_machine(), places), self._job.dry_ranks * sends
            self._write(Entry(call), pace, ends.index(self._rank), places, copies)

    def _write(
        self, entry: Entry, pace: Pace, rank: int, places: tuple[int, ...], copies: int
    ) -> None:
        at, folders = Placement("", pace.span), (*self._job.ledgers, *PROFILED)
        if pace.stream:
            us = _predicted(entry.call).time_us if folders else _time_us(entry.call)
            # Ranks leave a call together, and drift apart only as they run kernels.
            has_drifted = self._job.drifts and pace.now != Ledger._last_stop
            at = pace.place(round(1000 * us), _drift(entry.call) if has_drifted else 0)
            Ledger._last_stop = at.stop
        for folder in folders:
            entry = entry._replace(group=self.description, group_ranks=self.places)
            _log_file(folder).write(entry, at, rank, places, copies)


@lru_cache(maxsize=256)
def _message(size: int, machine: Machine, places: tuple[int, ...]) -> Call:
    x = Spec((size,), UINT8)
    return bind(MESSAGE, 2, {"x": x}, target_of(machine, places))


_predicted = lru_cache(maxsize=256)(predict)


@lru_cache(maxsize=256)
def _time_us(call: Call) -> float:
    """Return only the time of a call that is not logged, which is quicker than a Prediction."""
    return Timetable(call.graph(), call.machine).time()


def _drift(call: Call) -> int:
    """Any peer may be late. Nothing was measured beyond one server, so more peers add nothing."""
    machine = driven_by(call.machine, call.engine)
    return round(1000 * machine.wait_us * (min(call.ranks, machine.ranks_per_server) - 1))


def write_batch(folders: Sequence[str], batch: Batch) -> None:
    """Log some kernels. `batch.kinds` are all that the process has had."""
    for folder in folders:
        _log_file(folder).write_batch(batch)


class _LogFile:
    """The log file that all of a process's ledgers share."""

    def __init__(self, descriptor: int) -> None:
        self.file, self._lock = os.fdopen(descriptor, "w"), threading.Lock()
        self._numbers: dict[object, int] = {}
        self._kinds = 0

    def write(
        self, entry: Entry, at: Placement, rank: int, places: tuple[int, ...], copies: int
    ) -> None:
        key = entry._replace(error=None), rank, places
        with self._lock:
            cost = None if key in self._numbers else _cost_of(entry, rank, places, copies)
            number = self._numbers.setdefault(key, len(self._numbers))
            line = json.dumps([number, entry.error, at, cost and _stored(cost)])
            print(line, file=self.file, flush=True)

    def write_batch(self, batch: Batch) -> None:
        with self._lock:
            new = batch.kinds[self._kinds :]
            self._kinds += len(new)
            print(json.dumps(batch._replace(kinds=new)._asdict()), file=self.file, flush=True)


_files: dict[tuple[str, int], _LogFile] = {}


def _log_file(folder: str) -> _LogFile:
    if (key := (folder, os.getpid())) not in _files:
        descriptor, _ = tempfile.mkstemp(dir=folder, prefix=f"{time.time_ns()}-")
        _files.setdefault(key, _LogFile(descriptor))
    return _files[key]


@contextmanager
def profiled() -> Iterator[Path]:
    """Within this, the process also logs to a folder of its own."""
    with tempfile.TemporaryDirectory(prefix="mc2emu-") as folder:
        PROFILED.append(folder)
        try:
            yield Path(folder)
        finally:
            PROFILED.remove(folder)
            if own := _files.pop((folder, os.getpid()), None):
                own.file.close()


def _cost_of(entry: Entry, rank: int, places: tuple[int, ...], copies: int) -> CallCost:
    """In a dry run, this rank stands for all ranks of some `copies` of the call."""
    call, got, (op, facts) = entry.call, _predicted(entry.call), entry.call.facts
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
        counts=copies or int(rank == 0),
        bytes_sent=copies * got.wire_bytes or got.bytes_sent[rank],
        own_bytes=got.bytes_sent[rank],
        predicted_us=got.time_us,
        compute_us=got.compute_us and got.time_us - got.exposed_comm_us,
        typical_error=got.typical_error,
        refusals=got.refusals,
        uncalibrated=got.uncalibrated,
        too_small=entry.too_small,
        window_mib=call.window_mib() or 0,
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


class Logged(NamedTuple):
    """A call, as it is read back."""

    cost: CallCost
    error: Energies | None
    at: Placement


@dataclass
class ProcessLog:
    """All that one process has logged."""

    rank: int = 0
    calls: list[Logged] = field(default_factory=list)
    kinds: list[KernelCost] = field(default_factory=list)
    kernels: Array = field(default_factory=lambda: np.empty((0, 5), np.int64))
    streams: Sequence[str] = ()
    peak_bytes: int = 0
    unknown_reads: Counter[str] = field(default_factory=Counter)


def read_ledger(folder: Path, only_marked: bool = True) -> list[ProcessLog]:
    """Read each process's log, in the order in which they began."""
    logs = list(map(_read, sorted(folder.iterdir())))
    for log in logs if only_marked else ():
        log.calls = [x for x in log.calls if x.at.span]
        log.kernels = log.kernels[log.kernels[:, -1] > 0]
    return logs


def _read(path: Path) -> ProcessLog:
    log, costs, kernels = ProcessLog(), list[CallCost](), list[Array]()
    with path.open() as file:
        # A process may have been killed in the middle of its last line.
        for line in (json.loads(x) for x in file if x.endswith("\n")):
            if isinstance(line, dict):
                log.rank, kinds, numbers, log.streams, log.peak_bytes, reads = Batch(**line)
                log.kinds += (KernelCost(*x) for x in kinds)
                log.unknown_reads.update(reads)
                kernels.append(np.array(numbers, np.int64).reshape(-1, 5))
            else:
                number, error, at, fields = line
                costs += [_loaded(CallCost(*fields))] if fields else []
                log.calls.append(Logged(costs[number], error, Placement(*at)))
    log.rank, log.kernels = costs[0].rank if costs else log.rank, np.vstack([log.kernels, *kernels])
    return log
