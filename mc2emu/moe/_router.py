"""The choices of a router that has no scores."""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import count

import numpy as np

from mc2emu._arguments import number_above, whole_number
from mc2emu._memory import require_memory
from mc2emu.formats._dtypes import Array

_DRAWN_TOKENS = 4096  # after which a skewed router repeats itself


def checked_skew(skew: float, name: str = "skew") -> float:
    """Raise unless this is a router's skew."""
    if skew != skew or not 0 <= number_above(skew, name, -math.inf) <= 100:
        raise ValueError(f"{name} must be from 0 to 100, got {skew!r}")
    return skew


def random_ids(shape: tuple[int, int, int], experts: int, skew: float, seed: int) -> list[Array]:
    """The i-th most popular expert is drawn in proportion to 1 / i^skew, without replacement."""
    ranks, tokens, top_k = shape
    if top_k > experts:
        raise ValueError(f"top_k is {top_k}, but there are only {experts} experts")
    require_memory(8 * tokens * (3 * experts + ranks * top_k), "the router's choices")
    rng = np.random.default_rng(whole_number(seed, "seed", 0))
    logits = -checked_skew(skew) * np.log1p(rng.permutation(experts))
    noisy = (logits + rng.gumbel(size=(tokens, experts)) for _ in range(ranks))
    return [np.argsort(-each, axis=1)[:, :top_k].copy() for each in noisy]


def typical_ids(tokens: range, top_k: int, experts: int, skew: float = 0, ranks: int = 1) -> Array:
    """Return the experts of some tokens. With no skew they take turns; else rank 0 is busiest."""
    numbers = np.array(tokens, np.int64)
    if skew and top_k:
        ids = _drawn(top_k, experts, skew)[numbers % _DRAWN_TOKENS]
        local = experts // math.gcd(experts, ranks)
        busiest = np.bincount(ids.ravel() // local, minlength=1).argmax()
        return np.asarray((ids - busiest * local) % experts)
    # This step spreads a token's experts over the ranks.
    step = next(x for x in count(experts // max(top_k, 1)) if math.gcd(x, experts) == 1)
    return (numbers[:, None] * top_k + np.arange(top_k)) * step % experts


@lru_cache(maxsize=8)
def _drawn(top_k: int, experts: int, skew: float) -> Array:
    return random_ids((1, _DRAWN_TOKENS, top_k), experts, skew, 0)[0]
