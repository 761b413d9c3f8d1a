import math

import numpy as np
import pytest

from mc2emu import plan, predict_fused, quantize, reference
from mc2emu.study._measures import count_mismatches, measure
from mc2emu.testing import builtin_machines, gpt2_sample, measure_error


def test_whole_median_and_worst_row():
    exact = np.array([[1000.0, 0], [10, 0], [1, 0]])
    result = exact + np.array([[1, 0], [0, 0.1], [0, -0.1]])
    errors = measure([result[:1], result[1:]], [exact[:1], exact[1:]])
    assert errors == pytest.approx((10 * math.log10(1000101 / 1.02), 40, 20, 1, 0))


def test_padding_and_rows_with_no_finite_ideal_do_not_move_the_median():
    exact = np.array([[10.0], [0], [0], [0], [np.inf]])
    result = np.array([[11.0], [0], [0], [0], [np.nan]])
    assert measure([result], [exact]).median_row_sqnr_db == pytest.approx(20)


def test_exact_empty_and_undefined_results():
    zeros = np.zeros((2, 3))
    assert measure([zeros], [zeros]) == (math.inf, math.inf, math.inf, 0, 0)
    assert measure([zeros[:0]], [zeros[:0]]) == (math.inf, math.inf, math.inf, 0, 0)
    assert measure([zeros + np.nan], [zeros]) == (-math.inf, -math.inf, -math.inf, math.inf, 1)
    assert all(map(math.isnan, measure([zeros], [zeros + np.nan])[:4]))


def test_mismatches_are_of_bits_but_for_nan():
    a = np.float32([0.0, np.nan, 1, np.nan, 2])
    assert count_mismatches(a, np.float32([-0.0, -np.nan, 1, 3, 2])) == 2
    assert count_mismatches(a, a.astype(np.float16)) == 5
    assert count_mismatches(quantize([1, 2], "int8"), quantize([2, 4], "int8")) == 1


def test_the_public_measure_is_that_of_the_commands(report):
    inputs = gpt2_sample()
    results = reference.all_reduce([reference.quantize(x, "int8") for x in inputs])
    exact = np.sum(inputs, axis=0, dtype=float)
    assert measure_error(results, exact)._asdict() == report("all_reduce --format int8")["error"]
    assert measure_error(reference.quantize([[254, 127]], "int8"), [[254, 127]]).max_abs_error == 1
    with pytest.raises(ValueError, match=r"same shapes, got \[\(48, 768\)\] and \[\(768, 48\)\]"):
        measure_error(results[0], exact.T)


@pytest.mark.parametrize("name", builtin_machines())
def test_a_plan_and_its_prediction_print_in_a_few_lines(name):
    sizes = {"m": 4096, "k": 512, "n": 512, "ranks": 8, "dtype": "bf16", "tile_m": 100}
    planned = plan("matmul_reduce_scatter", **sizes, machine=builtin_machines()[name])
    prediction = predict_fused(planned)
    assert "5 x 100 + 1 x 12 rows" in repr(planned)
    assert f"{prediction.time_us:,.1f} us on 8 ranks of {name}" in repr(prediction)
    assert all(
        text.count("\n") < 5 and len(text) < 450 for text in map(repr, (planned, prediction))
    )
