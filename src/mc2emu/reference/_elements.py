"""Element types as tables of values, and rounding as a search in them."""

from __future__ import annotations

import math
from functools import cache

import ml_dtypes
import numpy as np

from mc2emu.formats._dtypes import Array

# For each prefix of a HiFloat8 magnitude, the bits of exponent that follow it.
_HIF8_PREFIXES = {"0001": 0, "001": 1, "01": 2, "10": 3, "11": 4}


def _hif8(code: int) -> float:
    sign, bits = -1 if code & 0x80 else 1, f"{code & 0x7F:07b}"
    if bits == "0000000":
        return np.nan if sign < 0 else 0.0
    if bits == "1101111":
        return sign * np.inf
    for prefix, width in _HIF8_PREFIXES.items():
        if bits.startswith(prefix):
            field, mantissa = bits[len(prefix) :][:width], bits[len(prefix) + width :]
            exponent = int("1" + field[1:], 2) * (-1 if field[0] == "1" else 1) if field else 0
            return sign * math.ldexp(int("1" + mantissa, 2), exponent - len(mantissa))
    return sign * 2.0 ** (int(bits, 2) - 23)


@cache
def values(element: str) -> Array:
    """Return the float32 value of each code."""
    byte, nibble = np.arange(256, dtype=np.uint8), np.arange(16, dtype=np.uint8)
    tables: dict[str, Array] = {
        "int8": byte.view(np.int8),
        "fp8_e4m3": byte.view(ml_dtypes.float8_e4m3fn),
        "fp8_e5m2": byte.view(ml_dtypes.float8_e5m2),
        "hif8": np.array([_hif8(code) for code in range(256)]),
        "fp4_e2m1": nibble.view(ml_dtypes.float4_e2m1fn),
        "fp4_e1m2": np.where(nibble < 8, 0.25, -0.25) * (nibble % 8),
        "int4": np.r_[0:8, -8:0],
    }
    return tables[element].astype(np.float32)


def nearest_codes(x: Array, element: str) -> Array:
    """Return the code nearest to each value, which must be within the element's range."""
    table = values(element)
    if element.startswith("int"):
        return (np.rint(x).astype(np.int16) % len(table)).astype(np.uint8)

    sign = len(table) // 2
    codes = np.flatnonzero(np.isfinite(table[:sign])).astype(np.uint8)
    codes = codes[np.argsort(table[codes])]
    midpoints = np.append((table[codes[:-1]] + table[codes[1:]]) / 2, np.float32(np.inf))
    below = np.searchsorted(midpoints, np.abs(x))
    tie = midpoints[below] == np.abs(x)
    # HiFloat8 rounds ties away from zero, and has no negative zero.
    away = tie if element == "hif8" else tie & (codes[below] % 2 == 1)
    nearest: Array = codes[below + away]
    negative = np.signbit(x) & (nearest != 0) if element == "hif8" else np.signbit(x)
    return np.where(negative, nearest | sign, nearest)
