"""mc2emu plan"""

from dataclasses import asdict, fields
from functools import partial
from typing import Annotated, Any

import typer

from mc2emu._limits import read_small
from mc2emu._operators import FUSED
from mc2emu.cli._flags import check_apart, parse_op, parse_tile_m, writable
from mc2emu.cli._notes import by_engine, by_level, verdict_lines
from mc2emu.cli._output import print_fields, print_json
from mc2emu.cli._report import prediction_fields
from mc2emu.cli._rivals import Rivals, rivals_of, turns_of
from mc2emu.cli.commands import _plots
from mc2emu.cli.commands._options import COMM_MODE_HELP, JSON, MACHINE, panels
from mc2emu.files._atomic import write_whole
from mc2emu.files._trace import write_trace
from mc2emu.study._algorithm_files import load_algorithm
from mc2emu.study._blame import blaming_input
from mc2emu.study._inputs import MessageFile
from mc2emu.tiling._field_set import FieldSet
from mc2emu.timing import _plan
from mc2emu.timing._plan import Plan, call_of
from mc2emu.timing._predict import predict_fused
from mc2emu.timing._prediction import Prediction

_call, _output = panels("The call", "Output")
_COUNTS = "turn_num", "tail_num", "send_cnt", "recv_cnt", "tail_send_cnt", "tail_recv_cnt"


def plan(
    op: Annotated[str, typer.Argument(metavar="OP", help=", ".join(FUSED))],
    m: int = _call(4096, "Rows of one rank's a.", min=0),
    k: int = _call(1024, "Columns of a.", min=0),
    n: int = _call(4096, "Columns of b.", min=0),
    ranks: int = _call(8, "How many NPUs.", min=1),
    dtype: str = _call("bfloat16", "Of a."),
    b_dtype: str | None = _call(None, "Of b, if it differs."),
    out_dtype: str | None = _call(None, "By default a's, or bfloat16."),
    algorithm: str | None = _call(None, "fullmesh by default, auto, or file.py:name."),
    format: str | None = _call(None, "What travels, such as mxfp8.", "--format", "--comm-format"),
    partial_format: str | None = _call(None, "What partial sums round to."),
    gather_format: str | None = _call(None, "What finished sums travel in."),
    tile_m: str | None = _call(None, "Rows in a turn or `vendor`, in place of a search."),
    comm_mode: str | None = _call(None, COMM_MODE_HELP),
    msg: str | None = _call(None, "An Mc2Msg to predict, likewise."),
    machine: str = MACHINE,
    msg_out: str | None = _output(None, "Write the Mc2Msg: JSON to a .json, else its 128 bytes."),
    trace: str | None = _output(None, "Write the predicted timeline, as JSON for Perfetto."),
    plot: str | None = _output(None, "Draw it: .png, .svg or .pdf."),
    as_json: bool = JSON,
) -> None:
    """Choose the tiling of a fused operator, and predict its time on an NPU."""
    with blaming_input():
        targets = writable(msg_out, "--msg-out"), writable(trace, "--trace"), _plots.target(plot)
        given: dict[str, Any] = {
            "out_dtype": out_dtype,
            "algorithm": None if algorithm is None else load_algorithm(algorithm, read_small),
            "comm_format": format,
            "partial_format": partial_format,
            "gather_format": gather_format,
            "tile_m": parse_tile_m(tile_m),
            "comm_mode": comm_mode,
            "msg": None if msg is None else MessageFile(msg).read(0, 1)[0],
        }
        options = {name: value for name, value in given.items() if value is not None}
        options |= {"m": m, "k": k, "n": n, "dtype": dtype, "b_dtype": b_dtype}
        make = partial(_plan.plan, parse_op(op, FUSED), ranks=ranks, machine=machine, **options)
        prediction = predict_fused(planned := make())
        rivals = rivals_of(make, planned, given)
        check_apart(targets, machine, msg)
        lines = _lines(planned, prediction, rivals)

        msg_path, trace_path, figure = targets
        if msg_path:
            as_text = msg_path.suffix.lower() == ".json"
            raw = f"{planned.msg.to_json()}\n".encode() if as_text else planned.msg.to_bytes()
            write_whole(msg_path, lambda file: file.write(raw))
        if trace_path:
            clock = f"predicted for {planned.machine.name}"
            write_whole(trace_path, partial(write_trace, [prediction.timeline], clock))
        if figure:
            title = f"{lines['operator']}\n{lines['matmul']}; {lines['turns']}"
            _plots.save(figure, partial(_plots.draw_timeline, prediction, title))
    if as_json:
        print_json(_fields(planned, prediction) | {"vendor": rivals.fields()})
    else:
        print_fields(lines)


def _lines(planned: Plan, p: Prediction, rivals: Rivals) -> dict[str, str]:
    call, machine = call_of(planned), planned.machine
    problem, turn = call.problem, call.turn
    verdict = f"fusing is {p.speedup:.2f} times as fast" + ": it loses" * (p.speedup < 1)
    return {
        "operator": f"{call.op}, {turn.algorithm.name}, on {problem.ranks} ranks of {machine.name}",
        "matmul": f"{call.operands}, m {problem.m}, k {problem.k}, n {problem.n}",
        "turns": f"{turns_of(call)}, sent as {turn.payload}",
        "Mc2Msg": ", ".join(f"{name} {getattr(planned.msg, name)}" for name in _COUNTS),
        "predicted time": f"{p.time_us:,.1f} us, bound by {p.bound}{by_engine(p)}",
        "cube": f"{p.compute_us:,.1f} us",
        "communication": f"{p.comm_us:,.1f} us, of which {p.exposed_comm_us:,.1f} exposed; "
        f"overlap efficiency {p.overlap_efficiency:.0%}",
        "unfused": f"{p.unfused_us:,.1f} us; {verdict}",
        **rivals.lines(planned),
        "wire bytes": f"{p.wire_bytes:,} from all ranks{by_level(p)}",
        **verdict_lines(p, machine),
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
