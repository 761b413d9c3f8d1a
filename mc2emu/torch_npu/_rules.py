"""Argument checks, the choice of a machine for a call, and the errors that the functions raise."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from types import EllipsisType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from mc2emu._limits import rank_count
from mc2emu._operators import OPERATORS
from mc2emu.calls._call import Arguments, Call, bind
from mc2emu.job._settings import FUSED_CALLS, JobSettings
from mc2emu.machines._chips import CHIPS, chip_of
from mc2emu.machines._machine import Machine
from mc2emu.machines._scope import Refusal
from mc2emu.machines._setting import (
    GROUP_IN_USE,
    RULED_OUT,
    VARIABLE,
    as_setting,
    candidate_machines,
    chosen_machines,
)
from mc2emu.machines._target import target_of
from mc2emu.runtime._agreement import RefusingTogether
from mc2emu.runtime._communicator import Communicator, links_of, machine_of, perform, target_on
from mc2emu.runtime._registry import own_communicators

_NARROWING = threading.Lock()
# The chips that the call in progress will rule out, if it succeeds.
_pending: ContextVar[dict[str, str] | None] = ContextVar("pending", default=None)


class ProcessGroupHooks(NamedTuple):
    """What a process group adds to the calls on its `hcom`."""

    variables: Mapping[str, str]  # in place of HCCL's environment variables
    run: Callable[[Communicator, Call, Arguments, str | None], Any]  # as Group.perform


PROCESS_GROUPS = WeakKeyDictionary[Communicator, ProcessGroupHooks]()


class RefusedError(ValueError, RuntimeError):
    """The device would refuse the call."""


class NotEmulatedError(RefusedError, NotImplementedError):
    """The device may accept the call, but mc2emu does not emulate it."""


class Unemulated(str):
    """An objection to a call that is mc2emu's, and not the device's."""


def set_machine(machine: str | os.PathLike[str]) -> None:
    """Choose the machine whose rules and bits apply, in this process and in its children.

    `machine` is a built-in name, a TOML file, "any" or "relaxed". "any", the default, uses the
    communicator's own machine, or else the first built-in machine that accepts the call; but some
    one chip must accept all the calls from here on. "relaxed" accepts any call that mc2emu can
    compute. This sets MC2EMU_MACHINE.
    """
    os.environ[VARIABLE] = as_setting(machine)
    RULED_OUT.clear()


def rule(holds: object, text: str) -> None:
    """Enforce a restriction that every machine has, unless the rules are relaxed."""
    if not holds and chosen_machines():
        raise ValueError(text)


def either(value: object, argument: str, *choices: object) -> None:
    """Raise unless `value` is one of `choices`, even under relaxed rules."""
    if value not in choices:
        raise ValueError(f"{argument} must be {' or '.join(map(repr, choices))}, got {value!r}")


def not_emulated(**arguments: object) -> None:
    """Raise if any of these arguments is given."""
    for name, value in arguments.items():
        if value is not None:
            raise NotEmulatedError(f"{name} is not emulated")


def _machine_here() -> Machine | None:
    """Return the machine of the calling rank's open communicators, if they have just one."""
    usable = (comm for comm in own_communicators().values() if not links_of(comm).closed)
    machines = set(filter(None, map(machine_of, usable)))
    return machines.pop() if len(machines) == 1 else None


def require_machine(
    objections: Callable[[Machine], Iterable[str]], own: Machine | None = None
) -> Machine | None:
    """Return the first candidate machine that has no objections. The call gets its bits.

    `own` is the communicator's machine, by default that of the calling rank. If every machine
    objects, this raises, or returns None under relaxed rules.

    Under "any", it also raises if earlier calls have ruled out all the chips that take this one.
    They do not change the bits: ranks with different pasts must still choose the same machine.
    """
    machines = candidate_machines(own or _machine_here())
    narrows = len(machines) > 1 and bool(chosen_machines())
    first, refusing, error = None, dict[str, str](), RefusedError
    for machine in machines:
        if first and (not narrows or machine.soc in RULED_OUT):
            continue
        try:
            why = list(objections(machine))
        except ValueError as reason:
            if not first:
                raise
            why = [str(reason)]
        if not why:
            first = first or machine
            continue
        if all(isinstance(x, Unemulated) for x in why):
            error = NotEmulatedError
        is_named = isinstance(why[0], Refusal) and why[0].subject == machine.name
        refusing[machine.soc] = ("" if is_named else f"on {machine.name}, ") + " and ".join(why)
    if not first and JobSettings.from_environment().ignores_refusals:
        return machines[0]
    if not first and chosen_machines():
        raise error("; ".join(refusing.values()))
    if narrows:
        _rule_out(refusing, RULED_OUT if (pending := _pending.get()) is None else pending)
    return first


