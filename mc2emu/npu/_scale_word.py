"""The 64-bit word that tells Fixpipe how to scale a column."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mc2emu._arguments import check_bool, whole_number
from mc2emu._memory import require_memory
from mc2emu.formats._dtypes import FLOAT32, Array
from mc2emu.npu._operands import floats

# Bits 13 to 31 of a word are the top 19 bits of the float32 scale.
_SCALE_BITS = 0xFFFFE000
EXPONENT_BITS = 0x7F800000
# The lowest bit of each other field. The shift has 4 bits, and the offset 9.
_SHIFT, _SHIFT_ON, _OFFSET, _SIGNED = 32, 36, 37, 46


class ScaleFields(NamedTuple):
    """The unpacked fields of an array of scale words. A shift of 0 means no shift."""

    scale: Array
    shift: Array
    offset: Array
    signed: Array


def scale_word(
    scale: ArrayLike,
    offset: ArrayLike = 0,
    *,
    signed: bool = True,
    shift: int = 0,
    nearest: bool = False,
) -> Array:
    """Pack scales and offsets, which are broadcast, into uint64 words.

    A scale keeps 10 bits of mantissa: truncated, or rounded if `nearest`. An offset is rounded
    and limited to -256..255. `signed` chooses int8 over uint8, and `shift` asks a V220 to shift
    an int32 accumulator right by 1 to 16 bits.

    Bits 13 to 31 are the top 19 of the float32 scale, 32 to 35 the shift minus 1, 36 enables the
    shift, 37 to 45 are the offset, and 46 is `signed` [NPU]. Fixpipe ignores the others.

    >>> hex(scale_word(0.5, 1))
    '0x40203f000000'
    """
    bits = floats(scale, "scale", np.shape(scale) or (1,)).view(np.uint32)
    offsets = floats(offset, "offset", np.shape(offset) or (1,))
    try:
        shape = np.broadcast_shapes(np.shape(scale), np.shape(offset))
    except ValueError:
        raise ValueError(
            f"scale has shape {bits.shape}, offset {offsets.shape}; they must broadcast together"
        ) from None
    require_memory(math.prod(shape) * 16, f"{math.prod(shape):,} scale words")
    if np.isnan(offsets).any():
        raise ValueError("offset must be a number, got nan")
    scales = multipliers(bits, "scale")
    if check_bool(nearest, "nearest"):
        scales = multipliers(
            (bits + 0xFFF + (bits >> 13 & 1)) & _SCALE_BITS, "scale, once rounded,"
        )
    flags = check_bool(signed, "signed") << _SIGNED
    if shift := whole_number(shift, "shift", 0, 16):
        flags |= 1 << _SHIFT_ON | (shift - 1) << _SHIFT
    codes = np.rint(offsets).clip(-256, 255).astype(np.int64) & 0x1FF
    words: Array = (scales.view(np.uint32) | codes << _OFFSET | flags).astype(np.uint64)
    return words.reshape(shape)[()]


def unpack(words: Array, argument: str) -> ScaleFields:
    """Split uint64 words into their fields."""

    def field(lowest: int, width: int) -> Array:
        return (words >> lowest & (1 << width) - 1).astype(np.int32)

    if (small := words[(words > 0) & (words < 1 << 13)]).size:
        raise ValueError(f"{argument} takes packed words, such as scale_word({small[0]}) gives")
    return ScaleFields(
        scale=multipliers(words & _SCALE_BITS, f"the scale in {argument}"),
        shift=(field(_SHIFT, 4) + 1) * field(_SHIFT_ON, 1),
        offset=field(_OFFSET, 8) - 256 * field(_OFFSET + 8, 1),
        signed=field(_SIGNED, 1) == 1,
    )


def multipliers(words: Array, argument: str) -> Array:
    """Return the scales in the words, or raise if one is infinite, NaN or subnormal."""
    bits = words.astype(np.uint32)
    exponents = bits & EXPONENT_BITS
    invalid = (exponents == EXPONENT_BITS) | ((exponents == 0) & (bits << 1 != 0))
    if invalid.any():
        first = bits[invalid][0]
        raise ValueError(
            f"{argument} must not be infinite, NaN or subnormal, "
            f"got {first.view(FLOAT32)!s} (the float32 of bits {first:#x})"
        )
    return scales_in(words)


def scales_in(words: Array) -> Array:
    """Return the float32 that bits 13 to 31 of each word stand for."""
    return (words & _SCALE_BITS).astype(np.uint32).view(FLOAT32)
