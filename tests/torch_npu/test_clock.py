"""The predicted timeline of a job, on real ranks and in a dry run."""

import json

import pytest

import mc2emu

from support import MC2EMU, TORCHRUN, run

pytestmark = pytest.mark.torch

START = """
import json, os, resource, time, torch, torch.distributed as dist, torch_npu
from torch import nn
from torch.profiler import record_function
dist.init_process_group("hccl")
rank, size, said = dist.get_rank(), dist.get_world_size(), {}
torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
hcom = dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(rank)

def empty(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="npu")

def timed(work):
    dist.barrier()
    start, stop = (torch.npu.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    stop.record()
    said[work.__name__] = 1000 * start.elapsed_time(stop)
"""
END = """
open(f"said{rank}.json", "w").write(json.dumps(said))
dist.destroy_process_group()
"""


def job(folder, source, ranks, *flags, dry=False):
    """Return the report, rank 0's slices, and what each rank said."""
    folder.mkdir(exist_ok=True)
    (folder / "program.py").write_text(START + source + END)
    launch = ("--dry-run", "--ranks", ranks, "--", "python") if dry else ("--", *TORCHRUN, ranks)
    outputs = "--report", "r.json", "--trace", "t.json"
    done = run(MC2EMU, "exec", *outputs, *flags, *launch, "program.py", cwd=folder, timeout=300)
    assert done.returncode == 0, done.stderr

    def read(name):
        return json.loads((folder / name).read_text())

    events = [x for x in read("t.json")["traceEvents"] if x["ph"] == "X" and x["pid"] == 1]
    slices = sorted((x["ts"], x["dur"], x["cat"], x["name"]) for x in events)
    return read("r.json"), slices, [read(x.name) for x in sorted(folder.glob("said*"))]


ORDER = """
x, y, a = empty(1 << 18).zero_(), empty(1 << 18), empty(512, 512).zero_()

@timed
def matmul():
    a @ a

@timed
def total():
    dist.all_reduce(x)

@timed
def beside():
    work = dist.all_reduce(x, async_op=True)
    a @ a
    work.wait()

@timed
def after():
    dist.all_reduce(x, async_op=True).wait()
    a @ a

@timed
def future():
    dist.all_reduce(x, async_op=True).get_future().then(lambda _: a @ a).wait()

@timed
def synchronized():
    dist.all_reduce(x, async_op=True)
    torch.npu.synchronize()

@timed
def straggler():
    for _ in range(3 * rank):
        a @ a
    dist.all_reduce(x)

@timed
def fused_straggler():
    if rank:
        a @ a
    torch_npu.npu_mm_all_reduce_base(a, a, hcom)

@timed
def exchanges():
    for _ in range(20):
        ops = [dist.P2POp(dist.irecv, y, 1 - rank), dist.P2POp(dist.isend, x, 1 - rank)]
        dist.batch_isend_irecv(ops)[0].wait()

@timed
def polled():
    work = dist.all_reduce(x, async_op=True)
    while not work.is_completed():
        pass
    a @ a

if rank:
    time.sleep(1)
for work in [(dist.isend if rank else dist.irecv)(y[at], 1 - rank) for at in range(600)]:
    work.wait()
del y, work
held = set()
for _ in range(50):
    (dist.recv if rank else dist.send)(empty(99), 1 - rank)
    dist.all_reduce(empty(99), async_op=True).wait()
    held.add(torch.npu.memory_allocated())
assert held == {x.nbytes + a.nbytes}, held

@timed
def pipeline():
    with record_function("pipeline"):
        for _ in range(2):
            if rank:
                dist.recv(x, 0)
            a @ a
            if not rank:
                dist.send(x, 1)
"""


