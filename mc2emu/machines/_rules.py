"""Check whether the real operator would accept a call.

Each function returns or yields the reasons for a refusal, and nothing if the call is accepted.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from mc2emu._operators import AnyCall
from mc2emu.algorithms._builtin import levels_of
from mc2emu.collectives._collective import Collective
from mc2emu.formats._dtypes import FLOAT32
from mc2emu.formats._format import Format, distinct_name, element_dtype_name
from mc2emu.formats._layout import byte_ranges, ceil_div, element_size, round_up, whole
from mc2emu.fused._add_rms_norm import MatmulReduceNorm
from mc2emu.fused._call import Fused
from mc2emu.fused._gather_matmul import GatherMatmul
from mc2emu.machines._auto import matching_rules
from mc2emu.machines._chips import Chip, chip_of
from mc2emu.machines._facts import call_facts
from mc2emu.machines._machine import Machine
from mc2emu.machines._moe_rules import moe_rules
from mc2emu.machines._scope import either_of
from mc2emu.machines._servers import across_servers, ranks_in_a_server
from mc2emu.moe._grouped import GroupedCall
from mc2emu.moe._tokens import TokenCall
from mc2emu.npu._operands import is_integer

_LONGEST_QUANTIZED = 65535
_MOST_MM_COLUMNS = 12288


def refusals(call: AnyCall, machine: Machine) -> tuple[str, ...]:
    """Return the reasons why the machine's own operator would refuse a call."""
    if machine.accepts is None:
        return ()
    own = call_facts(call, machine)
    scope = next((scope for scope in machine.accepts if scope.op == own.op), None)
    if scope is None:
        return (f"{machine.name} has no {own.op}",)
    if isinstance(call, Collective) and (width := ranks_in_a_server(machine, call.ranks)):
        levels = levels_of(call.algorithm)
        if levels and levels.ranks_per_server == width:
            own = own._replace(facts={**own.facts, "algorithm": levels.within.name})
        elif not any(scope.misses(own)) and _needs_two_levels(call, machine):
            return (f"{own.op} has two levels across servers, not {call.algorithm.name}",)
    limits = [f"takes {name} {inside}, not {value}" for name, value, inside in scope.misses(own)]
    return tuple(f"{own.op} {reason}" for reason in limits or _rules(call, machine))


def _needs_two_levels(call: Collective, machine: Machine) -> bool:
    named = (rule.algorithm for rule in matching_rules(call, machine))
    return across_servers(call, machine) != call.algorithm and call.algorithm.name not in named


def _rules(call: AnyCall, machine: Machine) -> Iterator[str]:
    if isinstance(call, Fused):
        yield from _fused_rules(call, machine)
    elif isinstance(call, Collective):
        yield from _collective_rules(call, machine)
    elif isinstance(call, TokenCall) and (chip := chip_of(machine)):
        yield from moe_rules(call, machine, chip)
    elif isinstance(call, GroupedCall) and call.mm and call.mm[1] > _MOST_MM_COLUMNS:
        yield f"takes an mm_x of at most {_MOST_MM_COLUMNS:,} columns, not {call.mm[1]:,}"


def _is_native_partial(call: Collective, machine: Machine) -> bool:
    """Tell whether partial sums are in the payload's format, or in float32 on a chip with a CCU."""
    has_ccu = (chip := chip_of(machine)) is not None and chip.ccu_ranks > 0
    wide = has_ccu and call.partials == (FLOAT32,) and call.unit == 1
    return call.partials == (call.payload,) or wide


def _collective_rules(call: Collective, machine: Machine) -> Iterator[str]:
    """Check the rules that apply on every machine that has the collective."""
    if not call.contract.reduces:
        return
    if not _is_native_partial(call, machine):
        yield "has no partial_format"
    if call.gather != call.out:
        yield "has no gather_format"
    if not isinstance(call.payload, Format):
        if call.out != call.payload:
            yield "cannot give an out_dtype other than its input's dtype"
        return
    rows = whole(call.shape).stop // max(call.shape[-1], 1)
    if len(call.shape) not in (2, 3) or not rows or rows % call.ranks:
        yield f"takes 2 or 3 axes, with a multiple of {call.ranks} rows"
    # Calls alternate between two halves of the window, each with 1 MiB of flags.
    size = sum(round_up(stop, 512) for _, stop in byte_ranges(call.payload, whole(call.shape)))
    if size > (room := machine.window_mib / 2 - 1) * 2**20:
        yield f"takes at most {room:g} MiB with a window of {machine.window_mib:g} (HCCL_BUFFSIZE)"
    if call.deterministic:
        yield "has no deterministic order"


