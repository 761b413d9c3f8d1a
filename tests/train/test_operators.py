"""The training operators but attention, against the float64 formulas."""

import inspect

import numpy as np
import pytest
from hypothesis import given, strategies as st

from mc2emu import reference, train
from mc2emu.reference._cube import in_blocks

from support import assert_same

# The tightest of the vendor's tolerances, which are relative to max(1, |exact|).
KERNEL_TOLERANCE = 1e-3
NORM_TOLERANCES = {"float32": 2**-12, "float16": 2**-9, "bfloat16": 2**-7}

LENGTHS = st.lists(st.integers(1, 40), min_size=1, max_size=4)
HEADS = st.integers(1, 3)


def normal(*shape, dtype="float16", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def assert_close(got, exact, dtype="float16", tolerance=KERNEL_TOLERANCE):
    __tracebackhide__ = True
    assert (got.dtype, got.shape, exact.dtype) == (dtype, exact.shape, np.float64)
    assert np.max(np.abs(got.astype(float) - exact) / np.maximum(1, np.abs(exact))) <= tolerance


def assert_rounded_once(got, exact):
    """Check for the nearest float16, but for what float32's own error can tip over."""
    __tracebackhide__ = True
    assert_close(got, exact)
    assert (np.abs(got - exact) <= 0.505 * np.spacing(np.abs(got)).astype(float) + 1e-7).all()


def slopes(loss, x):
    """Return a function's gradient by central differences."""
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(loss(x + step) - loss(x - step)) / 2e-6 for step in steps], x.shape)


@given(LENGTHS, HEADS, st.integers(0, 3))
def test_gen_attention_mask(lengths, heads, spare):
    mask = normal(len(lengths), 1, max(lengths) + spare, max(lengths) + spare)
    options = {"head_num": heads, "seq_len": lengths}
    wanted = reference.gen_attention_mask(mask, **options).astype(np.float16)
    assert_same(train.gen_attention_mask(mask, **options), wanted)


@given(LENGTHS, st.integers(0, 3), st.integers(1, 5))
def test_unpad_and_pad(lengths, spare, width):
    x = normal(len(lengths), max(lengths) + spare, width)
    options = {"q_seq_len": lengths, "max_seq_len": x.shape[1]}
    for name in "unpad_with_hidden_state", "pad_with_hidden_state":
        wanted = getattr(reference, name)(x, **options).astype(np.float16)
        assert_same(x := getattr(train, name)(x, **options), wanted)


@given(LENGTHS | st.just([3, 400]), HEADS)
def test_fast_softmax_and_its_gradient(lengths, heads):
    options = {"head_num": heads, "q_seq_len": lengths}
    x, dy = normal(2, heads * sum(s * s for s in lengths))
    y = train.fast_softmax(3 * x, **options)
    assert_rounded_once(y, reference.fast_softmax(3 * x, **options))
    dx = train.fast_softmax_grad(y, dy, **options)
    assert_rounded_once(dx, reference.fast_softmax_grad(y, dy, **options))


def test_fast_softmax_at_the_ends_of_float16():
    x = np.float16([65504, 65504, -65504, 65504, np.nan, 0, -np.inf, -np.inf])
    wanted = np.float16([0.5, 0.5, 0, 1, *[np.nan] * 4])
    assert_same(train.fast_softmax(x, head_num=2, q_seq_len=[2]), wanted)


def test_fast_softmax_grad_is_the_gradient():
    options = {"head_num": 2, "q_seq_len": [3, 5]}
    x, dy = normal(2, 68)
    wanted = slopes(lambda x: reference.fast_softmax(x, **options) @ dy, x.astype(float))
    exact = reference.fast_softmax_grad(reference.fast_softmax(x, **options), dy, **options)
    assert_close(exact, wanted, "float64", 1e-8)
    assert_close(train.fast_softmax_grad(train.fast_softmax(x, **options), dy, **options), wanted)


@given(LENGTHS | st.just([700, 400]), HEADS)
def test_rope_grad_rounds_the_sum_and_the_product(lengths, heads):
    grads, tables = normal(2, sum(lengths), 128 * heads), normal(2, max(lengths) + 1, 128)
    got = train.rope_grad(*grads, *tables, q_seq_len=lengths)
    for pair in zip(got, reference.rope_grad(*grads, *tables, q_seq_len=lengths), strict=True):
        assert_close(*pair)
    weights, _ = reference.rope_grad(*np.ones_like(grads), *tables, q_seq_len=lengths)
    assert_same(got, list(grads * weights.astype(np.float16)))


