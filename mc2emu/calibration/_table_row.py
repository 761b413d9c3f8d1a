"""Turns a row of a table of measured times into the call that was timed."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mc2emu._limits import check_size, rank_count
from mc2emu._operators import COLLECTIVES, METHODS, ROUTED, AnyCall, bind_fused, work_of
from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.algorithms._builtin import AUTO, is_auto
from mc2emu.calibration._measurement import BareMatmul, Measurement
from mc2emu.calibration._numbers import Numbers
from mc2emu.collectives._collective import Collective
from mc2emu.formats._dtypes import DType, plain_dtype
from mc2emu.formats._format import Encoding, Format, parse_encoding
from mc2emu.formats._layout import ceil_div, element_size
from mc2emu.fused._call import VENDOR, Fused
from mc2emu.machines._auto import fused_algorithm, with_places
from mc2emu.machines._chips import chip_of
from mc2emu.machines._device import fused_on, knows_cut, sampled_call
from mc2emu.machines._machine import Machine
from mc2emu.moe._call import Routed
from mc2emu.moe._workload import workload
from mc2emu.npu._operands import operand_kind
from mc2emu.timing._cube_time import product_of
from mc2emu.timing._plan import check_predictable
from mc2emu.timing._predict import collective_of

_OPTIONS = "out_dtype", "partial_format", "gather_format", "comm_mode"
_ROUTER = {"tokens": "tokens", "topk": "top_k", "experts": "experts"}
NUMERIC = (
    "time_us",
    "ranks",
    "servers",
    "bytes",
    "hidden",
    "group",
    "m",
    "k",
    "n",
    "tile_m",
    *_ROUTER,
)
COLUMNS = ("op", "dtype", "algorithm", "format", *_OPTIONS, "trans_b", "clock", *NUMERIC)
_BOOLEANS = {
    None: None,
    "0": False,
    "0.0": False,
    "false": False,
    "1": True,
    "1.0": True,
    "true": True,
}
_CLOCKS = "host", "device"  # a number in that column is a frequency, and is ignored
_ALL_OPS = ("matmul", *METHODS)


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
        if (op := self._text("op").replace("-", "_")) not in _ALL_OPS:
            raise ValueError(f"op must be one of {', '.join(_ALL_OPS)}, got {cells['op']!r}")
        if (clock := cells.get("clock", "device")) not in _CLOCKS and not clock[0].isdigit():
            raise ValueError(f"clock must be {' or '.join(_CLOCKS)}, got {clock!r}")
        host_clock = file if clock == "host" else None
        if op not in METHODS:
            return Measurement(op, self._matmul(), time_us, host_clock=host_clock)

        ranks = rank_count(self._count("ranks"))
        machine = with_places(self._machine, self._places(ranks))
        options: dict[str, Any] = {name: cells[name] for name in _OPTIONS if name in cells}
        if ".py" in self._algorithm and self._algorithm not in algorithms:
            raise ValueError(
                f"algorithm {self._algorithm!r} names a Python file, and a table runs no code; "
                "if you trust the file, load it with --algorithm"
            )
        options["algorithm"] = algorithms.get(self._algorithm, self._algorithm)
        call: AnyCall
        if op in COLLECTIVES:
            (call, source), tiled = self._collective(op, ranks, machine, options), False
        elif op in ROUTED:
            call, source, tiled = self._routed(op, ranks, options), None, False
        else:
            (call, tiled), source = self._fused(op, ranks, machine, options), None
        return Measurement(op, call, time_us, source, tiled, machine.places, host_clock)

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

    def _format(self) -> Encoding | None:
        if "format" not in self._cells or self._cells["format"] == "plain":
            return None
        format = parse_encoding(self._cells["format"], "format")
        if isinstance(format, Format) and "group" in self._cells:
            return replace(format, group=self._count("group"))
        return format

    def _transposed(self) -> bool | None:
        if (text := self._cells.get("trans_b")) not in _BOOLEANS:
            raise ValueError(f"trans_b must be 0 or 1, got {text!r}")
        return _BOOLEANS[text]

    def _collective(
        self, op: str, ranks: int, machine: Machine, options: dict[str, Any]
    ) -> tuple[Collective, DType | None]:
        """Return the call, and what its payload is quantized from, unless `dtype` is quantized."""
        kind, contract = parse_encoding(self._text("dtype"), "dtype"), COLLECTIVES[op].contract
        elements = math.ceil(self._count("bytes") / element_size(kind))
        width = self._count("hidden") if "hidden" in self._cells else None
        shape = (ceil_div(elements, width), width) if width else (elements,)
        if not contract.reduces:
            shape = len(contract.holdings(0, ranks)[0]), ceil_div(elements, ranks)
            if (
                "out_dtype" in options
                and parse_encoding(options.pop("out_dtype"), "out_dtype") != kind
            ):
                raise ValueError(
                    f"out_dtype must be empty or equal to dtype ({kind}) for {op}, "
                    f"got {self._cells['out_dtype']!r}"
                )
        payload = kind if (format := self._format()) is None else format
        call = collective_of(op, shape, payload, ranks, machine, **options)
        return call, None if isinstance(kind, Format) else plain_dtype(kind, "dtype")

    def _routed(self, op: str, ranks: int, options: dict[str, Any]) -> Routed:
        """Build a MoE call with a uniform router. The format "int8" means the NPU's own int8."""
        if missing := {"tokens", "hidden", "topk"} - self._cells.keys():
            raise ValueError(f"a row of {op} needs a value in the column {min(missing)}")
        columns = _ROUTER | {"hidden": "hidden", "n": "n"}
        sizes: dict[str, Any] = {
            name: self._count(key) for key, name in columns.items() if key in self._cells
        }
        load = workload(ranks, dtype=self._text("dtype"), **sizes)
        if is_auto(options["algorithm"]):
            del options["algorithm"]
        format = self._cells.get("format", "plain")
        names = {"plain": None, "int8": work_of(op).npu_int8}
        return sampled_call(None, op, load, options | {"comm_format": names.get(format, format)})

    def _matmul(self) -> BareMatmul:
        m, k, n = map(self._count, "mkn")
        check_size(max(m, n), max(min(m, n), k))
        a = operand_kind(self._text("dtype"), "dtype")
        out = operand_kind(self._cells.get("out_dtype", "bfloat16"), "out_dtype")
        return BareMatmul(m, product_of(k, n, a, a, out, self._transposed() or False))

    def _fused(
        self, op: str, ranks: int, machine: Machine, options: dict[str, Any]
    ) -> tuple[Fused, bool]:
        """Return the call, and whether its turns are known."""
        m, k, n = map(self._count, "mkn")
        a, tile_m = operand_kind(self._text("dtype"), "dtype"), self._cells.get("tile_m")
        options |= {"comm_format": self._format(), "transpose_b": self._transposed()}
        options["tile_m"] = None if tile_m in (None, VENDOR) else self._count("tile_m")
        given = op, ranks, (m, k, n), (a, a), options
        if is_auto(options["algorithm"]):
            options["algorithm"] = fused_algorithm(machine, *given)
        check_predictable(call := bind_fused(*given))
        if tile_m == VENDOR and chip_of(machine) and knows_cut(call, machine):
            options["tile_m"] = VENDOR
            call = fused_on(machine, *given)
        return call, options["tile_m"] is not None
