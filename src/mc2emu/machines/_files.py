"""Machines as TOML files: the built-in ones, and the user's.

Stored files must open in every later release, so a new key needs a default.
"""

from __future__ import annotations

import difflib
import json
import os
import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from mc2emu._arguments import whole_number
from mc2emu._limits import read_small
from mc2emu.formats._dtypes import parse_dtype
from mc2emu.formats._format import parse_encoding
from mc2emu.machines._machine import Machine
from mc2emu.machines._scope import NAMES, NUMBERS, OPS, PLAIN, Allowed, Range, Scope

MachineLike: TypeAlias = str | os.PathLike[str] | Machine

BUILTIN_MACHINES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
_KEYS = [key.name for key in fields(Machine)]
_SCOPES = "accepts", "measured"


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


def as_toml(machine: Machine, notes: Mapping[str, str]) -> str:
    """Spell out a whole machine but for its name, with notes on some keys; "" heads the file."""
    lines = [f"# {notes['']}"]
    for key in _KEYS:
        if key not in ("name", *_SCOPES):
            line = f"{key} = {json.dumps(getattr(machine, key))}"
            lines.append(f"{line:<34} # {notes[key]}" if key in notes else line)
    for key in _SCOPES:
        if getattr(machine, key) == ():
            lines += ["", f"[{key}]"]
        for scope in getattr(machine, key) or ():
            lines += ["", f"[{key}.{scope.op}]", *_limit_lines(scope)]
    return "\n".join(lines) + "\n"


@cache
def _builtin(name: str) -> Machine:
    return _read(BUILTIN_MACHINES[name])


def _read(path: Path) -> Machine:
    raw = read_small(path)
    try:
        table = {"name": path.stem, **tomllib.loads(raw.decode("utf-8-sig"))}
        _check_keys(table, [*_KEYS, "base"], "")
        for key, value in table.items():
            if isinstance(value, bool):
                raise TypeError(f"{key} cannot be {str(value).lower()}")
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
    _check_keys(table, OPS, f"{key}.")
    scopes = []
    for op, limits in table.items():
        _check_keys(limits, NAMES + NUMBERS, place := f"{key}.{op}.")
        parsed = ((name, _allowed(name, given, place + name)) for name, given in limits.items())
        scopes.append(Scope(op, tuple(parsed)))
    return tuple(scopes)


def _allowed(name: str, given: Any, place: str) -> Allowed:
    kind = str if name in NAMES else int
    if isinstance(given, list) and given and all(type(item) is kind for item in given):
        try:
            return tuple(_canonical(name, item) for item in given)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    if kind is int and isinstance(given, dict):
        _check_keys(given, Range._fields, f"{place}.")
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
        return str(parse_encoding(value, key) if dtype is None else dtype)
    if key == "format":
        own = value.lower() in (PLAIN, "static_int8")
        return value.lower() if own else str(parse_encoding(value, key))
    return value


def _limit_lines(scope: Scope) -> Iterator[str]:
    for name, allowed in scope.limits:
        if isinstance(allowed, Range):
            step = f", multiple_of = {allowed.multiple_of}" * (allowed.multiple_of > 1)
            yield f"{name} = {{min = {allowed.min}, max = {allowed.max}{step}}}"
        else:
            yield f"{name} = {json.dumps(allowed, ensure_ascii=False)}"
