"""What a row travels in. Its elements and its scales go together, as one row of bytes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mc2emu.formats._convert import convert, rounded
from mc2emu.formats._dtypes import FLOAT32, Array, DType, contiguous
from mc2emu.formats._format import Encoding, Format, parse_encoding
from mc2emu.formats._tensor import QuantizedTensor, Tensor
from mc2emu.npu import _token_quant

# The NPU's formats that no Format describes: one scale for a row, and one for 8 elements.
TOKEN_FORMATS = {f"token_{element}": element for element in ("int8", "fp8_e4m3", "fp8_e5m2")}
COMBINE_INT8 = "combine_int8"
ROW_FORMATS = (*TOKEN_FORMATS, COMBINE_INT8)
# The Formats that the Ascend 950 dispatches in.
BLOCK_FORMATS = "fp8_e4m3", "fp8_e5m2"
MX_FORMATS = "mxfp8_e4m3", "mxfp8_e5m2", "mxfp4_e2m1", "mxfp4_e1m2"


class Payload(NamedTuple):
    """Rows, with their scales unless they are a QuantizedTensor or have none."""

    x: Tensor
    scales: Array | None = None

    @property
    def planes(self) -> tuple[Array, ...]:
        """The arrays that hold them."""
        if isinstance(self.x, QuantizedTensor):
            return self.x.data, self.x.scales
        return (self.x,) if self.scales is None else (self.x, self.scales)

    @np.errstate(all="ignore")
    def values(self, group: int = 0) -> Array:
        """Decode them to float32. `group` elements share a scale, or else a whole row."""
        if isinstance(x := self.x, QuantizedTensor):
            return x.dequantize()
        values = (
            convert(x, FLOAT32) if x.itemsize > 1 and x.dtype.kind != "i" else x.astype(FLOAT32)
        )
        if self.scales is None:
            return values
        scales = self.scales.astype(FLOAT32)
        spread = scales.repeat(group, axis=1)[:, : x.shape[1]] if group else scales.reshape(-1, 1)
        scaled: Array = values * spread
        return scaled


class Wire:
    """Turns rows into bytes and back. `like` is a payload of no rows."""

    def __init__(
        self,
        name: str,
        like: Payload,
        encode: Callable[[Array], Payload] | None = None,
        group: int = 0,
        rounds_to: DType | None = None,
    ) -> None:
        self.name, self._like, self._encode = name, like, encode
        self.group, self._rounds_to = group, rounds_to
        self._widths = [math.prod(x.shape[1:]) * x.itemsize for x in like.planes]
        self.row_bytes, self.converts = sum(self._widths), encode is not None

    def encode(self, rows: Array) -> Array:
        """Quantize or cast rows, and return their bytes."""
        rows = contiguous(rows)
        if self._encode is None:
            return self.pack(Payload(convert(rows, self._like.planes[0].dtype)))
        return self.pack(self._encode(rows))

    def pack(self, payload: Payload) -> Array:
        """Return the bytes of rows that are encoded already."""
        planes = [
            contiguous(x).reshape(-1).view(np.uint8).reshape(len(x), width)
            for x, width in zip(payload.planes, self._widths, strict=True)
        ]
        return np.concatenate(planes, axis=1) if len(planes) > 1 else planes[0]

    def unpack(self, data: Array, rows: Array) -> Payload:
        """Return a copy of some rows."""
        planes = [
            part[rows].reshape(-1).view(like.dtype).reshape(len(rows), *like.shape[1:])
            for part, like in zip(
                np.split(data, self._widths[:-1], axis=1), self._like.planes, strict=True
            )
        ]
        if isinstance(q := self._like.x, QuantizedTensor):
            shape = len(rows), q.shape[1]
            return Payload(QuantizedTensor(planes[0], planes[1], q.format, shape, q.scale_rule))
        return Payload(*planes)

    def decode(self, data: Array, rows: Array) -> Array:
        """Return some rows as float32."""
        values = self.unpack(data, rows).values(self.group)
        return values if self._rounds_to is None else rounded(values, self._rounds_to)


def row_format_name(spec: Any) -> str:
    """Check a comm_format, and return its usual name."""
    if isinstance(spec, str) and spec.lower() in ROW_FORMATS:
        return spec.lower()
    try:
        return str(parse_encoding(spec, "comm_format"))
    except ValueError as error:
        raise ValueError(f"{error}; or one of {', '.join(ROW_FORMATS)}") from None


def wire_for(
    spec: Any, rule: str, dtype: DType, hidden: int, *, as_npu: bool = False, relayed: bool = False
) -> Wire:
    """Return the wire for rows of a plain dtype.

    `as_npu` takes the Ascend 950's quantizer for a Format that it has, and `relayed` the kernel
    for the partial sums of the hierarchy.
    """
    name, empty = row_format_name(dtype if spec is None else spec), np.empty((0, hidden), dtype)
    if name == dtype.name:
        return Wire(name, Payload(empty))
    group, working = (16, dtype) if relayed and dtype == np.float16 else (8, FLOAT32)
    encoding = None if name in ROW_FORMATS else parse_encoding(spec, "comm_format")

    def encode(rows: Array) -> Payload:
        if encoding is not None:
            return Payload(_converted(rows, encoding, rule, as_npu))
        if name in TOKEN_FORMATS:
            return Payload(*_token_quant.per_token(convert(rows, FLOAT32), TOKEN_FORMATS[name]))
        return Payload(*_token_quant.small_groups(convert(rows, FLOAT32), group, working, dtype))

    if name == COMBINE_INT8:
        return Wire(name, encode(empty), encode, group, None if relayed else dtype)
    return Wire(name, encode(empty), encode)


def _converted(rows: Array, encoding: Encoding, rule: str, as_npu: bool) -> Tensor:
    if as_npu and isinstance(encoding, Format):
        if encoding.name in BLOCK_FORMATS:
            return _token_quant.per_block(convert(rows, FLOAT32), encoding)
        if encoding.name in MX_FORMATS and rule == "floor":
            return _token_quant.microscaled(convert(rows, FLOAT32), encoding)
    return convert(rows, encoding, rule)
