"""mc2emu calibrate"""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import typer

from mc2emu._plugins import load_algorithm
from mc2emu._version import __version__
from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.calibration import _calibrate
from mc2emu.calibration._calibrate import FOLDS, Calibration
from mc2emu.calibration._measurement import Measurement
from mc2emu.calibration._profile import Profile, profile_files
from mc2emu.calibration._tables import read_timings
from mc2emu.cli._flags import check_no_overwrite, writable
from mc2emu.cli._output import as_paragraphs, as_table, emit, print_json, progress
from mc2emu.cli.commands._options import JSON, MACHINES, flag, panels
from mc2emu.files._atomic import write_atomically
from mc2emu.files._rankfiles import path_of
from mc2emu.machines._files import as_toml, parse_machine
from mc2emu.machines._machine import constants_of
from mc2emu.study._input_errors import as_input_error

_STAGES = "before", "after", "left_out"
[_default] = panels("Defaults for rows that lack a column")


def calibrate(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...",
            help="A profiler's folder, the output of hccl_test or nccl-tests, or a CSV table with "
            "columns op, ranks, dtype, time_us, and bytes or m, k and n.",
        ),
    ],
    machine: str = flag("atlas-a2", f"The machine to start from: {MACHINES}."),
    output: str | None = flag(None, "Write the fitted machine, as .toml."),
    as_json: bool = JSON,
    op: str | None = _default(None, "The operator, such as all_reduce."),
    ranks: int | None = _default(None, "Number of NPUs.", min=1),
    dtype: str | None = _default(
        None, "The data type; float32 by default for a benchmark's output."
    ),
    algorithm: list[str] | None = _default(
        None,
        "A name or file.py:name; by default the machine's choice. Repeat it to load more "
        "algorithms, which rows can then name.",
    ),
    tile_m: str | None = _default(None, "Rows in a turn or `vendor`; by default the planner's."),
) -> None:
    """Fit a machine to times measured on hardware, starting from --machine.

    The output of hccl_test or nccl-tests is read as it was printed, several runs to a file if you
    like; from nccl-tests, the out-of-place time. hccl_test prints neither its collective, ranks nor
    dtype: paste its command above the table, or give --op, --ranks and --dtype. The file's name may
    give the collective too. A launcher's tags, timestamps and NCCL's log are skipped. A type other
    than the 16-bit floats counts as float32 of the same bytes. A run whose own check failed is
    refused, and so is one that reports cputime.

    A table is UTF-8, with commas, semicolons or tabs. A number such as 1.150 is read with the
    decimal mark that unambiguous numbers show, in its own column or else in another. With none, a
    point is the decimal mark, unless the table has semicolons and no ungrouped number such as 4096.
    A time that is still ambiguous is refused. Columns other than these are ignored:

    op, ranks, dtype, time_us: op is any operator, or matmul, grouped_matmul, attention or vector,
    which need no ranks. A collective's dtype is a format if its input was quantized already.

    bytes, hidden: A collective's size in dtype, as in `bench`, and the length of any rows.

    m, k, n, trans_b, tile_m: m is one rank's rows, and trans_b 1 if b is (n, k).

    tokens, hidden, topk, experts, server_ranks: An MoE operator's sizes, with a uniform router.
    There the format int8 is the operator's own. server_ranks selects the hierarchy.

    groups, b_dtype: For grouped_matmul, whose groups share the m rows evenly. b_dtype and out_dtype
    are dtype by default.

    batch, q_len, kv_len, heads, kv_heads, head_dim: For attention. Optional: value_dim, and as 0
    or 1, causal, backward and shares_cache (key and value are one tensor).

    kernel, read, written, elements, width: For vector: its name, such as add or rms_norm; the bytes
    that it reads and writes; and its largest operand's elements and last axis.

    algorithm, format, group, gather_format, partial_format, out_dtype, comm_mode: The options of
    those names, and the format's group size. A table runs no code: load an algorithm with
    --algorithm, and give its name here.

    servers: Their number, if it is more than the ranks would fill. The ranks are spread evenly.

    clock: `device`, the default, or `host` if the time includes the host's own. Each file gets one
    constant for that, which is reported (host_us) and not stored.
    """
    with as_input_error():
        paths = [path_of(name, 0) for name in files]
        target = writable(output, "--output", ".toml")
        start = parse_machine(machine)
        own, usual = _own_algorithms(algorithm or ()), algorithm[0] if algorithm else None
        profiled = {path: profile_files(path) for path in paths}
        tables = [file for own in profiled.values() for file in own]
        check_no_overwrite([target], machine, *files, *map(str, tables))
        flags = {"op": op, "ranks": ranks, "dtype": dtype, "algorithm": usual, "tile_m": tile_m}
        defaults = {name: str(value) for name, value in flags.items() if value is not None}
        profile = Profile(tables, start, ranks)
        others = (path for path in paths if not profiled[path])
        rows = profile.rows + [
            x for path in others for x in read_timings(path, start, defaults, own)
        ]
        before = constants_of(start)
        with progress("Fitting", 1 + FOLDS) as tick:
            done = _calibrate.calibrate(rows, start, tick)
        if target:
            data = f"{len(rows)} rows of {[p.name for p in paths]!a}"
            heading = f"{start.name!a}, fitted to {data} by mc2emu {__version__}."
            notes = dict.fromkeys(done.undetermined, "not determined by the rows")
            notes |= dict.fromkeys(done.fitted, "fitted")
            notes = {name: f"{note}; was {before[name]:g}" for name, note in notes.items()}
            text = as_toml(done.machine, heading, notes)
            write_atomically(target, lambda file: file.write(text.encode()))

    errors, after = _errors(rows, done), constants_of(done.machine)
    constants, undetermined = (
        {n: {"before": before[n], "after": after[n]} for n in names}
        for names in (done.fitted, done.undetermined)
    )
    left_out = sorted(profile.left_out.items(), key=lambda x: -x[1])
    if as_json:
        found: dict[str, Any] = {"errors": errors, "constants": constants}
        found["undetermined"] = undetermined
        found |= {"host_us": done.host_us, "left_out_us": dict(left_out)}
        print_json({"machine": start.name, **found, "output": output})
        return
    for label, table in ("fitted", constants), ("not determined by the rows", undetermined):
        if table:
            cells = [[name, f"{c['before']:g}", f"{c['after']:g}"] for name, c in table.items()]
            emit(as_table([label, ">before", ">after"], cells) + "\n")
    remarks = [
        f"The host clock of {file} adds {us:.1f} us, which no prediction includes."
        for file, us in done.host_us.items()
    ]
    if longest := [f"{kind} ({us:,.0f} us)" for kind, us in left_out[:8]]:
        remarks.append(f"Not used, as the profile does not show their work: {', '.join(longest)}.")
    emit(as_paragraphs(*remarks, "Error of the predicted time, as median / 90th percentile:"))
    cells = [[op, str(e["rows"]), *(_formatted(e[x]) for x in _STAGES)] for op, e in errors.items()]
    emit(as_table(["op", ">rows", ">before", ">after", ">left out of the fit"], cells))


def _own_algorithms(specs: Sequence[str]) -> dict[str, str | Algorithm]:
    """Load what --algorithm names. A row may give such an algorithm's name, but loads no code."""
    loaded = {spec: load_algorithm(spec) for spec in specs}
    return {own.name: own for own in loaded.values() if isinstance(own, Algorithm)} | loaded


def _errors(rows: Sequence[Measurement], done: Calibration) -> dict[str, dict[str, Any]]:
    ops = np.array([row.op for row in rows])
    errors: dict[str, dict[str, Any]] = {}
    for op in dict.fromkeys(ops.tolist()):
        errors[op] = {"rows": int(np.sum(ops == op))} | dict.fromkeys(_STAGES)
        for stage in _STAGES:
            if (relative := getattr(done, stage)) is not None:
                median, p90 = np.percentile(100 * np.abs(relative[ops == op]), [50, 90]).tolist()
                errors[op][stage] = {"median_percent": median, "p90_percent": p90}
    return errors


def _formatted(error: dict[str, float] | None) -> str:
    return "{median_percent:.1f}% / {p90_percent:.1f}%".format(**error) if error else "too few rows"
