"""What commands print."""

from __future__ import annotations

import json
import math
import os
import sys
from collections.abc import Mapping
from typing import Annotated

import typer

from mc2emu.study._blame import InputError

_LONGEST_ERROR = 1000

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON in place of text.")]


def emit(text: str) -> None:
    """Write to standard output, now."""
    try:
        print(text, end="", flush=True)
    except OSError as error:
        # Python would try again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise InputError(f"standard output: {error.strerror}") from None


def print_fields(fields: Mapping[str, str]) -> None:
    """Print labelled lines."""
    width = max(map(len, fields))
    emit("".join(f"{label:<{width}}  {_visible(text)}\n" for label, text in fields.items()))


def print_json(fields: Mapping[str, object]) -> None:
    """Print strict JSON, which has no infinity or NaN: those become null."""
    emit(json.dumps(_finite(fields), indent=2) + "\n")


def complain(message: str) -> None:
    """Print an error as one line."""
    print(error_line(message), end="", file=sys.stderr)


def error_line(message: str) -> str:
    """Spell an error as one line, of bounded length, as it may quote a damaged file."""
    line = " ".join(part.strip() for part in message.splitlines())
    if len(line) > _LONGEST_ERROR:
        line = f"{line[: _LONGEST_ERROR // 2]} ... {line[-_LONGEST_ERROR // 2 :]}"
    return f"mc2emu: error: {_visible(line)}\n"


def _visible(text: str) -> str:
    """Escape what a terminal would act on, as a user's names may hold anything."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _finite(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
