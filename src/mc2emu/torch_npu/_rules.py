"""How strict the functions are, and how they refuse a call."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import EllipsisType

from mc2emu.machines._machine import Machine
from mc2emu.machines._setting import VARIABLE, as_setting, chosen_machines
from mc2emu.runtime._agreement import refusing_together
from mc2emu.runtime._communicator import Communicator, links_of, named


class RefusedError(ValueError, RuntimeError):
    """The device would refuse the call."""


class NotEmulatedError(RefusedError, NotImplementedError):
    """The device may take the call, but mc2emu cannot say what it gives."""


def set_machine(machine: str | os.PathLike[str]) -> None:
    """Choose whose rules hold, in this process and in those that it starts.

    It is a built-in machine's name or a TOML file; "any", the default, takes what at least one
    built-in machine takes; and "relaxed" whatever mc2emu can compute. This sets MC2EMU_MACHINE.
    """
    os.environ[VARIABLE] = as_setting(machine)


def rule(holds: object, text: str) -> None:
    """Raise if a rule of every machine is broken, unless the rules are relaxed."""
    if not holds and chosen_machines():
        raise ValueError(text)


def either(value: object, argument: str, *choices: object) -> None:
    """Raise unless a value is one of those that have a meaning, whatever the machine."""
    if value not in choices:
        raise ValueError(f"{argument} must be {' or '.join(map(repr, choices))}, got {value!r}")


def require_machine(objections: Callable[[Machine], Iterable[str]]) -> None:
    """Raise unless one of the chosen machines has no objection."""
    answers = {machine.name: [*objections(machine)] for machine in chosen_machines()}
    if answers and all(answers.values()):
        told = (
            " and ".join(why) if why[0].startswith(name) else f"on {name}, {' and '.join(why)}"
            for name, why in answers.items()
        )
        raise ValueError("; ".join(told))


def series(machine: Machine) -> str:
    """Return a chip's "910" or "950", between which some rules differ; "" if it has no name."""
    return machine.soc.removeprefix("Ascend")[:3]


@contextmanager
def calling(function: str) -> Iterator[None]:
    """Bracket a call, so that what is wrong with its values is raised as a refusal."""
    try:
        yield
    except ValueError as error:
        kind = NotEmulatedError if isinstance(error, NotEmulatedError) else RefusedError
        raise kind(f"{function}: {error}") from None


@contextmanager
def calling_on(
    function: str, hcom: str, world_size: int | EllipsisType = ..., reduce_op: str = "sum"
) -> Iterator[Communicator]:
    """The same for a call that all ranks make, and so must refuse together."""
    with calling(function):
        if not isinstance(hcom, str) or (comm := named(hcom)) is None:
            raise ValueError(f"hcom must be the name of a Communicator of this rank, got {hcom!r}")
        with refusing_together(links_of(comm)):
            if world_size not in (..., comm.size):
                raise ValueError(f"world_size is {world_size!r}, but hcom has {comm.size} ranks")
            either(reduce_op, "reduce_op", "sum")
            yield comm
