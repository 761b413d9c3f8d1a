"""The vendor's functions give the bits of the chip that takes the call."""

import numpy as np
import pytest

from mc2emu import reference, spawn

from support import BF16, assert_same
from tensors import array, npu, on_ranks, tensor, torch

pytestmark = pytest.mark.torch

AR, AG, RS = npu.npu_mm_all_reduce_base, npu.npu_all_gather_base_mm, npu.npu_mm_reduce_scatter_base
NORM = npu.npu_mm_all_reduce_add_rms_norm
K = 256
rng = np.random.default_rng(3)


def normal(ranks, *shape):
    return list(rng.normal(size=(ranks, *shape)).astype(np.float16))


def test_the_950_casts_its_sum_once():
    a, b = np.zeros((4, 8, K), "e"), np.ones((K, 4), "e")
    a[..., 0] = np.reshape([2048, 1, 1, 0], (4, 1))
    assert set(np.ravel(on_ranks(AR, 4, list(a), b))) == {2048}  # Atlas A2 takes it first
    assert set(np.ravel(on_ranks(RS, 4, list(a), b, comm_mode="ccu"))) == {2050}

    def rank_main(comm):
        return array(AR(tensor(a[comm.rank]), tensor(b), comm.name))

    assert set(np.ravel(spawn(rank_main, 4, machine="ascend-950"))) == {2050}
    for setting in "ascend-950", "ascend-950dt":
        npu.set_machine(setting)
        assert set(np.ravel(on_ranks(AR, 4, list(a), b))) == {2050}


@pytest.mark.parametrize(("setting", "ranks"), [("atlas-a3", 4), ("any", 16), ("relaxed", 16)])
def test_atlas_a3_scatters_on_whole_double_rings(monkeypatch, setting, ranks):
    npu.set_machine(setting)
    monkeypatch.setenv("HCCL_DETERMINISTIC", "true")  # which it always is
    a, b = normal(ranks, 3 * ranks, K), normal(ranks, K, 100)
    wanted = reference.matmul_reduce_scatter(a, b, machine="atlas-a3")
    assert_same(on_ranks(RS, ranks, a, b), wanted)
    older = reference.matmul_reduce_scatter(a, b, algorithm="doublering")
    assert np.any(np.array(wanted) != older)


def test_a_small_bfloat16_norm_takes_the_rounded_sum():
    a, b, residual = np.ones((1, 1), BF16), np.array([[1, 3]], BF16), np.array([[[2**-8, 0]]], BF16)
    [(_, norm)] = on_ranks(NORM, 1, a, b, residual, np.ones(2, BF16))
    assert norm[0, 0, 0] == 0.447265625
    [empty] = on_ranks(NORM, 1, a[:0], b, residual[:, :0], np.ones(2, BF16))
    assert [x.shape for x in empty] == [(1, 0, 2)] * 2


@pytest.mark.parametrize(("machine", "code"), [("any", 63), ("atlas-a3", 63), ("ascend-950", 64)])
def test_the_block_quantizer_multiplies_before_the_950(machine, code):
    npu.set_machine(machine)
    y, _ = npu.npu_dynamic_block_quant(torch.tensor([[0.1787109375, 0.357421875]]).half())
    assert y.tolist() == [[code, 127]]


def test_a_communicators_machine_holds_for_the_quantizers_and_takes_the_window(monkeypatch):
    x = torch.tensor([[0.1787109375, 0.357421875]]).half()
    [y] = spawn(lambda _: npu.npu_dynamic_block_quant(x)[0], 1, machine="ascend-950")
    assert y.tolist() == [[64, 127]]
    monkeypatch.setenv("HCCL_BUFFSIZE", "2")
    q = torch.ones(2, 1024, dtype=torch.int8), torch.ones(2, 8)
    with pytest.raises(RuntimeError, match="with a window of 2"):
        spawn(lambda comm: npu.npu_quant_all_reduce(*q, comm.name, 2), 2, machine="ascend-950")


def test_its_scales_multiply_too():
    x = np.concatenate([*normal(1, 200, 128), np.zeros((1, 128), "e")])
    y, scales = array(npu.npu_dynamic_block_quant(tensor(x)))
    amax = np.abs(x[:-1]).max(axis=1, keepdims=True).astype("f")
    assert_same(scales[:-1], amax * (1 / np.float32(127)))
    assert_same(y[:-1], np.rint(x[:-1] * (1 / amax * 127)).astype(np.int8))
    assert (y[-1].any(), scales[-1]) == (False, 0)
    wide = array(npu.npu_dynamic_block_quant(tensor(x.astype("f"))))  # which the 950 alone takes
    assert_same(wide[1], reference.quantize(x, "int8").scales)


