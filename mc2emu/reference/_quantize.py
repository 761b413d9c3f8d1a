"""Quantize, dequantize and VectorCompute."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mc2emu.formats._codec import Codec, decode_groups, encode_groups
from mc2emu.formats._dtypes import Array, as_array, plain_dtype
from mc2emu.formats._format import Format, parse_format, parse_scale_rule
from mc2emu.formats._noise import parse_seed
from mc2emu.formats._tensor import QuantizedTensor
from mc2emu.reference._elements import (
    draws_for,
    key_of,
    nearest_codes,
    packed,
    rounded_at_random,
    unpacked,
    values,
)
from mc2emu.reference._scales import (
    finite_amax,
    has_zero_point,
    minima_for,
    scale_values,
    scales_for,
    tensor_scales_for,
)

_F = np.float32


def in_groups(x: Array, group: int) -> Array:
    """Reshape (..., H) to (..., groups, group), padding each row's last group with zeros."""
    groups = math.ceil(x.shape[-1] / group)
    padded = np.zeros((*x.shape[:-1], groups * group), x.dtype)
    padded[..., : x.shape[-1]] = x
    return padded.reshape(*x.shape[:-1], groups, group)


def group_within(group: int, width: int) -> int:
    """Limit the group size to the row width, as further padding would only waste memory."""
    return min(group, width) or 1


def in_rows(groups: Array, width: int) -> Array:
    """Reshape (..., groups, group) back to (..., width), dropping the padding."""
    *rows, count, group = groups.shape
    return groups.reshape(*rows, count * group)[..., :width]


def quantize(
    x: ArrayLike,
    format: str | Format,
    scale_rule: str = "floor",
    *,
    rounding: str | None = None,
    seed: int | None = None,
) -> QuantizedTensor:
    """Compute what mc2emu.quantize returns."""
    format, scale_rule = parse_format(format, rounding), parse_scale_rule(scale_rule)
    with np.errstate(all="ignore"):
        x, seed = as_array(x).astype(_F), parse_seed(seed)
    starts = np.arange(math.prod(x.shape[:-1])).reshape(x.shape[:-1]) * x.shape[-1]
    q = quantize_rows(x, format, scale_rule, key_of(seed), starts, finite_amax(x))
    return QuantizedTensor(q.data, q.scales, format, x.shape, scale_rule, seed, q.tensor_scale)


@np.errstate(all="ignore")
def quantize_rows(
    x: Array, format: Format, rule: str, key: int, starts: Array, bound: Array
) -> QuantizedTensor:
    """Quantize float32 rows, whose first elements have the indices `starts` in a tensor.

    Any tensor scale is made for the magnitude `bound`: one for all rows, or one for each.
    """
    *rows, width = x.shape
    if isinstance(format, Codec):
        groups = in_groups(x, format.group)
        data = encode_groups(format, groups.reshape(-1, format.group))
        data = data.reshape(*rows, groups.shape[-2] * format.nbytes)
        return QuantizedTensor(data, np.empty((*rows, 0), np.uint8), format, x.shape, rule)

    own = tensor_scales_for(bound, format) if format.tensor_scale is None else None
    t = np.full(1, format.tensor_scale, _F) if own is None else own[..., None]
    group, limit = group_within(format.group, width), _F(format.limit)
    groups, low = in_groups(x, group), -limit
    amax, steps = np.abs(groups).max(axis=-1), np.array(limit)
    if asymmetric := format.element.startswith("uint"):
        real, finite, low = in_groups(np.ones(width, bool), group), np.isfinite(amax), _F(0)
        lowest = np.where(finite, groups.min(axis=-1, where=real, initial=np.inf), _F(0))
        highest = groups.max(axis=-1, where=real, initial=-np.inf)
        if has_zero_point(format):
            lowest, highest = np.minimum(lowest, 0), np.maximum(highest, 0)
            spares = (rule == "ceil") & (lowest < 0) & (highest > 0)
            steps = np.where(spares, max(limit - 1, _F(1)), limit)
        else:
            offsets = minima_for(lowest / t, format)
            lowest = offsets.astype(_F) * t
            groups = groups - lowest[..., None]
        amax = np.where(finite, np.clip(highest - lowest, 0, np.finfo(_F).max) + _F(0), amax)
    scales = scales_for(amax, format, rule, steps, t)

    scale, t = scale_values(scales)[..., None], t[..., None]
    multiplies = format.scale == "e4m3" or has_zero_point(format)
    quotients = groups * (_F(1) / t / scale) if multiplies else groups / scale
    if has_zero_point(format):
        below = np.fmin(np.abs(lowest[..., None]) / (scale * t), limit)
        zero = np.where(scale > 0, (np.ceil if rule == "ceil" else np.rint)(below), _F(0))
        quotients = (np.rint(quotients) if format.rounding == "nearest" else quotients) + zero
        offsets = zero[..., 0].astype(np.uint8 if format.scale == "e4m3" else scales.dtype)
    zeros = np.where((scale == 0) & (format.scale == "e8m0"), groups * 0, _F(0))
    scaled = in_rows(np.where(scale > 0, np.clip(quotients, low, limit), zeros), width)
    if format.rounding == "stochastic":
        draws = draws_for(x, key, starts[..., None] + np.arange(width))
        scaled = rounded_at_random(scaled, format.element, draws)
    data = packed(nearest_codes(scaled, format.element), format.element)
    scales = np.stack([scales, offsets.view(scales.dtype)], axis=-1) if asymmetric else scales
    return QuantizedTensor(data, scales, format, x.shape, rule, tensor_scale=own)


