"""A process group's order and rules, on two ranks. BACKEND and DEVICE say on what."""

import copy
import gc
import os
import threading
import time
from contextlib import nullcontext
from datetime import timedelta

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate

RANK, BACKEND, KIND = int(os.environ["RANK"]), os.environ["BACKEND"], os.environ["DEVICE"]
PEER, OP = 1 - RANK, dist.ReduceOp
DEVICE = torch.device("npu", RANK) if KIND == "npu" else torch.device("cpu")
on_npu = pytest.mark.skipif(KIND != "npu", reason="it needs the device")
on_cpu = pytest.mark.skipif(KIND == "npu", reason="it is Gloo's behaviour")
pytestmark = pytest.mark.filterwarnings("ignore:barrier")


@pytest.fixture(scope="module", autouse=True)
def _world():
    if KIND == "npu":
        torch.npu.set_device(RANK)
    dist.init_process_group(BACKEND, timeout=timedelta(seconds=60))
    yield
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def _rules(monkeypatch):
    monkeypatch.setenv("MC2EMU_MACHINE", "atlas-a2")


@pytest.fixture
def group():
    """A group that a test may leave in any state."""
    yield (made := dist.new_group(timeout=timedelta(seconds=30)))
    made.abort()
    dist.destroy_process_group(made)


def full(value, *shape, **options):
    return torch.full(shape or (4,), value, device=DEVICE, **options)


def be_late(rank, seconds=0.3):
    time.sleep(seconds * (rank == RANK))


def races(*names):
    return pytest.raises(RuntimeError, match="(?s)data race.*" + ".*".join(names))


def test_a_groups_calls_run_in_order():
    x, shard, y = full(RANK + 1.0), full(0.0, 2), full(0.0)
    be_late(1)
    works = [dist.reduce_scatter_single(shard, x, async_op=True)]
    works.append(dist.all_gather_single(y, shard, async_op=True))
    for work in works:
        work.wait()
    assert y.tolist() == [3] * 4


@on_npu
@pytest.mark.parametrize("wait", ["synchronize", "barrier", "polling", "future", "a later call"])
@pytest.mark.parametrize("call", ["all_reduce", "irecv"])
def test_each_wait_orders_a_call(call, wait):
    x = full(RANK + 1.0)
    be_late(1)
    if call == "all_reduce":
        work, wanted = dist.all_reduce(x, async_op=True), 3
    else:
        work, wanted = dist.isend(x, 0) if RANK else dist.irecv(x, 1), 2
    with races(f"(all_reduce|rank {PEER}) .*process group", "zero_ writes", r"wait\(\)"):
        x.zero_()
    if wait == "synchronize":
        torch.npu.synchronize()
        assert work.is_completed()
    elif wait == "barrier":
        dist.barrier()
    elif wait == "polling":
        deadline = time.monotonic() + 30
        while not work.is_completed():
            assert time.monotonic() < deadline
    elif wait == "future":
        assert work.get_future().then(lambda done: done.value()[0] * 1).wait()[0] == wanted
    elif call == "all_reduce":
        dist.broadcast(full(0), 0)
    else:
        (dist.recv if RANK else dist.send)(full(0), PEER)
    assert x.tolist() == [wanted] * 4


@on_npu
def test_a_wait_orders_only_the_current_stream_and_only_that_call():
    x, y, side = full(1.0), full(1.0), torch.npu.Stream()
    work, later = (dist.all_reduce(each, async_op=True) for each in (x, y))
    time.sleep(0.2)  # a call that has really finished races all the same
    with torch.npu.stream(side):
        work.get_future().wait()
        x.neg()
        with races("all_reduce writes"):
            y.neg()
    with races(f"all_reduce writes it on .*{__file__}:", f"item reads it on .*{__file__}:"):
        x[0].item()
    later.wait()


