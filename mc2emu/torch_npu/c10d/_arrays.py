"""A collective's tensors as NumPy arrays on the same memory, whatever their dtype and device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch

from mc2emu.formats._dtypes import Array, Bytes, DType, parse_dtype
from mc2emu.torch_npu._tensors import Tensor


def array_of(x: Tensor) -> Array:
    """View a tensor. Unlike `Tensor.numpy`, this is no operator, and leaves it resizable."""
    if not x.numel():
        return np.empty(x.shape, _dtype_of(x.dtype))
    if not (storage := x.untyped_storage()).nbytes() or not (address := x.data_ptr()):
        raise ValueError(
            f"a tensor must have memory of its own, and this {type(x).__name__} has none"
        )
    size = x.itemsize
    strides = None if x.is_contiguous() else tuple(size * stride for stride in x.stride())
    layout = {
        "data": (address, False),
        "shape": x.shape,
        "strides": strides,
        "typestr": f"|V{size}",
    }
    # An array may outlive its call, so it keeps the host's memory, and not the NPU's counted block.
    kept = storage if x.is_cpu else torch.ops.mc2emu.host_memory.default(x)
    owner = SimpleNamespace(kept=kept, __array_interface__=layout)
    return np.asarray(owner).view(_dtype_of(x.dtype))


@cache
def _dtype_of(dtype: torch.dtype) -> DType:
    return parse_dtype(dtype) or np.dtype(f"V{dtype.itemsize}")


def bytes_of(*arrays: Array) -> Bytes:
    """Return the arrays' bytes in C order. Those of one contiguous array are not copied."""
    parts = [np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in arrays]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def words_of(x: Array) -> DType:
    """Return the unsigned integers that stand for an array's elements when they only move."""
    return np.dtype(f"u{min(x.itemsize, 8)}")


def fill(targets: Sequence[Array], data: Bytes, lengths: Sequence[int]) -> None:
    """Write each block of bytes to its target, or all of them to the only one."""
    start = 0
    for x, length in zip(targets, [len(data)] if len(targets) == 1 else lengths, strict=True):
        if length != x.nbytes:
            raise ValueError(
                f"received {length:,} bytes for a tensor of {x.nbytes:,} bytes: "
                f"{x.dtype} of shape {x.shape}"
            )
        x[...] = data[start : (start := start + length)].view(x.dtype).reshape(x.shape)
