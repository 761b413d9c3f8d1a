"""The kernel that an operator is timed as: a matmul, attention, or a pass over its tensors."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from mc2emu.formats._layout import ceil_div

# An operator of `kernel_time`, and its sizes.
Kernel = tuple[str, dict[str, Any]]

_MATMULS: tuple[str, ...] = "mm", "addmm", "mv", "addmv", "dot", "vdot", "bmm", "baddbmm", "addbmm"
_MATMULS += "_int_mm", "_addmm_activation"
CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
# These read only the rows that they return, and write in place only the rows that they are given.
_GATHERS = "index", "index_select", "gather", "take"
_SCATTERS = {"_index_put_impl", "index_add", "index_copy", "put", "scatter", "scatter_add"}
_SCATTERS |= {"scatter_reduce", "scatter_nd_update", "scatter_pa_kv_cache"}
# These do not read what they write in place.
_OVERWRITES = "copy", "fill", "zero", "uniform", "normal", "random", "bernoulli", "exponential"


class Operand(NamedTuple):
    """A tensor without its values."""

    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]

    @staticmethod
    def of(x: torch.Tensor) -> Operand:
        """Describe a tensor."""
        return Operand(x.dtype, x.shape, x.stride())

    @property
    def kind(self) -> str:
        """The name of its dtype."""
        return str(self.dtype).removeprefix("torch.")

    @property
    def elements(self) -> int:
        """How many it has in memory: those of an expanded axis count once."""
        return math.prod(x for x, stride in zip(self.shape, self.strides, strict=True) if stride)

    @property
    def nbytes(self) -> int:
        """The bytes of those."""
        return int(self.elements * self.dtype.itemsize)

    @property
    def is_transposed(self) -> bool:
        """Whether its last two axes are swapped in memory."""
        return len(self.shape) > 1 and self.strides[-2] < self.strides[-1]


Operands = Sequence[Operand]


def kernel_of(
    op: str, reads: Operands, updates: Operands, writes: Operands, flags: Sequence[int] = ()
) -> Kernel | None:
    """Return the kernel of one of torch's operators, or of a function with no cost of its own."""
    name = op.rpartition("::")[2].removeprefix("torch_npu.").removeprefix("npu_")
    name = name.removeprefix("_foreach_").removesuffix("_")
    if not any(x.elements for x in (*reads, *updates, *writes)):
        return None
    if (name in _MATMULS or name == "_scaled_mm") and (updates or writes):
        a, b = reads[-2:] if name in _MATMULS else reads[:2]
        return matmul(a, b, (*updates, *writes)[0].kind)
    if name in ("convolution", "convolution_backward") and writes:
        return _unfolded(reads, writes[0], bool(flags[0]), name != "convolution")
    if name.startswith(CPU_ATTENTION):
        op, sizes = heads_first(reads[(backward := name != CPU_ATTENTION) :], bool(flags[0]))
        return op, sizes | {"backward": backward}
    if name in _GATHERS:
        reads = [*writes, *reads[1:]]
    if name in _SCATTERS and updates:
        updates, writes = (), reads
    if name in _OVERWRITES:
        updates, writes = (), [*updates, *writes]
    return _pass(name, [*reads, *updates], [*updates, *writes])


def matmul(a: Operand, b: Operand, out: str, *kinds: str) -> Kernel:
    """Return a @ b. `kinds` are their element types, if they are not their dtypes."""
    if len(b.shape) > 2:
        return grouped_matmul([(b.shape[0], a.shape[-2])], a.shape[-1], b, out, a.kind, b.kind)
    sizes = {"m": math.prod(a.shape[:-1]), "k": a.shape[-1], "n": math.prod(b.shape[1:])}
    return "matmul", sizes | _types(b, out, *kinds or (a.kind, b.kind))


def grouped_matmul(
    groups: Iterable[tuple[int, int]], k: int, b: Operand, out: str, *kinds: str
) -> Kernel:
    """Return matmuls of (count, rows), each with a weight of its own."""
    sizes = {"groups": tuple(groups), "k": k, "n": b.shape[-1]}
    return "grouped_matmul", sizes | _types(b, out, *kinds)


def by_groups(a: Operand, b: Operand, sizes: Sequence[int], out: str) -> Kernel:
    """Return a @ b, where groups divide the rows of a, or else k or n.

    If no group has a size, as when a dry run has lost the routing, they are taken to be equal.
    """
    (m, k), count, kinds = a.shape[-2:], max(len(sizes), 1), (a.kind, b.kind)
    if len(a.shape) > 2:
        narrow = b._replace(shape=(k, ceil_div(b.shape[-1], count)))
        return grouped_matmul([(count, m)], k, narrow, out, *kinds)
    if len(b.shape) == 2:
        return grouped_matmul([(count, m)], ceil_div(sum(sizes) or k, count), b, out, *kinds)
    rows = Counter(sizes if any(sizes) else [(m + at) // count for at in range(count)])
    return grouped_matmul(sorted((n, height) for height, n in rows.items()), k, b, out, *kinds)


def attention(
    lengths: Iterable[tuple[int, int]], heads: Sequence[int], dims: Sequence[int], **sizes: Any
) -> Kernel:
    """Return attention over sequences of (query rows, key rows).

    `heads` are those of query and key, and `dims` the sizes of a head of query and value.
    """
    sequences = tuple(sorted((count, *pair) for pair, count in Counter(lengths).items()))
    named = zip(("heads", "kv_heads", "head_dim", "value_dim"), (*heads, *dims), strict=True)
    usual = {"backward": False, "shares_cache": False}
    return "attention", {"sequences": sequences, **dict(named), **usual, **sizes}


def heads_first(operands: Operands, causal: bool) -> Kernel:
    """Return attention on a query, a key and a value of (..., heads, rows, size)."""
    query, key, value = operands[:3]
    (*batch, heads, rows, size), (*_, kv_heads, columns, _) = (1, *query.shape), (1, *key.shape)
    lengths, dims = [(rows, columns)] * math.prod(batch), (size, value.shape[-1])
    return attention(lengths, (heads, kv_heads), dims, causal=causal, dtype=query.kind)


def _unfolded(reads: Operands, out: Operand, is_transposed: bool, backward: bool) -> Kernel:
    """Return a convolution as a matmul of its patches, or as two for its backward pass."""
    out, x, weight = reads[:3] if backward else (out, *reads[:2])
    batch, _, *positions = (x if is_transposed else out).shape
    n, k = weight.shape[0], math.prod(weight.shape[1:])
    m = batch * math.prod(positions) * (1 + backward)
    return matmul(x._replace(shape=(m, k)), Operand(weight.dtype, (k, n), (1, k)), x.kind)


def _types(b: Operand, out: str, a_kind: str, b_kind: str) -> dict[str, Any]:
    return {"dtype": a_kind, "b_dtype": b_kind, "out_dtype": out, "transpose_b": b.is_transposed}


def _pass(name: str, reads: Operands, writes: Operands) -> Kernel:
    main = max((*reads, *writes), key=lambda x: (x.elements, x.nbytes))
    read, written = (sum(x.nbytes for x in each) for each in (reads, writes))
    sizes = {"elements": main.elements, "width": (1, *main.shape)[-1]}
    return "vector", {"kernel": name, "dtype": main.kind, "read": read, "written": written, **sizes}
