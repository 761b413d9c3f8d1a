"""Finds the usual faults of a kernel that would explain its dump, by committing each of them.

A fault explains a run of elements if the dump is at least 16 times nearer to its result than to the
right one there. It is named if it explains most of the runs that differ, and no other fault
explains more. The work is done on a sample of those runs.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations
from typing import NamedTuple, TypeAlias

import numpy as np

from mc2emu.collectives._collective import Collective
from mc2emu.collectives._ownership import Ownership
from mc2emu.formats._dtypes import FLOAT32, Array
from mc2emu.formats._format import Format
from mc2emu.npu._fixpipe import largest
from mc2emu.reference._orders import Tree, deterministic_order
from mc2emu.study._terms import Terms

_SAMPLE = 4096
_RUN = 32
# An order holds for long stretches. In a short one, some order would explain many a flipped bit.
_ORDER_RUN = 1024
# Beyond this, faults of a pair of ranks and faults in reading one rank are too many to try.
_FEW_RANKS = 16
# Up to this, every order is tried.
_PERMUTED_RANKS = 8

# What went wrong, and the sample's values then.
_Fault: TypeAlias = tuple[str, Array]


class Cause(NamedTuple):
    """A fault, and the share of the runs that differ which it explains."""

    kind: str
    what: str
    share: float


class _Sample:
    """Some runs of a rank's result, each with a difference in it. Arrays are (run, element)."""

    def __init__(self, dump: Array, golden: Array, wrong: Array, start: int, length: int) -> None:
        runs = np.unique(wrong // length)
        runs = runs[:: -(-len(runs) * length // _SAMPLE)]
        own = np.minimum(runs[:, None] * length + np.arange(length), dump.size - 1)
        self.at = start + own
        self.dump, self.golden = dump.take(own), golden.take(own)
        error = _distance(self.golden, self.dump).max(axis=1)
        self._allowed = np.where(np.isfinite(error), error / 16, 0)
        self._visible = error > 0

    def best(self, kind: str, faults: Iterable[_Fault]) -> list[Cause]:
        """Return the faults of one kind that explain the most."""
        scores = {}
        for what, result in faults:
            left = _distance(result, self.dump).max(axis=1)
            explained = (left <= self._allowed) & self._visible
            scores[what] = explained.mean(), -left[explained].sum()
        top = max(scores.values(), default=(0, 0))
        return [Cause(kind, what, top[0]) for what, s in scores.items() if s == top and s[0] > 0.5]


class Suspect:
    """One rank's dump. `wrong` numbers the elements that differ from the golden."""

    def __init__(
        self, call: Collective, terms: Terms, rank: int, dump: Array, golden: Array, wrong: Array
    ) -> None:
        self._call, self._terms, self._out = call, terms, golden.dtype
        blocks = Ownership(call)
        start = blocks.block(rank).start if call.op == "reduce_scatter" else 0
        self._short = _Sample(dump, golden, wrong, start, _RUN)
        self._long = _Sample(dump, golden, wrong, start, _ORDER_RUN)
        # The device's order. Any other differs from it by less than a fault does.
        self._order = [(rank + step) % call.ranks for step in range(call.ranks)]
        starts = [r * terms.size // call.ranks for r in range(call.ranks)]
        if call.op == "reduce_scatter":
            starts = [blocks.block(r).start - start for r in range(call.ranks)]
        self._slips = [slip for slip in dict.fromkeys([*starts, terms.width, -terms.width]) if slip]
        self._right = terms.values(self._short.at)

    @np.errstate(all="ignore")
    def causes(self) -> list[Cause]:
        """Return every usual fault that would explain it."""
        found = [
            *self._short.best("a rank missing or doubled", self._miscounts()),
            *self._short.best("the wrong slice", self._wrong_slices()),
            *self._short.best("shifted scales", self._shifted_scales()),
            *self._short.best("swapped nibbles", self._swapped_nibbles()),
            *self._short.best("saturation", self._saturation()),
            *self._long.best("another order", self._orders())[:1],
        ]
        return [cause for cause in found if cause.share >= max(other.share for other in found)]

    def _miscounts(self) -> Iterator[_Fault]:
        order, right = self._order, self._right
        for index, rank in enumerate(order):
            before, after = order[:index], order[index + 1 :]
            yield f"rank {rank} is missing", self._sum(right, before + after)
            yield f"rank {rank} is added twice", self._sum(right, [*before, rank, rank, *after])
            for other in before + after if len(order) <= _FEW_RANKS else ():
                what = f"rank {rank} is missing, and rank {other} is added twice"
                yield what, self._sum(right, [*before, other, *after])

    def _wrong_slices(self) -> Iterator[_Fault]:
        for slip in self._slips:
            yield from self._misread(
                f"is read {self._away(slip)}", self._terms.values(self._short.at + slip)
            )

    def _shifted_scales(self) -> Iterator[_Fault]:
        terms, at = self._terms, self._short.at
        if terms.format is None:
            return
        elements, groups = terms.elements(at), terms.group_of(at)
        moved = {
            f"{abs(by)} group{'s' * (abs(by) > 1)} {'later' if by > 0 else 'earlier'}": groups + by
            for by in (1, -1, 2, -2)
        }
        moved |= {self._away(slip): terms.group_of(at + slip) for slip in self._slips}
        moved["with each pair swapped"] = groups ^ 1
        for where, numbers in moved.items():
            yield from self._misread(
                f"has its scales read {where}", elements * terms.scales(numbers)
            )
        for by, whose in (-1, "next"), (1, "previous"):
            borrowed = np.roll(terms.scales(groups), by, axis=0)
            yield from self._misread(f"has the {whose} rank's scales", elements * borrowed)

    def _swapped_nibbles(self) -> Iterator[_Fault]:
        terms, at = self._terms, self._short.at
        if terms.packed:
            swapped = terms.elements(at, swapped=True) * terms.scales(terms.group_of(at))
            yield from self._misread("is unpacked high nibble first", swapped)

    def _saturation(self) -> Iterator[_Fault]:
        golden, most = self._short.golden.astype(FLOAT32), largest(self._out)
        for nan, note in (0, ", and makes NaN 0"), (np.nan, ""):
            result = np.nan_to_num(golden, nan=nan, posinf=most, neginf=-most)
            if not note or np.isnan(golden).any():
                yield f"the cast to {self._out} stops at {most:g}{note}", result

    def _orders(self) -> Iterator[_Fault]:
        size, right = self._call.ranks, self._terms.values(self._long.at)
        walks = [
            [(first + way * step) % size for step in range(size)]
            for way in (1, -1)
            for first in range(size)
        ]
        named = "the ranks are added as {}".format
        yield from ((named(str(order)[1:-1]), self._sum(right, order)) for order in walks)
        yield (
            named("a halving tree"),
            self._cast(self._tree(right, deterministic_order(size, False))),
        )
        for order in self._fitting_orders(right):
            yield named(str(order)[1:-1]), self._sum(right, order)

    def _fitting_orders(self, right: Array) -> list[list[int]]:
        """Sift all orders through the first run's elements, those that differ first."""
        if not 2 < self._call.ranks <= _PERMUTED_RANKS:
            return []
        orders = np.array([p for p in permutations(range(self._call.ranks)) if p[0] < p[1]])
        dump = self._long.dump[0]
        for element in np.argsort(-_distance(self._long.golden[0], dump))[:256]:
            sums = self._sum(right[:, 0, element][orders.T], range(self._call.ranks))
            if not len(orders := orders[_distance(sums, dump[element]) == 0]):
                break
        fitting: list[list[int]] = orders[:16].tolist()
        return fitting

    def _misread(self, how: str, misread: Array) -> Iterator[_Fault]:
        """Commit a fault in reading every rank's tensor, and then in reading just one."""
        yield f"every rank's tensor {how}", self._sum(misread, self._order)
        for rank in range(len(misread)) if 1 < len(misread) <= _FEW_RANKS else ():
            terms = self._right.copy()
            terms[rank] = misread[rank]
            yield f"rank {rank}'s tensor {how}", self._sum(terms, self._order)

    def _away(self, slip: int) -> str:
        rows, rest = divmod(abs(slip), self._terms.width)
        count, unit = (abs(slip), "element") if rest else (rows, "row")
        return f"{count:,} {unit}{'s' * (count > 1)} {'later' if slip > 0 else 'earlier'}"

    def _sum(self, terms: Array, order: Sequence[int]) -> Array:
        total = np.zeros(terms.shape[1:], FLOAT32)
        for step, rank in enumerate(order):
            total = (self._partial(total) if step > 1 else total) + terms[rank]
        return self._cast(total)

    def _tree(self, terms: Array, tree: int | Tree) -> Array:
        if isinstance(tree, int):
            return np.asarray(terms[tree])
        parts = [self._tree(terms, term) for term in tree.terms]
        pairs = zip(parts, tree.terms, strict=True)
        return sum(
            (x if isinstance(t, int) else self._partial(x) for x, t in pairs), np.zeros((), FLOAT32)
        )

    def _partial(self, total: Array) -> Array:
        partial = self._call.partial
        return total if isinstance(partial, Format) else total.astype(partial).astype(FLOAT32)

    def _cast(self, total: Array) -> Array:
        return total.astype(self._out)


@np.errstate(all="ignore")
def _distance(a: Array, b: Array) -> Array:
    """Return |a - b|, which is 0 between two NaNs and infinite between a NaN and a number."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))
