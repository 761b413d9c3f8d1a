"""The vendor's low-bit gather, scatter and matmul.

The operands are small whole numbers and the scales powers of two, so float64 is exact.
"""

import numpy as np
import pytest

from mc2emu import reference

from support import assert_same
from tensors import array, npu, on_ranks, tensor, torch

pytestmark = pytest.mark.torch

M, K, N = 128, 256, 128
E4M3 = "float8_e4m3fn"


def operands(scaling, seed):
    """Return x1, x2, their scales with any dtype codes, and the scaled values of both."""
    rng = np.random.default_rng(seed)
    a, b = rng.integers(-3, 4, (M, K)), rng.integers(-3, 4, (N, K))
    x1, x2, codes = a.astype(E4M3), b.astype("float8_e5m2").T, {}
    if scaling == "tensor":
        scales = np.float32([2]), np.float32([0.25 * 2**seed])
        return x1, x2, scales, codes, a * scales[0], b.T * scales[1]
    if scaling == "block":
        scales = [2 ** rng.integers(0, 3, shape).astype("f") for shape in ((1, 2), (2, 1))]
        spread = [np.kron(x, np.ones((128, 128))) for x in scales]
        return x1, x2, scales, codes, a * spread[0], b.T * spread[1]
    powers = rng.integers(0, 3, (2, M, K // 32))
    scales = list((powers + 127).astype(np.uint8).reshape(2, M, -1, 2))
    codes = {"x1_scale_dtype": npu.float8_e8m0fnu, "x2_scale_dtype": npu.float8_e8m0fnu}
    if scaling == "mxfp4":
        nibbles = [x.astype("float4_e2m1fn").view(np.uint8) for x in (a, b)]
        x1, x2 = (x[:, ::2] | x[:, 1::2] << 4 for x in nibbles)
        x2, codes = x2.T, codes | dict.fromkeys(["x1_dtype", "x2_dtype"], npu.float4_e2m1fn_x2)
    spread = (2.0**powers).repeat(32, axis=2)
    return x1, x2, scales, codes, a * spread[0], (b * spread[1]).T


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("scaling", ["tensor", "block", "mxfp8", "mxfp4"])
def test_gather_and_scatter(scaling, ranks):
    each = [operands(scaling, rank) for rank in range(ranks)]
    x1, x2, scales, codes, a, b = map(list, zip(*each, strict=True))
    options = codes[0] | {f"x{i + 1}_scale": [own[i] for own in scales] for i in range(2)}
    bias = np.arange(N, dtype="f") * (scaling != "block")
    options |= {"y_dtype": torch.float32, "bias": None if scaling == "block" else bias}
    got = on_ranks(npu.npu_all_gather_quant_mm, ranks, x1, x2, **options)
    for rank, (y, gathered, amax) in enumerate(got):
        added = bias * (np.prod(scales[rank]) if scaling == "tensor" else 1)
        assert np.array_equal(y, np.vstack(a) @ b[rank] + added)
        assert_same(gathered, np.vstack(x1))
        assert amax is None
    got = on_ranks(npu.npu_quant_mm_reduce_scatter, ranks, x1, x2, **options)
    assert np.array_equal(
        np.vstack([y for y, _ in got]), np.hstack(a) @ np.vstack(b) + ranks * bias
    )


@pytest.mark.parametrize("transposed", [True, False])
def test_an_mx_gather_takes_an_odd_number_of_groups_and_either_layout(transposed):
    rng, k = np.random.default_rng(0), 272
    a, b = rng.integers(-3, 4, (2, N, k))
    powers = rng.integers(0, 3, (2, N, 10))
    rows, columns = (powers + 127).astype(np.uint8).reshape(2, N, 5, 2)
    x1, x2 = a.astype(E4M3), b.astype(E4M3).T
    if not transposed:
        x2, columns = x2.copy(), columns.swapaxes(0, 1).copy()
    options = dict.fromkeys(["x1_scale_dtype", "x2_scale_dtype"], npu.float8_e8m0fnu)
    options |= {"x1_scale": rows, "x2_scale": columns, "y_dtype": torch.float32}
    [(y, *_), _] = on_ranks(npu.npu_all_gather_quant_mm, 2, x1, x2, **options)
    spread = (2.0**powers).repeat(32, axis=2)[..., :k]
    assert np.array_equal(y, np.tile((a * spread[0]) @ (b * spread[1]).T, (2, 1)))


@pytest.mark.parametrize("scaling", ["tensor", "block", "mxfp8", "mxfp4"])
def test_quant_matmul(scaling):
    x1, x2, (rows, columns), codes, a, b = operands(scaling, 1)
    names = {"x1_scale_dtype": "pertoken_scale_dtype", "x2_scale_dtype": "scale_dtype"}
    options = {names.get(name, name): code for name, code in codes.items()}
    options |= {"pertoken_scale": tensor(rows), "output_dtype": torch.bfloat16}
    y = npu.npu_quant_matmul(tensor(x1), tensor(x2), tensor(columns), **options)
    assert np.array_equal(array(y), (a @ b).astype("bfloat16"))


def test_16_bit_and_int8_operands_are_those_of_the_base_functions():
    rng = np.random.default_rng(0)
    a, b = ([rng.integers(-9, 9, shape, np.int8) for _ in "01"] for shape in ((8, K), (K, N)))
    scales = rng.random(N, np.float32)
    options = {"x2_scale": scales, "y_dtype": torch.bfloat16, "comm_mode": "aiv"}
    ours = {"dequant_scale": scales, "comm_mode": "aiv", "machine": "atlas-a2"}
    got = on_ranks(npu.npu_quant_mm_reduce_scatter, 2, a, b, **options)
    assert_same([y for y, _ in got], reference.matmul_reduce_scatter(a, b, **ours))
    a, b = ([own.astype("float16") for own in x] for x in (a, b))
    npu.set_machine("ascend-950")
    got = on_ranks(npu.npu_all_gather_quant_mm, 2, a, b, gather_output=False)
    assert_same([y for y, *_ in got], reference.all_gather_matmul(a, b))
    assert got[0][1].size == 0


@pytest.mark.parametrize(
    ("machine", "wrong", "message"),
    [
        ("any", {"y_dtype": None}, "need y_dtype"),
        ("any", {"x1_scale": None}, "need x1_scale"),
        ("any", {"amax_output": True}, "reserved"),
        ("any", {"group_sizes": (1, 1, 32)}, "group_sizes"),
        ("atlas-a3", {}, "not fp8_e4m3"),
    ],
)
def test_refusals(machine, wrong, message):
    npu.set_machine(machine)
    x1, x2, scales, *_ = operands("block", 0)
    options = {"x1_scale": scales[0], "x2_scale": scales[1], "y_dtype": torch.float16}
    with pytest.raises(ValueError, match=message):
        on_ranks(npu.npu_all_gather_quant_mm, 2, x1, x2, **options | wrong)
