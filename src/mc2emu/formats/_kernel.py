"""The bridge to the native core."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from mc2emu._core import _native
from mc2emu.formats._dtypes import DType
from mc2emu.formats._format import Encoding, Format
from mc2emu.formats._layout import Span, Stored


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


def kernel_path() -> str:
    """Name the instruction set that the kernels use."""
    return _native.path()


@lru_cache(maxsize=256)
def _native_encoding(encoding: Encoding, scale_rule: str) -> _native.Encoding:
    if isinstance(encoding, Format):
        return _native.Encoding.scaled(
            encoding.element, encoding.scale, encoding.group, encoding.limit, scale_rule == "ceil"
        )
    return _native.Encoding.plain(encoding.name)
