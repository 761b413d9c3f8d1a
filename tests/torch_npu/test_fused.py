import numpy as np
import pytest

from mc2emu import QuantizedTensor, reference
from mc2emu.formats._layout import pack_nibbles
from mc2emu.npu._block_quant import encoded

from support import BF16, assert_same
from tensors import array, npu, on_ranks, tensor, torch

pytestmark = pytest.mark.torch

W, M, K, N = 4, 8, 256, 160
A2, A950 = ({"machine": name} for name in ("atlas-a2", "ascend-950"))
E4M3 = "float8_e4m3fn"
rng = np.random.default_rng(7)


def floats(dtype, *shape):
    return [rng.standard_normal(shape).astype(dtype) for _ in range(W)]


def integers(dtype, limit, *shape):
    return [rng.integers(-limit, limit, shape).astype(dtype) for _ in range(W)]


def all_reduce(*tensors, **options):
    return on_ranks(npu.npu_mm_all_reduce_base, W, *tensors, **options)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("comm_mode", [None, "ai_cpu", "ccu"])
def test_plain_operands(dtype, comm_mode):
    a, b = floats(dtype, M, K), [w.T for w in floats(dtype, N, K)]
    bias = [floats(dtype, N)[0], *[None] * (W - 1)]
    options = {"bias": bias, "comm_mode": comm_mode}
    ours = options | (A950 if comm_mode == "ccu" else A2)
    assert_same(all_reduce(a, b, **options), reference.matmul_all_reduce(a, b, **ours))
    assert_same(
        on_ranks(npu.npu_mm_reduce_scatter_base, W, a, b, **options),
        reference.matmul_reduce_scatter(a, b, **ours),
    )
    assert_same(
        on_ranks(npu.npu_all_gather_base_mm, W, a, b, **options),
        reference.all_gather_matmul(a, b, return_gathered=True, **ours),
    )


def test_the_gather_and_the_scatter_under_aiv():
    a, b, bias = floats(BF16, M, K), floats(BF16, K, N), floats("float32", N)
    assert_same(
        on_ranks(npu.npu_mm_reduce_scatter_base, W, a, b, bias=bias, comm_mode="aiv"),
        reference.matmul_reduce_scatter(a, b, bias=bias, comm_mode="aiv", **A2),
    )
    assert_same(
        on_ranks(npu.npu_all_gather_base_mm, W, a, b, comm_mode="aiv"),
        reference.all_gather_matmul(a, b, return_gathered=True, comm_mode="aiv", **A2),
    )


def test_three_axes_x3_and_hccl_deterministic(monkeypatch):
    a, b, x3 = floats(BF16, 2, M, K), floats(BF16, K, N), floats(BF16, 2, M, N)
    monkeypatch.setenv("HCCL_DETERMINISTIC", "true")
    wanted = reference.matmul_all_reduce(a, b, x3=x3, deterministic=True, **A2)
    assert_same(all_reduce(a, b, x3=x3), wanted)


@pytest.mark.parametrize(
    ("group", "shape"), [(0, (1,)), (0, (192,)), (0, (1, 192)), (96, (3, 192))]
)
def test_weight_only(group, shape):
    a, b = floats("float16", M, K), integers(np.int8, 8, K, 192)
    options = {f"antiquant_{name}": floats("float16", *shape) for name in ("scale", "offset")}
    options["antiquant_group_size"] = group
    wanted = reference.matmul_all_reduce(a, b, **options, **A2)
    assert_same(all_reduce(a, b, **options), wanted)
    along_n = [pack_nibbles(w).view(np.int8) for w in b]
    assert_same(all_reduce(a, along_n, x2_dtype=npu.int4, **options), wanted)
    wanted = reference.matmul_all_reduce(a, b, **options, **A950)
    npu.set_machine("any")
    assert_same(all_reduce(a, list(map(pack_nibbles, b)), x2_dtype=npu.int4, **options), wanted)
    for name in "antiquant_scale", "antiquant_offset":
        options[name] = list(map(np.asfortranarray, options[name]))
    along_k = [pack_nibbles(w.T.copy()).T for w in b]
    assert_same(all_reduce(a, along_k, x2_dtype=npu.int4, **options), wanted)


