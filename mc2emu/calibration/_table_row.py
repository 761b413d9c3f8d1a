"""Turns a row of a table of measured times into the call that was timed."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mc2emu._arguments import one_of
from mc2emu._limits import rank_count
from mc2emu._operators import OPERATORS
from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.algorithms._builtin import AUTO
from mc2emu.calibration._kernel_row import KERNEL_SIZES
from mc2emu.calibration._measurement import Measurement
from mc2emu.calibration._numbers import Numbers
from mc2emu.calls._call import Operator
from mc2emu.calls._workload import VENDOR, Workload
from mc2emu.formats._dtypes import parse_dtype
from mc2emu.formats._format import Format, parse_encoding
from mc2emu.formats._layout import ceil_div, element_size
from mc2emu.machines._machine import Machine
from mc2emu.machines._target import target_of
from mc2emu.machines.cutter._cut import UnknownCutError
from mc2emu.timing._kernels import kernel_call

_OPTIONS = "out_dtype", "partial_format", "gather_format", "comm_mode"
# The columns of sizes, and their names in a workload.
_SIZES = {name: name for name in ("m", "k", "n", "tokens", "hidden", "experts")} | {"topk": "top_k"}
NUMERIC = "time_us", "ranks", "servers", "server_ranks", "bytes", "group", "tile_m", *_SIZES
COLUMNS = ("op", "dtype", "algorithm", "format", *_OPTIONS, "trans_b", "clock", *NUMERIC)
_NO, _YES = ("0", "0.0", "false"), ("1", "1.0", "true")
_CLOCKS = "host", "device"  # a number in that column is a frequency, and is ignored


class TableRow:
    """The non-empty cells of one row, and the machine that they are read for."""

    def __init__(self, cells: Mapping[str, str], numbers: Numbers, machine: Machine) -> None:
        self._cells = {name: cell.lower() for name, cell in cells.items()}
        self._algorithm = cells.get("algorithm", AUTO)
        self._numbers, self._machine = numbers, machine

    def measurement(self, file: str, algorithms: Mapping[str, str | Algorithm]) -> Measurement:
        """Build the row's Measurement. `algorithms` has the user's own by name."""
        cells = self._cells
        time_us = self._numbers.read(cells.get("time_us", ""), "time_us")
        op = one_of(self._text("op").replace("-", "_"), "op", [*OPERATORS, *KERNEL_SIZES])
        if (clock := cells.get("clock", "device")) not in _CLOCKS and not clock[0].isdigit():
            raise ValueError(f"clock must be {' or '.join(_CLOCKS)}, got {clock!r}")
        host_clock = file if clock == "host" else None
        if op in KERNEL_SIZES:
            dtype = str(parse_dtype(text := self._text("dtype")) or text)
            sizes = KERNEL_SIZES[op](cells | {"dtype": dtype}, self._count, self._flag)
            call = kernel_call(op, self._machine, dtype=dtype, **sizes)
            return Measurement(call, time_us, host_clock=host_clock)
        operator = OPERATORS[op]
        if ".py" in self._algorithm and self._algorithm not in algorithms:
            raise ValueError(
                f"algorithm {self._algorithm!r} names a Python file, and a table runs no code; "
                "if you trust the file, load it with --algorithm"
            )
        ranks = operator.ranks or rank_count(self._count("ranks"))
        target = target_of(self._machine, None if ranks == 1 else self._places(ranks))
        options: dict[str, Any] = {name: cells[name] for name in _OPTIONS if name in cells}
        options["algorithm"] = algorithms.get(self._algorithm, self._algorithm)
        if "server_ranks" in cells.keys() & operator.options:
            options["server_ranks"] = self._count("server_ranks")
        workload = operator.workload.of(operator, ranks, self._sizes(operator, ranks, options))
        options |= {"comm_format": self._format(workload), "transpose_b": self._flag("trans_b")}
        call, planned = workload.call(options, target), "tile_m" in operator.options
        if planned and (tile_m := cells.get("tile_m")):
            with suppress(UnknownCutError):
                options["tile_m"] = VENDOR if tile_m == VENDOR else self._count("tile_m")
                call, planned = workload.call(options, target), False
        call.agreed()
        return Measurement(call, time_us, planned, host_clock)

    def _text(self, name: str) -> str:
        if name not in self._cells:
            raise ValueError(f"the row has no {name}; add that column or give --{name}")
        return self._cells[name]

    def _count(self, name: str) -> int:
        text = self._text(name) if name == "ranks" else self._cells.get(name, "")
        return int(self._numbers.read(text, name, whole=True))

    def _places(self, ranks: int) -> list[int] | None:
        """Spread the ranks evenly over the row's servers, if they would fit on fewer."""
        size = self._machine.ranks_per_server
        servers = self._count("servers") if "servers" in self._cells else 1
        if servers > ranks:
            raise ValueError(f"servers must be at most the {ranks} ranks, got {servers}")
        if servers <= ceil_div(ranks, size):
            return None
        each = ceil_div(ranks, servers)
        return [rank // each * size + rank % each for rank in range(ranks)]

    def _format(self, workload: Workload) -> Any:
        """Read the payload's format. For MoE, int8 means the operator's own."""
        if (name := self._cells.get("format", "plain")) == "plain":
            return None
        format = workload.comm_format(workload.npu_int8 if name == "int8" else name)
        grouped = isinstance(format, Format) and "group" in self._cells
        return replace(format, group=self._count("group")) if grouped else format

    def _flag(self, name: str) -> bool | None:
        if (text := self._cells.get(name)) not in (None, *_NO, *_YES):
            raise ValueError(f"{name} must be 0 or 1, got {text!r}")
        return None if text is None else text in _YES

    def _sizes(self, operator: Operator, ranks: int, options: dict[str, Any]) -> dict[str, Any]:
        """Read the sizes that an operator takes. A router is uniform."""
        takes, dtype = operator.workload.usual.keys(), self._text("dtype")
        if "shape" in takes:
            return self._tensor(operator, ranks, options)
        columns = {key: name for key, name in _SIZES.items() if name in takes}
        needed = {"m", "k", "n"} if "m" in takes else {"tokens", "hidden", "topk"}
        if "m" not in takes and (missing := needed - self._cells.keys()):
            raise ValueError(f"a row of {operator.name} needs a value in the column {min(missing)}")
        present = (key for key in columns if key in self._cells or key in needed)
        return {columns[key]: self._count(key) for key in present} | {"dtype": dtype}

    def _tensor(self, operator: Operator, ranks: int, options: dict[str, Any]) -> dict[str, Any]:
        """Find a collective's shape from its bytes. Its dtype may be a format."""
        kind, contract = parse_encoding(self._text("dtype"), "dtype"), operator.contract
        elements = math.ceil(self._count("bytes") / element_size(kind))
        width = self._count("hidden") if "hidden" in self._cells else None
        shape = (ceil_div(elements, width), width) if width else (elements,)
        if contract.moves_rows:
            shape = len(contract.holdings(0, ranks)[0]), ceil_div(elements, ranks)
        out = kind if contract.reduces else options.pop("out_dtype", kind)
        if parse_encoding(out, "out_dtype") != kind:
            raise ValueError(
                f"out_dtype must be empty or equal to dtype ({kind}) for {operator.name}, "
                f"got {out!r}"
            )
        return {"shape": shape, "dtype": kind}
