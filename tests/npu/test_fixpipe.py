"""Fixpipe's arithmetic and layouts: known cases first, then any legal call by the reference."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import mc2emu
from mc2emu import (
    FixpipeParamsArch3510 as Arch3510,
    FixpipeParamsV220 as V220,
    reference,
    scale_word,
    to_nz,
)
from mc2emu.npu._fixpipe_params import QUANT_MODES

import strategies
from support import BF16, assert_same

NAN, INF = np.nan, np.inf
BF16_MAX, F32_MAX = ml_dtypes.finfo(BF16).max, np.finfo(np.float32).max
OPTIONS = ("deq_tensor", "vector_relu", "clip_max", "saturate")


@pytest.fixture(params=[mc2emu.fixpipe, reference.fixpipe], ids=["fast", "reference"])
def fixpipe(request):
    return request.param


@pytest.fixture
def row(fixpipe):
    """Convert one row of values."""

    def convert(values, mode, word=0, arch=Arch3510, **fields):
        options = {name: fields.pop(name) for name in OPTIONS if name in fields}
        n = len(values)
        params = arch(n_size=n, m_size=1, dst_stride=n, quant_pre=mode, deq_scalar=word, **fields)
        return fixpipe(to_nz(values[None]), params, **options)

    return convert


def numbered(*shape, dtype=np.float32):
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)


@pytest.mark.parametrize("arch", [V220, Arch3510])
@pytest.mark.parametrize(
    ("mode", "word", "relu", "values", "wanted"),
    [
        ("REQ8", 0x40203F000000, False, [1, 3, 5, -1000], np.int8([1, 3, 3, -128])),
        ("REQ8", 0x40203F000000, True, [-1000], np.int8([1])),
        ("REQ8", 0x67003F800000, False, [300], np.int8([55])),
        ("REQ8", 0x10003F000000, False, [-100, 400, -400], np.uint8([78, 255, 0])),
        ("REQ8", 0x7FA03DCCC000, False, [1000, -25], np.int8([97, -5])),
        ("DEQF16", 0x3DCCCCCD, False, [12346], np.float16([1234])),
    ],
)
def test_known_words(row, arch, mode, word, relu, values, wanted):
    assert_same(row(np.int32(values), mode, word, arch, relu_en=relu), wanted)


@pytest.mark.parametrize(
    ("mode", "source", "result"),
    [
        ("DEQF16", "int32", "float16"),
        ("QF322B8_PRE", "float32", "int8"),
        ("REQ8", "int32", "int8"),
        ("QS322BF16_PRE", "int32", BF16),
        ("QF322F16_PRE", "float32", "float16"),
        ("QF322BF16_PRE", "float32", BF16),
        ("QF322F32_PRE", "float32", "float32"),
    ],
)
def test_one_scale_or_one_for_each_column(row, mode, source, result):
    values, words = np.array([8, -12], source), scale_word([0.5, -2])
    assert_same(row(values, mode, words[0]), np.array([4, -6], result))
    assert_same(row(values, "V" + mode, deq_tensor=words), np.array([4, 24], result))


@pytest.mark.parametrize(
    ("mode", "values", "wanted"),
    [
        ("NoQuant", np.int32([2**31 - 1, -7]), np.int32([2**31 - 1, -7])),
        ("NoQuant", np.float32([INF, NAN, -0.0]), np.float32([INF, NAN, -0.0])),
        ("F322F16", np.float32([2049, 2051, -0.0]), np.float16([2048, 2052, -0.0])),
        ("F322BF16", np.float32([257, 259]), np.array([256, 260], BF16)),
    ],
)
def test_copies_and_casts_read_no_word(row, mode, values, wanted):
    assert_same(row(values, mode, 2**64 - 1, V220), wanted)


@pytest.mark.parametrize(
    ("mode", "dtype", "largest"),
    [
        ("F322F16", "float16", 65504),
        ("F322BF16", BF16, BF16_MAX),
        ("QF322F32_PRE", "float32", F32_MAX),
    ],
)
def test_overflow(row, mode, dtype, largest):
    values, word = np.float32([F32_MAX, -INF, NAN]), scale_word(2)
    assert_same(row(values, mode, word), np.array([largest, -largest, 0], dtype))
    assert_same(row(values, mode, word, saturate=False), np.array([INF, -INF, NAN], dtype))


def test_bytes_always_saturate(row):
    got = row(np.float32([INF, -INF, NAN]), "QF322B8_PRE", scale_word(1, 3), saturate=False)
    assert_same(got, np.int8([127, -128, 3]))


def test_only_a_v220_shifts_and_only_integers(row):
    values, word = np.int32([47, -47, 2**20]), scale_word(2**-6, shift=4)
    assert_same(row(values, "DEQF16", word, V220), np.float16([2 / 64, -3 / 64, 512]))
    assert_same(row(values, "DEQF16", word), np.float16([47 / 64, -47 / 64, 2**14]))
    assert_same(row(np.float32([640]), "QF322B8_PRE", word, V220), np.int8([10]))


def test_a_shift_saturates_to_int16(row):
    word = scale_word(1.5 / 2**15, shift=1)
    assert_same(row(np.int32([2**20, -(2**20)]), "REQ8", word, V220), np.int8([1, -2]))


def test_relu_chooses_the_multiplier_below_zero(row):
    values, word = np.float32([8, -8, -INF]), scale_word(-2)

    def check(wanted, **fields):
        assert_same(row(values, "QF322F16_PRE", word, saturate=False, **fields), np.float16(wanted))

    check([-16, 16, INF])
    check([-16, 0, 0], relu_en=True)
    check([-16, 0, 0], pre_relu_mode="NORMAL_RELU")
    check([-16, -2, -INF], pre_relu_mode="SCALAR_RELU", relu_scalar=scale_word(0.25), relu_en=True)
    check([-16, -8, INF], pre_relu_mode="VECTOR_RELU", vector_relu=[5, 1 + 0.9 / 1024, -1])
    assert_same(row(np.int32([8, -8]), "NoQuant", relu_en=True), np.int32([8, 0]))


def test_the_clip_comes_last(row):
    values, clip = np.int32([-8, 4, 40]), {"relu_en": True, "pre_clip_relu_mode": "CLIP_RELU"}
    assert_same(row(values, "DEQF16", scale_word(0.5), clip_max=6, **clip), np.float16([0, 2, 6]))
    assert_same(row(values, "REQ8", scale_word(0.5, 3), clip_max=6, **clip), np.int8([3, 5, 6]))


@pytest.mark.parametrize(("mode", "dtype"), [("VDEQF16", "float16"), ("VQS322BF16_PRE", BF16)])
def test_it_is_the_output_stage_of_the_fused_matmuls(mode, dtype):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-128, 128, (2, 48, 48), np.int8)
    words = scale_word(2 ** rng.uniform(-30, 3, 48))
    [fused] = mc2emu.spawn(
        lambda comm: comm.all_gather_matmul(a, b, dequant_scale=words, out_dtype=dtype), ranks=1
    )
    params = Arch3510(n_size=48, m_size=48, src_stride=48, dst_stride=48, quant_pre=mode)
    got = mc2emu.fixpipe(to_nz(a.astype(np.int32) @ b), params, deq_tensor=words, saturate=False)
    assert_same(got.reshape(48, 48), fused)


def test_to_nz():
    matrices = numbered(2, 17, 18)
    nz = to_nz(matrices)
    assert nz.shape == (2, 2, 32, 16)
    assert_same(nz[:, 0, :17], matrices[:, :, :16])
    assert_same(nz[:, 1, :17, :2], matrices[:, :, 16:])
    assert np.count_nonzero(nz) == matrices.size


@pytest.mark.parametrize(("arch", "dst_stride"), [(V220, 40), (Arch3510, 640)])
def test_nz(fixpipe, arch, dst_stride):
    l0c = (numbered(3, 64, 16) - 1536).ravel()
    params = arch(n_size=48, m_size=24, src_stride=64, dst_stride=dst_stride, quant_pre="F322F16")
    out, wanted = np.full((2, 3, 40, 16), 0.5, np.float16)
    wanted[:, :24] = l0c.reshape(3, 64, 16)[:, :24]
    assert fixpipe(l0c, params, layout="NZ", out=out) is out
    assert_same(out, wanted)


@pytest.mark.parametrize(("arch", "src_nd_stride"), [(V220, 16), (Arch3510, 256)])
def test_row_major(fixpipe, arch, src_nd_stride):
    matrices = numbered(2, 64, 64)
    batch = {"nd_num": 2, "src_nd_stride": src_nd_stride, "dst_nd_stride": 4096}
    params = arch(n_size=32, m_size=48, src_stride=64, dst_stride=64, **batch)
    wanted = np.zeros_like(matrices)
    wanted[:, :48, :32] = matrices[:, :48, :32]
    assert_same(fixpipe(to_nz(matrices), params), wanted.ravel()[: 4096 + 47 * 64 + 32])


@pytest.mark.parametrize(("m_size", "step"), [(48, 1), (24, 2)])
def test_column_major(fixpipe, m_size, step):
    matrices = numbered(2, 80, 48)
    batch = {"dn_num": 2, "src_nz_matrix_stride": 240, "dst_dn_matrix_stride": 3840}
    params = Arch3510(
        n_size=32, m_size=m_size, src_stride=80, dst_stride=80, src_nz_c0_stride=step, **batch
    )
    out, wanted = np.full((2, 2, 48, 80), -1, np.float32)
    wanted[:, :32, :m_size] = matrices[:, :48:step, :32].swapaxes(1, 2)
    assert_same(fixpipe(to_nz(matrices), params, layout="COLUMN_MAJOR", out=out), wanted)


@pytest.mark.parametrize(("arch", "dst_stride"), [(V220, 5), (Arch3510, 40)])
def test_channel_split(fixpipe, arch, dst_stride):
    matrix = numbered(5, 24)
    params = arch(n_size=24, m_size=5, src_stride=16, dst_stride=dst_stride, is_channel_split=True)
    wanted = np.concatenate(np.hsplit(matrix, 3), axis=None)
    assert_same(fixpipe(to_nz(matrix), params, layout="NZ"), wanted)


@pytest.mark.parametrize(("arch", "dst_stride"), [(V220, 2), (Arch3510, 64)])
def test_strips_of_bytes_are_merged(fixpipe, arch, dst_stride):
    matrix = numbered(2, 48, dtype=np.int32)
    quant = {"quant_pre": "REQ8", "deq_scalar": scale_word(1)}
    params = arch(n_size=48, m_size=2, src_stride=16, dst_stride=dst_stride, **quant)
    wanted = np.concatenate(np.hsplit(matrix, [32]), axis=None).astype(np.int8)
    assert_same(fixpipe(to_nz(matrix), params, layout="NZ"), wanted)


@pytest.mark.parametrize(
    ("fields", "first", "second"),
    [
        ({"dst_stride": 64}, np.s_[:], np.s_[:0]),
        ({"dst_stride": 64, "sub_block_id": 1}, np.s_[:0], np.s_[:]),
        ({"dst_stride": 64, "dual_dst_ctl": 1}, np.s_[:3], np.s_[3:]),
        ({"dst_stride": 32, "dual_dst_ctl": 2}, np.s_[:, :32], np.s_[:, 32:]),
    ],
)
def test_the_two_unified_buffers(fixpipe, fields, first, second):
    matrix = numbered(6, 64)
    got = fixpipe(to_nz(matrix), Arch3510(n_size=64, m_size=6, src_stride=16, **fields), to="UB")
    assert_same(got, (matrix[first].ravel(), matrix[second].ravel()))


def test_an_unsigned_word_writes_its_bytes_to_a_signed_destination(fixpipe):
    word = scale_word(1, signed=False)
    params = V220(n_size=2, m_size=1, dst_stride=2, quant_pre="REQ8", deq_scalar=word)
    assert_same(fixpipe(np.int32([200, -5]), params, out=np.ones(2, np.int8)), np.int8([-56, 0]))


@st.composite
def accumulators(draw, dtype, size):
    if dtype == "float32":
        return draw(strategies.floats(size))
    rng = np.random.default_rng(draw(strategies.seeds))
    return rng.integers(-(2**31), 2**31, size, np.int32) >> rng.integers(0, 32, size, np.int32)


def random_words(rng, values):
    """A word for each value, which brings it near 1 to 1000, with noise in every other bit."""
    with np.errstate(all="ignore"):
        exponents = np.nan_to_num(rng.uniform(0, 10, len(values)) - np.log2(abs(values * 1.0)))
    scales = rng.choice([-1, 1], len(values)) * 2 ** exponents.clip(-126, 127)
    noise = rng.integers(0, 2**64, len(values), np.uint64) & ~np.uint64(0xFFFFE000)
    return noise | scales.astype(np.float32).view(np.uint32)


@pytest.mark.parametrize("name", QUANT_MODES)
@settings(max_examples=25)
@given(data=st.data(), seed=strategies.seeds, saturate=st.booleans(), relu_en=st.booleans())
def test_any_conversion_is_as_in_the_reference(name, data, seed, saturate, relu_en):
    mode, rng = QUANT_MODES[name], np.random.default_rng(seed)
    l0c = data.draw(accumulators(rng.choice(mode.sources), 192))
    words = random_words(rng, l0c[:16])
    fields = {"quant_pre": name, "deq_scalar": words[0], "relu_en": relu_en}
    options = {"saturate": saturate}
    if mode.words == "deq_tensor":
        options["deq_tensor"] = words.view(rng.choice(["uint64", "int64"]))
    arch = V220 if mode.on_v220 and rng.random() < 0.4 else Arch3510
    if arch is Arch3510 and name != "NoQuant":
        relu = rng.choice(["NO_RELU", "NORMAL_RELU", "SCALAR_RELU", "VECTOR_RELU"])
        fields |= {"pre_relu_mode": relu, "relu_scalar": words[1]}
        if relu == "VECTOR_RELU":
            options["vector_relu"] = rng.permutation(words).astype(np.uint32).view(np.float32)
        if relu == "NORMAL_RELU":
            fields["pre_clip_relu_mode"] = "CLIP_RELU"
            options["clip_max"] = rng.integers(1, 256) if "8" in name else rng.uniform(0, 100)
    params = arch(n_size=16, m_size=12, dst_stride=16, **fields)
    assert_same(mc2emu.fixpipe(l0c, params, **options), reference.fixpipe(l0c, params, **options))


@pytest.mark.parametrize(
    ("arch", "layout", "to"),
    [
        *((V220, layout, "GM") for layout in ("NZ", "ROW_MAJOR")),
        *(
            (Arch3510, each, to)
            for each in ("NZ", "ROW_MAJOR", "COLUMN_MAJOR")
            for to in ("GM", "UB")
        ),
    ],
)
@settings(max_examples=40)
@given(seed=strategies.seeds)
def test_any_layout_is_as_in_the_reference(arch, layout, to, seed):
    rng = np.random.default_rng(seed)
    dual = rng.integers(3) if to == "UB" and layout != "COLUMN_MAJOR" else 0
    mode, size = [("NoQuant", 4), ("F322F16", 2), ("QF322B8_PRE", 1)][
        0 if dual else rng.integers(3)
    ]
    split = (layout, to, size) == ("NZ", "GM", 4) and rng.random() < 0.5
    m, n = rng.integers(0, 9), rng.integers(0, 84)
    if to == "UB":
        m, n = (32, n // 4) if layout == "COLUMN_MAJOR" else (m // 2 * 2, n // 32 * 32)
    if layout == "NZ":
        n -= n % (8 if split else 16)
    dense = {"NZ": m * (size if arch is V220 else 32), "ROW_MAJOR": n, "COLUMN_MAJOR": m}[layout]
    fields = {"dst_stride": dense + rng.integers(1, 4), "src_stride": rng.integers(0, 40)}
    batch = rng.integers(0, 4), rng.integers(1, 9), fields["dst_stride"] * max(m, n) + 5
    if layout == "ROW_MAJOR":
        fields |= zip(("nd_num", "src_nd_stride", "dst_nd_stride"), batch, strict=True)
    if layout == "COLUMN_MAJOR":
        fields |= zip(
            ("dn_num", "src_nz_matrix_stride", "dst_dn_matrix_stride"), batch, strict=True
        )
        fields["src_nz_c0_stride"] = rng.integers(1, 4)
    if to == "UB":
        fields |= {"dual_dst_ctl": dual, "sub_block_id": rng.integers(2)}
    params = arch(
        n_size=n,
        m_size=m,
        quant_pre=mode,
        deq_scalar=scale_word(1),
        is_channel_split=split,
        **fields,
    )
    l0c, where = rng.uniform(-128, 127, 8192).astype(np.float32), {"layout": layout, "to": to}
    assert_same(mc2emu.fixpipe(l0c, params, **where), reference.fixpipe(l0c, params, **where))
