"""Folds: the needed blocks of one head's score matrix, rearranged as a rectangle of cells."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple


class ColumnRun(NamedTuple):
    """`kx` columns of blocks, starting at block (row, column). Its height is that of its strip."""

    row: int
    column: int
    kx: int


class Fold(NamedTuple):
    """A rectangle in strips of `ky` rows. `strip(i)` lists the runs of the strip at row i."""

    height: int
    width: int
    ky: int
    strip: Callable[[int], list[ColumnRun]]


def unfolded(rows: int, columns: int, ky: int) -> Fold:
    """Leave a dense matrix as it is."""
    return Fold(rows, columns, ky, lambda i: [ColumnRun(i, 0, columns)])


def single_rows(rows: int, window: int) -> Fold:
    """Join each long row of the triangle to a short one.

    Rows past the first `window` all have the same length, and are not joined.
    """
    half = window // 2

    def strip(i: int) -> list[ColumnRun]:
        if i >= half:
            return [ColumnRun(half + i, i - half, window + 1)]
        return [ColumnRun(half + i, 0, half + i + 1), ColumnRun(half - 1 - i, 0, half - i)]

    return Fold(rows - half, window + 1, 1, strip)


def row_pairs(rows: int) -> Fold:
    """Join each long pair of the triangle's rows to a short one.

    A pair is as wide as its lower row, so its upper row ends in an unused cell.
    """
    short = rows // 4 * 2

    def strip(i: int) -> list[ColumnRun]:
        long = ColumnRun(short + i, 0, short + i + 2)
        return [long, ColumnRun(short - 2 - i, 0, short - i)] if i < short else [long]

    return Fold(rows - short, 2 * short + 2, 2, strip)
