"""What goes wrong around the installed command, on real processes."""

import contextlib
import os
import re
import signal
import time

import psutil
import pytest

from support import MC2EMU, assert_gone, mpiexec, run, sabotage, started, with_tmpfs

pytestmark = pytest.mark.launches

# An algorithm file, as a way to run code on the ranks of the command.
HOOK = """
import os
from mc2emu.algorithms import BUILTIN
ring = BUILTIN["doublering"]
open(f"{os.getpid()}.pid", "w").close()
"""
OPERATORS = {"all_reduce": 0, "matmul_all_reduce": 2}  # and the turn in which to fail
KILL = "os.kill(os.getpid(), signal.SIGKILL)"
WAIT = "open('ready', 'w').close(); time.sleep(600)"


@pytest.fixture
def hooked(tmp_path, monkeypatch):
    """Make a command line that runs some code on its ranks, and check what the command leaves."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "y.npz").write_text("old")

    def command(code, op="all_reduce", flags="--ranks 3"):
        (tmp_path / "hook.py").write_text(HOOK + code)
        fixed = "--algorithm hook.py:ring --output out/y.npz --trace out/trace.json"
        return [MC2EMU, "run", op, *fixed.split(), *flags.split()]

    yield command
    pids = [path.stem for path in tmp_path.glob("*.pid")]
    assert pids
    assert_gone(pids)
    assert [path.read_bytes() for path in (tmp_path / "out").iterdir()] == [b"old"]


def ours(stderr):
    """Return what we said, without what MPI adds."""
    return [line for line in stderr.splitlines() if line.startswith("mc2emu: error")]


def await_file(path):
    give_up = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < give_up
        time.sleep(0.05)


@pytest.mark.parametrize("op", OPERATORS)
@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (KILL, "a rank died: mpiexec ended with status .*SIGKILL"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "rank 1 never answered"),
        ("sys.exit()", "rank 1 raised SystemExit"),
        ("os._exit(0)", "a rank died"),
    ],
    ids=["killed", "stopped", "exits", "vanishes"],
)
def test_a_rank_fails_in_the_middle_of_the_operator(hooked, op, action, cause):
    done = run(*hooked(sabotage(action, turn=OPERATORS[op]), op, "--ranks 3 --timeout 4"))
    assert (done.returncode, done.stdout) == (1, "")
    assert re.search(cause, ours(done.stderr)[0])
    assert len(set(ours(done.stderr))) == len(ours(done.stderr))
    assert "Traceback" not in done.stderr


def test_the_rank_that_reports_is_stopped_in_the_users_own_job(hooked):
    code = sabotage("os.kill(os.getpid(), signal.SIGSTOP)", rank=0)
    done = run(*mpiexec(3), *hooked(code, flags="--timeout 4"))
    assert done.returncode != 0
    [line] = ours(done.stderr)
    assert "timed out after 4 s" in line
    assert line.endswith("rank 0 never answered")


def test_an_exception_on_one_rank(hooked):
    done = run(*hooked(sabotage("1 / 0")))
    assert (done.returncode, done.stderr.count("Traceback")) == (1, 1)
    assert "on rank 1 of 3" in done.stderr


def test_a_rank_is_killed_while_it_writes(hooked):
    done = run(*hooked(f"import signal\nos.fsync = lambda _: {KILL}"))
    assert done.returncode == 1
    assert "SIGKILL" in done.stderr


@pytest.mark.parametrize(
    ("op", "ending", "send"),
    [
        ("all_reduce", signal.SIGINT, os.killpg),  # as a terminal does for Ctrl-C
        ("matmul_all_reduce", signal.SIGINT, os.killpg),
        ("all_reduce", signal.SIGTERM, os.kill),
        ("all_reduce", signal.SIGKILL, os.kill),
    ],
)
def test_a_signal_to_the_command_ends_its_ranks(hooked, tmp_path, op, ending, send):
    with started(*hooked(sabotage(WAIT, turn=OPERATORS[op]), op)) as job:
        await_file(tmp_path / "ready")
        for _ in range(2):  # as an impatient user does
            send(job.pid, ending)
            time.sleep(0.01)
        out, err = job.communicate(timeout=30)
    assert (job.returncode, out) == (-ending, "")
    said = [f"mc2emu: error: interrupted by {ending.name}"] * (ending != signal.SIGKILL)
    assert ours(err) == said
    assert "Traceback" not in err


def descendants(job):
    """Return what a command has started: the launcher's processes, and the ranks."""
    found = {False: [], True: []}
    for process in psutil.Process(job.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found[process.cmdline()[1:2] == ["-P"]].append(process)
    return found[False], found[True]


@pytest.mark.parametrize("victim", ["rank", "launcher", "the ranks' parent"])
def test_killing_any_process_of_the_job_fails_it_at_once(hooked, tmp_path, victim):
    with started(*hooked(sabotage(WAIT))) as job:
        await_file(tmp_path / "ready")
        launchers, ranks = descendants(job)
        assert len(ranks) == 3
        {"rank": ranks[0], "launcher": launchers[0]}.get(victim, ranks[0].parent()).kill()
        _, err = job.communicate(timeout=20)
    assert (job.returncode, "a rank died" in ours(err)[0]) == (1, True)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("stopped", ["a rank", "all"])
def test_a_process_that_is_stopped_as_it_starts_is_not_left(ending, stopped):
    with started(MC2EMU, "run", "all_reduce", "--ranks", 2) as job:
        give_up = time.monotonic() + 60
        while len((found := descendants(job))[1]) < 2:
            assert time.monotonic() < give_up
        launchers, ranks = found
        for process in ranks[:1] if stopped == "a rank" else ranks:
            process.suspend()
        job.send_signal(ending)
        job.communicate(timeout=30)
    try:
        assert_gone([process.pid for process in launchers + ranks])
    finally:
        for process in launchers + ranks:
            with contextlib.suppress(psutil.Error):
                process.kill()


def test_memory_that_runs_out_on_one_rank_is_one_line(hooked):
    done = run(*hooked(sabotage("bytearray(1 << 60)")))
    assert (done.returncode, done.stdout, done.stderr) == (2, "", "mc2emu: error: out of memory\n")


def test_ctrl_c_on_threads(hooked, tmp_path):
    code = f"import time\nfrom mc2emu.runtime import _executor\ndef run(*_): {WAIT}\n"
    with started(
        *hooked(code + "_executor.Executor.run = run", flags="--transport threads")
    ) as job:
        await_file(tmp_path / "ready")
        os.killpg(job.pid, signal.SIGINT)
        _, err = job.communicate(timeout=30)
    assert (job.returncode, err) == (-signal.SIGINT, "mc2emu: error: interrupted by SIGINT\n")


def test_ctrl_c_in_the_users_own_job(hooked, tmp_path):
    with started(*mpiexec(3), *hooked(sabotage(WAIT))) as job:
        await_file(tmp_path / "ready")
        os.killpg(job.pid, signal.SIGINT)
        _, err = job.communicate(timeout=30)
    assert job.returncode != 0
    assert "Traceback" not in err


@pytest.mark.parametrize(
    "line",
    [
        "run all_reduce --ranks 2",
        "bench all_reduce -b 8 -e 1K -f 2 --ranks 2 --transport threads",
        "compare all_reduce --shape 8,64",
    ],
)
def test_a_closed_pipe_is_silent(line):
    reader, writer = os.pipe()
    os.close(reader)
    done = run(MC2EMU, *line.split(), stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, "")


def test_a_full_disk_under_standard_output():
    done = run("sh", "-c", '"$0" run all_reduce --ranks 2 >/dev/full', MC2EMU)
    assert done.returncode == 2
    assert ours(done.stderr) == ["mc2emu: error: standard output: No space left on device"]


# Each rank's result has 72 KiB, so that a disk of 100 has room for one.
@pytest.mark.parametrize("name", ["y.safetensors", "y.npz", "y.npy", "y{rank}.bin"])
def test_a_full_disk_under_the_output(tmp_path, name):
    disk = with_tmpfs(tmp_path, "100k", then=f"ls -A {tmp_path}")
    done = run(*disk, MC2EMU, "run", "all_reduce", "--ranks", 2, "--output", tmp_path / name)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert done.stderr.endswith(f"{name[-4:]}: No space left on device\n")


def test_too_little_shared_memory_is_named():
    done = run(*with_tmpfs("/dev/shm", "1m"), MC2EMU, "run", "all_reduce")
    if done.returncode:  # Open MPI can do without
        assert "MiB free, and MPI takes about 48" in ours(done.stderr)[0]
    else:
        assert "matches bit for bit" in done.stdout


def test_failed_jobs_do_not_fill_a_small_shared_memory(request):
    small = with_tmpfs("/dev/shm", "64m", then="ls -A /dev/shm >shm.txt")  # which may skip
    done = run(*small, *request.getfixturevalue("hooked")(sabotage(KILL)))
    assert "SIGKILL" in done.stderr
    assert run("cat", "shm.txt").stdout == ""
