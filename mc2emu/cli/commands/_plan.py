"""mc2emu plan"""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from mc2emu._limits import read_small
from mc2emu._operators import OPERATORS
from mc2emu.algorithms import Send
from mc2emu.calls._call import Arguments, Call
from mc2emu.calls._workload import VENDOR, Workload
from mc2emu.cli._flags import (
    check_applicable,
    check_no_overwrite,
    parse_op,
    parse_options,
    parse_shape,
    parse_tile_m,
    writable,
)
from mc2emu.cli._notes import by_engine, by_level, note_lines
from mc2emu.cli._output import print_fields, print_json
from mc2emu.cli._report import prediction_fields, size_lines
from mc2emu.cli.commands._options import (
    ALGORITHM_HELP,
    COMM_MODE_HELP,
    EXPERT_IDS_HELP,
    JSON,
    MACHINE,
    SKEW_HELP,
    WIRE_FORMAT_HELP,
    panels,
)
from mc2emu.cli.figures._steps import StepDrawing
from mc2emu.cli.figures._style import caption, drawing, target
from mc2emu.cli.figures._timeline import TIMELINE_INCHES, draw_timeline
from mc2emu.files._atomic import write_atomically
from mc2emu.files._trace import write_trace
from mc2emu.fused._call import Fused
from mc2emu.machines.cutter._cut import UnknownCutError
from mc2emu.study._input_errors import as_input_error
from mc2emu.study._inputs import MessageFile, read_expert_ids
from mc2emu.study._text import counted
from mc2emu.tiling._field_set import FieldSet
from mc2emu.timing._plan import Plan, call_of, plan_of
from mc2emu.timing._predict import predict
from mc2emu.timing._prediction import Prediction

_call, _moe, _output = panels("The call", "Expert parallelism", "Output")
_COUNTS = "turn_num", "tail_num", "send_cnt", "recv_cnt", "tail_send_cnt", "tail_recv_cnt"
_COMMON = {"op", "ranks", "format", "machine", "trace", "plot", "as_json"}
_Lines = dict[str, str]
_Fields = dict[str, Any]


