"""Lays text out within the terminal's width, without leaving any of it out."""

from __future__ import annotations

import re
import shutil
import unicodedata
from collections.abc import Collection, Sequence
from itertools import compress, zip_longest
from typing import NamedTuple

_NARROWEST = 40
_GAP = "  "


class _Column(NamedTuple):
    heading: str
    cells: Sequence[str]
    flush_right: bool
    width: int


def terminal_width() -> int:
    """Return COLUMNS, or else the width of the terminal on standard output, or else 80."""
    return max(shutil.get_terminal_size((80, 24)).columns, _NARROWEST)


def width_of(text: str) -> int:
    """Count the terminal's cells that text takes. An East Asian letter takes two."""
    return len(text) + sum(unicodedata.east_asian_width(c) in "WF" for c in text)


def wrapped(text: str, width: int) -> list[str]:
    """Break text into lines: at spaces, and within a word only if it is longer than a line."""
    lines = []
    while width_of(text) > width:
        most = max(n for n in range(1, width + 1) if n == 1 or width_of(text[:n]) <= width)
        end = text.rfind(" ", 0, most + 1)
        if end <= 0:
            end = max(text.rfind(mark, 0, most) for mark in "/_-") + 1 or most
        lines.append(text[:end].rstrip())
        text = text[end:].lstrip()
    return [*lines, text]


def hanging(lead: str, text: str, indent: str | None = None) -> str:
    """Wrap a paragraph after `lead`. Later lines begin with `indent`, or line up with the first."""
    indent = " " * width_of(lead) if indent is None else indent
    first, *others = wrapped(text, terminal_width() - max(map(width_of, (lead, indent))))
    return "".join(f"{x.rstrip()}\n" for x in (lead + first, *(indent + line for line in others)))


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], keys: Collection[str]) -> str:
    """Format a table. A column whose heading begins with > is right-aligned.

    If the table is too wide, its headings are wrapped. If it still is, it is split into parts, one
    below another. Each part repeats the columns `keys`, or row numbers if that gives fewer parts.
    """
    room = terminal_width()
    columns = [
        _Column(heading.lstrip(">"), [row[i] for row in rows], heading.startswith(">"), 0)
        for i, heading in enumerate(headings)
    ]
    if _span(whole := [_sized(x, [x.heading], room + 1) for x in columns]) <= room:
        return _formatted(whole, room)
    columns = [
        _sized(x, re.findall(r"[^ -]+-?", x.heading), room // 2 - len(_GAP)) for x in columns
    ]
    if _span(columns) <= room:
        return _formatted(columns, room)
    named = [x for x in columns if x.heading in keys]
    numbers = _sized(_Column("#", [str(n + 1) for n in range(len(rows))], True, 0), ["#"], room)
    at = columns.index(named[0]) if named else 0
    parts = _parts([*columns[:at], numbers, *columns[at:]], [numbers], room)
    if named and _span(named) <= room // 2:
        parts = min(_parts(columns, named, room), parts, key=len)
    others = (_without_empty_rows(part, parts[0]) for part in parts[1:])
    return "\n".join(_formatted(part, room) for part in [parts[0], *others])


def _sized(column: _Column, words: Sequence[str], most: int) -> _Column:
    widest = max(map(width_of, [*words, *column.cells]), default=0)
    return column._replace(width=min(widest, most))


def _span(columns: Sequence[_Column]) -> int:
    return sum(column.width + len(_GAP) for column in columns) - len(_GAP)


def _parts(columns: list[_Column], repeated: list[_Column], room: int) -> list[list[_Column]]:
    parts: list[list[_Column]] = [[]]
    for column in columns:
        if _span([*parts[-1], column]) > room:
            parts.append([x for x in repeated if x in parts[0]])
        parts[-1].append(column)
    return parts


def _without_empty_rows(part: list[_Column], first: list[_Column]) -> list[_Column]:
    """Leave out the rows that would only repeat the first part."""
    kept = list(map(any, zip(*(x.cells for x in part if x not in first), strict=True)))
    return [x._replace(cells=list(compress(x.cells, kept))) for x in part]


def _formatted(columns: list[_Column], room: int) -> str:
    # Spare width unwraps headings, starting with those that need the least.
    lacks = sorted((width_of(x.heading) - x.width, i) for i, x in enumerate(columns))
    for lack, i in lacks:
        if 0 < lack <= room - _span(columns):
            columns[i] = columns[i]._replace(width=columns[i].width + lack)
    # Wrapped headings are aligned at the bottom, and wrapped cells at the top.
    headings = [wrapped(column.heading, column.width)[::-1] for column in columns]
    lines = list(zip_longest(*headings, fillvalue=""))[::-1]
    for cells in zip(*(column.cells for column in columns), strict=True):
        broken = (wrapped(cell, x.width) for cell, x in zip(cells, columns, strict=True))
        lines += zip_longest(*broken, fillvalue="")
    return "".join(_GAP.join(map(_padded, line, columns)).rstrip() + "\n" for line in lines)


def _padded(text: str, column: _Column) -> str:
    padding = " " * (column.width - width_of(text))
    return padding + text if column.flush_right else text + padding
