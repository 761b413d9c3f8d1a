"""One rank's matmul: its operands checked and put in the form that the Cube takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import FLOAT32, Array, DType, contiguous
from mc2emu.formats._format import Encoding, Format
from mc2emu.formats._rows import as_rows
from mc2emu.formats._tensor import QuantizedTensor, Tensor
from mc2emu.npu._cube import Cube, antiquantize
from mc2emu.npu._fixpipe import column_scales, output_stage
from mc2emu.npu._operands import check_operand_kinds, floats, is_integer, operand_kind, values_of


class Matmul:
    """(a @ b + bias) * dequant_scale * pertoken_scale + x3, for any rows at a time."""

    def __init__(self, a: Tensor, b: Tensor, options: Mapping[str, Any]) -> None:
        a = a if isinstance(a, QuantizedTensor) else contiguous(a)
        b = b if isinstance(b, QuantizedTensor) else np.asarray(b)
        self.kinds = _kind(a, "a"), _kind(b, "b")
        if len(a.shape) not in (2, 3) or len(b.shape) != 2:
            raise ValueError(
                f"a must be (m, k) or (b, s, k) and b 2-D, got {a.shape} and {b.shape}"
            )
        self.leading, self.a = a.shape[:-1], as_rows(a)
        transposed = isinstance(b, QuantizedTensor) or options.get("transpose_b")
        (m, k), (b_k, n) = self.a.shape, b.shape[::-1] if transposed else b.shape
        if b_k != k:
            form = f"(n, {k}), being transposed or quantized along K" if transposed else f"({k}, n)"
            raise ValueError(f"a is {a.shape}, so b must be {form}; got {b.shape}")
        self.shape = m, k, n
        check_operand_kinds(*self.kinds, k)

        weights = self._weights(values_of(b).T if transposed else values_of(b), options)
        accumulate = options.get("accumulate") or "float32"
        self.cube = Cube(weights, options.get("bias"), is_integer(self.kinds[0]), accumulate)
        self.per_column = self.per_token = self._x3 = None
        if (scale := options.get("dequant_scale")) is not None:
            self.per_column = column_scales(scale, n)
        if (scale := options.get("pertoken_scale")) is not None:
            self.per_token = floats(scale, "pertoken_scale", (m,), (m, 1)).ravel()
        if (x3 := options.get("x3")) is not None:
            self._x3 = floats(x3, "x3", (m, n))

    @np.errstate(all="ignore")
    def finish(self, accumulator: Array, rows: slice | Array, dtype: DType) -> Array:
        """Scale and cast the accumulator of some rows; x3 is added afterwards, and rounds again."""
        per_token = None if self.per_token is None else self.per_token[rows]
        product = output_stage(accumulator, dtype, self.per_column, per_token)
        if self._x3 is None:
            return product
        return convert(convert(product, FLOAT32) + self._x3[rows], dtype)

    def _weights(self, b: Array, options: Mapping[str, Any]) -> Array:
        a_kind, b_kind = self.kinds
        scale, offset = options.get("antiquant_scale"), options.get("antiquant_offset")
        group = options.get("antiquant_group_size")
        if is_integer(b_kind) and not is_integer(a_kind) and not isinstance(a_kind, Format):
            if scale is None:
                raise ValueError(f"{b_kind} weights with a {a_kind} a need antiquant_scale")
            return antiquantize(b, a_kind, scale, offset, group)
        if scale is not None or offset is not None or group:
            raise ValueError(
                f"the antiquant options are for a float a with int8 or int4 weights, "
                f"got {a_kind} and {b_kind}"
            )
        return b


def _kind(x: Tensor, argument: str) -> Encoding:
    return x.format if isinstance(x, QuantizedTensor) else operand_kind(x.dtype, argument)
