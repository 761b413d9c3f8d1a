from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given, strategies as st

from mc2emu import Format, Machine, Mc2Msg, TileInfo, plan, predict_fused

from support import BF16

AR, RS, AG = "matmul_all_reduce", "matmul_reduce_scatter", "all_gather_matmul"
M, K, N, W = 1000, 96, 40, 4


def planned(op, **options):
    return plan(op, **{"m": M, "k": K, "n": N, "ranks": W, "dtype": "float16", **options})


@pytest.mark.parametrize(
    ("op", "rows", "per_row", "fixed"),
    [
        (AR, M, (N, N, N * 4), (M * N, 0, 2, 1, 4)),
        (AG, M, (K, K * W, K * 2), (M * K, M * K, 6, 0, 3)),
        (RS, M // W, (N * W, N, N * 4), (M * N, M * N // W, 7, 1, 4)),
    ],
)
@pytest.mark.parametrize("algorithm", ["fullmesh", "doublering", "switchwing"])
def test_the_message(op, rows, per_row, fixed, algorithm):
    p = planned(op, tile_m=48, out_dtype="float32", comm_format="mxfp4", algorithm=algorithm)
    msg = p.msg
    tiles, tail = divmod(rows // 2 if algorithm == "doublering" and op != AR else rows, 48)
    send, recv, offset = per_row
    assert (msg.turn_num, msg.tail_num, msg.reuse_mode) == (tiles + 1, 1, tiles + 1)
    for prefix, height in ("", 48), ("tail_", tail):
        got = [getattr(msg, prefix + n) for n in ("send_cnt", "recv_cnt", "send_off", "recv_off")]
        assert got == [height * send, height * recv, height * offset, height * offset]
    assert (msg.total_cnt, msg.stride, msg.comm_type, msg.comm_order, msg.data_type) == fixed
    assert msg.comm_alg == {"fullmesh": 1, "doublering": 2, "switchwing": 3}[algorithm]
    assert (p.tiling.tile_cnt, p.tiling.tail_cnt, p.tiling.tail_m) == (tiles, 1, tail)
    assert planned(op, out_dtype="float32", msg=msg).tiling.tail_m == tail


@pytest.mark.parametrize(
    ("m", "tile_m", "wanted"),
    [
        (1000, 250, (4, 0, 250)),
        (1000, 2000, (1, 0, 1000)),
        (0, None, (1, 0, 0)),
    ],
)
def test_cuts(m, tile_m, wanted):
    msg = planned(AR, m=m, tile_m=tile_m).msg
    assert (msg.turn_num, msg.tail_num, msg.send_cnt // N) == wanted
    assert bool(msg.tail_send_cnt) == bool(msg.tail_num)


def test_many_turns_survive_the_c_layout():
    msg = planned(AG, m=70000, tile_m=1).msg
    assert (msg.turn_num, msg.reuse_mode, msg.notify_begin_cnt) == (70000, 255, 65535)
    assert Mc2Msg.from_bytes(msg.to_bytes()) == msg


def test_what_the_options_put_in_the_tiling():
    def some(record, **wanted):
        assert {name: asdict(record)[name] for name in wanted} == wanted

    p = planned(AG, bias=np.ones(N, BF16), transpose_b=True, algorithm="doublering")
    some(p.tiling, rank_dim=W, rank_m=M, rank_k=K, rank_n=N, commtype=6, aic_core_num=20)
    some(p.tiling, bias_len=1024, is_transpose_b=1, gather_len=W * 192000, nd2nz_work_len=32768)
    some(p.hcomm_cfg, alg_config="AllGather=level0:doublering", op_type=6, skip_local_rank_copy=1)
    p = planned(AG, return_gathered=True, machine="ascend-950")
    some(p.tiling, storage_gather=1, gather_len=0, aic_core_num=32)
    some(p.msg, use_buffer_type=0, workspace_off=0, has_comm_out=1)
    some(planned(RS).tiling, c_to_float_len=80384)
    scales = {"comm_quant_scale_1": 1, "comm_quant_scale_2": 1}
    p = planned(AR, dtype="int8", x3=1, tile_m=333, **scales)
    some(p.tiling, is_add=1, is_input_comm_quant_scale=1, comm_int8_work_space=(3 * 336 + 4) * N)
    some(p.msg, data_type=11, comm_alg=0, use_buffer_type=2)
    big = {"m": 16384, "n": 8192, "dtype": "int8"}
    assert [planned(AR, **big, **s).msg.use_buffer_type for s in (scales, {})] == [2, 1]
    modes = [planned(AR, comm_format=f).tiling.is_input_comm_quant_scale for f in ("fp8", "mxfp4")]
    assert modes == [2, 0]


def test_a_large_turn_is_grouped_for_the_l2_cache():
    shape = {"m": 8192, "k": 8192, "n": 12288, "ranks": 8, "tile_m": 1024}
    # 64 x 48 blocks; 45 MiB holds 22.5 rows of blocks of a, or 11.25 columns of blocks of b.
    assert list(asdict(planned(RS, **shape).l2_tiling).values()) == [3, 4, 23, 12, 18, 12, 8, 0, 1]
    roomy = Machine(name="roomy", cube_cores=20, l2_mib=1024)
    assert not planned(RS, **shape, machine=roomy).l2_tiling.enable_l2_tile
    assert not planned(RS, **{**shape, "ranks": 2}).l2_tiling.enable_l2_tile


def test_the_last_round_is_split_over_idle_cores():
    p = planned(AR, m=128 * 5, n=256 * 7, tile_m=640, machine="ascend-950")  # 35 blocks, 32 cores
    assert p.tile_info == TileInfo(m_tail_cnt=3, n_tail_cnt=3, k_tail_cnt=1)
    assert (p.matmul_tiling.m_tail_cnt, p.matmul_tiling.asw_window_len) == (3, 4)


@given(
    op=st.sampled_from([AR, RS, AG]),
    shape=st.tuples(st.integers(0, 2000), st.integers(0, 20000), st.integers(0, 20000)),
    ranks=st.sampled_from([1, 2, 8]),
    machine=st.builds(
        Machine, name=st.just("x"), cube_cores=st.integers(1, 40), l2_mib=st.integers(1, 256)
    ),
)
def test_groups_and_splits_add_up(op, shape, ranks, machine):
    m, k, n = 8 * shape[0], *shape[1:]
    p = plan(op, m=m, k=k, n=n, ranks=ranks, dtype="bf16", machine=machine, tile_m=10**6)
    l2, rows = p.l2_tiling, m // ranks if op == RS else m
    down, across = -(-rows // 128) * {AR: 1, RS: ranks, AG: ranks - 1}[op], -(-n // 256)
    if l2.enable_l2_tile:
        assert down == (l2.m_l2_tile_cnt - 1) * l2.m_tile_blocks + l2.m_tail_blocks
        assert across == (l2.n_l2_tile_cnt - 1) * l2.n_tile_blocks + l2.n_tail_blocks
    else:
        assert not any(l2.to_bytes())
    pieces = p.tile_info.m_tail_cnt * p.tile_info.n_tail_cnt
    assert down * across % machine.cube_cores * pieces <= machine.cube_cores


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        ("all_reduce", {}, "op must be one of"),
        (AR, {"m": -1}, "m must be at least 0"),
        (AR, {"machine": "atlas-a9"}, "one of ascend-950, atlas-a2, atlas-a3"),
        (AR, {"dtype": "float64"}, "dtype must be"),
        (AR, {"dtype": "int8", "b_dtype": "fp16"}, "int8 or int4 too"),
        (AR, {"accumulate": "junk"}, "accumulate must be"),
        (AR, {"antiquant_scale": 1}, "antiquant options"),
        (f"{AR}_add_rms_norm", {"epsilon": -1}, "epsilon must be"),
        (RS, {"m": 1001}, "do not divide"),
        (RS, {"algorithm": "oneshot"}, "not reduce_scatter"),
        (AG, {"deterministic": True}, "no option 'deterministic'"),
    ],
)
def test_bad_arguments(op, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        planned(op, **options)


@pytest.mark.parametrize("machine", ["atlas-a2", "ascend-950"])
def test_scaled_int8_does_not_pass_for_bare_int8(machine):
    def refusals(dtype, b_dtype):
        problem = {"m": 256, "k": 256, "n": 256, "ranks": 2, "machine": machine}
        planned = plan("matmul_all_reduce", **problem, dtype=dtype, b_dtype=b_dtype)
        return "".join(predict_fused(planned).refusals)

    scaled = Format("int8", "float32", 128)
    assert refusals("int8", "int8") == ""
    assert "not int8_g128" in refusals(scaled, scaled)
    assert "does not multiply bfloat16 by int8_g128" in refusals("bfloat16", scaled)
