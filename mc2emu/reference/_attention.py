"""Attention in float64, with one whole score matrix at a time, of any size and under any mask."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from mc2emu.formats._dtypes import Array
from mc2emu.reference._train import exact

_Head = tuple[int, int]


def laser_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    atten_mask: ArrayLike | None = None,
    *,
    head_num: int,
    input_layout: str = "BNSD",
    scale_value: float = 128**-0.5,
    keep_prob: float = 1.0,
    pre_tokens: int = 2**31 - 1,
    next_tokens: int = 1,
    sparse_mode: int = 0,
    inner_precise: int = 1,
) -> tuple[Array, Array, Array]:
    """Return softmax_max, softmax_sum and the output."""
    q, k, v = _operands(query, key, value, head_num, input_layout)
    peak, total = np.empty((2, *q.shape[:3]))
    out = np.empty((*q.shape[:3], v.shape[3]))
    for own, shared, z in _scores(q, k, atten_mask, scale_value, pre_tokens):
        peak[own] = z.max(axis=1)
        weights = np.exp(z - peak[own][:, None])
        total[own] = weights.sum(axis=1)
        out[own] = weights / total[own][:, None] @ v[shared]
    return peak, total, _in_layout(out, input_layout)


def laser_attention_grad(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    out_grad: ArrayLike,
    softmax_max: ArrayLike,
    softmax_sum: ArrayLike,
    out: ArrayLike,
    atten_mask: ArrayLike | None = None,
    *,
    head_num: int,
    input_layout: str = "BNSD",
    scale_value: float = 128**-0.5,
    keep_prob: float = 1.0,
    pre_tokens: int = 2**31 - 1,
    next_tokens: int = 1,
    sparse_mode: int = 0,
    inner_precise: int = 1,
) -> tuple[Array, Array, Array]:
    """Return dq, dk and dv. They are the true gradients if the forward results are exact."""
    q, k, v = _operands(query, key, value, head_num, input_layout)
    d_out, out = (_by_head(x, head_num, input_layout) for x in (out_grad, out))
    peak, total = exact(softmax_max)[..., None], exact(softmax_sum)[..., None]
    dq, dk, dv = (np.zeros(x.shape) for x in (q, k, v))
    size = q.shape[3]
    for own, shared, z in _scores(q, k, atten_mask, scale_value, pre_tokens):
        p = np.exp(z - peak[own]) / total[own]
        dz = p * (d_out[own] @ v[shared].T - np.sum(d_out[own] * out[own], axis=1, keepdims=True))
        dq[own] = scale_value * dz @ k[shared][:, :size]
        dk[shared][:, :size] += scale_value * dz.T @ q[own]
        dv[shared] += p.T @ d_out[own]
    return _in_layout(dq, input_layout), _in_layout(dk, input_layout), _in_layout(dv, input_layout)


def _scores(
    q: Array, k: Array, mask: ArrayLike | None, scale: float, pre_tokens: int
) -> Iterator[tuple[_Head, _Head, Array]]:
    """Give each query head, the key head that it reads, and its scores."""
    i, j = np.ogrid[: q.shape[2], : k.shape[2]]
    hidden = mask is not None and (exact(mask) != 0) | (j < i - pre_tokens)
    for b, n in np.ndindex(q.shape[:2]):
        g = n * k.shape[1] // q.shape[1]
        scores = scale * q[b, n] @ k[b, g, :, : q.shape[3]].T
        yield (b, n), (b, g), np.where(hidden, -np.inf, scores)


def _operands(q: ArrayLike, k: ArrayLike, v: ArrayLike, heads: int, layout: str) -> list[Array]:
    groups = exact(v).shape[-1] // 128  # SBH only: v's head size is always 128
    return [_by_head(q, heads, layout), _by_head(k, groups, layout), _by_head(v, groups, layout)]


def _by_head(x: ArrayLike, heads: int, layout: str) -> Array:
    if layout == "BNSD":
        return exact(x)
    return np.stack(np.split(exact(x).swapaxes(0, 1), heads, axis=2), axis=1)


def _in_layout(x: Array, layout: str) -> Array:
    return x if layout == "BNSD" else np.concatenate(x.transpose(1, 2, 0, 3), axis=2)
