"""Fixpipe: the output stage, through which every product leaves the Cube."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import FLOAT32, Array, DType
from mc2emu.npu._operands import floats, shaped
from mc2emu.npu._scale_word import EXPONENT_BITS, ScaleFields, scales_in


def column_scales(scale: ArrayLike, n: int) -> Array:
    """Return `dequant_scale` as float32. NumPy's 64-bit integers are read as packed words."""
    array = shaped(scale, "dequant_scale", (1,), (n,))
    is_words = array.dtype.name in ("int64", "uint64")
    if not (is_words and isinstance(scale, np.ndarray | np.generic)):
        return floats(array, "dequant_scale", array.shape)
    # The NPU takes no subnormal scale, so a word with a zero exponent is a plain integer.
    words = array.astype(np.uint64)
    if np.any((words & EXPONENT_BITS == 0) & (words.astype(np.uint32) > 0)):
        raise ValueError(
            "dequant_scale must be floats or the NPU's packed 64-bit words, not integers"
        )
    return scales_in(words)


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


def shift_to_int16(accumulator: Array, shift: Array) -> Array:
    """Shift int32 right and saturate it to int16, in the columns whose shift is not 0."""
    return np.where(shift > 0, (accumulator >> shift).clip(-(2**15), 2**15 - 1), accumulator)


def scaled(accumulator: Array, scale: Array, negative_scale: Array | None) -> Array:
    """Multiply by `scale` in float32, and negative values by `negative_scale` (None: ReLU)."""
    negative = accumulator < 0
    if negative_scale is None:
        # Not a multiply by 0, which would turn -inf into NaN.
        return np.where(negative, 0, output_stage(accumulator, FLOAT32, scale))
    return output_stage(accumulator, FLOAT32, np.where(negative, negative_scale, scale))


def largest(dtype: DType) -> float:
    """Return the largest finite value of a float dtype."""
    return float(np.nextafter(dtype.type(np.inf), dtype.type(0)))


def to_floats(values: Array, dtype: DType, saturate: bool, clip_max: float | None) -> Array:
    """Cast scaled values. With `saturate`, NaN becomes 0 and overflow the largest finite value."""
    if saturate:
        values = np.nan_to_num(values).clip(-largest(dtype), largest(dtype))
    if clip_max is not None:
        # Rounding is monotonic, so this equals the NPU's clip after the cast.
        values = np.where(values > clip_max, clip_max, values)
    return output_stage(values, dtype)


def to_bytes(values: Array, words: ScaleFields, clip_max: float | None) -> Array:
    """Round scaled values to 9 bits, add the offset, and saturate to each column's type."""
    codes = np.rint(np.nan_to_num(values).clip(-256, 255)).astype(np.int32) + words.offset
    least = np.where(words.signed, -128, 0)
    codes = codes.clip(least, least + 255).clip(None, clip_max or 255)
    result: Array = codes.astype(np.int8 if words.signed.all() else np.uint8)
    return result
