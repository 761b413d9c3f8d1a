"""The commands, and how their errors become exit statuses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import typer

import mc2emu
from mc2emu.cli._bench import bench
from mc2emu.cli._calibrate import calibrate
from mc2emu.cli._compare import compare
from mc2emu.cli._info import info
from mc2emu.cli._output import complain, emit, error_line
from mc2emu.cli._plan import plan
from mc2emu.cli._run import run
from mc2emu.runtime._environment import launched
from mc2emu.runtime._errors import RankExitError, RankTimeoutError
from mc2emu.runtime._excepthook import end_job
from mc2emu.runtime._mpi import MpiSetupError
from mc2emu.study._blame import InputError

_app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
for _command in run, compare, bench, plan, calibrate, info:
    _app.command()(_command)
# In a job, rank 0 runs these alone.
_RANKLESS = "compare", "plan", "calibrate", "info"


def _print_version(asked: bool) -> None:
    if asked:
        emit(f"mc2emu {mc2emu.__version__}\n")
        raise typer.Exit


@_app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Ascend's MC2 collectives and fused matmuls, emulated bit for bit on CPU ranks.

    Exit status: 0 good, 1 a check failed or a rank died, 2 bad usage or input.
    """


def run_command(arguments: Sequence[str]) -> int:
    """Run a command, and return its exit status."""
    arguments = list(arguments) or ["--help"]
    if "--csv" in arguments:  # its file is optional, which Typer cannot express
        after = arguments.index("--csv") + 1
        if after == len(arguments) or arguments[after].startswith("--"):
            arguments.insert(after, "-")
    command = typer.main.get_command(_app)
    silent = (launch := launched()) and launch.rank
    if silent and (arguments[0] in _RANKLESS or {"-h", "--help", "--version"} & set(arguments)):
        return 0
    try:
        return command.main(arguments, "mc2emu", standalone_mode=False, obj=arguments) or 0
    except (RankTimeoutError, RankExitError) as error:
        return _give_up(error)
    except MpiSetupError as error:
        complain(str(error))
        return 2
    except (typer.TyperException, InputError) as error:
        # Every rank meets the same error. A launcher may kill rank 0 as soon as another rank
        # fails, so rank 0 alone reports it, and its status becomes the job's.
        if silent:
            return 0
        complain(error.format_message() if isinstance(error, typer.TyperException) else str(error))
        return 2


def _give_up(error: Exception) -> int:
    def cause() -> str:
        return "; ".join([str(error), *getattr(error, "__notes__", ())])

    end_job(error, lambda *_: error_line(cause()))
    complain(cause())
    return 1
