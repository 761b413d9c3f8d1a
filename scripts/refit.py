"""Fit the built-in machines to the published measurements, and redraw the manual's figure.

python scripts/refit.py DATA_FOLDER

docs/accuracy.md lists the tables that the folder must hold. In the machines' files, a constant
with the comment "fitted to TABLE; starts at X" is fitted anew from X, so a second run changes
nothing. It prints the errors by table, by kind of kernel and by size.
"""

import re
import sys
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tomlkit
from kernel_tables import TABLES, read_kernels
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from step_table import fit_steps

from mc2emu._operators import COLLECTIVES, ROUTED
from mc2emu.calibration._calibrate import FOLDS, Calibration, calibrate
from mc2emu.calibration._measurement import Measurement
from mc2emu.calibration._tables import read_timings
from mc2emu.cli.figures._style import drawing, log_ticks
from mc2emu.machines._files import BUILTIN_MACHINES, _builtin, parse_machine
from mc2emu.machines._machine import Machine, constants_of
from mc2emu.machines._toml_scopes import measured_table
from mc2emu.timing._kernels import kernel_call

# Each fit builds on those before it. Its constants are marked with its first table. One with no
# constants only measures the error.
FITS = [
    ("atlas-a2", "a2_hccl_sweep"),
    ("atlas-a2", "a2_all_gather_matmul"),
    ("ascend-910b2", "910b2_fused"),
    ("ascend-910b2", "matmul_bf16"),
    ("atlas-a3-aiv", "a3_hccl_sweep", "a3_hccl"),
    ("atlas-a3", "a3_all_gather_matmul"),
    ("atlas-a3", "matmul_bf16"),
    ("ascend-950dt", "950dt_fused"),
    ("ascend-950dt", "950dt_quant"),
    ("atlas-a2", "moe_more", "moe_hierarchy"),
    ("atlas-a3", "moe", "moe_more"),
    ("ascend-950", "moe"),
    ("ascend-950dt", "moe_more"),
    ("ascend-910b2", "operators", "910b_mla_decode"),
    ("ascend-910b4", "matmul_in_models"),
    ("ascend-910b4", "910b4_training_kernels"),
    ("atlas-a3", "a3_attention_prefill", "a3_attention_decode"),
    ("atlas-a3", "a3_vector_in_models"),
    ("atlas-a3", "matmul_in_models"),
    ("atlas-a3", "a3_matmul_int8"),
    ("atlas-a3", "a3_moe_ffn"),
    ("ascend-950", "operators"),
    ("ascend-950dt", "matmul_in_models"),
]
FIGURE = Path(__file__).parents[1] / "docs" / "figures" / "accuracy.png"
SIZES = {"to 64 KiB": 1 << 16, "to 1 MiB": 1 << 20, "to 16 MiB": 1 << 24, "to 256 MiB": 1 << 28}
MARKED = re.compile(r"(\w+) = \S+ +(# fitted to (\w+); starts at (\S+))")
MEASURED = "\n# What the measurements cover, with the errors on rows that the fit did not see.\n"


class Result(NamedTuple):
    """One row's relative errors."""

    label: str
    row: Measurement
    fitted: float
    left_out: float


def files_of(name: str) -> list[Path]:
    """Return a machine's file, and its base's."""
    base = tomllib.loads(BUILTIN_MACHINES[name].read_text()).get("base")
    return [BUILTIN_MACHINES[each] for each in (name, base) if each]


def marked_lines(path: Path) -> Iterator[tuple[str, str, re.Match[str] | None]]:
    """Yield each line, with the name and the mark of its constant if it is a fitted one."""
    section = ""
    for line in path.read_text().partition(MEASURED)[0].splitlines():
        section = f"{line.strip('[]')}." if line.startswith("[") else section
        mark = MARKED.fullmatch(line)
        yield line, section + mark[1] if mark else "", mark


def write(path: Path, values: dict[str, float] | None) -> None:
    """Set some fitted constants of a file, or with None reset all to their starting values."""
    lines = []
    for line, name, mark in marked_lines(path):
        if mark and (values is None or name in values):
            value = mark[4] if values is None else f"{values[name]:g}"
            line = f"{f'{mark[1]} = {value}':30} {mark[2]}"
        lines.append(line)
    path.write_text("\n".join(lines) + "\n")


def path_of(folder: Path, table: str) -> Path:
    """Return where a table is."""
    return (folder / "compute" if table in TABLES else folder) / f"{table}.csv"


def current(name: str) -> Machine:
    """Read a machine as its files are now."""
    _builtin.cache_clear()
    return parse_machine(name)


def rows_for(machine: Machine, path: Path) -> list[Measurement]:
    """Read a machine's rows. A table for several machines names them in its first column."""
    if path.stem in TABLES:
        own = (row for row in read_kernels(path) if row.machine == machine.name)
        bound = (([kernel_call(op, machine, **x) for op, x in row.kernels], row) for row in own)
        return [Measurement(x[0], row.time_us, others=tuple(x[1:])) for x, row in bound]
    # Where the vendor's cut is not known, the planner's is used.
    rows = read_timings(path, machine, {"tile_m": "vendor"})
    names = [line.partition(",")[0] for line in path.read_text().splitlines()[1:]]
    if len(set(names) & BUILTIN_MACHINES.keys()) < 2:
        return rows
    return [row for row, name in zip(rows, names, strict=True) if name == machine.name]


