"""mc2emu compare"""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import typer

from mc2emu._limits import read_small
from mc2emu._operators import METHODS
from mc2emu.cli._flags import (
    check_apart,
    load_algorithm,
    parse_counts,
    parse_op,
    parse_shape,
    split_lists,
    writable,
)
from mc2emu.cli._notes import Footnotes
from mc2emu.cli._output import as_csv, emit, print_json, print_table, progress, visible
from mc2emu.cli.commands import _plots
from mc2emu.cli.commands._options import JsonFlag, MachineFlag, option
from mc2emu.files._atomic import write_whole
from mc2emu.study._blame import blaming_input
from mc2emu.study.compare._compare import Comparison, Row, problem_of
from mc2emu.study.compare._grid import FORMATS

_SIZES, _CHOICES, _DATA, _OUTPUT = "Problems: each a number or a list", "Choices", "Data", "Output"


def compare(
    op: Annotated[str, typer.Argument(metavar="OP", help=", ".join(METHODS))],
    m: Annotated[
        str | None, option(_SIZES, "One rank's rows (4096), as in 1,32,8192.", "--m")
    ] = None,
    k: Annotated[
        str | None, option(_SIZES, "Columns of a fused operator's a (1024).", "--k")
    ] = None,
    n: Annotated[
        str | None, option(_SIZES, "Columns of the tensor, or of b (4096).", "--n")
    ] = None,
    ranks: Annotated[
        str | None, option(_SIZES, "By default as many as the data has, or 8.")
    ] = None,
    shape: Annotated[str | None, option(_SIZES, "One shape, in place of --m and --n.")] = None,
    machine: MachineFlag = "atlas-a2",
    algorithms: Annotated[
        list[str] | None,
        option(_CHOICES, "Names or file.py:name; by default all.", "--algorithms", "--algorithm"),
    ] = None,
    formats: Annotated[
        list[str] | None,
        option(_CHOICES, f"By default --dtype, {', '.join(FORMATS)}.", "--formats", "--format"),
    ] = None,
    tile_m: Annotated[str | None, option(_CHOICES, "More tilings, as in 256,1024.")] = None,
    partial_format: Annotated[str | None, option(_CHOICES, "Of the quantized formats.")] = None,
    gather_format: Annotated[
        str | None, option(_CHOICES, "Likewise; `same` is each one's own.")
    ] = None,
    scale_rule: Annotated[str, option(_CHOICES, "For MX scales: floor or ceil.")] = "floor",
    dtype: Annotated[str | None, option(_DATA, "Of the tensor or the operands (bfloat16).")] = None,
    input: Annotated[
        str | None, option(_DATA, "What each rank sends, in a file as for `run`.")
    ] = None,
    a: Annotated[str | None, option(_DATA, "Each rank's a, likewise.", "--a")] = None,
    b: Annotated[str | None, option(_DATA, "Each rank's b.", "--b")] = None,
    error_rows: Annotated[int, option(_DATA, "Rows to measure the error on.", min=1)] = 256,
    seed: Annotated[int, option(_DATA, "Of generated data, and of the sample.", min=0)] = 0,
    csv: Annotated[str | None, option(_OUTPUT, "Write CSV; with no file, print it.")] = None,
    plot: Annotated[
        str | None, option(_OUTPUT, "Draw error against time: .png, .svg or .pdf.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare algorithms and formats: measured error, wire bytes and predicted time.

    It needs no MPI. For a fused operator it also compares tilings, and the unfused pair.
    """
    with blaming_input():
        if csv == "-" and as_json:
            raise ValueError("--csv and --json cannot both be printed; give --csv a file")
        table = writable(None if csv == "-" else csv, "--csv", ".csv")
        figure = _plots.target(plot)
        lists = {"m": m, "k": k, "n": n, "ranks": ranks, "tile_m": tile_m}
        given: dict[str, Any] = {name: parse_counts(text, name) for name, text in lists.items()}
        comparison = Comparison(
            parse_op(op, METHODS),
            **given,
            shape=None if shape is None else parse_shape(shape),
            algorithms=[load_algorithm(x, read_small) for x in split_lists(algorithms)] or None,
            formats=split_lists(formats) or None,
            machine=machine,
            dtype=dtype,
            input=input,
            a=a,
            b=b,
            partial_format=partial_format,
            gather_format=gather_format,
            scale_rule=scale_rule,
            error_rows=error_rows,
            seed=seed,
        )
        check_apart([table, figure], machine, input, a, b)
        with progress("Comparing", len(comparison.grid.all)) as tick:
            rows = comparison.rows(tick)
        if table:
            write_whole(
                table, lambda file: file.write(as_csv(rows).encode(errors="backslashreplace"))
            )
        if figure:
            _plots.save(figure, partial(_plots.draw_comparison, rows))
    if as_json:
        print_json(rows)
    elif csv == "-":
        emit(as_csv(rows))
    else:
        _print(rows)


def _print(rows: Sequence[Row]) -> None:
    notes = Footnotes()
    tiling = ["tiling"] * (rows[0]["tiling"] is not None)
    figures = ">predicted us", "bound", ">wire MB", ">median dB", ">worst dB", ">pays from m"
    for problem, rivals in itertools.groupby(rows, problem_of):
        emit(f"{visible(problem)}\n")
        print_table(
            ["", "algorithm", "format", *tiling, *figures, "notes"],
            [[*_cells(row), notes.marks(row)] for row in rivals],
        )
        emit("\n")
    emit("* Of the calls that the machine takes, no other is both faster and more precise.\n")
    emit("Times are predicted for the NPU. The dB are measured: the SQNR of the sample's rows.\n")
    emit("".join(f"{line}\n" for line in notes.lines()))


def _cells(row: Row) -> list[str]:
    tiling = [" ".join(filter(None, [row["tiling"], row["turns"]])).removesuffix(" rows")]
    decibels = (f"{row[key]:.1f}" for key in ("median_row_sqnr_db", "worst_row_sqnr_db"))
    return [
        "*" * row["pareto"],
        row["algorithm"],
        row["format"],
        *filter(None, tiling),
        f"{row['predicted_time_us']:,.1f}",
        row["bound"],
        f"{row['wire_bytes'] / 1e6:,.2f}",
        *("exact" if text == "inf" else text for text in decibels),
        f"{row['pays_from_m']:,}" if row["pays_from_m"] else "-",
    ]
