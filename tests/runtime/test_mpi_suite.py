"""Runs the tests marked `mpi` under mpiexec."""

import re
import shutil
import sys

import pytest

from support import ROOT, mpiexec, run

pytestmark = pytest.mark.launches

PYTEST = [
    sys.executable,
    "-P",
    "-m",
    "pytest",
    "--only-mpi",
    "-q",
    "--color=no",
    "-p",
    "no:cacheprovider",
]


@pytest.mark.parametrize("ranks", [2, 3, pytest.param(8, marks=pytest.mark.soak)])
def test_the_collective_suite(ranks):
    job = run(
        *mpiexec(ranks),
        *PYTEST,
        "tests/runtime",
        "tests/study/test_recording.py",
        cwd=ROOT,
        timeout=500,
    )
    assert job.returncode == 0, job.stderr + job.stdout
    assert len(re.findall(r"\d{3} passed, \d+ deselected in", job.stdout)) == ranks


def test_a_failure_on_one_rank_shows_that_test(tmp_path):
    shutil.copy(ROOT / "tests" / "conftest.py", tmp_path)
    (tmp_path / "test_lopsided.py").write_text(
        "import pytest\n"
        "from mpi4py import MPI\n"
        "@pytest.mark.mpi\n"
        "def test_odd_one_out():\n"
        "    assert MPI.COMM_WORLD.rank != 1\n"
        "    MPI.COMM_WORLD.Barrier()\n"
    )
    job = run(*mpiexec(3), *PYTEST, cwd=tmp_path)
    assert job.returncode != 0
    assert "FAILED on rank 1: test_lopsided.py::test_odd_one_out" in job.stderr
