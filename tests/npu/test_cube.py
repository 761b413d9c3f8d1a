"""The Cube's order of summation."""

import threading
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from ml_dtypes import bfloat16
from threadpoolctl import threadpool_limits

from mc2emu import _cores, quantize, reference, spawn
from mc2emu._core import _native
from mc2emu.npu import _cube, _matmul, _weights
from mc2emu.reference._cube import in_blocks

import measured_mlp
from support import assert_same

DTYPES = np.float32, np.float16, bfloat16


def multiply(a, b, **options):
    return spawn(lambda comm: comm.matmul_all_reduce(a, b, out_dtype="float32", **options), 1)[0]


def spread(rng, shape, dtype, binades=12):
    """Values so far apart that their order of summation shows."""
    sizes = 2.0 ** rng.integers(-binades, binades // 2, shape)
    return (rng.standard_normal(shape) * sizes).astype(dtype)


def native(a, b, start, block):
    sums = np.full((len(a), b.shape[1]), start, np.float32)
    _cube.add_products(a, b, sums, block)
    return sums


def check(a, b, start=0.0, block=16):
    with np.errstate(all="ignore"):
        wanted = in_blocks(a, b, start, block)
    np.testing.assert_array_equal(native(a, b, start, block).view("u4"), wanted.view("u4"))


def mlp(operands, **options):
    given, made, relu = measured_mlp.inputs(), {}, operands == "float32"

    def product(a, b, **own):
        return multiply(a.astype(operands), b.astype(operands), **options, **own)

    xs = [given["x"]]
    for i in range(3):
        w, bias = given[f"w{i}"], given[f"b{i}"]
        made[f"f{i}"] = y = product(xs[i], w.T, bias=bias) if relu else product(xs[i], w.T) + bias
        xs.append(np.maximum(y, 0) if relu else y)
    made["g"] = dy = (y - given["y"]) * np.float32(0.02)
    for i in 2, 1, 0:
        made[f"dw{i}"] = product(dy.T, xs[i])
        if i:
            made[f"dx{i}"] = dy = product(dy, given[f"w{i}"])
            dy = dy * (xs[i] > 0) if relu else dy
    return measured_mlp.extremes(made)


@pytest.mark.parametrize("operands", ["float16", "float32"])
def test_all_values_from_hardware(operands, kernel_path):
    wanted = measured_mlp.measured(operands)
    assert len(wanted) == 18
    assert mlp(operands) == wanted
    assert mlp(operands, accumulate="float64") != wanted


@pytest.mark.parametrize(("dtype", "block"), [(np.float16, 16), (bfloat16, 16), (np.float32, 4)])
def test_a_block_is_added_exactly_and_rounded_once(dtype, block):
    rng = np.random.default_rng(0)
    a, b, bias = (spread(rng, shape, dtype, 4) for shape in [(3, 70), (70, 5), 5])
    got = multiply(a, b, bias=bias)
    for i, j in np.ndindex(got.shape):
        pairs = zip(a[i], b[:, j], strict=True)
        terms, total = [Fraction(float(x)) * Fraction(float(y)) for x, y in pairs], bias[j]
        for first in range(0, 70, block):
            total = np.float32(float(Fraction(float(total)) + sum(terms[first : first + block])))
        assert got[i, j] == total


def test_the_blocks_are_of_4_if_either_operand_is_float32_and_the_bias_comes_first():
    a, bias = np.full((1, 16), 2.0**-13), np.float32([1])
    b = np.full((16, 1), 2.0**-13)  # a block of 4 adds half an ulp, which a tie then drops
    for left, right, wanted in [("f2", "f2", 1 + 2.0**-22), ("f2", "f4", 1), ("f4", "f2", 1)]:
        assert multiply(a.astype(left), b.astype(right), bias=bias) == wanted


LAYOUTS = [
    lambda x: x,
    np.asfortranarray,
    lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    lambda x: np.ascontiguousarray(x[::-1, ::-1])[::-1, ::-1],
    lambda x: np.pad(x, 3)[3:-3, 3:-3],
    lambda x: np.broadcast_to(x[:1], x.shape),
]


@pytest.mark.parametrize("m", [1, 2, 3, 4, 5, 7, 18, 19, 50, 101])
def test_any_shape_dtype_and_layout(m, kernel_path):
    rng = np.random.default_rng(m)
    for k in 0, 1, 15, 17, 32, 64, 100, 270, 531:
        n = rng.choice([1, 7, 32, 33, 96, 141])
        a, b = (
            LAYOUTS[rng.integers(6)](spread(rng, shape, DTYPES[rng.integers(3)]))
            for shape in [(m, k), (k, n)]
        )
        check(a, b, spread(rng, n, np.float32), int(rng.choice([4, 16])))


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("m", "k", "n"), [(1, 4200, 70), (3, 4130, 9), (97, 20, 2100)])
def test_past_the_ends_of_the_panels(m, k, n, dtype, layout, kernel_path):
    rng = np.random.default_rng(1)
    for block in 4, 16:
        check(spread(rng, (m, k), dtype), layout(spread(rng, (k, n), dtype)), block=block)


@pytest.mark.parametrize("m", [1, 5, 40])
@pytest.mark.parametrize("dtype", DTYPES)
def test_any_bits(m, dtype, kernel_path):
    """Random codes overflow, underflow, and span more than float64 holds."""
    rng, size = np.random.default_rng(2), np.dtype(dtype).itemsize

    def codes(shape, mask):
        return (rng.integers(0, 256**size, shape) & mask).astype(f"u{size}").view(dtype)

    for cleared in 0, 0x4000, 0x7C00, 0x7F80:  # exponent bits
        a, b = codes((m, 35), -1), codes((35, 64), ~(cleared << 8 * size - 16))
        for left in a, codes((m, 35), ~(0x4000 << 8 * size - 16)):
            check(left, b)
            check(left, np.asfortranarray(b), block=4)


