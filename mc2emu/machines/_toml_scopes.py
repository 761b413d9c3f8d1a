"""Sets of calls as TOML tables: a machine file's `accepts`, `measured` and `auto`."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from mc2emu._arguments import number_above, one_of, parse_int, whole_number
from mc2emu.algorithms._builtin import parse_algorithm
from mc2emu.algorithms._msccl import is_msccl
from mc2emu.formats._dtypes import parse_dtype
from mc2emu.formats._format import ROW_FORMATS, distinct_name, parse_encoding
from mc2emu.machines._machine import CHOICES, AutoRule
from mc2emu.machines._scope import (
    NAMES,
    NUMBERS,
    OPS,
    PLAIN,
    SAME,
    USUAL,
    Allowed,
    FitError,
    Range,
    Scope,
)

_NO_LIMIT = 2**63 - 1
_RULE_CHOICES = {
    "slices": ("aligned", "floor", "root", "paged"),
    "mode": CHOICES["mode"],
    "order": ("neighbours", "descending", "slots"),
}


def check_keys(table: object, known: Collection[str], place: str) -> None:
    """Raise unless `table` is a table whose keys are all in `known`."""
    if not isinstance(table, dict):
        raise TypeError(f"{place.rstrip('.')} must be a table, got {table!r}")
    if unknown := table.keys() - known:
        key = min(unknown)
        near = difflib.get_close_matches(key.lower(), known, 1)
        hint = f"did you mean {near[0]}?" if near else f"the keys are {', '.join(known)}"
        raise ValueError(f"unknown key {place + key!r}; {hint}")


def read_accepts(table: Any) -> tuple[Scope, ...]:
    """Read `accepts`, which has a table for each operator."""
    check_keys(table, OPS, "accepts.")
    facts = [name for name in NAMES + NUMBERS if name not in ("input", "engine")]
    return tuple(Scope(op, _limits(own, facts, f"accepts.{op}.")) for op, own in table.items())


def read_measured(table: Any) -> tuple[Scope, ...]:
    """Read `measured`, which has a list of tables for each operator."""
    check_keys(table, OPS, "measured.")
    scopes = []
    for op, tables in table.items():
        if not isinstance(tables, list):
            raise TypeError(
                f"measured.{op} must be a list; begin each table with [[measured.{op}]]"
            )
        for own in tables:
            limits = _limits(own, NAMES + NUMBERS, place := f"measured.{op}.", FitError._fields)
            usual = tuple((name, (value,)) for name, value in USUAL.items() if name not in own)
            scopes.append(Scope(op, limits + usual, _error(own, place)))
    return tuple(scopes)


def read_auto(tables: Any, locate: Callable[[str], Path]) -> tuple[AutoRule, ...]:
    """Read `auto`, which is a list of rules. `locate` finds an MSCCL file that one names."""
    if not isinstance(tables, list):
        raise TypeError("auto must be a list of tables; begin each with [[auto]]")
    facts = [name for name in NAMES + NUMBERS if name not in ("input", *AutoRule._fields)]
    rules = []
    for own in tables:
        limits = tuple(sorted(_limits(own, facts, "auto.", ("ops", *AutoRule._fields[1:]))))
        if not isinstance(ops := own.get("ops"), list) or not ops:
            raise TypeError(f"auto.ops must be a list of operators, got {ops!r}")
        check_keys(dict.fromkeys(map(str, ops)), OPS, "auto.ops.")
        if is_msccl(spec := own.get("algorithm")):
            spec = locate(str(spec))
        algorithm = None if spec is None else parse_algorithm(spec).name
        engine = str(own["engine"]).lower() if "engine" in own else None
        slices, mode, order = (
            one_of(own[key], f"auto.{key}", names) if key in own else None
            for key, names in _RULE_CHOICES.items()
        )
        if order and not (algorithm and parse_algorithm(algorithm).reorderable):
            raise ValueError(f"auto.order needs an algorithm that can take one, got {algorithm}")
        scopes = tuple(Scope(op, limits) for op in ops)
        rules.append(AutoRule(scopes, engine, algorithm, slices, mode, order))
    return tuple(rules)


def accepts_table(scopes: Iterable[Scope]) -> dict[str, Any]:
    """Return the TOML table that read_accepts reads."""
    return {scope.op: _limit_table(scope.limits) for scope in scopes}


def measured_table(scopes: Iterable[Scope]) -> dict[str, Any]:
    """Return the TOML table that read_measured reads."""
    table: dict[str, Any] = {}
    for scope in scopes:
        explicit = [(name, own) for name, own in scope.limits if own != (USUAL.get(name),)]
        error = scope.error._asdict() if scope.error else {}
        table.setdefault(scope.op, []).append(_limit_table(explicit) | error)
    return table


def auto_tables(rules: Iterable[AutoRule]) -> list[dict[str, Any]]:
    """Return the TOML tables that read_auto reads."""
    return [
        {"ops": [scope.op for scope in scopes], **_limit_table(scopes[0].limits)}
        | {key: name for key, name in zip(AutoRule._fields[1:], names, strict=True) if name}
        for scopes, *names in rules
    ]


def _limits(
    table: Any, facts: Collection[str], place: str, others: Collection[str] = ()
) -> tuple[tuple[str, Allowed], ...]:
    check_keys(table, [*facts, *others], place)
    return tuple((key, _allowed(key, table[key], place + key)) for key in table if key in facts)


def _error(table: Mapping[str, Any], place: str) -> FitError | None:
    if table.keys().isdisjoint(FitError._fields):
        return None
    rows, *errors = FitError._fields
    median, p90 = (
        0.0 if table.get(key) == 0 else number_above(table.get(key), place + key, 0, 1e12)
        for key in errors
    )
    return FitError(whole_number(parse_int(table.get(rows)), place + rows, 1), median, p90)


def _allowed(name: str, entry: Any, place: str) -> Allowed:
    kind = str if name in NAMES else int
    if kind is int and isinstance(entry, list):
        entry = list(map(parse_int, entry))
    if isinstance(entry, list) and entry and all(type(item) is kind for item in entry):
        try:
            return tuple(_canonical(name, item) for item in entry)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    if kind is int and isinstance(entry, dict):
        check_keys(entry, Range._fields, f"{place}.")
        entry = {key: parse_int(value) for key, value in entry.items()}
        least = whole_number(entry.get("min", 0), f"{place}.min", 0)
        most = whole_number(entry.get("max", _NO_LIMIT), f"{place}.max", least)
        return Range(
            least, most, whole_number(entry.get("multiple_of", 1), f"{place}.multiple_of", 1)
        )
    form = "a list of names" if kind is str else "a list of whole numbers, or {min = 1, max = 8}"
    raise TypeError(f"{place} must be {form}, got {entry!r}")


def _canonical(key: str, value: Any) -> Any:
    """Normalize the name of a dtype or a format. An algorithm may be a user's, so it is kept."""
    if not key.endswith(("dtype", "format")):
        return value
    if value.lower() in (PLAIN, SAME, "static_int8", *ROW_FORMATS):
        return value.lower()
    if key.endswith("format"):
        return str(parse_encoding(value, key))
    dtype = parse_dtype(value)
    return distinct_name(parse_encoding(value, key) if dtype is None else dtype)


def _limit_table(limits: Iterable[tuple[str, Allowed]]) -> dict[str, Any]:
    import tomlkit

    table: dict[str, Any] = dict(limits)
    for name, allowed in table.items():
        if isinstance(allowed, Range):
            table[name] = tomlkit.inline_table()
            table[name].update(min=allowed.min, max=allowed.max)
            if allowed.multiple_of > 1:
                table[name]["multiple_of"] = allowed.multiple_of
    return table
