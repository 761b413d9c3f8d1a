import ctypes
import ctypes.util
import platform

import gfloat
import numpy as np
import pytest
from gfloat import formats as ocp
from hypothesis import given, strategies as st

from mc2emu import Format, QuantizedTensor, quantize, reference

import strategies
from support import BF16, ELEMENTS, FORMATS, PLAIN, assert_same

pytestmark = pytest.mark.usefixtures("kernel_path")


@pytest.mark.parametrize("scale", ["float32", "e8m0"])
@pytest.mark.parametrize("element", ELEMENTS)
@given(
    x=strategies.shapes.flatmap(strategies.floats),
    dtype=st.sampled_from(["float32", *PLAIN]),
    group=strategies.groups,
    limit=st.sampled_from([None, None, 1, 1.3]),
    rule=st.sampled_from(["floor", "ceil"]),
)
def test_kernel_equals_reference(element, scale, x, dtype, group, limit, rule):
    with np.errstate(over="ignore"):
        x = x.astype(dtype)
    format = Format(element, scale, group, limit)
    q = quantize(x, format, rule)
    assert_same(q, reference.quantize(x, format, rule))
    assert_same(q.dequantize(dtype), reference.dequantize(q, dtype))


@pytest.mark.parametrize("rule", ["floor", "ceil"])
@pytest.mark.parametrize("format", [*FORMATS, "mxhif8_max32768", "hif8_max224"])
def test_scales_at_every_exponent_equal_reference(format, rule):
    edges = np.array([1, 1.5, 1.75, 1.875, 127 / 64])[:, None] * 2.0 ** np.arange(-149, 128)
    bits = edges.astype(np.float32).view(np.int32).ravel()
    amax = np.concatenate([bits - 1, bits, bits + 1]).view(np.float32)
    x = np.stack([amax, -amax / 3], axis=1)
    assert_same(quantize(x, format, rule), reference.quantize(x, format, rule))


@pytest.mark.parametrize("name", ["mxfp8_e4m3", "mxfp8_e5m2", "mxfp4_e2m1"])
def test_floor_rule_is_ocps(name):
    x = np.random.default_rng(0).standard_normal((20, 32)).astype(np.float32) * 100
    info = getattr(ocp, f"format_info_{name}")
    wanted = [
        gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in x.astype(float)
    ]
    np.testing.assert_array_equal(quantize(x, name).dequantize(), wanted)


@pytest.mark.parametrize(("rule", "wanted"), [("floor", 896), ("ceil", 960)])
def test_floor_saturates_and_ceil_does_not(rule, wanted):
    assert quantize([957, 1], "mxfp8_e4m3", rule).dequantize()[0] == wanted


def test_the_even_element_is_the_low_nibble_and_an_odd_row_is_padded():
    assert quantize([0.5, 6.0], "mxfp4").data.tolist() == [0x71]
    assert quantize([[0.5, 6, -6]] * 2, "mxfp4").data.tolist() == [[0x71, 0x0F]] * 2


def test_mxint8_holds_whole_numbers():
    q = quantize([100, -3], "mxint8")
    assert (q.data.tolist(), q.scales.view(np.uint8).tolist()) == ([100, -3], [127])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("value", [0.0, -0.0, 1e-40])
def test_vanishing_groups_give_no_nan(format, value):
    q = quantize(np.full(200, value, np.float32), format)
    assert np.abs(q.dequantize()).max() <= 2 * value
    if not value or format.startswith("mx"):
        signs = 0x88 if "fp4" in format else 0x80
        keeps_signs = np.signbit(value) and format.startswith("mxfp")
        assert set(q.data.view(np.uint8)) == {signs if keeps_signs else 0}
        assert not q.scales.view(np.uint8).any()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_spoils_its_group_alone(format, poison):
    x = np.random.default_rng(0).standard_normal(384).astype(np.float32)
    wanted = quantize(x, format).dequantize()
    x[130] = poison
    q = quantize(x, format)
    wanted[128 : 128 + q.format.group] = np.nan
    assert_same(q.dequantize(), wanted)


def test_other_real_types_are_made_float32_first():
    x = np.array([[1, 1e-3, 2.5], [1e300, 0, 1]])
    assert_same(quantize(x, "fp8"), quantize(np.float32([x[0], [np.inf, 0, 1]]), "fp8"))
    assert_same(quantize(np.arange(9), "int4"), quantize(np.arange(9).astype(BF16), "int4"))


def test_views_quantize_as_copies_do():
    x = np.random.default_rng(0).standard_normal((40, 70)).astype(np.float32)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1)
    for view in x.T, x[::2], x[::-1], np.broadcast_to(x[0], x.shape), x.astype(">f4"), unaligned:
        assert_same(quantize(view, "mxfp4"), reference.quantize(view.tolist(), "mxfp4"))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets an x86 control register")
def test_subnormals_survive_a_library_that_flushes_them():
    x = np.float32([1e-40, -3e-41])
    wanted = reference.dequantize(reference.quantize(x, "int8"))
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    saved, flushing = (ctypes.c_uint32 * 8)(), (ctypes.c_uint32 * 8)()
    libm.fegetenv(saved)
    flushing[:] = [*saved[:7], saved[7] | 0x8040]  # MXCSR's flush-to-zero and denormals-are-zero
    libm.fesetenv(flushing)
    try:
        flushed, got = x * np.float32(1.5), quantize(x, "int8").dequantize()
    finally:
        libm.fesetenv(saved)
    assert not flushed.any()
    assert_same(got, wanted)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ((np.float32(1), "int8"), ValueError, "at least one axis"),
        ((np.ones(2, complex), "int8"), TypeError, "real numbers.*complex128"),
        ((["a"], "int8"), TypeError, "real numbers"),
        ((None, "int8"), TypeError, "NoneType"),
        (([1.0], "bf16"), ValueError, "is plain"),
        (([1.0], "mxfp9"), ValueError, "'mxfp9' is not a format.*mxfp8_e4m3"),
        (([1.0], None), TypeError, "format must be"),
        (([1.0], "int8", "up"), ValueError, "scale_rule.*'up'"),
    ],
)
def test_bad_arguments(arguments, kind, message):
    with pytest.raises(kind, match=message):
        quantize(*arguments)


@pytest.mark.parametrize("format", ["mxfp8_e4m3", "mxfp4_e1m2", "mxint8", "mxhif8_max1"])
@pytest.mark.parametrize("rule", ["floor", "ceil"])
def test_mx_scales_where_the_largest_value_is_subnormal(kernel_path, format, rule):
    x = np.zeros((1 << 9, 32), np.float32)
    x[:, 5] = (np.arange(len(x), dtype=np.uint32) << 15).view(np.float32)  # up to 2^-125
    assert_same(quantize(x, format, rule), reference.quantize(x, format, rule))


@pytest.mark.parametrize("format", ["mxfp8_e4m3", "mxhif8"])
def test_every_code_under_every_scale_each_in_a_tile_of_its_own(kernel_path, format):
    codes = np.arange(256, dtype=np.uint8)
    q = QuantizedTensor(np.tile(codes, (256, 8)), np.repeat(codes, 64).reshape(256, 64), format)
    assert_same(q.dequantize(), reference.dequantize(q))
