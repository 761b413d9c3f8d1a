"""mc2emu step"""

import math
import sys
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Annotated, Any

import typer

from mc2emu._arguments import number_above, one_of, whole_number
from mc2emu._version import STAMP
from mc2emu.cli import _step_table
from mc2emu.cli._flags import check_no_overwrite, parse_counts, split_lists
from mc2emu.cli._output import emit, print_json, visible
from mc2emu.cli.commands._exec import call_kinds, format_spec
from mc2emu.cli.commands._options import JSON, MACHINES, flag, panels
from mc2emu.cli.figures import _style
from mc2emu.cli.figures._step_parts import draw_steps
from mc2emu.job._settings import CALL_KINDS
from mc2emu.machines._target import USUAL_MACHINE
from mc2emu.moe._router import checked_skew
from mc2emu.step._layout import WEIGHTS, Layout
from mc2emu.step._model import config_file, read_model
from mc2emu.step._row import StepTask
from mc2emu.step._steps import USUAL_JOB, USUAL_SKEW, step_task, time_steps
from mc2emu.study._input_errors import as_input_error

_layout, _work, _options = panels(
    "The layout; numbers may be lists", "The step; numbers may be lists", "Rows to compare with it"
)
_MOST_ROWS = 2000


def step(
    config: Annotated[
        str,
        typer.Argument(
            metavar="CONFIG", help="A Hugging Face config.json, its folder, or a name on the hub."
        ),
    ],
    machine: str = flag(USUAL_MACHINE, f"The machine: {MACHINES}."),
    tp: str = _layout("1", "Tensor-parallel ranks.", metavar="N"),
    dp: str | None = _layout(
        None, "Data-parallel ranks; by default as few as --ep needs.", metavar="N"
    ),
    ep: str = _layout("1", "Ranks that divide the experts; 1 shards each by --tp.", metavar="N"),
    weights: str = _layout("bf16", "bf16 or w8a8, or both."),
    sequence_parallel: bool = _layout(
        False, "Divide the tokens among the tensor-parallel ranks.", "--sequence-parallel"
    ),
    batch: str = _work("1", "The requests of one data-parallel rank.", metavar="B"),
    tokens: str = _work("1", "The new tokens of each request.", metavar="T"),
    context: str = _work("0", "The cached tokens of each request.", metavar="C"),
    drafts: int | None = _work(
        None, "Tokens that the model drafts; give --tokens one more, to check them.", min=0
    ),
    skew: float = _work(
        USUAL_SKEW, "Draw the i-th most popular expert in proportion to 1 / i^skew."
    ),
    host_launch_us: float = _work(0, "The host's time to launch an operator; 0 is from a graph."),
    fuse: bool = _options(
        False, "Add rows with the MC2 operators in place of unfused pairs.", "--fuse"
    ),
    format: list[str] | None = _options(
        None, "Add rows that send tokens in these formats, such as int8,mxfp8 or file.py:name."
    ),
    apply_to: str = _options(
        "sums,fused", f"The calls that take a format, with commas: {', '.join(CALL_KINDS)} or all."
    ),
    plot: str | None = flag(None, "Draw where the time goes, as .png, .svg or .pdf."),
    as_json: bool = JSON,
) -> None:
    """Predict a model's prefill or decode step, for each layout. The fastest comes first."""
    with as_input_error():
        figure, path = _style.target(plot), config_file(config)
        check_no_overwrite([figure], machine)
        model, formats = read_model(path), dict.fromkeys(split_lists(format))
        job = USUAL_JOB._replace(
            skew=checked_skew(skew, "--skew"),
            apply_to=call_kinds(apply_to),
            host_launch_us=host_launch_us
            and number_above(host_launch_us, "--host-launch-us", 0, 1e6),
        )
        jobs = [job, *(job._replace(format=format_spec(x, "--format")) for x in formats)]
        drafts = whole_number(drafts or 0, "--drafts", 0, 64)
        lists = {"tp": tp, "dp": dp, "ep": ep, "batch": batch, "tokens": tokens, "context": context}
        tasks, reasons = list[StepTask](), list[str]()
        for layout in _layouts(lists, weights, sequence_parallel, len(jobs) * (1 + fuse)):
            try:
                tasks += [
                    step_task(model, layout._replace(fused=fused), machine, own, drafts)
                    for fused, own in product({False, fuse}, jobs)
                ]
            except ValueError as error:
                reasons.append(str(error))
        rows = [*_rows(tasks, reasons)] if tasks else []
        reasons = [*dict.fromkeys(reasons)]
        if not rows:
            raise ValueError("; ".join(reasons))
        rows.sort(key=lambda row: row["time_us"])
        title = _step_table.title(model, rows)
        if figure:
            with _style.drawing(figure) as canvas:
                draw_steps(canvas, title, _step_table.labels(rows), rows)
    for reason in reasons:
        print(f"mc2emu: left out: {visible(reason)}", file=sys.stderr)
    if as_json:
        print_json([row | STAMP for row in rows])
    else:
        emit(_step_table.as_text(title, rows))


def _layouts(
    lists: Mapping[str, str | None], weights: str, sequence_parallel: bool, variants: int
) -> list[Layout]:
    numbers = [parse_counts(x, name, int(name != "context")) or [0] for name, x in lists.items()]
    kinds = [one_of(x, "--weights", WEIGHTS) for x in split_lists([weights]) or [weights]]
    if (count := math.prod(map(len, numbers)) * len(kinds) * variants) > _MOST_ROWS:
        raise ValueError(f"the lists give {count:,} rows, and the limit is {_MOST_ROWS:,}")
    layouts = (
        Layout._make((*x, sequence_parallel, *Layout()[8:])) for x in product(*numbers, kinds)
    )
    return [*dict.fromkeys(x._replace(dp=x.dp or max(x.ep // x.tp, 1)) for x in layouts)]


def _rows(tasks: list[StepTask], reasons: list[str]) -> Iterator[dict[str, Any]]:
    """Yield each row with its gain over its layout's first, unless an option had no effect."""
    times: dict[tuple[Layout, str | None], float] = {}
    for task, row in zip(tasks, time_steps(tasks), strict=True):
        if isinstance(row, str):
            reasons.append(row)
            continue
        unfused, format = task.layout._replace(fused=False), task.job.format
        us = times[task.layout, format] = row["time_us"]
        if task.layout.fused and us == times.get((unfused, format)):
            reasons.append("--fuse, where no matmul has a collective to fuse with")
        elif format and row["median_row_sqnr_db"] is None:
            reasons.append("--format, where no call takes it; see --apply-to")
        else:
            yield row | {"gain": times.get((unfused, None), us) / us}