@on_npu
def test_a_collective_races_with_a_side_stream_and_leaves_no_trace():
    x, out = full(1.0), full(0.0, 8)
    torch.npu.synchronize()
    with torch.npu.stream(side := torch.npu.Stream()):
        x.add_(1)
    with races("add_ writes", "all_gather_into_tensor reads"):
        dist.all_gather_single(out, x)
    assert out.tolist() == [0] * 8
    torch.npu.current_stream().wait_stream(side)
    work = dist.all_gather_single(out, x, async_op=True)
    assert x.tolist() == [2] * 4
    work.wait()
    assert out.tolist() == [2] * 8


@on_npu
def test_two_groups_race_with_each_other(group):
    work = dist.all_reduce(x := full(1.0), async_op=True)
    with races("all_reduce writes", "broadcast writes"):
        dist.broadcast(x, 0, group)
    work.wait()


@on_npu
def test_memory_is_not_freed_under_a_collective():
    x = full(1.0, 1 << 20)
    be_late(1)
    work = dist.all_reduce(x, async_op=True)
    x.untyped_storage().resize_(0)
    assert work.is_completed()


def test_a_message_moves_with_no_wait():
    x = full(RANK + 5.0, 1 << 20)
    if RANK:
        dist.isend(x, 0)
        del x
        gc.collect()
        assert dist.isend(full(7), 0).get_future().wait()[0].tolist() == [7] * 4
    else:
        work, deadline = dist.irecv(x, 1), time.monotonic() + 30
        while not work.is_completed():
            assert time.monotonic() < deadline
        assert x.unique().tolist() == [6]
        assert dist.irecv(full(0), 1).get_future().wait()[0].tolist() == [7] * 4


