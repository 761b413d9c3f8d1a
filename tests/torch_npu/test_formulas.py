"""The single-device functions, each against its formula in float64, written out with loops."""

import itertools

import pytest

from tensors import npu, torch

pytestmark = pytest.mark.torch

CAUSAL = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def normal(*shapes, dtype=torch.bfloat16):
    return [torch.randn(shape).to(dtype) for shape in shapes]


def close(got, wanted):
    """Allow one rounding to the result's type, and float32's errors."""
    step = torch.finfo(got.dtype).eps if got.is_floating_point() else 0
    wanted = torch.as_tensor(wanted, dtype=torch.float64)
    torch.testing.assert_close(got.double(), wanted, rtol=step, atol=2e-5, equal_nan=True)


def check(function, formula, *operands, gradients=True):
    """Compare the first results and, for a random gradient of that, the operands' gradients."""
    sides = [
        [x.to(t or x.dtype, copy=True).requires_grad_() for x in operands]
        for t in (None, torch.float64)
    ]
    got, wanted = function(*sides[0]), formula(*sides[1])
    close(first := got[0] if isinstance(got, tuple) else got, wanted)
    assert first.dtype == operands[0].dtype
    gradient = torch.randn_like(first)
    if not gradients:
        with pytest.raises(RuntimeError, match="has no gradient"):
            first.backward(gradient)
        return got
    first.backward(gradient), wanted.backward(gradient.double())
    for own, other in zip(*sides, strict=True):
        close(own.grad, other.grad)
    return got


def rms(x, gamma, axes=-1):
    return x / (x.square().mean(axes, keepdim=True) + 1e-3).sqrt() * gamma


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_norms(dtype):
    x, other, gamma = normal((3, 4, 8), (3, 4, 8), (4, 8), dtype=dtype)
    _, rstd = check(lambda *a: npu.npu_rms_norm(*a, 1e-3), lambda *a: rms(*a, (1, 2)), x, gamma)
    close(rstd, (x.double().square().mean((1, 2), keepdim=True) + 1e-3) ** -0.5)
    wide = [each.double().requires_grad_() for each in (x, gamma)]
    wanted = torch.autograd.grad(rms(*wide, (1, 2)), wide, other.double())
    for pair in zip(npu.npu_rms_norm_backward(other, x, gamma, rstd), wanted, strict=True):
        close(*pair)
    added, formula = lambda *a: npu.npu_add_rms_norm(*a, 1e-3), lambda a, b, g: rms(a + b, g)
    assert check(added, formula, x, other, gamma[0], gradients=False)[2].equal(x + other)


def test_softmax_swiglu_and_casts():
    [x], mask = normal((2, 2, 32, 32)), CAUSAL[None, None, :32, :32]
    softmax = lambda x: (x * 0.5).exp() * ~mask / ((x * 0.5).exp() * ~mask).sum(-1, keepdim=True)  # noqa: E731
    check(lambda x: npu.npu_scaled_masked_softmax(x, mask, 0.5), softmax, x)
    check(lambda x: npu.npu_swiglu(x, 1), lambda x: x[:, :1] * x[:, :1].sigmoid() * x[:, 1:], x)
    check(lambda x: npu.npu_format_cast(x, 29), torch.clone, x)
    check(lambda x: npu.npu_dtype_cast(x, x.dtype), torch.clone, x)


