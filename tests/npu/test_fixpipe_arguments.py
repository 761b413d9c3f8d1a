"""Fixpipe's parameters and scale words, and what it refuses."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, strategies as st

from mc2emu import (
    FixpipeParamsArch3510 as Arch3510,
    FixpipeParamsV220 as V220,
    _memory,
    fixpipe,
    scale_word,
    to_nz,
)

from support import assert_same

ONE = scale_word(1)
CAST, SPLIT = {"quant_pre": "F322F16"}, {"is_channel_split": True, "layout": "NZ"}
COLUMNS = {"layout": "COLUMN_MAJOR", "src_nz_c0_stride": 1}
BYTES = {"quant_pre": "QF322B8_PRE", "deq_scalar": ONE}
TENSOR = {"quant_pre": "VQF322F32_PRE"}
CLIP = {"pre_clip_relu_mode": "CLIP_RELU", "relu_en": True}
DUAL = {"dual_dst_ctl": 1, "to": "UB"}


def call(arch, src=None, **changes):
    """Make a legal call but for the changes, which are fields or arguments."""
    names = {spec.name for spec in dataclasses.fields(arch)} & changes.keys()
    fields = {"n_size": 32, "m_size": 16, "src_stride": 16, "dst_stride": 512}
    params = arch(**fields | {name: changes.pop(name) for name in names})
    return fixpipe(np.ones(2**17, np.float32) if src is None else src, params, **changes)


def test_the_defaults_are_the_headers():
    def set_fields(params):
        return {name: value for name, value in dataclasses.asdict(params).items() if value}

    common = {"quant_pre": "NoQuant", "nd_num": 1}
    modes = {"pre_relu_mode": "NO_RELU", "pre_clip_relu_mode": "NOCLIP_RELU"}
    assert set_fields(V220()) == common
    assert set_fields(Arch3510()) == {**common, **modes, "dn_num": 1}
    with pytest.raises(dataclasses.FrozenInstanceError):
        V220().n_size = 16


def test_json_takes_the_headers_names_and_modes_ignore_case():
    params = Arch3510.from_json('{"nSize": 16, "quantPre": "req8", "reluEn": true, "dnNum": 2}')
    assert params == Arch3510(n_size=16, quant_pre="REQ8", relu_en=True, dn_num=2)
    assert Arch3510.from_json(params.to_json()) == params


@pytest.mark.parametrize(
    ("arch", "changes", "message"),
    [
        (V220, {"n_size": 4096}, "V220.n_size must be at most 4095, got 4096"),
        (V220, {"m_size": -1}, "m_size must be at least 0, got -1"),
        (V220, {"dst_nd_stride": 2**16}, "dst_nd_stride must be at most 65535"),
        (V220, {"quant_pre": "REQ4"}, "quant_pre must be one of NoQuant, .*, got 'REQ4'"),
        (V220, {"layout": "ND"}, "layout must be one of NZ, ROW_MAJOR, COLUMN_MAJOR, got 'ND'"),
        (V220, {"to": None}, "to must be one of GM, L1, UB, got None"),
        (V220, TENSOR, "VQF322F32_PRE needs FixpipeParamsArch3510"),
        (V220, {"layout": "column_major"}, "COLUMN_MAJOR needs FixpipeParamsArch3510"),
        (V220, {"to": "UB"}, "to='UB' needs FixpipeParamsArch3510"),
        (V220, {"to": "L1", **CAST}, "L1 needs layout NZ, got ROW_MAJOR"),
        (V220, {"to": "L1", "layout": "NZ"}, "L1 needs a quant_pre that converts, got NoQuant"),
        (V220, {"m_size": 8193}, "m_size up to 8192, got 8193"),
        (V220, {"nd_num": 2}, "src_nd_stride from 1 to 512, got 0"),
        (V220, {"nd_num": 2, "src_nd_stride": 513}, "src_nd_stride from 1 to 512, got 513"),
        (V220, {"dst_stride": 0}, "dst_stride above 0, got 0"),
        (V220, {"unit_flag": 1}, "unit_flag 0, 2 or 3, got 1"),
        (V220, {"layout": "NZ", "nd_num": 2}, "NZ needs nd_num 1, got 2"),
        (V220, {"layout": "NZ", "n_size": 24}, "n_size that is a multiple of 16, got 24"),
        (V220, {**SPLIT, "n_size": 20}, "n_size that is a multiple of 8, got 20"),
        (V220, {**SPLIT, **CAST}, "split needs float32 to float32, got float32 to float16"),
        (V220, {**SPLIT, "src": np.ones(512, np.int32)}, "float32, got int32 to int32"),
        (V220, {**SPLIT, "layout": "ROW_MAJOR"}, "split needs layout NZ"),
        (V220, {**SPLIT, "unit_flag": 2}, "split needs unit_flag 0, got 2"),
        (Arch3510, {**SPLIT, "to": "L1"}, "split needs to='GM', got L1"),
        (Arch3510, {"dn_num": 2}, "ROW_MAJOR needs dn_num 1, got 2"),
        (Arch3510, {"to": "UB", "n_size": 24, **CAST}, "float16 to UB needs an n_size .* of 16"),
        (Arch3510, {**COLUMNS, "to": "L1", "m_size": 12}, "m_size that is a multiple of 8, got 12"),
        (Arch3510, {**COLUMNS, "m_size": 32768}, "m_size up to 32767"),
        (Arch3510, {"layout": "COLUMN_MAJOR"}, "src_nz_c0_stride above 0"),
        (Arch3510, {**COLUMNS, "src_nz_c0_stride": 2, "unit_flag": 3}, "c0_stride 1, got 2"),
        (Arch3510, {"dual_dst_ctl": 3}, "dual_dst_ctl must be at most 2, got 3"),
        (Arch3510, {"dual_dst_ctl": 1}, "dual_dst_ctl 1 needs to='UB', got GM"),
        (Arch3510, {**DUAL, **COLUMNS}, "needs layout NZ or ROW_MAJOR"),
        (Arch3510, {**DUAL, **CAST}, "needs quant_pre NoQuant, got F322F16"),
        (Arch3510, {**DUAL, "relu_en": True}, "needs NO_RELU, got NORMAL_RELU"),
        (Arch3510, {**DUAL, "m_size": 15}, "m_size that is a multiple of 2, got 15"),
        (Arch3510, {**DUAL, "dual_dst_ctl": 2, "n_size": 48}, "multiple of 32, got 48"),
        (Arch3510, {"pre_relu_mode": "SCALAR_RELU"}, "SCALAR_RELU needs a quant_pre that"),
        (Arch3510, {"pre_relu_mode": "VECTOR_RELU"}, "VECTOR_RELU needs a quant_pre that"),
        (Arch3510, {"pre_relu_mode": "VECTOR_RELU", **CAST}, "VECTOR_RELU needs vector_relu"),
        (Arch3510, {"vector_relu": np.ones(32)}, "NO_RELU takes no vector_relu"),
        (
            Arch3510,
            {**CAST, "pre_relu_mode": "SCALAR_RELU", "relu_scalar": 2},
            "relu_scalar takes packed",
        ),
        (Arch3510, {**CLIP, **CAST, "relu_en": False}, "needs NORMAL_RELU or relu_en, got NO_RELU"),
        (Arch3510, CLIP, "CLIP_RELU needs a quant_pre that converts"),
        (Arch3510, {**CLIP, **CAST}, "CLIP_RELU needs clip_max"),
        (Arch3510, {"clip_max": 6}, "NOCLIP_RELU takes no clip_max"),
        (Arch3510, {**CLIP, **CAST, "clip_max": np.inf}, "above 0 and at most 65504, got inf"),
        (Arch3510, {**CLIP, **BYTES, "clip_max": 0}, "clip_max must be at least 1, got 0"),
        (Arch3510, TENSOR, "VQF322F32_PRE needs deq_tensor"),
        (Arch3510, {**TENSOR, "deq_tensor": [ONE]}, r"deq_tensor must have shape \(32,\), got"),
        (V220, {**BYTES, "deq_tensor": [ONE] * 32}, "QF322B8_PRE takes no deq_tensor"),
        (V220, {**BYTES, "deq_scalar": 0}, "needs a scale word in deq_scalar, got 0"),
        (V220, {**BYTES, "deq_scalar": 2}, r"packed words, such as scale_word\(2\)"),
        (V220, {**BYTES, "deq_scalar": 0x7F800000}, "deq_scalar must not be infinite.*, got inf"),
        (V220, {"src": np.ones((16, 32), np.float32)}, r"NZ order that to_nz gives, got \(16, 32"),
        (V220, {"src": np.ones(511, np.float32)}, "read 512 elements, but src has 511"),
        (V220, {"src_stride": 2033}, "read 32784 elements of 4 bytes, but L0C holds 128 KiB"),
        (Arch3510, {"n_size": 4095, "m_size": 65535}, "L0C holds 256 KiB"),
        (V220, {"dst_stride": 31}, "must not overlap, but with dst_stride 31 two meet at 31"),
        (Arch3510, {"nd_num": 2, "dst_nd_stride": 520}, "520 between matrices two meet at 520"),
        (V220, {"out": np.zeros(7711, np.float32)}, "write 7712 elements, but out has 7711"),
        (V220, {"out": np.broadcast_to(np.float32(0), 8000)}, "out must be writable"),
    ],
)
def test_a_broken_rule_is_named(arch, changes, message):
    with pytest.raises(ValueError, match=message):
        call(arch, **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"deq_scalar": 0.5}, "deq_scalar must be a whole number, got 0.5"),
        ({"quant_pre": 3}, "quant_pre must be a string, got 3"),
        ({"quant_pre": "DEQF16"}, "DEQF16 takes a src of int32, got float32"),
        ({"src": [1.0]}, "NoQuant takes a src of float32 or int32, got float64"),
        ({**TENSOR, "deq_tensor": np.ones(32)}, "64-bit scale words, got an array of float64"),
        ({"saturate": "no"}, "saturate must be True or False"),
        ({**CLIP, **BYTES, "clip_max": 6.5}, "clip_max must be a whole number"),
        ({"out": np.zeros(8000, np.int32)}, "out to be an array of float32, got an array of int32"),
        ({**BYTES, "out": []}, "out to be an array of int8 or uint8, got list"),
        ({"to": "UB", "out": np.zeros((2, 8000), np.float32)}, "needs out to be a pair"),
    ],
)
def test_a_wrong_type_is_named(changes, message):
    with pytest.raises(TypeError, match=message):
        call(Arch3510, **changes)


def test_params_must_be_a_structure():
    with pytest.raises(TypeError, match="FixpipeParamsV220 or a FixpipeParamsArch3510, got dict"):
        fixpipe(np.ones(16, np.float32), {"n_size": 16})


@pytest.mark.parametrize(
    ("arch", "changes", "size"),
    [
        (V220, {"src_stride": 2032}, 7712),
        (Arch3510, {"src_stride": 4080}, 7712),
        (V220, {"dst_stride": 32, "src_nd_stride": 513, "unit_flag": 3}, 512),
        (V220, {"to": "L1", "layout": "NZ", "dst_stride": 16, **CAST}, 512),
        (Arch3510, {"to": "L1", "n_size": 8, "dst_stride": 8}, 128),
        (Arch3510, {"nd_num": 2, "dst_stride": 64, "dst_nd_stride": 32}, 1024),
        (Arch3510, {"nd_num": 2, "dst_nd_stride": 2**16}, 2**16 + 7712),
        (Arch3510, {"n_size": 0, "m_size": 65535, "nd_num": 65535}, 0),
    ],
)
def test_the_edges_of_the_rules_are_legal(arch, changes, size):
    assert call(arch, **changes).shape == (size,)


def test_a_refused_call_writes_to_neither_buffer():
    first = np.zeros(8000, np.float32)
    with pytest.raises(ValueError, match=r"but out\[1\] has 10"):
        call(Arch3510, **DUAL, out=(first, np.zeros(10, np.float32)))
    assert not first.any()


def test_absurd_sizes(monkeypatch):
    monkeypatch.setattr(_memory, "free_memory", lambda: 256 << 20)
    with pytest.raises(ValueError, match=r"a destination of 64,424,509,457 elements would take"):
        call(Arch3510, dst_stride=2**32 - 1)
    with pytest.raises(ValueError, match=r"a Fixpipe of shape \(65535, 16, 32\) would take"):
        call(Arch3510, nd_num=65535, dst_stride=32, dst_nd_stride=512)
    with pytest.raises(ValueError, match="matrix in NZ order would take"):
        to_nz(np.ones((2**20, 1, 1), np.float32))
    with pytest.raises(ValueError, match="scale words would take"):
        scale_word(np.ones((2**16, 1), np.float32), np.ones(2**16, np.float32))


def test_any_array_acts_as_its_plain_copy():
    def awkward(array):
        spread = np.repeat(array, 2, -1).astype(array.dtype.newbyteorder())[..., ::2]
        spread.flags.writeable = False
        return spread

    matrix, scales = np.linspace(-9, 9, 512, dtype=np.float32).reshape(16, 32), np.arange(32.0)
    modes = {**TENSOR, "pre_relu_mode": "VECTOR_RELU", "dst_stride": 32}
    wanted = call(
        Arch3510, to_nz(matrix), deq_tensor=scale_word(scales), vector_relu=scales / 3, **modes
    )
    out = np.zeros((32, 16), ">f4").T
    src, words = awkward(to_nz(awkward(matrix))), awkward(scale_word(awkward(scales)))
    call(Arch3510, src, deq_tensor=words, vector_relu=awkward(scales / 3), out=out, **modes)
    assert_same(out.astype(np.float32).ravel(), wanted)


def test_the_source_may_be_the_destination_and_is_otherwise_left_alone():
    matrix = np.arange(-256, 256, dtype=np.int32).reshape(16, 32)
    l0c = to_nz(matrix)
    call(V220, l0c, relu_en=True)
    call(V220, l0c, dst_stride=32, out=l0c)
    assert_same(l0c.reshape(16, 32), matrix)


@pytest.mark.parametrize(
    ("word", "scale", "options"),
    [
        (0x40203F000000, 0.5, {"offset": 1}),
        (0x67003F800000, 1.0, {"offset": -200}),
        (0x10003F000000, 0.5, {"offset": 128, "signed": False}),
        (0x7FA03DCCC000, 0.1, {"offset": -3}),
        (0x4000BF800000, -1.0, {}),
        (0x40403F800000, 1.0, {"offset": 2.5}),
        (0x5FE03F800000, 1.0, {"offset": 300}),
        (0x60003F800000, 1.0, {"offset": -np.inf}),
        (0x40103F800000, 1.0, {"shift": 1}),
        (0x401F3F800000, 1.0, {"shift": 16}),
        (0x400080000000, -0.0, {}),
    ],
)
def test_packing(word, scale, options):
    packed = scale_word(scale, **options)
    assert (type(packed), packed) == (np.uint64, word)


@given(st.integers(2**12, 2**13), st.sampled_from([1, -1]))
def test_a_rounded_scale_has_the_precision_of_float16(scale, sign):
    rounded = np.float32(np.float16(sign * scale))
    assert scale_word(sign * scale, nearest=True) == scale_word(rounded)


def test_scales_and_offsets_are_broadcast():
    wanted = [[scale_word(scale, offset) for scale in (1, 2, 3)] for offset in (4, 5)]
    assert_same(scale_word([1, 2, 3], [[4], [5]]), np.array(wanted))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": [1, np.nan]}, "scale must not be infinite, NaN or subnormal, got nan"),
        ({"scale": 1e39}, "got inf"),
        ({"scale": -1e-39}, "got -1e-39"),
        ({"scale": 3.4028e38, "nearest": True}, "scale, once rounded, must not be infinite"),
        ({"scale": 1, "offset": np.nan}, "offset must be a number, got nan"),
        ({"scale": [1, 2], "offset": [1, 2, 3]}, r"scale has shape \(2,\), offset \(3,\)"),
        ({"scale": 1, "shift": 17}, "shift must be at most 16, got 17"),
    ],
)
def test_what_cannot_be_packed(options, message):
    with pytest.raises(ValueError, match=message):
        scale_word(**options)


def test_to_nz_needs_a_matrix():
    with pytest.raises(ValueError, match=r"matrix must be \(..., m, n\), got shape \(16,\)"):
        to_nz(np.ones(16))


def test_the_low_bits_of_a_word_are_ignored_and_a_flag_may_be_numpys():
    fields = {"n_size": 1, "m_size": 1, "dst_stride": 1, "quant_pre": "REQ8", "relu_en": np.True_}
    params = V220(deq_scalar=scale_word(0, 5) | 1, **fields)
    assert fixpipe(np.int32([7]), params).tolist() == [5]
