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
from mc2emu.collectives._options import COLLECTIVE_OF
from mc2emu.formats._dtypes import plain_dtype
from mc2emu.formats._layout import ceil_div
from mc2emu.npu._operands import operand_kind
from mc2emu.timing._calibrate import Matmul, Measurement
from mc2emu.timing._cube_time import product_of
from mc2emu.timing._plan import check_predictable
from mc2emu.timing._predict import collective_of

_ALL_OPS = ("matmul", *OPS, *COLLECTIVE_OF)
_NEEDED = ("op", "dtype", "time_us")
_COLUMNS = (*_NEEDED, "ranks", "algorithm", "out_dtype", "bytes", "m", "k", "n", "format", "tile_m")
_NUMBER = re.compile(r"\+?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,2})?", re.ASCII)
# A decimal fraction or a thousand, depending on the country.
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")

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

    clear = [row["time_us"] for row in rows.values() if not _AMBIGUOUS.fullmatch(row["time_us"])]
    marks = {mark for mark in ".," if any(mark in text for text in clear)}
    measurements = []
    for line, cells in rows.items():
        try:
            measurements.append(_measurement(cells, _time(cells["time_us"], marks)))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
    return measurements


def _rows(text: str) -> Iterator[tuple[int, Cells]]:
    """Yield the rows that hold anything, with the lines on which they end."""
    heading = next((line for line in text.splitlines() if "time_us" in line.lower()), "")
    delimiter = max(",;\t", key=heading.count)
    table = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    header: list[str] = []
    for row in table:
        cells = [cell.strip().lower() for cell in row]
        # Excel may name the separator on a line of its own.
        if not any(cells) or cells[0].startswith(("#", "sep=")):
            continue
        if not header:
            header = _checked(cells)
        elif any(cells[len(header) :]) or len(cells) <= max(map(header.index, _NEEDED)):
            raise ValueError(
                f"line {table.line_num} has {len(cells)} fields, and the header {len(header)}"
            )
        elif cells != header:
            yield table.line_num, dict(zip(header, cells, strict=False))


def _checked(header: list[str]) -> list[str]:
    for name in _COLUMNS:
        if header.count(name) > 1:
            raise ValueError(f"the header has the column {name} twice")
        if name in _NEEDED and name not in header:
            raise ValueError(
                f"the header has no column {name}; the columns are {', '.join(_COLUMNS)}"
            )
    return header


def _time(text: str, marks: set[str]) -> float:
    """Read a time, given the decimal marks that the column is known to have."""
    if _AMBIGUOUS.fullmatch(text) and (marks or {"."}) != {text[-4]}:
        raise ValueError(f"time_us {text!r} could be thousands or a fraction; use no grouping")
    if not _NUMBER.fullmatch(text) or not (time := float(text.replace(",", "."))):
        raise ValueError(f"time_us must be a number above 0, got {text!r}")
    return time


def _count(cells: Cells, name: str) -> int:
    text = cells.get(name, "")
    if _NUMBER.fullmatch(text) and not _AMBIGUOUS.fullmatch(text):
        number = float(text.replace(",", "."))
        if number.is_integer() and number > 0:
            return int(number)
    raise ValueError(f"{name} must be a whole number above 0, with no grouping; got {text!r}")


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