def rotation(size, pairs):
    """The matrix that turns each pair (a, b) into (-b, a)."""
    matrix = torch.zeros(size, size, dtype=torch.float64)
    for i in range(size // 2):
        a, b = (2 * i, 2 * i + 1) if pairs else (i, i + size // 2)
        matrix[b, a], matrix[a, b] = -1, 1
    return matrix


@pytest.mark.parametrize("mode", ["half", "interleave"])
def test_rotary_mul(mode):
    operands, turn = normal((2, 3, 4, 8), (1, 3, 1, 8), (1, 3, 1, 8)), rotation(8, mode != "half")
    for options in {"rotary_mode": mode}, {"rotate": turn.bfloat16()}:
        function = lambda *a: npu.npu_rotary_mul(*a, **options)  # noqa: B023, E731
        check(function, lambda x, cos, sin: x * cos + x @ turn * sin, *operands)


def test_interleave_rope():
    def formula(x, cos, sin):
        x = torch.cat([x[..., ::2], x[..., 1::2]], -1)
        return x * cos + x @ rotation(64, False) * sin

    operands = normal((2, 3, 4, 64), (2, 1, 4, 64), (2, 1, 4, 64))
    check(npu.npu_interleave_rope, formula, *operands, gradients=False)


@pytest.mark.parametrize("mode", ["half", "interleaved"])
@pytest.mark.parametrize(
    ("sections", "cache_mode", "rows"),
    [
        ([0, 0, 0], "default", None),
        ([3, 2, 1], "default", "000112"),
        ([3, 2, 1], "interleave", "012010"),
    ],
)
def test_mrope(mode, sections, cache_mode, rows):
    (q, k, cache), positions = normal((5, 32), (5, 16), (9, 12)), torch.randint(9, (3, 5))
    options = {"mrope_section": sections, "rotary_mode": mode, "cache_mode": cache_mode}
    got = npu.npu_mrope(positions if rows else positions[0], q, k, cache, 16, **options)
    for x, own in zip((q.double(), k.double()), got, strict=True):
        for token, head, i in itertools.product(range(5), range(0, x.shape[1], 16), range(6)):
            cos, sin = cache[positions[int(rows[i]) if rows else 0, token], i::6].double()
            at = [head + j for j in ((i, i + 6) if mode == "half" else (2 * i, 2 * i + 1))]
            a, b = x[token, at]
            x[token, at] = torch.stack([a * cos - b * sin, b * cos + a * sin])
        close(own, x)


def attention(q, k, v, sees, bias=0, sink=None):
    """For one sequence, of (rows, heads, size). `sees(row, column)` is the mask."""
    seen = torch.tensor([[sees(i, j) for j in range(len(k))] for i in range(len(q))]).view(
        len(q), len(k)
    )
    heads, totals = [], []
    for head in range(q.shape[1]):
        own = head * k.shape[1] // q.shape[1]
        extra = bias[head] if torch.is_tensor(bias) else bias
        weights = (q[:, head] @ k[:, own].T * 0.3 + extra).exp() * seen
        totals.append(weights.sum(1, keepdim=True) + (0 if sink is None else sink[head].exp()))
        heads.append(weights / totals[-1].clamp(min=1e-300) @ v[:, own])
    return torch.stack(heads, 1), torch.stack(totals, 1)


# sparse_mode, the mask, the tokens before and after, and what row i of m sees of n columns
MASKS = {
    "none": (3, None, (0, 0), lambda i, j, shift: True),
    "own": (
        1,
        (torch.arange(7) + torch.arange(5)[:, None]) % 3 == 0,
        (0, 0),
        lambda i, j, _: (i + j) % 3 > 0,
    ),
    "default": (0, CAUSAL[:5, :7], (2, 0), lambda i, j, shift: i - 2 <= j <= i),
    "left": (2, CAUSAL, (0, 0), lambda i, j, shift: j <= i),
    "right": (3, CAUSAL, (0, 0), lambda i, j, shift: j <= i + shift),
    "band": (4, CAUSAL, (1, 1), lambda i, j, shift: abs(j - i - shift) <= 1),
}
LAYOUTS = {
    "BSND": lambda x: x,
    "BSH": lambda x: x.flatten(2),
    "SBH": lambda x: x.transpose(0, 1).flatten(2),
    "BNSD": lambda x: x.transpose(1, 2),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_attention_for_training(layout, mask):
    (mode, tensor, (before, after), sees), laid = MASKS[mask], LAYOUTS[layout]
    options = {
        "atten_mask": tensor,
        "sparse_mode": mode,
        "pre_tockens": before,
        "next_tockens": after,
    }

    def function(q, k, v, pse, sink):
        operands = map(laid, (q, k, v))
        return npu.npu_fusion_attention(*operands, 4, layout, pse, scale=0.3, sink=sink, **options)

    def sequences(q, k, v, pse, sink):
        parts = zip(q, k, v, pse, strict=True)
        return [attention(*x, lambda i, j: sees(i, j, 2), 0.3 * p, sink) for *x, p in parts]

    operands = *normal((2, 5, 4, 8), (2, 7, 2, 8), (2, 7, 2, 4), (2, 4, 5, 7)), torch.randn(4)
    got = check(function, lambda *a: laid(torch.stack([x for x, _ in sequences(*a)])), *operands)
    totals = torch.stack([x for _, x in sequences(*(x.double() for x in operands))])
    close(got[1] + got[2].log(), totals.log().transpose(1, 2).expand(2, 4, 5, 8))


@pytest.mark.parametrize("mask", ["none", "left", "right"])
def test_packed_attention_for_training(mask):
    mode, tensor, _, sees = MASKS[mask]
    ends = {"actual_seq_qlen": [3, 3, 7, 0], "actual_seq_kvlen": [2, 2, 9, 0], "sparse_mode": mode}

    def formula(q, k, v):
        first = attention(q[:3], k[:2], v[:2], lambda i, j: sees(i, j, -1))
        return torch.cat([first[0], attention(q[3:], k[2:], v[2:], lambda i, j: sees(i, j, 3))[0]])

    def function(*operands):
        return npu.npu_fusion_attention(*operands, 4, "TND", atten_mask=tensor, scale=0.3, **ends)

    assert check(function, formula, *normal((7, 4, 8), (9, 2, 8), (9, 2, 8)))[1].shape == (7, 4, 8)


def test_backward_has_the_dropout_of_forward():
    """With v the identity, the result is the weights, and v's gradient is made of them."""
    (q, k), v = normal(*[(1, 1, 64, 64)] * 2, dtype=torch.float32), torch.eye(64)[None, None]
    plain = npu.npu_fusion_attention(q, k, v, 1, "BNSD", scale=0.1)[0]
    dropped = npu.npu_fusion_attention(
        q, k, v.requires_grad_(), 1, "BNSD", scale=0.1, keep_prob=0.75
    )[0]
    close(dropped, plain * (dropped > 0) / 0.75)
    assert 0.7 < (dropped > 0).float().mean() < 0.8
    dropped.backward(torch.eye(64)[None, None])
    close(v.grad, dropped.mT)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("layout", ["BSH", "BSND", "BNSD", "BNSD_BSND"])
def test_attention_for_inference(layout, mask):
    mode, tensor, (before, after), sees = MASKS[mask]
    q, k, v, pse = normal((2, 5, 4, 8), (2, 7, 2, 8), (2, 7, 2, 8), (1, 4, 5, 7))
    got, lse = npu.npu_fused_infer_attention_score(
        *map(LAYOUTS[layout[:4]], (q, k, v)),
        **{"pse_shift": pse, "atten_mask": tensor, "sparse_mode": mode, "input_layout": layout},
        **{"pre_tokens": before, "next_tokens": after, "scale": 0.3, "softmax_lse_flag": True},
        **{"actual_seq_lengths": [5, 3], "actual_seq_lengths_kv": torch.tensor([6])},
        **{"num_heads": 4, "num_key_value_heads": 2},
    )
    wanted, totals = torch.zeros(q.shape).double(), torch.zeros(2, 5, 4, 1).double()
    for at, rows in enumerate([5, 3]):
        own = q[at, :rows].double(), k[at, :6].double(), v[at, :6].double()
        seen = lambda i, j: sees(i, j, 6 - rows)  # noqa: B023, E731
        wanted[at, :rows], totals[at, :rows] = attention(*own, seen, pse[0, :, :rows, :6].double())
    close(got, LAYOUTS[layout.split("_")[-1]](wanted))
    close(lse, totals.log().nan_to_num(neginf=torch.inf).transpose(1, 2))


@pytest.mark.parametrize("cache", ["none", "BSH", "BNSD"])
def test_a_prefill_and_a_decode_step_in_one_call_with_ropes(cache):
    q, k, v = normal((4, 4, 12), (9, 2, 12), (9, 2, 8))
    stored = [k[..., :8], v, k[..., 8:]]
    options = {"actual_seq_lengths_kv": [6, 9], "actual_seq_lengths": [3, 4], "sparse_mode": 3}
    if cache != "none":
        pools = [torch.full((5, 4, *x.shape[1:]), torch.nan, dtype=x.dtype) for x in stored]
        slots = torch.tensor([12, 13, 14, 15, 0, 1, 4, 5, 6], dtype=torch.int32)
        for pair in (0, 1), (2, 1):
            operands = [each[i] for each in (stored, pools) for i in pair]
            npu.npu_scatter_pa_kv_cache(*operands, slots, cache_mode="Norm")
        stored, table = map(LAYOUTS[cache], pools), torch.tensor([[3, 0], [1, -1]]).int()
        options |= {"block_table": table, "block_size": 4, "actual_seq_lengths_kv": [6, 3]}
    key, value, rope = stored
    got, _ = npu.npu_fused_infer_attention_score(
        *(q[..., :8], key, value),
        **{"query_rope": q[..., 8:], "key_rope": rope, "atten_mask": CAUSAL, "scale": 0.3},
        **{"input_layout": "TND_NTD", "num_heads": 4, "num_key_value_heads": 2, **options},
    )
    q, k, v = q.double(), k.double(), v.double()
    first = attention(q[:3], k[:6], v[:6], lambda i, j: j <= i + 3)[0]
    close(
        got.transpose(0, 1), torch.cat([first, attention(q[3:], k[6:], v[6:], lambda *_: True)[0]])
    )


def test_writes_by_index_skip_padding():
    rows, cache = torch.arange(1.0, 13).view(3, 2, 2), torch.zeros(2, 2, 3, 2)
    npu.npu_scatter_pa_kv_cache(rows, rows, cache, cache.clone(), torch.tensor([4, -1, 0]))
    wanted = torch.zeros(2, 2, 3, 2)
    wanted[1, :, 1], wanted[0, :, 0] = rows[0], rows[2]
    assert cache.equal(wanted)
    x, indices = torch.zeros(2, 3, 2, 2), torch.tensor([[1, 1], [-1, 0], [0, 0]])
    assert npu.npu_scatter_nd_update(x, indices, rows).equal(wanted.transpose(1, 2))
    assert not x.any()
    assert npu.npu_scatter_nd_update_(x, indices, rows) is x
    assert x.equal(wanted.transpose(1, 2))


@pytest.mark.parametrize(("sigmoid", "top_two", "renorm"), [(0, 0, 0), (0, 0, 1), (1, 1, 0)])
def test_gating(sigmoid, top_two, renorm):
    (x, bias), chosen = normal((6, 16), (16,), dtype=torch.float32), []
    options = {"k_group": 2, "group_count": 4, "group_select_mode": top_two, "renorm": renorm}
    options |= {"norm_type": sigmoid, "routed_scaling_factor": 2.5, "bias": bias}

    def formula(x):
        scores = x.sigmoid() if sigmoid else x.exp() / x.exp().sum(1, keepdim=True)
        for row in (scores + bias).tolist():
            merits = [sum(sorted(row[at : at + 4])[3 - top_two :]) for at in range(0, 16, 4)]
            allowed = [e for e in range(16) if merits[e // 4] >= sorted(merits)[2]]
            chosen.append(sorted(allowed, key=row.__getitem__)[:-4:-1])
        weights = scores.gather(1, torch.tensor(chosen))
        return 2.5 * weights / (weights.sum(1, keepdim=True) if sigmoid or renorm else 1)

    assert (
        check(lambda x: npu.npu_moe_gating_top_k(x, 3, **options), formula, x)[1].tolist() == chosen
    )


IDS = torch.tensor([[2, 0], [3, 2], [0, 2], [1, 3], [2, 1]], dtype=torch.int32)
PAIRS = sorted(range(10), key=lambda pair: IDS.flatten()[pair])
PLACES = torch.tensor([PAIRS.index(pair) for pair in range(10)], dtype=torch.int32)


@pytest.mark.parametrize("kept", [None, 7])
def test_permute_and_unpermute(kept):
    x, rows, probs = normal((5, 8), (kept or 10, 8), (5, 2))
    tokens = [pair // 2 for pair in PAIRS[:kept]]
    got = check(lambda x: npu.npu_moe_token_permute(x, IDS, kept), lambda x: x[tokens], x)
    assert got[1].equal(PLACES)

    def formula(rows, probs):
        return (
            torch.zeros(5, 8)
            .double()
            .index_add(0, torch.tensor(tokens), rows * probs.view(-1, 1)[PAIRS[:kept]])
        )

    check(
        lambda rows, probs: npu.npu_moe_token_unpermute(rows, PLACES, probs), formula, rows, probs
    )


@pytest.mark.parametrize("mode", range(4))
def test_finalize_routing(mode):
    places = PLACES.view(5, 2).where(IDS != 3, -1) if mode % 2 else PLACES.view(5, 2)

    def function(rows, skip1, skip2, bias, scales):
        rows, listed = rows.view(2, 5, 8) if mode % 2 else rows, places if mode > 1 else places.T
        operands = rows, skip1, skip2, bias, scales, listed.flatten(), IDS
        return npu.npu_moe_finalize_routing(*operands, mode)

    def formula(rows, skip1, skip2, bias, scales):
        terms = (rows[places] * (places >= 0)[..., None] + bias[IDS]) * scales[..., None]
        return skip1 + skip2 + terms[:, 0] + terms[:, 1]

    check(function, formula, *normal((10, 8), (5, 8), (5, 8), (4, 8), (5, 2)), gradients=False)


def test_init_routing_v2():
    [x, smooth], options = normal((5, 8), (2, 8), dtype=torch.float32), {"expert_num": 4}
    options |= {"active_expert_range": [1, 3], "expert_tokens_num_flag": True}
    active = PAIRS[2:8]
    for kind, counts in enumerate([[2, 6], [2, 4], [[1, 2], [2, 4], [0, 0], [0, 0]]]):
        got = npu.npu_moe_init_routing_v2(x, IDS, expert_tokens_num_type=kind, **options)
        close(got[0], torch.cat([x[[pair // 2 for pair in active]], torch.full((4, 8), torch.nan)]))
        assert got[1].tolist() == [active.index(i) if i in active else -1 for i in range(10)]
        assert got[2].tolist() == counts
    got = npu.npu_moe_init_routing_v2(x, IDS, scale=smooth, quant_mode=1, row_idx_type=1, **options)
    wanted = torch.stack(
        [x[pair // 2].double() * smooth[IDS.flatten()[pair] - 1] for pair in active]
    )
    close(got[3][:6], scales := wanted.abs().amax(1) / 127)
    close(got[0][:6], (wanted / scales[:, None]).round())
    assert got[1][:6].tolist() == active

    static = {"scale": torch.tensor([64.0]), "offset": torch.tensor([3.0]), "quant_mode": 0}
    x, padded = (x * 16).round() / 16, {"drop_pad_mode": 1, "expert_capacity": 3, "expert_num": 4}
    rows, places, counts, _ = npu.npu_moe_init_routing_v2(x, IDS, **static, **padded)
    assert places.tolist() == [6, 0, 9, 7, 1, 8, 3, 10, -1, 4]
    assert counts.tolist() == [2, 2, 4, 2]
    close(rows[2], (x[:3] * 64 + 3).clamp(-128, 127))
    assert not rows[0, 2].any()


def test_re_routing():
    counts, x = torch.tensor([[2, 1], [0, 1], [1, 2]], dtype=torch.int32), torch.arange(7.0)
    rows, scales, order, totals = npu.npu_moe_re_routing(
        x[:, None].half(), counts, per_token_scales=x
    )
    assert rows.flatten().tolist() == scales.tolist() == order.tolist() == [0, 1, 4, 2, 3, 5, 6]
    assert totals.tolist() == [3, 4]


@pytest.mark.parametrize(
    ("mode", "left", "dynamic"), [(0, True, 1), (0, False, 0), (1, True, 1), (2, True, 1)]
)
def test_dequant_swiglu_quant(mode, left, dynamic):
    x, experts = torch.randint(-999, 999, (6, 16), dtype=torch.int32), [0, 0, 2, 2, 2]
    by_column, by_row, smooth = torch.rand(3, 16) / 50, torch.rand(6, 1), torch.rand(3, 8) + 0.5
    scales = {"weight_scale": by_column, "activation_scale": by_row, "quant_scale": smooth}
    options = {"activate_left": left, "quant_mode": dynamic, "swiglu_mode": mode}
    codes, got = npu.npu_dequant_swiglu_quant(
        x, group_index=torch.tensor([2, 0, 3]), **scales, **options
    )
    y = x[:5].double() * by_column[experts] * by_row[:5]
    a, b = (
        (y[:, ::2], y[:, 1::2])
        if mode == 1
        else (y[:, :8], y[:, 8:])
        if left
        else (y[:, 8:], y[:, :8])
    )
    a, b = (a.clamp(max=7), b.clamp(-7, 7) + 1) if mode else (a, b)
    y = (
        a
        / (1 + (-a * (1.702 if mode else 1)).exp())
        * b
        * smooth[experts] ** (1 if dynamic else -1)
    )
    if dynamic:
        close(got[:5], y.abs().amax(1) / 127)
        y = y / y.abs().amax(1, keepdim=True) * 127
    close(codes[:5], y.round().clamp(-128, 127))
    assert got[5].isnan()


def test_matmuls():
    x, w = normal((3, 4, 16), (4, 16, 32), dtype=torch.float32)
    wanted = torch.einsum("mbk,bkn->mbn", x.double(), w.double())
    close(npu.npu_transpose_batchmatmul(x, w, perm_x1=(1, 0, 2)), wanted)
    got = npu.npu_transpose_batchmatmul(
        x, w.mT, perm_x1=(1, 0, 2), perm_x2=(0, 2, 1), batch_split_factor=2
    )
    close(got, torch.stack(wanted.flatten(1).chunk(2, 1)))
    a, b = normal((5, 3), (5, 4))
    npu._npu_matmul_add_fp32(a, b, total := torch.ones(3, 4))
    close(total, a.double().T @ b.double() + 1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            "fusion_attention(x, x, x, 2, 'BNSD', atten_mask=m, sparse_mode=6)",
            NotImplementedError,
            "sparse_mode 6",
        ),
        ("fusion_attention(x, x, x, 2, 'BNSD', atten_mask=m, sparse_mode=2)", ValueError, "2048"),
        ("fusion_attention(x, x, x, 3, 'BNSD')", ValueError, "3 heads"),
        ("fusion_attention(x[0], x[0], x[0], 4, 'TND')", ValueError, "actual_seq_qlen"),
        (
            "fused_infer_attention_score(x, x, x, quant_scale2=m)",
            NotImplementedError,
            "quant_scale2",
        ),
        ("fused_infer_attention_score(*[x.float()] * 3)", ValueError, "query must be"),
        ("rms_norm(x, x[0, 0, 0, :3])", ValueError, "gamma must have the last axes"),
        (
            "moe_token_permute(x[0, 0], m.int(), padded_mode=True)",
            NotImplementedError,
            "padded_mode",
        ),
        (
            "moe_init_routing_v2(x[0, 0], m.int(), quant_mode=3)",
            NotImplementedError,
            "quant_mode 3",
        ),
        ("moe_gating_top_k(x[0, 0], 9)", ValueError, "k must be 1 to 8"),
    ],
)
def test_errors_name_the_function_and_the_cause(call, error, message):
    names = {"npu": npu, "x": normal((1, 2, 4, 8))[0], "m": CAUSAL[:4, :4]}
    with pytest.raises(error, match=f"^npu_{call.partition('(')[0]}: .*{message}"):
        eval(f"npu.npu_{call}", names)


@pytest.mark.filterwarnings("ignore:`torch.jit.script_method`", "ignore:The .grad attribute")
def test_without_the_device_a_compiled_function_runs_as_it_is():
    def layer(x, gamma):
        return npu.npu_swiglu(npu.npu_rms_norm(x + 1, gamma)[0]) * 2

    x, gamma = (each.requires_grad_() for each in normal((3, 64), (64,)))
    ys = [each(x, gamma) for each in (torch.compile(layer, backend="aot_eager"), layer)]
    assert torch.equal(*ys)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in ys))
