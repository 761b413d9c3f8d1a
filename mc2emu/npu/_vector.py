"""VectorCompute: the dequantizing sum of the NPU's quantized collectives."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mc2emu.formats import _kernel
from mc2emu.formats._dtypes import Array, contiguous, describe, kernel_input, new_array, plain_dtype
from mc2emu.formats._layout import whole
from mc2emu.formats._out import apart_from, checked_out, is_in_place
from mc2emu.formats._tensor import QuantizedTensor, Tensor, stored


def dequant_sum(
    terms: Iterable[QuantizedTensor],
    out_dtype: DTypeLike = "float32",
    initial: ArrayLike | None = None,
    *,
    out: Array | None = None,
) -> Array:
    """Dequantize the terms and add them in order, in one pass, with one cast at the end.

    The float32 sum starts at `initial`, which is broadcast, or else at +0.0. Each step is a
    multiply and then an add, never fused. The cast overflows to infinity. The terms must have
    one shape, and may differ in format. `out` is filled and returned, and may be `initial`.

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

    operands: list[Tensor] = list(terms)
    shape = terms[0].shape if terms else tuple(np.shape(initial))  # type: ignore[arg-type]
    if initial is not None:
        operands.insert(0, _broadcast(kernel_input(initial, "initial"), shape))
    out = new_array(shape, dtype) if out is None else out
    result = checked_out(out, shape, dtype, "floor")
    # The kernel reads a tile of every term before it writes that tile.
    operands = [x if is_in_place(result, x) else apart_from(result, x) for x in operands]
    _kernel.add(
        list(map(stored, operands)), stored(result), whole(shape), from_zero=initial is None
    )
    return out


def _broadcast(initial: Array, shape: tuple[int, ...]) -> Array:
    try:
        spread = np.broadcast_to(initial, shape)
    except ValueError:
        raise ValueError(f"initial has shape {initial.shape}, the terms {shape}") from None
    return contiguous(spread)
