"""A named machine makes every default its own."""

import dataclasses
import itertools

import ml_dtypes
import numpy as np
import pytest

import mc2emu
from mc2emu import plan, predict_collective, predict_fused, quantize, reference
from mc2emu.machines._files import parse_machine
from mc2emu.timing._traffic import bytes_sent

from support import assert_same, bound

A2, A3, A950 = "atlas-a2", "atlas-a3", "ascend-950"
MACHINES = A2, A3, A950, "atlas-a2-aiv", "atlas-a3-aiv"
BF16 = np.dtype(ml_dtypes.bfloat16)


def with_window(name, mib):
    return dataclasses.replace(parse_machine(name), window_mib=mib)


def normal(ranks, shape, dtype="f2", seed=0):
    return list(np.random.default_rng(seed).normal(size=(ranks, *shape)).astype(dtype))


def bits(results):
    return [np.asarray(result).tobytes() for result in results]


def both(op, machine, *tensors, **options):
    """Return all ranks' results, on which the ranks and the reference must agree."""
    got = mc2emu.spawn(
        lambda comm: getattr(comm, op)(*(x[comm.rank] for x in tensors), **options),
        len(tensors[0]),
        machine=machine,
    )
    assert bits(got) == bits(getattr(reference, op)(*tensors, machine=machine, **options))
    return got


def folded(x, order):
    total = x[order[0]]
    for rank in order[1:]:
        total = total + x[rank]
    return total


def walk(first, way, ranks):
    return [(first + way * step) % ranks for step in range(ranks)]


@pytest.mark.every_transport
@pytest.mark.parametrize("name", MACHINES)
def test_plain_sums_equal_the_reference_and_send_what_is_predicted(world, name):
    machine = with_window(name, 1 / 16)
    for shape, dtype in [((7, 33), "f2"), ((60_001,), BF16), ((41, 2011), "f4"), ((0, 4), "f2")]:
        x = normal(world.size, shape, dtype)
        for op in "all_reduce", "reduce_scatter":

            def rank_main(comm, op=op, x=x):
                own = x[comm.rank].copy()
                result = getattr(comm, op)(own, out=own if op == "all_reduce" else None)
                return result, comm.stats.bytes_sent

            got, sent = zip(*world.run(rank_main, machine=machine), strict=True)
            assert bits(got) == bits(getattr(reference, op)(x, machine=machine))
            call = bound(op, world.size, shape, x[0].dtype, machine).turn
            assert list(sent) == bytes_sent(call).tolist()


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("op", ["all_reduce", "reduce_scatter"])
@pytest.mark.parametrize(
    "options",
    [
        {"deterministic": True},
        {"algorithm": "fullmesh"},
        {"algorithm": "doublering"},
        {"partial_format": "bfloat16"},
        {"partial_format": "mxfp8"},
        {"out_dtype": "float32"},
    ],
)
def test_options_go_with_a_machine(machine, op, options):
    x = normal(4, (9, 700))
    both(op, machine, x, **options)
    both(op, machine, [quantize(each, "mxfp8") for each in x], **options)


@pytest.mark.parametrize("machine", MACHINES)
def test_an_algorithm_that_is_not_the_chips_keeps_its_own_bits(machine):
    x = normal(4, (8, 64))
    got = both("all_reduce", machine, x, algorithm="switchwing")
    assert bits(got) == bits(reference.all_reduce(x, algorithm="switchwing"))


@pytest.mark.parametrize(
    ("ranks", "elements", "edges"),
    [
        (4, 51199, [0, 51199]),  # below 100 KiB, rank 0 adds all
        (4, 51200, [0, 16384, 32768, 40960, 51200]),  # six units of 16 KiB, and 4 KiB
        (3, 1000, [0, 333, 666, 1000]),
        (8, 57344, [0, *range(7168, 57345, 7168)]),  # too few units for each rank
    ],
)
def test_atlas_a2_deals_a_fused_all_reduce_by_bytes(ranks, elements, edges):
    x = normal(ranks, (elements,))
    slices = itertools.pairwise(edges)
    wanted = [folded(x, walk(owner, 1, ranks))[a:b] for owner, (a, b) in enumerate(slices)]
    a, b = [np.ones((1, 1), "f2")] * ranks, [each[None] for each in x]
    assert both("matmul_all_reduce", A2, a, b)[1].tobytes() == np.concatenate(wanted).tobytes()


