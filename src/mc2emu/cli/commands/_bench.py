"""mc2emu bench"""

from typing import Annotated, Literal

import typer

from mc2emu._operators import COLLECTIVES
from mc2emu.cli.commands._options import JsonFlag, MachineFlag, option
from mc2emu.cli.on_ranks import _bench

_NCCL = "As in nccl-tests and hccl_test"
# Their flags for what does not apply here: a root, graphs, kinds of memory and of timing.
_IGNORED = [
    "-r",
    "--root",
    "-m",
    "--agg_iters",
    "-a",
    "--average",
    "-z",
    "--blocking",
    "--zero_copy",
    "-G",
    "--cudagraph",
    "-s",
    "-C",
    "--report_cputime",
    "-R",
    "--local_register",
    "-N",
    "--run_cycles",
    "--parallel_init",
    "-T",
]


def bench(
    context: typer.Context,
    op: Annotated[str, typer.Argument(metavar="OP", help=", ".join(COLLECTIVES))],
    minbytes: Annotated[str, option(_NCCL, "Such as 8, 64K or 1G.", "-b", "--minbytes")] = "32M",
    maxbytes: Annotated[
        str | None, option(_NCCL, "By default 32M, or -b if that is more.", "-e", "--maxbytes")
    ] = None,
    stepbytes: Annotated[str, option(_NCCL, "What to add.", "-i", "--stepbytes")] = "1M",
    stepfactor: Annotated[
        float, option(_NCCL, "What to multiply by, if above 1.", "-f", "--stepfactor")
    ] = 1,
    iters: Annotated[int, option(_NCCL, "Timed calls.", "-n", "--iters", min=1)] = 20,
    warmup_iters: Annotated[
        int, option(_NCCL, "Calls before those.", "-w", "--warmup_iters", min=0)
    ] = 5,
    datatype: Annotated[
        str,
        option(_NCCL, "float, half, bfloat16, int8, or a format of bfloat16.", "-d", "--datatype"),
    ] = "float",
    check: Annotated[
        int, option(_NCCL, "0 does not count wrong elements.", "-c", "--check", min=0)
    ] = 1,
    reduce_op: Annotated[str, option(_NCCL, "Only sum.", "-o", "--op")] = "sum",
    ngpus: Annotated[int, option(_NCCL, "Times -t, the ranks.", "-g", "--ngpus", min=1)] = 1,
    nthreads: Annotated[int, option(_NCCL, "See -g.", "-t", "--nthreads", min=0)] = 1,
    npus: Annotated[int, option(_NCCL, "hccl_test's ranks.", "-p", "--npus", min=0)] = 0,
    ignored: Annotated[list[str] | None, typer.Option(*_IGNORED, hidden=True)] = None,
    algorithm: Annotated[str, typer.Option(help="A built-in name, or file.py:name.")] = "fullmesh",
    format: Annotated[str | None, typer.Option(help="Quantize the data to this.")] = None,
    gather_format: Annotated[str | None, typer.Option(help="What finished sums travel in.")] = None,
    machine: MachineFlag = "atlas-a2",
    ranks: Annotated[int | None, option(None, "By default as -g or -p say, or 8.", min=1)] = None,
    transport: Annotated[
        Literal["mpi", "threads"], typer.Option(help="Threads need no MPI.")
    ] = "mpi",
    timeout: Annotated[float, typer.Option(help="Seconds to wait without progress.")] = 300,
    as_json: JsonFlag = False,
) -> int:
    """Time a collective over a range of sizes: on this host, and as predicted for an NPU."""
    return _bench.main(context.params)
