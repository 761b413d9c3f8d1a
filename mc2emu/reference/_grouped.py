"""The all-to-all-v before or after a grouped matmul, one block of rows at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mc2emu.formats._dtypes import Array, as_array
from mc2emu.reference._cube import accumulate, block_of
from mc2emu.reference._token_formats import decoded_rows

_OPTIONS = {"algorithm", "comm_format", "scale_rule", "recv_counts", "transpose_b", "mm_a", "mm_b"}
_OPTIONS |= {"experts_per_turn", "accumulate", "comm_mode", "machine", "return_permuted"}


@np.errstate(all="ignore")
def alltoallv_gmm(
    x: Sequence[Array], weights: Sequence[Array], send_counts: Sequence[ArrayLike], **options: Any
) -> list[tuple[Any, ...]]:
    """Compute what Communicator.alltoallv_gmm returns on each rank, as plain tuples."""
    counts, dtype, results = _counts(send_counts, options), as_array(x[0]).dtype, []
    size, local = counts.shape[1:]
    blocks = [np.split(as_array(x[s]), np.cumsum(counts[s])[:-1]) for s in range(size)]
    for rank in range(size):
        own = (np.concatenate([sent[rank * local + e] for sent in blocks]) for e in range(local))
        rows = [_after_transfer(_widened(each), dtype, options) for each in own]
        y = np.concatenate([_product(rows[e], weights[rank][e], options) for e in range(local)])
        permuted = np.concatenate(rows).astype(dtype) if options.get("return_permuted") else None
        results.append((y.astype(dtype), counts[:, rank], _extra_matmul(options, rank), permuted))
    return results


@np.errstate(all="ignore")
def gmm_alltoallv(
    x: Sequence[Array], weights: Sequence[Array], send_counts: Sequence[ArrayLike], **options: Any
) -> list[tuple[Any, ...]]:
    """Compute what Communicator.gmm_alltoallv returns on each rank, as plain tuples."""
    counts, dtype, results = _counts(send_counts, options), as_array(x[0]).dtype, []
    size, local = counts.shape[1:]
    blocks = [np.split(as_array(x[s]), np.cumsum(counts[s].T)[:-1]) for s in range(size)]
    for rank in range(size):
        products = [
            _product(_widened(blocks[source][e * size + rank]), weights[source][e], options)
            for source in range(size)
            for e in range(local)
        ]
        y = _after_transfer(np.concatenate(products), dtype, options).astype(dtype)
        results.append((y, counts[:, rank], _extra_matmul(options, rank), None))
    return results


def _counts(send_counts: Sequence[ArrayLike], options: Mapping[str, Any]) -> Array:
    if unknown := options.keys() - _OPTIONS:
        raise TypeError(f"the operator has no option {min(unknown)!r}")
    return np.array([as_array(own).reshape(len(send_counts), -1) for own in send_counts], np.int64)


def _widened(x: Array) -> Array:
    return x if x.dtype == np.float64 else x.astype(np.float32)


def _after_transfer(rows: Array, dtype: Any, options: Mapping[str, Any]) -> Array:
    return decoded_rows(rows, options.get("comm_format"), options.get("scale_rule"), dtype)


def _product(rows: Array, b: Array, options: Mapping[str, Any], *others: Array) -> Array:
    b = as_array(b).T if options.get("transpose_b") else as_array(b)
    if rows.dtype == np.float64:
        return np.asarray(rows @ b.astype(np.float64))
    return accumulate(rows, b, options, block_of(b, *others))


def _extra_matmul(options: Mapping[str, Any], rank: int) -> Array | None:
    if options.get("mm_a") is None:
        return None
    operands = options["mm_a"], options["mm_b"]
    a, b = (as_array(x[rank] if isinstance(x, list | tuple) else x) for x in operands)
    return _product(_widened(a), b, {"accumulate": options.get("accumulate")}, a).astype(a.dtype)
