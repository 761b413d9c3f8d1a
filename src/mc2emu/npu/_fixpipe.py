"""Fixpipe: the output stage, through which every product leaves the Cube."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import FLOAT32, Array, DType
from mc2emu.npu._operands import floats, shaped

# A 64-bit scale word holds the top 19 bits of a float32, where the float32 has them.
_SCALE_BITS = 0xFFFFE000


def column_scales(scale: ArrayLike, n: int) -> Array:
    """Return `dequant_scale` as float32, from floats or from an array of packed 64-bit words."""
    shapes = (1,), (n,)
    if isinstance(scale, np.ndarray) and scale.dtype.kind in "iu" and scale.itemsize == 8:
        words = shaped(scale, "dequant_scale", *shapes)
        return (words & _SCALE_BITS).astype(np.uint32).view(FLOAT32)
    return floats(scale, "dequant_scale", *shapes)


@np.errstate(all="ignore")
def output_stage(
    accumulator: Array, dtype: DType, columns: Array | None = None, rows: Array | None = None
) -> Array:
    """Make an accumulator float32, scale it by column and then by row, and cast it."""
    values = accumulator.astype(FLOAT32, copy=False)
    if columns is not None:
        values = values * columns
    if rows is not None:
        values = values * rows[:, None]
    return convert(values, dtype)
