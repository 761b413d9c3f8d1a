"""What a collective moves and adds, after defaults and aliases."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from mc2emu._arguments import parse_deterministic, whole_number
from mc2emu.algorithms._algorithm import Algorithm, block_count, traced
from mc2emu.algorithms._builtin import BUILTIN, parse_algorithm
from mc2emu.algorithms._checker import Trace
from mc2emu.algorithms._contracts import ALL_GATHER, Contract
from mc2emu.algorithms._orders import FixedOrder
from mc2emu.collectives._byte_cuts import BYTE_CUTS, DEFAULT_WINDOW, ByteCut, own_cut
from mc2emu.formats._codec import Codec
from mc2emu.formats._dtypes import BFLOAT16, FLOAT32, PLAIN_DTYPES, DType, as_array, plain_dtype
from mc2emu.formats._format import Encoding, Format, has_tensor_scale, parse_encoding
from mc2emu.formats._layout import byte_count, whole
from mc2emu.formats._levels import parse_levels


class ChipSum(NamedTuple):
    """The details of how a chip sums that no option of the call expresses."""

    order: FixedOrder | None = None
    from_zero: bool = False  # whether the sum starts from +0.0, as quantized sums always do
    byte_cut: ByteCut | None = None  # replaces the split into near-equal blocks and lanes


@dataclass(frozen=True)
class Collective:
    """Everything that decides what a collective moves and computes. `collective` builds it."""

    contract: Contract
    ranks: int
    shape: tuple[int, ...]  # of each rank's input; without axis 0 if the contract moves rows
    payload: Encoding
    scale_rule: str
    algorithm: Algorithm
    out: Encoding
    partial: Encoding  # at level 0
    gather: Encoding  # what finished pieces travel in
    deterministic: bool | str = False
    lengths: tuple[int, ...] = ()  # of each block along axis 0; empty unless it moves rows
    lanes_by_rows: bool = False  # if False, a lane boundary may fall inside a row
    chip_sum: ChipSum = field(default_factory=ChipSum)
    upper_partials: tuple[Encoding, ...] = ()  # from level 1 on, if any differs from `partial`
    wire: Encoding | None = None  # what a contribution is converted to, if it crosses a link

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.contract, self.ranks, self.shape, self.lengths, self.payload))

    @property
    def op(self) -> str:
        """The collective's name."""
        return self.contract.name

    @property
    def blocks(self) -> int:
        """How many blocks there are."""
        return block_count(self.algorithm, self.contract, self.ranks)

    def holdings(self, rank: int) -> tuple[range, range]:
        """Return the blocks that a rank starts with, and those that it ends with."""
        return self.contract.holdings(rank, self.ranks, self.blocks)

    @property
    def sent(self) -> Encoding:
        """What a rank's contribution travels in."""
        return self.payload if self.wire is None else self.wire

    @property
    def formats(self) -> tuple[Encoding, ...]:
        """What contributions, partial sums and finished sums travel in."""
        return self.sent, *self.partials, self.gather

    @property
    def made_formats(self) -> tuple[Encoding, ...]:
        """Those of `formats` that the collective itself encodes."""
        return self.formats[1:] if self.wire is None else self.formats

    @property
    def unit(self) -> int:
        """The fewest elements that hold whole groups of every format. A unit is never split."""
        return math.lcm(*(x.group for x in self.formats if isinstance(x, Format)))

    @cached_property
    def codecs(self) -> list[Codec]:
        """The user-defined codecs among the call's formats."""
        return [x for x in self.formats if isinstance(x, Codec)]

    @cached_property
    def scale_exchange(self) -> Collective | None:
        """The all-gather of one float32 from each rank, if the call needs their tensor scales."""
        if not any(map(has_tensor_scale, self.formats)):
            return None
        options = {"algorithm": self.algorithm} if self.algorithm.all_gather else {}
        return collective(ALL_GATHER, self.ranks, (1,), FLOAT32, "floor", options)

    @property
    def partials(self) -> tuple[Encoding, ...]:
        """The wire format of partial sums at each level. The last applies to all higher levels."""
        return self.partial, *self.upper_partials

    @property
    def accumulator(self) -> DType | None:
        """The dtype that every partial sum is rounded to, or None to round only when sending."""
        on_links = self.upper_partials or (self.wire is not None and self.partial == self.wire)
        return None if isinstance(self.partial, Format) or on_links else self.partial

    @property
    def order(self) -> FixedOrder | None:
        """The fixed order of addition, if one was asked for."""
        if self.chip_sum.order or not (self.deterministic and self.algorithm.reorderable):
            return self.chip_sum.order
        return FixedOrder("ascending" if isinstance(self.payload, Format) else "halving")

    @property
    def byte_cut(self) -> ByteCut | None:
        """The chip's splitting rule, unless lanes must hold whole rows."""
        return None if self.lanes_by_rows else self.chip_sum.byte_cut

    def cut_by(self, rule: str | None, window: int) -> Collective:
        """Return this call with a rule of BYTE_CUTS, or for None with its algorithm's own slices.

        Only a sum with nothing quantized is cut by bytes.
        """
        plain = self.contract.reduces and self.unit == 1 and self.wire is None
        if not plain or isinstance(self.payload, Format):
            return self
        cut, slices = None, self.algorithm.slices
        if rule:
            cut = BYTE_CUTS[rule](window, self.payload.itemsize)
        elif slices and (self.contract.regathers or slices.in_server == 2):
            cut = own_cut(slices, self.blocks, window, self.payload.itemsize)
        return replace(self, chip_sum=self.chip_sum._replace(byte_cut=cut))

    @property
    def whole_shape(self) -> tuple[int, ...]:
        """The shape of all blocks together."""
        if self.contract.moves_rows:
            return (sum(self.lengths), *self.shape)
        if self.contract.scatters and len(self.shape) > 2:
            return math.prod(self.shape[:-1]), self.shape[-1]
        return self.shape

    @cached_property
    def largest_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shapes of the largest input and result. For a sum, both are the input's shape."""
        if not self.contract.moves_rows:
            return self.shape, self.shape
        held = map(self.holdings, range(self.ranks))
        rows = ([sum(self.lengths[b.start : b.stop : b.step]) for b in sides] for sides in held)
        starts, ends = map(max, zip(*rows, strict=True))
        return (starts, *self.shape), (ends, *self.shape)

    @property
    def size_shape(self) -> tuple[int, ...]:
        """The larger of `largest_shapes`, which nccl-tests and hccl_test report as the size."""
        return max(self.largest_shapes, key=math.prod)

    @cached_property
    def result_bytes(self) -> int:
        """The size of a rank's result, on average."""
        share = len(self.holdings(self.contract.root or 0)[1])
        return byte_count(self.out, whole(self.whole_shape)) * share // self.blocks

    @property
    def rounds_partial_sums(self) -> bool:
        """Whether any partial sum is rounded to one of `partials`."""
        steps = (step for own in self.trace().steps for step in own)
        if self.accumulator is None:
            sent = (value for step in steps for _, value, _ in step.sends)
            return any(not v.finished and not isinstance(v.origin, int) for v in sent)
        return any(not v.finished or len(v.terms) > 2 for step in steps for v in step.sums)

    def trace(self, rank: int = 0) -> Trace:
        """Return all ranks' checked steps; for a symmetric schedule, `rank`'s, relative to it."""
        return traced(self.algorithm, self.contract, self.ranks, self.order, rank)

    @cached_property
    def shapeless(self) -> Collective:
        """This call without its shape: a cache key for everything that does not depend on it."""
        chip_sum = self.chip_sum._replace(byte_cut=None)
        return replace(self, shape=(), lengths=(), lanes_by_rows=False, chip_sum=chip_sum)

    def describe(self) -> dict[str, Any]:
        """Return the call's options as text, by name. An option that does not apply is None."""
        sums, gathers = self.contract.reduces, self.contract.regathers and self.algorithm.gathers
        return {
            "algorithm": self.algorithm.name,
            "format": str(self.payload),
            "wire_format": None if self.wire is None else str(self.wire),
            "scale_rule": self.scale_rule,
            "partial_format": ",".join(map(str, self.partials)) if sums else None,
            "gather_format": str(self.gather) if gathers else None,
            "out_dtype": str(self.out) if sums else None,
            "deterministic": self.deterministic,
        }

    def agreed(self) -> dict[str, Any]:
        """Return what must be the same on all ranks, except the shape. It checks the schedule."""
        return {
            "collective": self.op,
            "root": self.contract.root,
            **self.describe(),
            "schedule": f"{self.algorithm.name} #{self.trace().fingerprint:08x}",
            "machine's order and rounding of a sum": self.chip_sum,
        }


