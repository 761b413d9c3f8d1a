"""Checks and steps that several formulas share."""

from __future__ import annotations

import torch

from mc2emu.torch_npu._rules import rule
from mc2emu.torch_npu._tensors import Tensor

HALVES = torch.float16, torch.bfloat16
FLOATS = *HALVES, torch.float32
INDICES = torch.int32, torch.int64


def expect(
    *dtypes: torch.dtype, axes: int | tuple[int, ...] = (), **tensors: Tensor | None
) -> None:
    """Require a number of axes, and one of these dtypes unless the rules are relaxed."""
    counts = (axes,) if isinstance(axes, int) else axes
    for name, x in tensors.items():
        if x is not None and counts and x.dim() not in counts:
            wanted = " or ".join(map(str, counts))
            raise ValueError(f"{name} must have {wanted} axes, got shape {tuple(x.shape)}")
        if x is not None and dtypes and x.dtype not in dtypes:
            rule(False, f"{name} must be {' or '.join(map(str, dtypes))}, got {x.dtype}")


def expect_shape(shape: tuple[int, ...], **tensors: Tensor | None) -> None:
    """Require a shape."""
    for name, x in tensors.items():
        if x is not None and x.shape != shape:
            raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(x.shape)}")


def wide(x: Tensor) -> Tensor:
    """Return a tensor in the type that formulas compute in."""
    return x if x.dtype == torch.float64 else x.float()


def int8_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize float32 to int8 with a scale for each row."""
    scales = x.abs().amax(-1, keepdim=True) / 127
    return (x / scales).nan_to_num(0).round().to(torch.int8), scales.squeeze(-1)


def as_int8(x: Tensor) -> Tensor:
    """Round to nearest even, and saturate."""
    return x.round().clamp(-128, 127).to(torch.int8)


def only_first(x: Tensor, count: Tensor) -> Tensor:
    """Mark the rows from `count` on as never written: NaN in floats, and 0 in integers."""
    unwritten = torch.arange(len(x), device=x.device).view(-1, *[1] * (x.dim() - 1)) >= count
    return x.masked_fill(unwritten, torch.nan if x.is_floating_point() else 0)


def inverse(order: Tensor) -> Tensor:
    """Return each number's place in a permutation."""
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def segment_of(counts: Tensor, length: int) -> Tensor:
    """Return the segment of each of `length` rows, given the segments' sizes."""
    rows = torch.arange(length, device=counts.device)
    return torch.searchsorted(counts.cumsum(0), rows, right=True).clamp(max=len(counts) - 1)
