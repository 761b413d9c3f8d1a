"""Rotary position embeddings, in float32 with one rounding."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from mc2emu.torch_npu._costs import Kernel, Operand, vector_pass
from mc2emu.torch_npu._registration import Args, by_autograd, registered
from mc2emu.torch_npu._rules import either, rule
from mc2emu.torch_npu._tensors import Tensor
from mc2emu.torch_npu.formulas._common import FLOATS, HALVES, INDICES, expect, wide


@registered(backward=by_autograd)
def npu_rotary_mul(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """Return x * r1 + rotated(x) * r2. A matrix `rotate` takes the place of the mode's rotation."""
    either(rotary_mode, "rotary_mode", "half", "interleave")
    expect(*FLOATS, axes=(3, 4), x=self)
    expect(self.dtype, axes=(3, 4), r1=r1, r2=r2)
    if torch.broadcast_shapes(self.shape, r1.shape, r2.shape) != self.shape or self.shape[-1] % 2:
        raise ValueError(
            f"x must have an even last axis, and r1 and r2 must broadcast to it; got "
            f"{tuple(self.shape)}, {tuple(r1.shape)} and {tuple(r2.shape)}"
        )
    x = wide(self)
    turned = _turned(x, rotary_mode != "half") if rotate is None else x @ wide(rotate.detach())
    return (x * r1 + turned * r2).to(self.dtype).contiguous()


@registered()
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Put the even elements of each row before the odd ones, and rotate those halves."""
    expect(*HALVES, axes=4, x=x)
    expect(x.dtype, axes=4, cos=cos, sin=sin)
    rule(x.shape[-1] == 64, f"the last axis of x must have 64 elements, got {x.shape[-1]}")
    halves = wide(x).unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
    return (halves * cos + _turned(halves, False) * sin).to(x.dtype).contiguous()


def _mrope_cost(args: Args, results: Sequence[Tensor]) -> Kernel:
    """It reads only the cache's rows at the positions."""
    rotated, angles = [*map(Operand.of, results)], Operand.of(args.cos_sin_cache)
    return vector_pass("mrope", [*rotated, angles.first(len(args.query))], rotated)


@registered(cost=_mrope_cost)
def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    *,
    mrope_section: Sequence[int] | None = None,
    rotary_mode: str | None = "half",
    cache_mode: str | None = "default",
) -> tuple[Tensor, Tensor]:
    """Rotate the start of each head by the cosines and sines of the cache's rows at `positions`.

    With `mrope_section`, `positions` has a row for each section of the frequencies.
    """
    either(rotary_mode, "rotary_mode", None, "half", "interleave", "interleaved")
    either(cache_mode, "cache_mode", None, "default", "interleave")
    sections = list(mrope_section) if mrope_section and any(mrope_section) else []
    expect(*INDICES, axes=2 if sections else 1, positions=positions)
    expect(*FLOATS, axes=2, query=query)
    expect(query.dtype, axes=2, key=key, cos_sin_cache=cos_sin_cache)
    if (width := cos_sin_cache.shape[1]) > head_size:
        raise ValueError(f"cos_sin_cache may have {head_size} columns (head_size), got {width}")
    angles = wide(cos_sin_cache[positions.long()]).unflatten(-1, (2, width // 2))
    if sections:
        rows = _section_of_each(sections, width // 2, cache_mode == "interleave", len(positions))
        angles = torch.stack([angles[row, ..., at] for at, row in enumerate(rows)], -1)
    pairs = rotary_mode not in (None, "half")
    cos, sin = (angles.repeat_interleave(2, -1) if pairs else angles.tile(2))[:, None].unbind(2)

    def rotated(x: Tensor) -> Tensor:
        start, rest = x.unflatten(1, (-1, head_size)).split([width, head_size - width], -1)
        start = wide(start) * cos + _turned(wide(start), pairs) * sin
        return torch.cat([start.to(x.dtype), rest], -1).flatten(1)

    return rotated(query), rotated(key)


def _turned(x: Tensor, pairs: bool) -> Tensor:
    """Turn each pair (a, b) into (-b, a). A pair is two neighbours, or else half a row apart."""
    if pairs:
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def _section_of_each(sections: list[int], count: int, alternate: bool, rows: int) -> list[int]:
    if sum(sections) != count or len(sections) != rows:
        raise ValueError(
            f"mrope_section must have an entry for each of the {rows} rows of positions, and add "
            f"up to {count}; got {sections}"
        )
    if alternate:
        return [at % 3 if at < 3 * sections[at % 3] else 0 for at in range(count)]
    return [row for row, length in enumerate(sections) for _ in range(length)]
