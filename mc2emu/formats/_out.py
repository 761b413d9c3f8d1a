"""Checks of the `out` argument, the caller's buffer for a result."""

from __future__ import annotations

import copy
from typing import TypeVar

import numpy as np

from mc2emu.formats._dtypes import Array, as_array, describe
from mc2emu.formats._format import Encoding, Format
from mc2emu.formats._tensor import QuantizedTensor, Tensor, stored

_Tensor = TypeVar("_Tensor", QuantizedTensor, Array, Tensor)


def checked_out(out: object, shape: tuple[int, ...], encoding: Encoding, scale_rule: str) -> Tensor:
    """Check that `out` has the result's shape, encoding and scale rule, and return a view of it."""
    wanted = shape, encoding, scale_rule
    if isinstance(out, QuantizedTensor):
        view: Tensor = out
        found: tuple[tuple[int, ...], Encoding, str]
        found, arrays = (out.shape, out.format, out.scale_rule), [out.data, out.scales]
    elif isinstance(out, np.ndarray) or getattr(out, "is_cpu", False):  # or a torch tensor
        view = array = as_array(out)
        found, arrays = (array.shape, array.dtype, scale_rule), [array]
    else:
        raise TypeError(f"out must be {_describe_tensor(*wanted)}, got {describe(out)}")
    if isinstance(out, QuantizedTensor) != isinstance(encoding, Format) or found != wanted:
        raise ValueError(
            f"out must be {_describe_tensor(*wanted)}, like the result; "
            f"got {_describe_tensor(*found)}"
        )
    if any(getattr(out, name, bool)() for name in ("is_conj", "is_neg")):
        raise ValueError(
            "out must hold its own values, but is a lazily conjugated or negated torch view; "
            "pass out.resolve_conj().resolve_neg()"
        )
    if not all(x.flags.c_contiguous and x.flags.writeable for x in arrays):
        raise ValueError("out must be C-contiguous and writeable")
    return view


def apart_from(out: Tensor, x: _Tensor) -> _Tensor:
    """Return the contiguous tensor `x`, or a copy of it if it may overlap `out`."""
    pairs = ((a, b) for a in stored(out).planes for b in stored(x).planes)
    return copy.deepcopy(x) if any(np.may_share_memory(*pair) for pair in pairs) else x


def is_in_place(out: Tensor, x: Tensor) -> bool:
    """Tell whether two contiguous arrays have the same address, dtype and size."""
    if isinstance(out, QuantizedTensor) or isinstance(x, QuantizedTensor):
        return False
    return out is x or (out.ctypes.data, out.dtype, out.size) == (x.ctypes.data, x.dtype, x.size)


def _describe_tensor(shape: tuple[int, ...], encoding: Encoding, scale_rule: str) -> str:
    if isinstance(encoding, Format):
        return f"a QuantizedTensor of {encoding} {shape} with scale_rule {scale_rule}"
    return f"an array of {encoding} {shape}"
