"""Reads the kernels and the collectives that the vendor's profiler has timed."""

from __future__ import annotations

import csv
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from mc2emu._arguments import number_above, whole_number
from mc2emu._limits import check_size, file_size
from mc2emu.calibration._measurement import Measurement
from mc2emu.calibration._numbers import Numbers
from mc2emu.calibration._table_row import TableRow
from mc2emu.calls import _profiled as names
from mc2emu.calls._kernels import CAUSAL_MASK, Shaped, vector_sizes
from mc2emu.calls._vector_kernels import is_listed
from mc2emu.machines._machine import Machine
from mc2emu.timing._kernels import kernel_call

_Kernel = tuple[str, dict[str, Any]]
_LINKS = "HCCS", "PCIE", "SIO", "RDMA"  # the file's SDMA is the sum of the first three
# These skip the rows that no expert has, which their shapes do not show.
_SPARSE = "moe_", "dequant_swiglu_quant"


def profile_files(path: Path) -> list[Path]:
    """List the profiler's tables at a path or in any folder below it. Other files have none."""
    wanted = names.KERNEL_TABLE, names.CALL_TABLE
    if not path.is_dir():
        is_table = path.name.startswith(Path(wanted[0]).stem) or path.suffix.lower() == ".json"
        return [path] * is_table
    if not (found := sorted(x for name in wanted for x in path.rglob(name))):
        raise ValueError(f"{path} is no profiler's folder: it has no {' and no '.join(wanted)}")
    return found


class Profile:
    """The calls of some tables. Those of the same sizes are one row, with their median time."""

    def __init__(self, paths: Sequence[Path], machine: Machine, ranks: int | None) -> None:
        self._machine, self._ranks = machine, ranks
        self.rows: list[Measurement] = []
        # The microseconds of what the tables do not describe.
        self.left_out = defaultdict[str, float](float)
        kernels, calls = defaultdict[Any, list[float]](list), defaultdict[Any, list[float]](list)
        for path in paths:
            file_size(path)
            is_json = path.suffix.lower() == ".json"
            try:
                has_shapes = is_json
                for key, us in self._calls(path) if is_json else _kernels(path):
                    (calls if is_json else kernels)[key].append(us)
                    has_shapes = has_shapes or bool(key[2])
                if not has_shapes:
                    raise ValueError(
                        "it has no kernel with shapes; profile with profiler_level Level1"
                    )
            except UnicodeError:
                raise ValueError(f"{path} is not UTF-8, as the profiler writes it") from None
            except (ValueError, TypeError, OverflowError, RecursionError, csv.Error) as error:
                raise ValueError(f"{path}: {error}") from None
        for (kind, *tensors), times in kernels.items():
            if (kernel := _kernel_of(kind, *tensors)) and median(times):
                call = kernel_call(kernel[0], machine, **kernel[1])
                self.rows.append(Measurement(call, median(times)))
            elif not kind.lower().startswith("hc"):  # the other file has the collectives
                self.left_out[kind] += sum(times)
        for (op, count, size), times in calls.items():
            cells = {"op": op, "ranks": count, "bytes": size, "time_us": f"{median(times):f}"}
            row = {name: str(x) for name, x in cells.items()} | {"dtype": "bfloat16"}
            self.rows.append(TableRow(row, Numbers({}, ","), machine).measurement("", {}))
        if paths and not self.rows:
            unused = ", ".join([*self.left_out][:8]) or "nothing"
            raise ValueError(f"{paths[0]} has no kernel or collective to fit to; it has {unused}")

    def _calls(self, path: Path) -> Iterator[tuple[tuple[str, int, int], float]]:
        try:
            steps = json.loads(path.read_bytes())
        except json.JSONDecodeError as error:
            raise ValueError(f"it is cut off, or is not JSON: {error}") from None
        try:
            named: Any = (x for step in steps.values() for x in step["collective"].items())
            calls = [_described(name, x, self._machine) for name, x in named if name[:5] != "Total"]
        except (KeyError, AttributeError, TypeError) as error:
            why = f"it has no {error}" if isinstance(error, KeyError) else "it has other fields"
            raise ValueError(f"it is not the profiler's {names.CALL_TABLE}: {why}") from None
        groups = {call.group: call.ranks for call in calls if call.ranks and call.group}
        for kind, group, ranks, sent, us, is_usable in calls:
            ranks = ranks or groups.get(group) or self._ranks or 0
            if is_usable and ranks > 1:
                yield (names.COLLECTIVE_TYPES[kind], ranks, ranks * round(sent / (ranks - 1))), us
            else:
                self.left_out[f"hcom_{kind}" + ", which needs --ranks" * is_usable] += us


class _ProfiledCall(NamedTuple):
    kind: str
    group: str
    ranks: int | None  # if its transfers show them
    sent: float  # by this rank in one phase
    us: float  # without its marked waits
    is_usable: bool


