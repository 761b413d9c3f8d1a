"""The pytest plugin: the marker `ranks` and the fixture `comm`.

pytest loads it in every suite of the environment. So it is outside the package, and imports that
only once a test takes `comm`.
"""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, NoReturn, cast

import pytest

_JOB = "mc2emu-job"
_NOTE = "raised on "  # how `spawn` begins the note that names a rank
_MARKER = (
    "ranks(count=None, machine=None): run a test that takes `comm` on that many ranks of mc2emu; "
    "by default on 2 threads, or on all ranks of an MPI job"
)


class _Placeholder:
    """What `comm` is until the test is called, when each rank gets its own Communicator."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"comm.{name} exists only within a test that has the argument `comm`, as a fixture "
            "runs once for all thread ranks; let the fixture return a function of comm"
        )


@pytest.fixture
def comm() -> Any:
    """This rank's mc2emu.Communicator. The test runs once on each rank: see the marker `ranks`."""
    return _Placeholder()


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "seconds without progress after which a rank of a test with `comm` fails (300)"
    parser.addini("mc2emu_timeout", text, default="300")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """With pytest-mpi's flags, join the launcher's job if the suite uses this plugin."""
    if not (config.getoption("--with-mpi", False) or config.getoption("--only-mpi", False)):
        return
    if ours := list(filter(_takes_our_comm, items)):
        from mc2emu.runtime.transports._mpi import is_rank_of_users_job, running_job

        for item in ours:
            item.add_marker("mpi")
        if is_rank_of_users_job(None, _timeout(config)) and (world := running_job()):
            config.pluginmanager.register(_MpiJob(config, world), _JOB)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    """Let pytest call, in place of the test, a function that runs it on the ranks."""
    if not isinstance(pyfuncitem.funcargs.get("comm"), _Placeholder):
        return (yield)
    test, config = pyfuncitem.obj, pyfuncitem.config
    if inspect.iscoroutinefunction(test):
        pytest.fail("a test that takes `comm` cannot be async", pytrace=False)
    marker = pyfuncitem.get_closest_marker("ranks") or pytest.mark.ranks.mark
    count, machine = ranks(*marker.args, **marker.kwargs)
    job = config.pluginmanager.get_plugin(_JOB)
    run = partial(job.run if job else _run_on_threads, count, _timeout(config), machine)

    def on_ranks(**fixtures: object) -> None:
        if "comm" not in fixtures:
            pytest.fail("a fixture takes `comm`, so the test must take it too", pytrace=False)
        run(lambda comm: test(**{**fixtures, "comm": comm}))

    pyfuncitem.obj = on_ranks
    try:
        return (yield)
    finally:
        pyfuncitem.obj = test


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    call: pytest.CallInfo[None],
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Name the rank first, as summaries and JUnit's messages show only an error's first lines."""
    report = yield
    notes = getattr(call.excinfo and call.excinfo.value, "__notes__", ())
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash and (own := [x for x in notes if str(x).startswith(f"{_NOTE}rank ")]):
        crash.message = f"{own[-1].removeprefix(_NOTE)}: {crash.message}"
    return report


def ranks(count: int | None = None, machine: Any = None) -> tuple[int | None, Any]:
    """Check the arguments of the marker."""
    from mc2emu._limits import rank_count

    return None if count is None else rank_count(count, "the count of the marker ranks"), machine


def _timeout(config: pytest.Config) -> float:
    text = config.getini("mc2emu_timeout")
    try:
        return float(text)
    except ValueError:
        raise pytest.UsageError(f"mc2emu_timeout must be seconds, got {text!r}") from None


def _takes_our_comm(item: pytest.Item) -> bool:
    """A suite may have a fixture of that name too."""
    info = getattr(item, "_fixtureinfo", None)
    return bool(info) and any(
        definition.func.__module__ == __name__
        for definition in getattr(info, "name2fixturedefs", {}).get("comm", ())[-1:]
    )


def _run_on_threads(
    count: int | None, timeout: float, machine: Any, test: Callable[[Any], object]
) -> None:
    """A rank that skips the test, or expects it to fail, does so for all, unless another fails."""
    from mc2emu import RankExitError, spawn

    skips: list[BaseException] = []

    def rank_main(comm: Any) -> None:
        try:
            test(comm)
        except (pytest.skip.Exception, pytest.xfail.Exception) as skip:
            skips.append(skip)

    try:
        spawn(rank_main, count or 2, timeout, machine=machine)
    except RankExitError:
        if not skips:
            raise
    if skips:
        raise skips[0]


class _MpiJob:
    """The pytest processes of one MPI job. They share every outcome, and rank 0 reports it."""

    def __init__(self, config: pytest.Config, world: Any) -> None:
        from mc2emu import Communicator
        from mc2emu.runtime._communicator import links_of

        self._config, self._world = config, world
        # A rank must hear of another's timeout before it gives that rank up.
        self._control = Communicator(world, 2 * _timeout(config))
        self._links, self._broken = links_of(self._control), False
        self._in_test, self._failed_subtests = False, list[pytest.TestReport]()
        config.add_cleanup(self._control.close)

    def run(
        self, count: int | None, timeout: float, machine: Any, test: Callable[[Any], object]
    ) -> None:
        """Run a test on the job's first ranks."""
        from mc2emu import Communicator

        size = self._world.size
        if (count := count or size) > size:
            pytest.skip(f"it needs {count} ranks, and the MPI job has {size}")
        # Split blocks, but all ranks have just shared the outcome of the setup.
        group = self._world.Split(takes_part := self._world.rank < count)
        try:
            if takes_part:
                with Communicator(group, timeout, machine=machine) as comm:
                    test(comm)
        finally:
            group.Free()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        from _pytest.junitxml import xml_key

        from mc2emu.runtime._control import share_object

        if self._world.rank:
            if junit := self._config.stash.get(xml_key, None):
                junit.logfile = os.devnull
            if self._config.pluginmanager.has_plugin("terminalreporter"):
                nowhere = self._config.get_terminal_writer()._file = open(os.devnull, "w")  # noqa: PTH123, SIM115
                self._config.add_cleanup(nowhere.close)
        own = [item.nodeid for item in session.items], session.testsfailed
        first, *others = share_object(self._links, own)
        for rank, other in enumerate(others, 1):
            if other != first:
                pytest.exit(f"ranks 0 and {rank} collected other tests, or in another order", 2)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        self._in_test = True
        try:
            return (yield)
        finally:
            self._in_test = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Give all ranks the report that tells the most, so that they also go on alike."""
        from mc2emu import RankExitError, RankTimeoutError
        from mc2emu.runtime._control import share_object
        from mc2emu.runtime._errors import name_ranks

        config, error = self._config, call.excinfo and call.excinfo.value
        if error and not isinstance(error, pytest.skip.Exception):
            error.add_note(f"{_NOTE}rank {self._world.rank} of {self._world.size}")
        report = yield
        if self._in_test or self._broken:  # ranks may run different subtests, so none is shared
            self._failed_subtests += [report] * report.failed
            return report
        if self._failed_subtests and report.passed:
            report.outcome, report.longrepr = "failed", self._failed_subtests[0].longrepr
        self._failed_subtests.clear()
        # A rank's own failure, then its own skip, then what follows from either on other ranks.
        follows = error is None or isinstance(error, RankExitError)
        priority = report.passed, follows, not report.failed
        data = config.hook.pytest_report_to_serializable(config=config, report=report)
        try:
            shared = share_object(self._links, (priority, data))
        except (RankExitError, RankTimeoutError) as lost:
            return self._given_up(item, report, lost)
        priority, data = min(shared, key=lambda each: each[0])
        restore = config.hook.pytest_report_from_serializable
        report = cast(pytest.TestReport, restore(config=config, data=data))
        if report.failed:
            alike = (rank for rank, each in enumerate(shared) if each[0] == priority)
            report.sections.append(("mc2emu", f"failed on {name_ranks(alike)}"))
        return report

    def _given_up(
        self, item: pytest.Item, report: pytest.TestReport, lost: Exception
    ) -> pytest.TestReport:
        """Fail the test and end the session. The rank that is stuck may be the one that reports."""
        self._broken, item.session.shouldstop = True, str(lost)
        report.outcome, report.longrepr = "failed", f"{report.longreprtext}\n{lost}".lstrip()
        heading = f"FAILED on rank {self._world.rank}: {item.nodeid}"
        print(f"\n{heading}\n{report.longrepr}", file=sys.stderr, flush=True)
        return report
