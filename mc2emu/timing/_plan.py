"""Fills the tiling structures for a fused operator on a machine."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, cast

from mc2emu._arguments import check_given, one_of
from mc2emu._operators import FUSED
from mc2emu.algorithms._algorithm import require_offered
from mc2emu.calls._call import Call
from mc2emu.formats._dtypes import BFLOAT16
from mc2emu.formats._format import EncodingLike
from mc2emu.formats._layout import ceil_div, round_up
from mc2emu.fused._call import Fused
from mc2emu.machines._files import MachineLike
from mc2emu.machines._machine import Machine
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
from mc2emu.timing._search import with_best_cut

# The algorithms that an algConfig string can name, by their comm_alg.
_CONFIGURABLE = {1: "fullmesh", 2: "doublering"}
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
    _call: Fused | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        msg, tiling, call = self.msg, self.tiling, self._call
        counts = "turn_num", "tail_num", "send_cnt", "recv_cnt", "comm_alg"
        lines = [
            f"Plan: {self.op} on {tiling.rank_dim} ranks of {self.machine.name}, "
            f"m {tiling.rank_m}, k {tiling.rank_k}, n {tiling.rank_n}",
            "msg: " + ", ".join(f"{name} {getattr(msg, name)}" for name in counts),
        ]
        if call:
            how = f"{call.matmul}, {call.turn.algorithm.name}, sent as {call.turn.payload}"
            lines.insert(
                1, f"{how}; planned as {call.cut}" + " on each ring" * call.problem.two_way
            )
        return "\n  ".join(lines)


def plan(
    op: str,
    *,
    m: int,
    k: int,
    n: int,
    ranks: int,
    dtype: EncodingLike,
    b_dtype: EncodingLike | None = None,
    machine: MachineLike | None = None,
    places: Iterable[int] | None = None,
    **options: Any,
) -> Plan:
    """Tile a fused operator for one rank's (m, k) @ (k, n), with the operator's own options.

    `dtype` is a's dtype or format, and `b_dtype` is b's if it differs. For an option that is a
    tensor, only its presence and dtype matter. Without `tile_m` or `msg`, the plan has the turns
    with the least predicted time, which may differ from the operator's default. `machine` and
    `places` are as for predict_collective.

    >>> p = plan("matmul_all_reduce", m=1000, k=512, n=256, ranks=8, dtype="bf16", tile_m=384)
    >>> p.msg.turn_num, p.msg.tail_num, p.msg.send_cnt, p.tiling.tail_m
    (3, 1, 98304, 232)
    """
    operator = FUSED[one_of(op, "op", FUSED)].check_options(options)
    check_given(m=m, k=k, n=n, ranks=ranks, dtype=dtype)
    sizes = {"m": m, "k": k, "n": n, "dtype": dtype, "b_dtype": b_dtype}
    workload = operator.workload.of(operator, ranks, sizes)
    return plan_of(workload.bound(options, machine, places))


def plan_of(bound: Call) -> Plan:
    """Plan a fused call. It gets the fastest cut, unless its arguments give one."""
    options, machine = bound.request.arguments, bound.machine
    call = cast(Fused, bound) if options.keys() & {"tile_m", "msg"} else with_best_cut(bound)
    require_offered(call.turn.algorithm, call.turn.op)
    problem, cut, msg = call.problem, call.cut, options.get("msg") or call.msg()
    sizes = element_bytes(call.matmul.a), element_bytes(call.matmul.b), call.out.itemsize
    splits = tail_splits(problem, cut.tile_m or cut.tail_m, machine)
    return Plan(
        op=call.op,
        machine=machine,
        msg=msg,
        tiling=_rcs_tiling(call, msg),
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
    """Return a plan's call, with `plan.msg` and `plan.machine`, which the user may have edited."""
    if not isinstance(plan, Plan) or plan._call is None:
        raise TypeError(f"plan must be what mc2emu.plan returns, got {type(plan).__name__}")
    call = plan._call
    if plan.msg.comm_alg != call.comm_alg:
        raise ValueError(
            f"plan.msg.comm_alg is {plan.msg.comm_alg}, but the plan was made for comm_alg "
            f"{call.comm_alg}; make a new plan with mc2emu.plan(..., msg=plan.msg)"
        )
    target = call.request.target._replace(machine=plan.machine)
    return replace(call.following(plan.msg), request=call.request._replace(target=target))


def _hcomm_cfg(call: Fused, msg: Mc2Msg) -> MC2HcommCfg:
    collective, name = (
        call.problem.contract.name,
        _CONFIGURABLE.get(call.turn.algorithm.comm_alg or 0),
    )
    config = f"{collective.title().replace('_', '')}=level0:{name}"
    return MC2HcommCfg(
        skip_local_rank_copy=call.sends_a and not call.keeps_gathered,
        skip_buffer_window_copy=2 * (msg.use_buffer_type == 2),
        step_size=msg.step_size,
        alg_config=config if name else "",
        op_type=msg.comm_type,
        reduce_type=msg.reduce_op,
        src_data_type=msg.data_type,
        dst_data_type=msg.data_type,
    )


def _rcs_tiling(call: Fused, msg: Mc2Msg) -> RCSTiling:
    problem, cut, options = call.problem, call.cut, call.request.arguments
    ranks, m, k, n = problem.ranks, problem.m, problem.k, problem.n
    size = element_bytes(problem.elements)
    reduces, gathers = problem.contract.regathers, problem.sends_a
    keeps = call.keeps_gathered
    dynamic = reduces and str(call.turn.payload) in _DYNAMIC_FP8
    low_bit_row = n if call.static_int8 else 4 * (n + ceil_div(n, 128)) * dynamic
    bias = options.get("bias")
    widens_bias = bias is not None and (gathers or bias.encoding == BFLOAT16)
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
        is_transpose_b=call.matmul.transposed,
        storage_gather=keeps,
        nd2nz_work_len=0 if reduces else round_up(k, 256 // size) * round_up(n, 256 // size) * size,
        c_to_float_len=0 if reduces or gathers else round_up(m * n * size, 512),
        gather_len=ranks * round_up(m * k * size, 512) if gathers and not keeps else 0,
        aic_core_num=call.machine.cube_cores,
        is_input_comm_quant_scale=1 if call.static_int8 else 2 * dynamic,
        data_type=data_type_of(call.matmul.a),
        comm_int8_work_space=cut.padded_rows(ranks) * low_bit_row,
    )
