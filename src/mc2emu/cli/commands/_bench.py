"""mc2emu bench"""

from typing import Annotated, Literal

import typer

from mc2emu._operators import COLLECTIVES
from mc2emu.cli.commands._options import JSON, MACHINE, panels
from mc2emu.cli.on_ranks import _bench

_nccl, _ours = panels("As in nccl-tests and hccl_test", "Options")
# Their flags for what does not apply here: a root, graphs, kinds of memory and of timing.
_IGNORED = (
    "-r --root -m --agg_iters -a --average -z --blocking --zero_copy -G --cudagraph -s -T -C "
    "--report_cputime -R --local_register -N --run_cycles --parallel_init -u --unalign -x "
    "--cta_policy -M --memory_report -J --output_file"
)


def bench(
    context: typer.Context,
    op: Annotated[str, typer.Argument(metavar="OP", help=", ".join(COLLECTIVES))],
    minbytes: str = _nccl("32M", "Such as 8, 64K or 1G.", "-b", "--minbytes"),
    maxbytes: str | None = _nccl(
        None, "By default 32M, or -b if that is more.", "-e", "--maxbytes"
    ),
    stepbytes: str = _nccl("1M", "What to add.", "-i", "--stepbytes"),
    stepfactor: float = _nccl(1, "What to multiply by, if above 1.", "-f", "--stepfactor"),
    iters: int = _nccl(20, "Timed calls.", "-n", "--iters", min=1),
    warmup_iters: int = _nccl(5, "Calls before those.", "-w", "--warmup_iters", min=0),
    datatype: str = _nccl(
        "float", "float, half, bfloat16, int8, or a format of bfloat16.", "-d", "--datatype"
    ),
    check: int = _nccl(1, "0 does not count wrong elements.", "-c", "--check", min=0),
    reduce_op: str = _nccl("sum", "Only sum.", "-o", "--op"),
    ngpus: int = _nccl(1, "Times -t, the ranks.", "-g", "--ngpus", min=1),
    nthreads: int = _nccl(1, "See -g.", "-t", "--nthreads", min=0),
    npus: int = _nccl(0, "hccl_test's ranks.", "-p", "--npus", min=0),
    ignored: list[str] | None = _nccl(None, "", *_IGNORED.split(), hidden=True),
    algorithm: str = _ours("fullmesh", "A built-in name, auto, or file.py:name."),
    format: str | None = _ours(None, "Quantize the data to this."),
    gather_format: str | None = _ours(None, "What finished sums travel in."),
    machine: str = MACHINE,
    ranks: int | None = _ours(None, "By default as -g or -p say, or 8.", min=1),
    transport: Literal["mpi", "threads"] = _ours("mpi", "Threads need no MPI."),
    timeout: float = _ours(300, "Seconds to wait without progress."),
    as_json: bool = JSON,
) -> int:
    """Time a collective over a range of sizes: on this host, and as predicted for an NPU."""
    return _bench.main(context.params)
