"""What dispatch and combine have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from mc2emu.formats._dtypes import Array, as_array
from mc2emu.formats._format import parse_scale_rule
from mc2emu.formats._layout import ceil_div
from mc2emu.fused._jobs import Job
from mc2emu.moe._call import Arguments, ChipTraits, Routed, RoutedWork, is_balanced, wire_fields
from mc2emu.moe._carrier import Arrivals
from mc2emu.moe._routing import ExpertLayer, Pairs, expert_layer
from mc2emu.moe._wire import RowWire
from mc2emu.moe._workload import checked_ids

HIERARCHY = "hierarchy"


@dataclass(frozen=True, kw_only=True)
class TokenCall(Routed):
    """A dispatch or a combine."""

    private: ClassVar[tuple[str, ...]] = (*Routed.private, "layer", "mask_axes", "returns")

    layer: ExpertLayer
    top_k: int
    mask_axes: int
    returns: bool  # whether rows go back to their tokens
    extras: tuple[str, ...]  # the optional tensors that it was given
    global_bs: int | None = None  # the vendor's argument: capacity in tokens, over all ranks

    @property
    def most_tokens(self) -> int:
        """The number of tokens per rank that the buffers must hold."""
        return ceil_div(self.global_bs, self.layer.ranks) if self.global_bs else self.tokens

    def agreed(self) -> dict[str, Any]:
        return super().agreed() | self.layer._asdict()

    def describe(self) -> dict[str, Any]:
        name = self.turn.algorithm.name
        if self.layer.server_ranks:
            name = HIERARCHY if name == "fullmesh" else f"{HIERARCHY} of {name}"
        return super().describe() | {"algorithm": name}

    def sizes(self) -> dict[str, int]:
        size = self.tokens * self.top_k * self.row_bytes
        return super().sizes() | {"top_k": self.top_k, "bytes": size}


class TokenWork(RoutedWork):
    """One rank's part in a dispatch or a combine: its tokens, and where each slot goes."""

    call: TokenCall
    _held: Array  # the bytes of the rows that this rank sends next
    _arrived: Arrivals
    returns: ClassVar[bool]
    extras: ClassVar[tuple[str, ...]]  # the optional tensors that all ranks or none must give

    def __init__(
        self, op: str, rank: int, ranks: int, given: Arguments, traits: ChipTraits
    ) -> None:
        self._rank, self._layer, self._traits = rank, expert_layer(ranks, given), traits
        ids, mask = as_array(given.get("expert_ids")), given.get("mask")
        self._ids = checked_ids(ids, self._layer.ids, None if mask is None else _active(mask, ids))
        self._places = self._layer.places(rank, self._ids)
        rule = parse_scale_rule(given.get("scale_rule"))
        dtype, hidden, self._wire = self._check_arguments(given, rule)
        self.call = TokenCall(
            **wire_fields(op, ranks, dtype, hidden, self._wire, rule, given),
            experts=self._layer.experts,
            tokens=len(ids),
            layer=self._layer,
            top_k=ids.shape[1],
            mask_axes=0 if mask is None else np.ndim(mask),
            returns=self.returns,
            extras=tuple(name for name in self.extras if name in given),
        )

    @abstractmethod
    def _check_arguments(self, given: Arguments, rule: str) -> tuple[str, int, RowWire]:
        """Check the other tensors and set `table`. Return the rows' dtype, length and RowWire."""

    def _routed(self, pairs: Pairs, places: Sequence[Array], jobs: Sequence[Job]) -> Routed:
        balanced = is_balanced(pairs.received[self._layer.shared_ranks :])
        return replace(self.call, tokens=max(map(len, places)), balanced=balanced, jobs=tuple(jobs))


def _active(given: Any, ids: Array) -> Array:
    mask = as_array(given)
    if mask.dtype != bool or mask.shape not in (ids.shape, ids.shape[:1]):
        raise ValueError(
            f"mask must be bool of shape {ids.shape[:1]} or {ids.shape}, got {mask.dtype} of "
            f"shape {mask.shape}"
        )
    return np.broadcast_to(mask.T, ids.shape[::-1]).T
