"""Runs the tests marked `mpi` under mpiexec."""

import re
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
        "tests/test_plugin.py",
        cwd=ROOT,
        timeout=500,
    )
    assert job.returncode == 0, job.stderr + job.stdout
    assert len(re.findall(r"\d{3} passed, \d+ deselected in", job.stdout)) == 1
