"""Sorting tokens by expert, and adding the experts' rows back together."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from mc2emu.torch_npu._kinds import DTypeCode
from mc2emu.torch_npu._registration import Args, by_autograd, registered
from mc2emu.torch_npu._rules import NotEmulatedError, either, not_emulated
from mc2emu.torch_npu._tensors import Tensor
from mc2emu.torch_npu.formulas._common import (
    FLOATS,
    INDICES,
    as_int8,
    expect,
    expect_shape,
    int8_rows,
    inverse,
    only_first,
    segment_of,
    wide,
)


@registered(backward=by_autograd)
def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    """Return a row for each (token, slot) pair, sorted by expert, and each pair's place.

    A positive `num_out_tokens` keeps that many rows, and a negative one drops that many.
    """
    not_emulated(padded_mode=padded_mode or None)
    expect(*FLOATS, torch.int8, axes=2, tokens=tokens)
    expect(*INDICES, axes=(1, 2), indices=indices)
    expect_shape((len(tokens), *indices.shape[1:]), indices=indices)
    order = indices.flatten().argsort(stable=True)
    picked = order[: num_out_tokens or None] // indices.shape[1:].numel()
    # Widened, so that the gradients of a token's copies are added in float32.
    rows = (wide(tokens) if tokens.requires_grad else tokens).index_select(0, picked)
    return rows.to(tokens.dtype), inverse(order).int()


@registered(backward=by_autograd)
def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> Tensor:
    """Add each token's rows, weighted by `probs`. A place beyond the last row counts as zeros."""
    not_emulated(padded_mode=padded_mode or None)
    expect(*FLOATS, axes=2, permuted_tokens=permuted_tokens, probs=probs)
    expect(*INDICES, axes=1, sorted_indices=sorted_indices)
    shape = (len(sorted_indices), 1) if probs is None else probs.shape
    expect_shape((shape[0] * shape[1],), sorted_indices=sorted_indices)
    rows = _rows_at(permuted_tokens, sorted_indices.view(shape))
    return _weighted_sum(rows, probs).to(permuted_tokens.dtype)


