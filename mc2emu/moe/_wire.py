"""The wire format of a row. Its elements and its scales are sent together, as one row of bytes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from mc2emu.calls._row_exchange import Arrivals
from mc2emu.formats._codec import Codec
from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import FLOAT32, UINT8, Array, DType, contiguous, new_array
from mc2emu.formats._format import (
    COMBINE_INT8,
    ROW_FORMATS,
    TOKEN_FORMATS,
    Encoding,
    Format,
    has_tensor_scale,
    parse_encoding,
)
from mc2emu.formats._kernel import EncodedRows, NarrowInt8, add_rows, largest_by_row, plain_rows
from mc2emu.formats._rows import row_arrays
from mc2emu.formats._tensor import QuantizedTensor, Tensor
from mc2emu.formats._tensor_scale import tensor_scale_for
from mc2emu.npu import _token_quant

# The Formats that the Ascend 950 dispatches in.
BLOCK_FORMATS = "fp8_e4m3", "fp8_e5m2"
MX_FORMATS = "mxfp8_e4m3", "mxfp8_e5m2", "mxfp4_e2m1", "mxfp4_e1m2"
# NumPy's quantizers take this many elements at a time, so that they stay in the cache.
_BLOCK_ELEMENTS = 1 << 17


class Payload(NamedTuple):
    """Encoded rows. `scales` is None if they have none, or if `x` is a QuantizedTensor."""

    x: Tensor
    scales: Array | None = None

    @property
    def planes(self) -> tuple[Array, ...]:
        """The arrays of the elements and of any scales."""
        return row_arrays(self.x) if self.scales is None else (*row_arrays(self.x), self.scales)

    @np.errstate(all="ignore")
    def values(self, group: int = 0) -> Array:
        """Decode the rows to float32. `group` elements share a scale; 0 means a whole row."""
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


class RowWire:
    """Encodes rows as bytes and decodes them. `like` is an empty payload in the wire format.

    The native core decodes if `encoding` is given, and also encodes unless `quantizer` is given.
    """

    def __init__(
        self,
        name: str,
        like: Payload,
        encoding: Encoding | NarrowInt8 | None = None,
        quantizer: Callable[[Array], Payload] | None = None,
        rule: str = "floor",
        converts: bool = False,
    ) -> None:
        self.name, self.like, self.converts = name, like, converts
        self._encoding, self._quantizer, self._rule = encoding, quantizer, rule
        self.format = like.x.format if isinstance(like.x, QuantizedTensor) else None
        self.codec = self.format if isinstance(self.format, Codec) else None
        self._widths = [math.prod(x.shape[1:]) * x.itemsize for x in like.planes]
        self.row_bytes = sum(self._widths)
        self._columns = [slice(*ends) for ends in pairwise([0, *accumulate(self._widths)])]

    def encode(
        self,
        x: Array,
        rows: Array | None = None,
        allocate: Callable[[tuple[int, ...], DType], Array] = new_array,
    ) -> Array:
        """Quantize or cast some rows, by default all, and return their bytes."""
        if self._quantizer:
            used = x if rows is None else x[: rows.max(initial=-1) + 1]
            data = new_array((len(used), self.row_bytes), UINT8)
            step = max(len(used) if self.codec else _BLOCK_ELEMENTS // max(x.shape[1], 1), 1)
            for block in (slice(start, start + step) for start in range(0, len(used), step)):
                data[block] = self.pack(self._quantizer(convert(contiguous(used[block]), FLOAT32)))
            return data if rows is None else np.asarray(data[rows])
        unchanged = not self.converts and x.dtype == self._encoding
        if unchanged and rows is None:
            return self.pack(Payload(x))
        rows = np.arange(len(x)) if rows is None else rows
        data = allocate((len(rows), self.row_bytes), UINT8)
        if unchanged:
            # In "clip" mode, take() writes directly into `out` without a temporary.
            np.take(x, rows, 0, data.view(x.dtype), "clip")
            return data
        if has_tensor_scale(self.format):  # each row is a tensor of its own
            scales = tensor_scale_for(self.format, largest_by_row(contiguous(x))[rows])
            data[:, self._columns[-1]] = scales[:, None].view(np.uint8)
        add_rows([plain_rows(x)], self._rows(data), x.shape[1], rows[:, None], None, self._rule)
        return data

    def pack(self, payload: Payload) -> Array:
        """Return the bytes of rows that are encoded already."""
        planes = [
            contiguous(x).reshape(-1).view(np.uint8).reshape(len(x), width)
            for x, width in zip(payload.planes, self._widths, strict=True)
        ]
        return np.concatenate(planes, axis=1) if len(planes) > 1 else planes[0]

    def unpack(self, data: Arrivals, rows: Array) -> Payload:
        """Return a copy of some rows."""
        planes = [
            data.take(rows, part).reshape(-1).view(like.dtype).reshape(len(rows), *like.shape[1:])
            for part, like in zip(self._columns, self.like.planes, strict=True)
        ]
        if isinstance(q := self.like.x, QuantizedTensor):
            (elements, scales, *tensor_scale), shape = planes, (len(rows), q.shape[1])
            return Payload(
                QuantizedTensor(elements, scales, q.format, shape, q.scale_rule, 0, *tensor_scale)
            )
        return Payload(*planes)

    def decode(self, data: Arrivals, rows: Array) -> Array:
        """Return some rows as float32."""
        if self._encoding is None:
            halves = self.name == COMBINE_INT8
            return self.unpack(data, rows).values(_token_quant.HALVES_GROUP if halves else 0)
        values = np.empty((len(rows), self.like.x.shape[1]), FLOAT32)
        sources, places = self.terms(data)
        add_rows(sources, plain_rows(values), values.shape[1], places[rows, None])
        return values

    def terms(self, data: Arrivals) -> tuple[list[EncodedRows], Array]:
        """Return tables in a form that the native core can add, and each row's place in them."""
        if self._encoding is None:
            rows = np.arange(len(data.places))
            return [plain_rows(self.decode(data, rows))], rows
        return list(map(self._rows, data.tables)), data.places

    def _rows(self, table: Array) -> EncodedRows:
        assert self._encoding is not None
        return EncodedRows(self._encoding, [table[:, part] for part in self._columns])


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
) -> RowWire:
    """Return the RowWire for rows of a plain dtype.

    `as_npu` selects the Ascend 950's own quantizer for the Formats that it has. `relayed` selects
    the kernel for the hierarchy's partial sums.
    """
    name = row_format_name(dtype if spec is None else spec)
    return _named_wire(
        name, spec if isinstance(spec, Codec) else None, rule, dtype, hidden, as_npu, relayed
    )