@pytest.mark.parametrize("element", [E4M3, "hifloat8"])
def test_8_bit_float_weights_are_scaled_and_rounded_before_they_are_multiplied(element):
    a, scale = floats(BF16, M, K), floats(BF16, N)
    values = integers(np.float32, 8, K, N)  # which both types hold exactly
    b = [x.astype(E4M3) if element == E4M3 else encoded(x, "hif8") for x in values]
    scaled = [(x * by.astype("f")).astype(BF16) for x, by in zip(values, scale, strict=True)]
    got = all_reduce(a, b, antiquant_scale=scale, x2_dtype=getattr(npu, element))
    assert_same(got, reference.matmul_all_reduce(a, scaled, **A950))


@pytest.mark.parametrize(
    ("scale", "per_token", "out"),
    [
        ("bfloat16", False, "bfloat16"),
        ("bfloat16", True, "bfloat16"),
        ("float32", True, "float16"),
        ("packed", False, "float16"),
    ],
)
@pytest.mark.parametrize("sends_int8", [False, True])
def test_int8(scale, per_token, out, sends_int8):
    a, b = integers(np.int8, 10, M, K), integers(np.int8, 10, K, N)
    scales = (floats("float32", N)[0] / 100).astype("float32" if scale == "packed" else scale)
    if scale == "packed":
        words = array(npu.npu_trans_quant_param(tensor(scales)))
        assert_same(words, scales.view(np.uint32).astype(np.int64) & 0xFFFFE000 | 1 << 46)
        scales = words
    options = {"dequant_scale": scales, "bias": integers(np.int32, 999, N)}
    if per_token:
        options["pertoken_scale"] = floats("float32", M)
    if sends_int8:
        options |= {f"comm_quant_scale_{i}": np.full((1, N), i / 4, out) for i in (1, 2)}
    wanted = reference.matmul_all_reduce(a, b, out_dtype=out, machine="atlas-a2", **options)
    assert_same(all_reduce(a, b, **options), wanted)


@pytest.mark.parametrize("element", [E4M3, "float8_e5m2"])
@pytest.mark.parametrize("comm_quant_mode", [0, 1])
def test_fp8(element, comm_quant_mode):
    a, b = floats(element, M, K), floats(E4M3, K, N)
    shapes = {"bias": (N,), "dequant_scale": (N,), "pertoken_scale": (M,), "x3": (M, N)}
    options = {name: floats("float32", *shape) for name, shape in shapes.items()}
    sent = {"comm_format": element} if comm_quant_mode else {}
    wanted = reference.matmul_all_reduce(a, b, out_dtype="float32", **options, **sent, **A950)
    assert_same(all_reduce(a, b, y_dtype=6, comm_quant_mode=comm_quant_mode, **options), wanted)


def test_hifloat8():
    def codes(*shape):
        return [reference.quantize(x, "hif8").data for x in floats("float32", *shape)]

    def decoded(x):
        return reference.dequantize(QuantizedTensor(x, np.ones((len(x), 2), np.float32), "hif8"))

    a, b, scale = codes(M, K), codes(K, N), array(npu.npu_trans_quant_param(torch.tensor([0.3])))
    got = all_reduce(a, b, dequant_scale=scale, x1_dtype=290, x2_dtype=290, y_dtype=15)
    a, b = list(map(decoded, a)), list(map(decoded, b))
    assert_same(got, reference.matmul_all_reduce(a, b, dequant_scale=scale, out_dtype=BF16, **A950))


