"""The keyword options of the operators. None always means the default."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from numpy.typing import ArrayLike, DTypeLike

from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.formats._format import EncodingLike
from mc2emu.tiling._structs import Mc2Msg


class MatmulOptions(TypedDict, total=False):
    """Those of every fused operator."""

    bias: ArrayLike | None
    out_dtype: DTypeLike | None
    algorithm: str | Algorithm | None
    tile_m: int | None
    msg: Mc2Msg | None
    comm_format: EncodingLike | None
    scale_rule: str
    accumulate: DTypeLike
    transpose_b: bool
    dequant_scale: ArrayLike | None
    pertoken_scale: ArrayLike | None
    antiquant_scale: ArrayLike | None
    antiquant_offset: ArrayLike | None
    antiquant_group_size: int | None


class ReduceScatterOptions(MatmulOptions, total=False):
    """Those of the operators that sum over ranks."""

    x3: ArrayLike | None
    partial_format: EncodingLike | None
    deterministic: bool


class AllReduceOptions(ReduceScatterOptions, total=False):
    """Those of the operators that all-reduce."""

    gather_format: EncodingLike | None
    comm_quant_scale_1: ArrayLike | None
    comm_quant_scale_2: ArrayLike | None


COLLECTIVE_OF = {
    "matmul_all_reduce": "all_reduce",
    "matmul_reduce_scatter": "reduce_scatter",
    "all_gather_matmul": "all_gather",
    "matmul_all_reduce_add_rms_norm": "all_reduce",
}
OPTION_NAMES = {
    "matmul_all_reduce": {*AllReduceOptions.__annotations__},
    "matmul_reduce_scatter": {*ReduceScatterOptions.__annotations__},
    "all_gather_matmul": {*MatmulOptions.__annotations__, "return_gathered"},
    "matmul_all_reduce_add_rms_norm": {*AllReduceOptions.__annotations__, "epsilon"},
}
_OF_A_SUM = {"algorithm", "out_dtype", "partial_format", "deterministic"}
# Every operator, the plain collectives first, with the names of its options.
OPERATORS = {
    "reduce_scatter": _OF_A_SUM,
    "all_reduce": _OF_A_SUM | {"gather_format"},
    "all_gather": {"algorithm"},
    **OPTION_NAMES,
}
# The vendor's sums of quantized tensors: the collective and the algorithm that each is.
QUANT_SUMS = {
    "quant_all_reduce": ("all_reduce", "oneshot"),
    "quant_reduce_scatter": ("reduce_scatter", "fullmesh"),
}
SUMS = {
    **dict.fromkeys(QUANT_SUMS, frozenset({"out_dtype"})),
    **{op: frozenset(OPERATORS[op]) for op in ("all_reduce", "reduce_scatter")},
}


def sum_named(op: str, options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the collective that one of SUMS is, and the options that make it so."""
    if op not in SUMS:
        raise ValueError(f"op must be one of {', '.join(SUMS)}, got {op!r}")
    if stray := options.keys() - SUMS[op]:
        raise TypeError(f"{op} has no option {min(stray)!r}")
    collective, algorithm = QUANT_SUMS.get(op, (op, "fullmesh"))
    return collective, {**options, "algorithm": options.get("algorithm") or algorithm}


def check_names(op: str, names: Iterable[str]) -> None:
    """Raise unless `op` is a fused operator with options of these names."""
    if op not in OPTION_NAMES:
        raise ValueError(f"op must be one of {', '.join(OPTION_NAMES)}, got {op!r}")
    if stray := set(names) - OPTION_NAMES[op]:
        raise TypeError(f"{op} has no option {min(stray)!r}")
