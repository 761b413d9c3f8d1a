"""mc2emu run"""

from typing import Annotated, Literal

import typer

from mc2emu._operators import OPERATORS
from mc2emu.cli.commands._options import (
    ALGORITHM_HELP,
    COMM_MODE_HELP,
    EXPERT_IDS_HELP,
    JSON,
    MACHINE,
    SKEW_HELP,
    TIMEOUT_HELP,
    TRANSPORT_HELP,
    WIRE_FORMAT_HELP,
    panels,
)
from mc2emu.cli.on_ranks import _run

_numerics, _data, _ranks = panels("Numerics", "Data", "Ranks")
_fused, _moe, _goldens = panels("Fused operators", "Expert parallelism", "Checking a kernel")


def run(
    context: typer.Context,
    op: Annotated[str, typer.Argument(metavar="OP", help=", ".join(OPERATORS))],
    algorithm: str | None = _numerics(None, ALGORITHM_HELP),
    format: str | None = _numerics(
        None,
        "Format to send, such as mxfp8 or file.py:name. By default the data is not quantized, "
        "but the quant_ operators send mxfp8.",
    ),
    scale_rule: str | None = _numerics(
        None, "Rounding of scales other than float32: floor (the default) or ceil."
    ),
    wire_format: str | None = _numerics(None, WIRE_FORMAT_HELP),
    partial_format: str | None = _numerics(
        None,
        "Format of partial sums, or one for each level, as in int8,int4. By default --format.",
    ),
    gather_format: str | None = _numerics(
        None,
        "Format of the all-gather phase. By default --out-dtype, or a fused operator's --format.",
    ),
    out_dtype: str | None = _numerics(
        None, "Type of the result. By default that of an unquantized payload, else bfloat16."
    ),
    deterministic: bool | None = _numerics(
        None, "Add the ranks in the same order for every block.", "--deterministic"
    ),
    strict: bool | None = _numerics(None, 'As deterministic="strict".', "--strict"),
    send_counts: str | None = _data(
        None, "The rows that every rank sends to rank 0, 1, ..., as in 5,0,3."
    ),
    input: str | None = _data(
        None,
        "A .safetensors, .npz, .npy or .bin file: tensors rank0, rank1, ..., or one whose "
        "first axis is the rank. With {rank} in the name, one file per rank.",
    ),
    shape: str | None = _data(None, "Shape of one rank's generated data or .bin, such as 48,768."),
    dtype: str | None = _data(
        None, "Type of generated data or operands, of a .bin, or of a .npy of raw bits."
    ),
    seed: int | None = _data(None, "Seed of generated data and of stochastic rounding (0).", min=0),
    pattern: Literal["normal", "position", "order"] | None = _data(
        None, "Values of generated data: normal, position-coded, or sensitive to a sum's order."
    ),
    output: str | None = _data(None, "Write each rank's result, laid out as for --input."),
    trace: str | None = _data(
        None, "Write the run's timeline, in host time, as JSON for Perfetto."
    ),
    save_case: str | None = _goldens(
        None, "Write the inputs, the goldens and any Mc2Msg to this folder, as .bin."
    ),
    case: str | None = _goldens(None, "Run the case in this folder."),
    expect: str | None = _goldens(
        None, "Check a device's results in this file, laid out as for --output."
    ),
    expect_rank: int | None = _goldens(None, "--expect holds only this rank's result.", min=0),
    expect_result: str | None = _goldens(
        None, "--expect holds this result, such as norm or scales. By default the first."
    ),
    plot: str | None = _goldens(None, "Draw where the dump is wrong, to a .png, .svg or .pdf."),
    m: int | None = _fused(None, "Rows of one rank's a (1024).", min=0),
    k: int | None = _fused(None, "Columns of a (256).", min=0),
    n: int | None = _fused(None, "Columns of b (512), or an expert's width (64).", min=0),
    a: str | None = _fused(None, "A file of each rank's a, laid out as for --input."),
    b: str | None = _fused(None, "A file of each rank's b, laid out as for --input."),
    tile_m: str | None = _fused(None, "Rows in a turn, or `vendor` for the cut of --machine."),
    comm_mode: str | None = _fused(None, COMM_MODE_HELP),
    msg: str | None = _fused(None, "An Mc2Msg that gives the turns: its 128 bytes, or JSON."),
    return_gathered: bool | None = _fused(
        None, "Also return the rows that were gathered.", "--return-gathered"
    ),
    accumulate: str | None = _fused(
        None,
        "How products are summed: cube (the default), or by BLAS in float32 or float64.",
    ),
    tokens: int | None = _moe(None, "Tokens on each rank (32).", min=1),
    hidden: int | None = _moe(None, "Hidden size (1024).", min=1),
    experts: int | None = _moe(None, "Experts on all ranks together (8 for each rank).", min=1),
    top_k: int | None = _moe(None, "Experts for each token (8).", min=1),
    skew: float | None = _moe(None, SKEW_HELP),
    expert_ids: str | None = _moe(None, EXPERT_IDS_HELP),
    server_ranks: int | None = _moe(
        None, "Route hierarchically, with servers of this many ranks.", min=1
    ),
    ranks: int | None = _ranks(None, "Number of ranks; by default that of the input, or 8.", min=1),
    transport: Literal["mpi", "threads"] = _ranks("mpi", TRANSPORT_HELP),
    timeout: float = _ranks(300, TIMEOUT_HELP),
    link_gb_per_s: float | None = _ranks(None, "Limit each link to this many GB/s."),
    machine: str | None = MACHINE,
    as_json: bool = JSON,
) -> int:
    """Run one operator on real ranks, and check it against the reference.

    It starts the ranks itself, or joins the job of your own mpirun or srun.

    Unless flags give or describe its data, a collective runs on a sample from GPT-2. Generated data
    is standard normal, and by default float32 (128, 1024); operands are bfloat16, and may also be
    int8, fp8 or a quantized format. Without --format the input is sent as it is, but summed as
    float32 if its type is not float16 or bfloat16. A root is rank 0.

    For a fused or MoE operator, --format is `comm_format`. A norm's residual and gamma are
    generated, and --output stacks y and the norm. Bias, scales and x3 have no flags: use a case or
    the Python API. For MoE, --input is each rank's x, whose shape gives --hidden and in dispatch
    --tokens.

    --seed may go with input files if a format is stochastic; MoE's key is fixed. Without files it
    selects generated data.

    The check is bit for bit, and takes about a second for each 10^9 products. With --accumulate
    float32, each rank's product must be within (k + 2) * 2^-24 * |a| @ |b| of the ideal one, and
    the result be what the reference computes from those products.

    A trace has a process for each rank, with tracks for the cube, the vector cores, communication
    and each link. Ranks on different hosts line up as well as their clocks do.
    """
    flags = {name: x for name, x in context.params.items() if name != "strict"}
    return _run.main(flags | ({"deterministic": "strict"} if strict else {}))
