"""mc2emu compare"""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from mc2emu._arguments import parse_int
from mc2emu._plugins import load_algorithm, load_format
from mc2emu.calls._workload import FORMATS, VENDOR
from mc2emu.cli._comparison_table import as_text
from mc2emu.cli._flags import (
    check_no_overwrite,
    parse_counts,
    parse_formats,
    parse_op,
    parse_shape,
    split_lists,
    writable,
)
from mc2emu.cli._output import as_csv, emit, print_json, progress
from mc2emu.cli.commands._options import EXPERT_IDS_HELP, JSON, MACHINE, SKEW_HELP, panels
from mc2emu.cli.figures._comparison import SWEPT, draw_curves, draw_tradeoff
from mc2emu.cli.figures._style import drawing, target
from mc2emu.files._atomic import write_atomically
from mc2emu.study._input_errors import as_input_error
from mc2emu.study.compare._compare import Comparison
from mc2emu.study.compare._grid import COMPARED
from mc2emu.study.compare._schemes import SCHEME_OPTIONS

_sizes, _moe, _choices, _data, _output = panels(
    "Problem sizes: each a number or a list", "MoE", "Choices", "Data", "Output"
)


def compare(
    context: typer.Context,
    op: Annotated[str, typer.Argument(metavar="OP", help=", ".join(COMPARED))],
    m: str | None = _sizes(None, "Rows on each rank (4096), as in 1,32,8192."),
    k: str | None = _sizes(None, "Columns of a fused operator's a (1024)."),
    n: str | None = _sizes(None, "Columns of the tensor, or of b (4096); an expert's width (256)."),
    ranks: str | None = _sizes(None, "Number of ranks; by default that of the data, or 8."),
    shape: str | None = _sizes(None, "One tensor shape, in place of --m and --n."),
    tokens: str | None = _moe(None, "Tokens on each rank (128): a number or a list."),
    hidden: int | None = _moe(None, "Hidden size (7168).", min=1),
    experts: int | None = _moe(None, "Experts on all ranks together (256).", min=1),
    top_k: int | None = _moe(None, "Experts for each token (8).", min=1),
    skew: float | None = _moe(None, SKEW_HELP),
    expert_ids: str | None = _moe(None, EXPERT_IDS_HELP),
    machine: str | None = MACHINE,
    algorithms: list[str] | None = _choices(
        None,
        "Names, auto, file.xml or file.py:name. By default MC2's algorithms, the machine's own, "
        "and across servers some of two levels.",
        "--algorithms",
        "--algorithm",
    ),
    formats: list[str] | None = _choices(
        None,
        f"Names or file.py:name; by default --dtype, {', '.join(FORMATS)}.",
        "--formats",
        "--format",
    ),
    schemes: list[str] | None = _choices(
        None,
        "A named set of options, such as 'ring: algorithm=doublering format=int8'. Repeatable.",
        "--scheme",
    ),
    baseline: str | None = _choices(
        None, "A scheme's name, or options such as format=int8; by default what the machine runs."
    ),
    min_sqnr_db: float | None = _choices(
        None, "Error budget: name the fastest scheme whose median row has this SQNR, in dB."
    ),
    tile_m: str | None = _choices(
        None, "More tilings to try: rows in a turn, as in 256,1024,vendor."
    ),
    partial_format: str | None = _choices(
        None, "Format of partial sums for the quantized formats, or one for each level."
    ),
    gather_format: str | None = _choices(
        None, "Format of the all-gather phase for the quantized formats; `same` keeps each one."
    ),
    scale_rule: str = _choices("floor", "Rounding of scales other than float32: floor or ceil."),
    dtype: str | None = _data(None, "Type of the tensor or the operands (bfloat16)."),
    input: str | None = _data(None, "A file of what each rank sends, laid out as for `run`."),
    a: str | None = _data(None, "A file of each rank's a, laid out as for --input."),
    b: str | None = _data(None, "A file of each rank's b, laid out as for --input."),
    error_rows: int = _data(256, "Rows to measure the error on.", min=1),
    seed: int = _data(
        0, "Seed of generated data, the sampled rows and stochastic rounding.", min=0
    ),
    csv: str | None = _output(None, "Write CSV; with no file, print it."),
    plot: str | None = _output(None, "Draw error against time: .png, .svg or .pdf."),
    curves: str | None = _output(
        None, "Draw time, speed-up and error against the size with the most values."
    ),
    as_json: bool = JSON,
) -> None:
    """Compare algorithms, formats and schemes: measured error, predicted time and speed-up.

    It needs no MPI. For a fused operator it also compares tilings, and the unfused pair. The
    operator `moe` stands for moe_dispatch and moe_combine; it assumes that HCCL_BUFFSIZE is large
    enough, and reports the least that works. Its algorithm `hierarchy` uses the machine's servers.

    Each combination of sizes gets its own table, with each format on each algorithm. Each row is
    the call that `run` makes with those flags. Time is predicted at full size. The error is
    measured on --error-rows rows (at most 65,536), for a fused operator against float32 products
    and before any norm. Files determine k and n, and --m may differ from theirs. A tiling changes
    only the time here; `run` gives the error of a chip's own cut.

    A scheme takes algorithm, format, wire_format, partial_format, gather_format, scale_rule,
    out_dtype, deterministic, comm_mode and tile_m, which is `planned` (the default), `default`,
    `vendor`, `unfused` or a number of rows. With schemes, the default algorithms and formats are
    left out, and the baseline has a row too.

    In a figure, colour is the format and the marker the algorithm; a hollow one is refused by the
    machine. A marker that would hide another is moved aside, with a thin line to its true place.
    Curves that coincide are one line of two colours.
    """
    with as_input_error():
        if csv == "-" and as_json:
            raise ValueError("--csv and --json cannot both be printed; give --csv a file")
        table = writable(None if csv == "-" else csv, "--csv", ".csv")
        plot_path, curves_path = target(plot), target(curves, "--curves")
        arguments: dict[str, Any] = {**context.params, "op": parse_op(op, COMPARED)}
        arguments |= {x: parse_counts(arguments[x], x) for x in ("m", "k", "n", "ranks", "tokens")}
        if tile_m is not None:
            rest, vendors = re.subn(rf"(?i)\s*\b{VENDOR}\b\s*,?", "", tile_m)
            heights = parse_counts(rest, "tile_m") if rest or not vendors else None
            arguments["tile_m"] = [*(heights or ()), *([VENDOR] if vendors else [])]
        arguments["shape"] = None if shape is None else parse_shape(shape)
        arguments["algorithms"] = [load_algorithm(x) for x in split_lists(algorithms)] or None
        arguments["formats"] = [load_format(x) for x in split_lists(formats)] or None
        arguments |= {x: parse_formats(arguments[x]) for x in ("partial_format", "gather_format")}
        arguments["schemes"] = _schemes(schemes) if schemes else None
        if baseline and "=" in baseline:
            arguments["baseline"] = _scheme_options(baseline, "--baseline")
        over = _swept(arguments) if curves else ""
        work = Comparison(arguments)
        check_no_overwrite([table, plot_path, curves_path], machine, input, a, b, expert_ids)
        with progress("Comparing", work.steps) as tick:
            rows = work.rows(tick)
        if table:
            write_atomically(
                table, lambda file: file.write(as_csv(rows).encode(errors="backslashreplace"))
            )
        if plot_path:
            with drawing(plot_path) as figure:
                draw_tradeoff(figure, rows)
        if curves_path:
            with drawing(curves_path) as figure:
                draw_curves(figure, rows, over)
    if as_json:
        print_json(rows)
    elif csv == "-":
        emit(as_csv(rows))
    else:
        emit(as_text(rows))


