"""Fills the tiling structures for a fused operator on a machine."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from mc2emu._arguments import whole_number
from mc2emu._limits import check_size, rank_count
from mc2emu._operators import FUSED, operator_named
from mc2emu.algorithms._algorithm import require_offered
from mc2emu.algorithms._builtin import is_auto
from mc2emu.formats._dtypes import BFLOAT16
from mc2emu.formats._format import EncodingLike
from mc2emu.formats._layout import ceil_div, round_up
from mc2emu.fused._call import Fused
from mc2emu.machines._auto import fused_algorithm, with_places
from mc2emu.machines._device import fused_on, wants_vendor_cut
from mc2emu.machines._files import MachineLike, parse_machine
from mc2emu.machines._machine import Machine
from mc2emu.npu._operands import accumulation_of, check_operand_kinds, is_transposed, operand_kind
from mc2emu.npu._rms_norm import parse_epsilon
from mc2emu.tiling._structs import (
    MC2HcommCfg,
    MC2MatmulV3TilingData,
    Mc2Msg,
    MC2ServerCfg,
    RCSTiling,
    TileInfo,
    TileL2Tiling,
)
from mc2emu.tiling._turns import data_type_of, element_bytes
from mc2emu.timing._blocks import l2_tiling, matmul_tiling, tail_splits
from mc2emu.timing._search import best_cut

# The algorithms that an algConfig string can name.
_CONFIGURABLE = ("fullmesh", "doublering")
# The comm formats that the NPU has a mode for.
_DYNAMIC_FP8 = ("fp8_e4m3", "fp8_e5m2")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The tiling of a fused operator. Pass `msg` to the operator to run it with this tiling.

    `l2_tiling`, `tile_info` and `matmul_tiling` are those of a main turn.
    """

    op: str
    machine: Machine
    msg: Mc2Msg
    tiling: RCSTiling
    server_cfg: MC2ServerCfg
    hcomm_cfg: MC2HcommCfg
    l2_tiling: TileL2Tiling
    tail_l2_tiling: TileL2Tiling | None
    tile_info: TileInfo
    matmul_tiling: MC2MatmulV3TilingData
    _call: Fused | None = field(default=None, repr=False, compare=False)


def plan(
    op: str,
    *,
    m: int,
    k: int,
    n: int,
    ranks: int,
    dtype: EncodingLike,
    b_dtype: EncodingLike | None = None,
    machine: MachineLike = "atlas-a2",
    places: Iterable[int] | None = None,
    **options: Any,
) -> Plan:
    """Tile a fused operator for one rank's (m, k) @ (k, n), with the operator's own options.

    `dtype` is a's dtype or format, and `b_dtype` is b's if it differs. For an option that is a
    tensor, only its presence and dtype matter. Without `tile_m` or `msg`, the plan has the turns
    with the least predicted time, which may differ from the operator's default. `tile_m="vendor"`
    takes the turns and every other default from the machine, and `algorithm="auto"` takes its
    algorithm. `places` is as for predict_collective.

    >>> p = plan("matmul_all_reduce", m=1000, k=512, n=256, ranks=8, dtype="bf16", tile_m=384)
    >>> p.msg.turn_num, p.msg.tail_num, p.msg.send_cnt, p.tiling.tail_m
    (3, 1, 98304, 232)
    """
    operator_named(op, FUSED, options)
    m, k, n = whole_number(m, "m", 0), whole_number(k, "k", 0), whole_number(n, "n", 0)
    ranks = whole_number(ranks, "ranks", 1)
    machine = with_places(parse_machine(machine), places)
    a = operand_kind(dtype, "dtype")
    b = a if b_dtype is None else operand_kind(b_dtype, "b_dtype")
    check_operand_kinds(a, b, k, options)
    # These change no field, but a call that the operator would refuse gets no plan.
    accumulation_of(a, b, options)
    if options.get("epsilon") is not None:
        parse_epsilon(options["epsilon"])
    if is_auto(options.get("algorithm")):
        options["algorithm"] = fused_algorithm(machine, op, ranks, (m, k, n), (a, b), options)
    device = machine if wants_vendor_cut(options) else None
    call = fused_on(device, op, ranks, (m, k, n), (a, b), options)
    require_offered(call.turn.algorithm, call.turn.op)
    if options.get("tile_m") is None and options.get("msg") is None:
        check_predictable(call)
        call = replace(call, cut=best_cut(call, machine))

    problem, cut, msg = call.problem, call.cut, options.get("msg") or call.msg()
    sizes = element_bytes(a), element_bytes(b), call.out.itemsize
    splits = tail_splits(problem, cut.tile_m or cut.tail_m, machine)
    return Plan(
        op=op,
        machine=machine,
        msg=msg,
        tiling=_rcs_tiling(call, msg, machine, options),
        server_cfg=MC2ServerCfg(
            version=2,
            debug_mode=msg.debug_mode,
            send_arg_index=msg.send_arg_index,
            recv_arg_index=msg.recv_arg_index,
            comm_out_arg_index=msg.comm_out_arg_index,
        ),
        hcomm_cfg=_hcomm_cfg(call, msg),
        l2_tiling=l2_tiling(problem, cut.tile_m, sizes, machine),
        tail_l2_tiling=l2_tiling(problem, cut.tail_m, sizes, machine) if cut.tails else None,
        tile_info=splits,
        matmul_tiling=matmul_tiling(splits, machine),
        _call=call,
    )


