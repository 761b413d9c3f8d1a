"""Declarations of flags that commands share."""

from typing import Annotated, Any

import typer

from mc2emu.machines._files import BUILTIN_MACHINES

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON in place of text.")]
MACHINE_HELP = f"{', '.join(BUILTIN_MACHINES)} or a .toml file."
MachineFlag = Annotated[str, typer.Option(help=MACHINE_HELP)]


def option(panel: str, text: str, *names: str, **settings: Any) -> Any:
    """Declare a flag under a heading of the help."""
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)