def _finalized(args: Args) -> Tensor:
    slots = args.k or 1 if args.scales is None else args.scales.shape[1]
    rows = args.expanded_permuted_rows
    return rows.new_empty(len(args.expanded_src_to_dst_row) // slots, rows.shape[-1])


@registered(_finalized)
def npu_moe_finalize_routing(
    expanded_permuted_rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    expanded_src_to_dst_row: Tensor,
    export_for_source_row: Tensor | None,
    drop_pad_mode: int | None = 0,
    k: int | None = 1,
) -> Tensor:
    """Return skip1 + skip2 + the sum over each token's slots of scales * (its row + its bias).

    The places are listed slot by slot, or token by token under `drop_pad_mode` 2 and 3. A place of
    -1 counts as zeros.
    """
    either(mode := drop_pad_mode or 0, "drop_pad_mode", 0, 1, 2, 3)
    expect(*FLOATS, axes=3 if mode % 2 else 2, expanded_permuted_rows=expanded_permuted_rows)
    expect(torch.int32, axes=1, expanded_src_to_dst_row=(places := expanded_src_to_dst_row))
    slots = k or 1 if scales is None else scales.shape[1]
    places = places.view(-1, slots) if mode > 1 else places.view(slots, -1).t()
    expect_shape(places.shape, scales=scales, export_for_source_row=export_for_source_row)
    rows = _rows_at(expanded_permuted_rows.flatten(0, -2), places)
    if bias is not None:
        if export_for_source_row is None:
            raise ValueError("a bias needs export_for_source_row, which has each slot's expert")
        rows = rows + bias[export_for_source_row.long()]
    total = _weighted_sum(rows, scales)
    expect_shape(total.shape, skip1=skip1, skip2=skip2)
    return sum((x for x in (skip1, skip2) if x is not None), total).to(expanded_permuted_rows.dtype)


@registered()
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    active_num: int = -1,
    expert_capacity: int = -1,
    expert_num: int = -1,
    drop_pad_mode: int = 0,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: Sequence[int] | None = None,
    row_idx_type: int = 0,
    x_dtype: DTypeCode | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sort the (token, slot) pairs of the active experts, and perhaps quantize their rows to int8.

    Return the rows; each pair's place or -1, or under `row_idx_type` 1 each place's pair; the
    experts' running sums, counts, or (expert, count) pairs; and the rows' scales. Under
    `drop_pad_mode` 1 each expert has `expert_capacity` rows.
    """
    not_emulated(x_dtype=None if x_dtype == x.dtype else x_dtype)
    if quant_mode not in (-1, 0, 1) or (
        scale is not None and x.itemsize == 1 and x.is_floating_point()
    ):
        raise NotEmulatedError(f"quant_mode {quant_mode} of {x.dtype} is not emulated")
    either(expert_tokens_num_type, "expert_tokens_num_type", 0, 1, 2)
    either(drop_pad_mode, "drop_pad_mode", 0, 1)
    either(row_idx_type, "row_idx_type", *([0] if drop_pad_mode else [0, 1]))
    expect(*FLOATS, torch.int8, axes=2, x=x)
    expect(torch.int32, axes=2, expert_idx=expert_idx)
    expect_shape((len(x), slots := expert_idx.shape[1]), expert_idx=expert_idx)
    first, end = active_expert_range or (0, expert_num)
    if not 0 <= first < end <= expert_num:
        raise ValueError(f"the active experts must be some of {expert_num}, got {first} to {end}")
    count, ids = end - first, expert_idx.flatten().long() - first
    ids, order = ids.where(ids >= 0, 2**31).sort(stable=True)
    ids = ids.clamp(max=count)  # which stands for all the experts that are not active
    counts = ids.new_zeros(count + 1).scatter_add_(0, ids, torch.ones_like(ids))
    places = torch.arange(len(ids), device=x.device)
    if drop_pad_mode:
        if not 0 < expert_capacity <= len(x):
            raise ValueError(f"expert_capacity must be 1 to {len(x)}, got {expert_capacity}")
        within = places - (counts.cumsum(0) - counts)[ids]
        places = (ids * expert_capacity + within).where(within < expert_capacity, -1)
    places, counts = places.where(ids < count, -1), counts[:-1]
    rows, scales = _expanded(x, order // slots, ids.clamp(max=count - 1), quant_mode, scale, offset)
    if drop_pad_mode:
        rows, scales = (_spread(each, places, count * expert_capacity) for each in (rows, scales))
        rows = rows.unflatten(0, (count, expert_capacity))
    else:
        kept = active_num if active_num > 0 else None
        rows, scales = (only_first(each[:kept], counts.sum()) for each in (rows, scales))
    numbers = order if row_idx_type else places[inverse(order)]
    if expert_tokens_num_type == 2:
        used = (counts == 0).int().argsort(stable=True)
        pairs = torch.stack([(used + first) * (counts[used] > 0), counts[used]], 1)
        counts = torch.nn.functional.pad(pairs, (0, 0, 0, expert_num - count))
    elif not (expert_tokens_num_type or drop_pad_mode):
        counts = counts.cumsum(0)
    return rows, numbers.int(), counts.clone(), scales


@registered()
def npu_moe_re_routing(
    tokens: Tensor,
    expert_token_num_per_rank: Tensor,
    *,
    per_token_scales: Tensor | None = None,
    expert_token_num_type: int = 1,
    idx_type: int = 0,
    tokens_dtype: DTypeCode | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sort rows that are in order of rank by expert.

    Return the rows, their scales, each one's old place (under `idx_type` 1, the new place of each
    old row), and each expert's count.
    """
    not_emulated(tokens_dtype=tokens_dtype)
    either(expert_token_num_type, "expert_token_num_type", 1)
    either(idx_type, "idx_type", 0, 1)
    expect(axes=2, tokens=tokens)
    expect(*INDICES, axes=2, expert_token_num_per_rank=(table := expert_token_num_per_rank))
    order = (segment_of(table.flatten(), len(tokens)) % table.shape[1]).argsort(stable=True)
    scales = (
        _unwritten(order) if per_token_scales is None else per_token_scales.index_select(0, order)
    )
    numbers = inverse(order) if idx_type else order
    return tokens.index_select(0, order), scales, numbers.int(), table.sum(0, dtype=table.dtype)


def _expanded(
    x: Tensor, tokens: Tensor, ids: Tensor, mode: int, scale: Tensor | None, offset: Tensor | None
) -> tuple[Tensor, Tensor]:
    rows, scale = x.index_select(0, tokens), scale if scale is None or scale.numel() else None
    if mode == 1:
        factors = 1 if scale is None else scale if len(scale) == 1 else scale[ids]
        return int8_rows(rows.float() * factors)
    if mode == -1:
        expect_shape(x.shape[:1], scale=scale)
        return rows, _unwritten(tokens) if scale is None else scale[tokens]
    if scale is None or offset is None:
        raise ValueError("quant_mode 0 needs a scale and an offset")
    # The device takes these steps in float16.
    return as_int8(rows.half() * scale.half() + offset.half()), _unwritten(tokens)


def _unwritten(like: Tensor) -> Tensor:
    return torch.full_like(like, torch.nan, dtype=torch.float32)


def _spread(rows: Tensor, places: Tensor, length: int) -> Tensor:
    """Put rows at their places among zeros. A place of -1 drops its row."""
    return rows.new_zeros(length + 1, *rows.shape[1:]).index_put_((places,), rows)[:-1]


def _rows_at(rows: Tensor, places: Tensor) -> Tensor:
    """Pick rows in float32. A place that is no row's gives zeros."""
    places = places.long().where((places >= 0) & (places < len(rows)), len(rows))
    return torch.nn.functional.pad(wide(rows), (0, 0, 0, 1))[places]


def _weighted_sum(rows: Tensor, weights: Tensor | None) -> Tensor:
    """Add along axis 1. A row of weight 0 may never have been written, so its NaN is dropped."""
    if weights is None:
        return rows.sum(1)
    weights = weights[..., None]
    return (rows.masked_fill((weights == 0) & rows.isnan(), 0) * weights).sum(1)