def plan(
    context: typer.Context,
    op: Annotated[str, typer.Argument(metavar="OP", help=", ".join(OPERATORS))],
    m: int | None = _call(None, "Rows of one rank's a, or of its tensor (4096).", min=0),
    k: int | None = _call(None, "Columns of a (1024).", min=0),
    n: int | None = _call(
        None, "Columns of b or of the tensor (4096); an expert's width (256).", min=0
    ),
    shape: str | None = _call(None, "Shape of a collective's tensor, in place of --m and --n."),
    ranks: int | None = _call(None, "Number of NPUs (8).", min=1),
    dtype: str = _call("bfloat16", "Type of a, or of the tensor."),
    b_dtype: str | None = _call(None, "Type of b; by default --dtype."),
    out_dtype: str | None = _call(None, "Type of the result; by default a's, or bfloat16."),
    algorithm: str | None = _call(None, ALGORITHM_HELP),
    format: str | None = _call(None, "Format to send, such as mxfp8 or file.py:name."),
    wire_format: str | None = _call(None, WIRE_FORMAT_HELP),
    partial_format: str | None = _call(None, "Format of partial sums, or one for each level."),
    gather_format: str | None = _call(None, "Format of the all-gather phase."),
    tile_m: str | None = _call(
        None, "Rows in a turn, or `vendor`; by default the planner searches."
    ),
    comm_mode: str | None = _call(None, COMM_MODE_HELP),
    msg: str | None = _call(None, "A file with an Mc2Msg whose turns to predict."),
    tokens: int | None = _moe(None, "Tokens on each rank (128).", min=1),
    hidden: int | None = _moe(None, "Hidden size (7168).", min=1),
    experts: int | None = _moe(None, "Experts on all ranks together (256).", min=1),
    top_k: int | None = _moe(None, "Experts for each token (8).", min=1),
    skew: float | None = _moe(None, SKEW_HELP),
    expert_ids: str | None = _moe(None, EXPERT_IDS_HELP),
    machine: str | None = MACHINE,
    msg_out: str | None = _output(None, "Write the Mc2Msg: JSON to a .json, else its 128 bytes."),
    trace: str | None = _output(None, "Write the predicted timeline, as JSON for Perfetto."),
    plot: str | None = _output(
        None, "Draw the timeline, and a collective's steps: .png, .svg or .pdf."
    ),
    as_json: bool = JSON,
) -> None:
    """Predict a call's time on an NPU. A fused operator gets its best tiling.

    For a fused operator it also predicts the vendor's cut, with the machine's own algorithm unless
    you name one, and the plan's gain over it. --json has all the tiling structures, and under
    `vendor` that cut's turns, algorithm, time_us and gain, or null if it is not known.

    A collective's time includes quantizing. --plot draws its steps as arrows up to 4 ranks, and
    above that as a matrix: at most the first and last 8 steps, and 64 senders. Grey bands around a
    timeline's end are the model's median and 90th-percentile error, if it is calibrated.
    """
    with as_input_error():
        targets = writable(msg_out, "--msg-out"), writable(trace, "--trace"), target(plot)
        operator = OPERATORS[parse_op(op, OPERATORS)]
        flags = {name: value for name, value in context.params.items() if value is not None}
        takes = _COMMON | operator.workload.usual.keys() | operator.options
        check_applicable(flags.keys(), takes | {"msg_out" * ("msg" in takes)}, operator.name)
        options = parse_options(flags, operator.options, read_small)
        sizes = flags | {"shape": shape and parse_shape(shape)}
        sizes["expert_ids"] = expert_ids and read_expert_ids(expert_ids, ranks)
        workload = operator.workload.of(operator, ranks, sizes)
        options["comm_format"] = workload.comm_format(options.get("comm_format"))
        options["msg"] = None if msg is None else MessageFile(msg).read(0, 1)[0]
        call = workload.bound(options, machine)
        planned = plan_of(call) if "tile_m" in operator.options else None
        call = call_of(planned) if planned else call
        prediction = predict(call)
        lines, found = _described(workload, call, prediction)
        if planned:
            other = _other_cut(workload, options, machine)
            _add_tiling(planned, prediction, other, flags, lines, found)
        lines["wire bytes"] = f"{prediction.wire_bytes:,} from all ranks{by_level(prediction)}"
        lines |= note_lines(prediction, call.machine)
        check_no_overwrite(targets, machine, msg, expert_ids)
        msg_path, trace_path, plot_path = targets
        if msg_path and planned:
            as_text = msg_path.suffix.lower() == ".json"
            raw = f"{planned.msg.to_json()}\n".encode() if as_text else planned.msg.to_bytes()
            write_atomically(msg_path, lambda file: file.write(raw))
        if trace_path:
            clock = f"predicted for {prediction.machine}"
            write_atomically(trace_path, partial(write_trace, [prediction.timeline], clock))
        if plot_path:
            _draw(call, prediction, lines, plot_path)
    if as_json:
        print_json(found)
    else:
        print_fields({label: text for label, text in lines.items() if text})


def _described(workload: Workload, call: Call, p: Prediction) -> tuple[_Lines, dict[str, Any]]:
    """Return the lines of text and the JSON fields that any call has. A line may be empty."""
    how, summary, graph = call.describe(), workload.summary(call), call.graph()
    where = f"on {counted(call.ranks, 'rank')} of {p.machine}"
    lines = {"operator": ", ".join(filter(None, [workload.operator.name, p.algorithm, where]))}
    lines["input"] = "" if "matmul" in summary else f"{workload.dtype}, {summary['shape']} per rank"
    lines |= size_lines(summary) | {"Mc2Msg": ""}
    found = {"op": workload.operator.name, "machine": p.machine, "ranks": call.ranks, **how}
    found |= summary
    found.pop("matmul", None)
    if graph.collectives and "turns" not in lines:
        partial_sums = how["partial_format"] if call.turn.rounds_partial_sums else None
        roles = {"partial sums": partial_sums, "gather": how["gather_format"]}
        formats = (f", {role} {name}" for role, name in roles.items() if name)
        sent = f"wire {wire}" if (wire := how.get("wire_format")) else f"payload {how['format']}"
        lines["formats"] = f"{sent} ({call.payload_bits:.4g} bits){''.join(formats)}"
        steps = [list(step) for step in call.turn.algorithm.schedule(call.turn.op, 0, call.ranks)]
        peers = len({action.to for step in steps for action in step if isinstance(action, Send)})
        lines["steps"] = f"{len(steps):,} on rank 0, which sends to {peers:,} of the others"
        found |= {"bits_per_element": call.payload_bits, "steps": len(steps)}
    lines["predicted time"] = f"{p.time_us:,.1f} us, bound by {p.bound}{by_engine(p)}"
    if graph.overlaps:
        slower = ", so it is slower" if p.speedup < 1 else ""
        lines |= {
            "cube": f"{p.compute_us:,.1f} us",
            "communication": f"{p.comm_us:,.1f} us, of which {p.exposed_comm_us:,.1f} exposed; "
            f"overlap efficiency {p.overlap_efficiency:.0%}",
            "unfused": f"{p.unfused_us:,.1f} us; fusing is {p.speedup:.2f} times as fast{slower}",
        }
    return lines, found | {"predicted": prediction_fields(p)}


