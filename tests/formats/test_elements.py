"""Every code point and every rounding boundary, against other people's implementations."""

import gfloat
import ml_dtypes
import numpy as np
import pytest
from gfloat import formats as ocp

import mc2emu
from mc2emu import Format, QuantizedTensor, reference
from mc2emu._core import _native

from support import ELEMENTS, assert_same

ML_DTYPES = {
    "int8": np.int8,
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
    "fp4_e2m1": ml_dtypes.float4_e2m1fn,
    "int4": ml_dtypes.int4,
}
EN_DTYPES = {"hif8": "hifloat8", "fp4_e1m2": "float4_e1m2"}
GFLOAT = {
    "fp8_e4m3": ocp.format_info_ocp_e4m3,
    "fp8_e5m2": ocp.format_info_ocp_e5m2,
    "fp4_e2m1": ocp.format_info_ocp_e2m1,
}


@pytest.fixture(params=[*_native.paths(), "reference"])
def codec(request):
    """A quantizer and a dequantizer: on each kernel path, and the reference's."""
    if request.param == "reference":
        yield reference.quantize, reference.dequantize
        return
    fastest = _native.path()
    _native.use_path(request.param)
    yield mc2emu.quantize, QuantizedTensor.dequantize
    _native.use_path(fastest)


def oracle(element):
    if element in ML_DTYPES:
        return np.dtype(ML_DTYPES[element])
    return np.dtype(getattr(pytest.importorskip("en_dtypes"), EN_DTYPES[element]))


def all_codes(element):
    return np.arange(16 if "4" in element[:4] else 256, dtype=np.uint8)


def decode_all(dequantize, element):
    codes = all_codes(element)
    data = codes[0::2] | codes[1::2] << 4 if len(codes) == 16 else codes
    return dequantize(QuantizedTensor(data, np.float32([1]), f"{element}_g256"))


def encode(quantize, element, values, largest):
    """Return the codes of values at scale 1, which a neighbour at the limit brings about."""
    pairs = np.stack([values, np.full_like(values, largest)], axis=1)
    q = quantize(pairs, Format(element, "float32", 32, limit=largest))
    assert (q.scales == 1).all()
    return q.data.view(np.uint8)[:, 0] & (len(all_codes(element)) - 1)


def boundaries(table):
    """Every value and midpoint with its float32 neighbours, and every bfloat16, within range."""
    finite = np.unique(np.abs(table[np.isfinite(table)]))
    largest = table[np.isfinite(table)].max()
    points = np.concatenate([finite, (finite[1:] + finite[:-1]) / 2])
    near = [np.nextafter(points, np.float32(way)) for way in (0, np.inf)]
    grid = (np.arange(0x7F80, dtype=np.uint32) << 16).view(np.float32)
    sizes = np.concatenate([points, *near, grid])
    sizes = sizes[sizes <= largest]
    return np.concatenate([sizes, -sizes]), float(largest)


@pytest.mark.parametrize("element", ELEMENTS)
def test_every_code_decodes_as_the_numpy_oracles_say(codec, element):
    wanted = all_codes(element).view(oracle(element)).astype(np.float32)
    assert_same(decode_all(codec[1], element), wanted)


@pytest.mark.parametrize("element", ELEMENTS)
def test_every_boundary_rounds_as_the_numpy_oracles_say(codec, element):
    dtype = oracle(element)
    values, largest = boundaries(all_codes(element).view(dtype).astype(np.float32))
    wanted = (np.rint(values) if element.startswith("int") else values).astype(dtype)
    mask = len(all_codes(element)) - 1
    assert_same(encode(codec[0], element, values, largest), wanted.view(np.uint8) & mask)


@pytest.mark.parametrize("element", GFLOAT)
def test_codes_and_boundaries_agree_with_gfloat(codec, element):
    info = GFLOAT[element]
    table = np.float32([gfloat.decode_float(info, int(c)).fval for c in all_codes(element)])
    assert_same(decode_all(codec[1], element), table)
    values, largest = boundaries(table)
    wanted = gfloat.round_ndarray(info, values.astype(np.float64)).astype(np.float32)
    assert_same(table[encode(codec[0], element, values, largest)], wanted)


def test_hifloat8_rounds_ties_away_from_zero(codec):
    cases = {1: 0x08, 1.0625: 0x09, 14: 0x2E, 15.5: 0x40, 17: 0x40, 18: 0x41, 100: 0x4A, 448: 0x62}
    cases |= {0.1: 0x52, -3.3: 0x95, 32768: 0x6E, 2**-23: 0x01, -(2**-24): 0x00, -0.0: 0x00}
    assert encode(codec[0], "hif8", np.float32([*cases]), 32768).tolist() == [*cases.values()]


def test_e1m2_rounds_ties_to_even(codec):
    values = np.float32([0.125, 0.375, 0.625, 1.625, -0.125, -1.75])
    assert encode(codec[0], "fp4_e1m2", values, 1.75).tolist() == [0, 2, 2, 6, 8, 15]


def test_every_scale_code_is_ocps_but_zero(codec):
    codes = np.arange(256, dtype=np.uint8)[:, None]
    wanted = codes.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    wanted[0] = 0
    got = codec[1](QuantizedTensor(np.ones((256, 1), np.int8), codes, "mxint8"))
    assert_same(got, wanted)
    assert_same(got[[0, 134, 255], 0], np.float32([0, 128, np.nan]))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_value_widens_and_every_boundary_narrows_as_numpy_does(kernel_path, dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        assert_same(mc2emu.dequant_sum([], initial=every), wide)
        tie = 1 << (12 if dtype == "float16" else 15)
        subnormal_ties = np.arange(-2049, 2050, dtype=np.float32) * np.float32(2**-25)
        centres = np.concatenate([wide.view(np.uint32) + tie, subnormal_ties.view(np.uint32)])
        values = np.concatenate([centres - 1, centres, centres + 1]).view(np.float32)
        values = np.concatenate([values, wide, np.float32([1e30, -1e30, 1e-30, 3.4e38])])
        assert_same(mc2emu.dequant_sum([], dtype, initial=values), values.astype(dtype))
