"""Writes to a key-value cache, or to any tensor by indices."""

from __future__ import annotations

import torch

from mc2emu.torch_npu._registration import registered
from mc2emu.torch_npu._rules import either, not_emulated
from mc2emu.torch_npu._tensors import Tensor
from mc2emu.torch_npu.formulas._common import INDICES, expect, expect_shape


@registered(lambda _: None, writes=["key_cache", "value_cache"])
def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    compress_lens: Tensor | None = None,
    compress_seq_offsets: Tensor | None = None,
    seq_lens: Tensor | None = None,
    cache_mode: str | None = "PA_NZ",
) -> None:
    """Write each token's (heads, size) key and value to its slot. A negative slot is skipped.

    A cache is (blocks, block size, heads, size), or under "PA_NZ" (blocks, pieces, block size,
    piece), where the pieces make up a token's heads.
    """
    not_emulated(
        compress_lens=compress_lens, compress_seq_offsets=compress_seq_offsets, seq_lens=seq_lens
    )
    either(cache_mode, "cache_mode", None, "Norm", "PA_NZ")
    expect(key.dtype, axes=3, key=key, value=value)
    expect(key.dtype, axes=4, key_cache=key_cache, value_cache=value_cache)
    expect(*INDICES, slot_mapping=slot_mapping)
    expect_shape(key.shape[:1], slot_mapping=slot_mapping)
    slots = slot_mapping[kept := slot_mapping >= 0].long()
    for name, rows, cache in ("key", key, key_cache), ("value", value, value_cache):
        cache = cache.transpose(1, 2) if cache_mode == "PA_NZ" else cache
        if rows.shape[1:].numel() != cache.shape[2:].numel():
            raise ValueError(
                f"a token of {name} has {rows.shape[1:].numel()} elements, and a slot of its cache "
                f"{cache.shape[2:].numel()} under cache_mode {cache_mode!r}"
            )
        size = cache.shape[1]
        _put(cache, (slots // size, slots % size), rows[kept].reshape(-1, *cache.shape[2:]))


@registered(lambda args: args.self, writes=["self"])
def npu_scatter_nd_update_(self: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Write `updates` where the rows of `indices` point. A row with a negative index is skipped."""
    expect(*INDICES, indices=indices)
    expect(self.dtype, updates=updates)
    if not indices.dim() or (depth := indices.shape[-1]) > self.dim():
        raise ValueError(f"a row of indices may have {self.dim()} entries, got {indices.shape}")
    expect_shape(indices.shape[:-1] + self.shape[depth:], updates=updates)
    kept = (indices >= 0).all(-1)
    _put(self, indices[kept].long().unbind(-1), updates[kept])
    return self


@registered(lambda args: args.self.new_empty(args.self.shape))
def npu_scatter_nd_update(self: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """As npu_scatter_nd_update_, on a copy."""
    return npu_scatter_nd_update_(
        self.clone(memory_format=torch.contiguous_format), indices, updates
    )


def _put(target: Tensor, indices: tuple[Tensor, ...], values: Tensor) -> None:
    """Write as integers, since torch cannot index every dtype."""
    bits = getattr(torch, f"int{8 * target.itemsize}")
    target.view(bits)[indices] = values.to(target.dtype).view(bits)
