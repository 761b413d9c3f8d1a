"""The fused operators' results, on threads and, through test_mpi_suite.py, on MPI."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import mc2emu
from mc2emu import quantize, reference

from support import BF16, FORMATS, GATHERING, PLAIN, assert_same, example, with_turns

AR, RS, AG = "matmul_all_reduce", "matmul_reduce_scatter", "all_gather_matmul"
NORM = "matmul_all_reduce_add_rms_norm"
OPS = [AR, RS, AG, NORM]
K, N = 70, 45


def operands(size, op, rows=11, dtype="bfloat16", b_dtype=None, k=K, n=N):
    """Make each rank's a and b, so that a slice has `rows` rows."""
    rng = np.random.default_rng(0)

    def make(shape, kind):
        if kind in ("int8", "int4"):
            limit = 128 if kind == "int8" else 8
            return rng.integers(-limit, limit, shape).astype(kind)
        values = rng.standard_normal(shape)
        return quantize(values, kind) if kind.startswith(("mx", "hif8")) else values.astype(kind)

    b_dtype = b_dtype or dtype
    b_shape = (n, k) if b_dtype.startswith(("mx", "hif8")) else (k, n)
    a_shape = rows * (size if op == RS else 1), k
    return [make(a_shape, dtype) for _ in range(size)], [
        make(b_shape, b_dtype) for _ in range(size)
    ]


def check(world, op, cases):
    """Run (a, b, options) cases in one job, and return the results if they are right."""
    calls = []
    for a, b, options in cases:
        if op == NORM:
            rng, (*leading, _) = np.random.default_rng(1), a[0].shape
            transposed = isinstance(b[0], mc2emu.QuantizedTensor) or options.get("transpose_b")
            n = b[0].shape[0 if transposed else 1]
            residual, gamma = rng.standard_normal((*leading, n)), rng.standard_normal(n)
            options = {"residual": residual.astype(BF16), "gamma": gamma.astype(BF16), **options}
        calls.append((a, b, options))

    def job(comm):
        def own(options):
            return {k: v[comm.rank] if isinstance(v, list) else v for k, v in options.items()}

        return [getattr(comm, op)(a[comm.rank], b[comm.rank], **own(o)) for a, b, o in calls]

    results = [list(by_rank) for by_rank in zip(*world.run(job), strict=True)]
    for index, (a, b, options) in enumerate(calls):
        try:
            assert_same(results[index], getattr(reference, op)(a, b, **options))
        except AssertionError as error:
            error.add_note(f"case {index}: {options!r:.300}")
            raise
    return results


def planned(size, op, a, **options):
    shape = {"m": a[0].shape[0], "k": K, "n": N}
    return mc2emu.plan(op, **shape, ranks=size, dtype=a[0].dtype, **options).msg


@pytest.mark.parametrize("algorithm", GATHERING)
@pytest.mark.parametrize("op", OPS)
def test_every_kind_of_cut(world, op, algorithm):
    cases = []
    for dtype, rows, how in (
        ("bfloat16", 23, "cube"),
        ("float16", 24, "float32"),
        ("int8", 23, None),
    ):
        a, b = operands(world.size, op, rows, dtype)
        if dtype == "float16":  # small whole numbers, whose sums float32 holds exactly
            a, b = ([np.rint(3 * x) for x in side] for side in (a, b))
        covered = 12 if algorithm == "doublering" and op in (RS, AG) else rows
        unit = planned(world.size, op, a, algorithm=algorithm, tile_m=1)
        long_tails = with_turns(unit, (1, covered - 10), (2, 5))
        cuts = [{"tile_m": 1}, {"tile_m": 5}, {"tile_m": 4}, {"tile_m": 99}, {}]
        cuts = [{**cut, "algorithm": algorithm} for cut in cuts]
        cuts += [{"msg": long_tails}, {"msg": with_turns(unit, (covered - 10, 1), (2, 5))}]
        cases += [(a, b, cut | {"accumulate": how}) for cut in cuts]
    check(world, op, cases)


