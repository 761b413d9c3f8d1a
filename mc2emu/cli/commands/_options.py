"""Declarations of flags that commands share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import typer

from mc2emu._arguments import parse_int, whole_number
from mc2emu.machines._files import BUILTIN_MACHINES


def flag(default: object, text: str, *names: str, **settings: Any) -> Any:
    """Declare a flag with its help. With `min` it is a whole number."""
    if (least := settings.pop("min", None)) is not None:
        settings |= {"parser": partial(_count, least), "metavar": "N"}
    return typer.Option(default, *names, help=text, **settings)


def panels(*headings: str) -> list[Callable[..., Any]]:
    """Return a variant of `flag` for each heading, which lists its flags under that heading."""
    return [partial(flag, rich_help_panel=heading) for heading in headings]


def _count(least: int, text: str) -> int:
    try:
        return whole_number(parse_int(text), "it", least)
    except (TypeError, ValueError) as error:
        raise typer.BadParameter(str(error)) from None


JSON = flag(False, "Print JSON in place of text.", "--json")
COMM_MODE_HELP = "The engine that drives communication: ai_cpu (the default), aiv or ccu."
SKEW_HELP = "The i-th most popular expert is chosen in proportion to 1 / i^skew (0)."
EXPERT_IDS_HELP = "A tensor file of (ranks, tokens, top_k), or of (all ranks' tokens, top_k)."
TRANSPORT_HELP = "Run the ranks as MPI processes, or as threads, which need no MPI."
TIMEOUT_HELP = "Fail after this many seconds without progress."
MACHINES = f"{', '.join(BUILTIN_MACHINES)} or a .toml file"
MACHINE = flag(
    None,
    f"The machine whose algorithms, bits, times and refusals apply: {MACHINES}. Without one, a "
    "call has mc2emu's defaults, and is timed on atlas-a2; a quant_ operator is ascend-950's.",
)
ALGORITHM_HELP = (
    "A name that `mc2emu info` lists, auto, an MSCCL file.xml or file.py:name. By default the "
    "machine's, or else fullmesh."
)
WIRE_FORMAT_HELP = "Format of what crosses a link. Unlike --format, it spares a rank's own term."
