"""The device and the process group, through programs that run under `mc2emu exec`."""

import importlib.util
import sys
from pathlib import Path

import pytest

from support import MC2EMU, TORCHRUN, python, run, started

pytestmark = pytest.mark.torch

PYTEST = "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider"
program = Path(__file__).with_name


def test_one_process():
    command = "python", *PYTEST, program("device_program.py")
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


def test_without_a_compiler_one_line_says_what_is_lost(tmp_path):
    broken = {"CXX": "no-such-compiler", "MC2EMU_CACHE": str(tmp_path)}
    command = "python", program("ascend_program.py"), "Device"
    done = run(MC2EMU, "exec", "--", *command, env=broken, timeout=300)
    [line] = (x for x in done.stderr.splitlines() if "mc2emu:" in x)
    assert ("no-such-compiler" in line, line.endswith("are lost")) == (True, True)
    assert done.stderr.endswith("\nOK\n"), done.stderr

    done = run(MC2EMU, "exec", "--", *TORCHRUN, 2, command[1], env=broken, timeout=120)
    assert (done.returncode, done.stdout) == (0, "[1024.0]\n" * 2), done.stderr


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
