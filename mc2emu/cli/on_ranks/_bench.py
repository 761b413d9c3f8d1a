"""What `mc2emu bench` does with its flags."""

import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from mc2emu._arguments import number_above, parse_int
from mc2emu._operators import COLLECTIVES
from mc2emu._plugins import Reader, load_algorithm, load_format
from mc2emu.cli._bench_table import BenchTable
from mc2emu.cli._flags import parse_op
from mc2emu.cli._output import emit, print_json
from mc2emu.cli.launch._placement import Flags, run_on_ranks
from mc2emu.formats._dtypes import BFLOAT16
from mc2emu.formats._format import Format, parse_encoding, parse_format
from mc2emu.machines._target import USUAL_MACHINE
from mc2emu.study._input_errors import as_input_error
from mc2emu.study._sweep import Row, Sweep

# The types of nccl-tests and hccl_test whose names differ from ours.
_WIDE_TYPES = {"float": "float32", "half": "float16", "bfp16": "bfloat16"}
# Their one-byte types. A size counts one byte for each element, though we also send scales.
_BYTE_TYPES = {"int8": "int8", "hif8": "hif8", "f8e4m3": "fp8_e4m3", "f8e5m2": "fp8_e5m2"}
_BYTE_TYPES |= {"fp8e4m3": "fp8_e4m3", "fp8e5m2": "fp8_e5m2"}
_MOST_SIZES = 10_000


def main(flags: Flags) -> int:
    """Run the sweep, and return the exit status."""
    with as_input_error():
        op = parse_op(re.sub("_(perf|test)$", "", flags["op"]), COLLECTIVES)
        largest = max(_sizes(flags))
    about = {name: flags[name] for name in ("algorithm", "machine", "transport")}
    about["algorithm"] = flags["algorithm"] or ("auto" if flags["machine"] else "fullmesh")
    about["machine"] = flags["machine"] or USUAL_MACHINE
    table = BenchTable(op, about["algorithm"], about["machine"], largest)

    def report(row: Row) -> None:
        if not flags["as_json"]:
            emit(table.lines(row))

    def conclude(rows: list[Row]) -> int:
        wrong = sum(row["wrong"] or 0 for row in rows)
        if flags["as_json"]:
            print_json({"op": op, **about, "rows": rows})
        else:
            check = f"{wrong} {'FAILED' if wrong else 'OK'}" if flags["check"] else "not checked"
            emit(table.footer(rows, check))
        return 1 if wrong else 0

    return run_on_ranks(partial(_sweep, op, flags, report), conclude, flags, __name__)


def _sweep(op: str, flags: Flags, report: Callable[[Row], None], read: Reader) -> Sweep:
    sums, format = COLLECTIVES[op].contract.reduces, flags["format"]
    if flags["reduce_op"].lower() != "sum" and sums:
        raise ValueError(f"-o must be sum, the only reduction of MC2, got {flags['reduce_op']!r}")
    datatype = flags["datatype"].lower()
    kind = parse_encoding((_WIDE_TYPES | _BYTE_TYPES).get(datatype, datatype), "-d")
    if isinstance(kind, Format) and format is not None:
        raise ValueError(f"-d {datatype} is a quantized format already; leave out --format")
    dtype = BFLOAT16 if isinstance(kind, Format) else kind
    options: dict[str, Any] = {
        "comm_format": kind if format is None else parse_format(load_format(format, read))
    }
    if flags["algorithm"] is not None:
        options["algorithm"] = load_algorithm(flags["algorithm"], read)
    if sums:
        options["out_dtype"] = dtype
    if flags["gather_format"] is not None:
        options["gather_format"] = load_format(flags["gather_format"], read)
    return Sweep(
        operator=COLLECTIVES[op].check_options(options.keys() - {"comm_format"}),
        sizes=_sizes(flags),
        element_bytes=1 if datatype in _BYTE_TYPES else dtype.itemsize,
        dtype=dtype,
        usual_ranks=next(
            (n for n in (flags["ngpus"] * flags["nthreads"], flags["npus"]) if n > 1), 8
        ),
        options=options,
        machine=flags["machine"],
        warmups=flags["warmup_iters"],
        iterations=flags["iters"],
        checks=flags["check"] > 0,
        report=report,
    )


def _sizes(flags: Flags) -> list[int]:
    least, most, factor = flags["minbytes"], flags["maxbytes"], flags["stepfactor"]
    first, increment = _bytes(least, "-b"), _bytes(flags["stepbytes"], "-i")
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
        raise ValueError(f"-b to -e is more than {_MOST_SIZES:,} sizes; give -f 2, or a larger -i")
    return found


def _bytes(text: str, flag: str) -> int:
    match = re.fullmatch(
        r"(\d{1,20}(?:\.\d+)?) ?([kmg]?)(?:i?b)?", str(parse_int(text)).strip().lower()
    )
    if not match:
        raise ValueError(f"{flag} must be a size such as 8, 64K, 32M or 1G, got {text!r}")
    return int(float(match[1]) * (1 << 10 * " kmg".index(match[2] or " ")))
