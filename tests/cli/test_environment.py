"""Environment variables do not prove that a process is a rank, nor that it is not."""

import json
import shlex
import sys

import pytest

from mc2emu.runtime.transports._mpi import library

from support import MC2EMU, mpiexec, python, run

pytestmark = pytest.mark.launches

TINY = "run", "all_reduce", "--shape", "4,64", "--json"
ALLOCATION = {
    "SLURM_JOBID": "7",
    "SLURM_JOB_ID": "7",
    "SLURM_NODELIST": "localhost",
    "SLURM_JOB_NODELIST": "localhost",
    "SLURM_NNODES": "1",
    "SLURM_TASKS_PER_NODE": "4",
    "SLURM_JOB_CPUS_PER_NODE": "4",
    "HYDRA_BOOTSTRAP": "slurm",
}
TASK_1 = ALLOCATION | {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_ID": "0"}
PBS = {"PBS_NODEFILE": "/no/such/file", "PBS_ENVIRONMENT": "PBS_BATCH", "PBS_JOBID": "7"}

LEFTOVERS = {"PMIX_VERSION": "4.2.9", "PMIX_RANK": "0", "PMIX_NAMESPACE": "x", "PMI_PORT": "x"}


def test_a_script_in_a_job_may_start_jobs_of_other_sizes():
    command = shlex.join(map(str, [MC2EMU, *TINY]))
    done = run(*mpiexec(1), "sh", "-c", f"for n in 2 3; do {command} --ranks $n || exit; done")
    assert (done.returncode, done.stdout.count('"matches_reference": true')) == (0, 2), done.stderr


@pytest.mark.parametrize(
    "variables", [ALLOCATION, TASK_1, PBS, LEFTOVERS], ids=["job", "step", "pbs", "leftovers"]
)
def test_within_a_batch_job_the_ranks_start_on_this_host(variables):
    done = run(MC2EMU, *TINY, "--ranks", 2, env=variables)
    assert (done.returncode, done.stderr, json.loads(done.stdout)["ranks"]) == (0, "", 2)


def test_every_task_of_a_sweep_prints_and_writes(tmp_path):
    done = run(MC2EMU, "plan", "matmul_all_reduce", "--msg-out", tmp_path / "f.json", env=TASK_1)
    assert (done.returncode, "predicted time" in done.stdout) == (0, True)
    assert json.loads((tmp_path / "f.json").read_text())["turn_num"] > 0
    done = run(MC2EMU, "plan", "nothing", env=TASK_1)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)


def subprocess_of_rank_1(command, uses_mpi=True, close_fds=True):
    """Return the status, output and errors of a command that a rank of a user's job starts."""
    script = f"""
import json, os, subprocess
{"from mpi4py import MPI" if uses_mpi else ""}
if (os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]) == "1":
    done = subprocess.run(
        {list(map(str, command))}, capture_output=True, text=True, close_fds={close_fds}
    )
    print(json.dumps([done.returncode, done.stdout, done.stderr]))
"""
    job = run(*mpiexec(2), sys.executable, "-c", script)
    assert job.returncode == 0, job.stderr
    return json.loads(job.stdout)


@pytest.mark.parametrize(
    ("transport", "close_fds"), [("threads", True), ("mpi", True), ("mpi", False)]
)
def test_a_rank_may_run_the_command(transport, close_fds):
    command = MC2EMU, *TINY, "--ranks", 3, "--transport", transport
    status, out, err = subprocess_of_rank_1(command, close_fds=close_fds)
    assert (status, err, json.loads(out)["ranks"]) == (0, "", 3)


@pytest.mark.parametrize(("uses_mpi", "close_fds"), [(True, True), (True, False), (False, True)])
def test_a_ranks_subprocess_raises_as_any_program(uses_mpi, close_fds):
    command = sys.executable, "-c", "import mc2emu; 1 / 0"
    status, _, err = subprocess_of_rank_1(command, uses_mpi, close_fds)
    assert (status, err.startswith("Traceback")) == (1, True)


def test_variables_that_are_no_numbers_do_no_harm():
    done = python("-c", "import mc2emu", env={"PMI_RANK": "", "PMI_SIZE": "many"})
    assert (done.returncode, done.stderr) == (0, "")


def test_a_launcher_with_other_variables_gives_one_report():
    if library().vendor == "MPICH":
        launcher = [*mpiexec(3), "-pmi-port"]
    else:
        launcher = [*mpiexec(3), "env", "-u", "OMPI_COMM_WORLD_RANK", "-u", "OMPI_COMM_WORLD_SIZE"]
    done = run(*launcher, MC2EMU, *TINY)
    assert (done.returncode, json.loads(done.stdout)["ranks"]) == (0, 3)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_wrapper_script_passes_the_job_on(ranks):
    done = run(*mpiexec(ranks), "sh", "-c", f"{shlex.join([str(MC2EMU), *TINY])}; exit $?")
    assert (done.returncode, json.loads(done.stdout)["ranks"]) == (0, ranks)
