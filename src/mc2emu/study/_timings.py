"""Reads tables of measured times."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mc2emu._limits import check_size, rank_count, read_small
from mc2emu.algorithms._algorithm import OPS
from mc2emu.collectives._fused import fused
from mc2emu.collectives._options import OPERATORS
from mc2emu.formats._dtypes import plain_dtype
from mc2emu.formats._layout import ceil_div
from mc2emu.npu._operands import operand_kind
from mc2emu.timing._calibrate import Matmul, Measurement
from mc2emu.timing._cube_time import product_of
from mc2emu.timing._plan import check_predictable
from mc2emu.timing._predict import collective_of

_ALL_OPS = ("matmul", *OPERATORS)
_NEEDED = ("op", "dtype", "time_us")
_COLUMNS = (*_NEEDED, "ranks", "algorithm", "out_dtype", "bytes", "m", "k", "n", "format", "tile_m")
_NUMBER = re.compile(r"\+?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,2})?", re.ASCII)
# Thousands, set apart by one mark, and perhaps a fraction after another.
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'\s])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
# A fraction or thousands, depending on the country.
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_TIME_COLUMN = re.compile(r"time[ _]us", re.IGNORECASE)

Cells = Mapping[str, str]


def read_timings(path: Path) -> list[Measurement]:
    """Read a table with commas, semicolons or tabs. Columns that we do not know are left alone."""
    raw = read_small(path)
    try:
        rows = dict(_rows(raw.decode("utf-8-sig")))
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8; save it as CSV UTF-8") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None
    if not rows:
        raise ValueError(f"{path} has no measurements")

    times = [_ungrouped(row["time_us"]) for row in rows.values()]
    marks = {m for m in ".," for text in times if m in text and not _AMBIGUOUS.fullmatch(text)}
    measurements = []
    for line, cells in rows.items():
        try:
            measurements.append(_measurement(cells, _time(cells["time_us"], marks)))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
    return measurements


def _rows(text: str) -> Iterator[tuple[int, Cells]]:
    """Yield the rows below the header that hold anything, with the lines on which they end."""
    lines = list(io.StringIO(text, newline=""))
    # What stands above the header is a title, or Excel's word on the separator.
    headings = (n for n, line in enumerate(lines) if _TIME_COLUMN.search(line) and line[0] != "#")
    if (above := next(headings, None)) is None:
        raise ValueError(f"no line is a header with time_us; the columns are {', '.join(_COLUMNS)}")
    delimiter = max(",;\t", key=lines[above].count)
    table = csv.reader(lines[above:], delimiter=delimiter, skipinitialspace=True, strict=True)
    names = [name.strip().lower() for name in next(table)]
    header = _checked([name.replace(" ", "_") for name in names])
    for row in table:
        cells, line = [cell.strip().lower() for cell in row], above + table.line_num
        if any(cells) and not cells[0].startswith("#") and cells != names:
            if any(cells[len(header) :]) or len(cells) <= max(map(header.index, _NEEDED)):
                raise ValueError(
                    f"line {line} has {len(cells)} fields, and the header {len(header)}"
                )
            yield line, dict(zip(header, cells, strict=False))


def _checked(header: list[str]) -> list[str]:
    for name in _COLUMNS:
        if header.count(name) > 1:
            raise ValueError(f"the header has the column {name} twice")
        if name in _NEEDED and name not in header:
            raise ValueError(
                f"the header has no column {name}; the columns are {', '.join(_COLUMNS)}"
            )
    return header


def _ungrouped(text: str) -> str:
    """Drop the marks between thousands, where they can be nothing else."""
    grouped = not _AMBIGUOUS.fullmatch(text) and _GROUPED.fullmatch(text)
    return text.replace(grouped[1], "") if grouped else text


def _time(text: str, marks: set[str]) -> float:
    """Read a time, given the decimal marks that the column is known to have."""
    if _AMBIGUOUS.fullmatch(text) and (marks or {"."}) != {text[-4]}:
        raise ValueError(f"time_us {text!r} could be thousands or a fraction; use no grouping")
    plain = _ungrouped(text)
    if not _NUMBER.fullmatch(plain) or not 1e-6 < (time := float(plain.replace(",", "."))) < 1e15:
        raise ValueError(f"time_us must be a number above 0, got {text!r}")
    return time


def _count(cells: Cells, name: str) -> int:
    text = _ungrouped(cells.get(name, ""))
    if _AMBIGUOUS.fullmatch(text):
        raise ValueError(f"{name} {text!r} could be thousands or a fraction; use no grouping")
    number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else 0.0
    if not number or not number.is_integer():
        raise ValueError(f"{name} must be a whole number above 0, got {text!r}")
    return int(number)


def _measurement(cells: Cells, time_us: float) -> Measurement:
    op = cells["op"].replace("-", "_")
    if op not in _ALL_OPS:
        raise ValueError(f"op must be one of {', '.join(_ALL_OPS)}, got {cells['op']!r}")
    options: dict[str, Any] = {n: cells[n] for n in ("algorithm", "out_dtype") if cells.get(n)}
    if op in OPS:
        dtype, ranks = plain_dtype(cells["dtype"], "dtype"), _count(cells, "ranks")
        elements = ceil_div(_count(cells, "bytes"), dtype.itemsize)
        shape = (1, ceil_div(elements, ranks)) if op == "all_gather" else (elements,)
        if (
            op == "all_gather"
            and plain_dtype(options.pop("out_dtype", dtype), "out_dtype") != dtype
        ):
            raise ValueError("all_gather gives the dtype that it takes")
        call = collective_of(op, shape, cells.get("format") or dtype, ranks, "floor", options)
        call.trace()
        return Measurement(op, call, time_us, source=dtype)

    m, k, n = (_count(cells, name) for name in "mkn")
    a = operand_kind(cells["dtype"], "dtype")
    if op == "matmul":
        check_size(max(m, n), max(min(m, n), k))
        out = operand_kind(options.get("out_dtype", "bfloat16"), "out_dtype")
        return Measurement(op, Matmul(m, product_of(k, n, a, a, out)), time_us)
    options["comm_format"] = cells.get("format") or None
    options["tile_m"] = _count(cells, "tile_m") if cells.get("tile_m") else None
    operator = fused(op, rank_count(_count(cells, "ranks")), (m, k, n), a, a, options)
    check_predictable(operator)
    operator.turn.trace()
    return Measurement(op, operator, time_us, tiled=options["tile_m"] is not None)
