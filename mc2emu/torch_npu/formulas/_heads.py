"""The parts of attention: layouts, masks, a paged cache, and the product itself."""

from __future__ import annotations

from typing import NamedTuple

import torch

from mc2emu.calls._kernels import CAUSAL_MASK
from mc2emu.formats._layout import ceil_div
from mc2emu.torch_npu._rules import NotEmulatedError, rule
from mc2emu.torch_npu._tensors import Tensor
from mc2emu.torch_npu.formulas._common import expect, wide


def _axes(layout: str) -> str:
    """Spell a layout in B, N, S and D. H is N and D together, and T is the S of a batch of one."""
    return "B" * ("T" in layout) + layout.replace("H", "ND").replace("T", "S")


def to_heads(x: Tensor, name: str, layout: str, heads: int | None) -> Tensor:
    """View a tensor as (batch, heads, rows, size)."""
    expect(axes=len(layout), **{f"{name} under {layout}": x})
    if "H" in layout and heads and not x.shape[-1] % heads:
        x = x.unflatten(-1, (heads, -1))
    elif "H" in layout or heads not in (None, x.shape[layout.index("N")]):
        raise ValueError(f"{name} must have {heads} heads under {layout}, got {tuple(x.shape)}")
    return (x[None] if "T" in layout else x).permute(*map(_axes(layout).index, "BNSD"))


def from_heads(x: Tensor, layout: str) -> Tensor:
    """Undo to_heads, into a contiguous tensor."""
    x = x.permute(*map("BNSD".index, _axes(layout))).contiguous()
    return x[0] if "T" in layout else x.flatten(-2) if "H" in layout else x


def pages(cache: Tensor, heads: int, block_size: int, blocks: Tensor, length: int) -> Tensor:
    """Read a sequence from a cache of (blocks, rows, H) or (blocks, heads, rows, D)."""
    if cache.dim() == 5:
        raise NotEmulatedError("a paged cache in the NZ layout is not emulated")
    own = to_heads(cache, "the cache", "BSH" if cache.dim() == 3 else "BNSD", heads)
    if own.shape[2] != block_size:
        raise ValueError(f"block_size is {block_size}, but the cache has blocks of {own.shape[2]}")
    own = own.index_select(0, blocks[: ceil_div(length, block_size)])
    return own.transpose(0, 1).flatten(1, 2)[None, :, :length]


class Mask(NamedTuple):
    """An `atten_mask` with its `sparse_mode`. Without a mask, the mode has no effect."""

    tensor: Tensor | None
    mode: int
    before: int  # how many tokens before and after its own a row sees, in modes 0 and 4
    after: int

    @staticmethod
    def of_one_row(tensor: Tensor | None, mode: int) -> Mask:
        """Return the mask of a decode step, which has a row for each batch."""
        if tensor is None or (mode > 1 and tensor.shape[-2:] == CAUSAL_MASK):
            return Mask(None, 0, 0, 0)
        return Mask(tensor[:, None, None] if tensor.dim() == 2 else tensor, 1, 0, 0)

    def hidden(self, rows: int, columns: int, device: torch.device) -> Tensor | None:
        """Return which keys each row may not see."""
        if (mask := self.tensor) is None:
            return None
        if self.mode not in range(5):
            raise NotEmulatedError(f"sparse_mode {self.mode} is not emulated; 0 to 4 are")
        expect(torch.bool, torch.int8, torch.uint8, axes=(2, 3, 4), atten_mask=mask)
        # From mode 3 on, the diagonal ends in the last row and the last column.
        ahead = torch.arange(columns, device=device) - torch.arange(rows, device=device)[:, None]
        ahead -= (columns - rows) * (self.mode > 2)
        outside = (ahead > self.after) | (ahead < -self.before)
        if self.mode > 1:
            wanted = f"atten_mask must be {CAUSAL_MASK} under sparse_mode {self.mode}"
            rule(mask.shape[-2:] == CAUSAL_MASK, f"{wanted}, got {tuple(mask.shape)}")
            return outside if self.mode == 4 else ahead > 0
        if mask.shape[-2] < rows or mask.shape[-1] < columns:
            raise ValueError(f"atten_mask must cover {rows} x {columns}, got {tuple(mask.shape)}")
        mask = (mask[:, None] if mask.dim() == 3 else mask)[..., :rows, :columns].bool()
        return mask if self.mode else mask | outside


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    bias: Tensor | None,
    hidden: Tensor | None,
    sink: Tensor | None = None,
    keep: float = 1,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return attention, and each row's largest score and sum. A row with no key gives zeros."""
    if q.shape[1] % k.shape[1] or k.shape[:3] != v.shape[:3] or q.shape[::3] != k.shape[::3]:
        shapes = " and ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise ValueError(f"as (batch, heads, rows, size), query, key and value are {shapes}")
    k, v = (wide(x).repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = wide(q) @ k.transpose(2, 3) * scale
    scores = scores if bias is None else scores + bias
    scores = scores if hidden is None else scores.masked_fill(hidden, -torch.inf)
    # A sink is one more score, which has no value.
    extra = scores.new_full((), -torch.inf) if sink is None else sink.view(-1, 1, 1)
    scores = torch.cat([scores, extra.expand(*scores.shape[:3], 1)], -1)
    most = scores.detach().amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).min)
    total = (weights := (scores - most).exp()).sum(-1, keepdim=True)
    weights = weights[..., :-1] / total.where(total > 0, 1)
    if generator:
        weights = weights * torch.empty_like(weights).bernoulli_(keep, generator=generator) / keep
    return weights @ v, most, total