@pytest.mark.parametrize(("format", "code"), [("mxfp8", 292), ("mxfp4", 296)])
@pytest.mark.parametrize("n", [N, K // 64])
def test_mx(format, code, n):
    a, b = ([reference.quantize(x, format) for x in floats("float32", rows, K)] for rows in (M, n))
    wanted = reference.matmul_all_reduce(a, b, out_dtype="float16", **A950)
    options = {"x1_dtype": code, "x2_dtype": code, "y_dtype": 5, "group_sizes": (1, 0, 32)}
    options["pertoken_scale"] = [q.scales.reshape(M, -1, 2) for q in a]
    as_they_are = [tensor(q.scales.reshape(n, -1, 2)) for q in b]
    for scales in as_they_are, [x.transpose(0, 1) for x in as_they_are]:
        got = all_reduce(
            [q.data for q in a], [q.data.T for q in b], dequant_scale=scales, **options
        )
        assert_same(got, wanted)


def test_blocks_of_128_by_128(monkeypatch):
    # The reference gets float32 values, which stand for 8-bit operands.
    monkeypatch.setattr("mc2emu.reference._cube.block_of", lambda *_: 16)
    a, b = floats(E4M3, 130, K), floats(E4M3, K, N)
    rows, columns = floats("float32", 2, 2), floats("float32", 2, 2)

    def scaled(x, scales):
        spread = np.kron(scales, np.ones((128, 128), np.float32))
        return x.astype(np.float32) * spread[: len(x), : x.shape[1]]

    options = {"pertoken_scale": rows, "dequant_scale": columns, "group_sizes": (128, 128, 128)}
    wanted = reference.matmul_all_reduce(
        [*map(scaled, a, rows)], [*map(scaled, b, columns)], **A950
    )
    assert_same(all_reduce(a, b, y_dtype=torch.float32, **options), wanted)


@pytest.mark.parametrize(("shape", "code"), [((1, N), None), ((N,), torch.float16)])
def test_int8_gather_and_scatter(shape, code):
    a, b = integers(np.int8, 10, M, K), integers(np.int8, 10, K, N)
    rows, columns = floats("float32", M, 1), floats("float32", *shape)
    theirs = {"x1_scale": rows, "x2_scale": columns, "output_dtype": code, "comm_mode": "aiv"}
    ours = {"pertoken_scale": rows, "dequant_scale": columns, "out_dtype": code and "float16"}
    got = on_ranks(npu.npu_mm_reduce_scatter_base, W, a, b, **theirs)
    assert_same(got, reference.matmul_reduce_scatter(a, b, **ours))
    got = on_ranks(npu.npu_all_gather_base_mm, W, a, b, **theirs)
    wanted = reference.all_gather_matmul(a, b, **ours)
    assert_same(got, [(product, np.concatenate(a)) for product in wanted])

    alone = npu.npu_quant_matmul(
        *map(tensor, (np.concatenate(a), b[0], columns[0].ravel())),
        pertoken_scale=tensor(np.concatenate(rows).ravel()),
        output_dtype=code or torch.bfloat16,
    )
    assert_same(array(alone), wanted[0])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rms_norm(dtype):
    tensors = (
        floats(dtype, M, K),
        floats(dtype, K, N),
        floats(dtype, 2, M // 2, N),
        floats(dtype, N),
    )
    got = on_ranks(npu.npu_mm_all_reduce_add_rms_norm, W, *tensors, epsilon=1e-3)
    assert_same(got, reference.matmul_all_reduce_add_rms_norm(*tensors, epsilon=1e-3, **A2))


AR, AG, RS = npu.npu_mm_all_reduce_base, npu.npu_all_gather_base_mm, npu.npu_mm_reduce_scatter_base


def call(function, ranks=2, mkn=(2, K, 4), a="float16", b=None, **options):
    m, k, n = mkn
    a, b = a if isinstance(a, np.ndarray) else np.zeros((m, k), a), np.zeros((k, n), b or "float16")
    return on_ranks(function, ranks, a, b, **options)[0]


def test_calls_that_the_vendors_tests_accept():
    for m, k, n in (1, 65536, 128), (256, 0, 8192), (64, 128, 256):
        assert call(AR, mkn=(m, k, n)).shape == (m, n)
    assert [x.shape for x in call(AG, mkn=(2, K, 0))] == [(4, 0), (4, K)]


INT8 = {"a": "int8", "b": "int8"}
FP8 = {"a": E4M3, "b": E4M3, "dequant_scale": np.full(4, 0x3F800000)}
WEIGHT_ONLY = {"b": "int8", "antiquant_scale": np.ones(4, "e")}
HALF, SINGLE = np.ones(4, "e"), np.ones(4, "f")
INT4 = {"x2_dtype": npu.int4, "antiquant_scale": np.ones(8, "e")}
WORDS = np.full(4, 0x3F800000)
TWO_SHAPES = {"comm_quant_scale_1": HALF, "comm_quant_scale_2": HALF[None]}


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (AR, {"ranks": 128}, "takes ranks 1, 2, 4, 8, 16, 32 or 64, not 128"),
        (AR, {"comm_turn": 2}, "comm_turn must be 0"),
        (AR, {"reduce_op": "max"}, "reduce_op must be 'sum'"),
        (AR, {"comm_mode": "mte"}, "comm_mode must be"),
        (AR, {"a": "float32", "b": "float32"}, "not float32"),
        (AR, {"b": "bfloat16"}, "does not multiply float16 by bfloat16"),
        (AR, {"a": np.zeros((K, 2), "e").T}, "x1 may not be transposed"),
        (AR, {"a": np.zeros((2, 3), "e")}, r"x2 must be \(3, n\)"),
        (AR, {"bias": SINGLE}, "bias must be float16"),
        (AR, {"bias": HALF[None]}, r"bias must have shape \(4,\)"),
        (AR, {"x3": HALF}, r"x3 must have shape \(2, 4\)"),
        (AR, INT8 | {"dequant_scale": WORDS, "y_dtype": 15}, "so y_dtype cannot be bfloat16"),
        (AR, INT8 | {"dequant_scale": WORDS, **TWO_SHAPES}, r"_2 must have shape \(4,\)"),
        (AR, {"dequant_scale": SINGLE}, "take neither dequant_scale"),
        (AR, {"dequant_scale_dtype": 293}, "without dequant_scale"),
        (AR, {"antiquant_scale": HALF}, "are for a float a with int8"),
        (AR, {"group_sizes": (1, 32)}, "group_sizes"),
        (AR, {"comm_quant_mode": 1}, "needs x1 in float8_e4m3fn"),
        (AR, {"comm_quant_scale_1": HALF}, "must be given together"),
        (AR, {"comm_quant_scale_1": HALF, "comm_quant_scale_2": HALF}, "only with int8 operands"),
        (AR, {"b": "int8"}, "need antiquant_scale"),
        (AR, WEIGHT_ONLY | {"antiquant_group_size": K}, "a multiple of 32 below k"),
        (AR, WEIGHT_ONLY | {"antiquant_offset": HALF[:1]}, r"offset must have shape \(4,\)"),
        (AR, WEIGHT_ONLY | {"mkn": (1, 65536, 4)}, "k and n up to 65,535"),
        (AR, {"a": "int8"}, "x2 must be int8"),
        (AR, INT8, "need dequant_scale"),
        (AR, INT8 | {"dequant_scale": SINGLE}, "npu_trans_quant_param packs a float32"),
        (AR, FP8, "need y_dtype"),
        (AR, FP8 | {"y_dtype": 5, "dequant_scale": HALF}, "dequant_scale must be float32"),
        (AG, {"mkn": (2, 128, 4)}, "takes k 256 to 65,534, not 128"),
        (AG, {"ranks": 1}, "not 1"),
        (AG, {"gather_index": 1}, "gather_index must be 0"),
        (AG, {"a": np.zeros((1, 2, K), "e")}, r"x1 must be \(m, k\)"),
        (AG, {"x2_scale": SINGLE}, "are for int8"),
        (AG, {"comm_mode": "aiv", "gather_output": False}, "always returns the gathered rows"),
        (AG, {"comm_mode": "aiv", "mkn": (0, K, 4)}, "may not be empty"),
        (RS, {"comm_mode": "aiv", "mkn": (2, K, 0)}, "may not be empty"),
        (RS, {"bias": SINGLE}, "bias must be float16, got float32"),
        (RS, INT8 | {"comm_mode": "aiv", "x2_scale": SINGLE, "bias": np.ones(4, "i")}, "got int32"),
        (RS, {"mkn": (3, K, 4)}, "2 ranks do not divide"),
        (RS, INT8 | {"x2_scale": SINGLE}, "need comm_mode 'aiv'"),
        (RS, INT8 | {"comm_mode": "aiv"}, "need x2_scale"),
        (
            RS,
            {
                "ranks": 64,
                "mkn": (64, K, 4),
            },
            "world_size may be at most 32",
        ),
    ],
)
def test_calls_that_the_device_refuses(function, options, message):
    with pytest.raises(RuntimeError, match=message):
        call(function, **options)


def test_any_word_is_a_scale_and_a_slice_can_be_transposed():
    ones = np.ones((K, K), np.int8)
    assert not on_ranks(AR, 2, ones, ones, dequant_scale=np.arange(K))[0].any()
    with pytest.raises(RuntimeError, match="x1 may not be transposed"):
        on_ranks(AR, 2, torch.ones(K, 8).half().t()[:4], np.ones((K, 4), "e"))


def test_what_one_machine_refuses():
    npu.set_machine("atlas-a2")
    with pytest.raises(RuntimeError, match="must be packed along n"):
        on_ranks(AR, 2, np.ones((2, K), "e"), np.ones((8, K // 2), np.int8).T, **INT4)
    for options, message in [
        ({"mkn": (0, K, 4)}, "may not be empty in m"),
        (INT4 | {"b": "uint8"}, "must be held in int8, not uint8"),
        ({"comm_mode": "ccu"}, "no comm_mode 'ccu'"),
        (FP8 | {"y_dtype": 5}, "not float8_e4m3fn"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call(AR, **options)
    npu.set_machine("relaxed")
    assert call(RS, 3, (3, 5, 4), "float32", "float32").shape == (1, 4)
