"""StridedBatchMatmul: a product for each batch and head, of matrices that lie in flat tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike

from mc2emu._arguments import check_bool, whole_number
from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import FLOAT16, FLOAT32, Array, contiguous, new_array
from mc2emu.npu._cube import add_products
from mc2emu.train._tensors import INT32_MAX, int_list, tensor


@np.errstate(all="ignore")
def strided_batch_matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    batch: int = 1,
    head_num: int = 1,
    m: Sequence[int] = (),
    n: Sequence[int] = (),
    k: Sequence[int] = (),
    lda: Sequence[int] = (),
    ldb: Sequence[int] = (),
    ldc: Sequence[int] = (),
    stride_a: Sequence[int] = (),
    stride_b: Sequence[int] = (),
    stride_c: Sequence[int] = (),
) -> Array:
    """Multiply (m, k) by (k, n) for each batch and head on the Cube, into one flat float16 array.

    Each list has one entry per batch. In each tensor, a batch starts at the total element count of
    the earlier batches' matrices. From there, stored element (r, c) of head j is at offset
    j * stride + r * ld + c. We refuse matrices out of bounds, a k of 0 and overlapping results.

    >>> x = np.float16([1, 2, 3, 4])  # two tokens, with two heads of size 1
    >>> strided_batch_matmul(x, x, transpose_b=True, head_num=2, m=[2], n=[2], k=[1],
    ...                      lda=[2], ldb=[2], ldc=[2], stride_a=[1], stride_b=[1], stride_c=[4])
    array([ 1.,  3.,  3.,  9.,  4.,  8.,  8., 16.], dtype=float16)
    """
    a, b = contiguous(tensor(a, "a", FLOAT16)), contiguous(tensor(b, "b", FLOAT16))
    batch = whole_number(batch, "batch", 1, INT32_MAX)
    heads = whole_number(head_num, "head_num", 1, INT32_MAX)

    def per_batch(values: object, argument: str, least: int) -> list[int]:
        if len(items := int_list(values, argument, least)) != batch:
            raise ValueError(f"{argument} must have batch = {batch} entries, got {len(items)}")
        return items

    def matrices(
        x: Array,
        name: str,
        sides: tuple[Sequence[int], Sequence[int]],
        ld: object,
        stride: object,
        transposed: bool = False,
    ) -> list[Array]:
        """View each batch as (heads, rows, columns)."""
        steps = per_batch(stride, f"stride_{name}", 0), per_batch(ld, f"ld{name}", 0)
        stored = sides[::-1] if transposed else sides
        views, start = [], 0
        for i, (rows, columns, head_step, row_step) in enumerate(zip(*stored, *steps, strict=True)):
            stop = start + (heads - 1) * head_step + (rows - 1) * row_step + columns
            if stop > x.size:
                raise ValueError(
                    f"with ld{name} {row_step} and stride_{name} {head_step}, batch {i} needs "
                    f"{stop} elements of {name}, which has {x.size}"
                )
            strides = [step * x.itemsize for step in (head_step, row_step, 1)]
            view = as_strided(x.reshape(-1)[start:], (heads, rows, columns), strides)
            views.append(view.mT if transposed else view)
            start += view.size
        return views

    m, n, k = per_batch(m, "m", 1), per_batch(n, "n", 1), per_batch(k, "k", 1)
    lefts = matrices(a, "a", (m, k), lda, stride_a, _flag(transpose_a, "transpose_a"))
    rights = matrices(b, "b", (k, n), ldb, stride_b, _flag(transpose_b, "transpose_b"))
    size = heads * sum(rows * columns for rows, columns in zip(m, n, strict=True))

    # The products have as many elements as c, so they overlap if and only if they leave a gap.
    written = new_array((size,), np.dtype(bool))
    written.fill(False)
    for view in matrices(written, "c", (m, n), ldc, stride_c):
        view.fill(True)
    if not written.all():
        raise ValueError(f"results must not overlap, but do with ldc {ldc} and stride_c {stride_c}")

    c = new_array((size,), FLOAT16)
    products = matrices(c, "c", (m, n), ldc, stride_c)
    for left, right, out in zip(lefts, rights, products, strict=True):
        product = np.zeros(out.shape, FLOAT32)
        for head in zip(left, right, product, strict=True):
            add_products(*head, block=16)
        out[...] = convert(product, FLOAT16)
    return c


def _flag(value: object, argument: str) -> bool:
    """Check a boolean, but accept 0 and 1 too, as the vendor's own tests pass them."""
    return bool(value) if type(value) is int and value in (0, 1) else check_bool(value, argument)