@pytest.mark.parametrize("m", [1, 40])
def test_special_values(m, kernel_path):
    def dot(a, b, start=0.0):
        sums = native(np.tile(np.array(a, bfloat16), (m, 1)), np.array([b], bfloat16).T, start, 16)
        return sums[-1, 0].tobytes()

    big, tiny, inf = 2.0**127, 2.0**-133, np.inf
    for a, b, start, wanted in [
        ([inf, 1], [0, 1], 0, np.nan),
        ([inf, inf], [1, -1], 0, np.nan),
        ([-np.nan], [1], 0, np.nan),
        ([], [], -np.nan, np.nan),
        ([inf], [-1], 0, -inf),
        ([big, big], [4, -4], 1, 0),  # a block does not overflow within
        ([big, *[0] * 15, big], [4, *[0] * 15, -4], 0, inf),
        ([tiny], [2.0**-16], 0, 2.0**-149),
        ([tiny] * 3, [2.0**-17] * 3, 0, 2.0**-148),
        ([-0.0], [1], -0.0, -0.0),
        ([-0.0], [1], 0.0, 0.0),
    ]:
        assert dot(a, b, start) == np.float32(wanted).tobytes(), (a, b)


@pytest.mark.parametrize(("m", "k", "n"), [(1, 4096, 2100), (333, 512, 70), (70, 512, 333)])
def test_any_number_of_threads(m, k, n, monkeypatch):
    rng = np.random.default_rng(3)
    a, b = spread(rng, (m, k), bfloat16), spread(rng, (k, n), bfloat16)
    wanted = in_blocks(a, b, 0.0, 16)
    for threads in 1, 2, 3, 64:
        monkeypatch.setattr(_cube, "matmul_threads", lambda threads=threads: threads)
        assert_same(native(a, b, 0.0, 16), wanted)


def test_a_matmul_takes_its_ranks_share_of_the_cores_within_the_users_limit(monkeypatch):
    monkeypatch.setattr(_cores, "cores", lambda: list(range(6)))
    for limit, ranks, wanted in [(8, 2, 3), (8, 7, 1), (2, 1, 2)]:
        with threadpool_limits(limit):
            assert spawn(lambda _: _cores.matmul_threads(), ranks) == [wanted] * ranks


def test_other_threads_run_meanwhile():
    a, sums = np.ones((700, 700), np.float32), np.zeros((700, 700), np.float32)
    worker = threading.Thread(target=_cube.add_products, args=(a, a, sums, 4))
    worker.start()
    seen = set()
    while worker.is_alive():
        seen.add(float(sums[0, 0]))
    assert seen - {0, 700}


@pytest.mark.parametrize("kind", ["bfloat16", "mxfp4", "nvfp4", "float8_e4m3fn", "antiquant"])
@pytest.mark.parametrize("tile_m", [7, 150])
def test_any_turns_bands_and_panels(kind, tile_m, monkeypatch):
    monkeypatch.setattr(_matmul, "_BAND_ELEMENTS", 1)
    monkeypatch.setattr(_weights, "_PANEL_ELEMENTS", 1)
    rng = np.random.default_rng(4)
    a, b = spread(rng, (150, 96), bfloat16, 6), spread(rng, (96, 75), bfloat16, 6)
    options = {"bias": b[0], "x3": a[:, :75], "pertoken_scale": a[:, 0], "tile_m": tile_m}
    if kind == "antiquant":
        options |= {"antiquant_scale": b[:3], "antiquant_offset": b[3:6]}
        options["antiquant_group_size"], b = 32, rng.integers(-128, 128, b.shape, np.int8)
    elif kind.endswith("fp4"):
        a, b = quantize(a, kind), quantize(b.T, kind)
    else:
        a, b = a.astype(kind), b.astype(kind)
    [wanted] = reference.matmul_all_reduce([a], [b], out_dtype="float32", **options)
    assert_same(multiply(a, b, **options), wanted)


@pytest.mark.parametrize("kind", ["bfloat16", "int8", "mxfp8"])
def test_a_large_weight_is_never_widened(kind):
    b = np.ones((4096, 4096), "int8" if kind == "int8" else bfloat16)
    b = quantize(b, kind) if kind == "mxfp8" else b
    options = {"antiquant_scale": np.float32([1])} if kind == "int8" else {}
    tracemalloc.start()
    y = multiply(np.ones((1, 4096), bfloat16), b, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (y == 4096).all()
    assert peak < 32 << 20


@pytest.mark.parametrize(
    ("a", "b", "sums", "block", "message"),
    [
        ((2, 3), (4, 5), np.zeros((2, 5), "f"), 16, "does not fit"),
        ((2, 3), (3, 5), np.zeros((3, 5), "f"), 16, "does not fit"),
        ((2, 3), (3, 5), np.zeros((5, 2), "f").T, 16, "row-major"),
        ((2, 3), (3, 5), np.zeros((2, 5), "f"), 5, "4 or 16"),
    ],
)
def test_the_core_refuses_what_would_leave_its_buffers(a, b, sums, block, message):
    operands = [("float16", np.zeros(shape, "u2")) for shape in (a, b)]
    with pytest.raises(ValueError, match=message):
        _native.add_products(*operands, sums, block, 1)