@pytest.mark.parametrize(("ranks", "clockwise"), [(4, 192), (3, 300), (6, 192)])
def test_atlas_a3_sends_the_first_half_of_a_blocks_bytes_clockwise(ranks, clockwise):
    x = normal(ranks, (ranks, 300))
    for b, got in enumerate(both("reduce_scatter", A3, x, algorithm="doublering")):
        one, other = folded(x, walk(b + 1, 1, ranks))[b], folded(x, walk(b - 1, -1, ranks))[b]
        assert got.tobytes() == np.concatenate([one[:clockwise], other[clockwise:]]).tobytes()


def test_the_window_changes_atlas_a3s_bits():
    x = normal(4, (64, 1024))
    machines = (with_window(A3, mib) for mib in (1 / 16, 1))
    small, large = (both("all_reduce", own, x, algorithm="doublering")[0] for own in machines)
    assert 0.1 < np.mean(small != large) < 0.6


def products(terms, rows=8, k=256):
    """Return operands with which every element of rank r's product is terms[r]."""
    a, b = np.zeros((len(terms), rows, k), "f2"), np.zeros((len(terms), k, 4), "f2")
    a[:, :, 0], b[:, 0] = np.reshape(terms, (-1, 1)), 1
    return list(a), list(b)


@pytest.mark.parametrize(
    ("op", "comm_mode", "wanted"),
    [
        ("matmul_all_reduce", None, {2050}),
        ("matmul_all_reduce", "ccu", {2050}),
        ("matmul_reduce_scatter", "ccu", {2050}),
        ("matmul_reduce_scatter", None, {2048, 2050}),
    ],
)
def test_the_950_adds_in_float32_and_casts_once(op, comm_mode, wanted):
    operands = products([2048, 1, 1, 0])
    assert set(np.ravel(both(op, A950, *operands, comm_mode=comm_mode))) == wanted
    assert set(np.ravel(both(op, None, *operands, comm_mode=comm_mode))) == {2048, 2050}


@pytest.mark.parametrize(("k", "negative"), [(4607, False), (4608, True)])
def test_the_950s_own_sum_begins_at_plus_zero_and_hccls_does_not(k, negative):
    a, b = [np.ones((8, k), np.int8)] * 8, [np.zeros((k, 2), np.int8)] * 8
    options = {"dequant_scale": np.float32([-1]), "comm_mode": "ccu"}
    assert np.signbit(both("matmul_all_reduce", A950, a, b, **options)[0]).all() == negative


def test_the_950s_quantized_all_reduce_is_the_vendors():
    q = [quantize(x, "int8") for x in normal(4, (4, 1024))]
    got = both("all_reduce", A950, q, out_dtype="float32")
    assert bits(got) == bits(reference.all_reduce(q, algorithm="oneshot", out_dtype="float32"))
    both("all_reduce", A950, q, gather_format="int8")


def test_the_950s_fp8_communication_adds_rank_by_rank():
    a, b = normal(4, (16, 256)), normal(4, (256, 512))
    options = {"comm_format": "fp8_e4m3", "gather_format": "float32", "out_dtype": "float32"}
    wanted = reference.matmul_all_reduce(a, b, deterministic=True, **options)
    assert bits(both("matmul_all_reduce", A950, a, b, **options)) == bits(wanted)


def test_on_atlas_a3_the_cut_changes_a_scatters_bits():
    a, b = normal(8, (8 * 512, 16)), normal(8, (16, 64), seed=1)
    op = "matmul_reduce_scatter"
    four, one = (np.array(both(op, A3, a, b, tile_m=rows)) for rows in (128, 512))
    assert 0.2 < np.mean(four != one) < 0.35
    older = [both(op, None, a, b, tile_m=x, algorithm="doublering") for x in (128, 512)]
    assert bits(older[0]) == bits(older[1]) == bits(one)


