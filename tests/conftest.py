import json
import tempfile

import pytest
from hypothesis import HealthCheck, settings

import mc2emu
from mc2emu._core import _native
from mc2emu.cli.commands._app import run_command
from mc2emu.machines._setting import RULED_OUT
from mc2emu.runtime._communicator import from_transport
from mc2emu.runtime.transports._socket_transport import SocketTransport

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


class Threads:
    """Runs a function on each rank, and returns all ranks' results."""

    def __init__(self, size):
        self.size = size

    def run(self, fn, **options):
        return mc2emu.spawn(fn, self.size, **{"timeout": 60, **options})


class Sockets(Threads):
    """The same, with the threads talking through sockets."""

    def run(self, fn, timeout=60, link_gb_per_s=None, machine=None):
        store = pytest.importorskip("torch.distributed").HashStore()

        def rank_main(thread):
            transport = SocketTransport(store, thread.rank, self.size, 60)
            with from_transport(lambda _: transport, timeout, link_gb_per_s, machine) as comm:
                return fn(comm)

        return mc2emu.spawn(rank_main, self.size)


class Processes:
    """The same, in a pytest that mpiexec has started on every rank."""

    def __init__(self):
        from mpi4py import MPI

        self.comm = MPI.COMM_WORLD
        self.size = self.comm.size

    def run(self, fn, **options):
        with mc2emu.Communicator(**{"timeout": 60, **options}) as comm:
            result = fn(comm)
            comm.all_gather([0.0])  # MPI's own call below would spin while a rank is still at work
        return self.comm.allgather(result)


@pytest.fixture
def world(request):
    """That many threads, three over sockets, or the MPI job that this pytest is a rank of."""
    if request.param == "sockets":
        return Sockets(3)
    return Processes() if request.param == "mpi" else Threads(request.param)


@pytest.fixture(autouse=True)
def _wide_terminal(monkeypatch):
    """Commands break their lines at the terminal's width, which most tests are not about."""
    monkeypatch.setenv("COLUMNS", "400")


@pytest.fixture(autouse=True)
def _every_chip():
    """One chip must take all the calls of a process, but each test stands for its own."""
    RULED_OUT.clear()


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command line in this process and in an empty folder: (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    return lambda line, *words: (
        run_command([*line.split(), *map(str, words)]),
        *capsys.readouterr(),
    )


@pytest.fixture
def report(cli):
    """Run an operator on threads, check that all went well, and return its JSON."""

    def run(line, *words):
        status, out, err = cli(f"run {line}", *words, "--transport", "threads", "--json")
        assert (status, err) == (0, "")
        return json.loads(out, parse_constant=pytest.fail)

    return run


@pytest.fixture(params=_native.paths())
def kernel_path(request):
    fastest = _native.path()
    _native.use_path(request.param)
    yield request.param
    _native.use_path(fastest)


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the soak tests, and torch's")


def pytest_configure(config):
    """Ranks must not share pytest's temporary folders, which each would clear under the others."""
    if config.getoption("--only-mpi") and not config.option.basetemp:
        folder = tempfile.TemporaryDirectory()
        config.option.basetemp = folder.name
        config.add_cleanup(folder.cleanup)


def pytest_generate_tests(metafunc):
    """Transports move only bytes, so most tests of the ranks run on threads alone."""
    chosen = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "world" in metafunc.fixturenames and not any("world" in names for names in chosen):
        worlds = [1, 2, 3, 5, 8]
        if metafunc.definition.get_closest_marker("every_transport"):
            worlds += [
                pytest.param("sockets", marks=pytest.mark.torch),
                pytest.param("mpi", marks=pytest.mark.mpi),
            ]
        metafunc.parametrize("world", worlds, indirect=True)


def pytest_collection_modifyitems(config, items):
    """Leave the MPI tests to the jobs of test_mpi_suite.py, and all others out of those jobs."""
    if not config.getoption("--all"):
        slow = {item for item in items if {"soak", "torch"} & {m.name for m in item.iter_markers()}}
        config.hook.pytest_deselected(items=list(slow))
        items[:] = [item for item in items if item not in slow]
    if not config.getoption("--with-mpi"):
        wanted = config.getoption("--only-mpi")
        items[:] = [item for item in items if bool(item.get_closest_marker("mpi")) == wanted]
