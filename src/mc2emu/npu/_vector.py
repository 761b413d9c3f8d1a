"""VectorCompute: the dequantizing sum of the NPU's quantized collectives."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mc2emu.formats import _kernel
from mc2emu.formats._dtypes import Array, contiguous, describe, kernel_input, new_array, plain_dtype
from mc2emu.formats._layout import whole
from mc2emu.formats._tensor import QuantizedTensor, stored


def dequant_sum(
    terms: Iterable[QuantizedTensor],
    out_dtype: DTypeLike = "float32",
    initial: ArrayLike | None = None,
) -> Array:
    """Dequantize the terms and add them in order, in one pass, with one cast at the end.

    The float32 sum starts at `initial`, which is broadcast, or else at +0.0. Each step is a
    multiply and then an add, never fused. The cast overflows to infinity. The terms must have
    one shape, and may differ in format.

    >>> from mc2emu import quantize
    >>> dequant_sum([quantize([1.0, 6.0], "mxfp4"), quantize([0.5, -2.0], "mxfp8")])
    array([1.5, 4. ], dtype=float32)
    """
    dtype = plain_dtype(out_dtype, "out_dtype")
    if isinstance(terms, QuantizedTensor):
        raise TypeError("terms must be a list of QuantizedTensors; put this one in a list")
    terms = list(terms)
    for index, term in enumerate(terms):
        if not isinstance(term, QuantizedTensor):
            raise TypeError(f"terms[{index}] must be a QuantizedTensor, got {describe(term)}")
        if term.shape != terms[0].shape:
            raise ValueError(f"terms[{index}] has shape {term.shape}, terms[0] {terms[0].shape}")
    if not terms and initial is None:
        raise ValueError("terms is empty, so the sum has no shape; give a term or initial")

    operands = [stored(term) for term in terms]
    shape = terms[0].shape if terms else np.shape(initial)  # type: ignore[arg-type]
    if initial is not None:
        operands.insert(0, stored(_broadcast(kernel_input(initial, "initial"), shape)))
    out = new_array(shape, dtype)
    _kernel.add(operands, stored(out), whole(shape), from_zero=initial is None)
    return out


def _broadcast(initial: Array, shape: tuple[int, ...]) -> Array:
    try:
        spread = np.broadcast_to(initial, shape)
    except ValueError:
        raise ValueError(f"initial has shape {initial.shape}, the terms {shape}") from None
    return contiguous(spread)
