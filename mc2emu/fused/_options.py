"""The keyword options of the fused operators. None always means the default."""

from __future__ import annotations

from typing import Literal, TypedDict

from numpy.typing import ArrayLike, DTypeLike

from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.formats._format import EncodingLike
from mc2emu.formats._levels import LevelsLike
from mc2emu.tiling._structs import Mc2Msg


class LocalOptions(TypedDict, total=False):
    """The options of any matmul."""

    bias: ArrayLike | None
    out_dtype: DTypeLike | None
    accumulate: DTypeLike
    transpose_b: bool
    dequant_scale: ArrayLike | None
    pertoken_scale: ArrayLike | None
    late_bias: ArrayLike | None
    antiquant_scale: ArrayLike | None
    antiquant_offset: ArrayLike | None
    antiquant_group_size: int | None


class MatmulOptions(LocalOptions, total=False):
    """The options of every fused operator."""

    algorithm: str | Algorithm | None
    tile_m: int | Literal["vendor"] | None
    comm_mode: str | None
    msg: Mc2Msg | None
    comm_format: EncodingLike | None
    scale_rule: str
    seed: int | None


class ReduceScatterOptions(MatmulOptions, total=False):
    """The options of the operators that sum over ranks."""

    x3: ArrayLike | None
    partial_format: LevelsLike | None
    deterministic: bool | str


class AllReduceOptions(ReduceScatterOptions, total=False):
    """The options of the operators that all-reduce."""

    gather_format: EncodingLike | None
    comm_quant_scale_1: ArrayLike | None
    comm_quant_scale_2: ArrayLike | None
