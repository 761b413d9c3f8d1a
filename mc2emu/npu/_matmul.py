"""One rank's matmul: checks the operands and converts them for the Cube."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import FLOAT32, Array, DType, contiguous, new_array
from mc2emu.formats._format import Format
from mc2emu.formats._rows import as_rows, take_rows
from mc2emu.formats._tensor import QuantizedTensor, Tensor, as_tensor
from mc2emu.npu._cube import Cube
from mc2emu.npu._fixpipe import column_scales, output_stage
from mc2emu.npu._operands import (
    accumulation_of,
    check_leading,
    check_operand_kinds,
    floats,
    is_integer,
    is_transposed,
    kind_of_operand,
)
from mc2emu.npu._weights import Antiquantized, Weights

# Is shown rows and their accumulator, if BLAS has left its bits undefined.
Observer = Callable[[slice | Array, Array], None]
_BAND_ELEMENTS = 1 << 21


class Matmul:
    """(a @ b + bias) * dequant_scale * pertoken_scale + late_bias + x3, on any subset of rows."""

    def __init__(self, a: Tensor, b: Tensor, options: Mapping[str, Any]) -> None:
        a = a if isinstance(a, QuantizedTensor) else contiguous(a)
        b = as_tensor(b)
        self.kinds = kind_of_operand(a, "a"), kind_of_operand(b, "b")
        if len(a.shape) not in (2, 3) or len(b.shape) != 2:
            raise ValueError(
                f"a must be (m, k) or (b, s, k) and b 2-D, got {a.shape} and {b.shape}"
            )
        self.leading, self.a = a.shape[:-1], as_rows(a)
        transposed = is_transposed(self.kinds[1], options)
        (m, k), (b_k, n) = self.a.shape, b.shape[::-1] if transposed else b.shape
        if b_k != k:
            form = f"(n, {k}), being transposed or quantized along K" if transposed else f"({k}, n)"
            raise ValueError(f"a is {a.shape}, so b must be {form}; got {b.shape}")
        self.shape = m, k, n
        check_operand_kinds(*self.kinds, k, options)

        weights = self._weights(
            b if isinstance(b, QuantizedTensor) or not transposed else b.T, options
        )
        self.cube = Cube(weights, options.get("bias"), accumulation_of(*self.kinds, options))
        self.per_column = self.per_token = self._x3 = None
        if (scale := options.get("dequant_scale")) is not None:
            self.per_column = column_scales(scale, n)
        if (scale := options.get("pertoken_scale")) is not None:
            self.per_token = floats(scale, "pertoken_scale", (m,), (m, 1)).ravel()
            check_leading(np.shape(scale), "pertoken_scale", self.leading)
        late = options.get("late_bias")
        self._late_bias = None if late is None else floats(late, "late_bias", (n,))
        if (x3 := options.get("x3")) is not None:
            self._x3 = floats(x3, "x3", (m, n))
            check_leading(np.shape(x3)[:-1], "x3", self.leading)

    @np.errstate(all="ignore")
    def _finish(self, accumulator: Array, rows: slice | Array, dtype: DType) -> Array:
        """Scale and cast the accumulator of some rows; x3 is added afterwards, and rounds again."""
        per_token = None if self.per_token is None else self.per_token[rows]
        if self._late_bias is None:
            product = output_stage(accumulator, dtype, self.per_column, per_token)
        else:
            scaled = output_stage(accumulator, FLOAT32, self.per_column, per_token)
            product = convert(scaled + self._late_bias, dtype)
        if self._x3 is None:
            return product
        return convert(convert(product, FLOAT32) + self._x3[rows], dtype)

    def product(
        self, a: Tensor, rows: slice | Array, dtype: DType, observe: Observer | None = None
    ) -> Array:
        """Multiply `a`, which stands for these rows. Bands of rows bound the accumulator's size."""
        count, (_, k, n) = a.shape[0], self.shape
        step = max(_BAND_ELEMENTS // max(k, n, 1), 64)

        def band(part: Tensor, own: slice | Array) -> Array:
            accumulator = self.cube.multiply(part)
            if observe and self.cube.accumulation.has_undefined_bits:
                observe(own, accumulator)
            return self._finish(accumulator, own, dtype)

        if count <= step:
            return band(a, rows)
        if isinstance(rows, slice):
            rows = np.arange(rows.start or 0, (rows.start or 0) + count)
        result = new_array((count, n), dtype)
        for part in (slice(first, first + step) for first in range(0, count, step)):
            result[part] = band(take_rows(a, part), rows[part])
        return result

    def whole(self, dtype: DType) -> Array:
        """Return the product of all rows."""
        return self.product(self.a, slice(None), dtype)

    def _weights(self, b: Tensor, options: Mapping[str, Any]) -> Weights:
        a_kind, b_kind = self.kinds
        if not is_integer(b_kind) or is_integer(a_kind) or isinstance(a_kind, Format):
            return Weights(b)
        if options.get("antiquant_scale") is None:
            raise ValueError(f"{b_kind} weights with a {a_kind} a need antiquant_scale")
        return Antiquantized(b, a_kind, options)
