"""Quantize, dequantize and VectorCompute."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mc2emu.formats._dtypes import Array, as_array, plain_dtype
from mc2emu.formats._format import Format, parse_format, parse_scale_rule
from mc2emu.formats._tensor import QuantizedTensor
from mc2emu.reference._elements import nearest_codes, values

_E8M0 = np.array([0.0, *(2.0 ** (code - 127) for code in range(1, 255)), np.nan], np.float32)


def in_groups(x: Array, group: int) -> Array:
    """Reshape (..., H) to (..., groups, group), padding each row's last group with zeros."""
    groups = math.ceil(x.shape[-1] / group)
    padded = np.zeros((*x.shape[:-1], groups * group), x.dtype)
    padded[..., : x.shape[-1]] = x
    return padded.reshape(*x.shape[:-1], groups, group)


def group_within(group: int, width: int) -> int:
    """Shorten a group to a row that is shorter, whose padding would only take memory."""
    return min(group, width) or 1


def in_rows(groups: Array, width: int) -> Array:
    """Undo in_groups."""
    *rows, count, group = groups.shape
    return groups.reshape(*rows, count * group)[..., :width]


@np.errstate(all="ignore")
def quantize(x: ArrayLike, format: str | Format, scale_rule: str = "floor") -> QuantizedTensor:
    """State what mc2emu.quantize returns."""
    format, scale_rule = parse_format(format), parse_scale_rule(scale_rule)
    x = as_array(x).astype(np.float32)
    groups = in_groups(x, group_within(format.group, x.shape[-1]))
    amax = np.abs(groups).max(axis=-1)
    limit = np.float32(format.limit)

    if format.scale == "float32":
        scales = scale = np.where(np.isfinite(amax), amax / limit, np.float32(np.nan))
    else:
        if scale_rule == "floor":
            emax = math.floor(math.log2(format.limit))
            code = np.where(amax > 0, (np.frexp(amax)[1] - 1) - emax + 127, 0)
        else:
            code = np.searchsorted(format.limit * 2.0 ** (np.arange(255) - 127), amax)
        scales = np.where(np.isfinite(amax), np.clip(code, 0, 254), 255).astype(np.uint8)
        scale = _E8M0[scales]

    scale = scale[..., None]
    zeros = np.where((scale == 0) & (format.scale == "e8m0"), groups * 0, np.float32(0))
    scaled = np.where(scale > 0, np.clip(groups / scale, -limit, limit), zeros)
    codes = in_rows(nearest_codes(scaled, format.element), x.shape[-1])
    if len(values(format.element)) == 16:
        pairs = in_groups(codes, 2)
        codes = pairs[..., 0] + 16 * pairs[..., 1]
    return QuantizedTensor(codes, scales, format, x.shape, scale_rule)


def scale_values(scales: Array) -> Array:
    """Decode float32 or e8m0 scales."""
    return scales if scales.dtype == np.float32 else _E8M0[scales.view(np.uint8)]


@np.errstate(all="ignore")
def dequantize(q: QuantizedTensor, dtype: DTypeLike = "float32") -> Array:
    """State what QuantizedTensor.dequantize returns."""
    table, codes = values(q.format.element), q.data.view(np.uint8)
    if len(table) == 16:
        codes = in_rows(np.stack([codes % 16, codes // 16], axis=-1), q.shape[-1])
    grouped = in_groups(codes, group_within(q.format.group, q.shape[-1]))
    groups = table[grouped] * scale_values(q.scales)[..., None]
    return in_rows(groups, q.shape[-1]).astype(plain_dtype(dtype, "dtype"))


@np.errstate(all="ignore")
def dequant_sum(
    terms: Iterable[QuantizedTensor],
    out_dtype: DTypeLike = "float32",
    initial: ArrayLike | None = None,
) -> Array:
    """State what mc2emu.dequant_sum returns."""
    total = as_array(0.0 if initial is None else initial).astype(np.float32)
    for term in terms:
        total = total + dequantize(term)
    return total.astype(plain_dtype(out_dtype, "out_dtype"))
