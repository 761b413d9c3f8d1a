"""Bind a call with a machine's defaults: its algorithm, order of summation, rounding and cut.

A chip's order and rounding apply only under its own algorithm. Under another algorithm, and for a
quantized sum that the chip does not have, mc2emu's defaults apply.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mc2emu._operators import SUMS, bind_collective, bind_fused, vendor_name, work_of
from mc2emu.algorithms._builtin import BUILTIN, parse_algorithm
from mc2emu.collectives._collective import ChipSum, Collective
from mc2emu.formats._dtypes import FLOAT32
from mc2emu.formats._format import Encoding, Format
from mc2emu.formats._layout import element_size
from mc2emu.fused._call import MKN, VENDOR, Fused, Kinds
from mc2emu.machines._chips import Chip, chip_of, known_chip
from mc2emu.machines._machine import Machine
from mc2emu.machines._servers import across_servers
from mc2emu.machines.cutter._cut import vendor_cut
from mc2emu.machines.cutter._input import HostInput, Phase
from mc2emu.moe._call import ChipTraits, Routed, RoutedWork
from mc2emu.moe._workload import RoutedLoad
from mc2emu.tiling._structs import Mc2Msg
from mc2emu.tiling._turns import Cut, even_cut

_Options = Mapping[str, Any]


def collective_on(
    machine: Machine | None,
    op: str,
    ranks: int,
    shape: tuple[int, ...],
    payload: Encoding,
    scale_rule: str,
    options: _Options,
) -> Collective:
    """Bind a collective with a machine's defaults, or with mc2emu's if `machine` is None."""
    call = bind_collective(op, ranks, shape, payload, scale_rule, options)
    if machine is None:
        return call
    chip = chip_of(machine)
    if options.get("algorithm") is None:
        name = _chip_algorithm(call, chip) if chip else None
        is_vendors = chip and chip.has_mx and vendor_name(call) != op
        if is_vendors and options.get("gather_format") is None:
            name = SUMS[vendor_name(call)].vendor_algorithm
        call = replace(call, algorithm=parse_algorithm(name))
        call = replace(call, algorithm=across_servers(call, machine))
    return _with_chip_sum(call, machine, options, ranks <= chip.ccu_ranks) if chip else call


def fused_on(
    machine: Machine | None, op: str, ranks: int, shape: MKN, kinds: Kinds, options: _Options
) -> Fused:
    """Bind a fused operator with a machine's defaults, or with mc2emu's if `machine` is None.

    The default cut is the vendor's where its rules are known, and otherwise an even cut.
    """
    if machine is None:
        return bind_fused(op, ranks, shape, kinds, options)
    chip, msg, asked = known_chip(machine), options.get("msg"), wants_vendor_cut(options)
    options = {**options, "tile_m": None} if asked else options
    call = bind_fused(op, ranks, shape, kinds, {**options, "msg": None})
    # These kernels move the data themselves, in a way that is not published.
    own_kernel = call.comm_mode == "aiv" or (
        "aiv" in chip.comm_modes and element_size(call.a) < 2 and not call.turn.contract.regathers
    )
    if options.get("algorithm") is None and not own_kernel and not getattr(msg, "comm_alg", 0):
        options = {**options, "algorithm": _chip_algorithm(call.turn, chip)}
    call = bind_fused(op, ranks, shape, kinds, _with_corrected_comm_alg(options, call, chip))
    if not own_kernel:
        call = replace(call, turn=_fused_sum(call, machine, options))
    call = replace(call, vector_cores=2 * machine.cube_cores)

    whole_rings = call.turn.algorithm.name == chip.algorithm
    if msg is not None:  # a single row fits both kinds of double-ring message
        return call.with_cut(call.cut, whole_rings).following(msg)
    known = options.get("tile_m") is None and knows_cut(call, machine)
    if asked or (known and (whole_rings or not call.problem.on_two_rings)):
        return with_vendor_cut(call, machine)
    call = call.with_cut(call.cut, whole_rings)
    return replace(call, cut=even_cut(call.problem, options.get("tile_m")))


def routed_on(
    machine: Machine | None, op: str, rank: int, ranks: int, arguments: _Options
) -> RoutedWork:
    """Check a rank's arguments for an expert-parallel operator, with a machine's kernels."""
    work, chip = work_of(op), machine and known_chip(machine)
    traits = ChipTraits(chip.has_mx, chip.sums_by_slot) if chip else ChipTraits()
    return work(
        op, rank, ranks, {name: x for name, x in arguments.items() if x is not None}, traits
    )


def sampled_call(machine: Machine | None, op: str, load: RoutedLoad, options: _Options) -> Routed:
    """Return an expert-parallel operator's call for a workload, with its jobs."""
    kind = work_of(op, options)
    works = [
        routed_on(machine, op, rank, load.ranks, {**kind.sample(load, rank, load.blank), **options})
        for rank in range(load.ranks)
    ]
    return works[0].route([work.table for work in works])


