"""The plain (unquantized) dtypes, and helpers that prepare arrays for kernels and transports."""

from __future__ import annotations

import math
import sys
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from mc2emu._memory import LARGE, require_memory
from mc2emu._pool import RESULTS, SMALLEST, aligned_bytes

Array: TypeAlias = NDArray[Any]
Bytes: TypeAlias = NDArray[np.uint8]
DType: TypeAlias = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
UINT8: DType = np.dtype(np.uint8)
PLAIN_DTYPES = (FLOAT32, FLOAT16, BFLOAT16)

_SHORT_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def parse_dtype(spec: object) -> DType | None:
    """Return the native-order dtype that a name or a type stands for, if any."""
    if type(spec).__module__ == "torch":
        spec = str(spec).removeprefix("torch.")
    if isinstance(spec, str):
        spec = _SHORT_NAMES.get(spec.lower(), spec.lower())
        if spec not in np.sctypeDict:
            return None
    if not isinstance(spec, str | type | np.dtype):
        return None
    return in_native_order(np.dtype(spec))


def plain_dtype(spec: DTypeLike, argument: str) -> DType:
    """Return the plain dtype that `spec` names, or raise an error about `argument`."""
    dtype = parse_dtype(spec)
    if dtype is None or dtype not in PLAIN_DTYPES:
        raise ValueError(f"{argument} must be float32, float16 or bfloat16, got {spec!r}")
    return dtype


def new_array(shape: tuple[int, ...], dtype: DType) -> Array:
    """Allocate an uninitialized array.

    A large one is checked against the free memory, and may reuse a buffer from the pool.
    """
    if (size := math.prod(shape) * dtype.itemsize) < SMALLEST:
        return np.empty(shape, dtype)
    if size >= LARGE:
        require_memory(size, f"{dtype} {shape}")
    if dtype.hasobject:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, RESULTS.take(size, aligned_bytes))


def as_array(x: object) -> Array:
    """Return an array that shares the memory of an array or a torch tensor."""
    # Do not import torch: if `x` is a tensor, it is loaded already.
    if not isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ())):
        return np.asarray(x)
    tensor: Any = x
    if (dtype := parse_dtype(tensor.dtype)) is None:
        raise TypeError(f"NumPy has no type for a tensor of {tensor.dtype}")
    if dtype.type.__module__ != "ml_dtypes":
        return np.asarray(tensor.numpy(force=True))
    bits = tensor.detach().view(getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}"))
    return np.asarray(bits.numpy(force=True)).view(dtype)


def contiguous(x: object) -> Array:
    """Return `x` in C order and native byte order, copying only if it is not."""
    array = as_array(x)
    if array.flags.c_contiguous and array.dtype.isnative:
        return array
    return _copy(array, in_native_order(array.dtype))


def kernel_input(x: object, argument: str) -> Array:
    """Return real numbers as a contiguous array of a plain dtype: their own, or else float32."""
    array = contiguous(x)
    if array.dtype in PLAIN_DTYPES:
        return array
    if not np.can_cast(array.dtype, FLOAT32, "same_kind"):
        raise TypeError(f"{argument} must be an array of real numbers, got {describe(x)}")
    with np.errstate(all="ignore"):
        return _copy(array, FLOAT32)


def bytes_of(array: Array) -> Bytes:
    """View a contiguous array as flat bytes."""
    return array.reshape(-1).view(np.uint8)


def describe(x: object) -> str:
    """Describe the type of an argument, for an error message."""
    return f"an array of {x.dtype}" if isinstance(x, np.ndarray) else type(x).__name__


def _copy(array: Array, dtype: DType) -> Array:
    copy = new_array(array.shape, dtype)
    copy[...] = array
    return copy


def in_native_order(dtype: DType) -> DType:
    """Return a dtype in this host's byte order."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")
