"""mc2emu bench"""

import itertools
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import typer

from mc2emu.algorithms._algorithm import OPS
from mc2emu.cli._flags import MachineFlag, Reader, load_algorithm, option, parse_op
from mc2emu.cli._notes import Footnotes
from mc2emu.cli._output import JsonFlag, emit, print_json, visible
from mc2emu.cli._ranks import Placement, run_on_ranks
from mc2emu.formats._dtypes import BFLOAT16
from mc2emu.formats._format import Format, parse_encoding, parse_format
from mc2emu.study._sweep import Row, Sweep

_NCCL = "As in nccl-tests"
_NCCL_TYPES = {"float": "float32", "half": "float16", "f8e4m3": "fp8_e4m3", "f8e5m2": "fp8_e5m2"}
_MOST_SIZES = 10_000
_LINE = "{:>12} {:>13} {:>11} {:>6} {:>5} {:>11} {:>7} {:>7} {:>7} {:>11} {:>7} {:>7}  {}"


def bench(
    context: typer.Context,
    op: Annotated[str, typer.Argument(metavar="OP", help=", ".join(OPS))],
    minbytes: Annotated[str, option(_NCCL, "Such as 8, 64K or 1G.", "-b", "--minbytes")] = "32M",
    maxbytes: Annotated[
        str | None, option(_NCCL, "By default 32M, or -b if that is more.", "-e", "--maxbytes")
    ] = None,
    stepbytes: Annotated[str, option(_NCCL, "What to add.", "-i", "--stepbytes")] = "1M",
    stepfactor: Annotated[
        int, option(_NCCL, "What to multiply by, if above 1.", "-f", "--stepfactor", min=1)
    ] = 1,
    iters: Annotated[int, option(_NCCL, "Timed calls.", "-n", "--iters", min=1)] = 20,
    warmup_iters: Annotated[
        int, option(_NCCL, "Calls before those.", "-w", "--warmup_iters", min=0)
    ] = 5,
    datatype: Annotated[
        str,
        option(_NCCL, "float, half, bfloat16, or a format of bfloat16 data.", "-d", "--datatype"),
    ] = "float",
    check: Annotated[
        int, option(_NCCL, "0 does not count wrong elements.", "-c", "--check", min=0)
    ] = 1,
    algorithm: Annotated[str, typer.Option(help="A built-in name, or file.py:name.")] = "fullmesh",
    format: Annotated[str | None, typer.Option(help="Quantize the data to this.")] = None,
    gather_format: Annotated[str | None, typer.Option(help="What finished sums travel in.")] = None,
    machine: MachineFlag = "atlas-a2",
    ranks: Annotated[int | None, typer.Option(help="By default 8.", min=1)] = None,
    transport: Annotated[
        Literal["mpi", "threads"], typer.Option(help="Threads need no MPI.")
    ] = "mpi",
    timeout: Annotated[float, typer.Option(help="Seconds to wait without progress.")] = 300,
    as_json: JsonFlag = False,
) -> int:
    """Time a collective over a range of sizes: on this host, and as predicted for an NPU."""
    notes, lines = Footnotes(), itertools.count()

    def report(row: Row) -> None:
        if not as_json:
            if not next(lines):
                emit(_heading(f"{op}, {algorithm}, {row['ranks']} ranks", machine))
            emit(_line(row, "none" if "gather" in op.lower() else "sum", notes))

    def prepare(read: Reader) -> Sweep:
        name = parse_op(op, OPS)
        kind = parse_encoding(_NCCL_TYPES.get(datatype.lower(), datatype), "-d")
        if isinstance(kind, Format) and format is not None:
            raise ValueError("-d is a quantized format already; leave out --format")
        dtype = BFLOAT16 if isinstance(kind, Format) else kind
        options: dict[str, Any] = {"algorithm": load_algorithm(algorithm, read)}
        options |= {"out_dtype": dtype} if name != "all_gather" else {}
        options |= {"gather_format": gather_format} if gather_format is not None else {}
        return Sweep(
            op=name,
            sizes=_sizes(minbytes, maxbytes, stepbytes, stepfactor),
            dtype=dtype,
            format=kind if format is None else parse_format(format),
            options=options,
            machine=machine,
            warmups=warmup_iters,
            iterations=iters,
            checks=check > 0,
            report=report,
        )

    sweep, rows = run_on_ranks(prepare, Placement(ranks, transport, timeout, None), context.obj)
    wrong = sum(row["wrong"] or 0 for row in rows)
    if as_json:
        about = {"op": sweep.op, "algorithm": algorithm, "machine": machine, "transport": transport}
        print_json(about | {"rows": rows})
    else:
        verdict = f"{wrong} {'FAILED' if wrong else 'OK'}" if check else "not checked"
        host, predicted = (
            sum(row[clock]["busbw_gb_per_s"] for row in rows) / len(rows)
            for clock in ("host", "predicted")
        )
        emit(f"# Wrong elements    : {verdict}\n")
        emit(f"# Avg bus bandwidth : {host:.4g} on this host, {predicted:.4g} predicted\n")
        emit("".join(f"# {line}\n" for line in notes.lines()))
    return 1 if wrong else 0


def _sizes(least: str, most: str | None, step: str, factor: int) -> list[int]:
    first, increment = _bytes(least, "-b"), _bytes(step, "-i")
    last = max(first, 32 << 20) if most is None else _bytes(most, "-e")
    if last < first:
        raise ValueError(f"-e {most} is less than -b {least}")

    def sizes(size: int) -> Iterator[int]:
        while size <= last:
            yield size
            size = max(size * factor, 1) if factor > 1 else size + increment

    found = list(itertools.islice(sizes(first), _MOST_SIZES + 1))
    if len(found) > _MOST_SIZES:
        raise ValueError(f"that is more than {_MOST_SIZES:,} sizes; give -f 2, or a larger -i")
    return found


def _bytes(text: str, flag: str) -> int:
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?([kmg]?)(?:i?b)?", text.strip().lower())
    if not match:
        raise ValueError(f"{flag} must be a size such as 8, 64K, 32M or 1G, got {text!r}")
    return int(float(match[1]) * (1 << 10 * " kmg".index(match[2] or " ")))


def _heading(job: str, machine: str) -> str:
    rates = "time", "algbw", "busbw"
    units = "(us)", "(GB/s)", "(GB/s)"
    lines = [
        f" {job}",
        f"{'':51}{'host time, on this CPU':^36}{'predicted for ' + machine:^28}",
        _LINE.format("size", "count", "type", "redop", "root", *rates, "#wrong", *rates, "notes")[
            1:
        ],
        _LINE.format("(B)", "(elements)", "", "", "", *units, "", *units, "")[1:],
    ]
    return "".join(f"#{visible(line).rstrip()}\n" for line in lines)


def _line(row: Row, redop: str, notes: Footnotes) -> str:
    host, predicted = (
        (f"{x['time_us']:.1f}", f"{x['algbw_gb_per_s']:.2f}", f"{x['busbw_gb_per_s']:.2f}")
        for x in (row["host"], row["predicted"])
    )
    wrong = "N/A" if row["wrong"] is None else row["wrong"]
    cells = row["size"], row["count"], row["type"], redop, -1, *host, wrong, *predicted
    return _LINE.format(*cells, notes.marks(row["predicted"])).rstrip() + "\n"
