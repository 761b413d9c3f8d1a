"""mc2emu exec"""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

import mc2emu
from mc2emu._extras import require_extra
from mc2emu.cli._output import print_json
from mc2emu.cli.commands._options import flag
from mc2emu.machines._files import BUILTIN_MACHINES
from mc2emu.machines._setting import ANY, RELAXED, VARIABLE, as_setting
from mc2emu.study._blame import blaming_input

_STAND_IN = Path(mc2emu.__file__).parent / "torch_npu" / "_stand_in"


def exec_(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="Such as: python their_test.py")
    ],
    machine: str | None = flag(
        None,
        f"Whose rules hold: {', '.join(BUILTIN_MACHINES)}, a .toml file, {ANY} built-in "
        f"machine (the default), or {RELAXED}.",
    ),
    as_json: bool = flag(
        False, "Print the command and its variables, and do not run it.", "--json"
    ),
) -> int:
    """Run a program written for torch_npu, with a stand-in for it. The status is the program's."""
    with blaming_input():
        require_extra("torch", "torch", "mc2emu exec")
        variables = {
            VARIABLE: as_setting(machine or os.environ.get(VARIABLE) or ANY),
            "PYTHONPATH": _in_front(_STAND_IN, "PYTHONPATH"),
            # So that `python` and `torchrun` are ours, in an environment that is not activated too.
            "PATH": _in_front(Path(sys.executable).parent, "PATH"),
        }
        if as_json:
            print_json({"command": command, "environment": variables})
            return 0
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        try:
            os.execvpe(command[0], command, os.environ | variables)
        except OSError as error:
            raise ValueError(f"cannot run {command[0]}: {error.strerror}") from None


def _in_front(folder: Path, variable: str) -> str:
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))
