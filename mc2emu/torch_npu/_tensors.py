"""Torch tensors as NumPy arrays."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from mc2emu.formats._dtypes import Array
from mc2emu.npu._scale_word import scales_in
from mc2emu.torch_npu._kinds import AS_BYTES, E8M0, WORDS, DTypeCode, kind_of
from mc2emu.torch_npu._rules import rule

Tensor: TypeAlias = torch.Tensor
ND, FRACTAL_NZ = 2, 29

_NAN_BYTES = {"hifloat8": 0x80, E8M0: 0xFF}


class TensorArg(NamedTuple):
    """A tensor argument. Its array shares the tensor's memory and strides."""

    name: str
    array: Array
    kind: str
    is_nz: bool
    held_in: str  # the tensor's own dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The tensor's shape, in which two packed 4-bit elements count as one."""
        return self.array.shape

    @property
    def transposed(self) -> bool:
        """Whether its last two axes are swapped in memory."""
        if self.array.ndim < 2 or min(self.shape[-2:]) < 2:
            return False
        return 0 < self.array.strides[-2] < self.array.strides[-1]

    @property
    def sliced(self) -> bool:
        """Whether it has gaps in memory, as a slice of a wider tensor has."""
        return all(self.array.strides) and not self.array.flags.forc

    @property
    def values(self) -> Array:
        """The array, with packed scale words decoded to scales. The device accepts any word."""
        return scales_in(self.array.view(np.uint64)) if self.kind in WORDS else self.array

    def expect_kind(self, *kinds: str, why: str = "") -> None:
        """Require one of these element types, unless the rules are relaxed."""
        wanted = f"{' or '.join(kinds)} {why}".strip()
        rule(self.kind in kinds, f"{self.name} must be {wanted}, got {self.kind}")

    def expect_nd(self) -> None:
        """Require the format ND, unless the rules are relaxed."""
        rule(not self.is_nz, f"{self.name} must have the ND format, not NZ")

    def expect_shape(self, *shapes: tuple[int, ...]) -> None:
        """Require one of these shapes, unless the rules are relaxed."""
        wanted = " or ".join(map(str, dict.fromkeys(shapes)))
        rule(self.shape in shapes, f"{self.name} must have shape {wanted}, got {self.shape}")


def on_host(x: Tensor) -> Tensor:
    """Return a CPU tensor on the same memory, without a gradient."""
    return torch.ops.mc2emu.host_alias(x.detach()) if x.device.type == "npu" else x.detach()


def npu_format(x: Tensor) -> int:
    """Return the format that npu_format_cast has marked a tensor's storage with."""
    return int(getattr(x.untyped_storage(), "npu_format", ND))


def arg(x: Tensor, name: str, code: DTypeCode | None = None) -> TensorArg:
    """Wrap a tensor argument. A `code` reinterprets its bytes as another element type."""
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
    if x.is_meta or x.is_complex():
        raise ValueError(f"{name} must hold real numbers, got {x.dtype} on {x.device}")
    kind = kind_of(x.dtype if code is None else code, f"{name}_dtype")
    dtype = np.dtype(np.uint8 if kind in AS_BYTES else kind)
    if dtype.itemsize != x.element_size() or dtype.kind == "c":
        raise ValueError(f"{name} is {x.dtype}, which cannot be read as {kind}")
    array = on_host(x).view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype)
    return TensorArg(name, array, kind, npu_format(x) == FRACTAL_NZ, kind_of(x.dtype, name))


def optional_args(**tensors: Tensor | None) -> dict[str, TensorArg]:
    """Wrap the optional tensor arguments that are not None."""
    return {name: arg(x, name) for name, x in tensors.items() if x is not None}


def padded(array: Array, rows: int, kind: str = "") -> Array:
    """Pad to `rows` rows, with NaN if the type has it, else 0 in bytes and -1 in wider integers."""
    whole = np.empty((rows, *array.shape[1:]), array.dtype)
    whole[: len(array)] = array
    integer = 0 if array.itemsize == 1 else -1
    whole[len(array) :] = _NAN_BYTES.get(kind, integer) if array.dtype.kind in "iu" else np.nan
    return whole


def as_torch(array: Array) -> Tensor:
    """Return an array as a contiguous torch tensor of the same dtype."""
    whole = np.ascontiguousarray(array).view(f"i{array.itemsize}")
    return torch.from_numpy(whole).view(getattr(torch, array.dtype.name))
