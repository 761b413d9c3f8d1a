"""Codecs, the open formats, stochastic rounding and error feedback in the operators."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import mc2emu
from mc2emu import Codec, ErrorFeedback, RankExitError, quantize, reference, spawn
from mc2emu._operators import FUSED
from mc2emu.runtime import _executor

import strategies
from support import ALGORITHMS, SIGN, assert_same, by_sign

ODD = Codec("odd", 3, 6, lambda x: x.astype("f2").view("u1"), lambda data: data.view("f2"))
SOME = [SIGN, ODD, "uint3_fp16_g8", "nvfp4", "int5_bf16_g16_sr", "mxfp4_sr"]


def normal(ranks, *shape):
    return list(np.random.default_rng(0).standard_normal((ranks, *shape), np.float32))


@settings(max_examples=120)
@given(
    formats=st.lists(strategies.any_formats | st.sampled_from([SIGN, ODD]), min_size=3, max_size=3),
    algorithm=st.sampled_from([*ALGORITHMS, "halvingdoubling", "hierarchical:ranks_per_server=2"]),
    shape=st.sampled_from([(5, 70), (333,), (2, 3, 1100)]),
    ranks=st.sampled_from([2, 4, 6]),
    seed=st.none() | strategies.seeds,
)
def test_sums_equal_the_reference(formats, algorithm, shape, ranks, seed):
    payload, partial, gather = formats
    qs = [quantize(x + 3, payload, seed=r + 5) for r, x in enumerate(normal(ranks, *shape))]
    options = {"algorithm": algorithm, "partial_format": [partial, payload], "seed": seed}
    op = "reduce_scatter" if len(shape) == 3 and algorithm != "oneshot" else "all_reduce"
    if op == "all_reduce" and algorithm != "oneshot":
        options["gather_format"] = gather
    got = spawn(lambda comm: getattr(comm, op)(qs[comm.rank], **options), ranks)
    assert_same(got, getattr(reference, op)(qs, **options))


@pytest.mark.every_transport
@pytest.mark.parametrize("format", SOME, ids=str)
def test_every_collective_moves_any_format(world, format):
    qs = [quantize(x, format, seed=r) for r, x in enumerate(normal(world.size, 9, 100))]
    flat = [quantize(x, format) for x in normal(world.size, 192 * world.size)]
    ring = {"algorithm": "doublering", "gather_format": format}
    for op, inputs, options in [
        ("all_reduce", qs, ring),
        ("all_gather", qs, {}),
        ("all_to_all", qs, {}),
        ("all_to_all", flat, {}),
    ]:
        got = world.run(
            lambda c, op=op, x=inputs, o=options: _bytes(getattr(c, op)(x[c.rank], **o))
        )
        assert_same(got, list(map(_bytes, getattr(reference, op)(inputs, **options))))


def _bytes(x):
    return x if isinstance(x, np.ndarray) else (x.data, x.scales, x.dequantize())


@pytest.mark.parametrize("algorithm", ["fullmesh", "doublering"])
def test_the_sign_codec_equals_the_same_arithmetic_by_hand(algorithm):
    xs, ranks = normal(4, 8, 128), 4

    def rank_main(comm):
        q = quantize(xs[comm.rank], SIGN)
        y = comm.reduce_scatter(q, algorithm=algorithm, out_dtype="float32")
        return y, comm.stats.bytes_sent

    results, sent = zip(*spawn(rank_main, ranks), strict=True)
    for owner, y in enumerate(results):
        # The owner's first row comes round the ring one way, and its second the other.
        for row, way in (2 * owner, 1), (2 * owner + 1, -1):
            if algorithm == "fullmesh":
                order = [(owner + step) % ranks for step in range(ranks)]
            else:
                order = [(owner + way * step) % ranks for step in range(1, ranks + 1)]
            total = by_sign(xs[order[0]][row])
            for hop, rank in enumerate(order[1:]):
                total = by_sign(total) if hop and algorithm == "doublering" else total
                total = total + by_sign(xs[rank][row])
            assert_same(y[row % 2], total)
    predicted = mc2emu.predict_collective(
        "reduce_scatter", shape=(8, 128), format=SIGN, ranks=4, algorithm=algorithm
    )
    assert tuple(predicted.bytes_sent) == sent == (3 * 2 * 2 * 12,) * ranks


def test_the_sign_codec_in_a_fused_operator_equals_the_same_arithmetic_by_hand():
    a, b = (np.rint(4 * np.stack(normal(2, *shape))) for shape in [(6, 16), (16, 128)])
    options = {"comm_format": SIGN, "tile_m": 4}

    def rank_main(comm):
        return comm.matmul_all_reduce(a[comm.rank], b[comm.rank], **options), comm.stats.bytes_sent

    results, sent = zip(*spawn(rank_main, 2), strict=True)
    assert_same(results, [by_sign(by_sign(a[0] @ b[0]) + by_sign(a[1] @ b[1]))] * 2)
    predicted = mc2emu.predict_fused(
        mc2emu.plan("matmul_all_reduce", m=6, k=16, n=128, ranks=2, dtype="float32", **options)
    )
    assert tuple(predicted.bytes_sent) == sent


@pytest.mark.parametrize("format", SOME, ids=str)
@pytest.mark.parametrize("algorithm", ["fullmesh", "doublering"])
@pytest.mark.parametrize("op", list(FUSED))
def test_fused_operators_equal_the_reference(op, algorithm, format):
    a, b = normal(3, 21, 30), normal(3, 90 if op == "all_to_all_matmul" else 30, 75)
    options = {"comm_format": format, "tile_m": 3, "seed": 9}
    options["algorithm"] = "fullmesh" if "all_to_all" in op else algorithm
    more = [*normal(1, 21, 75), *normal(1, 75)] if op.endswith("norm") else []
    got = spawn(lambda comm: getattr(comm, op)(a[comm.rank], b[comm.rank], *more, **options), 3)
    assert_same(got, getattr(reference, op)(a, b, *more, **options))


def test_draws_and_residuals_do_not_depend_on_the_window(monkeypatch):
    xs, options = normal(3, 40_000), {"algorithm": "doublering", "gather_format": "int4_sr"}

    def steps(feedbacks):
        def rank_main(comm):
            q = quantize(xs[comm.rank], "int4_sr", seed=comm.rank)
            return comm.all_reduce(q, feedback=feedbacks[comm.rank], **options)

        return spawn(rank_main, 3)

    feedbacks = [ErrorFeedback() for _ in xs]
    wanted, feedbacks = [steps(feedbacks), steps(feedbacks)], [ErrorFeedback() for _ in xs]
    first = steps(feedbacks)
    monkeypatch.setattr(_executor, "_WINDOW_ELEMENTS", 1000)
    assert_same([first, steps(feedbacks)], wanted)


@pytest.mark.every_transport
@pytest.mark.parametrize("format", ["uint3_fp16_g32_sr", SIGN], ids=str)
def test_shared_buffers_change_no_draw_and_no_residual(world, format):
    xs = normal(world.size, world.size << 17)

    def rank_main(comm, shared):
        feedback, options = ErrorFeedback(), {"algorithm": "doublering", "gather_format": format}
        own = (comm.empty(xs[0].shape, kind) if shared else None for kind in (format, "bfloat16"))
        q, out = own
        for step in range(2):
            q = quantize(xs[comm.rank], format, seed=step + comm.rank, feedback=feedback, out=q)
            out = comm.all_reduce(q, feedback=feedback, out=out, **options)
        return np.array(out)

    with_messages = world.run(partial(rank_main, shared=False), link_gb_per_s=1e3)
    assert_same(world.run(partial(rank_main, shared=True)), with_messages)


def test_ranks_and_hops_draw_apart():
    """Equal draws on equal values would make the error grow as the ranks, not as their root."""
    a, b = np.full((64, 1), 1, np.float32), np.float32([[7, *[0.5] * 127]])
    y = spawn(lambda c: c.matmul_all_reduce(a, b, comm_format="int4_sr", gather_format="fp32"), 8)
    assert y[0][:, 1:].mean() == pytest.approx(4, abs=0.05)
    assert y[0][:, 1:].var() == pytest.approx(8 / 4, rel=0.05)


@pytest.mark.parametrize("algorithm", ["fullmesh", "doublering", "hierarchical:ranks_per_server=2"])
def test_feedback_covers_the_payload_and_every_requantized_sum(algorithm):
    xs, options = normal(4, 512), {"gather_format": "int3", "out_dtype": "float32"}

    def drift(payloads, sums):
        def rank_main(comm):
            feedback, total = ErrorFeedback(), 0
            for _ in range(50):
                q = quantize(xs[comm.rank], "int3", feedback=feedback if payloads else None)
                own = {"feedback": feedback} if sums else {}
                total += comm.all_reduce(q, algorithm=algorithm, **own, **options)
            return total / 50

        return np.std(spawn(rank_main, 4)[0] - sum(xs))

    assert drift(True, True) < min(drift(True, False), drift(False, True)) / 3


def test_feedback_serves_one_call():
    def rank_main(comm):
        q, feedback = quantize(np.ones(256), "int4"), ErrorFeedback()
        comm.all_reduce(q, gather_format="int4", feedback=feedback)
        with pytest.raises(ValueError, match=r"fullmesh all_reduce .* not of a doublering"):
            comm.all_reduce(q, gather_format="int4", algorithm="doublering", feedback=feedback)

    spawn(rank_main, 2)


def test_ranks_check_that_they_have_the_same_codec():
    other = Codec("sign", 64, 12, lambda x: SIGN.encode(-x), SIGN.decode)
    broken = Codec("sign", 64, 12, lambda x: x, SIGN.decode)

    def rank_main(comm):
        x = np.ones(64, np.float32)
        with pytest.raises(ValueError, match=r"disagree on the codec: sign .* on rank 0, sign"):
            comm.all_reduce(x, gather_format=other if comm.rank else SIGN)
        with pytest.raises(ValueError, match="codec sign: encode must return an array of shape"):
            comm.matmul_all_reduce(x[None], x[:, None], comm_format=broken if comm.rank else SIGN)
        return comm.all_reduce(x, gather_format=SIGN)[0]

    assert spawn(rank_main, 2) == [2, 2]


def test_a_codec_that_fails_on_one_ranks_data_is_named_on_every_rank():
    def decode(data):
        if np.any((x := SIGN.decode(data)) > 1e6):
            raise OverflowError("too large")
        return x

    picky = Codec("picky", 64, 12, SIGN.encode, decode)

    def rank_main(comm):
        x = np.ones((3, 64), np.float32)
        x[1] = 1e9
        with pytest.raises((ValueError, RankExitError), match="codec picky: decode raised Overfl"):
            comm.reduce_scatter(quantize(x, picky))

    spawn(rank_main, 3)


def test_a_codec_is_timed_by_its_cost_or_else_marked():
    def predicted(cost):
        codec = Codec("sign", 64, 12, SIGN.encode, SIGN.decode, cost=cost)
        return mc2emu.predict_collective("all_reduce", shape=(4096, 4096), format=codec, ranks=8)

    unknown, cheap, dear = map(predicted, [None, (4, 2), (400, 200)])
    assert unknown.time_us == cheap.time_us < dear.time_us
    assert ["no cost" in " ".join(x.uncalibrated) for x in (unknown, cheap)] == [True, False]
