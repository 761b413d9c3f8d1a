"""Reads tables of measured times."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mc2emu._limits import check_size, rank_count, read_small
from mc2emu._operators import COLLECTIVES, METHODS, bind_fused
from mc2emu.formats._dtypes import plain_dtype
from mc2emu.formats._layout import ceil_div
from mc2emu.npu._operands import operand_kind
from mc2emu.timing._calibrate import BareMatmul, Measurement
from mc2emu.timing._cube_time import product_of
from mc2emu.timing._numbers import Numbers
from mc2emu.timing._plan import check_predictable
from mc2emu.timing._predict import collective_of

_ALL_OPS = ("matmul", *METHODS)
_NEEDED = ("op", "dtype", "time_us")
_COLUMNS = (*_NEEDED, "ranks", "algorithm", "out_dtype", "bytes", "m", "k", "n", "format", "tile_m")
_NUMERIC = "time_us", "ranks", "bytes", "m", "k", "n", "tile_m"
_TIME_COLUMN = re.compile(r"time[ _]us", re.IGNORECASE)

Cells = Mapping[str, str]


def read_timings(path: Path) -> list[Measurement]:
    """Read a table with commas, semicolons or tabs. Columns that we do not know are left alone."""
    raw = read_small(path)
    try:
        delimiter, rows = _table(raw.decode("utf-8-sig"))
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8; save it as CSV UTF-8") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None
    if not rows:
        raise ValueError(f"{path} has no measurements")

    columns = {name: [row.get(name, "") for row in rows.values()] for name in _NUMERIC}
    numbers, measurements = Numbers(columns, delimiter), []
    for line, cells in rows.items():
        try:
            measurements.append(_measurement(cells, numbers))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
    return measurements


def _table(text: str) -> tuple[str, dict[int, Cells]]:
    """Return the delimiter, and the rows that hold anything, by the lines on which they end."""
    lines = list(io.StringIO(text, newline=""))
    # What stands above the header is a title, or Excel's word on the separator.
    headings = (n for n, line in enumerate(lines) if _TIME_COLUMN.search(line) and line[0] != "#")
    if (above := next(headings, None)) is None:
        raise ValueError(f"no line is a header with time_us; the columns are {', '.join(_COLUMNS)}")
    delimiter = max(",;\t", key=lines[above].count)
    table = csv.reader(lines[above:], delimiter=delimiter, skipinitialspace=True, strict=True)
    names = [name.strip().lower() for name in next(table)]
    header = _checked([name.replace(" ", "_") for name in names])
    rows: dict[int, Cells] = {}
    for row in table:
        cells, line = [cell.strip().lower() for cell in row], above + table.line_num
        if any(cells) and not cells[0].startswith("#") and cells != names:
            if any(cells[len(header) :]) or len(cells) <= max(map(header.index, _NEEDED)):
                raise ValueError(
                    f"line {line} has {len(cells)} fields, and the header {len(header)}"
                )
            rows[line] = dict(zip(header, cells, strict=False))
    return delimiter, rows


def _checked(header: list[str]) -> list[str]:
    for name in _COLUMNS:
        if header.count(name) > 1:
            raise ValueError(f"the header has the column {name} twice")
        if name in _NEEDED and name not in header:
            raise ValueError(
                f"the header has no column {name}; the columns are {', '.join(_COLUMNS)}"
            )
    return header


def _measurement(cells: Cells, numbers: Numbers) -> Measurement:
    def count(name: str) -> int:
        return int(numbers.read(cells.get(name, ""), name, whole=True))

    time_us = numbers.read(cells["time_us"], "time_us")
    op = cells["op"].replace("-", "_")
    if op not in _ALL_OPS:
        raise ValueError(f"op must be one of {', '.join(_ALL_OPS)}, got {cells['op']!r}")
    options: dict[str, Any] = {n: cells[n] for n in ("algorithm", "out_dtype") if cells.get(n)}
    if op in COLLECTIVES:
        dtype, ranks = plain_dtype(cells["dtype"], "dtype"), rank_count(count("ranks"))
        elements = ceil_div(count("bytes"), dtype.itemsize)
        shape: tuple[int, ...] = (elements,)
        if not (contract := COLLECTIVES[op].contract).reduces:
            shape = len(contract.holdings(0, ranks)[0]), ceil_div(elements, ranks)
            if plain_dtype(options.pop("out_dtype", dtype), "out_dtype") != dtype:
                raise ValueError(f"{op} gives the dtype that it takes")
        call = collective_of(op, shape, cells.get("format") or dtype, ranks, **options)
        call.trace()
        return Measurement(op, call, time_us, source=dtype)

    m, k, n = (count(name) for name in "mkn")
    a = operand_kind(cells["dtype"], "dtype")
    if op not in METHODS:
        check_size(max(m, n), max(min(m, n), k))
        out = operand_kind(options.get("out_dtype", "bfloat16"), "out_dtype")
        return Measurement(op, BareMatmul(m, product_of(k, n, a, a, out)), time_us)
    options["comm_format"] = cells.get("format") or None
    options["tile_m"] = count("tile_m") if cells.get("tile_m") else None
    operator = bind_fused(op, rank_count(count("ranks")), (m, k, n), (a, a), options)
    check_predictable(operator)
    operator.turn.trace()
    return Measurement(op, operator, time_us, tiled=options["tile_m"] is not None)
