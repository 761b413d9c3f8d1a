"""What a dry run does in place of the vendor's functions and of a router."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from mc2emu.calls._call import Call
from mc2emu.formats._dtypes import Array
from mc2emu.moe._router import typical_ids
from mc2emu.torch_npu._clock import fused, job

_routed = Counter[tuple[int, int]]()  # how many tokens each size of router has had
_shapes: dict[str, Any] = {}


class SkippedError(Exception):
    """A function's call has been checked and timed, and there are no ranks to run it with."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.values: Mapping[int, Array] = {}  # of those results that later costs depend on


def is_large(tensors: Iterable[torch.Tensor]) -> bool:
    """Tell whether this is a dry run that skips a kernel on these tensors."""
    return bool(job().dry_ranks) and any(map(torch.ops.mc2emu.is_large.default, tensors))


def forgotten(results: Any) -> Any:
    """Mark some results' values as unknown."""
    tree_map_only(torch.Tensor, lambda x: x.is_npu and torch.ops.mc2emu.forget.default(x), results)
    return results


def skipped(rule: Callable[..., Any], name: str, device: torch.device, /, *call: Any) -> Any:
    """Return a function's results as zeros. `call` is its args and kwargs, for its shape `rule`."""
    key = repr((name, tree_map_only(torch.Tensor, lambda x: (x.shape, x.stride(), x.dtype), call)))
    if key not in _shapes:
        args, kwargs = tree_map_only(torch.Tensor, lambda x: _like(x, "meta"), call)
        _shapes[key] = rule(*args, **kwargs)
    return forgotten(tree_map_only(torch.Tensor, lambda x: _like(x, device), _shapes[key]))


def route(indices: torch.Tensor, experts: int) -> None:
    """Write the experts of a router's next tokens."""
    tokens, top_k = indices.shape[:-1].numel(), indices.shape[-1]
    # Only a decode step needs to go on from the last. A checkpoint must get the same ids again.
    first = 0 if indices.numel() >= experts else _routed[top_k, experts]
    ranks = job().expert_ranks or job().dry_ranks
    ids = typical_ids(range(first, first + tokens), top_k, experts, job().skew, ranks)
    indices.copy_(torch.from_numpy(ids).view(indices.shape))
    _routed[top_k, experts] += tokens


def vary_peers(counts: torch.Tensor, tokens: int, top_k: int) -> None:
    """In a dry run, give each rank of a gathered (ranks, experts) table tokens of its own."""
    if job().dry_ranks:
        ranks, experts = counts.shape
        ids = typical_ids(range(ranks * tokens), top_k, experts, job().skew, ranks)
        table = np.array([np.bincount(x, minlength=experts) for x in ids.reshape(ranks, -1)])
        with fused("an all-gather's values", counts.device):  # which takes no time
            counts.copy_(torch.from_numpy(table))


def restart_routers() -> None:
    """Give each router its first tokens next."""
    _routed.clear()


def _like(x: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