def test_rope_grad_keeps_each_element_in_its_place():
    # After a quarter turn, the true gradient would be all in the other half.
    dq, cos, sin = np.eye(1, 128, dtype="f2"), np.zeros((1, 128), "f2"), np.ones((1, 128), "f2")
    got = train.rope_grad(dq, dq[:, ::-1], cos, sin, q_seq_len=[1])
    assert np.array_equal(got, [dq, -dq[:, ::-1]])


@given(st.data(), st.lists(st.tuples(*[st.integers(1, 9)] * 3), min_size=1, max_size=3), HEADS)
def test_strided_batch_matmul(data, sides, heads):
    m, n, k = zip(*sides, strict=True)
    options = {"batch": len(sides), "head_num": heads, "m": m, "n": n, "k": k}
    inputs = []
    for name, (rows, columns) in {"a": (m, k), "b": (k, n), "c": (m, n)}.items():
        if name != "c":
            inputs.append(normal(heads * np.dot(rows, columns), seed=len(inputs)))
            if options.setdefault(f"transpose_{name}", data.draw(st.booleans())):
                rows, columns = columns, rows
        side_by_side = data.draw(st.booleans())
        options[f"ld{name}"] = np.multiply(columns, heads if side_by_side else 1)
        options[f"stride_{name}"] = np.multiply(columns, 1 if side_by_side else rows)
    wanted = reference.strided_batch_matmul(*inputs, **options)
    assert_close(train.strided_batch_matmul(*inputs, **options), wanted)


def test_strided_batch_matmul_has_the_cubes_bits():
    a, b = normal(99, 800), normal(800, 99, seed=1)
    lists = {"m": [99], "n": [99], "k": [800], "lda": [800], "ldb": [99], "ldc": [99]}
    got = train.strided_batch_matmul(a, b, **lists, stride_a=[0], stride_b=[0], stride_c=[0])
    assert_same(got, in_blocks(a, b, 0.0, 16).astype(np.float16).ravel())


@pytest.mark.parametrize("module", [train, reference])
def test_strided_batch_matmul_gives_the_scores_of_unpadded_tokens(module):
    q, k = np.rint(8 * normal(2, 3 + 5, 2, 300))  # whole numbers, whose sums are exact in float32
    lists = {"m": [3, 5], "n": [3, 5], "k": [300] * 2, "ldc": [3, 5], "stride_c": [9, 25]}
    lists |= {"lda": [600] * 2, "ldb": [600] * 2, "stride_a": [300] * 2, "stride_b": [300] * 2}
    got = module.strided_batch_matmul(q, k, transpose_b=True, batch=2, head_num=2, **lists)
    scores = np.einsum("ihd,jhd->hij", q, k, dtype=float)
    wanted = np.append(scores[:, :3, :3], scores[:, 3:, 3:])
    assert_same(got.astype(np.float16), wanted.astype(np.float16))


def rstd_of(x, gamma):
    axes = tuple(range(-gamma.ndim, 0))
    return (np.mean(x.astype(float) ** 2, axes, keepdims=True) + 1e-5) ** -0.5


@pytest.mark.parametrize(("dtype", "tolerance"), NORM_TOLERANCES.items())
@pytest.mark.parametrize(
    ("leading", "trailing"), [((), (7,)), ((3, 5), (64,)), ((6,), (4, 33)), ((20000,), (16,))]
)
def test_rms_norm_backward(dtype, tolerance, leading, trailing):
    (dy, x), gamma = normal(2, *leading, *trailing, dtype=dtype), normal(*trailing, dtype=dtype)
    tensors = dy, x, rstd_of(x, gamma).astype(np.float32), gamma
    dx, dgamma = train.rms_norm_backward(*tensors)
    exact_dx, exact_dgamma = reference.rms_norm_backward(*tensors)
    assert_close(dx, exact_dx, dtype, tolerance)
    assert_close(dgamma, exact_dgamma, "float32", NORM_TOLERANCES["float32"])
    assert_same(train.rms_norm_backward(dy, x, tensors[2].ravel(), gamma), (dx, dgamma))