def wants_vendor_cut(options: _Options) -> bool:
    """Tell whether tile_m asks for the vendor's cut."""
    asked = isinstance(tile_m := options.get("tile_m"), str) and tile_m.lower() == VENDOR
    if asked and options.get("msg") is not None:
        raise ValueError("msg decides the turns, so it cannot go with tile_m")
    return asked


def knows_cut(call: Fused, machine: Machine) -> bool:
    """Tell whether the vendor's tiling rules are known for a call."""
    known = chip_of(machine) is not None and _cutter_has_collective(call)
    return known and not any(_host_input(call, machine).uncovered())


def with_vendor_cut(call: Fused, machine: Machine) -> Fused:
    """Return a call with the vendor's cut, or raise if its tiling rules are not known."""
    if not _cutter_has_collective(call):
        raise ValueError(f"the vendor's cut of {call.op} is not known; give tile_m a number")
    return call.with_cut(Cut(*vendor_cut(_host_input(call, machine))), whole_rings=True)


def _cutter_has_collective(call: Fused) -> bool:
    return any(phase.value == call.problem.contract.name for phase in Phase)


def _chip_algorithm(call: Collective, chip: Chip) -> str | None:
    """Name the chip's algorithm if it supports the call and is not already the call's."""
    own = BUILTIN[chip.algorithm]
    fits = call.op in own.ops and not (call.contract.reduces and call.unit > 1)
    return own.name if fits and not call.deterministic and own is not call.algorithm else None


def _with_corrected_comm_alg(options: _Options, call: Fused, chip: Chip) -> _Options:
    """Correct a message's comm_alg: Atlas A3's host writes fullmesh but runs the double ring."""
    msg, algorithm = options.get("msg"), call.turn.algorithm
    if isinstance(msg, Mc2Msg) and msg.comm_alg == 1 and algorithm.name == chip.algorithm:
        return {**options, "msg": replace(msg, comm_alg=algorithm.comm_alg or 0)}
    return options


def _fused_sum(call: Fused, machine: Machine, options: _Options) -> Collective:
    """Set how a turn is summed: by the Ascend 950's own kernel where it does so, else by HCCL."""
    chip, turn, ccu = known_chip(machine), call.turn, call.comm_mode == "ccu"
    if call.static_int8:  # integer sums are exact in any order
        return turn
    if isinstance(turn.payload, Format):
        ascends = chip.has_mx and turn.contract.regathers and turn.algorithm is BUILTIN["fullmesh"]
        return replace(turn, chip_sum=ChipSum("ascending")) if ascends else turn
    if turn.contract.regathers:
        large_k = ccu and turn.ranks == 8 and element_size(call.b) < 2 and call.problem.k >= 4608
        own = turn.ranks in chip.own_sum_ranks and not large_k
    else:
        own = ccu and "ccu" in chip.comm_modes
    return _with_chip_sum(
        turn, machine, options, own or (ccu and turn.ranks <= chip.ccu_ranks), own
    )


def _with_chip_sum(
    call: Collective, machine: Machine, options: _Options, in_float32: bool, from_zero: bool = False
) -> Collective:
    """Give a plain sum the chip's order, rounding and cut."""
    chip, plain = known_chip(machine), not isinstance(call.payload, Format)
    if not (call.contract.reduces and plain and call.algorithm is BUILTIN[chip.algorithm]):
        return call
    if in_float32:
        partial = FLOAT32 if options.get("partial_format") is None else call.partial
        return replace(call, partial=partial, chip_sum=ChipSum("ascending", from_zero))
    if chip.byte_cut and not call.deterministic:
        return call.cut_by(chip.byte_cut, int(machine.window_mib * 2**20))
    return call


def _host_input(call: Fused, machine: Machine) -> HostInput:
    problem, turn = call.problem, call.turn
    return HostInput(
        machine=machine,
        op=call.op,
        phase=Phase(problem.contract.name),
        ranks=problem.ranks,
        m=problem.m,
        k=problem.k,
        n=problem.n,
        a=call.a,
        b=call.b,
        out=call.out,
        comm_format=turn.payload if call.converts and turn.payload != problem.elements else None,
        static_int8=call.static_int8,
        deterministic=turn.deterministic,
        comm_mode=call.comm_mode,
    )