def _rule_out(refusing: dict[str, str], record: dict[str, str]) -> None:
    """Add the chips that refuse a call to `record`, or raise if that would leave none."""
    with _NARROWING:
        if len(RULED_OUT | record | refusing) == len(CHIPS):
            earlier = (why for soc, why in (RULED_OUT | record).items() if soc not in refusing)
            raise RefusedError(
                f"no one chip takes both this call ({'; '.join(refusing.values())}) and the "
                f"process's earlier ones ({'; '.join(earlier)}); set_machine starts afresh"
            )
        record |= refusing | record


def require_feature(flag: str, what: str, own: Machine | None = None) -> None:
    """Require a machine whose Chip has `flag` set. `what` names the feature."""

    def objections(machine: Machine) -> list[Refusal]:
        lacks = (chip := chip_of(machine)) is not None and not getattr(chip, flag)
        return [Refusal(machine.name, flag, f"has no {what}")] * lacks

    require_machine(objections, own)


class Group(NamedTuple):
    """The group that `hcom` names. As on the device, a wrong name is the last error checked."""

    hcom: object
    found: Communicator | None
    size: int

    @property
    def machine(self) -> Machine | None:
        """The communicator's machine, if it has one."""
        return machine_of(self.found) if self.found else None

    @property
    def comm(self) -> Communicator:
        """The communicator, which must exist."""
        if self.found is None:
            raise ValueError(
                f"hcom must be the name of a Communicator of this rank, got {self.hcom!r}"
            )
        return self.found

    def bind(self, op: str, arguments: Arguments, machine: Machine | None) -> Call:
        """Bind a call of this group on a machine."""
        target = target_on(self.found, machine) if self.found else target_of(machine)
        return bind(OPERATORS[op], self.size, arguments, target)

    def run(
        self,
        op: str,
        arguments_on: Callable[[Machine | None], Arguments],
        own_rules: Callable[[Machine], Iterable[str]] = lambda _: (),
    ) -> Any:
        """Run an operator as the first machine that accepts the call would."""

        def objections(machine: Machine) -> list[str]:
            return [*self.bind(op, arguments_on(machine), machine).refusals, *own_rules(machine)]

        machine = require_machine(objections, self.machine)
        call = self.bind(op, arguments := arguments_on(machine), machine)
        return self.perform(call, arguments, FUSED_CALLS)

    def perform(self, call: Call, arguments: Arguments, kind: str | None) -> Any:
        """Run a call that has been accepted. `kind` is its name for `exec --apply-to`."""
        if hooks := PROCESS_GROUPS.get(self.comm):
            return hooks.run(self.comm, call, arguments, kind)
        return perform(self.comm, call, arguments)[1]


@contextmanager
def calling(function: str) -> Iterator[None]:
    """Re-raise a ValueError from a call as a RefusedError that names the function."""
    outer = _pending.set(refusing := dict[str, str]())
    try:
        yield
        _rule_out({soc: f"{function}: {why}" for soc, why in refusing.items()}, RULED_OUT)
    except ValueError as error:
        kind = NotEmulatedError if isinstance(error, NotEmulatedError) else RefusedError
        raise kind(f"{function}: {error}") from None
    finally:
        _pending.reset(outer)


@contextmanager
def calling_on(
    hcom: str, world_size: int | EllipsisType = ..., reduce_op: str | None = None
) -> Iterator[Group]:
    """Find the group of a collective call. If one rank raises in the block, all ranks raise."""
    comm = own_communicators().get(hcom) if isinstance(hcom, str) else None
    with RefusingTogether(links_of(comm)) if comm else nullcontext():
        if comm and world_size not in (..., comm.size):
            raise ValueError(f"world_size is {world_size!r}, but hcom has {comm.size} ranks")
        either("sum" if reduce_op is None else reduce_op, "reduce_op", "sum")
        size = (
            comm.size if comm else 2 if world_size is ... else rank_count(world_size, "world_size")
        )
        hooks = PROCESS_GROUPS.get(comm) if comm else None
        token = GROUP_IN_USE.set(hooks.variables if hooks else {})
        try:
            yield Group(hcom, comm, size)
        finally:
            GROUP_IN_USE.reset(token)
