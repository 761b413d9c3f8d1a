"""The Python interface to the native core. A Codec's functions run before and after the core."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mc2emu._core import _native
from mc2emu.formats._codec import Codec, decode_groups, encode_groups
from mc2emu.formats._dtypes import FLOAT32, Array, DType, bytes_of, contiguous, new_array
from mc2emu.formats._format import (
    ELEMENTS,
    SCALES,
    Encoding,
    Format,
    has_tensor_scale,
    is_stochastic,
)
from mc2emu.formats._layout import Span, Stored, round_up


class NarrowInt8(NamedTuple):
    """The NPU's int8 for MoE combine: groups of 8, each with a scale in `dtype`."""

    dtype: DType
    rounds: bool  # whether a decoded value is rounded to `dtype`


class EncodedRows(NamedTuple):
    """Rows as bytes, which may be strided: their elements, any scales and any tensor scale."""

    encoding: Encoding | NarrowInt8
    planes: Sequence[Array]


def plain_rows(x: Array) -> EncodedRows:
    """View a 2-D array of a plain dtype as rows of bytes, copying it if it is not contiguous."""
    return EncodedRows(x.dtype, [contiguous(x).view(np.uint8)])


def flat(x: Array) -> Stored:
    """View a contiguous array of a plain dtype as flat bytes."""
    return Stored(x.dtype, [bytes_of(x)])


def add(
    terms: Sequence[Stored],
    out: Stored,
    span: Span,
    from_zero: bool = False,
    rounding: DType | None = None,
    scale_rule: str = "floor",
    noise: int = 0,
    copies: Sequence[Stored] = (),
) -> None:
    """Add the terms in order in float32, and encode the sum into `out`.

    The terms and `out` hold only the elements of `span`. With one term, this is a conversion.
    `from_zero` starts the sum at +0.0. Every partial sum but the last is rounded to the dtype
    `rounding`. `noise` is the random key if `out` rounds stochastically. Each of `copies` gets the
    same bytes as `out`. A plain `out` may be the very memory of a term of its dtype.
    """
    start, stop, width = span
    outs, codec = [out, *copies], out.encoding
    if isinstance(codec, Codec):
        outs = [flat(total := new_array((stop - start,), FLOAT32))]
    _native.add(
        [_native_term(term, span) for term in terms],
        [(_scaled(outs[0], scale_rule), each.planes) for each in outs],
        width,
        start,
        stop - start,
        from_zero,
        None if rounding is None else _native_encoding(rounding, "floor"),
        noise,
    )
    if isinstance(codec, Codec):
        count, places = _padding(codec, span)
        padded = np.zeros(count, FLOAT32)
        padded[places] = total
        data = encode_groups(codec, padded.reshape(-1, codec.group))
        for each in out, *copies:
            each.planes[0][:] = data.ravel()


def add_rows(
    sources: Sequence[EncodedRows],
    out: EncodedRows,
    width: int,
    picks: Array,
    weights: Array | None = None,
    scale_rule: str = "floor",
) -> None:
    """Make row i of `out` the sum of weights[i, j] times row picks[i, j] of the joined sources.

    The sum starts at +0.0, uses no fused multiply-add, and skips negative picks. With no weights
    and one pick per row, this is a gather with conversion.
    """
    _native.add_rows(
        [(_native_encoding(rows.encoding, "floor"), rows.planes) for rows in sources],
        (_native_encoding(out.encoding, scale_rule), out.planes),
        width,
        picks,
        weights,
    )


def kernel_path() -> str:
    """Name the instruction set that the kernels use."""
    return _native.path()


def _native_term(term: Stored, span: Span) -> tuple[_native.Encoding, Sequence[Array]]:
    if not isinstance(format := term.encoding, Format):
        return _native_encoding(format, "floor"), term.planes
    if isinstance(format, Codec):
        groups = decode_groups(format, term.planes[0].reshape(-1, format.nbytes))
        term = flat(groups.ravel()[_padding(format, span)[1]])
    elif isinstance(scales := term.tensor_scale, np.ndarray):
        term = _with_float32_scales(format, term.planes[0], term.planes[1], scales)
    return _scaled(term, "floor"), term.planes


def _scaled(x: Stored, scale_rule: str) -> _native.Encoding:
    encoding = _native_encoding(x.encoding, scale_rule)
    return encoding.times(float(x.tensor_scale)) if has_tensor_scale(x.encoding) else encoding


@np.errstate(all="ignore")
def _with_float32_scales(format: Format, data: Array, codes: Array, factors: Array) -> Stored:
    """Multiply each group's scale by its own tensor scale, as the kernels would."""
    offset = ELEMENTS[format.element].offset
    codes = codes.reshape(len(factors), 2 if offset else 1)
    scales = codes.view(SCALES[format.scale].storage).astype(FLOAT32) * factors[:, None]
    if offset == "zero point":
        scales[:, 1] = codes[:, 1]
    return Stored(Format(format.element, FLOAT32, format.group), [data, bytes_of(scales)])


def _padding(codec: Codec, span: Span) -> tuple[int, slice | Array]:
    """Return a span's length with padding to whole groups, and the index of its own elements."""
    if (row := round_up(span.width, codec.group)) == span.width:
        return span.stop - span.start, slice(None)
    start, stop = (at // span.width * row + at % span.width for at in span[:2])
    return stop - start, np.arange(start, stop) % row < span.width


@lru_cache(maxsize=256)
def _native_encoding(encoding: Encoding | NarrowInt8, scale_rule: str) -> _native.Encoding:
    if isinstance(encoding, NarrowInt8):
        return _native.Encoding.combine(encoding.dtype.name, encoding.rounds)
    if isinstance(x := encoding, Format):
        ceil = scale_rule == "ceil"
        return _native.Encoding.scaled(
            x.element, x.scale, x.group, x.limit, x.tensor_scale or 1, ceil, is_stochastic(x)
        )
    return _native.Encoding.plain(encoding.name)


def largest_magnitude(x: Array) -> Array:
    """Return the largest finite magnitude in a contiguous array of a plain dtype, or 0."""
    return largest_by_row(x.reshape(1, x.size)).reshape(())


def largest_by_row(rows: Array) -> Array:
    """Return the largest finite magnitude in each row, or 0, as float32."""
    largest = np.empty(len(rows), FLOAT32)
    _native.largest(_native_encoding(rows.dtype, "floor"), rows.view(np.uint8), largest)
    return largest
