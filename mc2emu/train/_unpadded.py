"""The float16 operators on a batch whose sequences follow each other without padding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from mc2emu._arguments import whole_number
from mc2emu.formats._convert import convert, rounded
from mc2emu.formats._dtypes import FLOAT16, Array, new_array
from mc2emu.train._tensors import INT32_MAX, bands, check_shape, int_list, tensor, wide

_MOST_SEQUENCES = 32
_LONGEST = 4096
_ROPE_HEAD = 128


def gen_attention_mask(mask: ArrayLike, *, head_num: int = 1, seq_len: Sequence[int] = ()) -> Array:
    """Cut each sequence's top-left square from a (B, 1, L, L) mask, once for each head, as 1-D.

    >>> gen_attention_mask(np.float16([[[[1, 2], [3, 4]]]] * 2), head_num=2, seq_len=[1, 2])
    array([1., 1., 1., 2., 3., 4., 1., 2., 3., 4.], dtype=float16)
    """
    mask = tensor(mask, "mask", FLOAT16)
    heads, lengths = _heads(head_num), _lengths(seq_len, "seq_len")
    side = max(*lengths, *mask.shape[-1:], 1)
    rule = "(len(seq_len), 1, L, L) with L at least max(seq_len)"
    check_shape(mask, "mask", rule, len(lengths), 1, side, side)
    out = new_array((_score_count(heads, lengths),), FLOAT16)
    for own, s, squares in zip(mask, lengths, _squares(out, heads, lengths), strict=True):
        squares.reshape(heads, s, s)[...] = own[:, :s, :s]
    return out


@np.errstate(all="ignore")
def fast_softmax(x: ArrayLike, *, head_num: int = 0, q_seq_len: Sequence[int] = ()) -> Array:
    """Return the softmax of each row of 1-D scores: for each sequence, `head_num` squares.

    There is no scale and no mask. A length is at most 4,096, and `x` has under 2^32 elements.

    >>> fast_softmax(np.float16([7, 0, 0, 3, -np.inf]), head_num=1, q_seq_len=[1, 2])
    array([1. , 0.5, 0.5, 1. , 0. ], dtype=float16)
    """
    y, parts = _score_rows(head_num, q_seq_len, x=x)
    for out, scores in parts:
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        out[...] = convert(weights / weights.sum(axis=1, keepdims=True), FLOAT16)
    return y


@np.errstate(all="ignore")
def fast_softmax_grad(
    y: ArrayLike, dy: ArrayLike, *, head_num: int = 0, q_seq_len: Sequence[int] = ()
) -> Array:
    """Return y * (dy - sum(y * dy)) for each row, where y is the result of `fast_softmax`."""
    dx, parts = _score_rows(head_num, q_seq_len, y=y, dy=dy)
    for out, p, dp in parts:
        out[...] = convert(p * (dp - (p * dp).sum(axis=1, keepdims=True)), FLOAT16)
    return dx


@np.errstate(all="ignore")
def rope_grad(
    dq: ArrayLike, dk: ArrayLike, cos: ArrayLike, sin: ArrayLike, *, q_seq_len: Sequence[int] = ()
) -> tuple[Array, Array]:
    """Multiply each 128-wide head of dq and dk, (T, W), by its position's weights, as the NPU does.

    The weights are cos[p, :64] + sin[p, 64:], then cos[p, 64:] - sin[p, :64], and p restarts at 0
    in each sequence. The sum and the product each round to float16.

    This is not the true gradient of the rotary embedding, in which sin multiplies the other half of
    the incoming gradient. The vendor's kernel and its test agree on this formula. We require
    T to be the sum of the lengths.
    """
    dq, dk = tensor(dq, "dq", FLOAT16), tensor(dk, "dk", FLOAT16)
    cos, sin = tensor(cos, "cos", FLOAT16), tensor(sin, "sin", FLOAT16)
    lengths = _lengths(q_seq_len, "q_seq_len")
    check_shape(dq, "dq", "(sum(q_seq_len), W)", sum(lengths), None)
    if dq.shape[1] % _ROPE_HEAD:
        raise ValueError(f"the rows of dq must be whole heads of {_ROPE_HEAD}, got {dq.shape[1]}")
    check_shape(dk, "dk", "shaped like dq", *dq.shape)
    rule = f"(L, {_ROPE_HEAD}) with L at least max(q_seq_len)"
    check_shape(cos, "cos", rule, max(*lengths, *cos.shape[:1], 1), _ROPE_HEAD)
    check_shape(sin, "sin", "shaped like cos", *cos.shape)

    results = new_array(dq.shape, FLOAT16), new_array(dq.shape, FLOAT16)
    positions = np.concatenate([np.arange(s) for s in lengths])
    for band in bands(*dq.shape):
        low, high = np.hsplit(wide(sin[positions[band]]), 2)
        weights = rounded(wide(cos[positions[band]]) + np.hstack([high, -low]), FLOAT16)
        weights = np.tile(weights, dq.shape[1] // _ROPE_HEAD)
        for out, grad in zip(results, (dq, dk), strict=True):
            out[band] = convert(wide(grad[band]) * weights, FLOAT16)
    return results


def unpad_with_hidden_state(
    x: ArrayLike, *, q_seq_len: Sequence[int] = (), max_seq_len: int = _LONGEST
) -> Array:
    """Join the first rows of each sequence of (B, max_seq_len, W). `max_seq_len` is at most 4,096.

    No length is rounded up to 16, whatever the vendor's header says.
    """
    x, used = tensor(x, "x", FLOAT16), _used_rows(q_seq_len, max_seq_len)
    check_shape(x, "x", "(len(q_seq_len), max_seq_len, W)", *used.shape, None)
    out = new_array((int(used.sum()), x.shape[2]), FLOAT16)
    return np.concatenate([own[:s] for own, s in zip(x, used.sum(axis=1), strict=True)], out=out)


def pad_with_hidden_state(
    x: ArrayLike, *, q_seq_len: Sequence[int] = (), max_seq_len: int = _LONGEST
) -> Array:
    """Spread the rows of (T, W) over (B, max_seq_len, W), with zeros after each sequence.

    W and `max_seq_len` are at most 4,096.

    >>> pad_with_hidden_state(np.float16([[1], [2], [3]]), q_seq_len=[1, 2], max_seq_len=2)[..., 0]
    array([[1., 0.],
           [2., 3.]], dtype=float16)
    """
    x, used = tensor(x, "x", FLOAT16), _used_rows(q_seq_len, max_seq_len)
    check_shape(x, "x", "(sum(q_seq_len), W)", int(used.sum()), None)
    width = whole_number(x.shape[1], "the width of x", 1, _LONGEST)
    out = new_array((*used.shape, width), FLOAT16)
    out[used], out[~used] = x, 0
    return out


def _heads(head_num: object) -> int:
    return whole_number(head_num, "head_num", 1, INT32_MAX)


def _lengths(values: object, argument: str, longest: int = INT32_MAX) -> list[int]:
    lengths = int_list(values, argument, 1, longest)
    if not 1 <= len(lengths) <= _MOST_SEQUENCES:
        raise ValueError(f"{argument} must have 1 to {_MOST_SEQUENCES} lengths, got {len(lengths)}")
    return lengths


def _used_rows(q_seq_len: object, max_seq_len: object) -> Array:
    longest = whole_number(max_seq_len, "max_seq_len", 1, _LONGEST)
    return np.arange(longest) < np.array(_lengths(q_seq_len, "q_seq_len", longest))[:, None]


def _score_count(heads: int, lengths: list[int]) -> int:
    return heads * sum(s * s for s in lengths)


def _squares(scores: Array, heads: int, lengths: list[int]) -> list[Array]:
    """View each sequence's part of 1-D scores as the rows of all its heads."""
    parts = np.split(scores, np.cumsum([heads * s * s for s in lengths[:-1]], dtype=int))
    return [part.reshape(-1, s) for part, s in zip(parts, lengths, strict=True)]


def _score_rows(
    head_num: object, q_seq_len: object, **tensors: ArrayLike
) -> tuple[Array, Iterator[list[Array]]]:
    """Allocate the result, and return it with an iterator over bands of rows.

    Each item is a band of the result, followed by the same rows of each input as float32.
    """
    heads, lengths = _heads(head_num), _lengths(q_seq_len, "q_seq_len", _LONGEST)
    rule = "head_num * sum(q_seq_len^2)"
    count = whole_number(_score_count(heads, lengths), rule, 1, 2**32 - 1)
    inputs = [tensor(x, argument, FLOAT16) for argument, x in tensors.items()]
    for x, argument in zip(inputs, tensors, strict=True):
        check_shape(x, argument, f"1-D with {rule} elements", count)
    result = new_array((count,), FLOAT16)
    sequences = zip(*(_squares(x, heads, lengths) for x in (result, *inputs)), strict=True)
    return result, (
        [out[band], *(wide(x[band]) for x in own)]
        for out, *own in sequences
        for band in bands(*out.shape)
    )
