"""Formats with e4m3 scales take their tensor scale from the data, wherever they are used."""

import pickle

import numpy as np
import pytest

import mc2emu
from mc2emu import ErrorFeedback, QuantizedTensor, load, quantize, reference, save, spawn
from mc2emu.runtime import _executor

from support import assert_same

SIZES = [1e-30, 1e-4, 1e-3, 1, 1e4, 1e30]


def normal(sizes, *shape):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) * np.float32(size) for size in sizes]


def decibels(got, exact):
    exact = np.asarray(exact, np.float64)
    return 10 * np.log10(np.sum(exact**2) / np.sum((got - exact) ** 2))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    ("format", "least"),
    [
        ("nvfp4", 20),
        ("nvfp4_g32_sr", 16),
        ("int6_e4m3", 30),
        ("uint4_e4m3", 19),
        ("uint4min_e4m3", 18),
    ],
)
def test_precision_does_not_depend_on_the_magnitude(format, least, size, dtype):
    x = normal([size], 64, 256)[0].astype(dtype)
    assert least < decibels(quantize(x, format).dequantize(), x) < least + 3


def test_the_tensor_scale_comes_from_the_finite_values():
    x = np.ones((3, 16), np.float16)
    x[0, :2], x[1, 0] = (np.inf, np.nan), -2688 / 4
    q = quantize(x, "nvfp4")
    assert q.tensor_scale == 0.25
    assert np.isnan(q.dequantize()).all(axis=1).tolist() == [True, False, False]
    assert not quantize(np.zeros(40), "nvfp4").dequantize().any()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("algorithm", ["fullmesh", "doublering", "hierarchical:ranks_per_server=2"])
@pytest.mark.parametrize("payload", ["nvfp4", "int8", "float32"])
def test_sums_in_flight_take_their_scale_from_the_ranks(payload, algorithm, size):
    xs = normal([size, size * 3, 0, size / 50], 8, 256)
    qs = xs if payload == "float32" else [quantize(x, payload) for x in xs]
    options = {"algorithm": algorithm, "partial_format": "nvfp4", "gather_format": "nvfp4"}
    options["out_dtype"] = "float32"

    def rank_main(comm):
        return comm.all_reduce(qs[comm.rank], **options), comm.stats.bytes_sent

    results, sent = zip(*spawn(rank_main, 4), strict=True)
    assert_same(results, reference.all_reduce(qs, **options))
    assert decibels(results[0], sum(xs)) > 15
    predicted = mc2emu.predict_collective(
        "all_reduce", shape=(8, 256), format=payload, ranks=4, **options
    )
    assert predicted.bytes_sent == sent
    assert sum(predicted.bytes_by_level.values()) == sum(sent)


def test_equal_terms_do_not_saturate_their_sum():
    q, options = quantize(np.full(256, 3.0), "nvfp4"), {"gather_format": "nvfp4"}
    [total, *_] = spawn(lambda comm: comm.all_reduce(q, **options), 20)
    assert set(total.tolist()) == {60}


def test_the_scales_travel_and_take_time():
    own, constant = (
        mc2emu.predict_collective("all_gather", shape=(8, 256), format=name, ranks=4)
        for name in ("nvfp4", "nvfp4_ts1")
    )
    assert own.bytes_sent[0] == constant.bytes_sent[0] + 3 * 4
    assert own.time_us > constant.time_us


@pytest.mark.every_transport
@pytest.mark.parametrize("shape", [(7, 40), (4, 3, 16), (1920,)], ids=str)
@pytest.mark.parametrize("format", ["nvfp4", "uint3_e4m3_g16", "uint3min_e4m3_g16"])
def test_joined_tensors_keep_every_value_and_can_be_sent_again(world, format, shape):
    qs = [quantize(x, format) for x in normal(10.0 ** -np.arange(world.size), *shape)]

    def rank_main(comm):
        joined = comm.all_gather(qs[comm.rank])
        total = comm.all_reduce(joined, algorithm="doublering")
        return joined.dequantize(), comm.all_to_all(joined).dequantize(), total

    joined, moved, totals = zip(*world.run(rank_main), strict=True)
    assert_same(joined[0], np.concatenate([q.dequantize() for q in qs]))
    again = reference.all_gather(qs)
    assert_same(moved, list(map(reference.dequantize, reference.all_to_all(again))))
    assert_same(totals, reference.all_reduce(again, algorithm="doublering"))