@pytest.mark.parametrize("op", ["matmul_reduce_scatter", "all_gather_matmul"])
@pytest.mark.parametrize("machine", [None, A3])
@pytest.mark.parametrize("rows", [1, 2, 7])
def test_both_kinds_of_double_ring_message_run(op, machine, rows):
    m = rows * (4 if op == "matmul_reduce_scatter" else 1)
    a, b, sizes = normal(4, (m, 8)), normal(4, (8, 200)), {"m": m, "k": 8, "n": 200, "ranks": 4}
    per_ring = plan(op, dtype="float16", algorithm="doublering", tile_m=3, **sizes).msg
    whole = dataclasses.replace(plan(op, dtype="float16", tile_m=3, **sizes).msg, comm_alg=2)
    for msg in per_ring, whole:
        got = both(op, machine, a, b, msg=msg)
    if machine:  # whose host writes fullmesh, though it asks for the double ring
        real = {"msg": dataclasses.replace(whole, comm_alg=1), "algorithm": "doublering"}
        assert bits(both(op, A3, a, b, **real)) == bits(got)
        assert bits(both(op, A3, a, b, tile_m=3)) == bits(got)


def test_a_small_bfloat16_norm_takes_the_rounded_sum():
    a, b = np.ones((1, 1), BF16), np.array([[1, 3]], BF16)
    tensors = [a], [b], [np.array([[2**-8, 0]], BF16)], [np.ones(2, BF16)]
    for machine, wanted in (A2, 0.447265625), (None, 0.44921875):
        [(_, norm)] = both("matmul_all_reduce_add_rms_norm", machine, *tensors)
        assert norm[0, 0] == wanted


@pytest.mark.parametrize(
    ("machine", "rows", "n", "rounded_statistics", "rounded_values"),
    [
        (A2, 40, 2001, True, True),
        (A2, 41, 2000, True, True),
        (A2, 41, 2001, False, False),
        ("ascend-910b2", 48, 2001, True, True),
        (A2, 2, 12288, True, True),
        (A2, 9, 12289, False, True),
    ],
)
def test_the_norms_kernel_goes_by_size(machine, rows, n, rounded_statistics, rounded_values):
    [b], [residual], gamma = (
        normal(1, (1, n), BF16),
        normal(1, (rows, n), BF16, 1),
        np.ones(n, BF16),
    )
    tensors = [np.ones((rows, 1), BF16)], [b], [residual], [gamma]
    [(y, norm)] = both("matmul_all_reduce_add_rms_norm", machine, *tensors)
    exact, y = b.astype("f4") + residual.astype("f4"), y.astype("f4")
    mean = np.mean(np.square(y if rounded_statistics else exact, dtype="f8"), 1, keepdims=True)
    wanted = ((y if rounded_values else exact) / np.sqrt(mean + 1e-6)).astype(BF16)
    assert np.mean(norm != wanted) < 2e-4


@pytest.mark.parametrize(("format", "byte"), [("mxfp8", 0x80), ("mxfp4", 0x88), ("fp8_e4m3", 0)])
@pytest.mark.usefixtures("kernel_path")
def test_an_mx_group_with_scale_code_0_keeps_its_signs(format, byte):
    for quantizer in quantize, reference.quantize:
        q = quantizer(np.full(32, -0.0, np.float32), format)
        assert set(q.data.view(np.uint8)) == {byte}
    assert not np.signbit(both("all_reduce", A950, [q, q])).any()


def test_the_structures_follow_the_vendors_bytes():
    sizes = {
        "m": 2048,
        "k": 4096,
        "n": 1536,
        "ranks": 8,
        "dtype": "float16",
        "bias": np.ones(1, "f2"),
    }
    gather, scatter = (plan(op, **sizes) for op in ("all_gather_matmul", "matmul_reduce_scatter"))
    assert (gather.tiling.bias_len, scatter.tiling.bias_len) == (6144, 0)
    assert gather.l2_tiling.to_bytes() == bytes(36)


@pytest.mark.parametrize(
    ("op", "changes", "refusal"),
    [
        ("all_gather_matmul", {"dtype": "int8"}, "takes dtype float16"),
        ("matmul_reduce_scatter", {"dtype": "mxfp4_e1m2"}, "takes dtype float16"),
        ("matmul_reduce_scatter", {"m": 2**18, "n": 8192}, None),
        ("matmul_reduce_scatter", {"m": 2**18, "n": 8193}, "takes bytes 0 to 4,294,967,296"),
        ("all_gather_matmul", {"m": 63 * 2**14}, None),
        ("all_gather_matmul", {"m": 63 * 2**14 + 1}, "takes bytes 0 to 16,911,433,728"),
        ("matmul_all_reduce", {"comm_mode": "aiv"}, "has no comm_mode 'aiv'"),
        ("matmul_all_reduce", {"tile_m": "vendor"}, None),
    ],
)
def test_what_the_950_refuses(op, changes, refusal):
    given = {
        "m": 1024,
        "k": 1024,
        "n": 256,
        "ranks": 8,
        "dtype": "float16",
        "tile_m": 2**20,
    } | changes
    found = predict_fused(plan(op, machine=A950, **given)).refusals
    assert [refusal in text for text in found] == [True] * (refusal is not None)


