"""The vendor's stand-alone quantizers, with more block shapes and round modes than a Format.

The native kernel still chooses every scale and encodes every element. To make it use a block's
scale, each run of 32 elements is put in one group with 32 copies of the block's largest magnitude.
"""

from __future__ import annotations

import numpy as np

from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import FLOAT32, Array
from mc2emu.formats._format import ELEMENTS, Format
from mc2emu.formats._layout import ceil_div, data_width, round_up
from mc2emu.formats._tensor import QuantizedTensor

_RUN = 32
# The mantissa bits of each 4-bit float.
_MANTISSA = {"fp4_e2m1": 1, "fp4_e1m2": 2}


@np.errstate(all="ignore")
def quantize_blocks(
    x: Array,
    format: Format,
    block: tuple[int, int],
    *,
    scale_rule: str = "floor",
    round_mode: str = "rint",
    least_amax: float = 0.0,
    largest_scale: float = np.inf,
    by_reciprocals: bool = False,
) -> tuple[Array, Array]:
    """Return the packed elements, and one scale for each block of the last two axes.

    The block's width is a multiple of 32, and takes the place of the format's group. `round_mode`
    "round" (ties away from zero) and "floor" are for 4-bit floats, and `largest_scale` for float32
    scales. A block's largest magnitude counts as at least `least_amax`, unless it is 0.
    With `by_reciprocals`, each division for a float32 scale is a multiplication by the reciprocal.
    """
    *batch, rows, width = x.shape
    height, length = block
    padded = np.zeros((*batch, round_up(rows, height), round_up(width, length)), FLOAT32)
    padded[..., :rows, :width] = convert(x, FLOAT32)
    grid = ceil_div(rows, height), height, ceil_div(width, length), length // _RUN, _RUN
    runs = padded.reshape(*batch, *grid)
    amax = np.abs(runs).max(axis=(-4, -2, -1), keepdims=True)
    amax = np.where(amax > 0, np.maximum(amax, np.float32(least_amax)), amax)

    limit, cap = np.float32(format.limit), np.float32(largest_scale)
    # Blocks that are scaled here get amax = limit, so the kernel picks scale 1 and only encodes.
    own = amax * (1 / limit) if by_reciprocals else amax / limit
    capped = np.isfinite(amax) & (own > cap)
    scaled = capped | (by_reciprocals & np.isfinite(amax) & (amax > 0))
    if scaled.any():
        unscaled = np.where(capped, runs / cap, runs * (1 / amax * limit))
        runs = np.where(scaled, np.nan_to_num(unscaled).clip(-limit, limit), runs)
        amax = np.where(scaled, limit, amax)
    q = _quantize_with_amax(amax, runs, format, scale_rule)
    if round_mode != "rint":
        scale = q.scales.astype(FLOAT32)
        on_grid = _round_to_fp4(runs / scale, format.element, round_mode) * scale
        q = _quantize_with_amax(amax, np.where(np.isnan(scale), runs, on_grid), format, scale_rule)

    data = q.data[..., : data_width(format, _RUN)]
    data = data.reshape(*padded.shape[:-1], data_width(format, padded.shape[-1]))
    scales = q.scales[..., 0, :, 0, 0].copy()
    scaled_here = scaled[..., 0, :, 0, 0]
    scales[scaled_here] = np.minimum(own, cap)[..., 0, :, 0, 0][scaled_here]
    return data[..., :rows, : data_width(format, width)], scales


def encoded(values: Array, element: str) -> Array:
    """Round rows to an element type with no scale, and pack them. NaN becomes 0."""
    largest = ELEMENTS[element].largest
    inside = np.nan_to_num(values).clip(-largest, largest)
    format = Format(element, "float32", 32, largest)
    # With least_amax equal to the limit, every nonzero block gets scale 1.
    return quantize_blocks(inside, format, (1, _RUN), least_amax=largest)[0]


def _quantize_with_amax(
    amax: Array, runs: Array, format: Format, scale_rule: str
) -> QuantizedTensor:
    groups = np.concatenate([runs, np.broadcast_to(amax, runs.shape)], axis=-1)
    return convert(groups, Format(format.element, format.scale, 2 * _RUN, format.limit), scale_rule)


def _round_to_fp4(values: Array, element: str, mode: str) -> Array:
    limit = ELEMENTS[element].largest
    values = values.clip(-limit, limit)
    step = 2.0 ** (np.maximum(np.frexp(values)[1] - 1, 0) - _MANTISSA[element])
    steps = values / step
    whole = np.floor(steps) if mode == "floor" else np.trunc(steps + np.copysign(0.5, steps))
    result: Array = (whole * step).astype(FLOAT32)
    return result
