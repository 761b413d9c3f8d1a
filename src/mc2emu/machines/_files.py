"""Machines as TOML files: the built-in ones, and the user's.

Stored files must open in every later release, so a new key needs a default.
"""

from __future__ import annotations

import difflib
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from mc2emu._arguments import as_typed, whole_number
from mc2emu._limits import read_small
from mc2emu._operators import OPERATORS
from mc2emu.formats._dtypes import parse_dtype
from mc2emu.formats._format import distinct_name, parse_encoding
from mc2emu.machines._machine import FirstFit, Machine
from mc2emu.machines._scope import NAMES, NUMBERS, PLAIN, Allowed, Range, Scope

MachineLike: TypeAlias = str | os.PathLike[str] | Machine

BUILTIN_MACHINES = {path.stem: path for path in sorted(Path(__file__).parent.rglob("*.toml"))}
_KEYS = [key.name for key in fields(Machine)]
_SCOPES = "accepts", "measured"
_COUNTS = "cube_cores", "ranks_per_server"
_FIRST_FIT = re.compile(r"^(\w+) = [\d.e+-]+ +# fitted, from ", re.MULTILINE)


def parse_machine(spec: MachineLike) -> Machine:
    """Return the machine that `spec` is, names, or gives the TOML file of."""
    if isinstance(spec, Machine):
        return spec
    if str(spec).lower() in BUILTIN_MACHINES:
        return _builtin(str(spec).lower())
    if not isinstance(spec, str | os.PathLike) or Path(spec).suffix.lower() != ".toml":
        names = ", ".join(BUILTIN_MACHINES)
        raise ValueError(f"machine must be one of {names}, or a .toml file; got {spec!r}")
    return _read(Path(spec).expanduser())


def machine_file(spec: str) -> Path:
    """Return the file that parse_machine reads."""
    return BUILTIN_MACHINES.get(spec.lower()) or Path(os.path.expanduser(spec))  # noqa: PTH111


def as_toml(machine: Machine, heading: str, notes: Mapping[str, str]) -> str:
    """Write a whole machine but for its name, with notes on some keys."""
    import tomlkit

    document = tomlkit.document().add(tomlkit.comment(heading))
    for key in _KEYS:
        value = getattr(machine, key)
        if key in _SCOPES and value is not None:
            document[key] = {scope.op: _limit_table(scope) for scope in value}
        elif key != "name" and value is not None:
            document[key] = item = tomlkit.item(value)
            if key in notes:
                item.comment(notes[key])
    return tomlkit.dumps(document)


@cache
def _builtin(name: str) -> Machine:
    return _read(BUILTIN_MACHINES[name])


def _read(path: Path) -> Machine:
    raw = read_small(path)
    try:
        table = {"name": path.stem, **tomllib.loads(text := raw.decode("utf-8-sig"))}
        _check_keys(table, [*_KEYS, "base"], "")
        for key, value in table.items():
            if isinstance(value, bool):
                raise TypeError(f"{key} cannot be {str(value).lower()}")
        table |= {key: as_typed(table[key]) for key in _COUNTS if key in table}
        table |= {key: FirstFit(table[key]) for key in _FIRST_FIT.findall(text) if key in table}
        table |= {key: _scopes(table[key], key) for key in _SCOPES if key in table}
        if "base" not in table:
            if missing := {"cube_cores", "l2_mib"} - table.keys():
                raise ValueError(f"missing key {min(missing)!r}; give it, or a base machine")
            return Machine(**table)
        if (base := str(table.pop("base")).lower()) not in BUILTIN_MACHINES:
            raise ValueError(f"base must be one of {', '.join(BUILTIN_MACHINES)}, got {base!r}")
        # What was measured on the base says nothing of a machine that differs from it.
        return replace(_builtin(base), **{"measured": (), **table})
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8, as TOML must be: {error}") from None
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None


def _check_keys(table: object, known: Collection[str], place: str) -> None:
    if not isinstance(table, dict):
        raise TypeError(f"{place.rstrip('.')} must be a table, got {table!r}")
    if unknown := table.keys() - known:
        key = min(unknown)
        near = difflib.get_close_matches(key.lower(), known, 1)
        hint = f"did you mean {near[0]}?" if near else f"the keys are {', '.join(known)}"
        raise ValueError(f"unknown key {place + key!r}; {hint}")


def _scopes(table: Any, key: str) -> tuple[Scope, ...]:
    _check_keys(table, OPERATORS, f"{key}.")
    scopes = []
    for op, limits in table.items():
        _check_keys(limits, NAMES + NUMBERS, place := f"{key}.{op}.")
        parsed = ((name, _allowed(name, given, place + name)) for name, given in limits.items())
        scopes.append(Scope(op, tuple(parsed)))
    return tuple(scopes)


def _allowed(name: str, given: Any, place: str) -> Allowed:
    kind = str if name in NAMES else int
    if kind is int and isinstance(given, list):
        given = list(map(as_typed, given))
    if isinstance(given, list) and given and all(type(item) is kind for item in given):
        try:
            return tuple(_canonical(name, item) for item in given)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    if kind is int and isinstance(given, dict):
        _check_keys(given, Range._fields, f"{place}.")
        given = {key: as_typed(value) for key, value in given.items()}
        least = whole_number(given.get("min"), f"{place}.min", 0)
        most = whole_number(given.get("max"), f"{place}.max", least)
        return Range(
            least, most, whole_number(given.get("multiple_of", 1), f"{place}.multiple_of", 1)
        )
    form = "a list of names" if kind is str else "a list of whole numbers, or {min = 1, max = 8}"
    raise TypeError(f"{place} must be {form}, got {given!r}")


def _canonical(key: str, value: Any) -> Any:
    """Spell a dtype or a format as predictions do. An algorithm may be the user's own."""
    if key == "dtype":
        dtype = parse_dtype(value)
        return distinct_name(parse_encoding(value, key) if dtype is None else dtype)
    if key == "format":
        own = value.lower() in (PLAIN, "static_int8")
        return value.lower() if own else str(parse_encoding(value, key))
    return value


def _limit_table(scope: Scope) -> dict[str, Any]:
    import tomlkit

    table: dict[str, Any] = dict(scope.limits)
    for name, allowed in scope.limits:
        if isinstance(allowed, Range):
            table[name] = tomlkit.inline_table()
            table[name].update(allowed._asdict())
    return table