def _fused_rules(call: Fused, machine: Machine) -> Iterator[str]:
    turn = call.turn
    if call.static_int8:
        if distinct_name(call.a) != "int8":
            yield "sends static int8 only with int8 operands"
    elif not _is_native_partial(turn, machine):
        yield "has no partial_format"
    elif turn.contract.regathers and turn.gather != turn.payload:
        yield "cannot gather in a format other than that of its sums"
    quantizes = isinstance(turn.payload, Format) and turn.payload != call.problem.elements
    if quantizes and element_dtype_name(call.a) != (wanted := element_dtype_name(turn.payload)):
        yield f"sends {turn.payload} only with {wanted} operands"
    yield from _operand_rules(call)
    if chip := chip_of(machine):
        yield from _chip_rules(call, chip)


def _chip_rules(call: Fused, chip: Chip) -> Iterator[str]:
    problem, aiv = call.problem, call.comm_mode == "aiv"
    if call.comm_mode not in (None, *chip.comm_modes):
        yield f"has no comm_mode {call.comm_mode!r}"
    elif aiv and isinstance(call, GatherMatmul) and not call.keeps_gathered:
        yield "always returns the gathered rows under comm_mode 'aiv'"
    rows = 1 if isinstance(call, MatmulReduceNorm) else problem.m
    needs_elements = not chip.reduces_empty if problem.contract.regathers else aiv
    if needs_elements and not rows * problem.k * problem.n:
        yield "may not be empty in m, k or n"


def block_quantizer_refusals(
    source: str, kind: str, block: tuple[int, int], machine: Machine
) -> Iterator[str]:
    """Check quantizing blocks of shape `block` from the dtype `source` to the dtype `kind`."""
    if chip := chip_of(machine):
        if source not in chip.block_inputs:
            yield f"x must be {either_of(chip.block_inputs)}, got {source}"
        if kind not in chip.block_outputs:
            yield f"dst_type must be {either_of(chip.block_outputs)}, got {kind}"
        if block[0] not in chip.block_heights or block[1] not in chip.block_widths:
            heights, widths = either_of(chip.block_heights), either_of(chip.block_widths)
            yield f"row_block_size must be {heights} and col_block_size {widths}, got {block}"


def int4_refusals(held_in: str, along_k: bool, machine: Machine) -> Iterator[str]:
    """Check int4 weights that are packed two to a byte in a tensor of dtype `held_in`."""
    if (chip := chip_of(machine)) and chip.int4_in_int8_along_n:
        if held_in != "int8":
            yield f"int4 weights must be held in int8, not {held_in}"
        if along_k:
            yield "int4 weights must be packed along n, so x2 may not be transposed"


def mx_refusals(what: str, machine: Machine) -> Iterator[str]:
    """Check a feature, named `what`, that only chips with the MX formats have."""
    if (chip := chip_of(machine)) and not chip.has_mx:
        yield f"{machine.name} has no {what}"


def barrier_refusals(machine: Machine) -> Iterator[str]:
    """Check that the chip has the barrier for expert parallelism."""
    if (chip := chip_of(machine)) and not chip.has_barrier:
        yield f"{machine.name} has no distribute_barrier"


def quant_mm_refusals(ranks: int, machine: Machine) -> Iterator[str]:
    """Check the number of ranks of the low-bit gather and scatter matmuls."""
    if (chip := chip_of(machine)) and ranks > chip.quant_mm_ranks:
        yield f"world_size may be at most {chip.quant_mm_ranks}, got {ranks}"


def all_to_all_bias_refusals(operands: str, bias: str | None, machine: Machine) -> Iterator[str]:
    """Check the bias dtype of matmul_all_to_all or all_to_all_matmul."""
    wanted = "float32" if operands == "bfloat16" else operands
    if (chip := chip_of(machine)) and not chip.any_bias and bias not in (None, wanted):
        yield f"bias must be {wanted} with {operands} operands, got {bias}"


def _operand_rules(call: Fused) -> Iterator[str]:
    a, b, problem = distinct_name(call.a), distinct_name(call.b), call.problem
    wide, reduces = element_size(call.a) >= 2, problem.contract.regathers
    weight_only = wide and reduces and is_integer(call.b)
    # e4m3 may be multiplied by e5m2, and e2m1 by e1m2.
    if not weight_only and re.sub(r"_e\dm\d(fn)?", "", a) != re.sub(r"_e\dm\d(fn)?", "", b):
        yield f"does not multiply {a} by {b}"
    if call.out != call.a if wide else a == "int8" and call.out == FLOAT32:
        yield f"gives no {call.out} from {a} operands"
    if element_size(call.b) < 2 and reduces:
        n = 0 if a == "int8" and call.transposed else problem.n
        if max(problem.k, n) > _LONGEST_QUANTIZED:
            yield f"takes k and n up to {_LONGEST_QUANTIZED:,} with quantized operands"
    if a.startswith("mx") and ceil_div(problem.k, 32) % 2:
        yield "takes an even number of MX groups along k"
