"""The NPU's formats for the rows of MoE dispatch and combine, one row at a time."""

from __future__ import annotations

from typing import Any

import numpy as np

from mc2emu.formats._dtypes import Array, DType
from mc2emu.formats._format import Format, parse_encoding, parse_scale_rule
from mc2emu.formats._tensor import QuantizedTensor, Tensor
from mc2emu.reference._elements import nearest_codes, packed
from mc2emu.reference._quantize import dequantize, in_groups, in_rows, quantize_rows
from mc2emu.reference._scales import finite_amax

_F = np.float32
_TOKEN = {
    "token_int8": (np.dtype(np.int8), 127),
    "token_fp8_e4m3": (np.dtype("float8_e4m3fn"), 448),
    "token_fp8_e5m2": (np.dtype("float8_e5m2"), 57344),
}
_MX = "mxfp8_e4m3", "mxfp8_e5m2", "mxfp4_e2m1", "mxfp4_e1m2"


def encoded_rows(
    rows: Array, spec: Any, rule: str | None, on_950: bool = False
) -> tuple[Tensor, Array | None]:
    """Return float32 rows encoded for sending, with a scale per row under a token_ format."""
    if (name := str(spec).lower()) in _TOKEN:
        dtype, limit = _TOKEN[name]
        factors = _F(limit) / np.max(np.abs(rows), axis=1, keepdims=True, initial=0)
        return _cast(rows * factors, dtype, limit), _F(1) / factors[:, 0]
    format = parse_encoding(spec, "comm_format")
    if not isinstance(format, Format):
        return rows.astype(format), None
    starts = np.zeros(len(rows), int)
    q = quantize_rows(rows, format, parse_scale_rule(rule), 0, starts, finite_amax(rows, axis=1))
    width = rows.shape[1]
    groups = in_groups(rows, format.group)
    amax = np.max(np.abs(groups), axis=2, keepdims=True)
    if on_950 and f"token_{format}" in _TOKEN and format.element != "int8":
        dtype, limit = _TOKEN[f"token_{format}"]
        data = in_rows(groups * (_F(limit) / amax), width).astype(dtype)
        return QuantizedTensor(data, amax[..., 0] * (_F(1) / _F(limit)), format), None
    if on_950 and str(format) in _MX and q.scale_rule == "floor":
        codes = q.scales.view(np.uint8)[..., None].astype(int)
        finite = np.where(codes == 255, 0, groups).astype(np.float64)
        factors = np.where((codes == 0) & (amax < 2.0**-126), 0, 2.0 ** (127 - codes))
        scaled = np.clip(finite * factors, -format.limit, format.limit).astype(_F)
        data = packed(in_rows(nearest_codes(scaled, format.element), width), format.element)
        return QuantizedTensor(data, q.scales, format, rows.shape), None
    return q, None


def decoded_rows(
    rows: Array, spec: Any, rule: str | None, dtype: DType, relayed: bool = False
) -> Array:
    """Return float32 rows as their receiver decodes them. `dtype` is that of the tokens."""
    if spec is None:
        return rows.astype(dtype).astype(rows.dtype)
    if str(spec).lower() != "combine_int8":
        x, scales = encoded_rows(rows, spec, rule)
        wide = dequantize(x) if isinstance(x, QuantizedTensor) else x.astype(_F)
        return wide if scales is None else wide * scales[:, None]
    halves = relayed and dtype == np.float16
    groups = in_groups(rows.astype(np.float16), 16) if halves else in_groups(rows, 8)
    scales = np.max(np.abs(groups), axis=2, keepdims=True) * groups.dtype.type(1 / 127)
    codes = _cast((groups / scales).astype(np.float16).astype(_F), np.dtype(np.int8), 127)
    exact = in_rows(codes.astype(_F) * scales.astype(dtype).astype(_F), rows.shape[1])
    return exact if relayed else exact.astype(dtype).astype(_F)


def _cast(x: Array, dtype: DType, limit: int) -> Array:
    x = np.where(np.isnan(x), 0, x)
    inside: Array = (
        np.clip(np.rint(x), -128, 127) if dtype == np.int8 else np.clip(x, -limit, limit)
    )
    return inside.astype(dtype)
