"""The bridge to the native core."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mc2emu._core import _native
from mc2emu.formats._dtypes import Array, DType, contiguous
from mc2emu.formats._format import Encoding, Format
from mc2emu.formats._layout import Span, Stored


class NarrowInt8(NamedTuple):
    """The NPU's int8 for MoE combine: groups of 8, each with a scale in `dtype`."""

    dtype: DType
    rounds: bool  # whether a decoded value is rounded to that


class EncodedRows(NamedTuple):
    """Rows of elements and perhaps of their scales, as bytes. They need not be adjacent."""

    encoding: Encoding | NarrowInt8
    planes: Sequence[Array]


def plain_rows(x: Array) -> EncodedRows:
    """View a 2-D array of a plain dtype, or else a contiguous copy."""
    return EncodedRows(x.dtype, [contiguous(x).view(np.uint8)])


def add(
    terms: Sequence[Stored],
    out: Stored,
    span: Span,
    *,
    from_zero: bool = False,
    rounding: DType | None = None,
    scale_rule: str = "floor",
) -> None:
    """Add the terms in order in float32, and encode the sum into `out`; all hold just `span`.

    With one term this converts it. `from_zero` starts at +0.0, and `rounding` is applied after
    each addition of two terms but the last.
    """
    _native.add(
        [(_native_encoding(term.encoding, "floor"), term.planes) for term in terms],
        (_native_encoding(out.encoding, scale_rule), out.planes),
        span.width,
        span.start % span.width,
        span.stop - span.start,
        from_zero,
        None if rounding is None else _native_encoding(rounding, "floor"),
    )


def add_rows(
    sources: Sequence[EncodedRows],
    out: EncodedRows,
    width: int,
    picks: Array,
    weights: Array | None = None,
    scale_rule: str = "floor",
) -> None:
    """Make row i of `out` the sum of weights[i, j] times row picks[i, j] of the joined sources.

    It starts at +0.0, multiplies and then adds, and passes over negative picks. With no weights
    and one pick for each row, this gathers and converts.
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


@lru_cache(maxsize=256)
def _native_encoding(encoding: Encoding | NarrowInt8, scale_rule: str) -> _native.Encoding:
    if isinstance(encoding, NarrowInt8):
        return _native.Encoding.narrow(encoding.dtype.name, encoding.rounds)
    if isinstance(encoding, Format):
        return _native.Encoding.scaled(
            encoding.element, encoding.scale, encoding.group, encoding.limit, scale_rule == "ceil"
        )
    return _native.Encoding.plain(encoding.name)