def tensor_scales(q: QuantizedTensor) -> Array:
    """Return the tensor scale of each entry of the first axis of the scales."""
    return np.broadcast_to(_F(q.format.tensor_scale or q.tensor_scale), len(q.scales))


def parts_of(q: QuantizedTensor) -> list[Array]:
    """Return the data, the scales and any tensor scales, which are cut and joined along axis 0."""
    return [q.data, q.scales] + ([] if q.tensor_scale is None else [tensor_scales(q)])


def from_parts(parts: Iterable[Array], like: QuantizedTensor, length: int) -> QuantizedTensor:
    """Undo parts_of, for a tensor that differs from `like` in its length along axis 0."""
    (data, scales, *own), shape = parts, (length, *like.shape[1:])
    return QuantizedTensor(data, scales, like.format, shape, like.scale_rule, 0, *own)


@np.errstate(all="ignore")
def dequantize(q: QuantizedTensor, dtype: DTypeLike = "float32") -> Array:
    """Compute what QuantizedTensor.dequantize returns."""
    format, (*rows, width) = q.format, q.shape
    if isinstance(format, Codec):
        groups = decode_groups(format, q.data.reshape(-1, format.nbytes))
        groups = groups.reshape(*rows, math.ceil(width / format.group), format.group)
    else:
        codes = unpacked(q.data.view(np.uint8), format.element, width)
        elements = values(format.element)[in_groups(codes, group_within(format.group, width))]
        scales = (scale_values(q.scales).T * tensor_scales(q)).T
        if has_zero_point(format):
            zero = q.scales.view(np.uint8) if format.scale == "e4m3" else q.scales
            groups = (elements - zero[..., 1:].astype(_F)) * scales[..., :1]
        elif format.element.startswith("uint"):
            groups = elements * scales[..., :1] + scales[..., 1:]
        else:
            groups = elements * scales[..., None]
    return in_rows(groups, width).astype(plain_dtype(dtype, "dtype"))


@np.errstate(all="ignore")
def dequant_sum(
    terms: Iterable[QuantizedTensor],
    out_dtype: DTypeLike = "float32",
    initial: ArrayLike | None = None,
) -> Array:
    """Compute what mc2emu.dequant_sum returns."""
    total = as_array(0.0 if initial is None else initial).astype(np.float32)
    for term in terms:
        total = total + dequantize(term)
    return total.astype(plain_dtype(out_dtype, "out_dtype"))
