"""What a machine chooses for a collective, alone or within a fused operator, and how it names one.

A chip's order and rounding apply only under its own algorithm. Under another algorithm, and for a
quantized sum that the chip does not have, mc2emu's defaults apply.
"""

from __future__ import annotations

from dataclasses import replace

from mc2emu.algorithms._algorithm import Algorithm, offers
from mc2emu.algorithms._builtin import hierarchical, is_auto, parse_algorithm
from mc2emu.algorithms._orders import FixedOrder
from mc2emu.calls._call import Call, Request, on_servers
from mc2emu.collectives._byte_cuts import DEFAULT_WINDOW
from mc2emu.collectives._collective import ChipSum, Collective
from mc2emu.formats._codec import Codec
from mc2emu.formats._dtypes import FLOAT32
from mc2emu.formats._format import Encoding, Format
from mc2emu.machines._chips import Chip, chip_of
from mc2emu.machines._machine import AutoRule, Machine
from mc2emu.machines._scope import PLAIN, SAME
from mc2emu.machines._target import ranks_in_a_server


def given_algorithm(request: Request) -> str | Algorithm | None:
    """Return the algorithm that a request names. Where it has a machine, "auto" names none."""
    spec, (machine, named) = request.arguments.get("algorithm"), request.target
    if spec is None or not named:
        return spec
    return None if is_auto(spec) else on_servers(spec, machine, request.ranks)


def ruling(call: Call) -> AutoRule | None:
    """Return the first matching rule with an algorithm that supports the call's options."""
    turn = call.turn
    for rule in () if is_by_server(turn, chip_of(call.machine)) else call.auto_rules:
        algorithm = parse_algorithm(rule.algorithm)
        ordered = algorithm.reorderable or not turn.deterministic or rule.is_deterministic
        gathers = algorithm.gathers or not needs_gather(call)
        if rule.algorithm and offers(algorithm, turn.contract) and ordered and gathers:
            return rule
    return None


def is_by_server(turn: Collective, chip: Chip | None) -> bool:
    """Tell whether a strict sum adds each server's ranks first. That overrides AIV mode."""
    return turn.deterministic == "strict" and chip is not None and chip.strict_by_server


def needs_gather(call: Call) -> bool:
    """Tell whether a call's options ask for an all-gather phase."""
    return "gather_format" in call.request.arguments or call.turn.gather != call.turn.out


def chip_algorithm(turn: Collective, chip: Chip | None) -> Algorithm:
    """Return the chip's algorithm if that supports the collective, and else the one it has."""
    own = parse_algorithm(chip.algorithm if chip else None)
    quantizes = turn.contract.reduces and turn.unit > 1
    fits = offers(own, turn.contract) and not quantizes and not turn.deterministic
    return own if fits else turn.algorithm


def across_servers(turn: Collective, algorithm: Algorithm, machine: Machine) -> Algorithm:
    """Return an algorithm, as the first of two levels if the machine has two for the collective."""
    width, contract = ranks_in_a_server(machine, turn.ranks), turn.contract
    has_levels = contract.has_algorithms and offers(hierarchical(), contract)
    if width is None or turn.deterministic or not has_levels:
        return algorithm
    has_phases = algorithm.reduce_scatter and algorithm.all_gather
    return hierarchical(width, algorithm if has_phases else parse_algorithm(None))


def with_chip_sum(
    turn: Collective, request: Request, in_float32: bool, from_zero: bool = False
) -> Collective:
    """Give a plain sum the order, rounding and cut of the request's chip."""
    chip, machine = request.target.chip, request.target.machine
    if turn.algorithm.slices:
        return turn.cut_by(None, _window(machine) if chip else DEFAULT_WINDOW)
    plain = not isinstance(turn.payload, Format) and turn.wire is None
    if not (chip and turn.contract.reduces and plain and is_chips(turn.algorithm, chip)):
        return turn
    if in_float32:
        partial = turn.partial if "partial_format" in request.arguments else FLOAT32
        return replace(turn, partial=partial, chip_sum=ChipSum(FixedOrder("ascending"), from_zero))
    if is_by_server(turn, chip):
        width = ranks_in_a_server(machine, turn.ranks)
        return replace(turn, chip_sum=ChipSum(FixedOrder("halving", width)))
    return cut_by(turn, chip.byte_cut, machine)


def as_ruled(turn: Collective, rule: AutoRule, machine: Machine) -> Collective:
    """Give a sum the slices and the order of a rule."""
    if not (rule.order and turn.contract.reduces):
        return cut_by(turn, rule.slices, machine)
    order = FixedOrder(rule.order, ranks_in_a_server(machine, turn.ranks))
    turn = replace(turn, chip_sum=ChipSum(order))
    return turn.cut_by(rule.slices, _window(machine)) if rule.slices else turn


def cut_by(turn: Collective, rule: str | None, machine: Machine) -> Collective:
    """Apply a rule of BYTE_CUTS with the machine's window. A fixed order needs none."""
    return turn.cut_by(rule, _window(machine)) if rule and not turn.deterministic else turn


def _window(machine: Machine) -> int:
    return int(machine.window_mib * 2**20)


def is_chips(algorithm: Algorithm, chip: Chip | None) -> bool:
    """Tell whether an algorithm is a chip's own."""
    return chip is not None and algorithm is parse_algorithm(chip.algorithm)


def has_native_partials(turn: Collective, machine: Machine) -> bool:
    """Tell whether partial sums are in the payload's format, or in float32 on a chip with a CCU."""
    has_ccu = (chip := chip_of(machine)) is not None and chip.ccu_ranks > 0
    wide = has_ccu and turn.partials == (FLOAT32,) and not isinstance(turn.payload, Format)
    return turn.partials == (turn.payload,) or wide


def turn_facts(turn: Collective) -> dict[str, str | int]:
    """Describe a collective's algorithm and the formats of its sums, as a machine's tables do."""
    facts: dict[str, str | int] = {"algorithm": turn.algorithm.name}
    facts["deterministic"] = str(turn.deterministic).lower()
    if turn.contract.reduces:
        partials = ",".join(map(wire_name, turn.partials))
        facts["partial_format"] = SAME if turn.partials == (turn.sent,) else partials
    if turn.contract.regathers:
        usual = turn.out if isinstance(turn.payload, Format) else turn.payload
        facts["gather_format"] = PLAIN if turn.gather == usual else wire_name(turn.gather)
    return facts


def wire_name(encoding: Encoding) -> str:
    """Name an encoding by its byte layout, which is all that the vendor's operators see."""
    if isinstance(encoding, Format) and not isinstance(encoding, Codec):
        return Format(encoding.element, encoding.scale, encoding.group).name
    return str(encoding)
