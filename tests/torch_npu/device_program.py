"""The device in one process. It runs under `mc2emu exec --npus 4`."""

import copy
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.multiprocessing as mp
from torch import nn
from torch.utils.checkpoint import checkpoint

from mc2emu.reference._cube import in_blocks

import measured_mlp

FP8 = torch.float8_e4m3fn


def same(got, wanted):
    assert got.is_npu
    torch.testing.assert_close(got.cpu(), wanted, rtol=0, atol=0)


def test_importing_torch_is_enough_and_any_order_will_do():
    for imports in "torch", "torch_npu, torch", "mc2emu.torch_npu, torch":
        code = f"import {imports}; torch.ops.npu.npu_dtype_cast(torch.ones(1).npu(), 5)"
        subprocess.run([sys.executable, "-W", "error", "-c", code], check=True, timeout=120)


def test_each_thread_has_its_own_current_device():
    def place(index):
        torch.npu.set_device(index)
        return str(torch.ones(2).to("npu").device)

    with ThreadPoolExecutor(1) as pool:
        assert (pool.submit(place, 3).result(), torch.npu.current_device()) == ("npu:3", 0)
    with torch.npu.device(2):
        assert torch.arange(3, device="npu").device == torch.device("npu", 2)
    assert torch.npu.device_count() == torch.accelerator.device_count() == 4
    with pytest.raises(RuntimeError, match="no NPU 4"):
        torch.npu.set_device(4)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (
            lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2)),
            (2, 3, 8, 8),
        ),
        (lambda: nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), (2, 5, 16)),
        (lambda: nn.Sequential(nn.RMSNorm(8), nn.SiLU(), nn.GroupNorm(2, 4)), (3, 4, 8)),
        (lambda: nn.LSTM(4, 6, 2), (5, 2, 4)),
        (lambda: nn.GRU(4, 6), (5, 2, 4)),
    ],
)
def test_a_model_trains_as_on_the_cpu(make, shape):
    torch.manual_seed(0)
    models, x = [model := make(), copy.deepcopy(model).to("npu:1")], torch.randn(shape)
    for model, given in zip(models, [x, x.to("npu:1")], strict=True):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(2):
            optimizer.zero_grad()
            y = model(given)
            (y[0] if isinstance(y, tuple) else y).square().mean().backward()
            optimizer.step()
    wanted, got = (model.state_dict() for model in models)
    torch.testing.assert_close(got, wanted, check_device=False)


@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_model_has_the_same_bits(backend):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.GELU()).npu(), torch.randn(2, 4, device="npu")
    ys = torch.compile(model, backend=backend, fullgraph=True)(x), model(x)
    got, wanted = (torch.autograd.grad(y.sum(), model[0].weight)[0] for y in ys)
    same(ys[0], ys[1].cpu())
    same(got, wanted.cpu())


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_operand(layout):
    a, b = 2 * torch.eye(3), torch.randn(3, 2)
    same(a.npu().to_sparse(layout=layout) @ b.npu(), 2 * b)


def test_a_sparse_embedding_has_a_dense_gradient():
    table = nn.Embedding(3, 1, sparse=True).npu()
    table(torch.tensor([1, 2, 2]).npu()).sum().backward()
    same(table.weight.grad, torch.arange(3.0)[:, None])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("checks", [True, False])
@torch.no_grad()
def test_an_encoder_infers_on_a_padded_batch(checks):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2, mask_check=checks).eval(), torch.randn(2, 5, 16)
    padding = torch.arange(5) >= torch.tensor([[3], [5]])
    wanted = model(x, src_key_padding_mask=padding)
    got = model.npu()(x.npu(), src_key_padding_mask=padding.npu())
    assert got.is_npu or not checks
    torch.testing.assert_close(got.cpu()[~padding], wanted[~padding])


def test_views_resizes_and_outputs():
    x, wanted = torch.arange(12.0).npu(), torch.arange(12.0)
    for own in x, wanted:
        own.view(3, 4).t()[1:].mul_(2)
        own[own > 20] = -1
        own.resize_(20)[12:] = 7
    same(x, wanted)
    same(x.view(2, 2, 5)[[0, 1], ..., [4, 0]], wanted.view(2, 2, 5)[[0, 1], ..., [4, 0]])
    same(x.view(2, 2, 5)[:, [0, 1], [4, 0]], wanted.view(2, 2, 5)[:, [0, 1], [4, 0]])
    same(torch.cat([x, x], out=torch.empty(0, device="npu")), torch.cat([wanted, wanted]))
    same(
        torch.view_as_complex(x.view(-1, 2)).conj() * 2,
        torch.view_as_complex(wanted.view(-1, 2)).conj() * 2,
    )
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].add_(x[:-1])
    x.untyped_storage().resize_(0)
    assert (x.untyped_storage().nbytes(), x.set_().device.type) == (0, "npu")


FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def cube(a, b, bias=0.0):
    """The reference's float32 sums."""
    block = 4 if a.dtype == torch.float32 else 16
    return torch.from_numpy(in_blocks(a.float().numpy(), b.float().numpy(), bias, block))


def test_the_float32_values_from_hardware():
    given = {name: torch.from_numpy(x).npu() for name, x in measured_mlp.inputs().items()}
    x, made = given["x"], {}
    for i in range(3):
        if i:
            made[f"dx{i}"] = x = made[f"f{i - 1}"].relu()
            x.retain_grad()
        made[f"dw{i}"] = given[f"w{i}"].requires_grad_()
        made[f"f{i}"] = nn.functional.linear(x, given[f"w{i}"], given[f"b{i}"])
    made["g"] = (made["f2"].detach() - given["y"]) * 0.02
    made["f2"].backward(made["g"])
    tensors = {name: x.grad if name[0] == "d" else x for name, x in made.items()}
    assert measured_mlp.extremes(tensors) == measured_mlp.measured("float32")


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_linear_layer_has_the_cubes_bits_in_backward_too(dtype):
    shapes = [(64, 1030), (200, 1030), 200, (64, 200)]
    a, b, bias, g = (torch.randn(shape).to(dtype) for shape in shapes)
    x, w = a.npu().requires_grad_(), b.npu().requires_grad_()
    (y := nn.functional.linear(x, w, bias.npu())).backward(g.npu())
    same(y, cube(a, b.T, bias.float().numpy()).to(dtype))
    same(x.grad, cube(g, b).to(dtype))
    same(w.grad, cube(g.T, a).to(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("k", [0, 1, 96])
def test_every_form_of_matmul_has_the_cubes_bits(dtype, k):
    a, b, c = (torch.randn(shape).to(dtype) for shape in [(3, 5, k), (3, k, 7), (3, 5, 7)])
    sums = torch.stack(list(map(cube, a, b)))
    x, y, z, added = a.npu(), b.npu(), c.npu(), sums + c
    for got, wanted in [
        (x @ y, sums),
        (x[1] @ y[1], sums[1]),
        (x[1] @ y[1, :, 2], sums[1, :, 2]),
        (x[1, 4] @ y[1], sums[1, 4]),
        (x[1, 4] @ y[1, :, 2], sums[1, 4, 2]),
        (torch.mm(x[1], y[1], out=z.new_empty(0)), sums[1]),
        (torch.mm(x[1], y[1], out=z.new_empty(7, 5).T), sums[1]),
        (z[1].addmm(x[1], y[1]), added[1]),
        (z[1].clone().addmm_(x[1], y[1]), added[1]),
        (z[1, :, 2].addmv(x[1], y[1, :, 2]), added[1, :, 2]),
        (z[:, :1].baddbmm(x, y, beta=3, alpha=0.3), 0.3 * sums + 3 * c[:, :1].float()),
        ((z * torch.nan).baddbmm(x, y, beta=0, alpha=2), 2 * sums),
        (z.baddbmm(x * torch.inf, y, alpha=0), c),
        (z[1, :1].addmm(x[1], y[1]), cube(a[1], b[1], c[1, 0].float().numpy())),
        (x[:, :0] @ y, sums[:, :0]),
    ]:
        same(got, wanted.to(dtype))
    if k != 1:
        same(z[0].addbmm(x, y), (cube(torch.cat([*a], 1), torch.cat([*b])) + c[0]).to(dtype))


def test_a_matmul_that_torch_refuses_gets_its_error():
    x = torch.ones(2, 3, device="npu")
    for call, message in [
        (lambda: x.mm(x), "cannot be multiplied"),
        (lambda: x.mm(x[0]), "must be a matrix"),
        (lambda: x.mm(x.T.half()), "same dtype"),
        (lambda: x.mm(x.T.cpu()), "same device"),
        (lambda: x.addmm(x, x.T), "expanded size"),
        (lambda: x[:1, :2].addmm_(x, x.T), "in-place"),
        (lambda: x[None].bmm(x.T.expand(2, 3, 2)), "batch2"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()


def test_parameters_keep_their_class_and_their_ties():
    class Own(nn.Parameter):
        pass

    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight = weight = Own(torch.ones(5, 3))
    model.npu()
    assert model[0].weight is model[1].weight is weight
    assert (type(weight), weight.is_npu, model.cpu()[0].weight.is_cpu) == (Own, True, True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_dropout_has_the_gradient_of_its_own_mask(reentrant):
    x = torch.ones(1000, device="npu", requires_grad=True)
    y = checkpoint(lambda x: nn.functional.dropout(x, 0.5) * x, x, use_reentrant=reentrant)
    y.sum().backward()
    same(x.grad, 2 * y.detach().cpu())
    assert 400 < y.count_nonzero() < 600


def test_generators():
    torch.manual_seed(5)
    host, state = torch.get_rng_state(), torch.npu.get_rng_state()
    first, second = torch.randn(9, device="npu"), torch.randn(9, device="npu")
    assert not torch.equal(first, second)
    assert torch.equal(host, torch.get_rng_state())
    torch.npu.set_rng_state(state)
    same(torch.randn(9, device="npu"), first.cpu())
    same(torch.randn(9, device="npu", generator=torch.Generator("npu").manual_seed(5)), first.cpu())
    assert torch.npu.default_generators[0].initial_seed() == 5


def test_autocast_and_a_scaler():
    model, scaler = nn.Linear(4, 4).npu(), torch.npu.amp.GradScaler(init_scale=4)
    with torch.autocast("npu", torch.bfloat16):
        y = model(torch.ones(2, 4, device="npu"))
        loss = y.softmax(-1)[:, 0].sum()
    assert (y.dtype, loss.dtype) == (torch.bfloat16, torch.float32)
    before = model.weight.clone()
    scaler.scale(loss).backward()
    scaler.step(torch.optim.AdamW(model.parameters()))
    assert (model.weight.grad.dtype, torch.equal(before, model.weight)) == (torch.float32, False)


def test_streams_events_and_pinned_memory():
    side, start, stop = torch.npu.Stream(), *(torch.npu.Event(enable_timing=True) for _ in "ab")
    start.record()
    with torch.npu.stream(side):
        assert torch.npu.current_stream() == side != torch.npu.default_stream()
        (x := torch.ones(3).pin_memory().npu(non_blocking=True)).record_stream(side)
    torch.npu.current_stream().wait_stream(side)
    stop.record(), stop.synchronize(), torch.npu.synchronize()
    assert (start.elapsed_time(stop) > 0, torch.npu.current_stream() == side) == (True, False)
    assert (x.cpu().is_pinned(), x.cpu().pin_memory().is_pinned()) == (False, True)


def test_an_operator_that_is_registered_for_the_device():
    library = torch.library.Library("theirs", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: 2 * x, "PrivateUse1")
    same(torch.ops.theirs.twice(torch.ones(2).npu()), torch.full((2,), 2.0))


def test_our_functions_as_operators():
    import torch_npu

    x = torch.randn(4, 64, dtype=torch.bfloat16, device="npu:2")
    for got, wanted in zip(
        torch.ops.npu.npu_dynamic_mx_quant(x, dst_type=FP8),
        torch_npu.npu_dynamic_mx_quant(x, dst_type=FP8),
        strict=True,
    ):
        same(got.view(torch.uint8), wanted.cpu().view(torch.uint8))
        assert got.device == x.device
    assert torch_npu.get_npu_format(torch_npu.npu_format_cast(x, 29)[1:]) == 29


def echo(x, results):
    results.put(x)


@pytest.mark.parametrize("dtype", [torch.float32, FP8])
def test_a_tensor_survives_a_file_and_a_child(dtype):
    x = torch.randn(4, 6).to(dtype).to("npu:1").t()[1:]
    torch.save(x, file := io.BytesIO())
    context = mp.get_context("spawn")
    child = context.Process(target=echo, args=(x, results := context.Queue()))
    child.start()
    for got in torch.load(io.BytesIO(file.getvalue())), results.get(timeout=90), copy.deepcopy(x):
        same(got.float(), x.cpu().float())
        assert (got.device, got.dtype) == (x.device, dtype)
    child.join()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: nn.Linear(3, 1)(x),
        lambda x: x + torch.ones(3),
        lambda x: x + x.to("npu:1"),
        lambda x: x * x.sum().to("npu:1"),
        lambda x: torch.cat([x, x.cpu()]),
        lambda x: torch.tensor(0.0).add_(x.sum()),
        lambda x: torch.arange(4)[x.long()],
        lambda x: x.long().index_put_((x[0, :1].long(),), torch.arange(3)),
        lambda x: nn.LSTM(3, 2)(x),
        lambda x: torch.ops.npu.npu_dynamic_quant(x.half().cpu()),
        lambda x: torch.ops.npu.npu_trans_quant_param(x[0], x[0].cpu()),
    ],
)
def test_an_operand_on_another_device_is_refused(call):
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        call(torch.ones(2, 3, device="npu"))


def test_only_scalars_and_indices_come_from_the_cpu():
    x, factor = torch.ones(2, 3, device="npu"), torch.tensor(2.0, requires_grad=True)
    x[torch.tensor([0])].mul(factor).sum().backward()
    assert factor.grad == 3
    with pytest.raises(TypeError, match=r"can't convert npu:0 device type tensor to numpy"):
        x.numpy()


@pytest.mark.parametrize("dim", [0, -1])
def test_swiglu_passes_its_gradient_on(dim):
    import torch_npu

    layer, x = nn.Linear(4, 6).npu(), torch.randn(4, 4, device="npu")
    a, b = layer(x).chunk(2, dim)
    wanted = torch.autograd.grad((nn.functional.silu(a) * b).square().sum(), layer.weight)
    for functions in torch_npu, torch.ops.npu:
        y = functions.npu_swiglu(layer(x), dim).add_(0)
        torch.testing.assert_close(torch.autograd.grad(y.square().sum(), layer.weight), wanted)


def test_a_function_with_no_gradient_raises_in_backward():
    import torch_npu

    x, ends = torch.ones(4, 4, device="npu", requires_grad=True), torch.tensor([4]).npu()
    options = {"group_list": ends, "split_item": 2, "group_type": 0}
    for functions in torch_npu, torch.ops.npu:
        [y] = functions.npu_grouped_matmul([x], [x[None]], **options)
        _, scales = functions.npu_dynamic_quant(x.half())
        for result, name in (y.mul_(2), "npu_grouped_matmul"), (scales, "npu_dynamic_quant"):
            with pytest.raises(RuntimeError, match=f"{name} has no gradient"):
                result.sum().backward()
        cast = functions.npu_dtype_cast(functions.npu_format_cast(x, 29), 5, 6)
        same(torch.autograd.grad(cast.sum(), x)[0], torch.ones(4, 4))


def test_a_name_that_is_not_emulated_raises_when_it_is_called():
    import torch_npu
    from torch_npu import npu_prompt_flash_attention
    from torch_npu.profiler.analysis import Parser

    for lacking, name in [
        (npu_prompt_flash_attention, "torch_npu.npu_prompt_flash_attention"),
        (Parser, "torch_npu.profiler.analysis.Parser"),
        (torch_npu.optim.NpuFusedAdam, "torch_npu.optim.NpuFusedAdam"),
        (torch.npu.NPUGraph, "torch.npu.NPUGraph"),
    ]:
        with pytest.raises(NotImplementedError, match=name):
            lacking()
    assert not hasattr(torch_npu, "no_such_name")
    assert not hasattr(torch_npu, "npu_no_such_function")


def test_a_program_for_cuda():
    code = """
import torch, torch.distributed as dist
from torch_npu.contrib import transfer_to_npu
torch.cuda.set_device("cuda:1")
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.Linear(2, 2).cuda()
x = torch.randn(1, 2, device=torch.device("cuda"), generator=torch.Generator("cuda"))
with torch.autocast("cuda", torch.bfloat16):
    y = model(x + torch.ones(2).to("cuda") + torch.ones(2, device=torch.cuda.current_device()))
print(y.device, y.dtype, y.is_cuda, dist.get_backend(), torch.cuda.is_available())
"""
    out = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120)
    assert out == "npu:1 torch.bfloat16 True hccl True\n"