def test_rms_norm_backward_is_the_gradient():
    (dy, x), gamma = normal(2, 3, 2, 5, dtype="float32"), normal(2, 5, dtype="float32")

    def loss(x, gamma):
        return np.sum(x * rstd_of(x, gamma) * gamma * dy)

    wanted = (
        slopes(lambda x: loss(x, gamma), x.astype(float)),
        slopes(lambda gamma: loss(x, gamma), gamma.astype(float)),
    )
    exact = reference.rms_norm_backward(dy, x, rstd_of(x, gamma), gamma)
    got = train.rms_norm_backward(dy, x, rstd_of(x, gamma).astype(np.float32), gamma)
    for index in range(2):
        assert_close(exact[index], wanted[index], "float64", 1e-8)
        assert_close(got[index], wanted[index], "float32", 1e-6)


def test_rms_norm_backward_of_no_rows():
    x, gamma = np.ones((0, 3), "f2"), np.ones(3, "f2")
    assert_same(train.rms_norm_backward(x, x, np.ones((0, 1), "f4"), gamma), (x, np.zeros(3, "f4")))


SCORES = {"head_num": 2, "q_seq_len": [1, 3]}
PADDING = {"q_seq_len": [1, 3], "max_seq_len": 4}
MATMUL = {"head_num": 2, "m": [2], "n": [4], "k": [3], "lda": [3], "ldb": [4], "ldc": [4]}
MATMUL |= {"stride_a": [6], "stride_b": [12], "stride_c": [8]}
CALLS = {
    "gen_attention_mask": {"mask": normal(2, 1, 3, 3), "seq_len": [1, 3]},
    "fast_softmax": {"x": normal(20), **SCORES},
    "fast_softmax_grad": {"y": normal(20), "dy": normal(20, seed=1), **SCORES},
    "rope_grad": {name: normal(4, 256) for name in ("dq", "dk")}
    | {"cos": normal(3, 128), "sin": normal(3, 128, seed=1), "q_seq_len": [1, 3]},
    "unpad_with_hidden_state": {"x": normal(2, 4, 5), **PADDING},
    "pad_with_hidden_state": {"x": normal(4, 5), **PADDING},
    "strided_batch_matmul": {"a": normal(4, 3), "b": normal(6, 4), **MATMUL},
    "rms_norm_backward": {"dy": normal(2, 3, 5), "x": normal(2, 3, 5, seed=1), "gamma": normal(5)}
    | {"rstd": normal(2, 3, 1, dtype="float32")},
}


def call_with(name, change):
    arguments = {k: change(v) if isinstance(v, np.ndarray) else v for k, v in CALLS[name].items()}
    return getattr(train, name)(**arguments)


@pytest.mark.parametrize("name", CALLS)
def test_any_layout_in_memory_gives_the_same(name):
    def read_only(x):
        return np.broadcast_to(x, x.shape)

    wanted = call_with(name, read_only)
    assert_same(call_with(name, lambda x: read_only(np.flip(np.flip(x).copy("F")))), wanted)
    assert_same(call_with(name, lambda x: read_only(x.astype(x.dtype.newbyteorder()))), wanted)


@pytest.mark.parametrize("name", CALLS)
def test_infinities_pass_without_a_warning(name):
    result = call_with(name, lambda x: np.copysign(np.inf, x, dtype=x.dtype))
    assert not np.isfinite(result[0] if isinstance(result, tuple) else result).all()


@pytest.mark.parametrize("name", CALLS)
def test_no_tensor_is_cast(name):
    with pytest.raises(
        TypeError, match=r"must be an array of .*float16.*, got an array of float64"
    ):
        call_with(name, lambda x: x.astype(float))


