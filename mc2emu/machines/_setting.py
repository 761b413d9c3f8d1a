"""MC2EMU_MACHINE, which selects the machines whose rules apply to a torch_npu program.

The setting is an environment variable because such a program starts its own ranks.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from types import MappingProxyType

from mc2emu._arguments import one_of
from mc2emu.machines._chips import CHIPS, chip_of
from mc2emu.machines._files import BUILTIN_MACHINES, parse_machine
from mc2emu.machines._machine import AIV, Machine

VARIABLE, MODE = "MC2EMU_MACHINE", "HCCL_OP_EXPANSION_MODE"
ANY, RELAXED = "any", "relaxed"
# HCCL's variables, as the group whose operator is being called has set them for itself.
GROUP_IN_USE = ContextVar[Mapping[str, str]]("group", default=MappingProxyType({}))
_AIV_MODES = AIV, "aiv_only"
_MODES = *_AIV_MODES, "ai_cpu", "aicpu_ts", "host", "host_ts", "ccu_ms", "ccu_sched"
# Under "any": the chips, by `soc`, that would have refused a call which this process has made, and
# why. Ranks that are threads share it.
RULED_OUT: dict[str, str] = {}


def as_setting(spec: str | os.PathLike[str]) -> str:
    """Check a value for MC2EMU_MACHINE, and return it as a lower-case name or an absolute path."""
    if not isinstance(spec, str | os.PathLike):
        raise TypeError(f"machine must be a name or the path of a TOML file, got {spec!r}")
    if (name := str(spec).lower()) in (ANY, RELAXED, *BUILTIN_MACHINES):
        return name
    if not name.endswith(".toml"):
        names = ", ".join([ANY, RELAXED, *BUILTIN_MACHINES])
        raise ValueError(f"machine must be one of {names}, or a .toml file; got {spec!r}")
    parse_machine(spec)
    return str(Path(spec).expanduser().resolve())


def chosen_machines() -> tuple[Machine, ...]:
    """Return the selected machines, one of which must accept a call. "relaxed" selects none."""
    return tuple(map(_as_hccl_is_set, _machines(os.environ.get(VARIABLE) or ANY)))


def usual_machine(variables: Mapping[str, str] | None = None) -> Machine:
    """Return the machine that the device reports itself as, by default Atlas A2.

    `variables` are a group's own, in place of the environment's.
    """
    machine = (_machines(os.environ.get(VARIABLE) or ANY) or _machines(ANY))[0]
    return _as_hccl_is_set(machine, variables)


def fixed_order(machine: Machine | None, in_aiv_mode: bool = False) -> bool | str:
    """Return the `deterministic` that HCCL is asked for, unless the chip has that anyway.

    torch's own switch counts only if HCCL_DETERMINISTIC is not set.
    """
    if asked := os.environ.get("HCCL_DETERMINISTIC"):
        asked = one_of(asked, "HCCL_DETERMINISTIC", ("false", "true", "strict"))
    elif (torch := sys.modules.get("torch")) and torch.are_deterministic_algorithms_enabled():
        asked = "true"
    if asked != "true":
        return asked == "strict" and asked
    return in_aiv_mode or not ((chip := chip_of(machine)) and chip.always_deterministic)


def candidate_machines(own: Machine | None) -> tuple[Machine, ...]:
    """Return the machines to try for a call, in order. `own` is its communicator's machine."""
    if (os.environ.get(VARIABLE) or ANY).lower() not in (ANY, RELAXED):
        return chosen_machines()
    return tuple(map(_as_hccl_is_set, [own] if own else _machines(ANY)))


@lru_cache(maxsize=8)
def _machines(setting: str) -> tuple[Machine, ...]:
    setting = as_setting(setting)
    names = {ANY: [chip.machine for chip in CHIPS], RELAXED: []}.get(setting, [setting])
    return tuple(map(parse_machine, names))


def _as_hccl_is_set(machine: Machine, variables: Mapping[str, str] | None = None) -> Machine:
    own, names = variables or GROUP_IN_USE.get(), ("HCCL_BUFFSIZE", MODE)
    return _with_settings(machine, *(own.get(name) or os.environ.get(name) for name in names))


@lru_cache(maxsize=32)
def _with_settings(machine: Machine, window_mib: str | None, mode: str | None) -> Machine:
    if window_mib:
        if not window_mib.isdecimal() or not int(window_mib):
            raise ValueError(f"HCCL_BUFFSIZE must be a whole number of MiB, got {window_mib!r}")
        machine = replace(machine, window_mib=int(window_mib))
    if mode:
        mode = AIV if one_of(mode, MODE, _MODES) in _AIV_MODES else "default"
    if mode and mode != machine.mode and any(rule.mode for rule in machine.auto):
        name = machine.name.removesuffix(f"-{AIV}") + (f"-{AIV}" if mode == AIV else "")
        machine = replace(machine, mode=mode, name=name)
    return machine
