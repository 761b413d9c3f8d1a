"""MC2EMU_MACHINE, which selects the machines whose rules apply to a torch_npu program.

The setting is an environment variable because such a program starts its own ranks.
"""

from __future__ import annotations

import os
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from mc2emu.machines._chips import CHIPS, chip_of
from mc2emu.machines._files import BUILTIN_MACHINES, parse_machine
from mc2emu.machines._machine import Machine

VARIABLE = "MC2EMU_MACHINE"
ANY, RELAXED = "any", "relaxed"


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
    return tuple(map(_with_window, _machines(os.environ.get(VARIABLE) or ANY)))


def usual_machine() -> Machine:
    """Return the machine that the device reports itself as, by default Atlas A2."""
    return candidate_machines(None)[0]


def wants_fixed_order(machine: Machine | None) -> bool:
    """Tell whether HCCL_DETERMINISTIC asks for an order that the chip does not always have."""
    asked = os.environ.get("HCCL_DETERMINISTIC", "").lower() in ("true", "strict")
    return asked and not ((chip := chip_of(machine)) and chip.always_deterministic)


def candidate_machines(own: Machine | None) -> tuple[Machine, ...]:
    """Return the machines to try for a call, in order. `own` is its communicator's machine."""
    if (os.environ.get(VARIABLE) or ANY).lower() not in (ANY, RELAXED):
        return chosen_machines()
    return tuple(map(_with_window, [own] if own else _machines(ANY)))


@lru_cache(maxsize=8)
def _machines(setting: str) -> tuple[Machine, ...]:
    setting = as_setting(setting)
    names = {ANY: [chip.machine for chip in CHIPS], RELAXED: []}.get(setting, [setting])
    return tuple(map(parse_machine, names))


def _with_window(machine: Machine) -> Machine:
    if not (window_mib := os.environ.get("HCCL_BUFFSIZE")):
        return machine
    if not window_mib.isdecimal() or not int(window_mib):
        raise ValueError(f"HCCL_BUFFSIZE must be a whole number of MiB, got {window_mib!r}")
    return replace(machine, window_mib=int(window_mib))
