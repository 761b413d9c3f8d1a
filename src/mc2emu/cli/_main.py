"""The entry point: its commands, and how errors become exit statuses."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import mc2emu
from mc2emu.cli._info import info
from mc2emu.cli._output import complain
from mc2emu.cli._run import run
from mc2emu.runtime._environment import launched
from mc2emu.runtime._mpi import MpiSetupError
from mc2emu.study._blame import InputError

_app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
_app.command()(run)
_app.command()(info)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"mc2emu {mc2emu.__version__}")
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


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    command = typer.main.get_command(_app)
    silent = (launch := launched()) and launch.rank
    if silent and (arguments[0] == "info" or {"-h", "--help", "--version"} & set(arguments)):
        return 0
    try:
        return command.main(arguments, "mc2emu", standalone_mode=False, obj=arguments) or 0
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
