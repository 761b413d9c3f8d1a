"""The quantizers of the NPU's MoE operators. Each rounds a little differently from `quantize`.

All take float32 rows.
"""

from __future__ import annotations

import numpy as np

from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import FLOAT32, Array
from mc2emu.formats._format import ELEMENTS, Format
from mc2emu.formats._layout import ceil_div, data_width
from mc2emu.formats._tensor import QuantizedTensor
from mc2emu.npu._block_quant import encoded

HALVES_GROUP = 16


@np.errstate(all="ignore")
def per_token(rows: Array, element: str) -> tuple[Array, Array]:
    """Return the elements, and a scale for each row: quant_mode 2."""
    limit = np.float32(ELEMENTS[element].largest)
    factor = limit / np.abs(rows).max(axis=1, initial=0)
    scaled = rows * factor[:, None]
    # Only a row of zeros, of tiny values, or with NaN or infinity has anything to saturate.
    if element == "int8" and np.all((factor > 0) & (factor < np.inf)):
        return np.rint(scaled, out=scaled).astype(np.int8), 1 / factor
    return _saturating_cast(scaled, element), 1 / factor


@np.errstate(all="ignore")
def per_row(rows: Array) -> tuple[Array, Array]:
    """Return int8 elements and a scale for each row, as the operator DynamicQuant does."""
    scales = np.abs(rows).max(axis=-1, initial=0) * np.float32(1 / 127)
    return _saturating_cast(rows / scales[..., None], "int8"), scales


@np.errstate(all="ignore")
def per_block(rows: Array, format: Format) -> QuantizedTensor:
    """Quantize as quant_mode 3 does. As on the NPU, a group of zeros becomes NaN."""
    groups, limit = _grouped(rows, format.group), np.float32(format.limit)
    amax = np.abs(groups).max(axis=2)
    data = _joined(groups * (limit / amax)[..., None], rows.shape[1])
    return QuantizedTensor(
        data.astype(ELEMENTS[format.element].storage), amax * (1 / limit), format
    )


@np.errstate(all="ignore")
def microscaled(rows: Array, format: Format) -> QuantizedTensor:
    """Quantize as quant_mode 4 does. Scale code 0 means 2^-127 here, but 0 in `quantize`."""
    q, groups = convert(rows, format), _grouped(rows, format.group)
    tiny = (q.scales.view(np.uint8) == 0) & (np.abs(groups).max(axis=2) >= 2.0**-126)
    if tiny.any():
        data = encoded(_joined(groups * np.float32(2.0**127), rows.shape[1]), format.element)
        inside = tiny.repeat(data_width(format, format.group), axis=1)[:, : data.shape[1]]
        q.data[inside] = data[inside]
    return q


@np.errstate(all="ignore")
def in_halves(rows: Array) -> tuple[Array, Array]:
    """Return int8 elements and a float16 scale per 16, as the hierarchical MoE combine does."""
    groups = _grouped(rows, HALVES_GROUP).astype(np.float16)
    scales = np.abs(groups).max(axis=2) * np.float16(1 / 127)
    quotients = _joined(groups / scales[..., None], rows.shape[1])
    return _saturating_cast(quotients.astype(FLOAT32), "int8"), scales


def _saturating_cast(values: Array, element: str) -> Array:
    """Round to int8 or an 8-bit float. NaN becomes 0."""
    kind = ELEMENTS[element]
    whole = kind.storage == np.int8
    inside: Array = values.clip(-128 if whole else -kind.largest, kind.largest)
    inside[np.isnan(inside)] = 0
    return (np.rint(inside, out=inside) if whole else inside).astype(kind.storage)


def _grouped(rows: Array, group: int) -> Array:
    count, width = rows.shape
    padded = np.pad(rows, [(0, 0), (0, -width % group)]) if width % group else rows
    return padded.reshape(count, ceil_div(width, group), group)


def _joined(groups: Array, width: int) -> Array:
    count, across, group = groups.shape
    return groups.reshape(count, across * group)[:, :width]
