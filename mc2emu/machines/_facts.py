"""Describe a call with the keys that a machine file's tables use."""

from __future__ import annotations

from collections.abc import Sequence

from mc2emu._operators import AnyCall, vendor_name
from mc2emu.formats._codec import Codec
from mc2emu.formats._format import Encoding, Format, distinct_name
from mc2emu.formats._layout import byte_count, ceil_div, whole
from mc2emu.fused._call import Fused
from mc2emu.machines._machine import Machine
from mc2emu.machines._scope import ADJACENT, PLAIN, SAME, CallFacts
from mc2emu.moe._call import Routed


def call_facts(call: AnyCall, machine: Machine) -> CallFacts:
    """Return the vendor's name for a call, and its facts."""
    turn = call.turn
    payload, places = turn.payload, places_of(machine, turn.ranks)
    facts: dict[str, str | int] = {
        "ranks": turn.ranks,
        "algorithm": turn.algorithm.name,
        "servers": len({place // machine.ranks_per_server for place in places}),
        "placement": ADJACENT if _grouped_as_usual(places, machine) else "scattered",
    }
    if turn.contract.reduces:
        partials = ",".join(map(_wire_name, turn.partials))
        facts["partial_format"] = SAME if turn.partials == (payload,) else partials
    if turn.contract.regathers:
        usual = turn.out if isinstance(payload, Format) else payload
        facts["gather_format"] = PLAIN if turn.gather == usual else _wire_name(turn.gather)
    if isinstance(call, Fused):
        problem = call.problem
        format = PLAIN if payload == problem.elements else _wire_name(payload)
        facts |= {"m": problem.m, "k": problem.k, "n": problem.n, "dtype": distinct_name(call.a)}
        facts["format"] = "static_int8" if call.static_int8 else format
        facts["b_dtype"] = SAME if call.b == call.a else distinct_name(call.b)
        facts["comm_mode"] = call.comm_mode or "default"
        size = byte_count(payload, whole((problem.multiplied_rows, problem.width)))
    elif isinstance(call, Routed):
        facts |= {"algorithm": call.describe()["algorithm"], "dtype": call.dtype, **call.sizes()}
        facts["format"] = call.format if call.converts else PLAIN
        facts["comm_mode"] = call.comm_mode or "default"
        facts["router"] = "balanced" if call.balanced else "unbalanced"
        size = call.sizes()["bytes"]
    else:
        size = byte_count(payload, whole(call.size_shape))
        if isinstance(payload, Format):
            facts |= {"format": _wire_name(payload)} | (
                {"h": call.shape[-1]} if call.contract.reduces else {}
            )
        else:
            facts |= {"dtype": str(payload), "format": PLAIN}
    facts |= {"bytes": size, "bytes_per_rank": ceil_div(size, turn.ranks)}
    return CallFacts(vendor_name(call), facts)


def places_of(machine: Machine, ranks: int) -> Sequence[int]:
    """Return the die on which each rank of a call sits."""
    if machine.places is not None and len(machine.places) != ranks:
        raise ValueError(f"places must name a die for each of {ranks} ranks, got {machine.places}")
    return machine.places or range(ranks)


def _grouped_as_usual(places: Sequence[int], machine: Machine) -> bool:
    """Tell whether the ranks share packages and servers as they would with rank r on die r."""
    for size in machine.dies_per_package, machine.ranks_per_server:
        usual = [rank // size for rank in range(len(places))]
        own = [place // size for place in places]
        if _first_of_each(own) != _first_of_each(usual):
            return False
    return True


def _first_of_each(groups: list[int]) -> list[int]:
    """Replace each rank's group number with the lowest rank of that group."""
    first: dict[int, int] = {}
    return [first.setdefault(group, rank) for rank, group in enumerate(groups)]


def _wire_name(encoding: Encoding) -> str:
    """Name an encoding by its byte layout, which is all that the vendor's operators see."""
    if isinstance(encoding, Format) and not isinstance(encoding, Codec):
        return Format(encoding.element, encoding.scale, encoding.group).name
    return str(encoding)
