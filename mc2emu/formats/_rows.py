"""Rows of a plain or quantized tensor. No group spans two rows, so none is requantized."""

from __future__ import annotations

import math

from mc2emu.formats._dtypes import Array
from mc2emu.formats._tensor import QuantizedTensor, Tensor, by_row, set_tensor_scale


def as_rows(x: Tensor) -> Tensor:
    """Flatten the leading axes of a tensor that has at least one."""
    shape = math.prod(x.shape[:-1]), x.shape[-1]
    if not isinstance(x, QuantizedTensor):
        return x.reshape(shape)
    each = None if x.tensor_scale is None else by_row(x).repeat(math.prod(x.shape[1:-1]))
    planes = x.data.ravel(), x.scales.ravel()
    return QuantizedTensor(*planes, x.format, shape, x.scale_rule, tensor_scale=each)


def take_rows(x: Tensor, rows: slice | Array) -> Tensor:
    """Return some rows of a 2-D tensor."""
    if not isinstance(x, QuantizedTensor):
        return x[rows]
    data, each = x.data[rows], None if x.tensor_scale is None else by_row(x)[rows]
    shape = len(data), x.shape[1]
    return QuantizedTensor(data, x.scales[rows], x.format, shape, x.scale_rule, tensor_scale=each)


def put_rows(target: Tensor, rows: slice | Array, x: Tensor) -> None:
    """Overwrite some rows with a tensor of the same format."""
    arrays = row_arrays(target)
    for whole, part in zip(arrays, row_arrays(x), strict=True):
        whole[rows] = part
    if isinstance(target, QuantizedTensor) and target.tensor_scale is not None:
        set_tensor_scale(target, arrays[-1])


def row_arrays(x: Tensor) -> tuple[Array, ...]:
    """Return the arrays that hold a tensor's rows: elements, any scales and any tensor scales."""
    if not isinstance(x, QuantizedTensor):
        return (x,)
    return (x.data, x.scales) if x.tensor_scale is None else (x.data, x.scales, by_row(x))
