"""Attention for training and for inference, in float32 with one rounding."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, pairwise
from typing import Any

import torch

from mc2emu.torch_npu._registration import Args, Function, by_autograd, registered
from mc2emu.torch_npu._rules import NotEmulatedError, either, not_emulated
from mc2emu.torch_npu._tensors import Tensor
from mc2emu.torch_npu.formulas._attention_costs import inference_cost, training_cost
from mc2emu.torch_npu.formulas._common import FLOATS, HALVES, expect, wide
from mc2emu.torch_npu.formulas._heads import Mask, attend, from_heads, pages, to_heads

_ALL = 2**31 - 1
_COPIES = 8  # of each row's maximum and sum, which fill a 32-byte block on the device
_INFER_LAYOUTS = (
    *("BSH", "BSND", "BNSD", "TND", "NTD", "BNSD_BSND", "BSH_BNSD", "BSND_BNSD"),
    *("BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "TND_NTD", "NTD_TND"),
)


def _with_the_same_dropout(
    function: Function, args: Args, constants: Sequence[Any], gradient: Tensor
) -> Mapping[str, Tensor | None]:
    if args.keep_prob < 1 and type(gradient) is not Tensor:  # a graph would fix the seed
        raise NotEmulatedError(
            "a traced gradient of npu_fusion_attention's dropout is not emulated"
        )
    args.seed, args.offset, _ = constants
    return by_autograd(function, args, constants, gradient)


@registered(backward=_with_the_same_dropout, cost=training_cost)
def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _ALL,
    next_tockens: int = _ALL,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    """Return dropout(softmax((query @ key.T + pse) * scale)) @ value, without what is masked.

    The other results are each row's maximum and sum, an empty tensor, and the dropout's seed,
    offset and number of elements. Under "TND" the two lists have the ends of the sequences.
    """
    not_emulated(padding_mask=padding_mask, prefix=prefix or None, dropout_mask=dropout_mask)
    either(layout := input_layout.upper(), "input_layout", "BSH", "SBH", "BSND", "BNSD", "TND")
    expect(*FLOATS, query=query)
    expect(query.dtype, key=key, value=value)
    if not 0 < keep_prob <= 1:
        raise ValueError(f"keep_prob must be above 0 and at most 1, got {keep_prob}")
    q = to_heads(query, "query", layout, head_num)
    k = to_heads(key, "key", layout, key.shape[-1] // q.shape[-1] if "H" in layout else None)
    v = to_heads(value, "value", layout, k.shape[1])
    mask = Mask(atten_mask, sparse_mode, pre_tockens, next_tockens)
    spans = [(slice(None), slice(None))]
    if packed := layout == "TND":
        not_emulated(**{'pse under "TND"': pse})
        rows, columns = (
            _spans(actual_seq_qlen, "actual_seq_qlen", q),
            _spans(actual_seq_kvlen, "actual_seq_kvlen", k),
        )
        spans = list(_paired(rows, columns))
    elif pse is not None and pse.shape[-2] not in (1, q.shape[2]):
        raise NotEmulatedError("a compressed pse is not emulated")
    generator = None
    if keep_prob < 1 and type(q) is Tensor and not q.is_meta:
        seed = seed or int(torch.randint(1, 2**62, (), device=q.device))
        generator = torch.Generator(q.device).manual_seed(seed + offset)
    bias, parts = None if pse is None else wide(pse) * scale, []
    for own, other in spans:
        own_q, own_k, own_v = q[:, :, own], k[:, :, other], v[:, :, other]
        hidden = mask.hidden(own_q.shape[2], own_k.shape[2], q.device)
        parts.append(attend(own_q, own_k, own_v, scale, bias, hidden, sink, keep_prob, generator))
    outs, *statistics = zip(*parts, strict=True)
    most, total = (_repeated(each, packed, softmax_layout == "TND") for each in statistics)
    numbers = sum(
        x.shape[:3].numel() * k[:, :, s].shape[2] for x, (_, s) in zip(outs, spans, strict=True)
    )
    out = from_heads(_joined(outs, q.shape[2]), layout).to(query.dtype)
    return out, most, total, query.new_empty(0), seed, offset, numbers if keep_prob < 1 else 0


@registered(cost=inference_cost)
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Sequence[int] | None = None,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    dequant_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    key_antiquant_scale: Tensor | None = None,
    key_antiquant_offset: Tensor | None = None,
    value_antiquant_scale: Tensor | None = None,
    value_antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    query_padding_size: Tensor | None = None,
    kv_padding_size: Tensor | None = None,
    key_shared_prefix: Tensor | None = None,
    value_shared_prefix: Tensor | None = None,
    actual_shared_prefix_len: Sequence[int] | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    key_rope_antiquant_scale: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = _ALL,
    next_tokens: int = _ALL,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return softmax(query @ key.T * scale + pse_shift) @ value, and each row's log-sum-exp.

    With a `block_table`, key and value are a paged cache. The lists have the lengths of the
    sequences, or their ends in a tensor that packs them. The two ropes continue each head.
    """
    words = "quant_scale", "quant_offset", "padding", "prefix"
    not_emulated(**{name: x for name, x in locals().items() if any(w in name for w in words)})
    either(input_layout, "input_layout", *_INFER_LAYOUTS)
    layout, out_layout = input_layout.split("_")[0], input_layout.split("_")[-1]
    expect(*HALVES, query=query)
    expect(query.dtype, key=key, value=value, query_rope=query_rope, key_rope=key_rope)
    if (query_rope is None) != (key_rope is None):
        raise ValueError("query_rope and key_rope must be given together")
    heads, packed = num_key_value_heads or num_heads, "T" in layout
    queries = [x for x in (query, query_rope) if x is not None]
    q = torch.cat([to_heads(x, "query", layout, num_heads) for x in queries], -1)
    if packed:
        rows = [(0, each) for each in _spans(actual_seq_lengths, "actual_seq_lengths", q)]
    else:
        rows = list(
            enumerate(_starts(actual_seq_lengths, "actual_seq_lengths", len(q), q.shape[2]))
        )
    stored = [x for x in (value, key, key_rope) if x is not None]
    count = 1 if q.is_meta else len(rows)  # one sequence gives the shapes
    if block_table is not None:
        if actual_seq_lengths_kv is None:
            raise ValueError("a block_table needs actual_seq_lengths_kv")
        room = block_table.shape[-1] * block_size
        spans = _starts(actual_seq_lengths_kv, "actual_seq_lengths_kv", len(rows), room)
        sequences = [
            [pages(x, heads, block_size, block_table[at], span.stop) for x in stored]
            for at, span in enumerate(spans[:count])
        ]
    else:
        whole = [to_heads(x, "key and value", layout, heads) for x in stored]
        if packed:
            spans = _spans(actual_seq_lengths_kv, "actual_seq_lengths_kv", whole[0])
        else:
            spans = _starts(
                actual_seq_lengths_kv, "actual_seq_lengths_kv", len(q), whole[0].shape[2]
            )
        pairs = islice(_paired(rows, spans), count)
        sequences = [[x[at, None, :, span] for x in whole] for (at, _), span in pairs]
    mask = Mask(atten_mask, sparse_mode, pre_tokens, next_tokens)
    if q.shape[2] == 1 and not packed and query_rope is None:  # then the mask is just a mask
        mask = Mask.of_one_row(atten_mask, sparse_mode)
    out = q.new_zeros(*q.shape[:3], sequences[0][0].shape[-1], dtype=torch.float32)
    lse = out.new_full((*q.shape[:3], 1), torch.inf)  # which marks a row that attends to nothing
    for (at, span), (v, *k) in zip(rows[:count], sequences, strict=True):
        own = q[at, None, :, span]
        sizes = own.shape[2], v.shape[2]
        bias = None if pse_shift is None else _of_batch(pse_shift, at)[..., : sizes[0], : sizes[1]]
        hidden = mask.hidden(*sizes, q.device)
        hidden = hidden if hidden is None else _of_batch(hidden, at)
        part, most, total = attend(own, torch.cat(k, -1), v, scale, bias, hidden)
        out[at, :, span] = part[0]
        lse[at, :, span] = torch.where(total > 0, most + total.log(), torch.inf)[0]
    lse = from_heads(lse, "TND") if packed else lse
    return from_heads(out, out_layout).to(query.dtype), lse if softmax_lse_flag else out.new_zeros(
        1
    )