def call_of(plan: Plan) -> Fused:
    """Return a plan's call, with the turns in `plan.msg`, which the user may have edited."""
    if not isinstance(plan, Plan) or plan._call is None:
        raise TypeError(f"plan must be what mc2emu.plan returns, got {type(plan).__name__}")
    call = plan._call
    check_predictable(call)
    if plan.msg.comm_alg != call.comm_alg:
        raise ValueError(
            f"plan.msg.comm_alg is {plan.msg.comm_alg}, but the plan was made for comm_alg "
            f"{call.comm_alg}; make a new plan with mc2emu.plan(..., msg=plan.msg)"
        )
    return call.following(plan.msg)


def check_predictable(call: Fused) -> None:
    """Raise if a call is beyond the predictor's limits."""
    problem = call.problem
    rank_count(problem.ranks)
    for shape in (problem.m, problem.k), (problem.k, problem.n), (problem.m, problem.n):
        check_size(*shape)


def _hcomm_cfg(call: Fused, msg: Mc2Msg) -> MC2HcommCfg:
    collective, name = call.problem.contract.name, call.turn.algorithm.name
    config = f"{collective.title().replace('_', '')}=level0:{name}"
    return MC2HcommCfg(
        skip_local_rank_copy=call.sends_a and not call.keeps_gathered,
        skip_buffer_window_copy=2 * (msg.use_buffer_type == 2),
        step_size=msg.step_size,
        alg_config=config if name in _CONFIGURABLE else "",
        op_type=msg.comm_type,
        reduce_type=msg.reduce_op,
        src_data_type=msg.data_type,
        dst_data_type=msg.data_type,
    )


def _rcs_tiling(call: Fused, msg: Mc2Msg, machine: Machine, options: dict[str, Any]) -> RCSTiling:
    problem, cut = call.problem, call.cut
    ranks, m, k, n = problem.ranks, problem.m, problem.k, problem.n
    size = element_bytes(problem.elements)
    reduces, gathers = problem.contract.regathers, problem.sends_a
    keeps = call.keeps_gathered
    dynamic = reduces and str(call.turn.payload) in _DYNAMIC_FP8
    low_bit_row = n if call.static_int8 else 4 * (n + ceil_div(n, 128)) * dynamic
    bias = options.get("bias")
    widens_bias = bias is not None and (gathers or getattr(bias, "dtype", None) == BFLOAT16)
    return RCSTiling(
        rank_dim=ranks,
        commtype=msg.comm_type,
        subtype=msg.reduce_op,
        tile_cnt=cut.tiles,
        tail_m=cut.tail_m,
        tail_cnt=cut.tails,
        bias_len=4 * round_up(n, 256) * widens_bias,
        is_add=options.get("x3") is not None,
        rank_m=m,
        rank_n=n,
        rank_k=k,
        is_transpose_b=is_transposed(call.b, options),
        storage_gather=keeps,
        nd2nz_work_len=0 if reduces else round_up(k, 256 // size) * round_up(n, 256 // size) * size,
        c_to_float_len=0 if reduces or gathers else round_up(m * n * size, 512),
        gather_len=ranks * round_up(m * k * size, 512) if gathers and not keeps else 0,
        aic_core_num=machine.cube_cores,
        is_input_comm_quant_scale=1 if call.static_int8 else 2 * dynamic,
        data_type=data_type_of(call.a),
        comm_int8_work_space=cut.padded_rows(ranks) * low_bit_row,
    )
