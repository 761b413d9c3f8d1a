"""What `mc2emu bench` does with its flags."""

import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from mc2emu._arguments import as_typed, number_above
from mc2emu._operators import COLLECTIVES
from mc2emu.algorithms._builtin import is_auto
from mc2emu.cli._flags import parse_op
from mc2emu.cli._notes import Footnotes
from mc2emu.cli._output import emit, print_json, visible
from mc2emu.cli.launch._placement import Flags, run_on_ranks
from mc2emu.formats._dtypes import BFLOAT16
from mc2emu.formats._format import Format, parse_encoding, parse_format
from mc2emu.study._algorithm_files import Reader, load_algorithm
from mc2emu.study._blame import blaming_input
from mc2emu.study._sweep import Row, Sweep

# The types of nccl-tests and hccl_test that we name otherwise.
_WIDE_TYPES = {"float": "float32", "half": "float16", "bfp16": "bfloat16"}
# Theirs of one byte, by which a size is counted. We send them with their scales.
_BYTE_TYPES = {"int8": "int8", "hif8": "hif8", "f8e4m3": "fp8_e4m3", "f8e5m2": "fp8_e5m2"}
_BYTE_TYPES |= {"fp8e4m3": "fp8_e4m3", "fp8e5m2": "fp8_e5m2"}
_MOST_SIZES = 10_000
_LINE = "{:>12} {:>13} {:>11} {:>6} {:>5} {:>11} {:>7} {:>7} {:>7} {:>11} {:>7} {:>7}  {}"


def main(flags: Flags) -> int:
    """Run the sweep, and return the exit status."""
    with blaming_input():
        op = parse_op(re.sub("_(perf|test)$", "", flags["op"]), COLLECTIVES)
    notes, lines = Footnotes(), itertools.count()

    def report(row: Row) -> None:
        if not flags["as_json"]:
            if not next(lines):
                emit(
                    _heading(f"{op}, {flags['algorithm']}, {row['ranks']} ranks", flags["machine"])
                )
            redop = "sum" if COLLECTIVES[op].contract.reduces else "none"
            emit(_line(row, redop, notes, is_auto(flags["algorithm"])))

    def conclude(rows: list[Row]) -> int:
        wrong = sum(row["wrong"] or 0 for row in rows)
        if flags["as_json"]:
            about = {name: flags[name] for name in ("algorithm", "machine", "transport")}
            print_json({"op": op, **about, "rows": rows})
        else:
            verdict = f"{wrong} {'FAILED' if wrong else 'OK'}" if flags["check"] else "not checked"
            host, predicted = (
                sum(row[clock]["busbw_gb_per_s"] for row in rows) / len(rows)
                for clock in ("host", "predicted")
            )
            emit(f"# Out of bounds values : {verdict}\n# Avg bus bandwidth    : {host:.4g}\n")
            emit(f"# That is in host time. The predicted average is {predicted:.4g}\n")
            emit("".join(f"# {line}\n" for line in notes.lines()))
        return 1 if wrong else 0

    return run_on_ranks(partial(_sweep, op, flags, report), conclude, flags, __name__)


def _sweep(op: str, flags: Flags, report: Callable[[Row], None], read: Reader) -> Sweep:
    sums, format = COLLECTIVES[op].contract.reduces, flags["format"]
    if flags["reduce_op"].lower() != "sum" and sums:
        raise ValueError(f"-o must be sum, the only reduction of MC2, got {flags['reduce_op']!r}")
    datatype = flags["datatype"].lower()
    kind = parse_encoding((_WIDE_TYPES | _BYTE_TYPES).get(datatype, datatype), "-d")
    if isinstance(kind, Format) and format is not None:
        raise ValueError("-d is a quantized format already; leave out --format")
    dtype = BFLOAT16 if isinstance(kind, Format) else kind
    options: dict[str, Any] = {"algorithm": load_algorithm(flags["algorithm"], read)}
    if sums:
        options["out_dtype"] = dtype
    if flags["gather_format"] is not None:
        options["gather_format"] = flags["gather_format"]
    return Sweep(
        op=op,
        sizes=_sizes(flags["minbytes"], flags["maxbytes"], flags["stepbytes"], flags["stepfactor"]),
        element_bytes=1 if datatype in _BYTE_TYPES else dtype.itemsize,
        dtype=dtype,
        usual_ranks=next(
            (n for n in (flags["ngpus"] * flags["nthreads"], flags["npus"]) if n > 1), 8
        ),
        format=kind if format is None else parse_format(format),
        options=options,
        machine=flags["machine"],
        warmups=flags["warmup_iters"],
        iterations=flags["iters"],
        checks=flags["check"] > 0,
        report=report,
    )


def _sizes(least: str, most: str | None, step: str, factor: float) -> list[int]:
    first, increment = _bytes(least, "-b"), _bytes(step, "-i")
    last = max(first, 32 << 20) if most is None else _bytes(most, "-e")
    if last < first:
        raise ValueError(f"-e {most} is less than -b {least}")
    number_above(factor, "-f", 0, 2**62)

    def sizes(size: int) -> Iterator[int]:
        while size <= last:
            yield size
            if size == last:
                return
            size = max(int(size * factor), size + 1) if factor > 1 else size + increment

    found = list(itertools.islice(sizes(first), _MOST_SIZES + 1))
    if len(found) > _MOST_SIZES:
        raise ValueError(f"that is more than {_MOST_SIZES:,} sizes; give -f 2, or a larger -i")
    return found


def _bytes(text: str, flag: str) -> int:
    match = re.fullmatch(
        r"(\d{1,20}(?:\.\d+)?) ?([kmg]?)(?:i?b)?", str(as_typed(text)).strip().lower()
    )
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


def _line(row: Row, redop: str, notes: Footnotes, auto: bool) -> str:
    host, predicted = (
        (f"{x['time_us']:.1f}", f"{x['algbw_gb_per_s']:.2f}", f"{x['busbw_gb_per_s']:.2f}")
        for x in (row["host"], row["predicted"])
    )
    wrong = "N/A" if row["wrong"] is None else row["wrong"]
    cells = row["size"], row["count"], row["type"], redop, -1, *host, wrong, *predicted
    chosen = "{algorithm}/{engine} ".format(**row["predicted"]).replace("/None", "") * auto
    return _LINE.format(*cells, chosen + notes.marks(row["predicted"])).rstrip() + "\n"
