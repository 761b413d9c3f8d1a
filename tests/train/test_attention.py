"""laser_attention and its gradient."""

import tracemalloc

import numpy as np
import pytest

from mc2emu import reference, train
from mc2emu.train import _attention, _passes

from support import BF16, assert_same

SCALE = np.float32(128**-0.5)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(BF16)


def problem(seq=256, kv_seq=None, batch=1, heads=1, groups=1, size=128):
    """Return query, key, value and out_grad in BNSD."""
    keys = batch, groups, kv_seq or seq
    shapes = (batch, heads, seq, size), (*keys, 2 * size - 128), (*keys, 128)
    return [normal(*s, seed=i) for i, s in enumerate([*shapes, (batch, heads, seq, 128)])]


def both_passes(module, q, k, v, d_out, mask=None, **options):
    """Return softmax_max, softmax_sum, out, dq, dk and dv."""
    options.setdefault("head_num", q.shape[1])
    saved = module.laser_attention(q, k, v, mask, **options)
    return [*saved, *module.laser_attention_grad(q, k, v, d_out, *saved, mask, **options)]


def unblocked(q, k, v, d_out, mask=None, scale_value=SCALE, pre_tokens=2**20):
    """The same six from whole float32 matrices, rounded where the NPU rounds."""

    def bf16(x):
        return x.astype(BF16).astype(np.float32)

    def by_group(x):
        return x.reshape(len(x), groups, -1, *x.shape[2:]).sum(axis=2)

    groups, size, padding = k.shape[1], q.shape[3], k.shape[3] - q.shape[3]
    q, k, v, d_out = (bf16(x).repeat(q.shape[1] // x.shape[1], 1) for x in (q, k, v, d_out))
    z = q @ k[..., :size].mT * scale_value
    if mask is not None:
        z[..., (mask != 0) | np.tri(len(mask), k=-pre_tokens - 1, dtype=bool)] = -np.inf
    peak = z.max(axis=3, keepdims=True)
    total = (weights := bf16(np.exp(z - peak))).sum(axis=3, keepdims=True)
    out = bf16(weights @ v / total)
    p = np.exp(z - (peak + np.log(total)))
    ds = bf16(p * (d_out @ v.mT - (out * d_out).sum(axis=3, keepdims=True)))
    dq = ds @ k[..., :size] * scale_value
    dk = np.pad(by_group(ds.mT @ q) * scale_value, [(0, 0)] * 3 + [(0, padding)])
    grads = dq, dk, by_group(bf16(p).mT @ d_out)
    return [peak[..., 0], total[..., 0], *(x.astype(BF16) for x in (out, *grads))]


def errors(got, exact):
    """Return the vendor's measures: the largest and the mean relative error, and the RMS error."""
    error = np.abs(got.astype(float) - exact)
    relative = error / (np.abs(exact) + 1e-7)
    return np.array([relative.max(), relative.mean(), np.sqrt(np.mean(error**2))])


CASES = {
    "dense": ({"seq": 512, "kv_seq": 256, "batch": 2, "heads": 2, "groups": 2}, None),
    "dense, rows of three sections": ({"kv_seq": 8448}, None),
    "causal, one pair of rows": ({"heads": 3}, {}),
    "causal, grouped": ({"seq": 768, "batch": 2, "heads": 4, "groups": 2}, {"scale_value": 0.25}),
    "causal, size 192": ({"seq": 512, "heads": 2, "size": 192}, {"pre_tokens": 512}),
    "window of 256": ({"seq": 1024, "heads": 2}, {"pre_tokens": 256}),
    "window of 512": ({"seq": 768, "batch": 2}, {"pre_tokens": 512}),
}


@pytest.mark.parametrize("case", CASES)
def test_against_float64(case):
    sizes, masking = CASES[case]
    tensors = problem(**sizes)
    options = {} if masking is None else {"mask": train.causal_mask(tensors[0].shape[2]), **masking}
    ours, exact = (both_passes(module, *tensors, **options) for module in (train, reference))
    for got, wanted, peer in zip(ours, exact, unblocked(*tensors, **options), strict=True):
        assert (got.dtype, got.shape) == (peer.dtype, wanted.shape)
        # The vendor's test: errors as multiples of those of another run in low precision.
        floor = 2**-8 if got.dtype == BF16 else 2**-14
        assert (errors(got, wanted) / np.maximum(errors(peer, wanted), floor) < (10, 2, 2)).all()
        assert np.linalg.norm(got.astype(float) - wanted) < 2**-8 * np.linalg.norm(wanted)


@pytest.mark.parametrize("pre_tokens", [256, 512])
def test_it_rounds_where_the_npu_does(pre_tokens):
    # No row is cut into sections here, so only the order of float32 sums can tip a rounding.
    tensors = *problem(512, heads=2), train.causal_mask(512)
    ours = both_passes(train, *tensors, pre_tokens=pre_tokens)
    wanted = unblocked(*tensors, pre_tokens=pre_tokens)
    assert np.median(np.abs(ours[1] / wanted[1] - 1)) < 1e-6
    for got, peer in zip(ours[2:], wanted[2:], strict=True):
        assert np.mean(got == peer) > 0.98


@pytest.mark.parametrize("masking", [None, 512, 256])
def test_the_gradients_against_finite_differences(masking):
    *operands, d_out = problem(512, heads=2)
    mask = masking and train.causal_mask(512)
    options = {"head_num": 2, "pre_tokens": masking or 512}
    ours, exact = (
        both_passes(m, *operands, d_out, mask, **options)[3:] for m in (train, reference)
    )

    def slope(index, direction):
        ends = []
        for step in 1e-5, -1e-5:
            moved = [x.astype(float) for x in operands]
            moved[index] += step * direction
            ends.append(np.sum(reference.laser_attention(*moved, mask, **options)[2] * d_out))
        return (ends[0] - ends[1]) / 2e-5

    for index in range(3):
        direction = normal(*exact[index].shape, seed=9).astype(float)
        wanted = slope(index, direction)
        assert np.sum(exact[index] * direction) == pytest.approx(wanted, rel=1e-6)
        spread = 2**-8 * np.linalg.norm(exact[index])
        assert np.sum(ours[index] * direction) == pytest.approx(wanted, abs=3 * spread)


@pytest.mark.parametrize(("seq", "window"), [(768, 768), (768, 256), (4352, 512), (16384, 256)])
def test_equal_scores_average_exactly_the_visible_values(seq, window):
    # The two longest have groups of cores, which share the lines of some blocks.
    zeros, v = np.zeros((1, 1, seq, 128), BF16), (4 * normal(1, 1, seq, 128)).astype(int)
    got = train.laser_attention(
        zeros, zeros, v.astype(BF16), train.causal_mask(seq), head_num=1, pre_tokens=window
    )
    sums = np.cumsum(v, axis=2, dtype=np.float32)
    sums[:, :, window + 1 :] -= sums[:, :, : -window - 1].copy()
    seen = np.minimum(np.arange(seq, dtype=np.float32), window)[None, None] + 1
    assert np.array_equal(got[0], 0 * seen)
    assert_same(got[1:], (seen, (sums / seen[..., None]).astype(BF16)))


@pytest.mark.parametrize("winner", [0, 4096, 8447])
def test_online_softmax_forgets_what_a_later_score_dwarfs(winner):
    q, k, v, _ = problem(kv_seq=8448)
    q[...], k[0, 0, winner] = 1, 64
    _, total, out = train.laser_attention(q, k, v, head_num=1)
    assert (total == 1).all()
    assert (out == v[0, 0, winner]).all()


def test_hidden_blocks_are_never_computed():
    # A weight of 0 times NaN would be NaN.
    q, k, v, d_out = problem(1024)
    k[:, :, 384:512] = v[:, :, 384:512] = np.nan
    _, _, out, dq, _, _ = both_passes(
        train, q, k, v, d_out, train.causal_mask(1024), pre_tokens=256
    )
    assert (
        np.isnan([out, dq]).reshape(2, 8, -1).mean(axis=2).tolist()
        == [[0, 0, 0, 1, 1, 1, 0, 0]] * 2
    )
    _, _, out, dq, _, _ = both_passes(train, q, k, v, d_out, train.causal_mask(1024))
    assert np.isnan([out, dq]).reshape(2, 8, -1).mean(axis=2).tolist() == [[0] * 3 + [1] * 5] * 2


def test_the_passes_do_what_their_schedules_say(monkeypatch):
    def spy(*arguments, **options):
        schedules.append(train.attention_schedule(*arguments, **options))
        return schedules[-1]

    schedules, done, cube1 = [], [], _passes._cube1
    monkeypatch.setattr(_attention, "attention_schedule", spy)
    monkeypatch.setattr(_passes, "_cube1", lambda task, *x: done.append(task) or cube1(task, *x))
    for pre_tokens in 1024, 256:
        both_passes(train, *problem(1024), train.causal_mask(1024), pre_tokens=pre_tokens)
    assert [s.scheduler for s in schedules] == ["online", "backward", "row_group", "backward"]
    times = {"online": 1, "row_group": 1, "backward": 2}  # the scores, and their gradient
    assert done == [t for s in schedules for t in s.tasks for _ in range(times[s.scheduler])]


def test_no_score_matrix_is_held():
    tensors = *problem(4096), train.causal_mask(4096)
    tracemalloc.start()
    both_passes(train, *tensors)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096 * 4096 * BF16.itemsize


@pytest.mark.parametrize("module", [train, reference])
def test_sbh_is_bnsd_in_another_order(module):
    def sbh(x):
        return np.einsum("bnsd->sbnd", x.astype(float)).reshape(x.shape[2], 2, -1).astype(x.dtype)

    tensors = problem(256, 512, batch=2, heads=4, groups=2, size=192)
    wanted = both_passes(module, *tensors)
    tensors[1][..., 192:] = np.nan  # the key's padding
    got = both_passes(module, *map(sbh, tensors), head_num=4, input_layout="SBH")
    assert_same(got, [*wanted[:2], *map(sbh, wanted[2:])])
    assert not wanted[4][..., 192:].any()


def test_what_changes_nothing():
    tensors, mask = problem(512), train.causal_mask(512)
    idle = {"keep_prob": 0.5, "next_tokens": 7, "sparse_mode": 3, "pre_tokens": 256}
    assert_same(both_passes(train, *tensors, **idle), both_passes(train, *tensors))
    wanted = both_passes(train, *tensors, mask)
    for same in np.triu(np.ones((512, 512), bool), 1), mask.astype(">f2"), -(0 - mask.astype("f4")):
        assert_same(both_passes(train, *tensors, same), wanted)
    strided = [np.broadcast_to(np.asfortranarray(x), x.shape) for x in tensors]
    assert_same(both_passes(train, *strided, mask), wanted)
    swapped = [x.byteswap().view(BF16.newbyteorder()) for x in (*tensors, mask)]
    assert_same(both_passes(train, *swapped), wanted)


def test_overflow_gives_nan_in_its_own_row_and_no_warning():
    q, k, v, d_out = problem()
    q[0, 0, 5] = 3e38
    _, _, out, dq, _, _ = both_passes(train, q, k, v, d_out)
    assert np.flatnonzero(np.isnan(out + dq).any(axis=3)).tolist() == [5]


def with_a_hole(seq):
    mask = train.causal_mask(seq).copy()
    mask[500, 3] = 1
    return mask


def zeros(*shape):
    return np.broadcast_to(np.zeros((), BF16), shape)


WIDE = {"query": zeros(1, 2, 512, 192), "key": zeros(1, 1, 512, 256)}
SBH = {"input_layout": "SBH", "query": zeros(512, 1, 384), "key": zeros(512, 1, 256)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"head_num": 0}, "head_num must be at least 1"),
        ({"head_num": 513}, "head_num must be at most 512"),
        ({"head_num": 4}, r"query must be \(batch, heads, tokens, head size\), here \(any, 4, "),
        ({"input_layout": "BSH"}, "input_layout must be 'BNSD' or 'SBH', got 'BSH'"),
        ({"scale_value": 0}, "scale_value must be above 0 and at most 1"),
        ({"scale_value": 1.5}, "at most 1, got 1.5"),
        ({"inner_precise": 0}, "inner_precise must be 1"),
        ({"pre_tokens": 0}, "pre_tokens must be a positive multiple of 256, got 0"),
        ({"pre_tokens": 128}, "pre_tokens must be a positive multiple of 256, got 128"),
        ({"pre_tokens": 768}, "pre_tokens must be at most 512"),
        ({**WIDE, "pre_tokens": 256}, "pre_tokens must be S, 512, at head size 192"),
        ({**WIDE, "key": zeros(1, 1, 512, 192)}, r"key must be .* here \(1, any, any, 256\)"),
        ({"query": zeros(1, 2, 512, 64)}, "head size of query must be 128 or 192, got 64"),
        ({"query": zeros(1, 2, 384, 128)}, "length of query must be a positive multiple of 256"),
        ({"query": np.zeros((1, 2, 512, 128), "f2")}, "query must be an array of bfloat16, got an"),
        ({"value": zeros(1, 1, 256, 128)}, r"value must be .* here \(1, 1, 512, 128\)"),
        (dict.fromkeys(["key", "value"], zeros(1, 3, 512, 128)), "must divide head_num, 2; got 3"),
        (dict.fromkeys(["key", "value"], zeros(1, 1, 128, 128)), "length of key must be a positi"),
        (dict.fromkeys(["key", "value"], zeros(1, 1, 256, 128)), "needs S = Skv, got 512 and 256"),
        ({**SBH, "query": zeros(512, 1, 256)}, r"query must be \(tokens, batch, heads \* 192\)"),
        ({**SBH, "key": zeros(512, 1, 384)}, r"key must be \(tokens, batch, heads \* 256\)"),
        ({"atten_mask": train.causal_mask(256)}, r"atten_mask must be \(S, S\), here \(512, 512\)"),
        ({"atten_mask": zeros(512, 512)}, r"1 above the diagonal .* got 0(.0)? at \(0, 1\)"),
        ({"atten_mask": with_a_hole(512)}, r"got 1(.0)? at \(500, 3\)"),
        (
            dict.fromkeys(["query", "key", "value"], zeros(1, 2, 2**30, 128))
            | {"atten_mask": train.causal_mask(512)},
            "one call is limited to",
        ),
    ],
)
def test_limits(changes, message):
    key = zeros(1, 1, 512, 128)
    good = {"query": zeros(1, 2, 512, 128), "key": key, "value": key, "head_num": 2}
    with pytest.raises((ValueError, TypeError), match=message):
        train.laser_attention(**good | {"atten_mask": train.causal_mask(512)} | changes)


@pytest.mark.parametrize("index", range(4))
def test_the_gradient_checks_its_further_tensors(index):
    q, k, v, d_out = problem()
    given = [d_out, *train.laser_attention(q, k, v, head_num=1)]
    name = ["out_grad", "softmax_max", "softmax_sum", "out"][index]
    for error, bad in (ValueError, given[index][0]), (TypeError, given[index].astype(float)):
        with pytest.raises(error, match=f"^{name} must be"):
            train.laser_attention_grad(
                q, k, v, *given[:index], bad, *given[index + 1 :], head_num=1
            )


def test_large_scores_keep_their_gradient():
    q, ones = (np.full((1, 1, 256, 128), value, "bfloat16") for value in (10000, 1))
    saved = train.laser_attention(q, q, ones, head_num=1)
    assert (train.laser_attention_grad(q, q, ones, ones, *saved, head_num=1)[2] == 1).all()
