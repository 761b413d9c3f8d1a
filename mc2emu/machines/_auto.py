"""Select the engine and the algorithm for a call from a machine's `auto` rules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from mc2emu._arguments import whole_number
from mc2emu._operators import COLLECTIVES, AnyCall, bind_fused
from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.algorithms._builtin import BUILTIN
from mc2emu.formats._format import Encoding
from mc2emu.fused._call import MKN, Kinds
from mc2emu.machines._chips import chip_of
from mc2emu.machines._device import collective_on, fused_on
from mc2emu.machines._facts import call_facts
from mc2emu.machines._machine import AutoRule, Machine
from mc2emu.machines._scope import CallFacts, Scope
from mc2emu.machines._servers import across_servers

_Options = Mapping[str, Any]


def engine_of(call: AnyCall, machine: Machine) -> str | None:
    """Return the name of the engine that runs a call. It does not depend on the algorithm."""
    return next(
        (rule.engine for rule in matching_rules(call, machine) if rule.engine), machine.engine
    )


def collective_algorithm(
    machine: Machine,
    op: str,
    ranks: int,
    shape: tuple[int, ...],
    payload: Encoding,
    options: _Options,
) -> Algorithm:
    """Return the algorithm that "auto" selects for a collective."""
    given = op, ranks, shape, payload, "floor", {**options, "algorithm": None}
    return _algorithm(collective_on(machine, *given), machine, options)


def fused_algorithm(
    machine: Machine, op: str, ranks: int, shape: MKN, kinds: Kinds, options: _Options
) -> Algorithm:
    """Return the algorithm that "auto" selects for a fused operator."""
    given = op, ranks, shape, kinds, {**options, "algorithm": None}
    call = fused_on(machine, *given) if chip_of(machine) else bind_fused(*given)
    turn = replace(call.turn, algorithm=_algorithm(call, machine, options))
    facts = CallFacts(op, {"ranks": ranks})
    has_kernel = any(own.op == op and not any(own.misses(facts)) for own in machine.accepts or ())
    # Where the vendor has no fused kernel, a matmul is followed by HCCL's collective.
    return turn.algorithm if has_kernel else across_servers(turn, machine)


def with_engine(machine: Machine, engine: str | None) -> Machine:
    """Return a machine that uses `engine` for every collective. None changes nothing."""
    rule = AutoRule(tuple(Scope(op, ()) for op in COLLECTIVES), str(engine).lower())
    return machine if engine is None else replace(machine, auto=(rule, *machine.auto))


def with_places(machine: Machine, places: Iterable[int] | None) -> Machine:
    """Return a machine with rank r on die places[r]. None changes nothing."""
    if places is None:
        return machine
    if not isinstance(places, Iterable):
        raise TypeError(f"places must be a list with a die for each rank, got {places!r}")
    dies = tuple(whole_number(place, "each of places", 0, 2**31) for place in places)
    if len(set(dies)) < len(dies):
        raise ValueError(f"places must name each die once, got {dies}")
    return replace(machine, places=dies)


def _algorithm(call: AnyCall, machine: Machine, options: _Options) -> Algorithm:
    """Return the first algorithm of a matching rule that supports the call, else the call's own."""
    turn = call.turn
    for algorithm in (
        BUILTIN[rule.algorithm] for rule in matching_rules(call, machine) if rule.algorithm
    ):
        order_supported = algorithm.reorderable or not turn.deterministic
        gather_supported = algorithm.gathers or options.get("gather_format") is None
        if turn.op in algorithm.ops and order_supported and gather_supported:
            return algorithm
    return turn.algorithm


def matching_rules(call: AnyCall, machine: Machine) -> Iterator[AutoRule]:
    """Yield the rules that match a call. A rule for a plain sum also matches a quantized sum."""
    facts = call_facts(call, machine)
    for rule in machine.auto:
        if any(s.op in (facts.op, call.op) and not any(s.misses(facts)) for s in rule.scopes):
            yield rule
