"""The vendor's stand-alone quantizers, which have more shapes of block and roundings than a Format.

The kernel still chooses every scale and encodes every element. It is shown 32 elements at a time,
in one group with 32 copies of the magnitude that their block's scale is to come from.
"""

from __future__ import annotations

import numpy as np

from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import FLOAT32, Array
from mc2emu.formats._format import ELEMENTS, Format
from mc2emu.formats._layout import ceil_div, data_width, round_up
from mc2emu.formats._tensor import QuantizedTensor

_RUN = 32
# Of each 4-bit float: the bits of its mantissa.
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
    `by_reciprocals` multiplies where the definition of a float32 scale divides.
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
    # Where we scale a block ourselves, the kernel is to find the scale 1, and only to encode.
    own = amax * (1 / limit) if by_reciprocals else amax / limit
    capped = np.isfinite(amax) & (own > cap)
    scaled = capped | (by_reciprocals & np.isfinite(amax) & (amax > 0))
    if scaled.any():
        unscaled = np.where(capped, runs / cap, runs * (1 / amax * limit))
        runs = np.where(scaled, np.nan_to_num(unscaled).clip(-limit, limit), runs)
        amax = np.where(scaled, limit, amax)
    q = _with_scales_of(amax, runs, format, scale_rule)
    if round_mode != "rint":
        scale = q.scales.astype(FLOAT32)
        on_grid = _rounded(runs / scale, format.element, round_mode) * scale
        q = _with_scales_of(amax, np.where(np.isnan(scale), runs, on_grid), format, scale_rule)

    data = q.data[..., : data_width(format, _RUN)]
    data = data.reshape(*padded.shape[:-1], data_width(format, padded.shape[-1]))
    scales = q.scales[..., 0, :, 0, 0].copy()
    ours = scaled[..., 0, :, 0, 0]
    scales[ours] = np.minimum(own, cap)[..., 0, :, 0, 0][ours]
    return data[..., :rows, : data_width(format, width)], scales


def encoded(values: Array, element: str) -> Array:
    """Return the packed elements that are nearest to some rows, with no scale. NaN becomes 0."""
    largest = ELEMENTS[element].largest
    inside, format = (
        np.nan_to_num(values).clip(-largest, largest),
        Format(element, "float32", 32, largest),
    )
    # The floor on a block's magnitude makes its scale 1.
    return quantize_blocks(inside, format, (1, _RUN), least_amax=largest)[0]


def _with_scales_of(amax: Array, runs: Array, format: Format, scale_rule: str) -> QuantizedTensor:
    groups = np.concatenate([runs, np.broadcast_to(amax, runs.shape)], axis=-1)
    return convert(groups, Format(format.element, format.scale, 2 * _RUN, format.limit), scale_rule)


def _rounded(values: Array, element: str, mode: str) -> Array:
    limit = ELEMENTS[element].largest
    values = values.clip(-limit, limit)
    step = 2.0 ** (np.maximum(np.frexp(values)[1] - 1, 0) - _MANTISSA[element])
    steps = values / step
    whole = np.floor(steps) if mode == "floor" else np.trunc(steps + np.copysign(0.5, steps))
    result: Array = (whole * step).astype(FLOAT32)
    return result
