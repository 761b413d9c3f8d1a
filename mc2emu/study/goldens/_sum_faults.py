"""Simulate common bugs of reduction kernels, on chosen elements of one rank's result."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import TypeAlias

import numpy as np

from mc2emu.collectives._collective import Collective
from mc2emu.collectives._ownership import Ownership
from mc2emu.formats._dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from mc2emu.npu._fixpipe import largest
from mc2emu.reference._orders import Tree, deterministic_order
from mc2emu.study.goldens._contributions import Contributions

# With more ranks than this, faults of a pair of ranks or in reading one rank are too many to try.
_FEW_RANKS = 16
# With up to this many ranks, every order of summation is tried.
_PERMUTED_RANKS = 8

# A description of a bug, and the values that it gives. One bug may have several descriptions.
Fault: TypeAlias = tuple[str, Array]


class Faults:
    """The faults for the flat indices `own` of a rank's result, whose right values are `golden`."""

    def __init__(
        self, call: Collective, terms: Contributions, rank: int, own: Array, golden: Array
    ) -> None:
        self._terms, self._golden, self._ranks = terms, golden, call.ranks
        self._partial: DType = FLOAT32 if call.accumulator is None else call.accumulator
        # The device's order of summation. Another order changes a sum far less than a misread does.
        self._order = [(rank + step) % call.ranks for step in range(call.ranks)]
        # For each slice, how far it is from where the rank should read.
        self._slices = [r * terms.size // call.ranks for r in range(call.ranks)]
        self._scatters, self._at = call.contract.scatters, own
        if self._scatters:
            starts = [Ownership(call).block(r).start for r in range(call.ranks)]
            self._slices, self._at = [start - starts[rank] for start in starts], own + starts[rank]
        self._right = terms.values(self._at)

    def missing_or_doubled(self) -> Iterator[Fault]:
        order, right = self._order, self._right
        for index, rank in enumerate(order):
            before, after = order[:index], order[index + 1 :]
            yield f"rank {rank} is missing", self._sum(right, before + after)
            yield f"rank {rank} is added twice", self._sum(right, [*before, rank, rank, *after])
            for other in before + after if len(order) <= _FEW_RANKS else ():
                what = f"rank {rank} is missing, and rank {other} is added twice"
                yield what, self._sum(right, [*before, other, *after])
        yield "its own tensor is missing", self._sum(right, order[1:])
        yield "its own tensor is added twice", self._sum(right, [order[0], *order])
        yield "nothing is added or written", self._sum(right, [])
        for count in range(1, len(order)):
            total = self._sum(right, order[:count])
            yield f"the sum stops after {count} ranks, starting with its own", total
            yield f"the sum stops after rank {count - 1}", self._sum(right, range(count))

    def wrong_slices(self) -> Iterator[Fault]:
        terms, at = self._terms, self._at
        scales = terms.scales(terms.group_of(at))
        for where, offset in self._offsets():
            yield from self._misread(f"is read {where}", terms.values(at + offset))
            if terms.format:
                how = f"has its elements, but not its scales, read {where}"
                yield from self._misread(how, terms.elements(at + offset) * scales)
        if self._scatters and self._ranks <= _FEW_RANKS:
            mixed = np.stack(
                [terms.values(at + offset)[r] for r, offset in enumerate(self._slices)]
            )
            yield "slice k is read from rank k", self._sum(mixed, self._order)

    def shifted_scales(self) -> Iterator[Fault]:
        terms, at = self._terms, self._at
        if terms.format is None:
            return
        elements, groups = terms.elements(at), terms.group_of(at)
        moved = {_describe_offset(by, "group"): groups + by for by in (1, -1, 2, -2)}
        moved |= {where: terms.group_of(at + offset) for where, offset in self._offsets()}
        moved["with each pair swapped"] = groups ^ 1
        moved["from the first row"] = groups % terms.row_groups
        for where, numbers in moved.items():
            yield from self._misread(
                f"has its scales read {where}", elements * terms.scales(numbers)
            )
        scales = terms.scales(groups)
        others = {
            "the next rank's": np.roll(scales, -1, 0),
            "the previous rank's": np.roll(scales, 1, 0),
        }
        others |= {"the summing rank's": scales[self._order[0]], "rank 0's": scales[0]}
        for whose, borrowed in others.items():
            yield from self._misread(f"has {whose} scales", elements * borrowed)
        for factor in 2, 0.5:
            total = self._sum(self._right * factor, self._order)
            yield f"every scale is multiplied by {factor}", total

    def swapped_nibbles(self) -> Iterator[Fault]:
        terms, at = self._terms, self._at
        if terms.packed:
            swapped = terms.elements(at, swapped=True) * terms.scales(terms.group_of(at))
            yield from self._misread("is unpacked high nibble first", swapped)

    def saturation(self) -> Iterator[Fault]:
        golden, most = self._golden.astype(FLOAT32), largest(self._golden.dtype)
        what = f"the cast to {self._golden.dtype} stops at {most:g}"
        yield what, np.nan_to_num(golden, nan=np.nan, posinf=most, neginf=-most)
        yield f"{what}, and makes NaN 0", np.nan_to_num(golden, posinf=most, neginf=-most)

    def roundings(self) -> Iterator[Fault]:
        terms, order, out = self._terms, self._order, self._golden.dtype
        for dtype in {FLOAT16, BFLOAT16, FLOAT32} - {self._partial}:
            yield f"partial sums are kept in {dtype}", self._sum(self._right, order, dtype)
        scales = terms.scales(terms.group_of(self._at)).astype(np.float64)
        unrounded = terms.elements(self._at) * scales
        yield "the multiply and the add are fused", self._sum(unrounded, order)
        if out == BFLOAT16:
            total = self._added(self._right, order, self._partial)
            truncated = total.view(np.uint32) >> 16 << 16
            yield "the cast to bfloat16 truncates", truncated.view(FLOAT32)

    def orders(self, first_run: Array | None) -> Iterator[Fault]:
        """Try the common orders, and any order that reproduces `first_run` of the dump."""
        size, right, rank = self._ranks, self._right, self._order[0]
        named = "the ranks are added as {}".format
        for way, sign in (1, "+"), (-1, "-"):
            for first in range(size):
                order = [(first + way * step) % size for step in range(size)]
                yield named(str(order)[1:-1]), (total := self._sum(right, order))
                yield named(f"r {sign} {way * (first - rank) % size}, and so on, on rank r"), total
        halved = self._tree(deterministic_order(size, False))
        yield named("a halving tree"), halved.astype(self._golden.dtype)
        if first_run is not None and 2 < size <= _PERMUTED_RANKS:
            for order in self._orders_that_give(first_run):
                yield named(str(order)[1:-1]), self._sum(right, order)

    def _orders_that_give(self, first_run: Array) -> list[list[int]]:
        """Filter all orders element by element, starting with those that differ from the golden."""
        orders = np.array([p for p in permutations(range(self._ranks)) if p[0] < p[1]])
        for element in np.argsort(first_run == self._golden[0], stable=True)[:256]:
            sums = self._sum(self._right[:, 0, element][orders.T], range(self._ranks))
            if not len(orders := orders[(sums == first_run[element]) | np.isnan(sums)]):
                break
        fitting: list[list[int]] = orders[:16].tolist()
        return fitting

    def _offsets(self) -> Iterator[tuple[str, int]]:
        """Yield the wrong offsets that a kernel might read at, the simplest description first."""
        width, size = self._terms.width, self._terms.size
        if self._scatters:
            yield from ((f"from rank {r}'s slice", by) for r, by in enumerate(self._slices) if by)
        # A read past the end is taken to wrap, so each slice lies both ahead and behind.
        around = [offset % size + back for back in (0, -size) for offset in self._slices if offset]
        for offset in dict.fromkeys([*sorted(around, key=abs), width, -width]):
            count, unit = (offset, "element") if offset % width else (offset // width, "row")
            yield _describe_offset(count, unit), offset

    def _misread(self, how: str, misread: Array) -> Iterator[Fault]:
        """Apply a misread to every rank's tensor, and then to each rank's alone."""
        yield f"every rank's tensor {how}", self._sum(misread, self._order)
        for rank in range(self._ranks) if 1 < self._ranks <= _FEW_RANKS else ():
            terms = self._right.copy()
            terms[rank] = misread[rank]
            yield f"rank {rank}'s tensor {how}", self._sum(terms, self._order)

    def _sum(self, terms: Array, order: Sequence[int], partial: DType | None = None) -> Array:
        total = self._added(terms, order, self._partial if partial is None else partial)
        return total.astype(self._golden.dtype)

    def _added(self, terms: Array, order: Sequence[int], partial: DType) -> Array:
        total = np.zeros(terms.shape[1:], FLOAT32)
        for rank in order:
            total = (total.astype(partial, copy=False) + terms[rank]).astype(FLOAT32, copy=False)
        return total

    def _tree(self, tree: int | Tree) -> Array:
        if isinstance(tree, int):
            return np.asarray(self._right[tree])
        parts = [
            self._tree(t) if isinstance(t, int) else self._tree(t).astype(self._partial)
            for t in tree.terms
        ]
        return sum((part.astype(FLOAT32) for part in parts), np.zeros((), FLOAT32))


def _describe_offset(count: int, unit: str) -> str:
    units = f"{unit}s" if abs(count) > 1 else unit
    return f"{abs(count):,} {units} {'later' if count > 0 else 'earlier'}"