def _other_cut(workload: Workload, options: Arguments, machine: str | None) -> Fused | str:
    """Plan the vendor's cut, or ours if the flags ask for that one. Or say why it is not known."""
    other = {**options, "msg": None, "tile_m": None if options.get("tile_m") == VENDOR else VENDOR}
    try:
        return call_of(plan_of(workload.bound(other, machine)))
    except UnknownCutError as error:
        return f"not known for {error.args[0]}"


def _add_tiling(
    planned: Plan,
    p: Prediction,
    other: Fused | str,
    flags: Arguments,
    lines: _Lines,
    found: _Fields,
) -> None:
    """Add a fused operator's turns and structures, and its gain over the vendor's cut."""
    call, values = call_of(planned), vars(planned)
    lines["turns"] = f"{_turns_of(call)}, sent as {call.turn.payload}"
    lines["Mc2Msg"] = ", ".join(f"{name} {getattr(planned.msg, name)}" for name in _COUNTS)
    found |= {name: asdict(value) for name, value in values.items() if isinstance(value, FieldSet)}
    found |= {"turns": call.cut._asdict(), "vendor": None}
    if isinstance(other, str):
        lines["vendor's cut"] = other
        return
    us, is_vendors = predict(other).time_us, parse_tile_m(flags.get("tile_m")) == VENDOR
    vendor, theirs, ours = (call, p.time_us, us) if is_vendors else (other, us, p.time_us)
    gain, algorithm = theirs / ours if ours else 1.0, vendor.turn.algorithm.name
    found["vendor"] = {
        "turns": vendor.cut._asdict(),
        "algorithm": algorithm,
        "time_us": theirs,
        "gain": gain,
    }
    text = f"{_turns_of(other)}, {other.turn.algorithm.name}, predicted {us:,.1f} us"
    lines["our cut" if is_vendors else "vendor's cut"] = text
    whose = "your" if flags.keys() & {"tile_m", "msg"} and not is_vendors else "our"
    lines["predicted gain"] = f"{whose} cut is {gain:.2f} times as fast as the vendor's"


def _turns_of(call: Fused) -> str:
    return f"{call.cut} on each ring" if call.problem.two_way else str(call.cut)


def _draw(call: Call, prediction: Prediction, lines: _Lines, path: Path) -> None:
    """Draw the timeline, and above it the steps if the call is one collective."""
    (width, height), jobs = TIMELINE_INCHES, call.graph().jobs
    first, second = ("operator", "input"), ("matmul", "turns", "routing", "formats")
    title = ("; ".join(filter(None, map(lines.get, labels))) for labels in (first, second))
    with drawing(path) as figure:
        figure.suptitle(caption(*title))
        if len(jobs) > 1 or not (turn := jobs[0].collective):
            figure.set_size_inches(width, height + 0.6)
            draw_timeline(figure, prediction)
            return
        steps = StepDrawing(turn.algorithm, turn.op, turn.ranks)
        figure.set_size_inches(width, steps.inches + height)
        grid = figure.add_gridspec(2, 1, height_ratios=[steps.inches, height - 0.5])
        steps.draw(figure.add_subfigure(grid[0]))
        draw_timeline(figure.add_subfigure(grid[1]), prediction)
