"""Declarations of flags that commands share."""

from typing import Annotated, Any

import typer

from mc2emu.machines._files import BUILTIN_MACHINES

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON in place of text.")]
MachineFlag = Annotated[str, typer.Option(help=f"{', '.join(BUILTIN_MACHINES)} or a .toml file.")]


def option(panel: str, text: str, *names: str, **settings: Any) -> Any:
    """Declare a flag under a heading of the help."""
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)
