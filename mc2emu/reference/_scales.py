"""How a tensor's scale, and a group's scale and minimum, are chosen."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np

from mc2emu.formats._dtypes import Array, DType
from mc2emu.formats._format import SCALES, Format

_F = np.float32
_E8M0 = np.array([0.0, *(2.0 ** (code - 127) for code in range(1, 255)), np.nan], _F)


def scale_values(scales: Array) -> Array:
    """Decode scales. Bytes are e8m0 codes."""
    if scales.dtype in (np.uint8, ml_dtypes.float8_e8m0fnu):
        return _E8M0[scales.view(np.uint8)]
    return scales.astype(_F)


def finite_amax(x: Array, axis: int | None = None) -> Array:
    """Return the largest finite magnitude of float32 values, or 0."""
    return np.asarray(np.abs(x).max(axis, where=np.isfinite(x), initial=0))


def largest_held(format: Format) -> float:
    """Return the magnitude up to which a format with e4m3 scales holds any group."""
    if has_zero_point(format):
        return float(_F(224 * max(format.limit - 1, 1)))
    return float(
        _F(min(224 * format.limit, 448) if "min" in format.element else 448 * format.limit)
    )


def tensor_scales_for(amax: Array, format: Format) -> Array:
    """Return the tensor scales for these largest magnitudes."""
    return np.asarray(np.clip(amax / _F(largest_held(format)), _F(2.0**-121), None))


def scales_for(amax: Array, format: Format, rule: str, steps: Array, tensor_scale: Array) -> Array:
    """Return the scales of groups with these largest magnitudes, or ranges, in `steps`."""
    if format.scale == "e8m0":
        if rule == "floor":
            emax = math.floor(math.log2(format.limit))
            code = np.where(amax > 0, (np.frexp(amax)[1] - 1) - emax + 127, 0)
        else:
            code = np.searchsorted(format.limit * 2.0 ** (np.arange(255) - 127), amax)
        return np.where(np.isfinite(amax), np.clip(code, 0, 254), 255).astype(np.uint8)
    dtype = SCALES[format.scale].storage
    least = _F(2**-6 if format.scale == "e4m3" else 2**-126 if has_zero_point(format) else 0)
    wanted = amax / steps / tensor_scale
    wanted = np.clip(wanted, least, _largest(dtype))
    scales = np.where(np.isfinite(amax), wanted, _F(np.nan)).astype(dtype)
    return _towards(np.inf, scales, scales.astype(_F) < wanted) if rule == "ceil" else scales


def has_zero_point(format: Format) -> bool:
    """Tell whether a format's groups have a zero point."""
    return format.element.startswith("uint") and not format.element.endswith("min")


def minima_for(lowest: Array, format: Format) -> Array:
    """Round the finite least values of groups down to the scale's type."""
    dtype = SCALES[format.scale].storage
    largest = _largest(dtype)
    wanted = np.clip(lowest, -largest, largest) + _F(0)
    nearest = wanted.astype(dtype)
    return _towards(-np.inf, nearest, nearest.astype(_F) > wanted)


def _largest(dtype: DType) -> np.float32:
    return _F(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]


def _towards(direction: float, x: Array, moves: Array) -> Array:
    """Step the values marked by `moves` to the next float towards `direction`, by their bits."""
    bits = x.view(f"u{x.itemsize}")
    grows = np.signbit(x.astype(_F)) == (direction < 0)
    return np.where(moves, np.where(grows, bits + 1, bits - 1), bits).view(x.dtype)
