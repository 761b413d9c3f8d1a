"""Error feedback: each quantization's error is added to the same elements in the next call."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from mc2emu.formats import _kernel
from mc2emu.formats._dtypes import FLOAT32, Array, new_array
from mc2emu.formats._layout import Span, Stored

# Residuals are stored in fixed chunks, so they do not depend on how a call is cut into windows.
_CHUNK = 1 << 13


class ErrorFeedback:
    """One rank's residuals for one tensor that is quantized repeatedly, such as a gradient.

    Pass it as `feedback` to `quantize` for the rank's own payload, and to `all_reduce` or
    `reduce_scatter` for the sums that this rank quantizes during the call. It can be pickled.

    >>> from mc2emu import quantize
    >>> feedback = ErrorFeedback()
    >>> [quantize([1.0, 0.4], "int2", feedback=feedback).dequantize()[1].item() for _ in range(5)]
    [0.0, 1.0, 0.0, 1.0, 0.0]
    """

    def __init__(self) -> None:
        self._uses: dict[str, str] = {}
        self._residuals: dict[Hashable, Array] = {}

    @property
    def nbytes(self) -> int:
        """The total size of the residuals in bytes."""
        return sum(residual.nbytes for residual in self._residuals.values())

    def reset(self) -> None:
        """Drop the residuals, so that the object can be used for another tensor or call."""
        self._uses.clear()
        self._residuals.clear()

    def __repr__(self) -> str:
        return f"<ErrorFeedback, {self.nbytes:,} bytes>"


def check_feedback(feedback: object, role: str, use: str) -> None:
    """Record the `use` of `feedback` in this role.

    Raise if it holds residuals of a different use.
    """
    if not isinstance(feedback, ErrorFeedback):
        raise TypeError(f"feedback must be an ErrorFeedback, got {feedback!r}")
    if feedback._residuals and (earlier := feedback._uses.get(role, use)) != use:
        raise ValueError(
            f"feedback holds the residuals of {earlier}, not of {use}; give each tensor on each "
            "rank an ErrorFeedback of its own, or reset() it"
        )
    feedback._uses[role] = use


def with_residual(
    feedback: ErrorFeedback, place: Hashable, terms: Sequence[Stored], span: Span, *summing: Any
) -> Array:
    """Return the float32 sum of the terms, and of the residual that is stored under `place`."""
    total = new_array((span.stop - span.start,), FLOAT32)
    _kernel.add(terms, _kernel.flat(total), span, *summing)
    with np.errstate(all="ignore"):
        for part, residual in _chunks(feedback, place, span):
            np.subtract(total[part], residual, out=total[part])
    return total


def keep_residual(
    feedback: ErrorFeedback, place: Hashable, total: Array, encoded: Stored, span: Span
) -> None:
    """Store the error with which the result of `with_residual` was encoded."""
    sent = new_array(total.shape, FLOAT32)
    _kernel.add([encoded], _kernel.flat(sent), span)
    with np.errstate(all="ignore"):
        # One overflow would otherwise corrupt every later step.
        excess = np.nan_to_num(sent - total, False, 0, 0, 0)
    for part, residual in _chunks(feedback, place, span):
        residual[:] = excess[part]


def _chunks(feedback: ErrorFeedback, place: Hashable, span: Span) -> Iterator[tuple[slice, Array]]:
    """Yield (slice of the span, stored error) for each chunk.

    The error is the decoded value minus the exact one, and starts at +0.0.
    """
    for first in range(span.start - span.start % _CHUNK, span.stop, _CHUNK):
        if (place, first) not in feedback._residuals:
            feedback._residuals[place, first] = np.zeros(_CHUNK, FLOAT32)
        start, stop = max(first, span.start), min(first + _CHUNK, span.stop)
        residual = feedback._residuals[place, first][start - first : stop - first]
        yield slice(start - span.start, stop - span.start), residual