@pytest.mark.parametrize(
    ("name", "cores", "l2_mib"),
    [("ascend-910b2", 24, 192), ("ascend-910b4", 20, 96), ("ascend-950dt", 36, 128)],
)
def test_the_variants(name, cores, l2_mib):
    machine = parse_machine(name)
    assert (machine.cube_cores, machine.l2_mib) == (cores, l2_mib)
    assert predict_collective(
        "all_reduce", shape=8, format="float16", ranks=8, machine=name
    ).uncalibrated


def test_a_split_keeps_the_machine():
    x = normal(4, (500,))
    got = mc2emu.spawn(lambda comm: comm.split(0).all_reduce(x[comm.rank]), 4, machine=A3)
    assert bits(got) == bits(reference.all_reduce(x, machine=A3)) != bits(reference.all_reduce(x))


def test_a_wrong_machine_or_engine_is_named():
    with pytest.raises(ValueError, match=r"machine must be one of .* got 'a9'"):
        mc2emu.spawn(print, machine="a9")
    with pytest.raises(ValueError, match="comm_mode must be one of ai_cpu, aiv, ccu, got 'CPU'"):
        both("matmul_all_reduce", A2, *products([1]), comm_mode="CPU")


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(
    "line",
    [
        "all_reduce --shape 64,1024 --dtype float16",
        "all_reduce --format mxfp8",
        "all_gather",
        "all_to_all",
        "matmul_reduce_scatter --m 2048 --n 64 --comm-mode ccu",
        "all_gather_matmul --m 64 --dtype int8",
        "matmul_all_reduce_add_rms_norm --m 64",
    ],
)
def test_run_on_a_machine(report, machine, line):
    got = report(f"{line} --ranks 4 --machine {machine}")
    assert (got["matches_reference"], got["as_device"]) == (True, True)


def test_run_has_the_vendors_cut_and_algorithm_once_a_machine_is_named(report):
    line = "matmul_reduce_scatter --m 4096 --n 64 --ranks 4"
    ours, named = report(line), report(f"{line} --machine atlas-a3")
    asked = report(f"{line} --machine atlas-a3 --tile-m vendor")
    assert asked["matmul"]["turns"] == named["matmul"]["turns"] != ours["matmul"]["turns"]
    assert (ours["algorithm"], named["algorithm"]) == ("fullmesh", "doublering")


@pytest.mark.parametrize("base", ["atlas-a2", "atlas-a2-aiv", "atlas-a3", "atlas-a3-aiv"])
def test_a_strict_sum_has_a_tree_in_each_server_only_on_a2(base, tmp_path):
    (machine := tmp_path / "m.toml").write_text(f'base = "{base}"\nranks_per_server = 4\n')
    x = list(np.random.default_rng(0).standard_normal((8, 8, 64)).astype(np.float16))
    wanted = ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]))
    if "a2" in base:
        wanted = ((x[0] + x[2]) + (x[1] + x[3])) + ((x[4] + x[6]) + (x[5] + x[7]))

    def rank_main(comm):
        sums = comm.all_reduce, comm.reduce_scatter
        return [each(x[comm.rank], deterministic="strict") for each in sums]

    totals, shares = zip(*mc2emu.spawn(rank_main, 8, machine=machine), strict=True)
    stated = reference.all_reduce(x, deterministic="strict", machine=machine)
    for got in *totals, np.concatenate(shares), *stated:
        assert_same(got, wanted)
    for ranks, refused in (8, False), (6, True):
        options = {"shape": (24, 64), "format": "float16", "machine": machine, "ranks": ranks}
        got = mc2emu.predict_collective("all_reduce", deterministic="strict", **options)
        assert any("strict" in reason for reason in got.refusals) == refused
