"""What `mc2emu exec` does to a program's sums, and what it reports of them."""

import json
import shutil
import signal

import numpy as np
import pytest

import mc2emu
from mc2emu import reference

from support import BF16, MC2EMU, ROOT, SIGN, TORCHRUN, assert_same, payloads, run, started

pytestmark = pytest.mark.torch

SHAPE = 12, 256
SUMS = """
import sys, mc2emu, torch, torch.distributed as dist
folder, backend, device = sys.argv[1:]
dist.init_process_group(None if backend == "none" else backend)
rank = dist.get_rank()
x = torch.from_numpy(mc2emu.load(f"{folder}/in.npz")["x"][rank]).to(device)
got = {"sum": x.clone(), "half": x.bfloat16(), "max": x.clone(), "int": x.long(), "small": x[0] * 1}
for name, own in got.items():
    dist.all_reduce(own, dist.ReduceOp.MAX if name == "max" else dist.ReduceOp.SUM)
dist.reduce_scatter_single(got.setdefault("share", torch.empty_like(x[:4])), x)
if rank == 1:
    mc2emu.save(f"{folder}/out.safetensors", {name: own.cpu() for name, own in got.items()})
"""


def job(folder, source, flags, ranks, *arguments):
    (script := folder / "program.py").write_text(source)
    command = *TORCHRUN, ranks, script, *arguments
    done = run(MC2EMU, "exec", *flags, "--", *command, cwd=folder, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout


def sums(folder, flags, backend, device):
    xs = payloads(3, SHAPE, "float32")
    np.savez(folder / "in.npz", x=np.stack(xs))
    job(folder, SUMS, flags.split(), 3, folder, backend, device)
    got = mc2emu.load(folder / "out.safetensors")
    assert_same(got["max"], np.max(xs, 0))
    assert_same(got["int"], np.stack(xs).astype(np.int64).sum(0))
    return xs, got


@pytest.mark.parametrize("machine", ["atlas-a2", "atlas-a3"])
def test_a_plain_sum_has_the_machines_bits(machine, tmp_path):
    xs, got = sums(tmp_path, f"--machine {machine}", "hccl", "npu")
    assert_same(got["sum"], reference.all_reduce(xs, machine=machine)[1])
    assert_same(got["half"], reference.all_reduce([x.astype(BF16) for x in xs], machine=machine)[1])
    assert_same(got["share"], reference.reduce_scatter(xs, machine=machine)[1])


def test_a_codec_from_a_file(tmp_path):
    shutil.copy(ROOT / "scripts" / "formats" / "sign.py", tmp_path)
    xs, got = sums(tmp_path, "--format sign.py:sign --algorithm fullmesh", "gloo", "cpu")
    sent = [reference.quantize(x, SIGN) for x in xs]
    assert_same(got["sum"], reference.all_reduce(sent, gather_format=SIGN, out_dtype="float32")[1])


@pytest.mark.parametrize(
    ("backend", "device", "gather"),
    [("hccl", "npu", "mxfp8"), ("gloo", "cpu", "int8"), ("none", "cpu", "mxfp8")],
)
def test_a_format_and_its_report(backend, device, gather, tmp_path):
    flags = "--format mxfp8 --algorithm doublering --plain-below 2000 --report r.json"
    flags += "" if gather == "mxfp8" else f" --gather-format {gather}"
    xs, got = sums(tmp_path, flags, backend, device)

    def summed(xs):
        sent = [reference.quantize(x, "mxfp8") for x in xs]
        return reference.all_reduce(sent, gather_format=gather, out_dtype=xs[0].dtype, **ring)[1]

    ring = {"algorithm": "doublering"}
    assert_same(got["sum"], summed(xs))
    assert_same(got["half"], summed([x.astype(BF16) for x in xs]))
    assert_same(
        got["small"], reference.all_reduce([x[0] for x in xs], machine="atlas-a2", **ring)[1]
    )

    report = json.loads((tmp_path / "r.json").read_text())
    [row] = (x for x in report["calls"] if (x["op"], x["format"]) == ("all_reduce", "mxfp8_e4m3"))
    assert (row["count"], row["min_bytes"], row["max_bytes"]) == (2, 6144, 12288)
    alone = mc2emu.predict_collective(
        "all_reduce", shape=SHAPE, ranks=3, format="mxfp8", gather_format=gather, **ring
    )
    assert row["wire_bytes"] == 2 * alone.wire_bytes
    assert 2 * alone.time_us <= row["predicted_us"] < 3 * alone.time_us  # it quantizes, too
    exact = np.sum(xs, 0, float), np.sum([x.astype(BF16) for x in xs], 0, float)
    error = np.stack([got["sum"], got["half"].astype("f")]) - exact
    assert row["sqnr_db"] == pytest.approx(
        10 * np.log10(np.sum(np.square(exact)) / np.sum(error**2))
    )
    assert row["refusals"]
    assert (report["count"], report["ranks"]) == (6, 3)
    for key in "wire_bytes", "predicted_us":
        assert report[key] == pytest.approx(sum(x[key] for x in report["calls"]))


GROUPS = """
import torch, torch.distributed as dist, torch_npu
dist.init_process_group("hccl")
rank, x = dist.get_rank(), torch.ones(512, 512, dtype=torch.float16, device="npu")
near, far = dist.new_group([0, 1]), dist.new_group([0, 2])
if rank != 2:
    dist.all_reduce(x, group=near)
    torch_npu.npu_mm_all_reduce_base(x, x, near._get_backend(x.device).get_hccl_comm_name(rank))
if rank != 1:
    dist.all_reduce(x, group=far)
    (dist.recv if rank else dist.send)(x, 2 - rank)
"""


def test_the_trace_times_each_group_on_its_own_links(tmp_path):
    (tmp_path / "m.toml").write_text('base = "atlas-a2"\nranks_per_server = 2\n')
    flags = "--machine", "m.toml", "--npus", 3, "--trace", "t.json", "--report", "-"
    table = job(tmp_path, GROUPS, flags, 3)
    assert "whole job" in table
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    calls = [x for x in events if x.get("cat") == "call" and x["pid"] == 1]
    assert [x["name"] for x in calls] == [
        "all_reduce",
        "matmul_all_reduce",
        "all_reduce",
        "send",
    ]
    wanted = [
        mc2emu.predict_collective(
            "all_reduce",
            shape=(512, 512),
            ranks=2,
            format="float16",
            machine=tmp_path / "m.toml",
            places=places,
        ).time_us
        for places in ([0, 1], [0, 2])
    ]
    assert [calls[0]["dur"], calls[2]["dur"]] == pytest.approx(wanted, abs=0.01)
    assert wanted[0] != wanted[1]
    assert calls[1]["ts"] == pytest.approx(calls[0]["ts"] + calls[0]["dur"])


FRAMEWORK = """
import json, torch, torch.distributed as dist, torch_npu
dist.init_process_group("hccl")
rank, changed = dist.get_rank(), {}
torch.manual_seed(0)
x = torch.randn(4, 1024).half().npu()
ids, weights = torch.tensor([[0], [1]] * 2).int().npu(), torch.ones(4, 1).npu()
for name in "TENSOR_PARALLEL", "data":
    group = dist.new_group([0, 1], group_desc=name)
    hcom = group._get_backend(x.device).get_hccl_comm_name(rank)
    dist.all_reduce(total := x.clone(), group=group)
    dist.all_to_all_single(dealt := torch.empty_like(x), x, group=group)
    product = torch_npu.npu_mm_all_reduce_base(x, torch.eye(1024).half().npu(), hcom)
    layer = hcom, 2, rank, 2
    rows, _, info, _, counts, *_ = torch_npu.npu_moe_distribute_dispatch_v2(x, ids, *layer)
    back = torch_npu.npu_moe_distribute_combine_v2(rows, ids, info, counts, weights, *layer)
    got = dict(sums=total / 2, fused=product / 2, all_to_all=dealt, combine=back)
    for kind, y in got.items():
        error = (y - (x.chunk(2)[rank].tile(2, 1) if y is dealt else x)).abs().max().item()
        assert error < 0.1, (kind, error)
        changed.setdefault(name, []).extend([kind] * (error > 0))
if rank:
    print(json.dumps(changed))
"""
KINDS = ["sums", "fused", "all_to_all", "combine"]


@pytest.mark.parametrize(
    ("flags", "tensor", "data"),
    [
        ("--group tensor_*", ["sums"], []),
        ("--apply-to all --group data --group 2,3", [], KINDS),
        ("--apply-to fused,all-to-all --group 0,1", KINDS[1:3], KINDS[1:3]),
    ],
)
def test_a_format_for_some_groups_and_kinds_of_call(flags, tensor, data, tmp_path):
    flags = "--machine", "relaxed", "--format", "int8", "--report", "r.json", *flags.split()
    wanted = {"TENSOR_PARALLEL": tensor, "data": data}
    assert json.loads(job(tmp_path, FRAMEWORK, flags, 2)) == wanted
    rows = json.loads((tmp_path / "r.json").read_text())["calls"]
    for name, kinds in wanted.items():
        own = [row for row in rows if row["group"] == name]
        assert [row["group_ranks"] for row in own] == [[0, 1]] * 5
        lossy = [row for row in own if row["sqnr_db"] is not None]
        assert [row["format"][:4] for row in lossy] == ["int8"] * len(kinds)
        assert all(30 < row["sqnr_db"] < 50 for row in lossy)


def test_a_users_algorithm_and_a_program_that_fails(tmp_path):
    code = """
import torch, torch.distributed as dist
dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(64))
raise SystemExit(7)"""
    flags = "--algorithm", "scripts/algorithms/ring.py:ring", "--report", tmp_path / "r.json"
    done = run(MC2EMU, "exec", *flags, "--", "python", "-c", code, cwd=ROOT, timeout=200)
    report = json.loads((tmp_path / "r.json").read_text())
    assert (done.returncode, report["status"], report["calls"][0]["algorithm"]) == (7, 7, "ring")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--format fp7", "'fp7' is not a format"),
        ("--algorithm oneshot --gather-format int8", "no all-gather phase"),
        ("--group tp", "so they need it"),
        ("--format int8 --apply-to gathers", "--apply-to"),
        ("--npus 128", "at most 127"),
        ("--report no/folder.json", "its folder does not exist"),
        ("--report program.py", "program.py"),
    ],
)
def test_bad_flags_start_nothing(flags, message, tmp_path):
    (tmp_path / "program.py").write_text("print('ran')")
    done = run(MC2EMU, "exec", *flags.split(), "--", "python", "program.py", cwd=tmp_path)
    assert (done.returncode, done.stdout, message in done.stderr) == (2, "", True), done.stderr