def test_windows_and_shared_buffers_change_no_bit(monkeypatch):
    monkeypatch.setattr(_executor, "_WINDOW_ELEMENTS", 50_000)
    xs, options = normal([1e-4, 1e-6], 2, 1 << 18), {"gather_format": "nvfp4"}

    def rank_main(comm):
        q = quantize(xs[comm.rank], "nvfp4", out=comm.empty((2, 1 << 18), "nvfp4"))
        joined = comm.all_gather(q, out=comm.empty((4, 1 << 18), "nvfp4"))
        return comm.all_reduce(joined, **options)

    joined = reference.all_gather([reference.quantize(x, "nvfp4") for x in xs])
    assert_same(spawn(rank_main, 2), reference.all_reduce(joined, **options))


def test_a_gathering_matmul_keeps_each_ranks_scale():
    a = [quantize(x, "nvfp4") for x in normal([1e-4, 1, 1e4], 2, 3, 32)]
    b, options = normal([1] * 3, 32, 8), {"return_gathered": True}
    got = spawn(lambda c: c.all_gather_matmul(a[c.rank], b[c.rank], tile_m=4, **options), 3)
    assert_same(got, reference.all_gather_matmul(a, b, **options))
    assert_same(got[0][1].dequantize(), np.vstack([q.dequantize().reshape(6, 32) for q in a]))


@pytest.mark.parametrize("quantized", [False, True])
def test_every_token_of_a_dispatch_and_combine_keeps_its_precision(quantized):
    xs, ids = normal([1e-5, 1e5], 6, 512), [np.arange(6)[:, None] % 4] * 2
    given = [quantize(x, "nvfp4") for x in xs] if quantized else xs
    options = {} if quantized else {"comm_format": "nvfp4"}

    def rank_main(comm):
        got = comm.moe_dispatch(given[comm.rank], ids[0], 4, **options)
        back = comm.moe_combine(got.dequantize(), ids[0], None, 4, comm_format="nvfp4")
        return got.x, back

    rows, tokens = zip(*spawn(rank_main, 2), strict=True)
    assert_same(rows, [got[0] for got in reference.moe_dispatch(given, ids, 4, **options)])
    values = [q.dequantize() for q in rows]
    assert_same(tokens, reference.moe_combine(values, ids, [None] * 2, 4, comm_format="nvfp4"))
    assert min(map(decibels, tokens, xs)) > 18


def test_a_residual_counts_towards_the_tensor_scale():
    [x], feedback = normal([1e-4], 256), ErrorFeedback()
    first, second = (quantize(y, "nvfp4", feedback=feedback).dequantize() for y in (x, 0 * x))
    assert decibels(first + second, x) > 38


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_files_and_pickles_keep_tensor_scales(tmp_path, suffix):
    qs = [quantize(x, "nvfp4") for x in normal([1e-4, 1e4], 2, 32)]
    tensors = {"joined": reference.all_gather(qs)[0], "one": qs[0]}
    save(tmp_path / f"x{suffix}", tensors)
    for got in load(tmp_path / f"x{suffix}"), pickle.loads(pickle.dumps(tensors)):
        assert_same(list(got.values()), list(tensors.values()))


def test_bytes_from_elsewhere_need_their_tensor_scale():
    q = quantize(normal([1e-4], 2, 32)[0], "nvfp4")
    assert_same(QuantizedTensor(q.data, q.scales, "nvfp4", tensor_scale=q.tensor_scale), q)
    for format, value, message in [
        ("nvfp4", None, "needs its tensor_scale"),
        ("nvfp4_ts1", 2, "takes no tensor_scale"),
        ("nvfp4", [1, 2, 3], r"one number or 2, got shape \(3,\)"),
        ("nvfp4", np.nan, "must be finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            QuantizedTensor(q.data, q.scales, format, tensor_scale=value)
