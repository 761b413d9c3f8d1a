"""Which measurements cover a predicted call, and the model's error on those measurements."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from mc2emu.machines._machine import Machine
from mc2emu.machines._scope import NAMES, Allowed, CallFacts, FitError, Range, Refusal, Scope

# These facts do not limit what a measurement covers. A table gives a collective's size but not its
# row length (h), the engine implies comm_mode, and time depends on how many rows are sent, not on
# the number of experts.
_IGNORED: tuple[str, ...] = "h", "comm_mode", "experts"
_IGNORED += "deterministic", "ranks_per_server", "bytes_per_rail", "supernodes"  # for rules alone
# Measurements that differ in these names still form one group, which lists their values.
_POOLED = "dtype", "kernel"


def calibration_error(call: CallFacts, machine: Machine) -> tuple[FitError | None, list[Refusal]]:
    """Return the model's error on the measurements that cover a call.

    If none do, return None and the ways in which the call differs from the nearest measurements.
    """
    scopes = (scope for scope in machine.measured if scope.op == call.op)
    if not (gaps := {scope: scope.refusals(call, "was measured with") for scope in scopes}):
        return None, [Refusal(f"no {call.op}", "op", f"was measured on {machine.name}")]
    nearest = min(gaps, key=lambda scope: len(gaps[scope]))
    reasons = [x for x in gaps[nearest] if x.argument != "bytes_per_rank"] or gaps[nearest]
    return None if reasons else nearest.error, reasons


def scopes_around(rows: Iterable[tuple[CallFacts, float]]) -> tuple[Scope, ...]:
    """Group measured calls that differ only in dtype, kernel and size, and return their scopes.

    Each row is a call and the relative error of its predicted time.
    """
    groups: dict[object, list[tuple[CallFacts, float]]] = {}
    for call, error in rows:
        kind = [call.facts.get(name) for name in NAMES if name not in (*_POOLED, *_IGNORED)]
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
