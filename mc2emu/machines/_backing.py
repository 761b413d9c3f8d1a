"""Which measurements cover a predicted call, and the model's error on those measurements."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from mc2emu._operators import AnyCall
from mc2emu.algorithms._builtin import BUILTIN
from mc2emu.collectives._collective import Collective
from mc2emu.formats._dtypes import DType
from mc2emu.formats._format import Format
from mc2emu.machines._auto import engine_of
from mc2emu.machines._facts import call_facts
from mc2emu.machines._machine import Machine
from mc2emu.machines._scope import NAMES, Allowed, CallFacts, FitError, Range, Scope

# These facts do not limit what a measurement covers. A table gives a collective's size but not its
# row length (h), the engine implies comm_mode, and time depends on how many rows are sent, not on
# the number of experts.
_IGNORED = "h", "comm_mode", "experts"


def prediction_facts(call: AnyCall, machine: Machine, source: DType | None) -> CallFacts:
    """Return the facts that decide which measurements cover a call.

    `source` is the dtype that the payload is quantized from, or None if it is already quantized.
    """
    op, facts = call_facts(call, machine)
    more = {"engine": engine} if (engine := engine_of(call, machine)) else {}
    algorithm = call.turn.algorithm
    if BUILTIN.get(algorithm.name.lower(), algorithm) != algorithm:
        more["algorithm"] = f"your own {algorithm.name}"
    if isinstance(call, Collective) and isinstance(call.payload, Format):
        more["input"] = "quantized" if source is None else "unquantized"
    facts = {**facts, **more}
    if isinstance(call, Collective) and not call.contract.reduces:
        facts.pop("dtype", None)  # it only moves bytes
    return CallFacts(op, facts)


def backing(call: CallFacts, machine: Machine) -> tuple[FitError | None, tuple[str, ...]]:
    """Return the model's error on the measurements that cover a call.

    If none do, return None and the ways in which the call differs from the nearest measurements.
    """
    scopes = {scope: list(scope.misses(call)) for scope in machine.measured if scope.op == call.op}
    if not scopes:
        return None, (f"no {call.op} was measured on {machine.name}",)
    nearest = min(scopes, key=lambda scope: len(scopes[scope]))
    reasons = tuple(
        f"{call.op} was measured with {name} {inside}, not {value}"
        for name, value, inside in scopes[nearest]
        if name != "bytes_per_rank" or len(scopes[nearest]) == 1
    )
    return None if reasons else nearest.error, reasons


def scopes_around(rows: Iterable[tuple[CallFacts, float]]) -> tuple[Scope, ...]:
    """Group measured calls that differ only in dtype and size, and return a scope for each group.

    Each row is a call and the relative error of its predicted time.
    """
    groups: dict[object, list[tuple[CallFacts, float]]] = {}
    for call, error in rows:
        kind = [call.facts.get(name) for name in NAMES if name not in ("dtype", *_IGNORED)]
        groups.setdefault((call.op, *kind), []).append((call, abs(error)))
    return tuple(_scope(*zip(*group, strict=True)) for group in groups.values())


def _scope(calls: tuple[CallFacts, ...], errors: tuple[float, ...]) -> Scope:
    op, facts = calls[0]
    ignored = {*_IGNORED, "bytes", "bytes_per_rank"} if "m" in facts else _IGNORED
    limits = tuple(
        (name, _covering(name, {call.facts[name] for call in calls}))
        for name in facts
        if name not in ignored
    )
    median, p90 = np.percentile(errors, [50, 90]).round(3).tolist()
    return Scope(op, limits, FitError(len(calls), median, p90))


def _covering(name: str, values: set[str | int]) -> Allowed:
    ordered = tuple(sorted(values))
    if name in NAMES:
        return ordered
    return Range(0 if name == "bytes_per_rank" else int(ordered[0]), int(ordered[-1]))