def test_a_batch_with_a_message_to_the_rank_itself():
    got = [full(-1), full(-1)]
    ops = [dist.P2POp(dist.irecv, got[peer], peer) for peer in range(2)]
    ops += [dist.P2POp(dist.isend, full(10 * RANK + peer), peer) for peer in range(2)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    assert [x[0].item() for x in got] == [RANK, 10 + RANK]


def test_hccl_matches_in_order_and_gloo_by_tag():
    xs = [full(1 * RANK), full(2 * RANK)]
    start, tags = (dist.isend, (1, 2)) if RANK else (dist.irecv, (2, 1))
    for work in [start(x, PEER, tag=tag) for x, tag in zip(xs, tags, strict=True)]:
        work.wait()
    assert [x[0].item() for x in xs] == ([1, 2] if RANK or KIND == "npu" else [2, 1])


@on_npu
def test_a_message_that_is_passed_back_with_no_wait():
    x, back = full(RANK + 1), full(0)
    be_late(1)
    if RANK:
        dist.send(x, 0), dist.recv(back, 0)
        assert back.tolist() == [2] * 4
    else:
        dist.irecv(x, 1), dist.isend(x, 1).wait()


@on_npu
@pytest.mark.parametrize("machine", ["atlas-a2", "relaxed"])
def test_two_ranks_that_both_receive_first(group, machine, monkeypatch):
    monkeypatch.setenv("MC2EMU_MACHINE", machine)
    x, got = full(RANK), full(-1)
    for start in [dist.isend, dist.irecv][:: 1 if RANK else -1] * 2:
        start(x if start is dist.isend else got, PEER, group).wait()
    hangs = pytest.raises(RuntimeError, match=f"recv from rank {PEER}: both ranks receive before")
    receive, send = dist.irecv(got, PEER, group), dist.isend(x, PEER, group)
    with nullcontext() if machine == "relaxed" else hangs:
        receive.wait()
    send.wait()


@on_npu
def test_values_that_are_still_on_their_way_serve_as_indices_and_through_an_alias():
    x, at = torch.arange(4, device=DEVICE), full(1, 1)
    alias, side = torch.from_dlpack(at), torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        x[1].fill_(7)
    be_late(1)
    dist.all_reduce(at, async_op=True).get_future().wait()
    assert x[alias].tolist() == [2]


def test_a_message_of_the_wrong_size():
    if RANK:
        dist.send(full(1.0, 5), 0)
    else:
        with pytest.raises(RuntimeError, match=r"recv from rank 1: received 20 bytes for .* 16"):
            dist.recv(full(0.0), 1)


@on_cpu
def test_the_cpu_backend_takes_what_gloo_takes():
    x = full(RANK + 1.0)
    assert (dist.send(x, 0) if RANK else dist.recv(x)) in (None, 1)
    assert x.tolist() == [2] * 4
    dist.all_reduce(sparse := torch.eye(2)[RANK].to_sparse())
    assert sparse.to_dense().tolist() == [1, 1]
    dist.all_reduce(x)
    x.resize_(99)
    dist.group.WORLD.monitored_barrier()


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("all_reduce(x, OP.MAX)", "all_reduce(x.int(), OP.MAX)", "dtype: float32 on rank 0, int32"),
        (
            "all_reduce(x.long())",
            "all_reduce(x.to(x.device, torch.float64))",
            "dtype: int64 on rank 0, float64",
        ),
        ("all_reduce(x)", "all_reduce(x, OP.AVG)", "reduction: SUM on rank 0, AVG on rank 1"),
        ("all_reduce(x)", "all_reduce(x, OP.MIN)", "reduction: SUM on rank 0, MIN on rank 1"),
        ("all_reduce(x.int())", "all_reduce(x[:2].int())", "elements: 4 on rank 0, 2 on rank 1"),
        ("broadcast(x, 0)", "broadcast(x, 1)", "root: 0 on rank 0, 1 on rank 1"),
        ("reduce(x.int(), 0)", "reduce(x.int(), 1)", "root: 0 on rank 0, 1 on rank 1"),
        ("broadcast(x, 0)", "broadcast(x.int(), 0)", "dtype: float32 on rank 0, int32"),
        ("broadcast(x, 0)", "barrier()", "collective: broadcast on rank 0, barrier on rank 1"),
        ("all_reduce(x.int())", "barrier()", "collective: all_reduce on rank 0, barrier on rank 1"),
    ],
)
def test_ranks_that_disagree_all_raise_and_name_their_own_call(first, second, message, monkeypatch):
    monkeypatch.setenv("MC2EMU_MACHINE", "ascend-950")
    call = second if RANK else first
    with pytest.raises(ValueError, match=f"^{call.partition('(')[0]}: .*{message}") as caught:
        eval(f"dist.{call}", globals(), {"x": full(1.0)})
    assert "all_gather" not in str(caught.value)


@pytest.mark.parametrize(
    "wait", ["future", "synchronize", "a later call"][: 3 if KIND == "npu" else 1]
)
def test_the_error_of_a_call_in_the_background_is_not_lost(wait):
    work = dist.all_reduce(full(1.0, RANK + 1), async_op=True)
    waits = {"future": work.get_future().wait, "a later call": lambda: dist.all_reduce(full(1))}
    with pytest.raises(RuntimeError, match="disagree"):
        (waits.get(wait) or torch.npu.synchronize)()


REFUSED = {
    "all_reduce(x.cpu())": "No backend type associated with device type cpu",
    "all_reduce(x.t())": "must be contiguous",
    "broadcast(x[:, :2], 0)": "must be contiguous",
    "all_to_all_single(x.clone(), x.t())": "must be contiguous",
    "all_gather([x[:, :2], x[:, 2:]], x[:, :2].clone())": "must be non-overlapping and dense",
    "all_reduce(x.to(x.device, torch.float64))": "no reduction of torch.float64",
    "all_reduce(x.int(), OP.AVG)": "no AVG of torch.int32",
    "all_reduce(x.to(torch.float8_e4m3fn))": "Unsupported data type",
    "reduce_scatter_single(x[:2].byte(), x.byte())": "Unsupported data type",
    "broadcast(x.to(torch.float8_e8m0fnu), 0)": "Unsupported data type",
    "all_reduce(x.int(), OP.BAND)": "Cannot use ReduceOp.BAND",
    "all_reduce(x.int(), OP.BOR)": "Cannot use ReduceOp.BOR",
    "all_gather_single(x.int(), x[:2])": "same type",
    "all_reduce(torch_npu.npu_format_cast(x, 29)[1:])": "storage_offset must be 0",
    "all_reduce(x, group=gloo)": "No backend type associated with device type npu",
}


