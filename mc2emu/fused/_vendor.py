"""What the vendor's fused operators choose, and what they refuse on every chip."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from mc2emu._arguments import either_of
from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.algorithms._builtin import parse_algorithm
from mc2emu.algorithms._orders import FixedOrder
from mc2emu.calls import _hccl
from mc2emu.calls._call import Rule
from mc2emu.collectives._collective import ChipSum, Collective
from mc2emu.formats._dtypes import FLOAT32
from mc2emu.formats._format import Format, distinct_name, element_dtype_name
from mc2emu.formats._layout import ceil_div, element_size
from mc2emu.machines._chips import A950, Chip
from mc2emu.machines._machine import accepted
from mc2emu.machines._scope import WINDOW, CallFacts
from mc2emu.machines.cutter._cut import UnknownCutError, vendor_cut
from mc2emu.machines.cutter._input import HostInput, Phase
from mc2emu.npu._operands import is_integer
from mc2emu.tiling._turns import Cut

if TYPE_CHECKING:
    from mc2emu.fused._call import Fused

_LONGEST_QUANTIZED = 65535
_AIV_RANKS = 2, 4, 8
_AIV_WINDOW_MIB = 200


def algorithm_of(call: Fused) -> Algorithm | None:
    """Return the algorithm that a machine chooses for a call, unless the call has it already."""
    turn, machine = call.turn, call.machine
    if rule := _hccl.ruling(call):
        algorithm = parse_algorithm(rule.algorithm)
    else:
        algorithm = _hccl.chip_algorithm(
            turn, None if _moves_data_itself(call) else call.request.target.chip
        )
    scope = accepted(machine, call.op)
    if scope is None or any(scope.misses(CallFacts(call.op, {"ranks": call.ranks}))):
        # Where the vendor has no fused kernel, a matmul is followed by HCCL's collective.
        algorithm = _hccl.across_servers(turn, algorithm, machine)
    return None if algorithm is turn.algorithm else algorithm


def summed(call: Fused) -> Collective:
    """Set how a turn is summed: by the Ascend 950's own kernel where it does so, else by HCCL."""
    chip, turn, ccu = call.request.target.chip, call.turn, call.comm_mode == "ccu"
    if not chip or _moves_data_itself(call) or call.static_int8:  # integers add in any order
        return turn
    if isinstance(turn.payload, Format):
        ascends = chip.has_mx and turn.contract.regathers and _hccl.is_chips(turn.algorithm, chip)
        return replace(turn, chip_sum=ChipSum(FixedOrder("ascending"))) if ascends else turn
    if turn.contract.regathers:
        narrow = element_size(call.matmul.b) < 2
        large_k = ccu and turn.ranks == 8 and narrow and call.problem.k >= 4608
        in_kernel = turn.ranks in chip.own_sum_ranks and not large_k
    else:
        in_kernel = ccu and "ccu" in chip.comm_modes
    in_float32 = in_kernel or (ccu and turn.ranks <= chip.ccu_ranks)
    return _hccl.with_chip_sum(turn, call.request, in_float32, from_zero=in_kernel)


def cut_of(call: Fused) -> Cut:
    """Return the vendor's cut, or raise UnknownCutError."""
    problem, turn, matmul = call.problem, call.turn, call.matmul
    if not (phases := [phase for phase in Phase if phase.value == problem.contract.name]):
        raise UnknownCutError(call.op)
    host = HostInput(
        machine=call.machine,
        op=call.op,
        phase=phases[0],
        ranks=problem.ranks,
        m=problem.m,
        k=problem.k,
        n=problem.n,
        a=matmul.a,
        b=matmul.b,
        out=call.out,
        comm_format=turn.payload if call.converts and turn.payload != problem.elements else None,
        static_int8=call.static_int8,
        deterministic=bool(turn.deterministic),
        comm_mode=call.comm_mode,
    )
    return Cut(*vendor_cut(host))


def rules_of(call: Fused, chip: Chip | None) -> Iterator[Rule]:
    """Yield the rules on formats and operands that a call breaks."""
    turn, problem, matmul = call.turn, call.problem, call.matmul
    a, b = distinct_name(matmul.a), distinct_name(matmul.b)
    if call.static_int8:
        if a != "int8":
            yield "comm_quant_scale_1", "sends static int8 only with int8 operands"
    elif not _hccl.has_native_partials(turn, call.machine):
        yield "partial_format", "has no partial_format"
    elif turn.contract.regathers and turn.gather != turn.payload:
        yield "gather_format", "cannot gather in a format other than that of its sums"
    quantizes = isinstance(turn.payload, Format) and turn.payload != problem.elements
    if quantizes and element_dtype_name(matmul.a) != (wanted := element_dtype_name(turn.payload)):
        yield "comm_format", f"sends {turn.payload} only with {wanted} operands"
    wide, reduces = element_size(matmul.a) >= 2, problem.contract.regathers
    weight_only = wide and reduces and b in (chip or A950).weights
    # e4m3 may be multiplied by e5m2, and e2m1 by e1m2.
    if not weight_only and re.sub(r"_e\dm\d(fn)?", "", a) != re.sub(r"_e\dm\d(fn)?", "", b):
        yield "b", f"does not multiply {a} by {b}"
    if call.out != matmul.a if wide else a == "int8" and call.out == FLOAT32:
        yield "out_dtype", f"gives no {call.out} from {a} operands"
    if element_size(matmul.b) < 2 and reduces:
        n = 0 if a == "int8" and matmul.transposed else problem.n
        if max(problem.k, n) > _LONGEST_QUANTIZED:
            yield "b", f"takes k and n up to {_LONGEST_QUANTIZED:,} with quantized operands"
    if reduces and a.startswith("mxfp4") and ceil_div(problem.k, 32) % 2:
        yield "a", "takes an even number of MX groups along k with 4-bit operands"
    if weight_only:
        yield from _antiquant_rules(call, chip)


def aiv_rules(call: Fused) -> Iterator[Rule]:
    """Yield the rules of the kernels that move their data with the vector cores."""
    if call.ranks not in _AIV_RANKS:
        yield "ranks", f"takes ranks {either_of(_AIV_RANKS)} under comm_mode 'aiv'", call.ranks
    if (window := call.machine.window_mib) < _AIV_WINDOW_MIB:
        rule = f"needs {WINDOW}={_AIV_WINDOW_MIB} (MiB) or more under comm_mode 'aiv'"
        yield WINDOW, rule, f"{window:g}"


def _antiquant_rules(call: Fused, chip: Chip | None) -> Iterator[Rule]:
    arguments, (_, k, n, _, _, b, *_) = call.request.arguments, call.matmul
    grouped, scale = arguments.get("antiquant_group_size"), arguments.get("antiquant_scale")
    if not is_integer(b):
        if grouped or "antiquant_offset" in arguments or (scale and math.prod(scale.shape) != n):
            yield "antiquant_scale", "takes 8-bit float weights only with a scale for each column"
    elif grouped and chip and chip.group_bytes:
        step = chip.group_bytes * (2 if distinct_name(b) == "int4" else 1)
        if k % step or n % step:
            rule = f"takes k and n in steps of {step} with groups of {b} weights"
            yield "antiquant_group_size", rule, f"{k:,} and {n:,}"


def _moves_data_itself(call: Fused) -> bool:
    """Tell whether the kernel does without HCCL, in a way that is not published."""
    chip = call.request.target.chip
    return call.comm_mode == "aiv" or (chip is not None and call.runs_in_aiv(chip))
