"""The device and the process group, through programs that run under `mc2emu exec`."""

import importlib.util
import os
import re
import sys
from pathlib import Path

import pytest

from support import MC2EMU, TORCHRUN, python, run, started

pytestmark = pytest.mark.torch

PYTEST = "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider"
ONE_PROCESS = "device", "streams", "functions", "clock"
program = Path(__file__).with_name


def test_one_process():
    command = "python", *PYTEST, *(program(f"{x}_program.py") for x in ONE_PROCESS)
    done = run(MC2EMU, "exec", "--npus", 4, "--", *command, timeout=400)
    assert (done.returncode, "skipped" in done.stdout) == (0, False), done.stdout


@pytest.mark.parametrize(
    ("backend", "device", "ranks", "skips"),
    [("hccl", "npu", 2, 0), ("hccl", "npu", 3, 1), ("mc2emu", "cpu", 2, 4)],
)
def test_ranks(backend, device, ranks, skips, tmp_path):
    """The backend for CPU tensors needs no `exec`."""
    launcher = (MC2EMU, "exec", "--") if device == "npu" else ()
    settings = {"BACKEND": backend, "DEVICE": device, "FOLDER": str(tmp_path)}
    command = *launcher, *TORCHRUN, ranks, *PYTEST, program("ranks_program.py")
    done = run(*command, env=settings, timeout=400)
    assert done.returncode == 0, done.stdout
    skips += device == "npu" and not importlib.util.find_spec("transformers")
    assert done.stdout.count("SKIPPED") == skips * ranks


@pytest.mark.parametrize(("backend", "device"), [("hccl", "npu"), ("mc2emu", "cpu")])
def test_order_and_rules(backend, device):
    launcher = (MC2EMU, "exec", "--") if device == "npu" else ()
    command = *launcher, *TORCHRUN, 2, *PYTEST, program("order_program.py")
    done = run(*command, env={"BACKEND": backend, "DEVICE": device}, timeout=400)
    assert (done.returncode, done.stdout.count(" passed")) == (0, 2), done.stdout


def test_frameworks(tmp_path):
    command = MC2EMU, "exec", "--", *TORCHRUN, 2, *PYTEST, program("frameworks_program.py")
    done = run(*command, env={"FOLDER": str(tmp_path)}, timeout=400)
    assert (done.returncode, done.stdout.count(" passed")) == (0, 2), done.stdout
    has_all = all(map(importlib.util.find_spec, ["transformers", "deepspeed"]))
    assert ("skipped" in done.stdout) != has_all


RACY = """
import time, torch, torch.distributed as dist
dist.init_process_group("hccl")
x = torch.ones(2, device="npu")
time.sleep(dist.get_rank())
dist.all_reduce(x, async_op=True)
print(x.tolist())
"""


def test_without_the_race_check_a_program_gets_the_values_of_its_own_order(tmp_path):
    (script := tmp_path / "racy.py").write_text(RACY)
    done = run(MC2EMU, "exec", "--no-race-check", "--", *TORCHRUN, 2, script, timeout=200)
    assert (done.returncode, done.stdout.count("[2.0, 2.0]")) == (0, 2), done.stderr
    done = run(MC2EMU, "exec", "--", *TORCHRUN, 2, script, timeout=200)
    assert done.returncode
    assert re.search(r"all_reduce writes .*racy.py:6\n.*copy_ reads .*racy.py:7\n", done.stderr)


def test_without_a_compiler_the_error_names_the_image_and_cpu_programs_run(tmp_path):
    broken = {"CXX": "no-such-compiler", "MC2EMU_CACHE": str(tmp_path)}
    code = "import torch; print(torch.ones(1).item()); import torch_npu"
    done = run(MC2EMU, "exec", "--", "python", "-c", code, env=broken)
    assert (done.returncode, done.stdout) == (1, "1.0\n")
    error = done.stderr.splitlines()[-1]
    assert re.match("ImportError: .*no-such-compiler.*container image", error)


