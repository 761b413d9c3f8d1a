"""Registers the commands, and parses a command line."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from inspect import getdoc
from typing import Annotated

import typer

from mc2emu._version import __version__
from mc2emu.cli._output import emit
from mc2emu.cli._status import status_of
from mc2emu.cli.commands._attention import attention
from mc2emu.cli.commands._bench import bench
from mc2emu.cli.commands._calibrate import calibrate
from mc2emu.cli.commands._compare import compare
from mc2emu.cli.commands._exec import exec_
from mc2emu.cli.commands._info import info
from mc2emu.cli.commands._plan import plan
from mc2emu.cli.commands._run import run
from mc2emu.cli.commands._step import step
from mc2emu.runtime.transports._mpi import MpiSetupError, is_rank_of_users_job
from mc2emu.study._input_errors import InputError

_app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
for _command in run, compare, bench, plan, step, calibrate, attention, info:
    # Typer would keep the line breaks of all but the first paragraph.
    _app.command(help=re.sub(r"(?<=\S)\n(?=\S)", " ", getdoc(_command) or ""))(_command)
_app.command("exec", context_settings={"allow_interspersed_args": False})(exec_)


def _print_version(asked: bool) -> None:
    if asked:
        emit(f"mc2emu {__version__}\n")
        raise typer.Exit


@_app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Ascend's MC2 collectives and fused matmuls, emulated bit for bit on CPU ranks.

    Exit status: 0 success, 1 a check failed or a rank died, 2 bad usage or input.
    """


_parser = cache(partial(typer.main.get_command, _app))


def run_command(arguments: Sequence[str]) -> int:
    """Run a command, and return its exit status."""
    arguments = list(arguments) or ["--help"]
    ours = arguments[:2] if arguments[0] == "exec" else arguments
    if "--csv" in ours:  # its file is optional, which Typer cannot express
        after = arguments.index("--csv") + 1
        if after == len(arguments) or arguments[after].startswith("--"):
            arguments.insert(after, "-")

    def parse_and_run() -> int:
        try:
            return _parser().main(arguments, "mc2emu", standalone_mode=False) or 0
        except typer.TyperException as error:
            if arguments[0] in ("run", "bench") and "threads" not in " ".join(arguments):
                with suppress(MpiSetupError):
                    is_rank_of_users_job(1, 300)  # join it, so that only rank 0 reports
            raise InputError(error.format_message()) from None

    return status_of(parse_and_run)
