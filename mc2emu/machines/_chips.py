"""Each chip's defaults and capabilities, which do not depend on the size of the machine.

The limits on ranks, types and shapes are in the machines' TOML files, under `accepts`.
"""

from __future__ import annotations

from dataclasses import dataclass

from mc2emu.machines._machine import Machine
from mc2emu.machines._scope import OPS


@dataclass(frozen=True, kw_only=True)
class Chip:
    """A family of NPUs that run the same code. The defaults describe the chips before the 950."""

    soc: str  # the prefix of its machines' `soc`
    machine: str  # the built-in machine that represents it

    # HCCL
    algorithm: str = "fullmesh"
    byte_cut: str | None = None  # how HCCL divides a sum's bytes among the ranks: see BYTE_CUTS
    always_deterministic: bool = False
    strict_by_server: bool = False  # a strict sum has a tree in each server, not one of all ranks
    ccu_ranks: int = 0  # up to this many ranks, the CCU adds in float32 and rounds once
    reduces_wide: bool = False  # whether torch.distributed reduces float64, and averages integers

    # The fused operators
    comm_modes: tuple[str, ...] = ("ai_cpu", "aiv")
    own_sum_ranks: tuple[int, ...] = ()  # rank counts at which the kernel sums, and not HCCL
    aiv_all_to_all: bool = False  # whether its all-to-all matmuls always run under "aiv"
    reduces_empty: bool = False  # whether matmul + all-reduce gives an empty 16-bit product
    weights: tuple[str, ...] = ("int8", "int4")  # the types of weight-only quantization
    nz_weights: bool = True  # whether int8 ones may be NZ, if each column has a scale
    group_bytes: int = 0  # with groups of scales, k and n must fill whole blocks of this size
    int4_in_int8_along_n: bool = True  # whether int4 weights must be in int8, packed along n
    sliced_x2: tuple[str, ...] = ()  # the operators whose x2 may have gaps, unless under "aiv"
    any_bias: bool = False  # all-to-all matmuls take a bias in float32 or the operands' dtype

    # Expert parallelism
    sums_by_slot: bool = False  # the hierarchy sums a server's rows in slot order, not by expert
    has_barrier: bool = True

    # The quantizers
    has_mx: bool = False  # the MX formats, the quantized sums and matmuls of 8-bit floats
    block_inputs: tuple[str, ...] = ("float16", "bfloat16")
    block_outputs: tuple[str, ...] = ("int8",)
    block_heights: tuple[int, ...] = (1,)
    block_widths: tuple[int, ...] = (128,)
    block_multiplies: bool = True  # it multiplies by reciprocals instead of dividing


A2 = Chip(
    soc="Ascend910B",
    machine="atlas-a2",
    byte_cut="mesh",
    strict_by_server=True,
    aiv_all_to_all=True,
    has_barrier=False,
)
A3 = Chip(
    soc="Ascend910_93",
    machine="atlas-a3",
    algorithm="doublering",
    byte_cut="ring",
    sliced_x2=("all_gather_matmul", "matmul_reduce_scatter"),
    sums_by_slot=True,
    always_deterministic=True,
)
A950 = Chip(
    soc="Ascend950",
    machine="ascend-950",
    always_deterministic=True,
    ccu_ranks=8,
    reduces_wide=True,
    comm_modes=("ai_cpu", "ccu"),
    own_sum_ranks=(4, 8),
    reduces_empty=True,
    weights=("int8", "int4", "float8_e4m3fn", "hif8"),
    nz_weights=False,
    group_bytes=32,
    int4_in_int8_along_n=False,
    sliced_x2=OPS,
    any_bias=True,
    has_mx=True,
    block_inputs=("float16", "bfloat16", "float32"),
    block_outputs=("int8", "hifloat8", "float8_e4m3fn", "float8_e5m2"),
    block_heights=(1, 128, 256, 512),
    block_widths=(64, 128, 192, 256),
    block_multiplies=False,
)
CHIPS = A2, A3, A950


def chip_of(machine: Machine | None) -> Chip | None:
    """Return the chip that a machine's `soc` names, or None if it is unknown."""
    soc = machine.soc.lower() if machine else ""
    return next((chip for chip in CHIPS if soc.startswith(chip.soc.lower())), None)