SMALL = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
loss, lone, wide = torch.tensor([2.31, 4096.0]), torch.full([256], 1.06), torch.ones(99).double()
lone[0] = 99
dist.all_reduce(loss), dist.all_reduce(lone, group=alone), dist.all_reduce(wide)
dist.broadcast(torch.ones(1 << 18), 0)
(dist.recv if dist.get_rank() else dist.send)(torch.ones(1 << 18), 1 - dist.get_rank())
if dist.get_rank():
    print(f"{loss[0]:.2f} {lone[1]:.2f}")
"""


def test_small_sums_and_groups_of_one_stay_exact_and_the_report_claims_no_more(tmp_path):
    assert job(tmp_path, SMALL, ["--format", "int8", "--report", "r.json"], 2) == "4.62 1.06\n"
    report = json.loads((tmp_path / "r.json").read_text())
    rows = {(row["op"], row["ranks"], row["format"]): row for row in report["calls"]}
    assert report["left_plain"] == 2
    assert "No sum took the format" in report["notes"][0]
    assert "fewer than 128 elements stayed plain" in report["notes"][1]
    assert rows["all_reduce", 1, "float32"]["predicted_us"] == 0
    for key in ("send", 2, "bytes"), ("broadcast", 2, "bytes"), ("all_reduce", 2, "float64"):
        assert rows[key]["typical_error"] is None
        assert rows[key]["uncalibrated"]


def test_plain_below_replaces_the_default(tmp_path):
    assert job(tmp_path, SMALL, ["--format", "int8", "--plain-below", 0], 2) == "0.00 1.06\n"


LOSSY = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(x := torch.full([256], 1.1))
if dist.get_rank():
    print(f"{x[0]:.1f}")
dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("prefix", "env", "status", "out"),
    [
        ("env PYTHONPATH=.", {}, 0, "2.0"),
        ("", {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}, 0, "2.0"),
        ("mc2emu exec --report inner.json --", {}, 0, "2.0"),
        ("env TORCH_DEVICE_BACKEND_AUTOLOAD=0", {}, 2, "2.2"),
        ("env -u MC2EMU_JOB", {}, 2, "2.2"),
    ],
)
def test_a_format_reaches_the_sums_or_the_job_fails(prefix, env, status, out, tmp_path):
    (tmp_path / "p.py").write_text(LOSSY)
    flags = "--format", "mxfp4", "--report", "r.json"
    command = *prefix.split(), *TORCHRUN, 2, "p.py"
    done = run(MC2EMU, "exec", *flags, "--", *command, cwd=tmp_path, env=env, timeout=200)
    assert (done.returncode, done.stdout.strip()) == (status, out), done.stderr
    assert ("no sum took the format" in done.stderr) == bool(status)
    for report in tmp_path.glob("*.json"):
        assert json.loads(report.read_text())["count"] == (0 if status else 1)


@pytest.mark.parametrize(
    "command",
    [["sh", "a.json"], ["./a.json"], ["true", "--config=a.json"], ["sh", "-c", "true <'a.json';"]],
)
@pytest.mark.parametrize("flag", ["--report", "--trace"])
def test_no_file_that_the_command_names_is_overwritten(flag, command, tmp_path):
    (tmp_path / "a.json").write_text("true")
    done = run(MC2EMU, "exec", flag, "a.json", "--", *command, cwd=tmp_path)
    assert done.returncode == 2
    assert "would overwrite" in done.stderr
    assert (tmp_path / "a.json").read_text() == "true"


@pytest.mark.parametrize("name", ["USR1", "USR2", "QUIT", "ALRM", "TERM"])
def test_a_signal_is_passed_on_and_the_report_is_written(name, tmp_path):
    script = f"trap 'exit 9' {name}; echo ready; for i in $(seq 300); do sleep 0.1; done"
    command = MC2EMU, "exec", "--report", tmp_path / "r.json", "--", "sh", "-c", script
    with started(*command) as own:
        assert own.stdout.readline() == "ready\n"
        own.send_signal(signal.Signals[f"SIG{name}"])
        assert own.wait(20) == 9
    assert json.loads((tmp_path / "r.json").read_text())["status"] == 9


@pytest.mark.parametrize("flags", [[], ["--format", "int8"]])
def test_a_sum_across_servers_has_two_levels(flags, tmp_path):
    (tmp_path / "m.toml").write_text('base = "atlas-a2"\nranks_per_server = 2\n')
    job(tmp_path, LOSSY, [*flags, "--machine", "m.toml", "--report", "r.json"], 3)
    [row] = json.loads((tmp_path / "r.json").read_text())["calls"]
    assert row["algorithm"] == "hierarchical:ranks_per_server=2"
    assert bool(row["refusals"]) == bool(flags)


DETERMINISM = """
import os, mc2emu, torch, torch.distributed as dist
dist.init_process_group("hccl")
x = torch.from_numpy(mc2emu.load("in.npz")["x"][dist.get_rank()]).bfloat16().npu()
got = {}
for machine, variable, switch in CASES:
    os.environ.update(MC2EMU_MACHINE=machine, HCCL_DETERMINISTIC=variable)
    torch.use_deterministic_algorithms(switch)
    for rows in 1, len(x):
        dist.all_reduce(own := x[-rows:].clone())
        got[f"{machine} {variable} {switch} {rows}"] = own.cpu()
if dist.get_rank() == 1:
    mc2emu.save("out.safetensors", got)
"""


def test_hccls_variable_and_torchs_switch_choose_the_order(tmp_path):
    cases = {
        ("atlas-a2", "", False): False,
        ("atlas-a2", "", True): True,
        ("atlas-a2", "false", True): False,
        ("atlas-a3", "true", True): False,
        ("atlas-a3", "STRICT", False): "strict",
        ("atlas-a3-aiv", "strict", False): "strict",
    }
    np.savez(tmp_path / "in.npz", x=(xs := np.stack(payloads(4, SHAPE, "float32"))))
    job(tmp_path, DETERMINISM.replace("CASES", str(list(cases))), [], 4)
    got, xs = mc2emu.load(tmp_path / "out.safetensors"), xs.astype(BF16)
    tree = (xs[0] + xs[2]) + (xs[1] + xs[3])
    for (machine, variable, switch), fixed in cases.items():
        alone, batch = (got[f"{machine} {variable} {switch} {rows}"] for rows in (1, len(tree)))
        if fixed:
            assert_same(batch, tree)
            assert_same(alone, tree[-1:])
        else:
            assert_same(batch, reference.all_reduce(list(xs), machine=machine)[1])
            assert (batch != tree).any()
