"""Declarations of flags that commands share."""

from functools import partial
from typing import Annotated, Any

import typer

from mc2emu._arguments import as_typed, whole_number
from mc2emu.machines._files import BUILTIN_MACHINES

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON in place of text.")]
MACHINE_HELP = f"{', '.join(BUILTIN_MACHINES)} or a .toml file."
MachineFlag = Annotated[str, typer.Option(help=MACHINE_HELP)]


def option(panel: str | None, text: str, *names: str, **settings: Any) -> Any:
    """Declare a flag under a heading of the help. With `min` it is a whole number."""
    if (least := settings.pop("min", None)) is not None:
        settings |= {"parser": partial(_count, least), "metavar": "N"}
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)


def _count(least: int, text: str) -> int:
    try:
        return whole_number(as_typed(text), "it", least)
    except (TypeError, ValueError) as error:
        raise typer.BadParameter(str(error)) from None
