"""Turns errors from a user's files and flags into InputError, and raises them on every rank."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from mc2emu._extras import MissingExtraError
from mc2emu._plugins import USER_MODULE
from mc2emu.runtime._communicator import Communicator, links_of
from mc2emu.runtime._control import exchange_objects
from mc2emu.runtime._errors import name_ranks

_T = TypeVar("_T")


class InputError(Exception):
    """A user's file or flag is bad. In a job, every rank raises it."""


@contextmanager
def as_input_error() -> Iterator[None]:
    """Turn what a bad file or flag raises into InputError."""
    try:
        yield
    except (Exception, SystemExit) as error:
        lines = [
            f"{frame.f_code.co_filename}, line {line}"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__") == USER_MODULE
        ]
        if lines:
            raise InputError(f"{lines[-1]}: {type(error).__name__}: {error}") from error
        if isinstance(error, OSError):
            place = f"{error.filename}: " if error.filename else ""
            raise InputError(f"{place}{error.strerror or error}") from error
        if isinstance(
            error, ValueError | TypeError | SyntaxError | MemoryError | MissingExtraError
        ):
            raise InputError(str(error) or "out of memory") from error
        raise


def on_all_ranks(comm: Communicator, action: Callable[[], _T]) -> _T:
    """Call `action` on each rank, and raise InputError on all if any met a bad file or flag."""
    outgoing = {}
    try:
        with as_input_error():
            result = action()
    except InputError as error:
        outgoing = dict.fromkeys(range(comm.size), str(error))
    if errors := exchange_objects(links_of(comm), outgoing):
        first = errors[min(errors)]
        ranks = [rank for rank, other in errors.items() if other == first]
        raise InputError(first if ranks[0] == 0 else f"{name_ranks(ranks)}: {first}")
    return result


def on_rank_0(comm: Communicator, action: Callable[[], _T]) -> _T | None:
    """Call `action` on rank 0 only, and raise InputError on all if it met a bad file or flag."""
    return on_all_ranks(comm, lambda: None if comm.rank else action())