def huge(*shape):
    return np.broadcast_to(np.float16(1), shape)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (
            "gen_attention_mask",
            {"seq_len": [1, 4]},
            r"at least max\(seq_len\), here \(2, 1, 4, 4\)",
        ),
        ("gen_attention_mask", {"seq_len": [1]}, r"got shape \(2, 1, 3, 3\)"),
        ("gen_attention_mask", {"seq_len": []}, "seq_len must have 1 to 32 lengths, got 0"),
        ("gen_attention_mask", {"mask": huge(1, 1, 10**7, 10**7), "seq_len": [10**7]}, "of memory"),
        ("fast_softmax", {"q_seq_len": [1] * 33}, "1 to 32 lengths, got 33"),
        ("fast_softmax", {"q_seq_len": [1, 0]}, r"q_seq_len\[1\] must be at least 1, got 0"),
        ("fast_softmax", {"q_seq_len": [4097]}, "at most 4096, got 4097"),
        ("fast_softmax", {"q_seq_len": [4096], "head_num": 256}, "at most 4294967295"),
        ("fast_softmax", {"q_seq_len": 3}, "q_seq_len must be a list of whole numbers, got 3"),
        ("fast_softmax", {"q_seq_len": [1.0, 3]}, "must be a whole number, got 1.0"),
        ("fast_softmax", {"head_num": 0}, "head_num must be at least 1"),
        ("fast_softmax_grad", {"dy": normal(2, 10)}, r"dy must be 1-D with head_num \* sum"),
        ("rope_grad", {"dq": normal(4, 192)}, "whole heads of 128, got 192"),
        ("rope_grad", {"dk": normal(4, 128)}, "dk must be shaped like dq"),
        (
            "rope_grad",
            {"q_seq_len": [1, 2]},
            r"dq must be \(sum\(q_seq_len\), W\), here \(3, any\)",
        ),
        ("rope_grad", {"q_seq_len": [4]}, r"cos must be \(L, 128\) with L at least"),
        ("rope_grad", {"sin": normal(3, 64)}, "sin must be shaped like cos"),
        ("unpad_with_hidden_state", {"max_seq_len": 4097}, "max_seq_len must be at most 4096"),
        ("unpad_with_hidden_state", {"max_seq_len": 2}, r"q_seq_len\[1\] must be at most 2"),
        ("unpad_with_hidden_state", {"max_seq_len": 3}, r"here \(2, 3, any\)"),
        ("pad_with_hidden_state", {"x": normal(4, 4097)}, "width of x must be at most 4096"),
        ("pad_with_hidden_state", {"x": normal(5, 5)}, r"here \(4, any\)"),
        ("strided_batch_matmul", {"batch": 2}, "m must have batch = 2 entries, got 1"),
        ("strided_batch_matmul", {"lda": [4]}, "batch 0 needs 13 elements of a, which has 12"),
        ("strided_batch_matmul", {"stride_b": [-1]}, r"stride_b\[0\] must be at least 0"),
        ("strided_batch_matmul", {"stride_c": [9]}, "needs 17 elements of c"),
        ("strided_batch_matmul", {"stride_c": [7]}, "results must not overlap"),
        ("strided_batch_matmul", {"transpose_a": "no"}, "transpose_a must be True or False"),
        ("rms_norm_backward", {"gamma": normal(3)}, "gamma must match the last axes of x"),
        (
            "rms_norm_backward",
            {"gamma": normal(5, dtype="f4")},
            "gamma must be an array of float16",
        ),
        ("rms_norm_backward", {"dy": normal(6, 5)}, "dy must be shaped like x"),
        ("rms_norm_backward", {"rstd": normal(2, 3)}, "rstd must be an array of float32"),
        ("rms_norm_backward", {"rstd": normal(3, 2, dtype="f4")}, r"leading axes of x, \(2, 3\)"),
    ],
)
def test_limits(name, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(train, name)(**CALLS[name] | changes)


LASER = {"head_num": 0, "input_layout": "BNSD", "scale_value": 0.08838834764831843}
LASER |= {"keep_prob": 1, "pre_tokens": 2**31 - 1, "next_tokens": 1, "sparse_mode": 0}
DEFAULTS = {
    "gen_attention_mask": {"head_num": 1},
    "rope_grad": {},
    "fast_softmax": {"head_num": 0},
    "fast_softmax_grad": {"head_num": 0},
    "strided_batch_matmul": {"transpose_a": False, "transpose_b": False, "batch": 1, "head_num": 1},
    "unpad_with_hidden_state": {"max_seq_len": 4096},
    "pad_with_hidden_state": {"max_seq_len": 4096},
    "laser_attention": LASER | {"inner_precise": 1},
    "laser_attention_grad": LASER | {"inner_precise": 1},
}


@pytest.mark.parametrize("name", DEFAULTS)
def test_the_defaults_are_those_of_the_vendors_structures(name):
    defaults = inspect.unwrap(getattr(train, name)).__kwdefaults__
    assert {key: value for key, value in defaults.items() if value != ()} == DEFAULTS[name]


def test_flags_may_be_0_and_1():
    lists = dict.fromkeys(["m", "n", "k", "lda", "ldb", "ldc"], (2,))
    lists |= dict.fromkeys(["stride_a", "stride_b", "stride_c"], (4,))
    x = np.float16([1, 2, 3, 4])
    got = train.strided_batch_matmul(x, x, transpose_a=0, transpose_b=1, **lists)
    assert got.tolist() == [5, 11, 11, 25]