@pytest.mark.parametrize("algorithm", GATHERING)
@pytest.mark.parametrize("op", OPS)
def test_every_comm_format(world, op, algorithm):
    a, b = operands(world.size, op, dtype="float32")
    common = {"algorithm": algorithm, "tile_m": 6}
    cases = [{"comm_format": format} for format in FORMATS + PLAIN]
    cases += [{"comm_format": "mxfp4_g64", "scale_rule": "ceil", "out_dtype": "fp16"}]
    if op != AG:
        cases += [{"comm_format": "int4", "partial_format": "fp32"}, {"partial_format": "mxfp8"}]
    if op in (AR, NORM):
        cases += [{"comm_format": "mxint8", "gather_format": "bf16"}, {"gather_format": "hif8"}]
    check(world, op, [(a, b, options | common) for options in cases])


@pytest.mark.every_transport
def test_oneshot_deterministic_and_a_users_algorithm(world):
    a, b = operands(world.size, AR)
    cases = [
        {"algorithm": name, "deterministic": d}
        for name in ("oneshot", "fullmesh")
        for d in (True, False)
    ]
    cases += [{"algorithm": example("ring")}]
    common = [{"tile_m": 4, "comm_format": format} for format in (None, "fp8")]
    check(world, AR, [(a, b, case | options) for case in cases for options in common])


@pytest.mark.parametrize("op", OPS)
def test_operand_kinds(world, op):
    size, rng = world.size, np.random.default_rng(2)
    m = 11 * (size if op == RS else 1)

    def each(*shape, dtype=np.float32):
        return [rng.uniform(0.01, 0.5, shape).astype(dtype) for _ in range(size)]

    words = [(s.view(np.uint32).astype(np.int64) | 1 << 46) for s in each(N)]
    whole_bias = [rng.integers(-(2**30), 2**30, N, np.int32) for _ in range(size)]
    kinds = [
        ("float16", None, {"bias": each(N, dtype=np.float16)}),
        ("float32", "bfloat16", {"bias": each(1, N), "out_dtype": "bf16"}),
        ("int8", None, {"bias": whole_bias, "out_dtype": "float32"}),
        ("int8", "int4", {"bias": each(N), "dequant_scale": each(1)}),
        ("int8", None, {"dequant_scale": each(N, dtype=BF16), "pertoken_scale": each(m)}),
        ("int8", None, {"dequant_scale": words, "out_dtype": "float16"}),
        ("int8", None, {"dequant_scale": words[0][0]}),
        ("int8", None, {"dequant_scale": 2}),
        ("float16", "int8", {"antiquant_scale": each(N), "antiquant_offset": each(1)}),
        ("bfloat16", "int4", {"antiquant_scale": each(3, N), "antiquant_group_size": 32}),
        ("float8_e4m3fn", "float8_e5m2", {"dequant_scale": 0.3, "pertoken_scale": each(m, 1)}),
        ("hif8", None, {"bias": each(N)}),
        ("mxfp8", "mxfp4", {"out_dtype": "float32"}),
        ("bfloat16", "mxint4", {}),
    ]
    if op != AG:
        x3 = each(m, N, dtype=BF16)
        kinds += [("bfloat16", None, {"x3": x3}), ("int8", None, {"x3": x3, "comm_format": "fp8"})]
    cases = [
        (*operands(size, op, dtype=a, b_dtype=b), {"tile_m": 4, **options})
        for a, b, options in kinds
    ]
    check(world, op, cases)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.every_transport
