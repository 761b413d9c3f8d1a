"""mc2emu plan"""

from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from mc2emu._limits import read_small
from mc2emu._operators import COLLECTIVES, FUSED
from mc2emu._plugins import load_algorithm
from mc2emu.algorithms import Send
from mc2emu.cli._flags import (
    check_no_overwrite,
    parse_formats,
    parse_op,
    parse_shape,
    parse_tile_m,
    writable,
)
from mc2emu.cli._notes import by_engine, by_level, note_lines
from mc2emu.cli._output import print_fields, print_json
from mc2emu.cli._report import prediction_fields
from mc2emu.cli._vendor_cut import PlanPair, pair_with_vendor, turns_of
from mc2emu.cli.commands._options import COMM_MODE_HELP, JSON, MACHINE, panels
from mc2emu.cli.figures._steps import StepDrawing
from mc2emu.cli.figures._style import caption, drawing, target
from mc2emu.cli.figures._timeline import TIMELINE_INCHES, draw_timeline
from mc2emu.collectives._collective import Collective
from mc2emu.files._atomic import write_atomically
from mc2emu.files._trace import write_trace
from mc2emu.formats._dtypes import plain_dtype
from mc2emu.machines._files import parse_machine
from mc2emu.machines._machine import Machine
from mc2emu.study._input_errors import as_input_error
from mc2emu.study._inputs import MessageFile
from mc2emu.study._text import counted
from mc2emu.study.compare._rows import bits_per_element
from mc2emu.tiling._field_set import FieldSet
from mc2emu.timing import _plan
from mc2emu.timing._plan import Plan, call_of
from mc2emu.timing._predict import collective_of, predict, predict_fused
from mc2emu.timing._prediction import Prediction

_call, _output = panels("The call", "Output")
_COUNTS = "turn_num", "tail_num", "send_cnt", "recv_cnt", "tail_send_cnt", "tail_recv_cnt"
_OPS = [*FUSED, *COLLECTIVES]
_FUSED_ONLY = "k", "b_dtype", "tile_m", "comm_mode", "msg", "msg_out"
_M, _K, _N = 4096, 1024, 4096


class _Output(NamedTuple):
    """A call's prediction, as lines of text, JSON fields and a figure's title."""

    prediction: Prediction
    lines: dict[str, str]
    fields: dict[str, Any]
    title: tuple[str, str]
    subject: Plan | Collective


def plan(
    context: typer.Context,
    op: Annotated[str, typer.Argument(metavar="OP", help=", ".join(_OPS))],
    m: int | None = _call(None, f"Rows of one rank's a, or of its tensor ({_M}).", min=0),
    k: int | None = _call(None, f"Columns of a ({_K}).", min=0),
    n: int | None = _call(None, f"Columns of b, or of the tensor ({_N}).", min=0),
    shape: str | None = _call(None, "Shape of a collective's tensor, in place of --m and --n."),
    ranks: int = _call(8, "Number of NPUs.", min=1),
    dtype: str = _call("bfloat16", "Type of a, or of the tensor."),
    b_dtype: str | None = _call(None, "Type of b; by default --dtype."),
    out_dtype: str | None = _call(None, "Type of the result; by default a's, or bfloat16."),
    algorithm: str | None = _call(None, "A name, auto or file.py:name; by default fullmesh."),
    format: str | None = _call(None, "Format to send, such as mxfp8 or file.py:name."),
    partial_format: str | None = _call(None, "Format of partial sums, or one for each level."),
    gather_format: str | None = _call(None, "Format of the all-gather phase."),
    tile_m: str | None = _call(
        None, "Rows in a turn, or `vendor`; by default the planner searches."
    ),
    comm_mode: str | None = _call(None, COMM_MODE_HELP),
    msg: str | None = _call(None, "A file with an Mc2Msg whose turns to predict."),
    machine: str = MACHINE,
    msg_out: str | None = _output(None, "Write the Mc2Msg: JSON to a .json, else its 128 bytes."),
    trace: str | None = _output(None, "Write the predicted timeline, as JSON for Perfetto."),
    plot: str | None = _output(
        None, "Draw the timeline, and a collective's steps: .png, .svg or .pdf."
    ),
    as_json: bool = JSON,
) -> None:
    """Predict a call's time on an NPU: a fused operator with its best tiling, or a collective."""
    with as_input_error():
        targets = writable(msg_out, "--msg-out"), writable(trace, "--trace"), target(plot)
        options: dict[str, Any] = {
            "out_dtype": out_dtype,
            "algorithm": None if algorithm is None else load_algorithm(algorithm, read_small),
            "partial_format": parse_formats(partial_format),
            "gather_format": parse_formats(gather_format),
        }
        op, npu = parse_op(op, _OPS), parse_machine(machine)
        for name in ["shape"] if op in FUSED else _FUSED_ONLY:
            if context.params[name] is not None:
                raise ValueError(f"--{name.replace('_', '-')} does not apply to {op}")
        answer_for = _fused if op in FUSED else _collective
        answer = answer_for(op, npu, context.params, options)
        check_no_overwrite(targets, machine, msg)

        msg_path, trace_path, plot_path = targets
        if msg_path and isinstance(answer.subject, Plan):
            own, as_text = answer.subject.msg, msg_path.suffix.lower() == ".json"
            raw = f"{own.to_json()}\n".encode() if as_text else own.to_bytes()
            write_atomically(msg_path, lambda file: file.write(raw))
        if trace_path:
            timelines = [answer.prediction.timeline]
            write_atomically(
                trace_path, partial(write_trace, timelines, f"predicted for {npu.name}")
            )
        if plot_path:
            _draw(answer, plot_path)
    if as_json:
        print_json(answer.fields)
    else:
        print_fields(answer.lines)


