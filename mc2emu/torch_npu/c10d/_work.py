"""The handle of a call, and the queue that runs a stream's calls in order."""

from __future__ import annotations

import os
import queue
import threading
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, NamedTuple, cast

import torch
from torch import distributed

from mc2emu.job._ledger import Pace
from mc2emu.runtime._errors import RankTimeoutError
from mc2emu.torch_npu import _clock
from mc2emu.torch_npu._rules import RefusedError
from mc2emu.torch_npu._tensors import Tensor


class QueueEntry(NamedTuple):
    """A call's place on a stream of the device."""

    device: torch.device
    stream: int
    # Its predicted arrival, and for each stream, how many of its entries come before its end.
    clock: list[int]

    @property
    def time(self) -> int:
        return self.clock[self.stream]

    def ended(self) -> QueueEntry:
        """Return it with its predicted end, once it has really finished."""
        return self._replace(clock=[_end_of(self.stream, self.time), *self.clock[1:]])


# By stream and time: the calls that have not finished, and those whose error has not been raised.
_unsettled: dict[int, dict[int, Handle]] = defaultdict(dict)
# While a thread adds an entry to a stream: the time of the stream's last entry that is listed.
_entering: dict[int, int] = {}
# By stream and time: when each call that has finished is predicted to end.
_ends = defaultdict[int, "array[int]"](lambda: array("q", [0]))
_serving = threading.local()  # on a queue's thread, that `queue`


def _end_of(stream: int, time: int) -> int:
    return _ends[stream][min(time, len(_ends[stream]) - 1)]


def finish(stream: int, time: int) -> int:
    """Block until a stream has got to a time, and return the predicted time of that.

    Raise the first error that is not yet known.
    """
    while _entering.get(stream, time) < time:
        os.sched_yield()
    works, errors = _unsettled[stream], []
    for earlier, work in list(works.items()):
        if earlier <= time:
            errors.append(work.outcome.exception())
            works.pop(earlier, None)
    for error in filter(None, errors):
        raise error
    return _end_of(stream, time)


