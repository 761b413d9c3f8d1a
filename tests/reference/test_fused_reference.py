"""The fused reference's rounding points, against values worked out by hand."""

import numpy as np
import pytest

from mc2emu import reference

from support import BF16

ONE = np.ones((1, 1))


def test_x3_is_added_after_the_cast_but_bias_before():
    a, b = [(256 * ONE).astype(BF16)], [ONE.astype(BF16)]
    assert reference.matmul_all_reduce(a, b, bias=ONE, x3=ONE)[0].item() == 256
    assert reference.matmul_all_reduce(a, b, bias=2 * ONE)[0].item() == 258
    assert reference.matmul_all_reduce(a, b, bias=ONE, x3=ONE, comm_format="fp32")[0].item() == 258


def test_a_packed_scale_keeps_19_bits():
    a, b, bias = [np.int8([[0]])], [np.int8([[0]])], np.int32([12346])
    got = [
        reference.matmul_all_reduce(a, b, bias=bias, dequant_scale=scale, out_dtype="fp16")[
            0
        ].item()
        for scale in (np.int64([0x3DCCCCCD]), np.float32([0.1]))
    ]
    assert got == [1234, 1235]


def test_static_int8_rounds_through_float16_and_saturates():
    # 100.51 is 100.5 in float16, which then ties to 100.
    a, b = [np.float32([[1]])] * 2, [np.float32([[100.51, 300, 3]])] * 2
    scales = {"comm_quant_scale_1": np.ones(3), "comm_quant_scale_2": np.float32([2, 2, 4])}
    assert reference.matmul_all_reduce(a, b, **scales)[0].tolist() == [[200, 254, 8]]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_norm_is_near_its_formula(dtype):
    rng = np.random.default_rng(0)
    a, b, residual, gamma = (
        rng.normal(size=s).astype(dtype) for s in [(4, 8), (8, 32), (4, 32), 32]
    )
    y, norm = reference.matmul_all_reduce_add_rms_norm(
        [a] * 2, [b] * 2, residual, gamma, epsilon=0.5
    )[1]
    wanted = 2 * a.astype(float) @ b.astype(float) + residual.astype(float)
    tolerance = {"float32": 1e-5, "float16": 2e-2, "bfloat16": 0.15}[dtype]
    np.testing.assert_allclose(y.astype(float), wanted, atol=tolerance)
    wanted = wanted / np.sqrt((wanted**2).mean(axis=1, keepdims=True) + 0.5) * gamma.astype(float)
    np.testing.assert_allclose(norm.astype(float), wanted, atol=tolerance / 4)
