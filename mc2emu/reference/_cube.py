"""One rank's matmul, from its operands to its product."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mc2emu.formats._dtypes import Array, DType
from mc2emu.formats._tensor import QuantizedTensor, Tensor
from mc2emu.reference._quantize import dequantize


def rows_of(x: Tensor) -> Array:
    """Return an operand's values as 2-D: int64 for whole numbers, else float32."""
    values = dequantize(x) if isinstance(x, QuantizedTensor) else np.asarray(x)
    whole = values.dtype.name.startswith("int")
    rows = values.reshape(math.prod(values.shape[:-1]), values.shape[-1])
    return rows.astype(np.int64 if whole else np.float32)


def weights_of(a: Tensor, b: Tensor, own: Mapping[str, Any]) -> Array:
    """Return b as the (k, n) values that are multiplied."""
    values = (
        rows_of(b).T if isinstance(b, QuantizedTensor) or own.get("transpose_b") else rows_of(b)
    )
    if "antiquant_scale" not in own or isinstance(a, QuantizedTensor):
        return values

    def spread(name: str) -> Array:
        table = np.asarray(own[name], np.float32)
        group = own.get("antiquant_group_size")
        return np.repeat(np.atleast_2d(table), group, axis=0)[: len(values)] if group else table

    values = values.astype(np.float32)
    if "antiquant_offset" in own:
        values = (values + spread("antiquant_offset")).astype(a.dtype).astype(np.float32)
    return (values * spread("antiquant_scale")).astype(a.dtype).astype(np.float32)


def block_of(*operands: Tensor) -> int:
    """Return how many products the Cube adds between two roundings."""
    plain = (np.asarray(x) for x in operands if not isinstance(x, QuantizedTensor))
    return 4 if any(x.dtype.name == "float32" for x in plain) else 16


def in_blocks(rows: Array, weights: Array, start: Array | float, block: int) -> Array:
    """Add one product after the other in float64, and round to float32 after each block of them."""
    sums = np.empty((len(rows), weights.shape[1]), np.float32)
    sums[...] = start
    for left in range(0, sums.shape[1], 512):  # in pieces that stay in the cache
        b = weights[:, left : left + 512].astype(np.float64, order="C")
        for top in range(0, len(sums), 32):
            a = rows[top : top + 32].astype(np.float64)
            own = sums[top : top + 32, left : left + 512]
            for first in range(0, len(b), block):
                total = own.astype(np.float64)
                for k in range(first, min(first + block, len(b))):
                    total += a[:, k, None] * b[k]
                own[...] = total
    return np.where(np.isnan(sums), np.float32("nan"), sums)


def accumulate(rows: Array, weights: Array, own: Mapping[str, Any], block: int) -> Array:
    """Return rows @ weights + bias as float32.

    BLAS's order is unspecified. So for it this is the ideal result: float64 sums, rounded once.
    That is also exact for int8.
    """
    if rows.dtype.kind != "i" and str(own.get("accumulate") or "cube") == "cube":
        return in_blocks(rows, weights, np.ravel(own.get("bias", 0)).astype(np.float32), block)
    total = rows.astype(np.float64) @ weights.astype(np.float64)
    if "bias" not in own:
        return total.astype(np.float32)
    bias = np.ravel(own["bias"])
    if rows.dtype.kind == "i" and bias.dtype.kind in "iu":
        return (total.astype(np.int64) + bias.astype(np.int64)).astype(np.int32).astype(np.float32)
    if rows.dtype.kind == "i":
        total = total.astype(np.float32)
    biased: Array = total + bias.astype(np.float32)
    return biased.astype(np.float32)


def finish(accumulator: Array, dtype: DType, own: Mapping[str, Any]) -> Array:
    """Scale and cast an accumulator, and add x3."""
    values = accumulator.astype(np.float32)
    if "dequant_scale" in own:
        scale = np.ravel(own["dequant_scale"])
        has_dtype = isinstance(own["dequant_scale"], np.ndarray | np.generic)
        if has_dtype and scale.dtype.name in ("int64", "uint64"):
            scale = (scale.astype(np.uint32) >> 13 << 13).view(np.float32)
        values = values * scale.astype(np.float32)
    if "pertoken_scale" in own:
        values = values * np.reshape(own["pertoken_scale"], (-1, 1)).astype(np.float32)
    if "late_bias" in own:
        values = values + np.ravel(own["late_bias"]).astype(np.float32)
    values = values.astype(dtype)
    if "x3" in own:
        x3 = np.reshape(own["x3"], values.shape).astype(np.float32)
        values = (values.astype(np.float32) + x3).astype(dtype)
    return values


def add_rms_norm(
    x: Array, residual: Array, gamma: Array, epsilon: float, few: Array | None
) -> tuple[Array, Array]:
    """Return y and its norm.

    With a machine, `few` marks the rows of turns that have no more rows than there are vector
    cores.
    """
    exact = x.astype(np.float32) + residual.reshape(x.shape).astype(np.float32)
    y = exact.astype(x.dtype)
    used = exact if x.dtype.name == "bfloat16" else y.astype(np.float32)
    scaled = used
    if few is not None:
        n, stored = x.shape[1], y.astype(np.float32)
        used = used if n > 12288 else np.where(few[:, None] | (n <= 2000), stored, used)
        scaled = stored if n > 12288 else used
    mean = np.sum(used * used * (np.float32(1) / np.float32(x.shape[1])), axis=1)
    unit = (scaled * (1 / np.sqrt(mean + np.float32(epsilon)))[:, None]).astype(x.dtype)
    norm = (unit.astype(np.float32) * gamma.ravel().astype(np.float32)).astype(x.dtype)
    return y.reshape(residual.shape), norm.reshape(residual.shape)


def static_int8_sum(products: list[Array], first: Array, second: Array) -> Array:
    """Return the all-reduce of products under the vendor's static int8 communication."""
    dtype = products[0].dtype
    working = np.float16 if dtype == np.float16 else np.float32
    first, second = (np.ravel(scale).astype(np.float32).astype(dtype) for scale in (first, second))

    def int8(values: Array) -> Array:
        nearest = np.rint(values.astype(np.float16).astype(np.float32))
        return np.where(np.isnan(nearest), 0, np.clip(nearest, -128, 127)).astype(np.int8)

    codes = [int8(product.astype(working) / first.astype(working)) for product in products]
    total = np.sum(codes, axis=0, dtype=np.float32)
    again = int8(total * (first.astype(np.float32) / second.astype(np.float32)))
    result: Array = again.astype(working) * second.astype(working)
    return result.astype(dtype)