def test_overlap_stragglers_and_a_pipelines_bubble(tmp_path):
    report, _, (first, second) = job(tmp_path, ORDER, 2, "--range", "pipeline")
    on_a2 = {"ranks": 2, "machine": "atlas-a2"}
    total = mc2emu.predict_collective("all_reduce", shape=(1 << 18,), format="float16", **on_a2)
    send = mc2emu.predict_collective("send", shape=(1 << 18,), format="float16", **on_a2).time_us
    sizes = {"m": 512, "k": 512, "n": 512, "dtype": "float16"}
    fused = mc2emu.predict_fused(mc2emu.plan("matmul_all_reduce", **sizes, **on_a2)).time_us
    total, matmul = total.time_us, first["matmul"]
    assert 0 < matmul < total
    wanted = {"matmul": matmul, "total": total, "beside": total, "after": total + matmul}
    wanted |= {"future": total + matmul, "synchronized": total, "straggler": 3 * matmul + total}
    wanted |= {"fused_straggler": matmul + fused, "exchanges": 20 * send, "polled": matmul}
    assert first == pytest.approx(wanted | {"pipeline": 2 * (matmul + send)}, abs=0.01)
    # The second stage waits for the first one's matmul, and ends with its own.
    assert second == pytest.approx(wanted | {"pipeline": 3 * matmul + 2 * send}, abs=0.01)

    assert (report["slowest_rank"], report["count"]) == (1, 2)
    figures = [report[key] for key in ("device_us", "compute_us", "exposed_comm_us")]
    assert figures == pytest.approx([second["pipeline"], 2 * matmul, matmul + 2 * send], abs=0.01)
    assert [(x["op"], x["count"]) for x in report["operators"]] == [("aten::mm", 2)]
    assert report["peak_memory_bytes"] == 3 << 19


MODELS = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

def mlp():
    return nn.Sequential(nn.Linear(128, 1024), nn.GELU(), nn.Linear(1024, 128), nn.LayerNorm(128))

