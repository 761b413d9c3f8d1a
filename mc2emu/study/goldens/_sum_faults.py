"""Simulates the common bugs of kernels that sum over ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import TypeAlias

import numpy as np

from mc2emu.collectives._collective import Collective
from mc2emu.collectives._ownership import Ownership
from mc2emu.formats._dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from mc2emu.reference._orders import Tree, deterministic_order
from mc2emu.study.goldens._contributions import NZ, OTHER_HALF, TYPES
from mc2emu.study.goldens._result_faults import TWICE, UNCLEARED, describe_offset, describe_shift
from mc2emu.study.goldens._sample import Fault, Runs
from mc2emu.study.goldens._terms import SumTerms

ORDER, MISSING = "another order", "a rank missing or doubled"
# With more ranks than this, faults of a pair of ranks or in reading one rank are too many to try.
FEW_RANKS = 16
# With up to this many ranks, every order of summation is tried.
_PERMUTED_RANKS = 8
# With fewer differences than this, some order of summation would match them by chance.
_FEWEST_DIFFERENCES = 16

_Tried: TypeAlias = Iterator[tuple[str, Array]]  # descriptions, and the values that they give


class SumFaults:
    """The faults of a sum, in a sample of its result."""

    def __init__(self, turn: Collective, terms: SumTerms, runs: Runs) -> None:
        self._turn, self._runs, self._ranks = turn, runs, turn.ranks
        self._terms, self._at = terms.at(runs.rank, runs.own)
        self._residual = terms.residual(runs.rank, runs.own)
        self._partial: DType = FLOAT32 if turn.accumulator is None else turn.accumulator
        # The device's order of summation. Another order changes a sum far less than a misread does.
        self._order = [(runs.rank + step) % turn.ranks for step in range(turn.ranks)]
        self._right = self._terms.values(self._at)

    def in_reading(self, whole_payloads: bool) -> Iterator[Fault]:
        """Yield the faults that change terms. Some need `whole_payloads`, not just sampled rows."""
        tried = {MISSING: self._missing_or_doubled()}
        if whole_payloads:
            tried["the wrong slice"] = self._wrong_slices()
        tried["shifted scales"] = self._shifted_scales(whole_payloads)
        tried[UNCLEARED] = iter([(TWICE, self._sum(self._right * 2, self._order))])
        tried[TYPES] = self._added_as_another_type()
        noise = self._runs.noise_of(self._sum(self._right, self._order))
        for kind, each in tried.items():
            yield from (Fault(kind, what, values, noise=noise) for what, values in each)
        ways = [x.misreads() for x in self._terms.each]
        for kind, how in (key for key in ways[0] if whole_payloads or key[0] != NZ):
            misread = np.stack([own[kind, how](self._at) for own in ways])
            yield from (Fault(kind, *each, noise=noise) for each in self._misread(how, misread))

    def in_adding(self) -> Iterator[Fault]:
        """Yield the faults that change only the last bits."""
        yield from (Fault("another rounding", *each) for each in self._roundings())
        yield from (Fault(ORDER, *each) for each in self._orders())

    def _missing_or_doubled(self) -> _Tried:
        order, right, everywhere = self._order, self._right, self._runs.found.is_everywhere
        late = "" if everywhere else " or late"
        for index, rank in enumerate(order):
            before, after = order[:index], order[index + 1 :]
            yield f"rank {rank} is missing{late}", self._sum(right, before + after)
            yield f"rank {rank} is added twice", self._sum(right, [*before, rank, rank, *after])
            for other in before + after if len(order) <= FEW_RANKS else ():
                what = f"rank {rank} is missing, and rank {other} is added twice"
                yield what, self._sum(right, [*before, other, *after])
        yield "its own tensor is missing", self._sum(right, order[1:])
        yield "its own tensor is added twice", self._sum(right, [order[0], *order])
        if everywhere:
            yield "nothing is added or written", self._sum(right, [])
        for count in range(1, len(order)):
            total = self._sum(right, order[:count])
            yield f"the sum stops after {count} ranks, starting with its own", total
            yield f"the sum stops after rank {count - 1}", self._sum(right, range(count))

    def _wrong_slices(self) -> _Tried:
        terms, at = self._terms, self._at
        scales = terms.scales(terms.first.group_of(at))
        for where, offset in self._offsets():
            yield from self._misread(f"is read {where}", terms.values(at + offset))
            if terms.first.scaled:
                how = f"has its elements, but not its scales, read {where}"
                yield from self._misread(how, terms.elements(at + offset) * scales)
        if self._turn.contract.scatters and self._ranks <= FEW_RANKS:
            mixed = [x.values(at + by) for x, by in zip(terms.each, self._slices(), strict=True)]
            yield "slice k is read from rank k", self._sum(np.stack(mixed), self._order)

    def _shifted_scales(self, across_rows: bool) -> _Tried:
        terms, first, at = self._terms, self._terms.first, self._at
        if not first.scaled:
            return
        elements, groups = terms.elements(at), first.group_of(at)
        moved = {describe_offset(by, "group"): groups + by for by in (1, -1, 2, -2)}
        if across_rows:
            moved |= {where: first.group_of(at + offset) for where, offset in self._offsets()}
            moved["from the first row"] = groups % first.row_groups
        moved["with each pair swapped"] = groups ^ 1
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

    def _added_as_another_type(self) -> _Tried:
        dtype = self._runs.dtype
        if self._turn.payload == dtype and (other := OTHER_HALF.get(dtype)) is not None:
            terms = self._right.astype(dtype).view(other).astype(FLOAT32)
            total = self._added(terms, self._order, other).astype(other).view(dtype)
            yield f"the terms are {dtype}, but are added as {other}", self._finished(total)

    def _roundings(self) -> _Tried:
        terms, order, out = self._terms, self._order, self._runs.dtype
        for dtype in (x for x in (FLOAT32, FLOAT16, BFLOAT16) if x != self._partial):
            yield f"partial sums are kept in {dtype}", self._sum(self._right, order, dtype)
        if terms.first.scaled:
            scales = terms.scales(terms.first.group_of(self._at)).astype(np.float64)
            unrounded = terms.elements(self._at) * scales
            yield "the multiply and the add are fused", self._sum(unrounded, order)
        if out == BFLOAT16 and self._residual is None:
            total = self._added(self._right, order, self._partial)
            truncated = total.view(np.uint32) >> 16 << 16
            yield "the cast to bfloat16 truncates", truncated.view(FLOAT32)

    def _orders(self) -> _Tried:
        """Try the common orders, and any order that reproduces the first run of the dump."""
        size, right, rank = self._ranks, self._right, self._order[0]
        named = "the ranks are added as {}".format
        for way, sign in (1, "+"), (-1, "-"):
            for first in range(size):
                order = [(first + way * step) % size for step in range(size)]
                yield named(str(order)[1:-1]), (total := self._sum(right, order))
                yield named(f"r {sign} {way * (first - rank) % size}, and so on, on rank r"), total
        halved = self._tree(deterministic_order(size, False))
        yield named("a halving tree"), self._finished(halved)
        telling = self._runs.found.count >= _FEWEST_DIFFERENCES and self._residual is None
        if telling and 2 < size <= _PERMUTED_RANKS:
            for order in self._orders_that_give(self._runs.dump[0]):
                yield named(str(order)[1:-1]), self._sum(right, order)

    def _orders_that_give(self, first_run: Array) -> list[list[int]]:
        """Filter all orders element by element, starting with those that differ from the golden."""
        orders = np.array([p for p in permutations(range(self._ranks)) if p[0] < p[1]])
        for element in np.argsort(first_run == self._runs.golden[0], stable=True)[:256]:
            sums = self._sum(self._right[:, 0, element][orders.T], range(self._ranks))
            if not len(orders := orders[(sums == first_run[element]) | np.isnan(sums)]):
                break
        fitting: list[list[int]] = orders[:16].tolist()
        return fitting

    def _slices(self) -> list[int]:
        """Return how far each slice is from where the rank should read."""
        if not self._turn.contract.scatters:
            return [r * self._terms.first.size // self._ranks for r in range(self._ranks)]
        starts = [Ownership(self._turn).block(r).start for r in range(self._ranks)]
        return [start - starts[self._runs.rank] for start in starts]

    def _offsets(self) -> Iterator[tuple[str, int]]:
        """Yield the wrong offsets that a kernel might read at, the simplest description first."""
        width, size, slices = self._terms.first.width, self._terms.first.size, self._slices()
        if self._turn.contract.scatters:
            yield from ((f"from rank {r}'s slice", by) for r, by in enumerate(slices) if by)
        # A read past the end is taken to wrap, so each slice lies both ahead and behind.
        around = [offset % size + back for back in (0, -size) for offset in slices if offset]
        for offset in dict.fromkeys([*sorted(around, key=abs), width, -width]):
            yield describe_shift(offset, width), offset

    def _misread(self, how: str, misread: Array) -> _Tried:
        """Apply a misread to every rank's tensor, and then to each rank's alone."""
        yield f"every rank's tensor {how}", self._sum(misread, self._order)
        for rank in range(self._ranks) if 1 < self._ranks <= FEW_RANKS else ():
            terms = self._right.copy()
            terms[rank] = misread[rank]
            yield f"rank {rank}'s tensor {how}", self._sum(terms, self._order)

    def _sum(self, terms: Array, order: Sequence[int], partial: DType | None = None) -> Array:
        total = self._added(terms, order, self._partial if partial is None else partial)
        return self._finished(total)

    def _finished(self, total: Array) -> Array:
        total = total.astype(dtype := self._runs.dtype)
        return total if self._residual is None else (total + self._residual).astype(dtype)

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
