"""Measures the error of results, and counts elements whose bits differ."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from mc2emu.formats._dtypes import Array, contiguous
from mc2emu.formats._rows import row_arrays
from mc2emu.formats._tensor import QuantizedTensor

# A check holds each element of the inputs and results at least twice, on its rank and on rank 0,
# and works in float32. This is a lower bound; a larger need fails when it is allocated.
CHECKED_BYTES = 2 * 4


class Errors(NamedTuple):
    """Signal-to-quantization-noise ratios, infinite where exact and NaN where not defined.

    One outlier row can hold nearly all of a tensor's energy, so compare formats by the median.
    A row that should be finite and is not has minus infinity.
    """

    sqnr_db: float
    median_row_sqnr_db: float
    worst_row_sqnr_db: float
    max_abs_error: float
    non_finite_rows: float  # the share of such rows


@np.errstate(all="ignore")
def measure(results: Iterable[Array], exact: Iterable[Array]) -> Errors:
    """Measure each rank's result against its float64 ideal, over the rows of all ranks."""
    signals: list[Array] = []
    noises, largest, last = [], [], None
    for result, ideal in zip(results, exact, strict=True):
        if ideal.size:
            rows = ideal.reshape(-1, math.prod(ideal.shape[-1:]))
            signals.append(signals[-1] if ideal is last else np.square(rows).sum(axis=1))
            error, last = result.astype(np.float64, order="C").reshape(rows.shape), ideal
            error -= rows
            error[np.isnan(error) & np.isfinite(rows)] = np.inf
            largest.append(np.abs(error, out=error).max())
            noises.append(np.square(error, out=error).sum(axis=1))
    if not signals:
        return Errors(math.inf, math.inf, math.inf, 0.0, 0.0)
    signal, noise = np.concatenate(signals), np.concatenate(noises)
    by_row = _decibels(signal, noise)
    # Rows of zeros, and rows whose ideal is not finite, say nothing of a format's precision.
    informative = by_row[(signal + noise > 0) & ~np.isnan(by_row)]
    median = np.median(informative) if informative.size else by_row.min()
    whole = _decibels(signal.sum(), noise.sum())
    lost = np.mean(np.isfinite(signal) & np.isinf(noise))
    return Errors(*map(float, (whole, median, by_row.min(), np.max(largest), lost)))


def share_differing(results: Iterable[Array]) -> float:
    """Return the share of the elements in which some result has other bits than the first."""
    first, *others = map(contiguous, results)
    marks = np.zeros(first.shape, bool)
    for other in others:
        marks |= mismatched(first, other)
    return float(marks.mean()) if marks.size else 0.0


def count_mismatches(result: Any, wanted: Any) -> int:
    """Count the elements whose bits differ, in tensors or tuples of them. All NaNs are equal."""
    if isinstance(result, tuple):
        return sum(count_mismatches(*pair) for pair in zip(result, wanted, strict=True))
    if result is None or wanted is None:
        return int(result is not wanted)
    if isinstance(result, QuantizedTensor) and isinstance(wanted, QuantizedTensor):
        parts = zip(row_arrays(result), row_arrays(wanted), strict=True)
        return sum(count_mismatches(*part) for part in parts)
    a, b = contiguous(result), contiguous(wanted)
    if a.shape != b.shape or a.dtype != b.dtype:
        return max(a.size, b.size, 1)
    return int(np.count_nonzero(mismatched(a, b)))


@np.errstate(invalid="ignore")
def mismatched(a: Array, b: Array) -> Array:
    """Mark the elements whose bits differ, in contiguous arrays of one type and shape."""
    bits = f"V{a.itemsize}" if a.itemsize > 8 else f"u{a.itemsize}"
    marks: Array = a.view(bits) != b.view(bits)
    if marks.any() and (nan := np.isnan(b)).any():
        marks = marks & ~(nan & np.isnan(a))
    return marks


def _decibels(signal: Array, noise: Array) -> Array:
    return np.where(noise == 0, np.inf, 10 * np.log10(signal / noise))
