"""Fixpipe: the output stage, through which every product leaves the Cube."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import FLOAT32, Array, DType
from mc2emu.npu._operands import floats, shaped

# A 64-bit scale word holds the top 19 bits of a float32, where the float32 has them.
_SCALE_BITS = 0xFFFFE000
_EXPONENT_BITS = 0x7F800000


def column_scales(scale: ArrayLike, n: int) -> Array:
    """Return `dequant_scale` as float32. NumPy's 64-bit integers are read as packed words."""
    given = shaped(scale, "dequant_scale", (1,), (n,))
    if not isinstance(scale, np.ndarray | np.generic) or given.dtype.name not in (
        "int64",
        "uint64",
    ):
        return floats(given, "dequant_scale", given.shape)
    # The NPU takes no subnormal scale, so a word without an exponent is a plain number.
    words = given.astype(np.uint64)
    if np.any((words & _EXPONENT_BITS == 0) & (words.astype(np.uint32) > 0)):
        raise ValueError(
            "dequant_scale must be floats or the NPU's packed 64-bit words, not integers"
        )
    return (words & _SCALE_BITS).astype(np.uint32).view(FLOAT32)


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
