"""mc2emu run"""

import math
from dataclasses import asdict
from typing import Annotated, Any, Literal

import typer

from mc2emu.algorithms._algorithm import OPS
from mc2emu.cli._flags import load_algorithm, parse_shape
from mc2emu.cli._output import JsonFlag, print_fields, print_json
from mc2emu.cli._ranks import Placement, run_on_ranks
from mc2emu.formats._format import parse_encoding, parse_scale_rule
from mc2emu.formats._kernel import kernel_path
from mc2emu.study._experiment import Experiment
from mc2emu.study._inputs import source_of
from mc2emu.study._rankfiles import path_of
from mc2emu.study._report import Report, judge

# The options beside `algorithm` that each collective takes.
_OPTIONS = {
    "all_reduce": ("out_dtype", "partial_format", "deterministic", "gather_format"),
    "reduce_scatter": ("out_dtype", "partial_format", "deterministic"),
    "all_gather": (),
}


def _option(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)


def run(
    context: typer.Context,
    op: Annotated[str, typer.Argument(metavar="OP", help=", ".join(OPS))],
    algorithm: Annotated[
        str,
        _option(
            "Numerics",
            "fullmesh, doublering, switchwing, oneshot, file.py:name or file.py:name:key=value.",
        ),
    ] = "fullmesh",
    format: Annotated[
        str | None,
        _option("Numerics", "The payload's, such as mxfp8 or bf16. By default the input's own."),
    ] = None,
    scale_rule: Annotated[
        str | None, _option("Numerics", "For MX scales: floor (the default) or ceil.")
    ] = None,
    partial_format: Annotated[
        str | None, _option("Numerics", "What partial sums round to. By default the payload's.")
    ] = None,
    gather_format: Annotated[
        str | None, _option("Numerics", "What finished sums travel in. By default --out-dtype.")
    ] = None,
    out_dtype: Annotated[
        str | None, _option("Numerics", "By default a plain payload's own, else bfloat16.")
    ] = None,
    deterministic: Annotated[
        bool, _option("Numerics", "Add in one order for every block.", "--deterministic")
    ] = False,
    input: Annotated[
        str | None,
        _option(
            "Data",
            "A .safetensors, .npz, .npy or .bin file: tensors rank0, rank1, ..., or one whose "
            "first axis is the rank. With {rank} in the name, one file per rank.",
        ),
    ] = None,
    shape: Annotated[
        str | None, _option("Data", "One rank's, such as 48,768: of generated data or a .bin.")
    ] = None,
    dtype: Annotated[
        str | None, _option("Data", "Of generated data (float32), a .bin, or raw .npy records.")
    ] = None,
    seed: Annotated[int | None, _option("Data", "Of generated data (0).", min=0)] = None,
    output: Annotated[
        str | None, _option("Data", "Write each rank's result, laid out as for --input.")
    ] = None,
    ranks: Annotated[
        int | None, _option("Ranks", "By default as many as the input has, or 8.", min=1)
    ] = None,
    transport: Annotated[
        Literal["mpi", "threads"], _option("Ranks", "Threads need no MPI.")
    ] = "mpi",
    timeout: Annotated[float, _option("Ranks", "Seconds to wait without progress.")] = 300,
    link_gb_per_s: Annotated[float | None, _option("Ranks", "Slow each link to this rate.")] = None,
    as_json: JsonFlag = False,
) -> int:
    """Run one collective on real ranks, and check it against the reference.

    It starts the ranks itself, or joins the job of your own mpirun or srun.

    Without --input, --shape, --dtype or --seed, the data is the built-in GPT-2 sample.
    """

    def prepare() -> Experiment:
        name = op.lower().replace("-", "_")
        if name not in OPS:
            raise ValueError(f"OP must be one of {', '.join(OPS)}, got {op!r}")
        given = {
            "out_dtype": out_dtype,
            "partial_format": partial_format,
            "gather_format": gather_format,
            "deterministic": deterministic or None,
        }
        options = {key: value for key, value in given.items() if value is not None}
        if stray := options.keys() - _OPTIONS[name]:
            raise ValueError(f"--{min(stray).replace('_', '-')} does not apply to {name}")
        if input and output and path_of(input, 0).resolve() == path_of(output, 0).resolve():
            raise ValueError(f"--output {output} would overwrite the input")
        return Experiment(
            name,
            source_of(input, None if shape is None else parse_shape(shape), dtype, seed),
            None if format is None else parse_encoding(format, "--format"),
            None if scale_rule is None else parse_scale_rule(scale_rule),
            {"algorithm": load_algorithm(algorithm), **options},
            output,
        )

    placement = Placement(ranks, transport, timeout, link_gb_per_s)
    report = judge(*run_on_ranks(prepare, placement, context.obj))
    if as_json:
        host = {"transport": transport, "kernel_path": kernel_path()}
        print_json({**asdict(report), "error": report.error._asdict(), **host})
    else:
        print_fields(_lines(report, transport))
    return 0 if report.matches_reference else 1


def _lines(report: Report, transport: str) -> dict[str, str]:
    formats = {
        "payload": report.format + " (ceil scales)" * (report.scale_rule == "ceil"),
        "partial sums": report.partial_format,
        "gather": report.gather_format,
        "result": report.out_dtype,
    }
    whole, median, worst, largest = report.error
    wire, baseline = report.wire_bytes, report.wire_bytes_bfloat16
    ranks = f"{report.ranks} {'MPI' if transport == 'mpi' else 'thread'} rank"
    lines = {
        report.op: f"{report.algorithm}{', deterministic' * report.deterministic}, on {ranks}"
        + "s" * (report.ranks > 1),
        "input": f"{report.input}, {report.shape} per rank",
        "formats": ", ".join(f"{role} {name}" for role, name in formats.items() if name),
        "reference": "matches bit for bit"
        if report.matches_reference
        else f"MISMATCH in {report.mismatches:,} elements",
        "SQNR": f"whole {_db(whole)}, median row {_db(median)}, worst row {_db(worst)}",
        "largest error": f"{largest:.4g}, against float64 arithmetic on the unquantized inputs",
        "wire bytes": f"{wire:,} from all ranks"
        + (f", {wire / baseline:.3f} of bfloat16's {baseline:,}" if baseline else ""),
        "host time": f"{report.host_time_ms:.1f} ms on this CPU; not a prediction for an NPU",
    }
    return lines | ({"output": report.output} if report.output else {})


def _db(value: float) -> str:
    return "exact" if value == math.inf else "undefined" if math.isnan(value) else f"{value:.2f} dB"
