"""What commands print."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Mapping
from typing import Annotated

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON in place of text.")]


def print_fields(fields: Mapping[str, str]) -> None:
    """Print labelled lines."""
    width = max(map(len, fields))
    print("\n".join(f"{label:<{width}}  {_visible(text)}" for label, text in fields.items()))


def print_json(fields: Mapping[str, object]) -> None:
    """Print strict JSON, which has no infinity or NaN: those become null."""
    print(json.dumps(_finite(fields), indent=2))


def complain(message: str) -> None:
    """Print an error as one line."""
    line = " ".join(part.strip() for part in message.splitlines())
    print(f"mc2emu: error: {_visible(line)}", file=sys.stderr)


def _visible(text: str) -> str:
    """Escape what a terminal would act on, as a user's names may hold anything."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _finite(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