def _fused(op: str, machine: Machine, flags: dict[str, Any], options: dict[str, Any]) -> _Output:
    given = options | {
        "comm_format": parse_formats(flags["format"]),
        "tile_m": parse_tile_m(flags["tile_m"]),
        "comm_mode": flags["comm_mode"],
        "msg": None if flags["msg"] is None else MessageFile(flags["msg"]).read(0, 1)[0],
    }
    problem = {name: flags[name] for name in ("m", "k", "n", "ranks", "dtype", "b_dtype")}
    arguments: dict[str, Any] = {"m": _M, "k": _K, "n": _N} | _without_none(given | problem)
    make = partial(_plan.plan, op, machine=machine, **arguments)
    prediction = predict_fused(planned := make())
    pair = pair_with_vendor(make, planned, given)
    lines = _lines(planned, prediction, pair)
    title = lines["operator"], f"{lines['matmul']}; {lines['turns']}"
    found = _fields(planned, prediction) | {"vendor": pair.fields()}
    return _Output(prediction, lines, found, title, planned)


def _collective(
    op: str, machine: Machine, flags: dict[str, Any], options: dict[str, Any]
) -> _Output:
    sizes = _without_none({name: flags[name] for name in "mn"})
    if sizes and flags["shape"] is not None:
        raise ValueError("give --shape, or --m and --n, but not both")
    shape = sizes.get("m", _M), sizes.get("n", _N)
    lengths = shape if flags["shape"] is None else parse_shape(flags["shape"])
    dtype, format = plain_dtype(flags["dtype"], "--dtype"), parse_formats(flags["format"])
    payload = dtype if format is None else format
    call = collective_of(op, lengths, payload, flags["ranks"], machine, **_without_none(options))
    p, described = predict(call, machine, dtype), call.describe()

    steps = [list(step) for step in call.algorithm.schedule(op, 0, call.ranks)]
    peers = len({action.to for step in steps for action in step if isinstance(action, Send)})
    bits = bits_per_element(call.payload, max(lengths[-1], 1))
    partial_sums = described["partial_format"] if call.rounds_partial_sums else None
    roles = {"partial sums": partial_sums, "gather": described["gather_format"]}
    formats = [f"{role} {name}" for role, name in roles.items() if name]
    ranks = counted(call.ranks, "rank")
    lines = {
        "operator": f"{op}, {call.algorithm.name}, on {ranks} of {machine.name}",
        "input": f"{dtype}, {lengths} per rank",
        "formats": ", ".join([f"payload {call.payload} ({bits:.4g} bits)", *formats]),
        "steps": f"{len(steps):,} on rank 0, which sends to {peers:,} of the others",
        "predicted time": f"{p.time_us:,.1f} us, bound by {p.bound}{by_engine(p)}",
        "wire bytes": f"{p.wire_bytes:,} from all ranks{by_level(p)}",
        **note_lines(p, machine),
    }
    found = {"op": op, "machine": machine.name, "ranks": call.ranks, "shape": lengths, **described}
    found |= {"bits_per_element": bits, "steps": len(steps), "predicted": prediction_fields(p)}
    title = f"{lines['operator']}; {lines['input']}", lines["formats"]
    return _Output(p, lines, found, title, call)


def _draw(answer: _Output, path: Path) -> None:
    width, height = TIMELINE_INCHES
    with drawing(path) as figure:
        figure.suptitle(caption(*answer.title))
        if isinstance(call := answer.subject, Plan):
            figure.set_size_inches(width, height + 0.6)
            draw_timeline(figure, answer.prediction)
            return
        steps = StepDrawing(call.algorithm, call.op, call.ranks)
        figure.set_size_inches(width, steps.inches + height)
        grid = figure.add_gridspec(2, 1, height_ratios=[steps.inches, height - 0.5])
        steps.draw(figure.add_subfigure(grid[0]))
        draw_timeline(figure.add_subfigure(grid[1]), answer.prediction)


def _without_none(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _lines(planned: Plan, p: Prediction, pair: PlanPair) -> dict[str, str]:
    call, machine = call_of(planned), planned.machine
    problem, turn = call.problem, call.turn
    ranks = counted(problem.ranks, "rank")
    gain = f"fusing is {p.speedup:.2f} times as fast"
    if p.speedup < 1:
        gain += ", so it is slower"
    return {
        "operator": f"{call.op}, {turn.algorithm.name}, on {ranks} of {machine.name}",
        "matmul": f"{call.operands}, m {problem.m}, k {problem.k}, n {problem.n}",
        "turns": f"{turns_of(call)}, sent as {turn.payload}",
        "Mc2Msg": ", ".join(f"{name} {getattr(planned.msg, name)}" for name in _COUNTS),
        "predicted time": f"{p.time_us:,.1f} us, bound by {p.bound}{by_engine(p)}",
        "cube": f"{p.compute_us:,.1f} us",
        "communication": f"{p.comm_us:,.1f} us, of which {p.exposed_comm_us:,.1f} exposed; "
        f"overlap efficiency {p.overlap_efficiency:.0%}",
        "unfused": f"{p.unfused_us:,.1f} us; {gain}",
        **pair.lines(planned),
        "wire bytes": f"{p.wire_bytes:,} from all ranks{by_level(p)}",
        **note_lines(p, machine),
    }


def _fields(planned: Plan, prediction: Prediction) -> dict[str, Any]:
    values = {key.name: getattr(planned, key.name) for key in fields(planned)}
    return {
        "op": planned.op,
        "machine": planned.machine.name,
        "turns": call_of(planned).cut._asdict(),
        "predicted": prediction_fields(prediction),
        **{name: asdict(value) for name, value in values.items() if isinstance(value, FieldSet)},
    }
