"""Element types as tables of values, and rounding as a search in them."""

from __future__ import annotations

import hashlib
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
    if "int" in element:
        count = 2 ** int(element.removesuffix("min")[-1])
        signed = np.r_[0 : count // 2, -count // 2 : 0]
        return (np.arange(count) if element[0] == "u" else signed).astype(np.float32)
    byte, nibble = np.arange(256, dtype=np.uint8), np.arange(16, dtype=np.uint8)
    tables: dict[str, Array] = {
        "fp8_e4m3": byte.view(ml_dtypes.float8_e4m3fn),
        "fp8_e5m2": byte.view(ml_dtypes.float8_e5m2),
        "hif8": np.array([_hif8(code) for code in range(256)]),
        "fp4_e2m1": nibble.view(ml_dtypes.float4_e2m1fn),
        "fp4_e1m2": np.where(nibble < 8, 0.25, -0.25) * (nibble % 8),
    }
    return tables[element].astype(np.float32)


def nearest_codes(x: Array, element: str) -> Array:
    """Return the code nearest to each value, which must be within the element's range."""
    table = values(element)
    if "int" in element:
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


def draws_for(x: Array, key: int, indices: Array) -> Array:
    """Return a number from 0 to 1 for each float32 value, given its index in the tensor."""
    spread = (indices + key % 2**32).astype(np.uint32) * np.uint32(0x9E3779B9)
    draws: Array = _fmix32(spread ^ (key >> 32) ^ x.view(np.uint32)) // 2**8 / 2**24
    return draws


def rounded_at_random(x: Array, element: str, draws: Array) -> Array:
    """Round each value stochastically to one of the two nearest values of the element type."""
    table, size = values(element), np.abs(x)
    grid = np.unique(np.abs(table[np.isfinite(table)])).astype(np.float64)
    below = np.minimum(np.searchsorted(grid, size, "right"), len(grid) - 1) - 1
    fraction = (size - grid[below]) / (grid[below + 1] - grid[below])
    moved: Array = np.copysign(grid[below + (draws < fraction)], x)
    return moved.astype(np.float32)


def key_of(*numbers: int) -> int:
    """Return the key of a stream of random draws."""
    digest = hashlib.blake2b(np.array(numbers, "<u8").tobytes(), digest_size=8).digest()
    return int(np.frombuffer(digest, "<u8")[0]) // 2


def _element_bits(element: str) -> int:
    """Count the bits of an element."""
    return len(values(element)).bit_length() - 1


def packed(codes: Array, element: str) -> Array:
    """Lay each row's codes end to end, from the lowest bit of its first byte on."""
    if (bits := _element_bits(element)) == 8:
        return codes
    each = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
    row = each.reshape(*codes.shape[:-1], codes.shape[-1] * bits)
    return np.packbits(row, axis=-1, bitorder="little")


def unpacked(data: Array, element: str, width: int) -> Array:
    """Unpack each row's `width` codes to one per byte."""
    if (bits := _element_bits(element)) == 8:
        return data
    row = np.unpackbits(data, axis=-1, count=width * bits, bitorder="little")
    each = row.reshape(*data.shape[:-1], width, bits)
    return each @ (1 << np.arange(bits, dtype=np.uint8))


def _fmix32(bits: Array) -> Array:
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        bits = (bits ^ bits >> shift) * np.uint32(factor)
    return bits
