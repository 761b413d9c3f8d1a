"""Fused operators against their closed forms, and the planner against other cuts."""

import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import mc2emu
from mc2emu import plan, predict_fused
from mc2emu.machines._files import parse_machine

from support import BARE, GATHERING, assert_same, with_turns

AR, RS, AG = "matmul_all_reduce", "matmul_reduce_scatter", "all_gather_matmul"
NORM = f"{AR}_add_rms_norm"
# With one core at 1 GHz, a block of 128 x 256 x 1024 takes 8,192 cycles.
BLOCK_US = 8.192


def predicted(op, machine=BARE, **options):
    problem = {"m": 1024, "k": 1024, "n": 256, "ranks": 4, "dtype": "bfloat16"}
    return predict_fused(plan(op, machine=machine, **problem | options))


@pytest.mark.parametrize("link", [1, 100])
@pytest.mark.parametrize("turns", [1, 2, 8])
def test_a_pipeline_is_its_slower_engine_and_one_turn_of_the_other(link, turns):
    got = predicted(AR, dataclasses.replace(BARE, link_gb_per_s=link), tile_m=1024 // turns)
    cube, comm = 8 * BLOCK_US, 2 * (1024 * 256 * 2 / 4) / (1e3 * link)
    wanted = max(cube, comm) + min(cube, comm) / turns
    figures = got.time_us, got.compute_us, got.comm_us, got.exposed_comm_us, got.unfused_us
    assert figures == pytest.approx((wanted, cube, comm, wanted - cube, cube + comm))
    assert got.overlap_efficiency == pytest.approx(1 - (wanted - cube) / comm, abs=1e-6)
    assert got.bound == ("links" if comm > cube else "cube")


def test_a_gather_hides_behind_the_ranks_own_rows():
    got = predicted(AG, dataclasses.replace(BARE, link_gb_per_s=100), tile_m=512)
    assert (got.time_us, got.exposed_comm_us) == pytest.approx((4 * 8 * BLOCK_US, 0), abs=1e-6)


@pytest.mark.parametrize(
    ("changes", "problem", "blocks"),
    [
        ({"cube_cores": 3}, {}, 3),  # rounds
        ({}, {"dtype": "int8"}, 4),
        ({}, {"k": 1025}, 8 * 1.25),  # a fifth load of 256
        ({}, {"m": 32}, (32 + 256) / (128 + 256)),
        ({"cube_cores": 4}, {"m": 32}, (32 + 64) / (128 + 256)),  # four narrow blocks
        ({"unaligned_penalty": 0.5}, {"n": 254, "transpose_b": True}, 8 * (128 + 254) / 384),
        ({"unaligned_penalty": 0.5}, {"n": 254}, 8 * 1.5 * (128 + 254) / (128 + 256)),
        ({"l2_penalty": 1, "l2_mib": 3}, {}, 8 * 1.25),  # 0.75 MiB are in use at a time
        ({"block_us": BLOCK_US, "cube_efficiency": 0.5}, {}, 24),
    ],
)
def test_the_cube(changes, problem, blocks):
    got = predicted(AR, dataclasses.replace(BARE, **changes), tile_m=1024, **problem)
    assert got.compute_us == pytest.approx(blocks * BLOCK_US)


def test_decode_is_bound_by_reading_the_weights():
    got = predicted(AR, "atlas-a2", m=1, k=8192, n=8192)
    weights_us = 8192 * 8192 * 2 / parse_machine("atlas-a2").memory_gb_per_s / 1e3
    assert (got.bound, got.compute_us) == ("memory", pytest.approx(weights_us, rel=0.01))


def test_the_costs_of_fusing():
    costs = {
        "turn_us": 7,
        "fused_link_share": 0.5,
        "row_overhead_bytes": 512,
        "stride_penalty": 0.25,
    }
    got = predicted(AG, dataclasses.replace(BARE, **costs), tile_m=512)
    links = 1024 * 2048 / 1e3
    assert got.comm_us == pytest.approx(2 * 7 + links * (1 + 0.25 + 512 / 2048) / 0.5)
    assert got.unfused_us == pytest.approx(links + 4 * 8 * BLOCK_US)
    assert got.speedup < 1
    crowded = predicted(AR, dataclasses.replace(BARE, contention=0.1), tile_m=512)
    assert crowded.compute_us == pytest.approx(1.1 * 8 * BLOCK_US)


def test_fusing_can_lose_for_few_rows_and_pays_for_many():
    layer = {"k": 3584, "n": 8192, "ranks": 8}
    few, many = (predicted(RS, "atlas-a2", m=m, **layer).speedup for m in (8, 8192))
    assert few < 1 < 1.2 < many


CALLS = st.fixed_dictionaries(
    {
        "op": st.sampled_from([AR, RS, AG, NORM]),
        "ranks": st.integers(1, 4),
        "algorithm": st.sampled_from(GATHERING),
        "comm_format": st.sampled_from([None, "mxfp4", "int8", "float32"]),
    }
)


@given(call=CALLS, rows=st.integers(0, 70), tile_m=st.integers(1, 40), integer=st.booleans())
def test_bytes_are_those_that_are_sent(call, rows, tile_m, integer):
    op, ranks, options = (
        call["op"],
        call["ranks"],
        {"algorithm": call["algorithm"], "tile_m": tile_m},
    )
    m, k, n = rows * (ranks if op == RS else 1), 40, 33
    a, b = (np.ones(shape, "int8" if integer else "float16") for shape in [(m, k), (k, n)])
    if not integer:
        options["comm_format"] = call["comm_format"]
    elif op == AG:
        options["pertoken_scale"] = np.ones(m)
    elif op == AR:
        options |= {"comm_quant_scale_1": np.ones(n), "comm_quant_scale_2": np.ones(n)}
    more = (np.ones((m, n)), np.ones(n)) if op == NORM else ()

    def rank_main(comm):
        getattr(comm, op)(a, b, *more, **options)
        return comm.stats.bytes_sent

    got = predict_fused(plan(op, m=m, k=k, n=n, ranks=ranks, dtype=a.dtype, **options))
    assert list(got.bytes_sent) == mc2emu.spawn(rank_main, ranks, timeout=60)
    assert max(piece.stop_us for piece in got.timeline) == pytest.approx(got.time_us)
    for track in "cube", "comm", "links", "vector", "norm":
        own = [piece for piece in got.timeline if piece.track == track]
        assert all(x.stop_us <= y.start_us + 1e-9 for x, y in itertools.pairwise(own))
    assert 0 <= got.overlap_efficiency <= 1


def with_cut(op, main, tail, **problem):
    p = plan(op, **problem, tile_m=1)
    return predict_fused(dataclasses.replace(p, msg=with_turns(p.msg, main, tail))).time_us


# What the vendor's host makes of these: machine, ranks, cores, (m, k, n), main and tail turns.
VENDOR = [
    (AR, "a2", 8, 20, (256, 1536, 8192), (1, 256), (0, 0)),
    (AR, "a2", 8, 20, (1024, 1536, 8192), (1, 384), (1, 640)),
    (AR, "a2", 8, 20, (8192, 1536, 12288), (1, 512), (5, 1536)),
    (AR, "a2", 8, 20, (12290, 15360, 12288), (7, 1664), (1, 642)),
    (AR, "a2", 2, 20, (4096, 4096, 4096), (1, 512), (4, 896)),
    (AR, "a2", 8, 20, (4096, 4096, 4096), (1, 512), (4, 896)),
    (AR, "a2", 8, 24, (4096, 8192, 4096), (5, 768), (1, 256)),
    (AG, "a2", 8, 20, (512, 12288, 3904), (4, 128), (0, 0)),
    (AG, "a2", 8, 20, (2048, 4096, 1536), (5, 384), (1, 128)),
    (AG, "a2", 8, 20, (8192, 5120, 12288), (1, 6528), (1, 1664)),
    (AG, "a2", 4, 20, (2048, 4096, 4096), (5, 384), (1, 128)),
    (AG, "a2", 2, 20, (4096, 4096, 4096), (1, 2432), (1, 1664)),
    (AG, "a3", 8, 24, (2048, 4096, 1536), (8, 256), (0, 0)),
    (AG, "a3", 8, 20, (5120, 1536, 4096), (2, 1792), (1, 1536)),
    (RS, "a2", 8, 20, (8192, 1536, 12288), (8, 128), (0, 0)),
    (RS, "a2", 8, 20, (16384, 4096, 2752), (8, 256), (0, 0)),
    (RS, "a2", 8, 24, (4096, 4096, 2752), (4, 128), (0, 0)),
    (RS, "a2", 8, 20, (8192, 512, 12288), (1, 256), (1, 768)),
    (RS, "a2", 2, 20, (8192, 4096, 4096), (8, 512), (0, 0)),
    (RS, "a3", 8, 24, (16384, 4096, 2752), (16, 128), (0, 0)),
    (RS, "a3", 4, 24, (20648, 8192, 8192), (9, 512), (1, 554)),
]


@pytest.mark.parametrize(("op", "name", "ranks", "cores", "shape", "main", "tail"), VENDOR)
def test_the_plan_is_no_slower_than_the_vendors_cut(op, name, ranks, cores, shape, main, tail):
    machine = dataclasses.replace(parse_machine(f"atlas-{name}"), cube_cores=cores)
    problem = dict(zip("mkn", shape, strict=True), ranks=ranks, dtype="float16", machine=machine)
    assert predict_fused(plan(op, **problem)).time_us <= with_cut(op, main, tail, **problem) + 1e-6


@given(
    call=CALLS,
    blocks=st.integers(1, 7),
    k=st.sampled_from([256, 4096]),
    n=st.sampled_from([300, 8192]),
    machine=st.sampled_from(["atlas-a2", "atlas-a3"]),
)
@settings(max_examples=25)
def test_the_plan_is_the_best_of_all_cuts_into_whole_blocks(call, blocks, k, n, machine):
    op, ranks = call.pop("op"), call["ranks"]
    rings = 2 if call["algorithm"] == "doublering" and op in (RS, AG) else 1
    m = 128 * blocks * rings * (ranks if op == RS else 1)
    problem = {"m": m, "k": k, "n": n, "dtype": "bf16", "machine": machine, **call}
    unit, sizes = plan(op, **problem, tile_m=m), range(1, blocks + 1)
    one_row = {
        name: getattr(unit.msg, name) // (128 * blocks)
        for name in ("send_cnt", "recv_cnt", "send_off", "recv_off")
    }
    msgs = [
        with_turns(dataclasses.replace(unit.msg, **one_row), (a, 128 * t), (b, 128 * u))
        for a, t, b, u in itertools.product(sizes, sizes, range(blocks), sizes)
        if a * t + b * u == blocks and (b or u == 1)
    ]
    best = min(predict_fused(dataclasses.replace(unit, msg=msg)).time_us for msg in msgs)
    assert predict_fused(plan(op, **problem)).time_us == pytest.approx(best)


def test_a_plan_runs_and_the_operators_own_cut_ignores_the_machine():
    a, b = (np.random.default_rng(0).standard_normal(s).astype("f4") for s in [(1025, 8), (8, 64)])
    machine = dataclasses.replace(BARE, turn_us=1)
    msg = plan(AR, m=1025, k=8, n=64, ranks=3, dtype="float32", machine=machine).msg
    options = {"comm_format": "int8", "algorithm": "doublering"}
    for cut, stated in [({"msg": msg}, {"msg": msg}), ({}, {"tile_m": 256})]:
        got = mc2emu.spawn(lambda comm, cut=cut: comm.matmul_all_reduce(a, b, **cut, **options), 3)
        assert_same(got, mc2emu.reference.matmul_all_reduce([a] * 3, [b] * 3, **stated, **options))
    assert msg.turn_num != 5


@pytest.mark.parametrize(
    ("op", "machine", "options", "reason"),
    [
        (AG, "atlas-a3", {"algorithm": "doublering", "ranks": 32}, None),
        (AR, "atlas-a2", {"m": 1, "k": 65536, "n": 128}, None),
        (AR, "ascend-950", {"dtype": "float8_e4m3fn", "comm_format": "fp8"}, None),
        (AR, "atlas-a2", {"dtype": "int8", "comm_quant_scale_1": 1, "comm_quant_scale_2": 1}, None),
        (AR, "atlas-a2", {"comm_quant_scale_1": 1, "comm_quant_scale_2": 1}, "only with int8"),
        (AR, "ascend-950", {"comm_format": "fp8"}, "only with float8_e4m3fn operands"),
        (AR, "atlas-a2", {"dtype": "int8", "k": 65536}, "k and n up to 65,535"),
        (AR, "atlas-a2", {"dtype": "int8", "n": 65536}, "k and n up to 65,535"),
        (AR, "atlas-a2", {"dtype": "int8", "n": 65536, "transpose_b": True}, None),
        (AR, "atlas-a2", {"b_dtype": "int4"}, None),
        (AG, "atlas-a2", {"b_dtype": "int8"}, "does not multiply bfloat16 by int8"),
        (AR, "atlas-a2", {"b_dtype": "mxfp4"}, "does not multiply bfloat16 by mxfp4_e2m1"),
        (AR, "atlas-a2", {"out_dtype": "float32"}, "gives no float32"),
        (AR, "ascend-950", {"dtype": "mxfp8", "b_dtype": "mxfp8_e5m2"}, None),
        (AR, "ascend-950", {"dtype": "mxfp8", "k": 96}, None),
        (AR, "ascend-950", {"dtype": "mxfp4", "k": 96}, "an even number of MX groups"),
        (AR, "atlas-a3", {}, "atlas-a3 has no matmul_all_reduce"),
        (AR, "ascend-950", {"ranks": 128, "tile_m": 1024}, "not 128"),
        (RS, "atlas-a2", {"k": 128}, "takes k 256 to 65,534, not 128"),
        (AG, "atlas-a3", {"algorithm": "switchwing"}, "not switchwing"),
        (AG, "atlas-a2", {"dtype": "float32"}, "not float32"),
    ],
)
def test_what_the_real_operator_refuses(op, machine, options, reason):
    got = predicted(op, machine, **options).refusals
    assert [reason in text for text in got] == [True] * bool(reason)


def test_decode_is_outside_what_was_measured():
    measured = {"ranks": 8, "dtype": "int8", "out_dtype": "float16"}
    assert predicted(AG, "atlas-a2", **measured).uncalibrated == ()
    [reason] = predicted(AG, "atlas-a2", **measured, m=1).uncalibrated
    assert reason == "all_gather_matmul was measured with m 128 to 16,384, not 1"
