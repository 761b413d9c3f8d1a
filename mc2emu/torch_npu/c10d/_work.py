"""Run a group's collectives in call order, in the caller's thread or in the background."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from mc2emu.runtime._errors import RankTimeoutError

# Seconds that shutdown waits for pending collectives before it interrupts them.
_SHUTDOWN_SECONDS = 5.0


class PendingCollective(distributed.Work):
    """A collective that may not have finished. Its result is its output tensors."""

    def __init__(self) -> None:
        super().__init__()
        self._outcome: futures.Future[Any] = futures.Future()

    def run(self, task: Callable[[], Any]) -> None:
        """Run the task, and store its result or its error."""
        try:
            with torch.inference_mode():  # this mode may also write to inference tensors
                result = task()
        except RankTimeoutError as error:  # programs catch torch's own exception type
            self._outcome.set_exception(distributed.DistBackendError(str(error)))
        except Exception as error:
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(result)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Wait for the collective, and raise its error if it failed."""
        seconds = timeout.total_seconds() if timeout else None
        if not futures.wait([self._outcome], seconds).done:
            raise RuntimeError(f"the collective has not finished after {seconds:g} s")
        self._outcome.result()
        return True

    def result(self) -> Any:
        return self._outcome.result()

    def is_completed(self) -> bool:
        return self._outcome.done()

    def is_success(self) -> bool:
        return self._outcome.done() and self._outcome.exception() is None

    def get_future(self) -> Any:
        done = torch.futures.Future()
        # Native code sees an error only if a callback has raised it.
        outcome = done.then(lambda _: self._outcome.result())
        self._outcome.add_done_callback(lambda _: done.set_result(None))
        return outcome


class Worker:
    """A group's background thread. `interrupt` makes the running collective raise."""

    def __init__(self, interrupt: Callable[[str], None]) -> None:
        self._interrupt = interrupt
        self._tasks: queue.SimpleQueue[tuple[PendingCollective, Callable[[], Any]] | None] = (
            queue.SimpleQueue()
        )
        self._thread: threading.Thread | None = None
        self._last: PendingCollective | None = None
        self._order = threading.RLock()

    def submit(self, task: Callable[[], Any], in_background: bool) -> PendingCollective:
        """Run a task after all earlier ones."""
        with self._order:
            work, idle = PendingCollective(), self._last is None or self._last.is_completed()
            self._last = work
            if idle and not in_background:
                work.run(task)
            else:
                self._start()
                self._tasks.put((work, task))
        if not in_background:
            work.wait()
        return work

    def finish(self) -> None:
        """End the thread."""
        if (thread := self._thread) and thread is not threading.current_thread():
            self._tasks.put(None)
            thread.join(_SHUTDOWN_SECONDS)
            if thread.is_alive():
                self._interrupt("the process group was ended in the middle of a collective")
                thread.join(_SHUTDOWN_SECONDS)
        self._thread = None

    def _start(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="mc2emu group", daemon=True)
            self._thread.start()
            # This hook runs before Python joins the transport's thread; atexit would run after.
            threading._register_atexit(self.finish)  # type: ignore[attr-defined]

    def _serve(self) -> None:
        for work, task in iter(self._tasks.get, None):
            work.run(task)
            del work, task  # release their tensors while the thread waits
