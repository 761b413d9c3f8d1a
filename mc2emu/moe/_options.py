"""The keyword options of the expert-parallel operators. None always means the default."""

from __future__ import annotations

from typing import TypedDict

from numpy.typing import ArrayLike, DTypeLike

from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.formats._format import EncodingLike


class WireOptions(TypedDict, total=False):
    """The options of every expert-parallel operator."""

    algorithm: str | Algorithm | None
    comm_format: EncodingLike | None
    scale_rule: str | None


class LayerOptions(WireOptions, total=False):
    """Adds the options that must be the same in a dispatch and its combine."""

    mask: ArrayLike | None
    shared_experts: int | None
    shared_ranks: int | None
    spread_shared: bool | None
    zero_experts: int | None
    copy_experts: int | None
    server_ranks: int | None


class DispatchOptions(LayerOptions, total=False):
    """The options of moe_dispatch."""

    weights: ArrayLike | None
    smooth_scales: ArrayLike | None
    scales: ArrayLike | None


class CombineOptions(LayerOptions, total=False):
    """The options of moe_combine."""

    original: ArrayLike | None
    shared_output: ArrayLike | None
    row_weights: ArrayLike | None
    counts: ArrayLike | None
    ordinals: ArrayLike | None
    sources: ArrayLike | None


class GroupedOptions(WireOptions, total=False):
    """The options of the grouped matmuls."""

    recv_counts: ArrayLike | None
    transpose_b: bool | None
    mm_a: ArrayLike | None
    mm_b: ArrayLike | None
    experts_per_turn: int | None
    accumulate: DTypeLike | None
    comm_mode: str | None
