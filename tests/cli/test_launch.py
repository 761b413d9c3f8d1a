"""The installed command, on real MPI ranks."""

import json
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from mc2emu import load, quantize, reference, save
from mc2emu.study._inputs import _SAMPLE

from support import assert_gone, assert_same, mpiexec, python, run, started

MC2EMU = Path(sys.executable).with_name("mc2emu")

# An algorithm file, as a way to run code on chosen ranks within the command.
HOOK = """\
import os, signal, time
from pathlib import Path
from mc2emu.algorithms import BUILTIN
from mc2emu.runtime import _environment, _executor
mesh = BUILTIN["fullmesh"]
job = _environment.launched()
if job:
    Path(f"{{os.getpid()}}.pid").touch()
    if job.rank == 1:
        _executor.Executor.run = lambda *_: {action}
"""


def hooked(folder, action):
    (folder / "hook.py").write_text(HOOK.format(action=action))
    return [MC2EMU, "run", "all_reduce", "--ranks", 3, "--algorithm", "hook.py:mesh"]


def pids(folder):
    return [path.stem for path in folder.glob("*.pid")]


def test_the_main_job_needs_no_path_and_no_settings(tmp_path):
    line = "run all_reduce --ranks 8 --algorithm doublering --format mxfp8_e4m3 --output y.npz"
    done = run(
        "env",
        "-i",
        "PATH=/usr/bin:/bin",
        f"HOME={tmp_path}",
        MC2EMU,
        *line.split(),
        "--input",
        _SAMPLE,
        cwd=tmp_path,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("matches bit for bit") == 1
    inputs = [quantize(x, "mxfp8") for x in load(_SAMPLE)["partials"]]
    wanted = reference.all_reduce(inputs, algorithm="doublering")
    assert_same(list(load(tmp_path / "y.npz").values()), wanted)


def test_it_joins_the_users_own_job():
    done = run(*mpiexec(3), sys.executable, "-m", "mc2emu", "run", "reduce_scatter", "--json")
    got = json.loads(done.stdout)
    assert (done.returncode, got["ranks"], got["transport"]) == (0, 3, "mpi")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ranks 8", "--ranks is 8, but"),
        ("--bogus", "No such option"),
        ("--input none.npy", "none.npy: No such file"),
        ("--transport threads", "is one process"),
    ],
)
def test_the_users_own_job_complains_once(flags, message):
    done = run(*mpiexec(2), MC2EMU, "run", "all_reduce", *flags.split())
    assert (done.returncode, done.stdout, done.stderr.count("mc2emu: error")) == (2, "", 1)
    assert message in done.stderr


def test_a_file_that_only_one_rank_finds_bad(tmp_path):
    save(tmp_path / "x0.npy", np.ones(4, np.float32))
    (tmp_path / "x1.npy").write_text("not an array")
    command = MC2EMU, "run", "all_reduce", "--input", "x{rank}.npy"
    alone, joined = run(*command, cwd=tmp_path), run(*mpiexec(2), *command, cwd=tmp_path)
    assert (alone.returncode, alone.stderr.count("\n"), joined.returncode) == (2, 1, 2)
    assert "x1.npy is not a readable .npy file" in alone.stderr
    assert "rank 1: x1.npy is not a readable .npy file" in joined.stderr


def test_an_exception_on_one_rank(tmp_path):
    done = run(*hooked(tmp_path, "1 / 0"), cwd=tmp_path)
    assert (done.returncode, done.stderr.count("Traceback")) == (1, 1)
    assert "on rank 1 of 3" in done.stderr
    assert_gone(pids(tmp_path))


def test_a_rank_that_is_killed(tmp_path):
    done = run(*hooked(tmp_path, "os.kill(os.getpid(), signal.SIGKILL)"), cwd=tmp_path)
    assert done.returncode == 1
    assert "a rank died" in done.stderr
    assert_gone(pids(tmp_path))


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_command_ends_its_ranks(tmp_path, ending):
    with started(*hooked(tmp_path, "time.sleep(600)"), cwd=tmp_path) as job:
        give_up = time.monotonic() + 60
        while len(pids(tmp_path)) < 3:
            assert time.monotonic() < give_up
            time.sleep(0.05)
        job.send_signal(ending)
        job.communicate(timeout=60)
    assert job.returncode != 0
    assert_gone(pids(tmp_path))


def test_without_mpi():
    nothing = {"MPI4PY_LIBMPI": "no-such-library"}
    done = python("-m", "mc2emu", "run", "all_reduce", env=nothing)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "--transport threads" in done.stderr
    for line in "run all_reduce --transport threads", "info":
        assert python("-m", "mc2emu", *line.split(), env=nothing).returncode == 0


def test_info():
    facts = json.loads(run(MC2EMU, "info", "--json").stdout)
    assert Path(facts["mpi"]["mpiexec"]) == mpiexec(1)[0]
    assert len(facts["formats"]) == 14
    assert facts["algorithms"]["oneshot"] == ["all_reduce"]
    assert f"kernel path  {facts['kernel_path']}" in run(MC2EMU, "info").stdout
