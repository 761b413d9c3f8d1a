import numpy as np
import pytest

from mc2emu import reference, spawn

from support import assert_same, payloads
from tensors import array, npu, on_ranks, tensor, torch

E4M3, E5M2, E8M0 = "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"

pytestmark = pytest.mark.torch


def as_on_the_device(inputs):
    x = [q.data for q in inputs]
    mx = inputs[0].format.scale == "e8m0"
    return x, [q.scales.reshape(*q.shape[:-1], -1, 2) if mx else q.scales for q in inputs]


@pytest.mark.parametrize("format", ["int8", "hif8", "fp8_e4m3", "fp8_e5m2", "mxfp8", "mxfp8_e5m2"])
@pytest.mark.parametrize(("code", "out"), [(None, "bfloat16"), (5, "float16"), (6, "float32")])
def test_the_bits_and_the_shapes(format, code, out):
    inputs = payloads(4, (2, 4, 1152), format)
    call = 4, *as_on_the_device(inputs)
    options = {"output_dtype": code, "x_dtype": npu.hifloat8 if format == "hif8" else None}
    wanted = reference.all_reduce(inputs, algorithm="oneshot", out_dtype=out)
    assert_same(on_ranks(npu.npu_quant_all_reduce, *call, **options), wanted)
    scattered = on_ranks(npu.npu_quant_reduce_scatter, *call, **options)
    assert_same(scattered, reference.reduce_scatter(inputs, out_dtype=out))
    assert scattered[0].shape == (2, 1152)


@pytest.mark.parametrize("x_dtype", [24, 292, torch.float8_e4m3fn])
def test_codes_say_what_bytes_hold(x_dtype):
    inputs = payloads(2, (2, 1024), "mxfp8")
    x, scales = ([part.view(np.uint8) for part in parts] for parts in as_on_the_device(inputs))
    got = on_ranks(npu.npu_quant_all_reduce, 2, x, scales, x_dtype=x_dtype, scales_dtype=293)
    assert_same(got, reference.all_reduce(inputs, algorithm="oneshot"))


@pytest.mark.parametrize(
    ("x", "scales", "options"),
    [
        (((1024, 5120), E4M3), ((1024, 80, 2), E8M0), {}),
        (((2048, 5120), "uint8"), ((2048, 40), "float32"), {"x_dtype": 290}),
        (((1024, 7168), E5M2), ((1024, 56), "float32"), {}),
        (((8, 128, 4096), E4M3), ((8, 128, 64, 2), E8M0), {}),
    ],
)
def test_calls_that_the_vendors_tests_accept(x, scales, options):
    results = on_ranks(npu.npu_quant_all_reduce, 8, np.zeros(*x), np.zeros(*scales), **options)
    assert {(result.shape, result.dtype.name) for result in results} == {(x[0], "bfloat16")}


@pytest.mark.parametrize("function", [npu.npu_quant_all_reduce, npu.npu_quant_reduce_scatter])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": (0, 1024), "scales": (0, 8)}, "may not be empty"),
        ({"x": (2, 0), "scales": (2, 0)}, "may not be empty"),
        ({"x": (3, 1024), "scales": (3, 8)}, "with a multiple of 2 rows"),
        ({"x": (2, 1, 1, 1024), "scales": (2, 1, 1, 8)}, "takes 2 or 3 axes"),
        ({"x": (2, 1088), "scales": (2, 9)}, "in steps of 128, not 1,088"),
        ({"scales": (16,)}, r"scales must have shape \(2, 8\)"),
        ({"scales": (2, 32), "scale": E8M0}, r"scales must have shape \(2, 16, 2\)"),
        ({"scales": (2, 16, 2), "scale": E8M0, "element": "int8"}, "not mxint8"),
        ({"x": (2, 512), "scales": (2, 16, 2), "scale": E8M0, "x_dtype": 296}, "not mxfp4_e2m1"),
        ({"element": "float32"}, "x must be int8, .* got float32"),
        ({"scale": "float16"}, "scales must be float32 or e8m0"),
        ({"reduce_op": "add"}, "reduce_op must be 'sum'"),
        ({"output_dtype": 1}, "must be float32, float16 or bfloat16"),
        ({"output_dtype": 27}, "output_dtype must be a torch dtype or one of"),
        ({"x_dtype": 5}, "cannot be read as float16"),
        ({"ranks": 3}, "takes ranks 2, 4 or 8, not 3"),
    ],
)
def test_calls_that_the_device_refuses(function, change, message):
    call = {"x": (2, 1024), "element": E4M3, "scales": (2, 8), "scale": "float32"} | change
    x = np.zeros(call.pop("x"), call.pop("element"))
    scales = np.zeros(call.pop("scales"), call.pop("scale"))
    with pytest.raises(RuntimeError, match=message) as caught:
        on_ranks(function, call.pop("ranks", 2), x, scales, **call)
    assert isinstance(caught.value, ValueError)


def test_a_refusal_on_one_rank_reaches_all_and_leaves_the_communicator_usable():
    x, scales = torch.ones(2, 1024, dtype=torch.int8), torch.ones(2, 8)

    def rank_main(comm):
        own = npu.npu_format_cast(x, 29).detach() if comm.rank else x
        with pytest.raises(RuntimeError, match="ND format, not NZ"):
            npu.npu_quant_all_reduce(own, scales, comm.name, 2)
        with pytest.raises(RuntimeError, match="world_size is 4, but hcom has 2"):
            npu.npu_quant_all_reduce(x, scales, comm.name, 2 + 2 * comm.rank)
        with pytest.raises(RuntimeError, match="hcom must be the name"):
            npu.npu_quant_all_reduce(x, scales, "group_name", 2)
        return npu.npu_quant_all_reduce(x, scales, comm.name, 2).unique().tolist()

    assert spawn(rank_main, 2, timeout=60) == [[2], [2]]


def test_the_setting(monkeypatch, tmp_path):
    def call(ranks=2, rows=2):
        ones = np.ones((rows, 1024), np.int8), np.ones((rows, 8), np.float32)
        return on_ranks(npu.npu_quant_all_reduce, ranks, *ones)[0][0, 0]

    npu.set_machine("atlas-a2")
    with pytest.raises(ValueError, match=r"atlas-a2 has no quant_all_reduce(\n|$)"):
        call()
    npu.set_machine("relaxed")
    assert call(ranks=3) == 3
    (tmp_path / "small.toml").write_text('base = "ascend-950"\nwindow_mib = 4')
    npu.set_machine(tmp_path / "small.toml")
    with pytest.raises(ValueError, match=r"on small, .* HCCL_BUFFSIZE|at most 1 MiB"):
        call(rows=1024)
    monkeypatch.setenv("HCCL_BUFFSIZE", "5")
    assert call(rows=1024) == 2
    with pytest.raises(ValueError, match="one of any, relaxed, ascend-950"):
        npu.set_machine("910")


def test_strided_tensors_and_the_quantizers_output_go_straight_in():
    x = torch.randn(2, 1024, 4, generator=torch.manual_seed(0)).bfloat16().transpose(1, 2)

    def rank_main(comm):
        y, scales = npu.npu_dynamic_mx_quant(x[comm.rank], dst_type=torch.float8_e5m2)
        y = tensor(np.asfortranarray(array(y)))
        return array(npu.npu_quant_reduce_scatter(y, scales, comm.name, 2, scales_dtype=293))

    inputs = [reference.quantize(own.float().numpy(), "mxfp8_e5m2") for own in x]
    assert_same(spawn(rank_main, 2, timeout=60), reference.reduce_scatter(inputs))
