import numpy as np
import pytest
from hypothesis import given, strategies as st

from mc2emu import QuantizedTensor, dequant_sum, quantize, reference

import strategies
from support import FORMATS, PLAIN, assert_same

pytestmark = pytest.mark.usefixtures("kernel_path")


def int8(value, scale):
    return QuantizedTensor(np.full(64, value, np.int8), np.float32([scale]), "int8")


@pytest.mark.parametrize("format", FORMATS)
@given(
    shape=strategies.shapes,
    count=st.integers(1, 9),
    seed=strategies.seeds,
    out_dtype=st.sampled_from(PLAIN),
    wild=st.booleans(),
)
def test_any_bytes_sum_as_in_the_reference(format, shape, count, seed, out_dtype, wild):
    rng = np.random.default_rng(seed)

    def noise(like):
        return rng.integers(0, 256, like.view(np.uint8).shape, np.uint8)

    tame = [quantize(rng.standard_normal(shape), format) for _ in range(count)]
    terms = [
        QuantizedTensor(noise(q.data), noise(q.scales) if wild else q.scales, format, shape)
        for q in tame
    ]
    assert_same(dequant_sum(terms, out_dtype), reference.dequant_sum(terms, out_dtype))


@given(st.data(), strategies.shapes, st.lists(strategies.formats, max_size=4))
def test_mixed_formats_onto_an_initial_sum(data, shape, formats):
    initial = data.draw(strategies.floats(shape))
    terms = [quantize(data.draw(strategies.floats(shape)), format) for format in formats]
    before = initial.copy()
    assert_same(dequant_sum(terms, initial=initial), reference.dequant_sum(terms, initial=initial))
    assert_same(initial, before)


def test_the_multiply_and_the_add_are_not_fused():
    scale = np.float32(1 + 2**-23)
    assert 3 * float(scale) != float(3 * scale)
    assert not dequant_sum([int8(3, scale)], initial=-(3 * scale)).any()


def test_terms_are_added_in_list_order():
    big, one, minus = int8(1, 2**24), int8(1, 1), int8(-1, 2**24)
    assert set(dequant_sum([big, one, minus])) == {0}
    assert set(dequant_sum([big, minus, one])) == {1}


def test_there_is_one_cast_and_it_overflows():
    assert set(dequant_sum([int8(1, 256), int8(1, 1), int8(1, 1)], "bf16").tolist()) == {258}
    assert set(dequant_sum([int8(100, 1000)], np.float16)) == {np.inf}


def test_the_sum_starts_at_positive_zero():
    q = quantize([-0.0, 1], "fp8")
    assert np.signbit(q.dequantize()[0])
    assert not np.signbit(dequant_sum([q, q])[0])
    assert np.signbit(dequant_sum([q], initial=-0.0)[0])


def test_hundreds_of_terms():
    assert set(dequant_sum(int8(1, 1) for _ in range(300))) == {300}


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        (([],), ValueError, "empty"),
        ((int8(1, 1),), TypeError, "put this one in a list"),
        (([int8(1, 1), np.ones(64)],), TypeError, r"terms\[1\].*float64"),
        (([int8(1, 1), quantize([1], "int8")],), ValueError, r"\(1,\).*\(64,\)"),
        (([int8(1, 1)], "float64"), ValueError, "out_dtype"),
        (([int8(1, 1)], "float32", np.ones(3)), ValueError, r"initial has shape \(3,\)"),
    ],
)
def test_bad_arguments(arguments, kind, message):
    with pytest.raises(kind, match=message):
        dequant_sum(*arguments)
