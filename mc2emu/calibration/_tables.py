"""Reads tables of measured times."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Mapping
from pathlib import Path

from mc2emu._limits import read_small
from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.calibration._kernel_row import KERNEL_NUMBERS
from mc2emu.calibration._measurement import Measurement
from mc2emu.calibration._numbers import Numbers
from mc2emu.calibration._printed_tables import Cells, is_printed, op_in, printed_rows
from mc2emu.calibration._table_row import COLUMNS, NUMERIC, TableRow
from mc2emu.machines._machine import Machine

_NEEDED = ("op", "dtype", "time_us")
_TIME_COLUMN = re.compile(r"time[ _]us", re.IGNORECASE)


def read_timings(
    path: Path,
    machine: Machine,
    defaults: Mapping[str, str] | None = None,
    algorithms: Mapping[str, str | Algorithm] | None = None,
) -> list[Measurement]:
    """Read a benchmark's output, or a table with commas, semicolons or tabs.

    `defaults` fill the cells that a row lacks, and `algorithms` has the user's own by name.
    Unknown columns are ignored.
    """
    raw, defaults = read_small(path), dict(defaults or {})
    try:
        lines = list(io.StringIO(raw.decode("utf-8-sig"), newline=""))
        if is_printed(lines):
            delimiter, rows = " ", printed_rows(lines, defaults.get("ranks"))
            defaults = {"dtype": "float32"} | op_in(path.name) | defaults
        else:
            delimiter, rows = _table(lines, [name for name in _NEEDED if name not in defaults])
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8; save it as CSV UTF-8") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None
    if not rows:
        raise ValueError(f"{path} has no measurements")

    numeric = *NUMERIC, *KERNEL_NUMBERS
    columns = {name: [row.get(name, "").lower() for row in rows.values()] for name in numeric}
    numbers, measurements = Numbers(columns, delimiter), []
    for line, cells in rows.items():
        row = TableRow(defaults | {name: x for name, x in cells.items() if x}, numbers, machine)
        try:
            measurements.append(row.measurement(str(path), algorithms or {}))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
    return measurements


def _table(lines: list[str], needed: list[str]) -> tuple[str, dict[int, Cells]]:
    """Return the delimiter, and the non-empty rows, keyed by the number of their last line."""
    # Skip the lines above the header, such as a title or Excel's "sep=" line.
    headings = (n for n, line in enumerate(lines) if _TIME_COLUMN.search(line) and line[0] != "#")
    if (above := next(headings, None)) is None:
        raise ValueError(
            "no line is a header with time_us, or one of hccl_test or nccl-tests; "
            f"the columns are {', '.join(COLUMNS)}"
        )
    delimiter = max(",;\t", key=lines[above].count)
    table = csv.reader(lines[above:], delimiter=delimiter, skipinitialspace=True, strict=True)
    names = [name.strip().lower() for name in next(table)]
    header = _checked([name.replace(" ", "_") for name in names], needed)
    rows: dict[int, Cells] = {}
    for row in table:
        cells, line = [cell.strip() for cell in row], above + table.line_num
        if any(cells) and not cells[0].startswith("#") and [x.lower() for x in cells] != names:
            if any(cells[len(header) :]) or len(cells) <= max(map(header.index, needed)):
                raise ValueError(
                    f"line {line} has {len(cells)} fields, and the header {len(header)}"
                )
            rows[line] = dict(zip(header, cells, strict=False))
    return delimiter, rows


def _checked(header: list[str], needed: list[str]) -> list[str]:
    for name in COLUMNS:
        if header.count(name) > 1:
            raise ValueError(f"the header has the column {name} twice")
        if name in needed and name not in header:
            raise ValueError(
                f"the header has no column {name}; the columns are {', '.join(COLUMNS)}"
            )
    return header
