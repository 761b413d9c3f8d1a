"""One rank's matmul: checks the operands and converts them for the Cube."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import (
    BFLOAT16,
    FLOAT32,
    PLAIN_DTYPES,
    Array,
    DType,
    contiguous,
    new_array,
    plain_dtype,
)
from mc2emu.formats._format import Encoding, Format, distinct_name
from mc2emu.formats._rows import as_rows, take_rows
from mc2emu.formats._tensor import QuantizedTensor, Spec, Tensor, as_tensor, spec_of
from mc2emu.npu._cube import Cube
from mc2emu.npu._fixpipe import column_scales, output_stage
from mc2emu.npu._operands import (
    Accumulation,
    accumulation_of,
    check_leading,
    check_operand_kinds,
    floats,
    is_integer,
    is_transposed,
    operand_kind,
)
from mc2emu.npu._weights import Antiquantized, Weights

# Is shown rows and their accumulator, if BLAS has left its bits undefined.
Observer = Callable[[slice | Array, Array], None]
_BAND_ELEMENTS = 1 << 21


class MatmulSpec(NamedTuple):
    """A matmul without its data: (m, k) @ (k, n), where the leading axes of a make up m."""

    m: int
    k: int
    n: int
    leading: tuple[int, ...]
    a: Encoding
    b: Encoding
    transposed: bool  # whether b is given as (n, k)
    accumulation: Accumulation

    def __str__(self) -> str:
        return f"{distinct_name(self.a)} @ {distinct_name(self.b)}"

    def out(self, options: Mapping[str, Any]) -> DType:
        """Return the option out_dtype, which is by default a's plain dtype, or else bfloat16."""
        usual = BFLOAT16 if isinstance(self.a, Format) or self.a not in PLAIN_DTYPES else self.a
        return plain_dtype(options.get("out_dtype", usual), "out_dtype")


def matmul_spec(a: Spec, b: Spec, options: Mapping[str, Any]) -> MatmulSpec:
    """Check that the Cube can multiply two tensors."""
    kinds = operand_kind(a.encoding, "a"), operand_kind(b.encoding, "b")
    if len(a.shape) not in (2, 3) or len(b.shape) != 2:
        raise ValueError(f"a must be (m, k) or (b, s, k) and b 2-D, got {a.shape} and {b.shape}")
    transposed, leading, k = is_transposed(b.encoding, options), a.shape[:-1], a.shape[-1]
    b_k, n = b.shape[::-1] if transposed else b.shape
    if b_k != k:
        form = f"(n, {k}), being transposed or quantized along K" if transposed else f"({k}, n)"
        raise ValueError(f"a is {a.shape}, so b must be {form}; got {b.shape}")
    check_operand_kinds(*kinds, k, options)
    accumulation = accumulation_of(*kinds, options)
    return MatmulSpec(math.prod(leading), k, n, leading, *kinds, transposed, accumulation)


class Matmul:
    """(a @ b + bias) * dequant_scale * pertoken_scale + late_bias + x3, on any subset of rows."""

    def __init__(
        self, a: Tensor, b: Tensor, options: Mapping[str, Any], spec: MatmulSpec | None = None
    ) -> None:
        """`spec` saves checking the operands again."""
        a, b = a if isinstance(a, QuantizedTensor) else contiguous(a), as_tensor(b)
        self.spec = spec = spec or matmul_spec(spec_of(a), spec_of(b), options)
        m, n, self.leading, self.a = spec.m, spec.n, spec.leading, as_rows(a)
        flipped = spec.transposed and not isinstance(b, QuantizedTensor)
        weights = self._weights(np.asarray(b).T if flipped else b, options)
        self.cube = Cube(weights, options.get("bias"), spec.accumulation)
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
        count, k, n = a.shape[0], self.spec.k, self.spec.n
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
        a_kind, b_kind = self.spec.a, self.spec.b
        scaled = options.get("antiquant_scale") is not None
        if not (scaled or is_integer(b_kind)) or is_integer(a_kind) or isinstance(a_kind, Format):
            return Weights(b)
        if not scaled:
            raise ValueError(f"{b_kind} weights with a {a_kind} a need antiquant_scale")
        return Antiquantized(b, a_kind, options)
