"""Whether the real operator would take a call, and whether any measurement backs its prediction."""

from __future__ import annotations

from collections.abc import Iterator

from mc2emu.collectives._collective import Collective
from mc2emu.collectives._fused import Fused
from mc2emu.formats._format import ELEMENTS, Format
from mc2emu.formats._layout import byte_count, whole
from mc2emu.machines._machine import Machine
from mc2emu.machines._scope import PLAIN, Call

_LONGEST_QUANTIZED_K = 65535


def described(call: Collective | Fused) -> Call:
    """Describe a call in the terms of a machine file."""
    turn = call.turn if isinstance(call, Fused) else call
    facts: dict[str, str | int] = {"ranks": turn.ranks, "algorithm": turn.algorithm.name}
    payload = turn.payload
    # The vendor's operators take the bytes, whatever magnitude the quantizer aimed at.
    travels = (
        Format(payload.element, payload.scale, payload.group).name
        if isinstance(payload, Format)
        else str(payload)
    )
    if isinstance(call, Fused):
        format = "static_int8" if call.static_int8 else travels if _converts(call) else PLAIN
        m, k, n = call.problem.m, call.problem.k, call.problem.n
        return Call(
            call.op, facts | {"dtype": str(call.a), "format": format, "m": m, "k": k, "n": n}
        )
    facts["bytes"] = byte_count(payload, whole(call.whole_shape))
    if not isinstance(payload, Format):
        return Call(call.op, facts | {"dtype": travels, "format": PLAIN})
    facts["format"] = travels
    if call.op == "all_gather":
        return Call(call.op, facts)
    return Call(f"quant_{call.op}", facts | {"h": call.shape[-1]})


def refusals(call: Collective | Fused, machine: Machine) -> tuple[str, ...]:
    """Say why the machine's own operator would refuse a call; nothing if it would not."""
    if machine.accepts is None:
        return ()
    own = described(call)
    scope = next((scope for scope in machine.accepts if scope.op == own.op), None)
    if scope is None:
        return (f"{machine.name} has no {own.op}",)
    limits = [f"takes {name} {inside}, not {value}" for name, value, inside in scope.misses(own)]
    rules = _fused_rules(call) if isinstance(call, Fused) else _collective_rules(call)
    return tuple(f"{own.op} {reason}" for reason in limits or rules)


def gaps(call: Collective | Fused, machine: Machine) -> tuple[str, ...]:
    """Say how a call lies outside what was measured on the machine; nothing if it does not."""
    own = described(call)
    scope = next((scope for scope in machine.measured if scope.op == own.op), None)
    if scope is None:
        return (f"no {own.op} was measured on {machine.name}",)
    return tuple(
        f"{own.op} was measured with {name} {inside}, not {value}"
        for name, value, inside in scope.misses(own)
    )


def _converts(call: Fused) -> bool:
    return str(call.turn.payload) != str(call.problem.elements)


def _collective_rules(call: Collective) -> Iterator[str]:
    """The rules that hold on every machine which has the operator."""
    if call.op == "all_gather":
        return
    if str(call.partial) != str(call.payload):
        yield "has no partial_format"
    if str(call.gather) != str(call.out):
        yield "has no gather_format"
    if not isinstance(call.payload, Format):
        if call.out != call.payload:
            yield "gives the dtype that it takes"
        return
    rows = whole(call.shape).stop // max(call.shape[-1], 1)
    if len(call.shape) not in (2, 3) or not rows or rows % call.ranks:
        yield f"takes 2 or 3 axes, with a multiple of {call.ranks} rows"
    if call.deterministic:
        yield "has no deterministic order"


def _fused_rules(call: Fused) -> Iterator[str]:
    turn = call.turn
    if call.static_int8:
        if str(call.a) != "int8":
            yield "sends static int8 only with int8 operands"
    elif str(turn.partial) != str(turn.payload):
        yield "has no partial_format"
    elif turn.op == "all_reduce" and str(turn.gather) != str(turn.payload):
        yield "gathers in the format that it sums"
    if isinstance(turn.payload, Format) and _converts(call):
        own = ELEMENTS[call.a.element].dtype_name if isinstance(call.a, Format) else call.a.name
        if own != (wanted := ELEMENTS[turn.payload.element].dtype_name):
            yield f"sends {turn.payload} only with {wanted} operands"
    narrow = isinstance(call.b, Format) or call.b.itemsize < 2
    if narrow and call.problem.k > _LONGEST_QUANTIZED_K:
        yield f"takes k up to {_LONGEST_QUANTIZED_K:,} with quantized operands"