def _spans(ends: Sequence[int] | None, name: str, x: Tensor) -> list[slice]:
    """Return the sequences that a tensor packs. Zeros at the end stand for no sequence."""
    bounds = [0, *(ends if ends is not None else ())]
    while len(bounds) > 2 and not bounds[-1]:
        bounds.pop()
    if len(bounds) < 2 or bounds != sorted(bounds) or bounds[-1] > x.shape[2]:
        raise ValueError(f"{name} must be running sums up to {x.shape[2]}, got {ends}")
    return [slice(*pair) for pair in pairwise(bounds)]


def _starts(lengths: Sequence[int] | None, name: str, count: int, most: int) -> list[slice]:
    """Return the valid part of each of `count` sequences. One length serves for all."""
    own = [most] if lengths is None or not len(lengths) else list(lengths)
    own = own * count if len(own) == 1 else own[:count]
    if len(own) < count or not all(0 <= length <= most for length in own):
        raise ValueError(f"{name} must have {count} lengths of at most {most}, got {lengths}")
    return [slice(length) for length in own]


def _paired(rows: Sequence[Any], columns: Sequence[slice]) -> Iterator[tuple[Any, slice]]:
    if len(rows) != len(columns):
        raise ValueError(f"query has {len(rows)} sequences, and key has {len(columns)}")
    return zip(rows, columns, strict=True)


def _of_batch(x: Tensor, at: int) -> Tensor:
    return x[at : at + 1] if x.dim() == 4 and len(x) > 1 else x


def _joined(parts: Sequence[Tensor], rows: int) -> Tensor:
    whole = torch.cat(list(parts), 2)
    return torch.nn.functional.pad(whole, (0, 0, 0, rows - whole.shape[2]))


def _repeated(parts: Sequence[Tensor], packed: bool, by_token: bool) -> Tensor:
    """Lay out a number for each row. Packed sequences are by default each in head order."""
    whole = torch.cat(list(parts), 2)
    if packed:
        whole = from_heads(whole, "TND")
        whole = whole if by_token else torch.cat([x.flatten() for x in parts]).view(whole.shape)
    return whole.float().tile(_COPIES)
