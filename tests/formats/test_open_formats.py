"""Formats beyond the NPU's: any width, asymmetric, narrow scales, NVFP4, random rounding."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from mc2emu import Format, QuantizedTensor, dequant_sum, quantize, reference

import strategies
from support import ELEMENTS, OTHER_ELEMENTS, assert_same

NORMAL = np.random.default_rng(0).standard_normal((64, 256)).astype(np.float32)


@pytest.mark.parametrize("element", [*ELEMENTS, *OTHER_ELEMENTS])
@settings(max_examples=60)
@given(
    data=st.data(),
    x=strategies.shapes.flatmap(strategies.floats),
    rule=st.sampled_from(["floor", "ceil"]),
    seed=strategies.seeds,
)
def test_kernel_equals_reference(kernel_path, element, data, x, rule, seed):
    format = data.draw(strategies.any_format(element))
    q = quantize(x, format, rule, seed=seed)
    assert_same(q, reference.quantize(x, format, rule, seed=seed))
    assert_same(q.dequantize(), reference.dequantize(q))


@given(format=strategies.any_formats, width=strategies.widths, count=st.integers(1, 10))
def test_any_bytes_decode_and_add_as_in_the_reference(kernel_path, format, width, count):
    rng, like = np.random.default_rng(width), quantize(np.zeros((2, width)), format)
    planes = [x.view(np.uint8).shape for x in (like.data, like.scales)]
    terms = [
        QuantizedTensor(
            *(rng.integers(0, 256, x, np.uint8) for x in planes),
            format,
            like.shape,
            tensor_scale=like.tensor_scale and rng.random(rng.integers(1, 3)),
        )
        for _ in range(count)
    ]
    assert_same(dequant_sum(terms), reference.dequant_sum(terms))


@pytest.mark.parametrize("rule", ["floor", "ceil"])
@pytest.mark.parametrize("scale", ["fp32", "fp16", "bf16", "e4m3", "e4m3_g8_ts1"])
@pytest.mark.parametrize("element", ["int2", "uint2", "uint2min"])
def test_scales_and_minima_at_every_exponent_equal_reference(kernel_path, element, scale, rule):
    edges = 1 + np.array([0, 2**-11, 2**-8, 2**-4, 3 * 2**-4, 0.75, 1 - 2**-11])
    bits = (edges[:, None] * 2.0 ** np.arange(-149, 128)).astype(np.float32).view(np.int32).ravel()
    ends = np.concatenate([np.maximum(bits - 1, 0), bits, bits + 1]).view(np.float32)
    x = np.concatenate([np.stack([ends, other], axis=1) for other in (ends, -ends, ends / 3)])
    x, format = np.concatenate([x, -x]), f"{element}_{scale}" + "_g8" * ("_" not in scale)
    assert_same(quantize(x, format, rule), reference.quantize(x, format, rule))


@given(format=strategies.any_formats)
def test_every_format_has_a_name_that_parses_and_pickles(format):
    assert quantize([], format.name).format == format == pickle.loads(pickle.dumps(format))


@pytest.mark.parametrize(
    ("format", "bits"),
    [
        ("nvfp4", 4.5 + 32 / NORMAL.size),
        ("nvfp4_ts1", 4.5),
        (Format("int6", "float16", 32), 6.5),
        (Format("uint4", "float16", 32), 5),
    ],
)
def test_bits_per_element(format, bits):
    assert 8 * quantize(NORMAL, format).nbytes / NORMAL.size == bits


def test_elements_are_packed_from_the_lowest_bit_on():
    q = quantize([3, -1, 2, -3], "int3")
    assert int.from_bytes(q.data.tobytes(), "little") == 0b101_010_111_011


def test_a_group_with_a_minimum_spans_its_own_range_whatever_pads_it():
    q = quantize([10, 11, 13], "uint2min_fp16_g8")
    assert (q.data.tolist(), q.scales.tolist()) == ([0b11_01_00], [[1, 10]])
    assert q.dequantize().tolist() == [10, 11, 13]


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("size", [1e-20, 1e-4, 1e-3, 1, 3000, 1e20])
@pytest.mark.parametrize("two_levels", [False, True])
def test_nvfp4_has_the_bits_of_torchao(size, two_levels):
    torch = pytest.importorskip("torch")
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = torch.from_numpy(NORMAL * np.float32(size) * 2 ** np.linspace(-8, 0, 256, dtype="f4"))
    scale = nvfp4.per_tensor_amax_to_scale(x.abs().max()) if two_levels else None
    theirs = nvfp4.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale)
    q = quantize(x, "nvfp4" if two_levels else "nvfp4_ts1")
    assert q.tensor_scale == (scale.item() if two_levels else None)
    assert_same(q.data, theirs.qdata.view(torch.uint8).numpy())
    assert_same(q.scales.view(np.uint8), theirs.scale.view(torch.uint8).numpy())
    assert_same(q.dequantize(), theirs.dequantize(torch.float32).numpy())


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("bits", range(2, 9))
def test_uint_with_float32_scales_has_the_bits_of_torchao(bits):
    torch = pytest.importorskip("torch")
    affine = pytest.importorskip("torchao.quantization.quant_primitives")
    rows = [
        NORMAL,
        np.abs(NORMAL),
        -np.abs(NORMAL),
        0 * NORMAL,
        np.rint(8 * NORMAL),
        NORMAL * 1e-30,
    ]
    x, block, ends = torch.from_numpy(np.vstack(rows)), (1, 32), (torch.uint8, 0, 2**bits - 1)
    scale, zero = affine.choose_qparams_affine(x, affine.MappingType.ASYMMETRIC, block, *ends)
    codes = affine.quantize_affine(x, block, scale, zero, *ends)
    q = quantize(x, f"uint{bits}_g32")
    assert_same(q.scales, torch.stack([scale, zero.float()], -1).numpy())
    assert_same(q.dequantize(), affine.dequantize_affine(codes, block, scale, zero, *ends).numpy())


@pytest.mark.parametrize("scale", ["fp32", "fp16", "bf16", "e4m3"])
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.parametrize("bits", range(2, 9))
def test_zero_is_exact_beside_an_outlier(bits, scale, rounding):
    x = np.where(NORMAL > 0.5, 0, NORMAL**5)
    got = quantize(x, f"uint{bits}_{scale}", "ceil", rounding=rounding).dequantize()
    assert not got[x == 0].any()
    assert np.abs(got - x).max() < 1.13 * np.ptp(x) / (2**bits - 2)


@pytest.mark.parametrize("format", ["int4", "uint3_fp16_g32", "mxfp4", "nvfp4", "hif8", "fp8_e5m2"])
def test_stochastic_rounding_is_unbiased_where_nearest_is_not(format):
    x = NORMAL[:4]
    drawn = [quantize(x, format, "ceil", rounding="stochastic", seed=s) for s in range(400)]
    bias = np.mean([q.dequantize() for q in drawn], axis=0) - x
    assert bias.std() < (quantize(x, format, "ceil").dequantize() - x).std() / 8


def test_draws_are_independent_between_seeds_places_and_values():
    def errors(x, seed):
        return (quantize(x, "int4_sr", seed=seed).dequantize() - x).ravel()

    rows = np.tile(NORMAL[0], (64, 1))
    first = errors(rows, 1)
    assert_same(errors(rows, 1), first)
    for other in errors(rows, 2), np.roll(first, 256), errors(rows + np.float32(1e-3) * rows**2, 1):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.04