def fit(name: str, paths: list[Path]) -> tuple[Calibration, list[Result]]:
    """Fit and write the constants that are marked with the first table."""
    start = current(name)
    tables = [rows_for(start, path) for path in paths]
    marked = {
        file: [key for _, key, mark in marked_lines(file) if mark and mark[3] == paths[0].stem]
        for file in files_of(name)
    }
    rows = [row for table in tables for row in table]
    only = [key for keys in marked.values() for key in keys]
    done = calibrate(rows, start, only=only, folds=min(FOLDS, len({row.shape for row in rows})))
    for file, keys in marked.items():
        write(file, {key: constants_of(done.machine)[key] for key in keys})
    for table, us in done.host_us.items():
        print(f"The host constant of {Path(table).name} is {us:.0f} us.")
    sources = [path.stem for path, own in zip(paths, tables, strict=True) for _ in own]
    labels = [
        f"{name}, {source}" + ("" if row.graph.collectives else f", {row.op}")
        for source, row in zip(sources, rows, strict=True)
    ]
    assert done.left_out is not None
    return done, list(map(Result, labels, rows, done.after, done.left_out))


def percentiles(errors: list[float]) -> str:
    """Format the median and the 90th percentile."""
    return "{:.1%} / {:.1%}".format(*np.percentile(np.abs(errors), [50, 90])) if errors else ""


def size_class(row: Measurement) -> str | None:
    """Name the range that a collective's size is in."""
    if row.op not in COLLECTIVES or row.host_clock:
        return None
    size = int(row.call.facts.facts["bytes"])
    return next((name for name, most in SIZES.items() if size <= most), "larger")


def family(result: Result) -> str | None:
    """Name the total over several tables that a row counts towards."""
    if (op := result.row.op) in ROUTED:
        return None if result.label.endswith("moe") else "All of moe_more and moe_hierarchy"
    if "matmul_in_models" in result.label:
        return "All matmuls inside models"
    return f"All of {op}" if op in ("attention", "grouped_matmul", "vector") else None


def grouped(results: list[Result], key: Callable[[Result], str | None]) -> dict[str, list[Result]]:
    """Group the results that have a key."""
    return {
        name: [x for x in results if key(x) == name]
        for name in dict.fromkeys(map(key, results))
        if name
    }


def report(results: list[Result]) -> None:
    """Print the tables, and draw the figure."""
    sets = grouped(results, lambda x: x.label)
    print("\n| Machine and table | Rows | Left out of the fit | In the fit |\n|---|--:|--:|--:|")
    operators = [x for x in results if x.row.graph.collectives]
    totals = {"All that communicate": operators} | grouped(results, family)
    for label, own in (sets | totals).items():
        errors = (percentiles([getattr(x, kind) for x in own]) for kind in ("left_out", "fitted"))
        print(f"| {label} | {len(own)} | {' | '.join(errors)} |")
    print("\n| Collectives | Atlas A2 | Atlas A3 |\n|---|--:|--:|")
    for size in *SIZES, "larger":
        cells = (
            percentiles(
                [x.left_out for x in results if chip in x.label and size_class(x.row) == size]
            )
            for chip in ("atlas-a2", "atlas-a3")
        )
        print(f"| {size} | {' | '.join(cells)} |")

    with drawing(FIGURE) as figure:
        draw(figure, grouped(results, lambda x: "MoE" if x.row.op in ROUTED else x.label))


def draw(figure: Figure, sets: dict[str, list[Result]]) -> None:
    """Draw predicted against measured time."""
    figure.set_size_inches(9.5, 6)
    axes = figure.subplots()
    axes.set_prop_cycle(color=[name for name in TABLEAU_COLORS if name != "tab:gray"] + ["black"])
    ends = np.array([1, 1e6])
    axes.fill_between(ends, ends / 1.25, ends * 1.25, color="0.9", label="within a factor of 1.25")
    for label, own in sets.items():
        measured, errors = np.array([(x.row.time_us, x.left_out) for x in own]).T
        alone = not own[0].row.graph.collectives
        style = {"color": "0.55", "ms": 2, "zorder": 1} if alone else {"ms": 4}
        axes.loglog(measured, measured * (1 + errors), ".", label=None if alone else label, **style)
    axes.plot([], [], ".", color="0.55", ms=2, label="kernels of one device")
    axes.set(xlabel="measured time (µs)", ylabel="predicted by a fit without that shape (µs)")
    axes.set(xlim=ends, ylim=ends)
    log_ticks(axes.xaxis)
    log_ticks(axes.yaxis)
    figure.legend(loc="outside right center", markerscale=2)


def main(folder: Path) -> None:
    """Refit all machines."""
    fits = [(name, [path_of(folder, table) for table in tables]) for name, *tables in FITS]
    needed = [*(path for _, paths in fits for path in paths), folder / "steps.csv"]
    if missing := [path for path in needed if not path.is_file()]:
        sys.exit(f"refit.py: {missing[0]} is missing")
    saved = {path: path.read_text() for path in BUILTIN_MACHINES.values()}
    try:
        for path in saved:
            write(path, None)
        done = [(name, *fit(name, paths)) for name, paths in fits]
        steps = fit_steps(folder)
        for path in saved:
            write(path, steps)
    except BaseException:
        for path, text in saved.items():
            path.write_text(text)
        raise
    # A machine in AIV mode has the measurements of its base.
    for name, path in BUILTIN_MACHINES.items():
        if scopes := [
            s
            for own, each, _ in done
            if own.removesuffix("-aiv") == name
            for s in each.machine.measured
        ]:
            table = tomlkit.dumps({"measured": measured_table(scopes)})
            path.write_text(path.read_text() + MEASURED + table)
    report([result for *_, results in done for result in results])


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
