"""Machines as TOML files: the built-in ones, and the user's.

Stored files must open in every later release, so a new key needs a default, and any other change
a new version and a step in `migrated`.
"""

from __future__ import annotations

import math
import os
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias

from mc2emu._arguments import one_of, parse_int
from mc2emu._limits import read_small
from mc2emu.machines import _toml_scopes as scopes
from mc2emu.machines._machine import CONSTANTS, COUNTS, Engine, Machine, torus_sides
from mc2emu.machines._migration import VERSION, migrated
from mc2emu.machines._network import SlowLink, Tier

MachineLike: TypeAlias = str | os.PathLike[str] | Machine

BUILTIN_MACHINES = {path.stem: path for path in sorted(Path(__file__).parent.rglob("*.toml"))}
_KEYS = [key.name for key in fields(Machine) if key.name != "places"]


def parse_machine(spec: MachineLike) -> Machine:
    """Return a machine, given a Machine, a built-in name or the path of a TOML file."""
    if isinstance(spec, Machine):
        return spec
    if str(spec).lower() in BUILTIN_MACHINES:
        return _builtin(str(spec).lower())
    if not isinstance(spec, str | os.PathLike) or Path(spec).suffix.lower() != ".toml":
        names = ", ".join(BUILTIN_MACHINES)
        raise ValueError(f"machine must be one of {names}, or a .toml file; got {spec!r}")
    return _read(Path(spec).expanduser())


def machine_files(spec: MachineLike | None) -> list[Path]:
    """List the file that parse_machine reads, if it reads one."""
    if spec is None or isinstance(spec, Machine):
        return []
    return [BUILTIN_MACHINES.get(str(spec).lower()) or Path(os.path.expanduser(spec))]  # noqa: PTH111


def as_toml(machine: Machine, heading: str, notes: Mapping[str, str]) -> str:
    """Return a machine as TOML, without its name. `notes` become comments on the constants."""
    import tomlkit

    def noted(name: str, value: Any) -> Any:
        item = tomlkit.item(value)
        return item.comment(notes[name]) if name in notes else item

    table = {key: getattr(machine, key) for key in _KEYS if key != "name"} | {
        "engines": {
            name: {key: noted(f"engines.{name}.{key}", value) for key, value in own}
            for name, own in machine.engines
        }
        or None,
        "dimensions": list(machine.dimensions) or None,
        "network": _tables(machine.network),
        "slow": _tables(machine.slow),
        "auto": scopes.auto_tables(machine.auto) or None,
        "accepts": None if machine.accepts is None else scopes.accepts_table(machine.accepts),
        "measured": scopes.measured_table(machine.measured) or None,
    }
    document = tomlkit.document().add(tomlkit.comment(heading)).add("version", VERSION)
    document.update({key: noted(key, value) for key, value in table.items() if value is not None})
    return tomlkit.dumps(document)


@cache
def _builtin(name: str) -> Machine:
    return _read(BUILTIN_MACHINES[name])


def machine_from(text: str, name: str, locate: Callable[[str], Path] = Path) -> Machine:
    """Read a machine's TOML. `name` is its name unless it gives one; `locate` finds its files."""
    table = {"name": name, **migrated(tomllib.loads(text))}
    scopes.check_keys(table, [*_KEYS, "base", "version"], "")
    _refuse_booleans(table, "")
    table |= {key: parse_int(table[key]) for key in COUNTS if key in table}
    readers = _READERS | {"auto": partial(scopes.read_auto, locate=locate)}
    table |= {key: read(table[key]) for key, read in readers.items() if key in table}
    if table.get("dimensions"):
        table.setdefault("ranks_per_server", math.prod(torus_sides(table["dimensions"])))
    if "base" not in table:
        if missing := {"cube_cores", "l2_mib"} - table.keys():
            raise ValueError(f"missing key {min(missing)!r}; give it, or a base machine")
        return Machine(**table)
    return _applied_to_base(_builtin(one_of(table.pop("base"), "base", BUILTIN_MACHINES)), table)


def _read(path: Path) -> Machine:
    raw, folder = read_small(path), path.resolve().parent
    try:
        return machine_from(
            raw.decode("utf-8-sig"), path.stem, lambda x: folder / Path(x).expanduser()
        )
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8, as TOML must be: {error}") from None
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None


def _applied_to_base(base: Machine, table: Mapping[str, Any]) -> Machine:
    """Apply a file's keys to its base machine. A top-level constant overrides the engines' too."""
    engines = {name: {k: x for k, x in own if k not in table} for name, own in base.engines}
    for name, own in table.get("engines", ()):
        engines.setdefault(name, {}).update(own)
    merged = tuple(Engine(name, tuple(own.items())) for name, own in engines.items())
    # Measurements name their engine, so they hold in either mode, but not for other constants.
    measured = base.measured if "mode" in table and table.keys() <= {"name", "mode"} else ()
    return replace(base, **{"measured": measured, **table, "engines": merged})


def _engines(table: Any) -> tuple[Engine, ...]:
    if not isinstance(table, dict):
        raise TypeError(f"engines must be a table, got {table!r}")
    for name, own in table.items():
        scopes.check_keys(own, [key.name for key in CONSTANTS], place := f"engines.{name}.")
        _refuse_booleans(own, place)
    return tuple(Engine(name.lower(), tuple(own.items())) for name, own in table.items())


def _records(kind: Any, key: str, tables: Any) -> tuple[Any, ...]:
    if not isinstance(tables, list):
        raise TypeError(f"{key} must be a list of tables; begin each with [[{key}]]")
    for own in tables:
        scopes.check_keys(own, [x.name for x in fields(kind)], f"{key}.")
        _refuse_booleans({x: own[x] for x in own.keys() - {"pooled", "supernode"}}, f"{key}.")
    return tuple(kind(**own) for own in tables)


def _tables(records: Sequence[Any]) -> list[dict[str, Any]] | None:
    return [{key: x for key, x in vars(own).items() if x is not None} for own in records] or None


def _refuse_booleans(table: Mapping[str, Any], place: str) -> None:
    for key, value in table.items():
        if isinstance(value, bool):
            raise TypeError(f"{place}{key} cannot be {str(value).lower()}")


_READERS: dict[str, Callable[[Any], Any]] = {
    "engines": _engines,
    "network": partial(_records, Tier, "network"),
    "slow": partial(_records, SlowLink, "slow"),
    "accepts": scopes.read_accepts,
    "measured": scopes.read_measured,
}
