"""The causal mask, and the two triangular tiles that apply it to the scores."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, DTypeLike

from mc2emu._arguments import whole_number
from mc2emu.formats._dtypes import (
    FLOAT32,
    PLAIN_DTYPES,
    Array,
    DType,
    contiguous,
    new_array,
    plain_dtype,
)
from mc2emu.train._schedule import BLOCK, Section
from mc2emu.train._tensors import bands, check_shape, tensor

# What the NPU adds to a masked score. A tile is (key, query), as in the workspace.
_MASKED = np.float32(-1e30)
_LATER_KEYS = _MASKED * np.tri(BLOCK, k=-1, dtype=FLOAT32)
_EARLIER_KEYS = _LATER_KEYS.T.copy()


def causal_mask(seq: int, dtype: DTypeLike = "bfloat16") -> Array:
    """Return the `atten_mask` of `seq` tokens, as a read-only view of just 2 * seq elements.

    >>> causal_mask(3, "float16")
    array([[0., 1., 1.],
           [0., 0., 1.],
           [0., 0., 0.]], dtype=float16)
    """
    return _triangle(whole_number(seq, "seq", 1), plain_dtype(dtype, "dtype"))


def check_mask(atten_mask: ArrayLike, seq: int) -> None:
    """Raise unless a mask is causal. The NPU assumes that it is, and reads only one corner."""
    mask = tensor(atten_mask, "atten_mask", *PLAIN_DTYPES, np.dtype(bool))
    check_shape(mask, "atten_mask", "(S, S)", seq, seq)
    causal, bits = _triangle(seq, np.dtype(mask.dtype.name)), f"u{mask.itemsize}"
    for band in bands(seq, seq):
        rows = contiguous(mask[band])
        # Comparing bits is much faster than comparing 16-bit floats, but treats -0 as not 0.
        same_bits = np.array_equal(rows.view(bits), causal[band].view(bits))
        if not same_bits and len(wrong := np.argwhere(rows != causal[band])):
            row, column = wrong[0]
            raise ValueError(
                "atten_mask must be 1 above the diagonal and 0 elsewhere, even with pre_tokens; "
                f"got {rows[row, column]} at ({band.start + row}, {column})"
            )


def apply_masks(section: Section, scores: Array) -> None:
    """Mask the scores of a section that are outside the window, or beyond the diagonal."""
    if section.masks_first:
        scores[:BLOCK] += _EARLIER_KEYS
    if section.masks_last:
        scores[-BLOCK:] += _LATER_KEYS


def _triangle(seq: int, dtype: DType) -> Array:
    step = new_array((2 * seq - 1,), dtype)
    step[:seq], step[seq:] = 0, 1
    return sliding_window_view(step, seq)[::-1]