def test_transposed_b_leading_axes_and_views(world, op):
    a, b = operands(world.size, op, rows=12, dtype="float32")
    stored = [np.ascontiguousarray(x.T) for x in b]
    cases = [
        (a, b, {}),
        (a, [x.T for x in stored], {}),
        (a, stored, {"transpose_b": True}),
        ([np.asfortranarray(x).astype(">f4") for x in a], [x.astype(">f4") for x in b], {}),
        ([x.reshape(3, -1, K) for x in a], b, {}),
    ]
    first, *same, deep = check(world, op, cases)
    assert_same(same, [first] * 3)
    assert np.ndim(deep[0]) == {AR: 3, NORM: 4}.get(op, 2)


@pytest.mark.parametrize("algorithm", GATHERING)
@pytest.mark.parametrize("op", OPS)
def test_empty_dimensions(world, op, algorithm):
    shapes = [{"rows": 0}, {"k": 0}, {"n": 0}, {"k": 0, "dtype": "int8"}, {"rows": 1}]
    cases = []
    for shape in shapes:
        options = {"algorithm": algorithm, "tile_m": 3, "bias": np.ones(shape.get("n", N))}
        cases.append((*operands(world.size, op, **shape), options))
    cases += [(a, b, {**options, "comm_format": "mxfp4"}) for a, b, options in cases[:3]]
    check(world, op, cases)


def test_every_rank_adds_its_own_bias(world):
    zero, one = np.zeros((4, 4), BF16), np.ones(4, BF16)

    def job(comm):
        everywhere = comm.matmul_all_reduce(zero, zero, bias=one)
        once = {"bias": one, "x3": zero + one} if comm.rank == 0 else {"bias": None}
        return {*everywhere.flat}, {*comm.matmul_all_reduce(zero, zero, **once).flat}

    assert world.run(job) == [({world.size}, {2})] * world.size
    assert "counts N times" in mc2emu.Communicator.matmul_all_reduce.__doc__