@lru_cache(maxsize=64)
def _named_wire(
    name: str,
    codec: Codec | None,
    rule: str,
    dtype: DType,
    hidden: int,
    as_npu: bool,
    relayed: bool,
) -> RowWire:
    empty = np.empty((0, hidden), dtype)
    if codec:
        own = partial(_encoded, codec, rule)
        return RowWire(name, own(empty), None, own, converts=True)
    if name == COMBINE_INT8 and not (relayed and dtype == np.float16):
        like = Payload(empty.astype(np.int8), empty[:, ::8])
        return RowWire(name, like, NarrowInt8(dtype, rounds=not relayed), converts=True)
    if name in ROW_FORMATS:
        own = partial(_with_scales, TOKEN_FORMATS.get(name))
        return RowWire(name, own(empty.astype(FLOAT32)), None, own, converts=True)
    encoding = parse_encoding(name, "comm_format")
    like = Payload(convert(empty, encoding, rule))
    quantizer = _quantizer_of_the_950(encoding, rule) if as_npu else None
    return RowWire(name, like, encoding, quantizer, rule, converts=name != dtype.name)


def _encoded(codec: Codec, rule: str, rows: Array) -> Payload:
    return Payload(convert(rows, codec, rule))


def _with_scales(element: str | None, rows: Array) -> Payload:
    made = _token_quant.per_token(rows, element) if element else _token_quant.in_halves(rows)
    return Payload(*made)


def _quantizer_of_the_950(encoding: Encoding, rule: str) -> Callable[[Array], Payload] | None:
    if isinstance(format := encoding, Format):
        if format.name in BLOCK_FORMATS:
            return lambda rows: Payload(_token_quant.per_block(rows, format))
        if format.name in MX_FORMATS and rule == "floor":
            return lambda rows: Payload(_token_quant.microscaled(rows, format))
    return None
