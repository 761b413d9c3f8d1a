"""Lays text out within the terminal's width."""

import re
import shutil
from collections.abc import Sequence
from itertools import zip_longest

from rich.cells import cell_len

_NARROWEST = 40
_GAP = "  "


def terminal_width() -> int:
    """Return COLUMNS, or else the width of the terminal on standard output, or else 80."""
    return max(shutil.get_terminal_size((80, 24)).columns, _NARROWEST)


def wrapped(text: str, width: int) -> list[str]:
    """Break text into lines: at spaces, and within a word only if it is longer than a line."""
    lines = []
    while cell_len(text) > width:
        most = max(n for n in range(1, width + 1) if n == 1 or cell_len(text[:n]) <= width)
        end = text.rfind(" ", 0, most + 1)
        if end <= 0:
            end = max(text.rfind(mark, 0, most) for mark in "/_-") + 1 or most
        lines.append(text[:end].rstrip())
        text = text[end:].lstrip()
    return [*lines, text]


def hanging(lead: str, text: str, indent: str | None = None) -> str:
    """Wrap a paragraph after `lead`. Later lines begin with `indent`, or line up with the first."""
    indent = " " * cell_len(lead) if indent is None else indent
    first, *others = wrapped(text, terminal_width() - max(map(cell_len, (lead, indent))))
    return "".join(f"{x.rstrip()}\n" for x in (lead + first, *(indent + line for line in others)))


def table(
    headings: Sequence[str], rows: Sequence[Sequence[str]], spare: Sequence[str], room: int
) -> str:
    """Format a table. A column whose heading begins with > is right-aligned, and never wrapped.

    To fit the room, first headings are wrapped, then `spare` columns are left out from the last
    on, and then the widest cells are wrapped.
    """
    cells = {heading: [row[i] for row in rows] for i, heading in enumerate(headings)}
    widths = {
        heading: max(map(cell_len, [*re.findall(r"[^ >-]+-?", heading), *own]), default=0)
        for heading, own in cells.items()
    }

    def free() -> int:
        return room - sum(widths.values()) - len(_GAP) * (len(widths) - 1)

    left_out = [x for x in reversed(spare) if free() < 0 and widths.pop(x, None) is not None]
    texts = [heading for heading in widths if not heading.startswith(">")]
    while free() < 0 and texts and widths[widest := max(texts, key=widths.__getitem__)] > 4:
        widths[widest] -= 1
    # Spare width unwraps headings, starting with those that need the least.
    for lack, heading in sorted((cell_len(x.lstrip(">")) - widths[x], x) for x in widths):
        widths[heading] += lack if 0 < lack <= free() else 0
    # Wrapped headings are aligned at the bottom, and wrapped cells at the top.
    tops = [wrapped(heading.lstrip(">"), width)[::-1] for heading, width in widths.items()]
    lines = list(zip_longest(*tops, fillvalue=""))[::-1]
    for i in range(len(rows)):
        lines += zip_longest(*(wrapped(cells[x][i], widths[x]) for x in widths), fillvalue="")
    padded = (_GAP.join(map(_padded, line, widths, widths.values())) for line in lines)
    text = "".join(f"{line.rstrip()}\n" for line in padded)
    names = ", ".join(heading.lstrip(">") for heading in reversed(left_out))
    return text + (hanging("", f"A wider terminal also shows: {names}.", _GAP) if names else "")


def _padded(text: str, heading: str, width: int) -> str:
    padding = " " * (width - cell_len(text))
    return padding + text if heading.startswith(">") else text + padding
