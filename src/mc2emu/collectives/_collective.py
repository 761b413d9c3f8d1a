"""One call of a collective, after defaults and aliases."""

from __future__ import annotations

import math
from dataclasses import dataclass

from numpy.typing import DTypeLike

from mc2emu._arguments import check_bool
from mc2emu.algorithms._algorithm import Algorithm, traced
from mc2emu.algorithms._builtin import BUILTIN, parse_algorithm
from mc2emu.algorithms._checker import Trace
from mc2emu.formats._dtypes import BFLOAT16, PLAIN_DTYPES, DType, plain_dtype
from mc2emu.formats._format import Encoding, EncodingLike, Format, parse_encoding
from mc2emu.formats._layout import byte_count, whole


@dataclass(frozen=True)
class Collective:
    """All that decides what a collective moves and computes. Build it with the functions below."""

    op: str
    ranks: int
    shape: tuple[int, ...]  # of each rank's input; for all_gather, without axis 0
    payload: Encoding
    scale_rule: str
    algorithm: Algorithm
    out: Encoding
    partial: Encoding
    gather: Encoding  # what finished pieces travel in
    deterministic: bool = False
    lengths: tuple[int, ...] = ()  # for all_gather, each rank's axis 0
    lanes_by_rows: bool = False  # if not, a block's lanes may part a row

    @property
    def unit(self) -> int:
        """The elements that are never parted: the largest group among the formats named."""
        named = self.payload, self.partial, self.gather
        return max(encoding.group if isinstance(encoding, Format) else 1 for encoding in named)

    @property
    def order(self) -> str | None:
        """The fixed order of addition, if one was asked for."""
        if not self.deterministic:
            return None
        return "ascending" if isinstance(self.payload, Format) else "halving"

    @property
    def whole_shape(self) -> tuple[int, ...]:
        """The shape of the tensor that is cut into blocks."""
        if self.op == "all_gather":
            return (sum(self.lengths), *self.shape)
        if self.op == "reduce_scatter" and len(self.shape) > 2:
            return math.prod(self.shape[:-1]), self.shape[-1]
        return self.shape

    @property
    def result_bytes(self) -> int:
        """The size of a rank's result, on average."""
        size = byte_count(self.out, whole(self.whole_shape))
        return size // self.ranks if self.op == "reduce_scatter" else size

    @property
    def rounds_partial_sums(self) -> bool:
        """Whether any sum passes through `partial`. A quantized one applies only on a link."""
        steps = (step for own in self.trace().steps for step in own)
        if isinstance(self.partial, Format):
            sent = (value for step in steps for _, value in step.sends)
            return any(not v.finished and not isinstance(v.origin, int) for v in sent)
        return any(not v.finished or len(v.terms) > 2 for step in steps for v in step.sums)

    def trace(self) -> Trace:
        """Return the checked steps of all ranks."""
        return traced(self.algorithm, self.op, self.ranks, self.order)


def reduction(
    op: str,
    ranks: int,
    shape: tuple[int, ...],
    payload: Encoding,
    scale_rule: str = "floor",
    *,
    algorithm: str | Algorithm | None = None,
    out_dtype: DTypeLike | None = None,
    partial_format: EncodingLike | None = None,
    gather_format: EncodingLike | None = None,
    deterministic: bool = False,
) -> Collective:
    """Check the arguments of a reduce_scatter or an all_reduce, and fill in the defaults."""
    if not isinstance(payload, Format) and payload not in PLAIN_DTYPES:
        raise TypeError(
            f"x must be a QuantizedTensor or a float32, float16 or bfloat16 array, got {payload}; "
            "quantize it or convert it"
        )
    if op == "reduce_scatter" and not shape:
        raise ValueError("reduce_scatter needs an axis to cut, but x is a scalar")
    algorithm = parse_algorithm(algorithm)
    deterministic = deterministic is not None and check_bool(deterministic, "deterministic")
    if deterministic and not algorithm.reorderable:
        choices = " or ".join(name for name, other in BUILTIN.items() if other.reorderable)
        raise ValueError(
            f"deterministic=True cannot choose the order of {algorithm.name}; use {choices}"
        )
    if gather_format is not None and not algorithm.gathers:
        raise ValueError(f"gather_format does not apply: {algorithm.name} has no all-gather phase")

    out: DType = BFLOAT16 if isinstance(payload, Format) else payload
    if out_dtype is not None:
        out = plain_dtype(out_dtype, "out_dtype")
    partial = (
        payload if partial_format is None else parse_encoding(partial_format, "partial_format")
    )
    gather = out if gather_format is None else parse_encoding(gather_format, "gather_format")
    return Collective(
        op, ranks, shape, payload, scale_rule, algorithm, out, partial, gather, deterministic
    )


def gathering(
    ranks: int,
    shape: tuple[int, ...],
    payload: Encoding,
    scale_rule: str = "floor",
    *,
    algorithm: str | Algorithm | None = None,
) -> Collective:
    """Check one rank's arguments of an all_gather; `lengths` is left for the caller to fill in."""
    if not isinstance(payload, Format) and payload.hasobject:
        raise TypeError(f"x must hold its values, not Python objects; got an array of {payload}")
    if not shape:
        raise ValueError("all_gather needs an axis to join, but x is a scalar")
    algorithm = parse_algorithm(algorithm)
    return Collective(
        "all_gather", ranks, shape[1:], payload, scale_rule, algorithm, payload, payload, payload
    )
