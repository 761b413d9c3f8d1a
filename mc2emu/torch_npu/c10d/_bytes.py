"""Tensors of any dtype and layout as bytes, and back."""

from __future__ import annotations

import numpy as np
import torch

from mc2emu.formats._dtypes import Array
from mc2emu.torch_npu._tensors import Tensor, on_host


def snapshot(x: Tensor) -> Tensor:
    """Copy a tensor to the CPU in C order, as the program may change it before it is sent."""
    if x.layout != torch.strided:
        raise TypeError(f"a collective takes dense tensors, got {x.layout}")
    return torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(on_host(x))


def bytes_of(x: Tensor) -> Array:
    """Return a copy of a tensor's bytes."""
    array: Array = snapshot(x).view(-1).view(torch.uint8).numpy()
    return array


def tensor_of(data: Array, like: Tensor) -> Tensor:
    """Read bytes as a tensor with another's dtype and shape."""
    if data.nbytes != like.nbytes:
        raise ValueError(
            f"received {data.nbytes:,} bytes for a tensor of {like.nbytes:,} bytes: "
            f"{like.dtype} of shape {tuple(like.shape)}"
        )
    if not data.nbytes:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu")
    flat = np.require(data, requirements=["C", "W"]).reshape(-1).view(np.uint8)
    return torch.from_numpy(flat).view(like.dtype).view(like.shape)


def fill(x: Tensor, data: Array) -> None:
    """Write bytes to a tensor, bypassing autograd."""
    with torch.inference_mode():
        x.data.copy_(tensor_of(data, x))
