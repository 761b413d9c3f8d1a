"""The other functions that an expert-parallel layer calls."""

import time

import numpy as np
import pytest

from mc2emu import spawn

from support import BF16, assert_same
from tensors import array, npu, tensor, torch

pytestmark = pytest.mark.torch

rng = np.random.default_rng(0)
X, W = rng.integers(-9, 9, (7, 32), np.int8), rng.integers(-9, 9, (3, 32, 16), np.int8)
EXPERT_OF_ROW = [0, 0, 2, 2, 2]
PRODUCT = np.einsum("rk,rkn->rn", X[:5], W[EXPERT_OF_ROW], dtype=np.int32)


def grouped(x, weight, group_list=(2, 2, 5), **options):
    lists = {name: [tensor(x)] for name, x in options.items() if isinstance(x, np.ndarray)}
    options = {"split_item": 2, "group_type": 0, "group_list": torch.tensor(group_list)} | options
    [y] = npu.npu_grouped_matmul([tensor(x)], [tensor(weight)], **options | lists)
    return array(y)


def test_grouped_matmul_leaves_nan_after_the_last_group():
    bias, x, w = rng.random((3, 16), np.float32), X.astype(BF16), W.astype(BF16)
    for y in grouped(x, w, bias=bias), grouped(x, w, (2, 0, 3), bias=bias, group_list_type=1):
        assert_same(y[:5], (PRODUCT.astype("f") + bias[EXPERT_OF_ROW]).astype(BF16))
        assert y.shape == (7, 16)
        assert np.isnan(y[5:]).all()


def test_a_group_list_may_be_a_list():
    x, w = tensor(X.astype("e")), tensor(W.astype("e"))
    [y] = npu.npu_grouped_matmul([x], [w], group_list=[2, 2, 5], split_item=3)
    assert_same(array(y)[:5], PRODUCT.astype("e"))


@pytest.mark.parametrize("types", [("float8_e4m3fn", "float8_e5m2"), ("float16", "int8")])
def test_grouped_matmuls_that_the_device_takes_are_not_refused(types):
    with pytest.raises(NotImplementedError, match="is not emulated"):
        grouped(X.astype(types[0]), W.astype(types[1]))


@pytest.mark.parametrize("form", ["by column", "by expert", "mx", "mx, transposed"])
def test_grouped_matmul_of_fp8(form):
    """Small whole numbers and powers of two, so every product is exact."""
    x, w = (
        rng.integers(-3, 4, shape).astype("float8_e4m3fn") for shape in ((7, 128), (3, 128, 16))
    )
    wide_x, wide_w, codes = x.astype(float), w.astype(float), {}
    if "mx" in form:
        rows, scale = (rng.integers(126, 129, s, np.uint8) for s in ((7, 2, 2), (3, 2, 16, 2)))
        wide_x *= 2.0 ** (rows.reshape(7, 4).repeat(32, 1) - 127.0)
        wide_w *= 2.0 ** (scale.swapaxes(2, 3).reshape(3, 4, 16).repeat(32, 1) - 127.0)
        codes = dict.fromkeys(("scale_dtype", "per_token_scale_dtype"), npu.float8_e8m0fnu)
    else:
        shapes = (7,), (3, 16 if form == "by column" else 1)
        rows, scale = (np.float32(2.0 ** rng.integers(-1, 2, shape)) for shape in shapes)
        wide_x, wide_w = wide_x * rows[:, None], wide_w * scale[:, None]
    weights = tensor(w).mT.contiguous().mT if "transposed" in form else tensor(w)
    scales = {"scale": [tensor(scale)], "per_token_scale": [tensor(rows)], **codes}
    groups = {"group_list": torch.tensor([2, 2, 5]), "group_type": 0, "split_item": 2}
    [y] = npu.npu_grouped_matmul(
        [tensor(x)], [weights], output_dtype=torch.float32, **scales, **groups
    )
    assert_same(
        array(y)[:5], np.einsum("mk,mkn->mn", wide_x[:5], wide_w[EXPERT_OF_ROW]).astype("f")
    )
    assert y[5:].isnan().all()


def test_grouped_matmul_of_int8():
    assert_same(grouped(X, W, bias=[], output_dtype=torch.int32)[:5], PRODUCT)
    scale, rows = rng.random((3, 16), np.float32), rng.random(7, np.float32)
    y = grouped(X, W, scale=scale, per_token_scale=rows, output_dtype=torch.float16)
    wanted = PRODUCT.astype("f") * scale[EXPERT_OF_ROW] * rows[:5, None]
    assert_same(y[:5], wanted.astype(np.float16))


def test_grouped_matmul_for_the_gradient_of_weights():
    x = X.astype(np.float16)
    wanted = [x[rows].T @ x[rows] for rows in (slice(2), slice(0), slice(2, 5))]
    assert np.array_equal(grouped(x.T, x, group_type=2), wanted)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"group_list": (2, 1, 5)}, ValueError, "running sums"),
        ({"group_list": (2, 5, 8)}, ValueError, "at most 7"),
        ({"group_list": (2, 5)}, ValueError, "3 experts"),
        ({"split_item": 0}, NotImplementedError, "split_item"),
        ({"act_type": 1}, NotImplementedError, "act_type"),
        ({"act_type": 2}, NotImplementedError, "act_type"),
    ],
)
def test_refusals_of_grouped_matmul(options, error, message):
    with pytest.raises(error, match=message):
        grouped(X.astype(BF16), W.astype(BF16), **options)


def test_swiglu():
    x = torch.linspace(-100, 100, 4 * 64).reshape(4, 64)
    for dim in 0, -1:
        a, b = x.chunk(2, dim)
        torch.testing.assert_close(npu.npu_swiglu(x, dim), torch.nn.functional.silu(a) * b)
    assert npu.npu_swiglu(x.bfloat16()).dtype == torch.bfloat16


def test_dynamic_quant():
    y, scales = npu.npu_dynamic_quant(torch.tensor([[1, -254, 3, 5.0], [0] * 4]).half())
    assert (y.tolist(), scales.tolist()) == ([[0, -127, 2, 2], [0] * 4], [2, 0])


def test_moe_init_routing():
    ids, numbers = torch.tensor([[1, 2], [0, 1], [0, 2]]), torch.arange(6).reshape(2, 3).T
    found = npu.npu_moe_init_routing(torch.tensor([[7.0], [8], [9]]), numbers.int(), ids.int(), 3)
    wanted = [8, 9, 7, 8, 7, 9], [2, 0, 1, 4, 3, 5], [0, 0, 1, 1, 2, 2]
    assert tuple(x.ravel().tolist() for x in found) == wanted


def test_no_rank_leaves_the_barrier_before_all_have_come():
    came, x = [], torch.ones(1)

    def rank_main(comm):
        time.sleep(0.05 * comm.rank)
        came.append(comm.rank)
        assert npu._npu_distribute_barrier(x, comm.name, 3) is x
        return len(came)

    assert spawn(rank_main, 3, timeout=30) == [3] * 3
