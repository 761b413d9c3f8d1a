"""Synthetic MoE workloads: a layer's sizes and its router's choices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mc2emu._arguments import number_above, whole_number
from mc2emu._limits import check_size, rank_count
from mc2emu._memory import require_memory
from mc2emu.formats._dtypes import Array, DType, as_array, plain_dtype

Maker = Callable[[tuple[int, ...]], Array]  # makes a tensor of a given shape

# A decode step of a large model.
DEFAULTS = {"tokens": 128, "hidden": 7168, "experts": 256, "top_k": 8, "n": 256}


class RoutedLoad(NamedTuple):
    """A workload. `n` is the width of an expert's product in a grouped matmul."""

    ids: Sequence[Array]  # each rank's (tokens, top_k)
    experts: int
    hidden: int
    n: int
    dtype: DType

    @property
    def ranks(self) -> int:
        """The number of ranks."""
        return len(self.ids)

    def blank(self, shape: tuple[int, ...]) -> Array:
        """Make a tensor that takes no memory, for a call that is only predicted."""
        return np.broadcast_to(np.zeros((), self.dtype), shape)


def workload(
    ranks: int | None,
    *,
    expert_ids: Sequence[ArrayLike] | None = None,
    skew: float | None = None,
    dtype: Any = None,
    seed: int | None = None,
    **sizes: int | None,
) -> RoutedLoad:
    """Build a workload from the sizes named in DEFAULTS. The ids are random unless given."""
    own = {name: whole_number(x, name, 1) for name, x in sizes.items() if x is not None}
    tokens, hidden, experts, top_k, n = (DEFAULTS | own).values()
    if expert_ids is None:
        ranks = rank_count(8 if ranks is None else ranks)
        ids = _random_ids((ranks, tokens, top_k), experts, skew or 0.0, seed or 0)
    elif skew is not None or own.keys() & {"tokens", "top_k"}:
        raise ValueError("expert_ids decide tokens, top_k and skew, so leave those out")
    else:
        ids = [checked_ids(x, experts, whose=f"rank {r}'s ") for r, x in enumerate(expert_ids)]
        if len(widths := {x.shape[1] for x in ids}) > 1:
            raise ValueError(f"all ranks' expert_ids must have one top_k, got {sorted(widths)}")
        if ranks not in (None, rank_count(len(ids))):
            raise ValueError(f"expert_ids are for {len(ids)} ranks, not {ranks}")
    check_size(sum(x.size for x in ids), max(hidden, n))
    return RoutedLoad(ids, experts, hidden, n, plain_dtype(dtype or "bfloat16", "dtype"))


def checked_ids(
    given: ArrayLike, limit: int, active: Array | None = None, whose: str = ""
) -> Array:
    """Check expert ids, and set inactive ones to -1. On the NPU, bad ids are undefined."""
    ids = as_array(given)
    if ids.dtype.kind not in "iu" or ids.ndim != 2 or not ids.shape[1]:
        raise ValueError(
            f"{whose}expert_ids must be integers of shape (tokens, top_k), got {ids.dtype} "
            f"of shape {ids.shape}"
        )
    active = np.ones(ids.shape, bool) if active is None else active
    for token, slot in np.argwhere(active & ((ids < 0) | (ids >= limit)))[:1].tolist():
        raise ValueError(
            f"{whose}expert_ids[{token}, {slot}] is {ids[token, slot]}, outside 0 to {limit - 1}"
        )
    used = np.where(active, ids.astype(np.int64), -1)
    ordered = np.sort(used, axis=1)
    repeats = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
    for token, slot in np.argwhere(repeats)[:1].tolist():
        raise ValueError(f"{whose}expert_ids[{token}] repeats expert {ordered[token, slot]}")
    return used


def _random_ids(shape: tuple[int, int, int], experts: int, skew: float, seed: int) -> list[Array]:
    """The i-th most popular expert is drawn in proportion to 1 / i^skew, without replacement."""
    ranks, tokens, top_k = shape
    if top_k > experts:
        raise ValueError(f"top_k is {top_k}, but there are only {experts} experts")
    require_memory(8 * tokens * (3 * experts + ranks * top_k), "the router's choices")
    rng = np.random.default_rng(whole_number(seed, "seed", 0))
    if not 0 <= number_above(skew, "skew", -math.inf) <= 100:
        raise ValueError(f"skew must be from 0 to 100, got {skew!r}")
    logits = -skew * np.log1p(rng.permutation(experts))
    noisy = (logits + rng.gumbel(size=(tokens, experts)) for _ in range(ranks))
    return [np.argsort(-each, axis=1)[:, :top_k].copy() for each in noisy]