def _scheme_options(text: str, flag: str) -> dict[str, Any]:
    """Read options such as `algorithm=doublering format=int8`, separated by spaces or commas."""
    options, text = {}, re.sub(r"\s*=\s*", "=", text)
    keys = "|".join(name.replace("_", "[-_]") for name in SCHEME_OPTIONS)
    for item in filter(None, re.split(rf"[\s,]+(?=(?:{keys})=)|\s+(?=[\w-]+=)", text.strip())):
        name, equals, value = item.partition("=")
        if not equals or not value:
            raise ValueError(
                f"{flag} takes options as key=value, as in 'algorithm=doublering format=int8'; "
                f"got {item!r}"
            )
        if (name := name.replace("-", "_")) in options:
            raise ValueError(f"{flag} takes each option once, but {text.strip()!r} repeats {name}")
        options[name] = _value(name, value)
    return options


def _value(name: str, text: str) -> Any:
    if name == "algorithm":
        return load_algorithm(text)
    if name.endswith("format"):
        return parse_formats(text)
    return {"true": True, "false": False}.get(text.lower(), parse_int(text))


def _schemes(texts: Sequence[str]) -> dict[str, dict[str, Any]]:
    schemes = {}
    for text in texts:
        name, colon, options = text.partition(":")
        if not colon or "=" in name or not (name := name.strip()):
            raise ValueError(
                "--scheme must begin with a name and a colon, as in "
                f"'ring: algorithm=doublering format=int8'; got {text!r}"
            )
        if name in schemes:
            raise ValueError(f"--scheme gives the name {name!r} twice; each scheme needs its own")
        schemes[name] = _scheme_options(options, "--scheme")
    return schemes


def _swept(arguments: Mapping[str, Any]) -> str:
    """Choose the size that curves run over: the one with the most values."""
    counts = {name: len(set(arguments[name] or ())) for name in SWEPT}
    if max(counts.values()) < 2:
        raise ValueError("--curves needs a list of sizes, such as --m 8,64,512 or --ranks 2,4,8")
    return max(counts, key=counts.__getitem__)
