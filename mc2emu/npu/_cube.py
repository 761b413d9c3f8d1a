"""The Cube: multiplies rows of a by one b, into a float32 or int32 accumulator."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from mc2emu._core import _native
from mc2emu._cores import matmul_threads
from mc2emu.formats._dtypes import FLOAT32, PLAIN_DTYPES, Array, new_array
from mc2emu.formats._tensor import Tensor
from mc2emu.npu._operands import Accumulation, floats, is_plain, shaped, values_of
from mc2emu.npu._weights import Weights

# Products of int8 stay within 2^14, so float32 BLAS sums this many of them exactly.
_EXACT_K = 1024
_NAMES = {dtype: dtype.name for dtype in PLAIN_DTYPES}


class Cube:
    """Holds b and the bias."""

    def __init__(self, b: Weights, bias: ArrayLike | None, accumulation: Accumulation) -> None:
        self._b, self.accumulation = b, accumulation
        integer = accumulation.name == "int32"
        self._bias = None
        if bias is not None:
            self._bias = shaped(bias, "bias", (b.n,))
            if not integer or self._bias.dtype.kind not in "iu":
                self._bias = floats(bias, "bias", (b.n,))
            elif np.array_equal(narrow := self._bias.astype(np.int32), self._bias):
                self._bias = narrow
            else:
                low, high = self._bias.min(), self._bias.max()
                raise ValueError(f"an integer bias must fit int32, got values from {low} to {high}")

    @np.errstate(all="ignore")
    def multiply(self, a: Tensor) -> Array:
        """Return a @ b + bias: int32 if all three are whole numbers, else float32."""
        name, bias, shape = self.accumulation.name, self._bias, (a.shape[0], self._b.n)
        if name == "int32":
            total = self._whole_numbers(values_of(a))
            return total if bias is None else total.astype(bias.dtype, copy=False) + bias
        sums = new_array(shape, FLOAT32)
        if name == "cube":
            sums[...] = 0 if bias is None else bias
            rows = a if is_plain(a, PLAIN_DTYPES) else values_of(a)
            for columns, panel in self._b.panels(*PLAIN_DTYPES):
                add_products(rows, panel, sums[:, columns], self.accumulation.block)
            return sums
        rows = values_of(a).astype(name, copy=False)
        for columns, panel in self._b.panels(rows.dtype):
            product = rows @ panel.astype(name, copy=False)
            sums[:, columns] = product if bias is None else product + bias[columns]
        return sums

    def _whole_numbers(self, rows: Array) -> Array:
        total = np.zeros((len(rows), self._b.n), np.int32)
        for columns, panel in self._b.panels():
            for start in range(0, len(panel), _EXACT_K):
                part = rows[:, start : start + _EXACT_K] @ panel[start : start + _EXACT_K]
                own = total[:, columns]
                np.add(own, part, out=own, dtype=np.int32, casting="unsafe")
        return total


def add_products(a: Array, b: Array, sums: Array, block: int) -> None:
    """Add a @ b to float32 sums, which are rounded after every `block` products along K."""
    left, right = ((_NAMES[x.dtype], x.view(f"u{x.itemsize}")) for x in (a, b))
    _native.add_products(left, right, sums, block, matmul_threads())
