"""The sizes of the vendor's attention calls, for their predicted time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import cycle, islice, pairwise
from typing import Any

from mc2emu.torch_npu._costs import Kernel, Operand, attention
from mc2emu.torch_npu._registration import Args
from mc2emu.torch_npu._tensors import Tensor


def training_cost(args: Args, results: Any) -> Kernel:
    """Describe a call of npu_fusion_attention."""
    layout, query, key = args.input_layout.upper(), args.query, args.key
    size = query.shape[-1] // (args.head_num if "H" in layout else 1)
    kv_heads = key.shape[-1] // size if "H" in layout else key.shape[layout.index("N")]
    lists = (args.actual_seq_qlen, args.actual_seq_kvlen) if "T" in layout else (None, None)
    rows, columns = _lengths(query, layout, lists[0]), _lengths(key, layout, lists[1])
    dims = size, args.value.shape[-1] // (kv_heads if "H" in layout else 1)
    sizes = {"causal": _is_causal(args, args.next_tockens), "dtype": Operand.of(query).kind}
    return attention(zip(rows, columns, strict=False), (args.head_num, kv_heads), dims, **sizes)


def inference_cost(args: Args, results: Any) -> Kernel:
    """Describe a call of npu_fused_infer_attention_score."""
    layout, value = args.input_layout.split("_")[0], args.value
    heads = args.num_heads, args.num_key_value_heads or args.num_heads
    rows = _lengths(args.query, layout, args.actual_seq_lengths)
    if is_paged := args.block_table is not None:
        columns: Iterable[int] = cycle(map(int, args.actual_seq_lengths_kv))
    else:
        columns = _lengths(args.key, layout, args.actual_seq_lengths_kv)
    width = sum(x.shape[-1] for x in (args.query, args.query_rope) if x is not None)
    joins_heads = value.dim() == 3 if is_paged else "H" in layout
    dims = width // (heads[0] if "H" in layout else 1), value.shape[-1] // heads[1] ** joins_heads
    sizes = {"causal": _is_causal(args, args.next_tokens), "dtype": Operand.of(value).kind}
    sizes["shares_cache"] = args.key.data_ptr() == value.data_ptr()
    return attention(zip(rows, columns, strict=False), heads, dims, **sizes)


def _lengths(x: Tensor, layout: str, listed: Sequence[int] | None) -> list[int]:
    """Return each sequence's rows. A list has their ends if the layout packs them."""
    numbers = [] if listed is None else list(map(int, listed))
    if "T" in layout:
        return [stop - start for start, stop in pairwise([0, *numbers]) if stop >= start]
    batch: int = x.shape[layout.index("B")]
    return [*islice(cycle(numbers or [x.shape[layout.index("S")]]), batch)]


def _is_causal(args: Args, after: int) -> bool:
    """Tell whether the kernel can leave out the blocks above the diagonal."""
    mode = args.sparse_mode
    return args.atten_mask is not None and (mode in (2, 3) or (mode != 1 and after <= 0))