@pytest.mark.parametrize(("code", "byte"), [(292, 0x80), (296, 0x88)])
def test_an_mx_group_with_scale_code_0_keeps_its_signs(code, byte):
    y, _ = npu.npu_dynamic_mx_quant(-torch.zeros(1, 32).half(), dst_type=code, scale_alg=None)
    assert set(y.view(torch.uint8).ravel().tolist()) == {byte}


def test_quant_matmul_packs_a_float32_scale_for_float16():
    a, b = (tensor(rng.integers(-99, 99, shape, np.int8)) for shape in [(16, 64), (64, 32)])
    scale, exact = tensor(rng.uniform(0.01, 0.02, 32).astype("f")), (a.int() @ b.int()).float()
    packed = npu.npu_quant_matmul(a, b, npu.npu_trans_quant_param(scale), output_dtype=npu.float16)
    unused = dict.fromkeys(["x2_dtype", "pertoken_scale_dtype", "group_sizes", "y_scale"])
    codes = {"x1_dtype": npu.int8, "scale_dtype": npu.float32, **unused}
    assert npu.npu_quant_matmul(a, b, scale, output_dtype=npu.float16, **codes).equal(packed)
    assert not packed.equal((exact * scale).half())
    assert npu.npu_quant_matmul(a, b, scale, output_dtype=283).equal((exact * scale).bfloat16())
    per_token = {"pertoken_scale": torch.ones(16), "output_dtype": npu.float16}
    assert npu.npu_quant_matmul(a, b, scale, **per_token).equal((exact * scale).half())
    with pytest.raises(NotImplementedError, match="y_scale is not emulated"):
        npu.npu_quant_matmul(a, b, scale, y_scale=scale, output_dtype=npu.float16)


def test_result_types_that_the_device_ignores():
    a, b = np.ones((2, K), "e"), np.ones((K, 4), "e")
    assert on_ranks(AR, 2, a, b, y_dtype=npu.bfloat16, reduce_op=None)[0].dtype == "e"
    assert on_ranks(RS, 2, a, b, output_dtype=npu.float32, reduce_op=None)[0].dtype == "e"
    packed = {"x2_scale": np.full(4, 0x3F800000), "output_dtype": 283, "comm_mode": "aiv"}
    assert on_ranks(RS, 2, a.astype("b"), b.astype("b"), **packed)[0].dtype == "e"
    assert on_ranks(AG, 2, a.astype("b"), b.astype("b"), **packed)[0][0].dtype == "e"


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_scatter_under_aiv_also_takes_a_float32_bias(dtype):
    a, b = np.ones((2, K), "e"), np.ones((K, 4), "e")
    got = on_ranks(RS, 2, a, b, bias=np.ones(4, dtype), comm_mode="aiv")
    assert set(np.ravel(got)) == {2 * (K + 1)}


def test_the_950_has_no_int8_gather():
    npu.set_machine("ascend-950")
    with pytest.raises(RuntimeError, match="takes dtype float16, bfloat16, float8_e4m3fn"):
        on_ranks(
            AG,
            2,
            np.ones((2, K), "b"),
            np.ones((K, 4), "b"),
            x2_scale=np.ones(4, "f"),
            comm_mode="aiv",
        )


def test_dtype_codes_and_the_casts_further_keywords():
    assert (npu.float32, npu.float16, npu.int8, npu.int64, npu.bfloat16) == (
        256,
        257,
        258,
        265,
        283,
    )
    x = torch.tensor([1.0, 2.0])
    for name in "float16", "bfloat16", "int32", "uint8", "int16", "float64", "bool", "complex64":
        assert npu.npu_dtype_cast(x, getattr(npu, name)).dtype == getattr(torch, name)
    raw = x.to(torch.float8_e5m2).view(torch.uint8)
    assert npu.npu_dtype_cast(raw, npu.float32, input_dtype=npu.float8_e5m2).equal(x)
    assert npu.npu_format_cast(x, 29, customize_dtype=npu.float16, input_dtype=None).equal(x)


def test_a_wrong_dtype_is_reported_before_an_unknown_hcom():
    a, b = torch.ones(2, K).half(), torch.ones(K, 4).half()
    for function, size in (AR, []), (RS, [2]), (AG, [2]):
        with pytest.raises(RuntimeError, match="float32"):
            function(a.float(), b.float(), "nobody", *size)
        with pytest.raises(RuntimeError, match="hcom must be the name of a Communicator"):
            function(a, b, "nobody", *size)
    with pytest.raises(RuntimeError, match="x must be int8"):
        npu.npu_quant_all_reduce(a, b, "nobody", 2)
