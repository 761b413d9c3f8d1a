"""Starts the command of `mc2emu exec`: in this process's place, or as a child to wait for."""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

# The signals that others send, and that would end this process and leave the command running.
_PASSED_ON = (
    *(signal.Signals[f"SIG{name}"] for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2")),
    *(signal.Signals[f"SIG{name}"] for name in ("ALRM", "VTALRM", "PROF", "XCPU", "IO", "PWR")),
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
)


def become(command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    """Replace this process with the command."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    with _starting(command):
        os.execvpe(command[0], list(command), {**os.environ, **variables})


def wait_for(command: Sequence[str], variables: Mapping[str, str]) -> int:
    """Run the command, pass on the signals that would end it, and return its status."""
    early: list[int] = []
    numbers = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
    for number in numbers:
        signal.signal(number, lambda got, _: early.append(got))
    with _starting(command):
        child = subprocess.Popen(command, env={**os.environ, **variables}, close_fds=False)

    def pass_on(number: int, _frame: object) -> None:
        # A terminal sends Ctrl-C to the child by itself, and a second one often means "at once".
        if number != signal.SIGINT or not _has_the_terminal():
            child.send_signal(number)

    for number in numbers:
        signal.signal(number, pass_on)
    for number in early:
        child.send_signal(number)
    return 128 - status if (status := child.wait()) < 0 else status


def _has_the_terminal() -> bool:
    for descriptor in range(3):
        with suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False


@contextmanager
def _starting(command: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"cannot run {command[0]}: {error.strerror}") from None
