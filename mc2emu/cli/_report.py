"""The reports of one call, from `run` and `plan`, as text and as JSON."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from mc2emu.cli._notes import by_engine, note_lines
from mc2emu.formats._kernel import kernel_path
from mc2emu.study._text import as_share, counted
from mc2emu.tiling._turns import COMMUNICATION_ONLY, CUBE_ONLY
from mc2emu.timing._prediction import Prediction

Report = Mapping[str, Any]
_DEBUG_MODES = {CUBE_ONLY: "; cube only", COMMUNICATION_ONLY: "; communication only"}


def as_fields(report: Report, transport: str) -> dict[str, Any]:
    """Return the JSON object of a run."""
    fields = {**report, "error": report["error"]._asdict(), "machine": report["machine"].name}
    fields["predicted"] = prediction_fields(report["predicted"])
    if (matmul := report["matmul"]) and "turns" in matmul:
        fields["matmul"] = matmul | {"turns": matmul["turns"]._asdict()}
    if comparison := report["expect"]:
        fields["expect"] = comparison.fields()
    return fields | {"transport": transport, "kernel_path": kernel_path()}


def prediction_fields(prediction: Prediction) -> dict[str, Any]:
    """Return a prediction's JSON object, without the timeline that --trace writes."""
    derived = "wire_bytes", "overlap_efficiency", "speedup"
    fields = vars(prediction) | {name: getattr(prediction, name) for name in derived}
    return {name: value for name, value in fields.items() if name != "timeline"}


def as_lines(report: Report, transport: str) -> dict[str, str]:
    """Return a run's lines of text, by their labels."""
    machine, prediction = report["machine"], report["predicted"]
    ranks = counted(report["ranks"], "MPI rank" if transport == "mpi" else "thread rank")
    how = [report["op"], report["algorithm"], "deterministic" * bool(report["deterministic"])]
    how += [f"as {machine.name}" * report["as_device"], f"on {ranks}"]
    whole, median, worst, largest, lost = report["error"]
    wire, baseline = report["wire_bytes"], report["wire_bytes_bfloat16"]
    share = f", {wire / baseline:.3f} of bfloat16's {baseline:,}" if baseline else ""
    lines = {
        "operator": ", ".join(filter(None, how)),
        "input": f"{report['input']}, {report['shape']} per rank",
        **size_lines(report),
        "formats": _formats(report),
        "reference": _reference_line(report) + _disagreement(report["ranks_differ"]),
        "SQNR": f"whole {_db(whole)}, median row {_db(median)}, worst row {_db(worst)}"
        + (f"; {as_share(lost)} of the rows are not finite" if lost else ""),
        "largest error": f"{largest:.4g}, against float64 arithmetic on the unquantized inputs",
        "wire bytes": f"{wire:,} from all ranks{share}",
        "host time": f"{report['host_time_ms']:.1f} ms on this CPU; not a prediction for an NPU",
        "predicted time": f"{prediction.time_us:,.1f} us on {machine.name}{by_engine(prediction)}",
        **note_lines(prediction, machine),
    }
    if other := report["alternative"]:
        viewed = "" if other["shape"] == report["shape"] else f", viewed as {other['shape']},"
        lines["instead"] = (
            "{name} sums this tensor{viewed} in {format} with {algorithm}: {time_us:,.1f} us "
            "predicted, {wire_bytes:,} wire bytes"
        ).format(name=machine.name, viewed=viewed, **other)
    written = {"output": report["output"], "saved case": report["saved_case"]}
    lines |= {label: name for label, name in written.items() if name}
    return lines | (report["expect"].lines() if report["expect"] else {})


def size_lines(summary: Report) -> dict[str, str]:
    """Describe a call's matmul, turns and routing, where it has them."""
    lines = {}
    if matmul := summary.get("matmul"):
        lines["matmul"] = "{operands}, m {m}, k {k}, n {n}".format(**matmul)
        if "turns" in matmul:
            lines["turns"] = f"{matmul['turns']}{_DEBUG_MODES.get(matmul['debug_mode'], '')}"
    if (differences := summary.get("msg_differences")) is not None:
        each = (f"{name} is {own}, not {host}" for name, (own, host) in differences.items())
        lines["message"] = (
            f"differs from what the vendor's host code would write: {'; '.join(each)}"
            if differences
            else "as the vendor's host code would write it"
        )
    if routing := summary.get("routing"):
        rows = routing["rows_by_rank"]
        lines["routing"] = (
            f"top-{routing['top_k']} of {routing['experts']} experts; "
            f"a rank's experts have {min(rows):,} to {max(rows):,} rows"
        )
    return lines


def _formats(report: Report) -> str:
    partial = report["partial_format"] if report["rounds_partial_sums"] else None
    roles = {
        "payload": report["format"],
        "wire": report.get("wire_format"),
        "partial sums": partial,
        "gather": report["gather_format"],
    }
    parts = [
        f"{role} {name}" for role, name in (roles | {"result": report["out_dtype"]}).items() if name
    ]
    if report["partial_format"] and not partial:
        parts.insert(1, "no partial sum travels")
    if report["scale_rule"] == "ceil":
        parts.append("scales round up (ceil)")
    return ", ".join(parts)


def _reference_line(report: Report) -> str:
    near = report["matmul"] and report["matmul"]["products_within_float32_error"]
    if near is False:
        return "MISMATCH: a product is beyond float32 accumulation error"
    if mismatches := report["mismatches"]:
        return f"MISMATCH in {mismatches:,} elements"
    if near:
        return "matches bit for bit, from products within float32 accumulation error"
    return "matches bit for bit"


def _disagreement(share: float | None) -> str:
    return f", but the ranks' results differ in {as_share(share)} of the elements" if share else ""


def _db(value: float) -> str:
    return "exact" if value == math.inf else "undefined" if math.isnan(value) else f"{value:.2f} dB"