@pytest.mark.parametrize("fault", ["writable", "foreign", "empty", "cut off", "changed", None])
def test_a_cached_library_that_is_not_sound_is_built_again(fault, tmp_path, monkeypatch):
    from mc2emu.torch_npu.device import _library

    builds = []
    monkeypatch.setenv("MC2EMU_CACHE", str(tmp_path))
    monkeypatch.setattr(_library, "_compile", lambda x: builds.append(x.write_bytes(b"code" * 99)))
    os.close(_library.open_built())
    [library] = tmp_path.glob("*.so")
    sound = library.read_bytes()
    if fault == "foreign" and os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(library, 12345 if fault == "foreign" else -1, -1)
    library.chmod(0o757 if fault == "writable" else 0o755)
    damaged = {"empty": b"", "cut off": sound[:200], "changed": b"x" + sound[1:]}
    library.write_bytes(damaged.get(fault, sound))
    with os.fdopen(_library.open_built(), "rb") as file:
        assert os.pread(file.fileno(), 1000, 0) == sound
    assert len(builds) == (2 if fault else 1)
    assert (library.stat().st_uid, library.stat().st_mode & 0o022) == (os.geteuid(), 0)


CHILDREN = """
import os, sys, torch, torch.multiprocessing as mp
from torch.utils.data import DataLoader

def loader(**options):
    return DataLoader(range(64), batch_size=None, num_workers=1, timeout=30, **options)

def rows(_):
    return list(torch.arange(2.0**20).view(1024, -1))

if os.fork() == 0:
    sys.exit()
os.wait()
for _ in range(10):
    for batch in loader(collate_fn=lambda i: torch.zeros(1 << 18)):
        break
print(sum(len(files) for _, _, files in os.walk(os.environ["MC2EMU_HANDOVER"])))
with mp.Pool(1) as pool:
    for got in next(iter(loader(collate_fn=rows))), pool.apply(rows, [0]):
        held = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in got}
        print(torch.stack(got).flatten().equal(torch.arange(2.0**20)), sum(held.values()) >> 20)
"""


def test_what_children_send_costs_its_own_size_and_leaves_no_file(tmp_path):
    done = run(MC2EMU, "exec", "--", "python", "-c", CHILDREN, env={"TMPDIR": str(tmp_path)})
    assert done.stdout == "0\nTrue 4\nTrue 4\n", done.stderr
    assert not list(tmp_path.glob("mc2emu*"))


def test_importing_torch_outside_exec_loads_nothing_of_the_package():
    done = python("-c", "import sys, torch; print('mc2emu' in sys.modules, hasattr(torch, 'npu'))")
    assert done.stdout == "False False\n"


DYING = """
import os, sys, time, torch, torch.distributed as dist
from datetime import timedelta
rank, path, fault, call = int(sys.argv[1]), *sys.argv[2:]
dist.init_process_group("hccl", f"file://{path}", timedelta(seconds=60), world_size=2, rank=rank)
group = dist.new_group(timeout=timedelta(seconds=3))
dist.all_reduce(x := torch.ones(9, device="npu"), group=group)
try:
    exec(fault if rank else call)
except RuntimeError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("fault", "call"),
    [
        ("os.kill(os.getpid(), 9)", "dist.all_reduce(x, group=group)"),
        ("sys.exit()", "dist.broadcast(x, 1, group, async_op=True).wait()"),
        ("os._exit(0)", "dist.recv(x, 1, group)"),
        ("time.sleep(6)", "dist.barrier(group)"),
    ],
)
def test_a_rank_that_dies_is_named(fault, call, tmp_path):
    command = MC2EMU, "exec", "--", sys.executable, "-c", DYING
    with started(*command, 1, tmp_path / "meeting", fault, call):
        done = run(*command, 0, tmp_path / "meeting", fault, call, timeout=120)
    assert (done.returncode, "rank 1" in done.stdout) == (0, True), done.stderr


LAST_WORDS = """
import atexit, threading, time, torch, torch.distributed as dist

def total(who):
    time.sleep(0.3)
    dist.all_reduce(x := torch.ones(1))
    print(f"{who} {x.item()}", flush=True)

atexit.register(total, "hook")
dist.init_process_group("mc2emu")
threading.Thread(target=total, args=["thread"]).start()
"""


def test_a_group_outlasts_the_programs_threads_and_exit_hooks(tmp_path):
    (script := tmp_path / "last.py").write_text(LAST_WORDS)
    done = run(*TORCHRUN, 2, script, timeout=200)
    assert [done.stdout.count(f"{who} 2.0") for who in ("thread", "hook")] == [2, 2], done.stderr
