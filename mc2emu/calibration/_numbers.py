"""Parses the numbers of a table, whose decimal mark may be a point or a comma."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

# By decimal mark. Thousands are separated by the other mark, an apostrophe or a space.
_FORMS = {
    mark: re.compile(
        rf"\+?(?P<whole>[0-9]*|[1-9][0-9]?[0-9]?([{other}'\s])[0-9]{{3}}(?:\2[0-9]{{3}})*)"
        rf"(?:[{mark}](?P<fraction>[0-9]*))?(?P<exponent>e[+-]?[0-9][0-9]?)?"
    )
    for mark, other in (".,", ",.")
}


class Numbers:
    """Resolves an ambiguous cell such as 1.150 from the rest of its column, or of the table."""

    def __init__(self, columns: Mapping[str, Sequence[str]], delimiter: str) -> None:
        self._own = {name: _unambiguous_marks(cells) for name, cells in columns.items()}
        every = [cell for cells in columns.values() for cell in cells]
        # A count such as 1024.0 was written by a program, and does not show other columns' marks.
        self._shared = _unambiguous_marks(
            cell for cell in every if not re.fullmatch(r"\d+\.0", cell)
        )
        # Spreadsheets put semicolons between fields in locales where a point separates thousands.
        ungrouped = any(re.fullmatch(r"\d{4,}", cell) for cell in every)
        self._point_is_usual = delimiter != ";" or ungrouped

    def read(self, text: str, column: str, whole: bool = False) -> float:
        """Return a cell's number, which must be above 0."""
        found = {
            mark: value
            for mark, value in _readings(text).items()
            if 1e-6 < value < 1e15 and (value.is_integer() or not whole)
        }
        if not found:
            kind = "a whole number" if whole else "a number"
            raise ValueError(f"{column} must be {kind} above 0, got {text!r}")
        if len(set(_readings(text).values())) > 1:
            odd = text.endswith(".000") if whole else "," in text
            usual = {"."} if self._point_is_usual and not odd else set()
            marks = self._own[column] or self._shared or usual
            found = {mark: found[mark] for mark in found if mark in marks or not marks}
        if len(values := set(found.values())) != 1:
            raise ValueError(
                f"{column} {text!r} could be thousands or a fraction; write thousands with no "
                "mark, and a fraction with more or fewer than three digits"
            )
        return values.pop()


def _unambiguous_marks(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks of those cells that are numbers under one mark alone."""
    return {mark for readings in map(_readings, cells) if len(readings) == 1 for mark in readings}


def _readings(text: str) -> dict[str, float]:
    """Return a cell's value under each decimal mark by which it is a number."""
    matches = {mark: form.fullmatch(text) for mark, form in _FORMS.items()}
    return {
        mark: float(re.sub(r"\D", "", m["whole"]) + f".{m['fraction'] or 0}{m['exponent'] or ''}")
        for mark, m in matches.items()
        if m
    }
