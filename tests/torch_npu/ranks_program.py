"""Every rank of a torchrun job runs these in turn. BACKEND and DEVICE say on what."""

import copy
import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, parallel, rand

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
BACKEND, KIND = os.environ["BACKEND"], os.environ["DEVICE"]
DEVICE = torch.device("npu", RANK) if KIND == "npu" else torch.device("cpu")
FP8 = torch.float8_e4m3fn
on_npu = pytest.mark.skipif(KIND != "npu", reason="it needs the device")
pytestmark = pytest.mark.filterwarnings("ignore:barrier")


@pytest.fixture(scope="module", autouse=True)
def mesh():
    if KIND == "npu":
        torch.npu.set_device(RANK)
    dist.init_process_group(BACKEND)
    yield init_device_mesh(KIND, (SIZE,))
    dist.destroy_process_group()


def of_rank(rank, *shape, dtype=torch.float32):
    return (9 * torch.randn(shape, generator=torch.Generator().manual_seed(rank))).to(dtype)


def close(got, wanted, **options):
    got = got.full_tensor() if isinstance(got, DTensor) else got
    if got.dtype == FP8:
        got, wanted = got.view(torch.uint8), wanted.view(torch.uint8)
    torch.testing.assert_close(got.cpu(), wanted, **options)


def trained(model, batches):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


@pytest.mark.parametrize("how", ["ddp", "ddp with unused", "fsdp", "dtensor"])
def test_two_steps_give_what_one_process_does(mesh, how):
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 5))
    model, batches = copy.deepcopy(whole).to(DEVICE), of_rank(0, 2, 4 * SIZE, 8)
    own = batches.to(DEVICE) if how == "dtensor" else batches.chunk(SIZE, 1)[RANK].to(DEVICE)
    if how == "fsdp":
        for part in model[0], model:
            fully_shard(part, mesh=mesh)
    elif how == "dtensor":
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, mesh, plan)
    else:
        ids = [RANK] if KIND == "npu" else None
        model.idle = nn.Parameter(torch.ones(1, device=DEVICE)) if "unused" in how else None
        model = nn.parallel.DistributedDataParallel(
            model, ids, find_unused_parameters="unused" in how
        )
    for got, wanted in zip(trained(model, own)[-4:], trained(whole, batches), strict=True):
        close(got, wanted)


@on_npu
def test_dtensors_shards_draw_different_numbers(mesh):
    first, *_, last = rand(SIZE, 50, device_mesh=mesh, placements=[Shard(0)]).full_tensor()
    assert not torch.equal(first, last)


@on_npu
@pytest.mark.filterwarnings("ignore:Passing `tp_plan` directly")
def test_a_llama_with_its_own_plan():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 48, "intermediate_size": 96, "vocab_size": 96, "num_hidden_layers": 2}
    torch.manual_seed(0)
    whole = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=6, **sizes))
    whole.save_pretrained(os.environ["FOLDER"])
    dist.barrier()
    model = transformers.LlamaForCausalLM.from_pretrained(os.environ["FOLDER"], tp_plan="auto")
    tokens = torch.arange(7)[None]
    assert model.device == DEVICE
    close(model(tokens.to(DEVICE)).logits, whole(tokens).logits)


@on_npu
@pytest.mark.skipif(SIZE % 2, reason="the device takes even numbers of ranks")
def test_parallel_layers_over_the_fused_functions():
    import torch_npu

    hcom = dist.group.WORLD._get_backend(DEVICE).get_hccl_comm_name(RANK)

    class Column(torch.autograd.Function):
        @staticmethod
        def forward(context, x, w):
            y, rows = torch_npu.npu_all_gather_base_mm(x, w.t(), hcom, SIZE)
            context.save_for_backward(rows, w)
            return y

        @staticmethod
        def backward(context, g):
            rows, w = context.saved_tensors
            return torch_npu.npu_mm_reduce_scatter_base(g, w, hcom, SIZE), g.t() @ rows

    class Row(torch.autograd.Function):
        @staticmethod
        def forward(context, x, w):
            context.save_for_backward(x, w)
            return torch.ops.npu.npu_mm_reduce_scatter_base(x, w.t(), hcom, SIZE)

        @staticmethod
        def backward(context, g):
            x, w = context.saved_tensors
            grad, rows = torch_npu.npu_all_gather_base_mm(g.contiguous(), w, hcom, SIZE)
            return grad, rows.t() @ x

    shapes = (8 * SIZE, 256), (256 * SIZE, 256), (256, 256 * SIZE)
    whole = [
        (of_rank(n, *shape) / 99).half().float().requires_grad_() for n, shape in enumerate(shapes)
    ]
    axes = 0, 0, 1
    own = [
        x.detach().chunk(SIZE, axis)[RANK].half().to(DEVICE).requires_grad_()
        for x, axis in zip(whole, axes, strict=True)
    ]
    got = Row.apply(Column.apply(own[0], own[1]), own[2])
    wanted = whole[0] @ whole[1].t() @ whole[2].t()
    for y in got, wanted:
        y.float().square().sum().backward()
    close(got.float(), wanted.chunk(SIZE)[RANK], rtol=0.01, atol=0.003)
    for part, x, axis in zip(own, whole, axes, strict=True):
        close(part.grad.float(), x.grad.chunk(SIZE, axis)[RANK], rtol=0.01, atol=0.02)