def collective(
    contract: Contract,
    ranks: int,
    shape: tuple[int, ...],
    payload: Encoding,
    scale_rule: str,
    options: Mapping[str, Any],
) -> Collective:
    """Validate one rank's arguments and build the call, assuming all ranks pass the same."""
    options = {name: value for name, value in options.items() if value is not None}
    if not shape and not contract.keeps_shape:
        raise ValueError(f"{contract.name} needs an axis to cut or join, but x is a scalar")
    algorithm = parse_algorithm(options.get("algorithm"))
    if contract.reduces:
        gathers = contract.regathers and algorithm.gathers and ranks > 1
        fields = _sum_fields(payload, algorithm, options, gathers)
        call = Collective(contract, ranks, shape, payload, scale_rule, algorithm, **fields)
        return call.cut_by(None, DEFAULT_WINDOW) if algorithm.slices else call
    if not isinstance(payload, Format) and payload.hasobject:
        raise TypeError(f"x must hold its values, not Python objects; got an array of {payload}")
    call = Collective(
        contract, ranks, shape, payload, scale_rule, algorithm, payload, payload, payload
    )
    if not contract.moves_rows:
        return call
    own = block_lengths(shape[0], len(call.holdings(contract.root or 0)[0]), None)
    lengths = options.get("lengths") or own * (call.blocks // len(own))
    return replace(call, shape=shape[1:], lengths=lengths)


def block_lengths(rows: int, blocks: int, counts: object) -> tuple[int, ...]:
    """Return the rows in each of a rank's blocks: `counts`, or else as np.array_split cuts."""
    if counts is None:
        return tuple(rows // blocks + (block < rows % blocks) for block in range(blocks))
    if (array := as_array(counts)).shape != (blocks,):
        raise ValueError(
            f"send_counts must have one count for each of {blocks} ranks, got {counts}"
        )
    lengths = tuple(whole_number(count, "each of send_counts", 0) for count in array.tolist())
    if sum(lengths) != rows:
        raise ValueError(
            f"send_counts add up to {sum(lengths)}, but x has {rows} rows along axis 0"
        )
    return lengths


def _sum_fields(
    payload: Encoding, algorithm: Algorithm, options: Mapping[str, Any], gathers: bool
) -> dict[str, Any]:
    """Return the fields that a sum's options decide. It `gathers` if finished sums travel."""
    if not isinstance(payload, Format) and payload not in PLAIN_DTYPES:
        raise TypeError(
            f"x must be a QuantizedTensor or a float32, float16 or bfloat16 array, got {payload}; "
            "quantize it or convert it"
        )
    deterministic = parse_deterministic(options.get("deterministic", False), "deterministic")
    if deterministic and not algorithm.reorderable:
        choices = " or ".join(name for name, other in BUILTIN.items() if other.reorderable)
        raise ValueError(
            f"deterministic={deterministic!r} cannot choose the order of addition in "
            f"{algorithm.name}; use {choices}"
        )
    if "gather_format" in options and not algorithm.gathers:
        raise ValueError(f"gather_format does not apply: {algorithm.name} has no all-gather phase")
    natural = BFLOAT16 if isinstance(payload, Format) else payload
    out = plain_dtype(options.get("out_dtype", natural), "out_dtype")
    wire, sent = None, payload
    gather: Encoding = out
    if "wire_format" in options:
        wire = sent = parse_encoding(options["wire_format"], "wire_format")
        gather = wire if gathers else out
        if isinstance(payload, Format):
            raise ValueError(
                f"wire_format is for an unquantized x, but x is {payload}; pass the plain tensor, "
                "or use partial_format and gather_format"
            )
        if deterministic:
            raise ValueError(
                "wire_format spares the term of whichever rank adds, so the sum cannot be "
                f"deterministic={deterministic!r}; quantize x instead"
            )
    partials = parse_levels(options.get("partial_format", sent), "partial_format")
    return {
        "wire": wire,
        "out": out,
        "partial": partials[0],
        "upper_partials": partials[1:],
        "gather": parse_encoding(options.get("gather_format", gather), "gather_format"),
        "deterministic": deterministic,
    }
