"""What commands print."""

from __future__ import annotations

import csv
import io
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from mc2emu._version import STAMP
from mc2emu.cli._columns import hanging, table, terminal_width
from mc2emu.study._input_errors import InputError

_LONGEST_ERROR = 1000


class ClosedPipeError(Exception):
    """The reader has closed standard output, as `head` does. No message is printed."""


def emit(text: str) -> None:
    """Write to standard output, and flush it."""
    try:
        print(text, end="", flush=True)
    except OSError as error:
        # Otherwise Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise ClosedPipeError from None
        raise InputError(f"standard output: {error.strerror}") from None


def print_fields(fields: Mapping[str, str]) -> None:
    """Print labelled lines. Long lines wrap with a hanging indent."""
    width = max(map(len, fields)) + 2
    emit("".join(hanging(label.ljust(width), visible(text)) for label, text in fields.items()))


def as_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], *spare: str, whole: bool = False
) -> str:
    """Format a table. Unless it must be `whole`, `spare` columns give way to a narrow terminal."""
    room = sys.maxsize if whole else terminal_width()
    return table(headings, [list(map(visible, row)) for row in rows], spare, room)


def as_paragraphs(*paragraphs: str, lead: str = "") -> str:
    """Wrap paragraphs to fit the terminal, with `lead` before every line."""
    return "".join(hanging(lead, visible(text), f"{lead}  ") for text in paragraphs)


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Show a progress bar if standard error is a terminal. Yield the function that advances it."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        yield partial(bar.advance, bar.add_task(label, total=total))


def print_json(fields: object) -> None:
    """Print JSON."""
    emit(as_json(fields))


def as_json(fields: object) -> str:
    """Return a report as strict JSON, with null for infinity and NaN. Rows have their own stamp."""
    fields = {**fields, **STAMP} if isinstance(fields, Mapping) else fields
    return json.dumps(_finite(fields), indent=2) + "\n"


def as_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """Format rows as CSV. Text that a spreadsheet would run as a formula gets a leading quote."""

    def cell(value: object) -> object:
        text = "; ".join(value) if isinstance(value, list) else value
        if not isinstance(text, str):
            return text
        quote = "'" if text.lstrip().startswith(("=", "+", "-", "@")) else ""
        return quote + visible(text)

    table = csv.writer(out := io.StringIO(), lineterminator="\n")
    table.writerows([list(rows[0]), *(list(map(cell, row.values())) for row in rows)])
    return out.getvalue()


def print_error(message: str) -> None:
    """Print an error as one line."""
    print(error_line(message), end="", file=sys.stderr)


def error_line(message: str) -> str:
    """Format an error as one line. Its length is limited, as it may quote a damaged file."""
    line = " ".join(part.strip() for part in message.splitlines())
    if len(line) > _LONGEST_ERROR:
        line = f"{line[: _LONGEST_ERROR // 2]} ... {line[-_LONGEST_ERROR // 2 :]}"
    return f"mc2emu: error: {visible(line)}\n"


def visible(text: str) -> str:
    """Escape unprintable characters, which a user's names may contain."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _finite(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
