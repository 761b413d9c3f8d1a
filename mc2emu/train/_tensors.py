"""Helpers that check tensors, convert them to float32, and split them into bands of rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from mc2emu._arguments import whole_number
from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import FLOAT32, Array, DType, as_array, contiguous, describe

INT32_MAX = 2**31 - 1
_BAND_ELEMENTS = 1 << 17


def tensor(x: ArrayLike, argument: str, *dtypes: DType) -> Array:
    """Check that `x` has one of `dtypes`. It is never cast, as that would hide a rounding."""
    array = as_array(x)
    if array.dtype.name not in (names := [dtype.name for dtype in dtypes]):
        raise TypeError(f"{argument} must be an array of {' or '.join(names)}, got {describe(x)}")
    return array


def check_shape(x: Array, argument: str, rule: str, *shape: int | None) -> None:
    """Raise unless `x` has `shape`, where None is any positive length.

    `rule` describes the shape in the error message.
    """
    fits = (
        n > 0 if wanted is None else n == wanted for n, wanted in zip(x.shape, shape, strict=True)
    )
    if x.ndim != len(shape) or not all(fits):
        lengths = ", ".join("any" if n is None else str(n) for n in shape)
        raise ValueError(f"{argument} must be {rule}, here ({lengths}); got shape {x.shape}")


def int_list(values: object, argument: str, least: int, most: int = INT32_MAX) -> list[int]:
    """Return a list of whole numbers, each from `least` to `most`."""
    items = values.tolist() if isinstance(values, np.ndarray) else values
    if not isinstance(items, Sequence) or isinstance(items, str | bytes):
        raise TypeError(f"{argument} must be a list of whole numbers, got {values!r}")
    return [whole_number(item, f"{argument}[{i}]", least, most) for i, item in enumerate(items)]


def wide(x: Array) -> Array:
    """Return the values as contiguous float32. That may be `x` itself."""
    return convert(contiguous(x), FLOAT32)


def bands(rows: int, width: int) -> Iterator[slice]:
    """Split rows into bands that are small enough for float32 temporaries to stay in the cache."""
    step = max(1, _BAND_ELEMENTS // width)
    return (slice(start, start + step) for start in range(0, rows, step))
