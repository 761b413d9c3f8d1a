"""The kernel that an operator is timed as: a matmul, attention, or a pass over its tensors."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from mc2emu.calls._kernels import CAUSAL_MASK, Shaped, vector_sizes
from mc2emu.calls._profiled import MATMUL, QUANT_MATMUL, TRAINING_ATTENTION, type_of_kernel
from mc2emu.formats._layout import ceil_div

_MATMULS: tuple[str, ...] = "mm", "addmm", "mv", "addmv", "dot", "vdot", "bmm", "baddbmm", "addbmm"
_MATMULS += "_int_mm", "_addmm_activation"
CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
# These read only the rows that they return, and write in place only the rows that they are given.
_GATHERS = "index", "index_select", "gather", "take"
_SCATTERS = {"_index_put_impl", "index_add", "index_copy", "put", "scatter", "scatter_add"}
_SCATTERS |= {"scatter_reduce", "scatter_nd_update", "scatter_pa_kv_cache"}
# These do not read what they write in place.
_OVERWRITES = "copy", "fill", "zero", "uniform", "normal", "random", "bernoulli", "exponential"


class Kernel(NamedTuple):
    """An operator of `kernel_time` with its sizes, and what the vendor's profiler shows of it."""

    op: str
    sizes: dict[str, Any]
    type: str
    inputs: Sequence[Shaped] = ()
    outputs: Sequence[Shaped] = ()
    uncalibrated: str | None = None  # why the measurements of `op` do not cover it, if they do not

    def backward(self) -> Kernel:
        """Return its backward pass."""
        return self._replace(sizes=self.sizes | {"backward": True}, type=f"{self.type}Grad")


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
    def stored(self) -> Shaped:
        """Its shape in memory, where an expanded axis has one element, and its dtype."""
        lengths = zip(self.shape, self.strides, strict=True)
        return tuple(x if stride else min(x, 1) for x, stride in lengths), self.kind

    def first(self, rows: int) -> Operand:
        """Describe its first rows."""
        return self._replace(shape=(min(rows, self.shape[0]), *self.shape[1:]))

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
    if not any(math.prod(x.shape) for x in (*reads, *updates, *writes)):
        return None
    if (name in _MATMULS or name == "_scaled_mm") and (updates or writes):
        a, b = reads[-2:] if name in _MATMULS else reads[:2]
        return matmul(a, b, (*updates, *writes)[0].kind)
    if name in ("convolution", "convolution_backward") and writes:
        return _unfolded(reads, writes[0], bool(flags[0]), name != "convolution")
    if name.startswith(CPU_ATTENTION):
        forward = heads_first(reads[(is_backward := name != CPU_ATTENTION) :], bool(flags[0]))
        return forward.backward() if is_backward else forward
    if name in _GATHERS:
        reads = [*writes, *reads[1:]]
    if name in _SCATTERS and updates:
        updates, writes = (), reads
    if name in _OVERWRITES:
        updates, writes = (), [*updates, *writes]
    return vector_pass(name, [*reads, *updates], [*updates, *writes])


def matmul(a: Operand, b: Operand, out: str, *kinds: str) -> Kernel:
    """Return a @ b. `kinds` are their element types, if they are not their dtypes."""
    if len(b.shape) > 2:
        return grouped_matmul([(b.shape[0], a.shape[-2])], a.shape[-1], b, out, a.kind, b.kind)
    sizes = {"m": math.prod(a.shape[:-1]), "k": a.shape[-1], "n": math.prod(b.shape[1:])}
    m, k, n = sizes.values()
    kinds = kinds or (a.kind, b.kind)
    inputs = list(zip([(m, k), (n, k) if b.is_transposed else (k, n)], kinds, strict=True))
    kind = MATMUL if b.dtype.itemsize > 1 else QUANT_MATMUL
    return Kernel("matmul", sizes | _types(b, out, *kinds), kind, inputs, [((m, n), out)])


def grouped_matmul(
    groups: Iterable[tuple[int, int]], k: int, b: Operand, out: str, *kinds: str
) -> Kernel:
    """Return matmuls of (count, rows), each with a weight of its own."""
    sizes = {"groups": tuple(groups), "k": k, "n": b.shape[-1]}
    return Kernel("grouped_matmul", sizes | _types(b, out, *kinds), "GroupedMatmul")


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
    sizes = {"sequences": sequences, **dict(named), **usual, **sizes}
    if len(sequences) != 1 or sequences[0][1] != sequences[0][2] or sizes["shares_cache"]:
        return Kernel("attention", sizes, "FusedInferAttentionScore")
    [(batch, rows, _)], kind = sequences, sizes["dtype"]
    widths = (heads[0], dims[0]), (heads[1], dims[0]), (heads[1], dims[1])
    inputs: list[Shaped] = [((batch, count, rows, size), kind) for count, size in widths]
    inputs += [(CAUSAL_MASK, "bool")] * sizes["causal"]
    maxima = (batch, heads[0], rows, 8), "float32"
    return Kernel("attention", sizes, TRAINING_ATTENTION, inputs, [maxima])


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
    kernel = matmul(x._replace(shape=(m, k)), Operand(weight.dtype, (k, n), (1, k)), x.kind)
    return kernel._replace(uncalibrated="no convolution was measured, so it is timed as a matmul")


def _types(b: Operand, out: str, a_kind: str, b_kind: str) -> dict[str, Any]:
    return {"dtype": a_kind, "b_dtype": b_kind, "out_dtype": out, "transpose_b": b.is_transposed}


def vector_pass(name: str, reads: Operands, writes: Operands) -> Kernel:
    """Return one pass of the vector cores over some tensors."""
    tensors = [x.stored for x in reads], [x.stored for x in writes]
    return Kernel("vector", vector_sizes(name, *tensors), type_of_kernel(name), *tensors)