@on_npu
def test_an_expert_parallel_layer():
    import torch_npu

    ranks, hidden = np.arange(SIZE), 1024
    name = dist.new_group(list(ranks))._get_backend(DEVICE).get_hccl_comm_name(ranks[RANK])
    layer = {"group_ep": name, "ep_world_size": SIZE, "ep_rank_id": ranks[RANK]}
    layer |= {"moe_expert_num": 2 * SIZE, "group_tp": name, "tp_world_size": 1}
    x, weights = of_rank(RANK, 5, hidden).round().half(), torch.tensor([[0.75, 0.25]] * 5)
    ids = of_rank(RANK, 5, 2 * SIZE).argsort()[:, :2].int()
    layer["expert_ids"], own = ids.to(DEVICE), (2 * RANK, 2 * RANK + 1)
    # Expert e multiplies by e + 1.
    experts = torch.stack([torch.eye(hidden) * (e + 1) for e in own]).half().to(DEVICE)
    for functions in torch_npu, torch.ops.npu:
        got = functions.npu_moe_distribute_dispatch_v2(x=x.to(DEVICE), **layer)
        rows, _, info, per_expert, counts, _, row_weights = got
        groups = {"group_list": per_expert, "group_list_type": 1, "group_type": 0, "split_item": 2}
        [made] = functions.npu_grouped_matmul([rows], [experts], **groups)
        y = functions.npu_moe_distribute_combine_v2(
            expand_x=made,
            assist_info_for_combine=info,
            ep_send_counts=counts,
            expert_scales=weights.to(DEVICE),
            tp_send_counts=counts.new_empty(1),
            expand_scales=row_weights,
            **layer,
        )
        assert {each.device for each in (*got, made, y)} == {DEVICE}
        close(y, (x * (weights * (ids + 1)).sum(1, keepdim=True)).half(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("op", "dtype", "fold"),
    [
        ("SUM", torch.int64, torch.sum),
        ("SUM", torch.float64, torch.sum),
        ("SUM", torch.float32, torch.sum),
        ("AVG", torch.float32, torch.mean),
        ("PRODUCT", torch.int64, torch.prod),
        ("MAX", torch.bfloat16, torch.amax),
        ("MIN", torch.int8, torch.amin),
        ("BOR", torch.bool, torch.any),
    ],
)
def test_reductions(op, dtype, fold, monkeypatch):
    monkeypatch.setenv("MC2EMU_MACHINE", "relaxed")
    xs, op = (
        torch.stack([of_rank(r, 2 * SIZE, 3, dtype=dtype) for r in range(SIZE)]),
        getattr(dist.ReduceOp, op),
    )
    wanted = fold(xs, 0)
    dist.all_reduce(x := xs[RANK].to(DEVICE, copy=True).t(), op)
    close(x.t(), wanted)
    dist.reduce(x := xs[RANK].to(DEVICE, copy=True), 1, op)
    close(x, wanted if RANK == 1 else xs[RANK])
    dist.reduce_scatter_single(share := x.new_empty(2, 3), xs[RANK].to(DEVICE), op)
    close(share, wanted.chunk(SIZE)[RANK])
    sizes = [1] * (SIZE - 1) + [SIZE + 1]
    dist.reduce_scatter(
        share := x.new_empty(sizes[RANK], 3), list(xs[RANK].to(DEVICE).split(sizes)), op
    )
    close(share, wanted.split(sizes)[RANK])
    dist.all_reduce(x := xs[RANK, 0, 0].to(DEVICE, copy=True), op, async_op=True).wait()
    close(x, wanted[0, 0])


@pytest.mark.parametrize("dtype", [FP8, torch.int16, torch.bool, torch.complex64])
def test_moves_of_any_dtype_and_uneven_sizes(dtype):
    xs = [of_rank(r, r, 3, dtype=dtype) for r in range(SIZE)]  # rank 0's is empty
    own, blank = xs[RANK].to(DEVICE), lambda: [torch.empty_like(x, device=DEVICE) for x in xs]
    dist.all_gather(got := blank(), own)
    close(torch.cat(got), torch.cat(xs))
    dist.all_to_all(got := blank(), [own] * SIZE)
    close(torch.cat(got), torch.cat(xs))
    dist.all_to_all_single(
        got := torch.cat(blank()), torch.cat([own] * SIZE), list(range(SIZE)), [RANK] * SIZE
    )
    close(got, torch.cat(xs))

    xs = [of_rank(r, 2, 3, dtype=dtype) for r in range(SIZE)]
    own = xs[RANK].to(DEVICE, copy=True)
    dist.all_gather_single(got := torch.cat(blank()), own)
    close(got, torch.cat(xs))
    dist.broadcast(own, 1)
    close(own, xs[1])


def test_gather_and_scatter():
    own = torch.full((2,), RANK, device=DEVICE)
    everyone = [torch.empty_like(own) for _ in range(SIZE)] if RANK == 1 else None
    dist.gather(own, everyone, 1)
    dist.scatter(own, everyone and everyone[::-1], 1)
    assert own.tolist() == [SIZE - 1 - RANK] * 2
    dist.all_gather_object(got := [None] * SIZE, "x" * RANK)
    assert got == ["x" * rank for rank in range(SIZE)]


def test_functional_and_coalesced_collectives(mesh):
    xs = [of_rank(rank, 2 * SIZE, 3) for rank in range(SIZE)]
    own = xs[RANK].to(DEVICE, copy=True)
    close(functional.all_reduce(own, "sum", mesh).wait(), sum(xs))
    close(functional.reduce_scatter_single(own, "sum", 0, mesh).wait(), sum(xs).chunk(SIZE)[RANK])
    close(functional.all_gather_single(own, 0, mesh).wait(), torch.cat(xs))
    dealt = torch.cat([x.chunk(SIZE)[RANK] for x in xs])
    close(functional.all_to_all_single(own, None, None, mesh).wait(), dealt)
    close(distribute_tensor(own, mesh, [Shard(0)]).redistribute(placements=[Shard(1)]), xs[0])
    with dist._coalescing_manager(device=DEVICE):
        dist.all_reduce(own)
    close(own, sum(xs))


def test_messages_pass_a_collective_that_is_under_way():
    total, x = torch.ones(3, device=DEVICE), of_rank(RANK, 4, dtype=FP8).to(DEVICE)
    if RANK == 1:
        assert dist.recv(x, 0) == 0
    work = dist.all_reduce(total, async_op=True)
    if RANK == 0:
        dist.send(x, 1)
    assert work.get_future().wait()[0].tolist() == [SIZE] * 3
    close(x, of_rank(RANK * (RANK > 1), 4, dtype=FP8))

    own, got = torch.tensor([RANK], device=DEVICE), torch.tensor([-1], device=DEVICE)
    ops = [
        dist.P2POp(dist.isend, own, (RANK + 1) % SIZE),
        dist.P2POp(dist.irecv, got, (RANK - 1) % SIZE),
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    assert got.item() == (RANK - 1) % SIZE


def test_subgroups_of_any_backend():
    options = {}
    if KIND == "npu":
        from torch_npu._C._distributed_c10d import ProcessGroupHCCL

        options["pg_options"] = ProcessGroupHCCL.Options()
    for group in (
        dist.new_group([0, SIZE - 1], **options),
        dist.new_group([0, SIZE - 1], backend="gloo"),
    ):
        if RANK in (0, SIZE - 1):
            device = "cpu" if dist.get_backend(group) == "gloo" else DEVICE
            dist.all_reduce(x := torch.tensor([RANK + 1.0], device=device), group=group)
            dist.barrier(group)
            assert x.item() == SIZE + 1


def test_ranks_that_disagree_all_raise_and_go_on():
    with pytest.raises(ValueError, match="number of elements"):
        dist.all_reduce(torch.ones(RANK + 1, device=DEVICE))
    with pytest.raises(ValueError, match="number of elements"):
        functional.all_reduce(torch.ones(RANK + 1, device=DEVICE), "sum", dist.group.WORLD).wait()
    dist.barrier()