@pytest.mark.parametrize("algorithm", GATHERING)
@pytest.mark.parametrize("out_dtype", PLAIN)
@pytest.mark.every_transport
def test_static_int8_communication(world, algorithm, out_dtype):
    a, b = operands(world.size, AR, rows=13, dtype="int8")
    first = np.random.default_rng(3).uniform(0.2, 1.5, N).astype(np.float32)  # some saturate
    options = {"comm_quant_scale_1": first, "comm_quant_scale_2": first[None, ::-1] * 2}
    options |= {"algorithm": algorithm, "out_dtype": out_dtype, "tile_m": 5, "dequant_scale": 1e-3}
    [results] = check(world, AR, [(a, b, options)])
    assert len({result.tobytes() for result in results}) == 1

    def sent(comm):
        comm.matmul_all_reduce(a[comm.rank], b[comm.rank], **options)
        return comm.stats.bytes_sent

    if algorithm != "doublering":  # on which float32 partial sums travel
        shares = sum(-(-rows // world.size) for rows in (5, 5, 3))
        assert world.run(sent) == [2 * (world.size - 1) * shares * N] * world.size


@pytest.mark.parametrize("algorithm", GATHERING)
@pytest.mark.every_transport
def test_the_gathered_rows(world, algorithm):
    options = {"return_gathered": True, "algorithm": algorithm, "tile_m": 4}
    a, b = operands(world.size, AG)
    cases = [(a, b, options), (a, b, {**options, "comm_format": "mxfp4"})]
    cases += [(*operands(world.size, AG, dtype=kind), options) for kind in ("int8", "mxfp4")]
    assert_same(check(world, AG, cases)[0][-1][1], np.concatenate(a))


@pytest.mark.parametrize("algorithm", ["fullmesh", "doublering"])
@pytest.mark.parametrize("op", OPS)
def test_debug_modes(world, op, algorithm):
    a, b = operands(world.size, op)
    msg = planned(world.size, op, a, algorithm=algorithm, tile_m=4)
    options = {"bias": np.ones(N), "pertoken_scale": np.full(len(a[0]), 0.5)}
    options |= {"return_gathered": True} if op == AG else {"comm_format": "int8"}
    modes = [replace(msg, debug_mode=mode) for mode in (0, 1, 4, 2, 16)]
    normal, _, _, *carried = check(world, op, [(a, b, {**options, "msg": m}) for m in modes])
    assert_same(carried, [normal] * 2)
    if op != NORM:

        def sent(comm, msg):
            before = comm.stats.bytes_sent
            result = getattr(comm, op)(a[comm.rank], b[comm.rank], msg=msg)
            return comm.stats.bytes_sent - before, result.any()

        for usual, cube, links in world.run(lambda comm: [sent(comm, m) for m in modes[:3]]):
            assert (cube, links) == ((0, True), (usual[0], False))


@pytest.mark.parametrize("comm_format", [None, "mxfp8"])
def test_a_fused_doublering_reduce_scatter_equals_the_unfused_one(world, comm_format):
    a, b = operands(world.size, RS, rows=12, dtype="int8")

    def job(comm):
        x, y = a[comm.rank], b[comm.rank]
        product = (x.astype(np.int32) @ y.astype(np.int32)).astype(np.float32)
        payload = quantize(product, comm_format) if comm_format else product.astype(BF16)
        options = {"algorithm": "doublering", "comm_format": comm_format}
        fused = [comm.matmul_reduce_scatter(x, y, tile_m=t, **options) for t in (1, 4, 6)]
        return fused, comm.reduce_scatter(payload, algorithm="doublering")

    for fused, unfused in world.run(job):
        assert_same(fused, [unfused] * 3)


def test_the_default_cut_decides_the_bits(world):
    a, b = operands(world.size, AR, rows=1030, dtype="int8", k=8, n=8)
    default, same, other = check(world, AR, [(a, b, {"tile_m": t}) for t in (None, 256, 128)])
    assert_same(default, same)
    assert (default[0].tobytes() == other[0].tobytes()) == (world.size < 3)


def test_deterministic_float64_bits_depend_on_neither_tiles_nor_threads(world):
    a, b = operands(world.size, AR, rows=100, dtype="float32", k=300, n=64)
    results = []
    for threads, tile_m in (1, 100), (2, 33), (1, 7):
        with threadpool_limits(threads):
            results += check(world, AR, [(a, b, {"deterministic": True, "tile_m": tile_m})])
    assert_same(results[1:], [results[0]] * 2)


@pytest.mark.parametrize("op", [AR, RS, AG])
def test_float32_accumulation_is_within_its_error(world, op):
    a, b = operands(world.size, op, dtype="float32", k=500)
    got = world.run(lambda comm: getattr(comm, op)(a[comm.rank], b[comm.rank], tile_m=4))
    ideal = getattr(reference, op)(a, b, tile_m=4)
    sizes = getattr(reference, op)([abs(x) for x in a], [abs(x) for x in b])
    for result, wanted, size in zip(got, ideal, sizes, strict=True):
        assert (np.abs(result - wanted) <= (500 + world.size) * 2.0**-24 * size).all()


def test_int8_sums_are_exact_beyond_float32():
    k = 131071
    a = np.full((1, k), -128, np.int8)
    b = np.stack([a[0], np.where(np.arange(k) % 3, 127, -127).astype(np.int8)], axis=1)
    exact = (a.astype(np.int64) @ b.astype(np.int64))[0]

    def job(comm):
        return comm.matmul_all_reduce(a, b, bias=(7 - exact).astype(np.int32)).tolist()

    assert mc2emu.spawn(job, 1) == [[[7, 7]]]


def test_bare_hifloat8_and_fp4_operands():
    hifloat8 = pytest.importorskip("en_dtypes").hifloat8
    a, b = np.float32([[1.5, -3]]), np.float32([[2], [0.5]])
    x, y = a.astype(hifloat8), b.astype(ml_dtypes.float4_e2m1fn)
    assert mc2emu.spawn(lambda comm: comm.matmul_all_reduce(x, y).item(), 2) == [3, 3]
