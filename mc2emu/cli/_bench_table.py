"""Formats the table of `mc2emu bench` row by row, with the fields of nccl-tests.

Scripts split a row at its spaces, so a row is always one line and all other text is in comments.
"""

from __future__ import annotations

from collections.abc import Sequence

from mc2emu._operators import COLLECTIVES
from mc2emu.algorithms._builtin import is_auto
from mc2emu.cli._columns import terminal_width
from mc2emu.cli._notes import Footnotes
from mc2emu.cli._output import as_paragraphs, visible
from mc2emu.study._sweep import Row

_CLOCKS = "host", "predicted"
# The columns that host time and predicted time each have, with their decimals and width.
_FIGURES = {"time_us": (1, 7), "algbw_gb_per_s": (2, 5), "busbw_gb_per_s": (2, 5)}
_HEADINGS = [
    "size",
    "count",
    "type",
    "redop",
    "root",
    "time",
    "algbw",
    "busbw",
    "#wrong",
    "time",
    "algbw",
    "busbw",
]
_UNITS = "(B)", "(elems)", "", "", "", "(us)", "GB/s", "GB/s", "", "(us)", "GB/s", "GB/s"
_TYPE, _NARROWEST_TYPE, _MOST_PADDING = 2, 6, 4


class BenchTable:
    """The lines of one sweep, whose sizes go up to `largest`."""

    def __init__(self, op: str, algorithm: str, machine: str, largest: int) -> None:
        self._op, self._algorithm, self._machine, self._largest = op, algorithm, machine, largest
        self._redop = "sum" if COLLECTIVES[op].contract.reduces else "none"
        self._notes, self._marks = Footnotes(), ""
        self._widths: list[int] = []

    def lines(self, row: Row) -> str:
        """Format a row, preceded by the heading if it is the first, and by its notes if new."""
        text = "" if self._widths else self._heading(row)
        marks = self._notes.marks(predicted := row["predicted"])
        if is_auto(self._algorithm):
            chosen = filter(None, [predicted["algorithm"], predicted["engine"]])
            marks = f"{'/'.join(chosen)} {marks}".strip()
        if marks != self._marks:
            text += _comments(f"predictions from here on: {marks or 'no notes'}")
            self._marks = marks

        kind, widths = visible(row["type"]).replace(" ", "_"), self._widths
        if len(kind) > widths[_TYPE]:  # the heading has it in full
            kind = f"{kind[: widths[_TYPE] - 1]}~"
        wrong = "N/A" if row["wrong"] is None else row["wrong"]
        host, npu = (
            [_figure(row[clock][key], *form) for key, form in _FIGURES.items()] for clock in _CLOCKS
        )
        cells = row["size"], row["count"], kind, self._redop, -1, *host, wrong, *npu
        return text + self._placed(list(map(str, cells))) + "\n"

    def footer(self, rows: Sequence[Row], check: str) -> str:
        """Return the two lines that end nccl-tests' table, and the notes."""
        host, predicted = (
            sum(row[clock]["busbw_gb_per_s"] for row in rows) / len(rows) for clock in _CLOCKS
        )
        return _comments(
            f"Out of bounds values : {check}",
            f"Avg bus bandwidth    : {host:.4g}",
            f"That is in host time. The predicted average is {predicted:.4g}",
            *self._notes.lines(),
        )

    def _heading(self, row: Row) -> str:
        """Return the heading, and fix the column widths: the minimum, plus any room to spare."""
        digits, figures = len(str(self._largest)), [width for _, width in _FIGURES.values()]
        counts = len(str(self._largest * row["count"] // max(row["size"], 1) or self._largest))
        widths = [max(digits, 6), max(counts, 7), 0, 4, 2, *figures, 3, *figures]
        spare = max(terminal_width(), 80) - sum(widths) - len(widths) + 1
        widths[_TYPE] = max(min(len(visible(row["type"])), spare), _NARROWEST_TYPE)
        spare -= widths[_TYPE]
        # These headings are longer than their cells.
        for index in 3, 4, 8:
            more = min(max(spare, 0), len(_HEADINGS[index]) - widths[index])
            widths[index], spare = widths[index] + more, spare - more
        padding = min(max(spare, 0) // len(widths), _MOST_PADDING)
        self._widths = [width + padding for width in widths]

        clocks = [""] * len(widths)
        clocks[8], clocks[-1] = "host time, on this CPU", "predicted time"
        title = f"{self._op}, {self._algorithm}, {row['type']}, {row['ranks']} ranks"
        return _comments(f"{title}; predicted for {self._machine}") + "".join(
            f"#{self._placed(line)[1:]}".rstrip() + "\n" for line in (clocks, _HEADINGS, _UNITS)
        )

    def _placed(self, cells: Sequence[str]) -> str:
        """Right-align each cell in its column. A cell that is too long shifts the next ones."""
        line, end = "", -1
        for cell, width in zip(cells, self._widths, strict=True):
            end += width + 1
            if cell:
                line = (f"{line} " if line else "").ljust(end - len(cell)) + cell
        return line


def _comments(*paragraphs: str) -> str:
    return as_paragraphs(*paragraphs, lead="# ")


def _figure(value: float, decimals: int, width: int) -> str:
    """Drop decimals from a figure that is too long for its column, as nccl-tests does."""
    forms = [f"{value:.{places}f}" for places in range(decimals, -1, -1)]
    return next((text for text in forms if len(text) <= width), forms[-1])
