"""The pytest plugin, in this suite and in users' suites."""

import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from mc2emu.runtime._communicator import machine_of

from support import ROOT, mpiexec, run

PYTEST = sys.executable, "-P", "-m", "pytest", "-q", "--color=no", "-p", "no:cacheprovider"
# Other plugins would only make these jobs slower.
ALONE = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "_mc2emu_pytest,pytest_mpi"}
ON_MPI = pytest.param(True, marks=pytest.mark.launches, id="job")
SUITE = """
import time
import numpy as np
import pytest
from mc2emu.runtime._environment import claimed_place

X = np.ones(4, "f")

@pytest.mark.ranks(3)
def test_fails(comm):
    assert comm.rank != 1, "the odd one"
    comm.all_reduce(X)

@pytest.mark.ranks(2)
class TestFewer:
    def test_passes(self, comm):
        assert comm.all_reduce(X)[0] == 2

@pytest.mark.ranks(3)
def test_skips(comm):
    if comm.rank == 2:
        pytest.skip("not here")
    comm.all_reduce(X)

@pytest.mark.xfail(strict=True)
def test_known(comm):
    assert comm.rank == 0

def test_hidden(comm):
    if comm.rank == 0:
        pytest.xfail("known")
    time.sleep(0.2)
    assert comm.rank != 1

@pytest.fixture
def early(comm):
    return comm.rank

def test_too_early(comm, early):
    pass

@pytest.mark.ranks(0)
def test_no_ranks(comm):
    pass

def test_plain(subtests):
    assert (place := claimed_place())
    for _ in range(place.rank):
        with subtests.test():
            assert place.rank < 2

@pytest.mark.ranks(5)
def test_many(comm):
    assert comm.size == 5
"""


def pytest_on(ranks, *arguments, **settings):
    launcher, flags = (mpiexec(ranks), ["--with-mpi"]) if ranks else ([], [])
    return run(*launcher, *PYTEST, *flags, *arguments, **{"env": ALONE, **settings})


@pytest.mark.ranks(2, machine="atlas-a3")
@pytest.mark.parametrize("value", [1, 5])
def test_each_rank_gets_its_communicator(comm, value):
    assert comm.all_gather(np.float32([value + comm.rank])).tolist() == [value, value + 1]
    assert machine_of(comm).name == "atlas-a3"


@pytest.mark.parametrize("on_mpi", [False, ON_MPI])
def test_each_outcome_is_reported_once(tmp_path, on_mpi):
    (tmp_path / "test_suite.py").write_text(SUITE)
    job = pytest_on(3 * on_mpi, "--junitxml", "report.xml", cwd=tmp_path)
    assert job.returncode == 1, job.stderr
    counts = "1 passed, 2 skipped" if on_mpi else "2 passed, 1 skipped"
    assert job.stdout.count(f"4 failed, {counts}, 1 xfailed, 1 error in") == 1, job.stdout
    cases = list(ElementTree.parse(tmp_path / "report.xml").iter("testcase"))
    said = {case.get("name"): "".join(x.get("message") for x in case) for case in cases}
    assert len(cases) == 9
    assert said["test_plain"].startswith("rank 2 of 3: ") == on_mpi
    assert said["test_fails"].startswith("rank 1 of 3: AssertionError: the odd one")
    assert said["test_skips"] == "not here"
    assert "comm.rank exists only within a test" in said["test_too_early"]
    assert "marker ranks must be at least 1" in said["test_no_ranks"]
    assert said["test_many"] == "it needs 5 ranks, and the MPI job has 3" * on_mpi


@pytest.mark.soak
def test_a_rank_that_never_ends_its_test_ends_the_job(tmp_path):
    (tmp_path / "test_suite.py").write_text(
        "import time\n"
        "def test_stuck(comm):\n"
        "    time.sleep(600 * comm.rank)\n"
        "def test_later(comm):\n"
        "    pass\n"
    )
    job = pytest_on(2, "--junitxml", "report.xml", "-o", "mc2emu_timeout=1", cwd=tmp_path)
    assert job.returncode != 0
    [failure] = ElementTree.parse(tmp_path / "report.xml").iter("failure")
    assert "waiting for rank 1" in failure.text


def test_other_suites_pay_nothing_and_keep_their_own_fixture(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys, pytest\n"
        "@pytest.fixture\n"
        "def comm():\n"
        "    return 7\n"
        "def test_other(comm, pytestconfig):\n"
        "    assert comm == 7 and pytestconfig.pluginmanager.has_plugin('mc2emu')\n"
        "    assert not {'mc2emu', 'numpy', 'mpi4py'} & sys.modules.keys()\n"
    )
    job = pytest_on(0, "-W", "error", "-p", "no:hypothesispytest", cwd=tmp_path, env={})
    assert job.returncode == 0, job.stdout + job.stderr


@pytest.mark.parametrize("on_mpi", [False, ON_MPI])
def test_the_example_project(on_mpi):
    job = pytest_on(4 * on_mpi, cwd=ROOT / "scripts" / "examples" / "ci_project")
    assert (job.returncode, job.stdout.count("3 passed in")) == (0, 1), job.stdout + job.stderr