@on_npu
@pytest.mark.parametrize("call", REFUSED)
def test_what_the_device_refuses_unless_the_rules_are_relaxed(call, monkeypatch):
    import torch_npu

    gloo = dist.new_group(backend="gloo") if "gloo" in call else None
    names = {"x": full(1.0, 4, 4), "torch_npu": torch_npu, "gloo": gloo}
    with pytest.raises(RuntimeError, match=REFUSED[call]):
        eval(f"dist.{call}", globals(), names)
    monkeypatch.setenv("MC2EMU_MACHINE", "relaxed")
    eval(f"dist.{call}", globals(), names)


@on_npu
def test_what_the_device_takes(monkeypatch):
    import torch_npu

    with pytest.raises(RuntimeError, match="without src"):
        dist.recv(full(0))
    for x in full(True), full(200, dtype=torch.uint8), full(1.0, 2, 3, 4, 5):
        x = x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
        wanted = x + x
        dist.all_reduce(x)
        assert x.equal(wanted)
    dist.all_reduce(x := full(1.0, *[(2, 3), (6,)][RANK]))
    assert x.sum() == 12

    rows = np.array([1, 2])
    own, got = full(RANK + 1.0, RANK + 1, 2), full(0.0, 3, 2)
    dist.all_to_all_single(got, torch.cat([own, own]), rows, np.full(2, RANK + 1))
    assert got[:, 0].tolist() == [1, 2, 2]
    torch_npu.distributed.all_gather_into_tensor_uneven(got.zero_(), own, rows)
    assert got[:, 0].tolist() == [1, 2, 2]
    torch_npu.distributed.reduce_scatter_tensor_uneven(own, got, [1, 2])
    assert own.unique().tolist() == [2 * RANK + 2]
    dist.reduce_scatter(got := full(0.0, 2), [full(1.0, 3)])
    assert got.tolist() == [2, 2 - 2 * RANK]
    assert torch_npu.distributed.is_hccl_available()

    monkeypatch.setenv("MC2EMU_MACHINE", "ascend-950")
    for dtype, wanted in (torch.float64, -3.5), (torch.int32, -3):
        dist.all_reduce(x := full(-3 - RANK, dtype=dtype), OP.AVG)
        assert x[0] == wanted
    dist.all_reduce(x := torch.tensor([2**62 + RANK], dtype=torch.uint64).npu())
    assert x.item() == 2**63 + 1


@on_npu
def test_a_groups_own_buffer_size(monkeypatch):
    import torch_npu

    monkeypatch.setenv("MC2EMU_MACHINE", "ascend-950")
    monkeypatch.setenv("HCCL_BUFFSIZE", "3")
    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_size": 512}
    x, scales = torch_npu.npu_dynamic_mx_quant(full(1.0, 256, 4096).half(), dst_type=292)

    def summed(group):
        hcom = group._get_backend(DEVICE).get_hccl_comm_name(RANK)
        return torch_npu.npu_quant_all_reduce(x, scales, hcom, 2, scales_dtype=293)

    assert summed(dist.new_group(pg_options=options)).unique().tolist() == [2]
    with pytest.raises(RuntimeError, match="window of 3"):
        summed(dist.new_group())
    options.hccl_config = {"hccl_buffer_size": "512"}
    with pytest.raises(RuntimeError, match="hccl_buffer_size should be int"):
        dist.new_group(pg_options=options)


