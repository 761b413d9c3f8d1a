"""A machine, and the TOML files that describe one."""

from __future__ import annotations

import os
import tomllib
from dataclasses import dataclass, fields
from pathlib import Path

from mc2emu._arguments import number_above, whole_number
from mc2emu._limits import read_small

BUILTIN_MACHINES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


@dataclass(frozen=True, kw_only=True)
class Machine:
    """One NPU die of a machine: its cube cores, and its L2 cache in MiB."""

    name: str
    cube_cores: int
    l2_mib: float

    def __post_init__(self) -> None:
        whole_number(self.cube_cores, "cube_cores", 1)
        number_above(self.l2_mib, "l2_mib", 0, most=2**30)


def parse_machine(spec: str | os.PathLike[str] | Machine) -> Machine:
    """Return the machine that `spec` is, names, or gives the TOML file of."""
    if isinstance(spec, Machine):
        return spec
    path = BUILTIN_MACHINES.get(str(spec).lower(), Path(spec))
    if path.suffix.lower() != ".toml":
        names = ", ".join(BUILTIN_MACHINES)
        raise ValueError(f"machine must be one of {names}, or a .toml file; got {spec!r}")
    raw = read_small(path)
    try:
        table = {"name": path.stem, **tomllib.loads(raw.decode("utf-8-sig"))}
        keys = [key.name for key in fields(Machine)]
        for problem, found in ("unknown", table.keys() - keys), ("missing", keys - table.keys()):
            if found:
                raise ValueError(f"{problem} key {min(found)!r}; the keys are {', '.join(keys)}")
        return Machine(**table)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None
