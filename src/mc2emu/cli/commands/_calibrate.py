"""mc2emu calibrate"""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import typer

from mc2emu.cli._flags import check_apart, writable
from mc2emu.cli._output import emit, print_json, print_table, progress
from mc2emu.cli.commands._options import JSON, MACHINE, flag
from mc2emu.files._atomic import write_whole
from mc2emu.files._rankfiles import path_of
from mc2emu.machines._files import as_toml, parse_machine
from mc2emu.study._blame import blaming_input
from mc2emu.timing import _calibrate
from mc2emu.timing._calibrate import FOLDS, Calibration, Measurement
from mc2emu.timing._tables import read_timings

_STAGES = "before", "after", "left_out"


def calibrate(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE.csv...",
            help="Columns: op, ranks, algorithm, dtype, out_dtype, bytes, m, k, n, time_us.",
        ),
    ],
    machine: str = MACHINE,
    output: str | None = flag(None, "Write the fitted machine, as .toml."),
    as_json: bool = JSON,
) -> None:
    """Fit a machine to times measured on hardware, starting from --machine."""
    with blaming_input():
        paths = [path_of(name, 0) for name in files]
        target = writable(output, "--output", ".toml")
        check_apart([target], machine, *files)
        start = parse_machine(machine)
        rows = [row for path in paths for row in read_timings(path)]
        with progress("Fitting", 1 + FOLDS) as tick:
            done = _calibrate.calibrate(rows, start, tick)
        if target:
            heading = f"{start.name!a}, fitted to {len(rows)} rows of {[p.name for p in paths]!a}."
            notes = dict.fromkeys(done.undetermined, "not determined by the rows")
            notes |= dict.fromkeys(done.fitted, "fitted")
            notes = {name: f"{note}; was {getattr(start, name):g}" for name, note in notes.items()}
            text = as_toml(done.machine, heading, notes)
            write_whole(target, lambda file: file.write(text.encode()))

    errors = _errors(rows, done)
    constants, undetermined = (
        {n: {"before": getattr(start, n), "after": getattr(done.machine, n)} for n in names}
        for names in (done.fitted, done.undetermined)
    )
    if as_json:
        found = {"errors": errors, "constants": constants, "undetermined": undetermined}
        print_json({"machine": start.name, **found, "output": output})
        return
    for label, table in ("fitted", constants), ("not determined by the rows", undetermined):
        if table:
            cells = [[name, f"{c['before']:g}", f"{c['after']:g}"] for name, c in table.items()]
            print_table([label, ">before", ">after"], cells)
            emit("\n")
    emit("Error of the predicted time, as median / 90th percentile:\n")
    print_table(
        ["op", ">rows", ">before", ">after", ">left out of the fit"],
        [
            [op, str(e["rows"]), *(_spelt(e[stage]) for stage in _STAGES)]
            for op, e in errors.items()
        ],
    )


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


def _spelt(error: dict[str, float] | None) -> str:
    return "{median_percent:.1f}% / {p90_percent:.1f}%".format(**error) if error else "too few rows"