def test_destroying_a_group_waits_for_a_late_peer():
    own, x = dist.new_group(), full(1.0)
    be_late(1, 8)
    dist.all_reduce(x, group=own, async_op=True)
    dist.destroy_process_group(own)
    assert x.tolist() == [2] * 4


def test_destroyed_groups_leave_no_descriptor_thread_or_shared_memory():
    def cycle():
        own, x = dist.new_group(), full(1.0, 1 << 19)
        dist.all_reduce(x, group=own, async_op=True).wait()
        (dist.send if RANK else dist.recv)(x, PEER, own)
        if KIND == "npu":
            own.get_hccl_comm_name(RANK)
        dist.destroy_process_group(own)
        return own

    def held():
        gc.collect()
        shared = sum("/dev/shm/mc2emu" in each.path for each in process.memory_maps())
        return process.num_fds(), process.num_threads(), shared

    process, kept = psutil.Process(), [cycle()]
    before = held()
    kept += [cycle() for _ in range(20)]
    assert np.less_equal(held(), before).all(), before


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(64, 64), nn.Tanh())))


def batch(rank):
    return torch.randn(8, 64, generator=torch.Generator().manual_seed(rank))


def gradients(model, x, steps=3):
    for _ in range(steps):
        model.zero_grad()
        model(x).square().mean().backward()
    return [
        p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad for p in model.parameters()
    ]


def assert_as_one_process(got, part=slice(None), tolerance=1e-6):
    wanted = gradients(network(), torch.cat([batch(0), batch(1)]), 1)[part]
    for own, other in zip(got, wanted, strict=True):
        torch.testing.assert_close(own.cpu(), other, rtol=0, atol=tolerance)


def ddp(group, hook, state, views):
    options = {"process_group": group, "gradient_as_bucket_view": views, "bucket_cap_mb": 0.02}
    model = nn.parallel.DistributedDataParallel(network().to(DEVICE), **options)
    if hook:
        model.register_comm_hook(state, hook)
    return model


@pytest.mark.parametrize("views", [False, True])
@pytest.mark.parametrize("hook", [None, "allreduce_hook", "fp16_compress_hook"])
def test_ddp(hook, views):
    model = ddp(None, hook and getattr(default_hooks, hook), None, views)
    assert_as_one_process(gradients(model, batch(RANK).to(DEVICE)), tolerance=1e-5)


def test_ddp_with_callbacks_that_call_collectives():
    """The gradients have rank 16, which PowerSGD then keeps whole."""
    options = {
        "start_powerSGD_iter": 2,
        "min_compression_rate": 1,
        "orthogonalization_epsilon": 1e-20,
    }
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=16, **options)
    model = ddp(None, powerSGD_hook.powerSGD_hook, state, False)
    assert_as_one_process(gradients(model, batch(RANK).to(DEVICE), 30), tolerance=1e-4)
    assert len(state.p_memory_dict) > 1


@on_npu
@pytest.mark.parametrize("views", [False, True])
def test_ddp_with_a_wait_removed(group, views):
    def hook(_, bucket):
        dist.all_reduce(bucket.buffer(), group=group, async_op=True)
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    with races("all_reduce writes"):
        gradients(ddp(group, hook, None, views), batch(RANK).to(DEVICE))


def sharded(group, dtype=None):
    model, mesh = network().to(DEVICE), DeviceMesh.from_group(group, KIND)
    for part in *model[::2], model:
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    return model


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-6), (torch.float16, 1e-4)])
def test_fsdp(dtype, tolerance):
    got = gradients(sharded(dist.group.WORLD, dtype), batch(RANK).to(DEVICE))
    assert_as_one_process(got, tolerance=tolerance)


@on_npu
@pytest.mark.parametrize("wait", ["wait_event", "wait_stream"])
def test_fsdp_with_a_wait_removed(group, wait, monkeypatch):
    monkeypatch.setattr(torch.npu.Stream, wait, lambda *_: None)
    with races():
        gradients(sharded(group), batch(RANK).to(DEVICE))


