"""mc2emu bench"""

from typing import Annotated, Literal

import typer

from mc2emu._operators import COLLECTIVES
from mc2emu.cli.commands._options import (
    ALGORITHM_HELP,
    JSON,
    MACHINE,
    TIMEOUT_HELP,
    TRANSPORT_HELP,
    panels,
)
from mc2emu.cli.on_ranks import _bench

_nccl, _ours = panels("As in nccl-tests and hccl_test", "Options")
# Their flags that do not apply here: the root, graphs, memory registration and ways of timing.
_IGNORED = (
    "-r --root -m --agg_iters -a --average -z --blocking --zero_copy -G --cudagraph -s -T -C "
    "--report_cputime -R --local_register -N --run_cycles --parallel_init -u --unalign -x "
    "--cta_policy -M --memory_report -J --output_file"
)


def bench(
    context: typer.Context,
    op: Annotated[str, typer.Argument(metavar="OP", help=", ".join(COLLECTIVES))],
    minbytes: str = _nccl("32M", "First size, such as 8, 64K or 1G.", "-b", "--minbytes"),
    maxbytes: str | None = _nccl(
        None, "Last size; by default 32M, or -b if that is more.", "-e", "--maxbytes"
    ),
    stepbytes: str = _nccl("1M", "Increment between sizes.", "-i", "--stepbytes"),
    stepfactor: float = _nccl(
        1, "Factor between sizes; above 1 it replaces -i.", "-f", "--stepfactor"
    ),
    iters: int = _nccl(20, "Timed calls for each size.", "-n", "--iters", min=1),
    warmup_iters: int = _nccl(5, "Warm-up calls for each size.", "-w", "--warmup_iters", min=0),
    datatype: str = _nccl(
        "float", "float, half, bfloat16, int8, or a format to send bfloat16 in.", "-d", "--datatype"
    ),
    check: int = _nccl(1, "0 skips the check against the reference.", "-c", "--check", min=0),
    reduce_op: str = _nccl("sum", "The reduction; only sum is supported.", "-o", "--op"),
    ngpus: int = _nccl(1, "The number of ranks is -g times -t.", "-g", "--ngpus", min=1),
    nthreads: int = _nccl(1, "See -g.", "-t", "--nthreads", min=0),
    npus: int = _nccl(0, "Number of ranks, as in hccl_test.", "-p", "--npus", min=0),
    ignored: list[str] | None = _nccl(None, "", *_IGNORED.split(), hidden=True),
    algorithm: str | None = _ours(None, ALGORITHM_HELP),
    format: str | None = _ours(None, "Quantize the data to this format: a name or file.py:name."),
    gather_format: str | None = _ours(None, "Format of the all-gather phase."),
    machine: str | None = MACHINE,
    ranks: int | None = _ours(None, "Number of ranks; by default from -g or -p, else 8.", min=1),
    transport: Literal["mpi", "threads"] = _ours("mpi", TRANSPORT_HELP),
    timeout: float = _ours(300, TIMEOUT_HELP),
    as_json: bool = JSON,
) -> int:
    """Time a collective over a range of sizes: on this host, and as predicted for an NPU.

    A line from nccl-tests or hccl_test can be pasted. Flags that do not apply here, such as -r, -z,
    -G and -m, are ignored. -d takes only types that MC2 sends: no wider integers, no double and not
    `all`. `-d mxfp8` is short for `-d bfloat16 --format mxfp8`.

    A size is that of a rank's input or result, whichever is larger, unquantized. But the one-byte
    types of those tools (int8, f8e4m3, f8e5m2, hif8) count one byte for each element, and travel as
    that format with its scales. Results have the type of the data, or bfloat16 for a format. Both
    times include quantizing, and host time is the slowest rank's mean.

    algbw is size / time. busbw is that times 2 (N - 1) / N for all-reduce, and (N - 1) / N for the
    others. #wrong counts the elements whose bits differ from the reference's. A row is always one
    line of twelve fields, and notes are in # comments.
    """
    return _bench.main(context.params)
