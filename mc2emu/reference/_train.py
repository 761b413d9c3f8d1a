"""The training operators other than attention, as float64 formulas without the NPU's limits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from mc2emu.formats._dtypes import Array, as_array


def exact(x: ArrayLike) -> Array:
    """Return the values as float64."""
    return as_array(x).astype(np.float64)


def gen_attention_mask(mask: ArrayLike, *, head_num: int = 1, seq_len: Sequence[int]) -> Array:
    """Return each sequence's corner of its mask, `head_num` times."""
    corners = [exact(mask)[i, 0, :s, :s].ravel() for i, s in enumerate(seq_len)]
    return np.concatenate([corner for corner in corners for _ in range(head_num)])


def fast_softmax(x: ArrayLike, *, head_num: int, q_seq_len: Sequence[int]) -> Array:
    """Return the softmax of each row."""
    rows = _rows(x, head_num, q_seq_len)
    return np.concatenate([np.exp(row - np.logaddexp.reduce(row)) for row in rows])


def fast_softmax_grad(
    y: ArrayLike, dy: ArrayLike, *, head_num: int, q_seq_len: Sequence[int]
) -> Array:
    """Return dy times the Jacobian of each row, diag(y) - y y^T."""
    pairs = zip(_rows(y, head_num, q_seq_len), _rows(dy, head_num, q_seq_len), strict=True)
    return np.concatenate([p * dp - p * (p @ dp) for p, dp in pairs])


def rope_grad(
    dq: ArrayLike, dk: ArrayLike, cos: ArrayLike, sin: ArrayLike, *, q_seq_len: Sequence[int]
) -> tuple[Array, Array]:
    """Return the vendor's formula, which is not the true gradient."""
    p = np.array([position for s in q_seq_len for position in range(s)])[:, None]
    d = np.arange(exact(dq).shape[1]) % 128
    weight = exact(cos)[p, d] + np.where(d < 64, 1, -1) * exact(sin)[p, (d + 64) % 128]
    return exact(dq) * weight, exact(dk) * weight


def unpad_with_hidden_state(
    x: ArrayLike, *, q_seq_len: Sequence[int], max_seq_len: int = 4096
) -> Array:
    """Return the rows that are not padding."""
    rows = exact(x).reshape(len(q_seq_len) * max_seq_len, -1)
    return rows[[i * max_seq_len + p for i, s in enumerate(q_seq_len) for p in range(s)]]


def pad_with_hidden_state(
    x: ArrayLike, *, q_seq_len: Sequence[int], max_seq_len: int = 4096
) -> Array:
    """Return each sequence, followed by zeros."""
    sequences = np.split(exact(x), np.cumsum(q_seq_len)[:-1])
    return np.stack([np.pad(rows, [(0, max_seq_len - len(rows)), (0, 0)]) for rows in sequences])


def strided_batch_matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    batch: int = 1,
    head_num: int = 1,
    m: Sequence[int],
    n: Sequence[int],
    k: Sequence[int],
    lda: Sequence[int],
    ldb: Sequence[int],
    ldc: Sequence[int],
    stride_a: Sequence[int],
    stride_b: Sequence[int],
    stride_c: Sequence[int],
) -> Array:
    """Return the products, finding each element by its index."""
    steps = {"a": (stride_a, lda), "b": (stride_b, ldb), "c": (stride_c, ldc)}

    def indices(
        name: str, rows: Sequence[int], columns: Sequence[int], i: int, j: int, flip: bool
    ) -> Array:
        r, c = np.indices((rows[i], columns[i]))[:: -1 if flip else 1]
        stride, ld = steps[name]
        start = head_num * int(np.dot(rows[:i], columns[:i])) + j * stride[i]
        found: Array = start + r * ld[i] + c
        return found

    a, b, c = exact(a).ravel(), exact(b).ravel(), np.zeros(head_num * np.dot(m, n))
    for i, j in np.ndindex(batch, head_num):
        left, right = indices("a", m, k, i, j, transpose_a), indices("b", k, n, i, j, transpose_b)
        c[indices("c", m, n, i, j, False)] = a[left] @ b[right]
    return c


def rms_norm_backward(
    dy: ArrayLike, x: ArrayLike, rstd: ArrayLike, gamma: ArrayLike
) -> tuple[Array, Array]:
    """Return dx and dgamma, by the chain rule through d rstd / dx = -rstd^3 x / n."""
    shape, gamma = exact(x).shape, exact(gamma)
    dy, x = exact(dy).reshape(-1, gamma.size), exact(x).reshape(-1, gamma.size)
    rstd = exact(rstd).reshape(-1, 1)
    d_rstd = (dy * x) @ gamma.reshape(-1, 1)
    dx = dy * gamma.ravel() * rstd - d_rstd * rstd**3 * x / gamma.size
    return dx.reshape(shape), (rstd.T @ (dy * x)).reshape(gamma.shape)


def _rows(scores: ArrayLike, heads: int, lengths: Sequence[int]) -> list[Array]:
    widths = [s for s in lengths for _ in range(heads * s)]
    return np.split(exact(scores), np.cumsum(widths)[:-1])