class Handle(distributed.Work):
    """A call that may not have finished. `seconds` limits a wait that has no limit of its own."""

    source = -1  # the rank that a receive's message came from

    def __init__(self, name: str, outputs: Sequence[Tensor], seconds: float | None = None) -> None:
        super().__init__()
        self.name, self._outputs, self._seconds = name, list(outputs), seconds
        self.outcome: Future[None] = Future()
        self.entry: QueueEntry | None = None
        self.pace, self.overtakes = _clock.off_device(), False
        # Set once a queue's thread has let go of its tensors, so that memory statistics are exact.
        self.released: threading.Event | None = None
        self.passes_all = False  # whether a wait for it also orders all of the device's work

    def run(self, task: Callable[[], object]) -> None:
        """Run the call, and store its outcome."""
        try:
            self._run_in_time(task) if self.entry else task()
        except ValueError as error:
            self.outcome.set_exception(RefusedError(f"{self.name}: {error}"))
        except RankTimeoutError as error:  # programs catch torch's own exception type
            self.outcome.set_exception(distributed.DistBackendError(f"{self.name}: {error}"))
        except Exception as error:
            self.outcome.set_exception(error)
        except BaseException as error:  # such as Ctrl-C, which is raised here and only here
            self._settle()
            self.outcome.set_exception(RuntimeError(f"{self.name} was interrupted by {error!r}"))
            raise
        else:
            self._settle()
            self.outcome.set_result(None)

    def _run_in_time(self, task: Callable[[], object]) -> None:
        ends, pace = _ends[(entry := cast(QueueEntry, self.entry)).stream], self.pace
        pace.now = max(entry.clock[0], 0 if self.overtakes else ends[-1])
        try:
            task()
        finally:
            ends.extend([max(pace.now, ends[-1])] * (entry.time + 1 - len(ends)))

    def _settle(self) -> None:
        if self.entry:
            _unsettled[self.entry.stream].pop(self.entry.time, None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Make the current stream wait for the call, and raise its error if it failed.

        The host blocks too. But as on the device, that orders no other stream.
        """
        self._make_way()
        self._block(timeout.total_seconds() if timeout else self._seconds)
        if entry := self.entry:
            if self.released and not hasattr(_serving, "queue"):
                self.released.wait()
            torch.ops.mc2emu.wait_for.default(*entry.ended(), False)
            if self.passes_all:
                torch.ops.mc2emu.pass_all(entry.device)
            finish(entry.stream, entry.time)
        self.outcome.result()
        return True

    synchronize = block_current_stream = wait

    def join(self) -> None:
        """Wait as a part of another call. Unlike a callback's wait, this runs no later call."""
        self._block(self._seconds)
        self.outcome.result()

    def _block(self, seconds: float | None) -> None:
        try:
            self.outcome.exception(seconds)
        except TimeoutError:
            message = f"{self.name} has not finished after {seconds:g} s"
            raise distributed.DistBackendError(message) from None

    def is_completed(self) -> bool:
        """Tell whether it has finished. If so, it comes before all later work, but delays none."""
        if (done := self.outcome.done()) and (entry := self.entry):
            torch.ops.mc2emu.wait_for(*entry._replace(clock=[0, *entry.clock[1:]]), True)
        return done

    def is_success(self) -> bool:
        return self.outcome.done() and self.outcome.exception() is None

    def result(self) -> list[Tensor]:
        if self.entry is None:  # the device itself waits for an NPU tensor
            self.wait()
        return self._outputs

    def source_rank(self) -> int:
        return self.source

    _source_rank = source_rank

    def get_future(self) -> Any:
        if self.entry:
            return torch.ops.mc2emu.future(*self.entry, self._outputs)
        self._make_way()
        done = torch.futures.Future()
        # Native code sees an error only if a callback has raised it.
        outputs = done.then(lambda _: self.result())
        self.outcome.add_done_callback(lambda _: done.set_result(None))
        return outputs

    def _make_way(self) -> None:
        """In a callback on a queue's thread, run the calls that wait behind it, up to this one."""
        while (own := getattr(_serving, "queue", None)) and not self.outcome.done():
            if not own.serve_one(blocks=False):
                return


class Queue:
    """Runs calls in order. For NPU tensors it is a stream of the device, with this name."""

    def __init__(self, name: str) -> None:
        self._name, self._streams = name, dict[torch.device, int]()
        self._tasks: queue.SimpleQueue[tuple[Callable[[], object], threading.Event]] = (
            queue.SimpleQueue()
        )
        self._thread: threading.Thread | None = None
        self._queued, self._served, self._stops = 0, 0, False
        self._last: dict[int, QueueEntry] = {}  # each stream's last entry
        self.lock = threading.RLock()  # held from a call's `enter` to its `run`

    def stream_on(self, device: torch.device) -> int:
        """Return the number of its stream on an NPU."""
        if device not in self._streams:
            self._streams[device] = torch.ops.mc2emu.new_queue(self._name, device)
        return self._streams[device]

    def enter(
        self,
        work: Handle,
        device: torch.device,
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
        overtakes: bool = False,
    ) -> None:
        """Put a call on the stream, after the work of the current one. This raises if it races.

        A call that `overtakes` starts at once. So this waits for those that conflict with it.
        """
        stream = self.stream_on(device)
        _entering[stream] = self._last[stream].time if stream in self._last else 0
        try:
            enqueue = torch.ops.mc2emu.enqueue.default
            clock, span = enqueue(work.name, device, stream, overtakes, reads, writes)
            work.pace, work.overtakes = Pace(self._name, span), overtakes
            work.entry = self._last[stream] = QueueEntry(device, stream, clock)
            _unsettled[stream][clock[stream]] = work
        finally:
            del _entering[stream]

    def run(self, work: Handle, task: Callable[[], object], in_background: bool) -> Handle:
        """Run a call after all earlier ones."""
        # A callback's calls come straight after the call that it follows, as they would if that
        # had finished before the callback was added. So their order is the same on all ranks.
        is_callback = getattr(_serving, "queue", None) is self
        in_background = in_background and not _clock.job().dry_ranks
        if is_callback or (self._served == self._queued and not in_background):
            work.run(task)
        else:
            self._queued += 1
            work.released = threading.Event()
            self._tasks.put((lambda: work.run(task), work.released))
            if self._thread is None or not self._thread.is_alive():
                self._stops = False
                self._thread = threading.Thread(target=self._serve, name="mc2emu", daemon=True)
                self._thread.start()
        return work

    def drain(self, seconds: float | None) -> bool:
        """Wait this long for its calls and end its thread. Tell whether they have finished."""
        # A call that runs on its caller's thread holds the lock.
        if not self.lock.acquire(timeout=-1 if seconds is None else seconds):
            return False
        try:
            thread = self._thread
            if thread and thread.is_alive() and thread is not threading.current_thread():
                self._queued += 1
                self._stops = True
                self._tasks.put((list, threading.Event()))  # which wakes it
                thread.join(seconds)
                self._stops = not thread.is_alive()
                return self._stops
            return True
        finally:
            self.lock.release()

    def settle(self, raises: bool) -> None:
        """Once drained, order its calls before the host, and raise an error that is not known."""
        for entry in self._last.values():
            torch.ops.mc2emu.wait_for(*entry.ended(), True)
            finish(entry.stream, entry.time) if raises else _unsettled[entry.stream].clear()

    def serve_one(self, blocks: bool) -> bool:
        """Run the next call, and tell whether there was one."""
        try:
            task, released = self._tasks.get(blocks)
        except queue.Empty:
            return False
        try:
            task()
        finally:
            del task
            self._served += 1
            released.set()
        return True

    def _serve(self) -> None:
        _serving.queue = self
        while not self._stops or self._served < self._queued:
            self.serve_one(blocks=True)
