"""The state and the decorator that Communicator and its mixin share."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

from mc2emu.machines._machine import Machine
from mc2emu.runtime._agreement import refusing_together
from mc2emu.runtime._executor import Executor
from mc2emu.runtime._links import Links


class RankState:
    """The attributes of a Communicator."""

    _links: Links
    _executor: Executor
    _machine: Machine | None


_P = ParamSpec("_P")
_T = TypeVar("_T")
_Self = TypeVar("_Self", bound=RankState)


def on_every_rank(
    method: Callable[Concatenate[_Self, _P], _T],
) -> Callable[Concatenate[_Self, _P], _T]:
    """Mark a method that all ranks call, so that bad arguments on one make all of them raise."""

    @wraps(method)
    def call(self: _Self, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        with refusing_together(self._links):
            return method(self, *args, **kwargs)

    return call