@on_npu
def test_dtensor_and_functional_collectives_with_and_without_their_wait(group):
    partial = DTensor.from_local(full(1.0), DeviceMesh.from_group(group, KIND), [Partial()])
    pending = partial.redistribute(placements=[Replicate()], async_op=True).to_local()
    for result in pending, functional.all_reduce(full(1.0), "sum", group):
        with races("all_reduce writes"):
            result.elem.sum()
    dist.all_reduce(result, group=group)
    assert (pending + result).tolist() == [6] * 4


def pipeline(group, schedule):
    part = network()[4 * RANK : 4 * RANK + 4].to(DEVICE)
    stage = pipelining.PipelineStage(copy.deepcopy(part), RANK, 2, DEVICE, group=group)
    run = getattr(pipelining, schedule)(stage, 4, lambda y, _: y.square().mean())
    x = torch.cat([batch(0), batch(1)]).to(DEVICE)
    for _ in range(2):
        stage.submod.zero_grad()
        run.step(target=x) if RANK else run.step(x)
    return [p.grad for p in stage.submod.parameters()]


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
def test_pipeline_stages(schedule):
    assert_as_one_process(pipeline(None, schedule), slice(4 * RANK, 4 * RANK + 4))


@on_npu
def test_pipeline_stages_with_a_wait_removed(group, monkeypatch):
    if RANK:
        monkeypatch.setattr(pipelining.schedules, "_wait_batch_p2p", lambda works: None)
    with pytest.raises(RuntimeError) as caught:
        pipeline(group, "ScheduleGPipe")
    wanted = "recv from rank 0 writes it" if RANK else "rank 1"
    assert wanted in str(caught.value.__cause__ or caught.value)


@on_npu
def test_another_threads_synchronize_skips_no_call():
    def synchronize():
        while not stop.is_set():
            torch.npu.synchronize(RANK)

    stop, got = threading.Event(), set()
    (other := threading.Thread(target=synchronize, daemon=True)).start()
    for _ in range(100):
        be_late(1, 0.003)
        dist.all_reduce(x := full(1.0), async_op=True)
        torch.npu.synchronize()
        got.add(x[0].item())
    stop.set(), other.join()
    assert got == {2}


def test_a_callback_that_waits_for_a_later_call():
    be_late(1)
    first, later = (dist.all_reduce(full(value), async_op=True) for value in (1.0, 2.0))
    assert first.get_future().then(lambda _: later.get_future().wait()[0][0].item()).wait() == 4


@on_npu
def test_destroying_a_group_raises_an_error_that_nothing_waited_for():
    dist.all_reduce(full(1.0, RANK + 1), group=(own := dist.new_group()), async_op=True)
    with pytest.raises(ValueError, match="disagree"):
        own.shutdown()
    dist.destroy_process_group(own)


def test_a_watchdog_aborts_a_blocking_call(group):
    if not RANK:
        threading.Timer(0.3, group.abort).start()
        with pytest.raises(RuntimeError, match="ended in the middle"):
            dist.all_reduce(full(1.0), group=group)
    dist.barrier()


def test_the_groups_own_overloads_and_lazy_signs():
    own, x, both = dist.group.WORLD, full(RANK + 1.0), [full(0.0), full(0.0)]
    own.allgather(both, x).wait()
    own.allreduce(x, op=OP.MAX).wait()
    own.reduce(x, 1).wait()
    own.broadcast(x, 1).wait()
    assert [each[0].item() for each in (*both, x)] == [1, 2, 4]
    with pytest.raises(RuntimeError, match="one tensor"):
        own.allreduce(both)
    dist.all_gather(both := [full(0.0, 1), full(0.0, 1)], full(RANK + 1j, 1).conj().imag)
    assert torch.cat(both).tolist() == [-1, -1]