def _described(name: str, call: Mapping[str, Any], machine: Machine) -> _ProfiledCall:
    kind, times = name.removeprefix("hcom_").partition("_")[0], call[names.TIMES]
    used = {
        link: x for link in _LINKS if (x := call[names.LINKS].get(link)) and x["Transit Size(MB)"]
    }
    ms = times["Elapse Time(ms)"] - times["Wait Time(ms)"]
    moving, phases = sum(x["Transit Time(ms)"] for x in used.values()), 1 + (kind == "allReduce")
    # On a full mesh, all peers get the same transfers at the same time.
    counts = (int(x[0]) for link in used.values() for x in link["Size Distribution"].values())
    peers = math.gcd(*counts) / phases
    is_mesh = machine.topology == "mesh" and [*used] == ["HCCS"] and peers.is_integer()
    ranks = int(peers) + 1 if is_mesh and 0 < peers * ms < 2 * moving else None
    sent = 1e6 * sum(x["Transit Size(MB)"] for x in used.values()) / phases
    # A wait for a peer is not always marked as one. It cannot hide where the links were busy.
    is_usable = kind in names.COLLECTIVE_TYPES and 0 < ms <= 2 * moving
    return _ProfiledCall(kind, name.partition("@")[2], ranks, sent, 1000 * ms, is_usable)


def _kernels(path: Path) -> Iterator[tuple[tuple[Any, ...], float]]:
    """Yield each kernel's type, inputs and outputs, and its time."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        delimiter = max(",;\t", key=(first := file.readline()).count)
        table = csv.reader(chain([first], file), delimiter=delimiter, strict=True)
        header = [name.strip().lower() for name in next(table, [])]
        for name in names.TYPE, names.DURATION, *names.TENSORS:
            if name.lower() not in header:
                level = "; profile with profiler_level Level1" * (names.DURATION.lower() in header)
                raise ValueError(f"it has no column {name}, as a {names.KERNEL_TABLE} does{level}")
        columns = [header.index(x.lower()) for x in (names.TYPE, names.DURATION, *names.TENSORS)]
        try:
            for row in (row for row in table if any(map(str.strip, row))):
                if len(row) != len(header):
                    cut = "; the file is cut off" * (len(row) < len(header))
                    raise ValueError(f"it has {len(row)} fields, and the header {len(header)}{cut}")
                kind, time, *tensors = (row[at].strip() for at in columns)
                time = time.replace(",", ".") if delimiter == ";" else time
                us = float(time) and number_above(float(time), names.DURATION, 0, 1e12)
                yield (kind, _tensors(*tensors[:3]), _tensors(*tensors[3:])), us
        except (ValueError, csv.Error) as error:
            cut = "; the file is cut off" * ("end of data" in str(error))
            raise (
                error
                if isinstance(error, UnicodeError)
                else ValueError(f"line {table.line_num}: {error}{cut}")
            ) from None


def _tensors(shapes: str, dtypes: str, formats: str) -> tuple[Shaped, ...]:
    """Read the tensors that have a shape. Scalars and absent ones have none."""
    tensors = list[Shaped]()
    cells = (cell.strip('"').split(";") for cell in (shapes, dtypes, formats))
    for text, dtype, layout in zip(*cells, strict=False):
        if text not in ("", "N/A"):
            shape = [whole_number(int(x), "a length", 0) for x in text.split(",")]
            check_size(*shape)
            if layout == "FRACTAL_NZ" and len(shape) > 3:
                shape[-4:] = shape[-3] * shape[-2], shape[-4] * shape[-1]
            tensors.append((tuple(shape), names.dtype_named(dtype)))
    return tuple(tensors)


def _kernel_of(kind: str, inputs: Sequence[Shaped], outputs: Sequence[Shaped]) -> _Kernel | None:
    """Describe a kernel, if its tensors tell how much work it had."""
    if not outputs or not all(math.prod(shape) for shape, _ in outputs):
        return None
    if kind.startswith(("MatMul", names.QUANT_MATMUL)) and len(inputs) > 1:
        ((a, a_dtype), (b, b_dtype)), (out, dtype) = inputs[:2], outputs[0]
        m, n = math.prod(out[:-1]), out[-1]
        # The profile does not say which operand is transposed. A square weight probably is.
        sizes = {"m": m, "k": math.prod(a) // m, "n": n, "transpose_b": b[0] == n}
        types = {"dtype": a_dtype, "b_dtype": b_dtype, "out_dtype": dtype}
        return ("matmul", sizes | types) if len(b) == 2 and sizes["k"] else None
    if kind.removesuffix("Grad") == names.TRAINING_ATTENTION and len(inputs) > 2:
        return _attention(inputs, outputs, kind != names.TRAINING_ATTENTION)
    if is_listed(kernel := names.kernel_of_type(kind)) and not kernel.startswith(_SPARSE):
        return "vector", vector_sizes(kernel, () if kind.endswith("Like") else inputs, outputs)
    return None


def _attention(inputs: Sequence[Shaped], outputs: Sequence[Shaped], back: bool) -> _Kernel | None:
    """Describe self-attention. The rows' maxima are (batch, heads, rows, 8) in every layout."""
    (query, dtype), (key, _), (value, _), *others = (*inputs, *outputs)
    maxima = (x for x, kind in others if kind == "float32" and len(x) == 4 and x[-1] == 8)
    batch, heads, rows, _ = next(maxima, (0, 0, 0, 0))
    if not batch * heads * rows or rows not in key:
        return None
    head_dim = math.prod(query) // (batch * heads * rows)
    if not (kv_heads := math.prod(key) // (batch * rows * max(head_dim, 1))) or not head_dim:
        return None
    return "attention", {
        "sequences": ((batch, rows, rows),),
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "value_dim": math.prod(value) // (batch * rows * kv_heads),
        "dtype": dtype,
        "causal": any(shape == CAUSAL_MASK for shape, _ in others),
        "backward": back,
        "shares_cache": False,
    }