mesh = init_device_mesh("npu", (2, size // 2), mesh_dim_names=("dp", "tp"))
plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
split = parallelize_module(mlp().npu(), mesh["tp"], plan)
policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
sharded = nn.Sequential(*(fully_shard(mlp(), mp_policy=policy) for _ in range(2)))
models = split, fully_shard(sharded), nn.parallel.DistributedDataParallel(mlp().npu())
dist.barrier()
for model in models:
    optimizer = torch.optim.AdamW(model.parameters(), foreach=model is not split)
    for _ in range(2):
        model(torch.randn(96, 128, device="npu")).square().mean().backward()
        optimizer.step()

x, weight = empty(1024, 256).zero_(), empty(256, 256).zero_()
gathered, _ = torch_npu.npu_all_gather_base_mm(x, weight, hcom, size)
torch_npu.npu_mm_reduce_scatter_base(gathered, weight, hcom, size)
heads = x.view(1, 256, 8, 128).requires_grad_()
torch_npu.npu_fusion_attention(heads, heads, heads, 8, "BSND")[0].sum().backward()
torch_npu.npu_dynamic_quant(torch_npu.npu_swiglu(x))
dist.all_to_all_single(torch.empty_like(x), x)
sizes = [[2] * 4] + [[90, 2, 2, 2]] * 3
sent, received = sizes[rank], [own[rank] for own in sizes]
dist.all_to_all_single(empty(sum(received), 64), empty(sum(sent), 64), received, sent)
dist.all_gather([*empty(size, 7)], empty(7))
dist.reduce_scatter(empty(5, 8), [*empty(size, 5, 8).zero_()])
dist.all_reduce(count := torch.ones(3, dtype=torch.int64, device="npu"))
dist.all_gather_object(names := [None] * size, "rank")
said = [count.tolist(), names]
"""


@pytest.mark.parametrize("flags", ["", "--format int8 --apply-to all --host-launch-us 7"])
def test_a_dry_run_has_the_timeline_of_real_ranks(flags, tmp_path):
    real, dry = (job(tmp_path / x, MODELS, 4, *flags.split(), dry=x == "d") for x in "rd")
    assert len(real[1]) > 400
    assert dry[1] == real[1]
    assert dry[2][0] == real[2][0] == [[4, 4, 4], ["rank"] * 4]
    same = "ranks", "count", "wire_bytes", "predicted_us", "device_us", "compute_us", "operators"
    for key in *same, "exposed_comm_us", "peak_memory_bytes":
        assert dry[0][key] == real[0][key], key
    assert dry[0]["sqnr_db"] is None
    assert (real[0]["sqnr_db"] is None) == (not flags)
    assert real[0]["unknown_reads"] == {}


LARGE = """
model = nn.Sequential(*(nn.Linear(16384, 16384, bias=False) for _ in range(80))).bfloat16().npu()
x = torch.randn(4096, 16384, dtype=torch.bfloat16, device="npu")
torch.npu.synchronize()
with torch.no_grad():
    for step in range(3):
        marked = torch_npu.npu.mstx.range_start("step" if step else "warm-up")
        dist.all_reduce(y := model(x))
        torch_npu.npu.mstx.range_end(marked)
        torch_npu.npu_dynamic_quant(y)
said["known"] = torch.arange(5, device="npu").sum().item() + torch.ones(100000).sum().item()
said["unknown"] = y.float().sum().item()
said["sample"] = torch.multinomial(y[0, :9].float(), 1).shape
said["mib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
"""


def test_a_dry_run_of_a_large_model_takes_little_memory(tmp_path):
    flags = "--machine", "ascend-910b4", "--range", "step"
    report, _, [said] = job(tmp_path, LARGE, 256, *flags, dry=True)
    assert said.pop("mib") < 700
    assert said == {"known": 100010, "unknown": 0, "sample": [1]}
    [(site, count)] = report["unknown_reads"].items()
    line = (START + LARGE).splitlines().index('said["unknown"] = y.float().sum().item()') + 1
    assert (site.split()[0], site.split("/")[-1], count) == ("aten::item", f"program.py:{line}", 1)
    assert [(x["op"], x["count"]) for x in report["operators"]] == [("aten::mm", 160)]
    assert report["peak_memory_bytes"] == (40 << 30) + 4 * (128 << 20)
    assert "would not fit: a rank holds 40.5 GiB, and an NPU has 32.0 GiB" in report["notes"][0]
    sizes = {"shape": (4096 * 16384,), "format": "bfloat16", "machine": "ascend-910b4"}
    total = mc2emu.predict_collective("all_reduce", ranks=256, **sizes)
    assert (report["ranks"], report["wire_bytes"]) == (256, 2 * total.wire_bytes)
    assert report["exposed_comm_us"] == pytest.approx(2 * total.time_us)
    assert report["device_us"] == pytest.approx(report["compute_us"] + 2 * total.time_us)


UNKNOWN_ROWS = """
x, rows, side = empty(8, 4).zero_(), torch.tensor([3], device="npu"), torch.npu.Stream()
(alias := torch.from_dlpack(rows)).sum()
dist.broadcast(rows.zero_(), 1)
side.wait_stream(torch.npu.current_stream())
with torch.npu.stream(side):
    x[alias] = 1
x[0].sum(), x[rows]
try:
    x.sum()
except RuntimeError as error:
    said = str(error)[:9]
"""


def test_in_a_dry_run_unknown_indices_race_only_with_the_whole_tensor(tmp_path):
    assert job(tmp_path, UNKNOWN_ROWS, 2, dry=True)[2] == ["data race"]


MOE = """
x, router, weights = empty(16, 7168), empty(7168, 64), empty(64 // size, 7168, 2048)
chosen = torch.cat([(x[:1] @ router).topk(8).indices for _ in range(64)])
said["loads"] = torch.bincount(chosen.flatten(), minlength=64).tolist()
scales, ids, _ = torch_npu.npu_moe_gating_top_k((x @ router).float(), 8)
assert all(len(set(row)) == 8 for row in ids.tolist())
logits = empty(16384, 7168) @ router
many = logits.topk(8).indices
tables = [
    nn.functional.one_hot(many, 64).permute(2, 1, 0).sum((1, 2)),
    torch.zeros_like(logits).scatter(1, many, 1).bool().sum(0),
    torch.histc(many.float(), 64, 0, 63).long(),
]
assert all(torch.equal(own, many.flatten().bincount(minlength=64)) for own in tables)
assert torch.equal(many, logits.topk(8).indices)  # as a checkpoint needs
group = hcom, size, rank, 64
rows, _, info, counts, sent, *_ = torch_npu.npu_moe_distribute_dispatch_v2(x, ids, *group)
options = {"group_list": counts, "group_list_type": 1, "split_item": 2, "group_type": 0}
torch_npu.npu_grouped_matmul([rows], [weights], **options)
said["shape"] = torch_npu.npu_moe_distribute_combine_v2(rows, ids, info, sent, scales, *group).shape
said["counts"] = counts.tolist()
even = [4] * 64
y, *_ = torch_npu.npu_alltoallv_gmm(empty(256, 7168), weights, hcom, size, even, even)
torch_npu.npu_gmm_alltoallv(y, weights, hcom, size, even, even, trans_gmm_weight=True)
try:
    torch_npu.npu_mm_all_reduce_base(x, router, hcom)
except RuntimeError as error:
    said["refused"] = str(error)
"""


def test_a_dry_runs_routing_is_uniform_or_skewed(tmp_path):
    (even, _, [said]), (skewed, _, [other]) = (
        job(tmp_path / x, MOE, 8, "--machine", "atlas-a3", "--skew", x, dry=True) for x in "02"
    )
    assert "has no matmul_all_reduce" in said.pop("refused")
    assert said == {"loads": [8] * 64, "shape": [16, 7168], "counts": [16] * 8}
    by_rank = [sum(other["loads"][at : at + 8]) for at in range(0, 64, 8)]
    assert by_rank[0] == max(by_rank) > 1.3 * 64
    assert sum(other["counts"]) > 1.3 * 128
    times = [{x["op"]: x["predicted_us"] for x in each["calls"]} for each in (even, skewed)]
    assert times[0].keys() == {"moe_dispatch", "moe_combine", "alltoallv_gmm", "gmm_alltoallv"}
    assert all(times[0][op] < times[1][op] for op in ("moe_dispatch", "moe_combine"))


def test_the_table_of_a_dry_run_with_no_group():
    code = "import torch; x = torch.ones(999, 999).npu(); print((x @ x)[0, 0].item())"
    done = run(MC2EMU, "exec", "--dry-run", "--host-launch-us", 1000, "--", "python", "-c", code)
    assert done.stdout.startswith("0.0\n"), done.stderr
    for words in "idle us", "aten::mm", "no value is to be trusted", "1 x aten::item at <string>:1":
        assert words in done.stdout
    device_us = float(done.stdout.splitlines()[2].split()[1].replace(",", ""))
    assert 2000 < device_us < 2100  # from the first of three launches


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--ranks 8 -- python", "need --dry-run"),
        ("--skew 1 -- python", "need --dry-run"),
        ("--dry-run --skew -1 -- python", "--skew must be from 0 to 100"),
        ("--dry-run --ranks 8 -- torchrun x.py", "leave out the launcher"),
        ("--dry-run --ranks 99999 -- python", "--ranks must be"),
        ("--range step -- python", "needs one of them"),
        ("--host-launch-us -1 -- python", "--host-launch-us must be"),
    ],
)
def test_bad_flags(arguments, words):
    done = run(MC2EMU, "exec", *arguments.split())
    assert done.returncode == 2
    assert words in done.stderr


def test_a_convolution_is_marked_as_uncalibrated(tmp_path):
    source = "nn.functional.conv2d(empty(2, 8, 16, 16), empty(8, 8, 3, 3)).sum().item()"
    report, _, _ = job(tmp_path, source, 1, dry=True)
    rows = {x["op"]: x for x in report["operators"]}
    assert "aten::item" in rows
    assert rows["aten::convolution"]["typical_error"] is None
    assert rows["aten::convolution"]["uncalibrated"] == [
        "no convolution was measured, so it is timed as a matmul"
    ]
