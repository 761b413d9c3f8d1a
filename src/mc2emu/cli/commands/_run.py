"""mc2emu run"""

from typing import Annotated, Literal

import typer

from mc2emu._operators import OPERATORS
from mc2emu.cli.commands._options import MACHINE_HELP, JsonFlag, option
from mc2emu.cli.on_ranks import _run

_FUSED, _GOLDENS = "Fused operators", "Checking a kernel"


def run(
    context: typer.Context,
    op: Annotated[str, typer.Argument(metavar="OP", help=", ".join(OPERATORS))],
    algorithm: Annotated[
        str | None,
        option(
            "Numerics", "fullmesh (the default), doublering, switchwing, oneshot or file.py:name."
        ),
    ] = None,
    format: Annotated[
        str | None,
        option(
            "Numerics",
            "What travels, such as mxfp8. By default a plain dtype, but mxfp8 for quant_ ones.",
            "--format",
            "--comm-format",
        ),
    ] = None,
    scale_rule: Annotated[
        str | None, option("Numerics", "For MX scales: floor (the default) or ceil.")
    ] = None,
    partial_format: Annotated[
        str | None, option("Numerics", "What partial sums round to. By default the payload's.")
    ] = None,
    gather_format: Annotated[
        str | None, option("Numerics", "What finished sums travel in. By default --out-dtype.")
    ] = None,
    out_dtype: Annotated[
        str | None, option("Numerics", "By default a plain payload's own, else bfloat16.")
    ] = None,
    deterministic: Annotated[
        bool | None, option("Numerics", "Add in one order for every block.", "--deterministic")
    ] = None,
    send_counts: Annotated[
        str | None, option("Data", "The rows that every rank sends to rank 0, 1, ..., as in 5,0,3.")
    ] = None,
    input: Annotated[
        str | None,
        option(
            "Data",
            "A .safetensors, .npz, .npy or .bin file: tensors rank0, rank1, ..., or one whose "
            "first axis is the rank. With {rank} in the name, one file per rank.",
        ),
    ] = None,
    shape: Annotated[
        str | None, option("Data", "One rank's, such as 48,768: of generated data or a .bin.")
    ] = None,
    dtype: Annotated[
        str | None, option("Data", "Of generated data or operands, a .bin, or raw .npy records.")
    ] = None,
    seed: Annotated[int | None, option("Data", "Of generated data (0).", min=0)] = None,
    pattern: Annotated[
        Literal["normal", "position", "order"] | None,
        option("Data", "Of generated data: normal, position-coded, or sensitive to a sum's order."),
    ] = None,
    output: Annotated[
        str | None, option("Data", "Write each rank's result, laid out as for --input.")
    ] = None,
    trace: Annotated[
        str | None, option("Data", "Write what happened, in host time, as JSON for Perfetto.")
    ] = None,
    save_case: Annotated[
        str | None, option(_GOLDENS, "Write payloads, scales and goldens to this folder, as .bin.")
    ] = None,
    case: Annotated[str | None, option(_GOLDENS, "Run the case in this folder.")] = None,
    expect: Annotated[
        str | None, option(_GOLDENS, "Compare a device's results, laid out as for --output.")
    ] = None,
    expect_rank: Annotated[
        int | None, option(_GOLDENS, "--expect holds this rank's result alone.", min=0)
    ] = None,
    m: Annotated[int | None, option(_FUSED, "Rows of one rank's a (1024).", "--m", min=0)] = None,
    k: Annotated[int | None, option(_FUSED, "Columns of a (256).", "--k", min=0)] = None,
    n: Annotated[int | None, option(_FUSED, "Columns of b (512).", "--n", min=0)] = None,
    a: Annotated[
        str | None, option(_FUSED, "Each rank's a, laid out as for --input.", "--a")
    ] = None,
    b: Annotated[str | None, option(_FUSED, "Each rank's b, likewise.", "--b")] = None,
    tile_m: Annotated[int | None, option(_FUSED, "Rows in a turn.", min=1)] = None,
    msg: Annotated[
        str | None, option(_FUSED, "An Mc2Msg that gives the turns: its 128 bytes, or JSON.")
    ] = None,
    accumulate: Annotated[
        str | None,
        option(_FUSED, "float32 (the default), or float64 for bits that BLAS cannot change."),
    ] = None,
    ranks: Annotated[
        int | None, option("Ranks", "By default as many as the input has, or 8.", min=1)
    ] = None,
    transport: Annotated[
        Literal["mpi", "threads"], option("Ranks", "Threads need no MPI.")
    ] = "mpi",
    timeout: Annotated[float, option("Ranks", "Seconds to wait without progress.")] = 300,
    link_gb_per_s: Annotated[float | None, option("Ranks", "Slow each link to this rate.")] = None,
    machine: Annotated[
        str | None,
        typer.Option(
            help=f"{MACHINE_HELP} By default atlas-a2, or ascend-950 for a quant_ operator."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> int:
    """Run one operator on real ranks, and check it against the reference.

    It starts the ranks itself, or joins the job of your own mpirun or srun.

    With no flag for its data, a collective other than the quant_ ones sums a GPT-2 sample.
    """
    return _run.main(context.params)
