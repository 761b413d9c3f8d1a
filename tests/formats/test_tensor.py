import ml_dtypes
import numpy as np
import pytest

from mc2emu import QuantizedTensor, quantize

from support import FORMATS, assert_same

X = np.random.default_rng(0).standard_normal((2, 3, 161))


@pytest.mark.parametrize(
    ("format", "data", "scales"),
    [
        ("int8", ("int8", 161), ("float32", 2)),
        ("mxfp8", ("float8_e4m3fn", 161), ("float8_e8m0fnu", 6)),
        ("fp8_e5m2_g64", ("float8_e5m2", 161), ("float32", 3)),
        ("hif8", ("uint8", 161), ("float32", 2)),
        ("mxint4", ("uint8", 81), ("float8_e8m0fnu", 6)),
    ],
)
def test_types_and_shapes(format, data, scales):
    q = quantize(X, format)
    assert (q.data.dtype.name, q.data.shape) == (data[0], (2, 3, data[1]))
    assert (q.scales.dtype.name, q.scales.shape) == (scales[0], (2, 3, scales[1]))
    assert (q.shape, q.nbytes) == (X.shape, len(q.data.tobytes() + q.scales.tobytes()))


@pytest.mark.parametrize("format", FORMATS)
def test_bytes_made_elsewhere(format):
    q = quantize(X, format, "ceil")
    data, scales = q.data.view(np.uint8), q.scales.view(np.uint8)
    for parts in (
        (data, scales),
        (data.ravel(), scales.ravel()),
        (np.asfortranarray(data), q.scales),
    ):
        assert_same(QuantizedTensor(*parts, format, X.shape, "ceil"), q)
    even = quantize(X[..., 1:], format)
    assert_same(QuantizedTensor(even.data, even.scales, format), even)


@pytest.mark.parametrize("width", [32, 64, 96, 161])
def test_the_npus_paired_scales(width):
    q = quantize(X[..., :width], "mxfp8")
    codes = q.scales.view(np.uint8)
    paired = np.pad(codes, [(0, 0), (0, 0), (0, codes.shape[-1] % 2)]).reshape(2, 3, -1, 2)
    assert_same(QuantizedTensor(q.data, paired, "mxfp8"), q)


@pytest.mark.parametrize(
    ("format", "dtype"), [("mxfp4", ml_dtypes.float4_e2m1fn), ("mxint4", ml_dtypes.int4)]
)
def test_unpacked_elements(format, dtype):
    q = QuantizedTensor(np.array([1, -6, 3]).astype(dtype), np.uint8([128]), format)
    assert q.dequantize().tolist() == [2, -12, 6]


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"data": np.zeros((2, 64), np.float32)}, TypeError, "float8_e4m3fn or uint8.*float32"),
        ({"data": np.zeros((2, 64), "float8_e5m2")}, TypeError, "float8_e5m2"),
        ({"scales": np.ones((2, 2), np.float32)}, TypeError, "scales for mxfp8_e4m3"),
        ({"scales": np.ones((2, 3), np.uint8)}, ValueError, r"shape \(2, 2\).*\(2, 3\)"),
        ({"format": "fp8"}, ValueError, r"float32 of shape \(2, 1\)"),
        ({"shape": (64, 2)}, ValueError, r"shape \(64, 2\), got \(2, 64\)"),
        ({"shape": ()}, ValueError, "must have an axis"),
        ({"data": np.uint8(0)}, ValueError, "at least one axis"),
    ],
)
def test_parts_that_do_not_fit(changes, kind, message):
    good = {"data": np.zeros((2, 64), np.uint8), "scales": np.ones((2, 2), np.uint8)}
    with pytest.raises(kind, match=message):
        QuantizedTensor(**{**good, "format": "mxfp8", **changes})
