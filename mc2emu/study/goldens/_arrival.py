"""Finds the elements of a dump that another order of arrival gives.

The device starts with the term of an element's owner, and adds the others as they arrive, with a
rounding after each. The order may differ from one element to the next.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import permutations

import numpy as np

from mc2emu.algorithms._builtin import adds_on_a_mesh
from mc2emu.algorithms._checker import Piece
from mc2emu.calls._call import Call
from mc2emu.collectives._ownership import Ownership
from mc2emu.formats._convert import rounded
from mc2emu.formats._dtypes import Array, DType, contiguous
from mc2emu.formats._format import Format
from mc2emu.npu._fixpipe import largest
from mc2emu.study._measures import mismatched
from mc2emu.study.goldens._golden import Golden
from mc2emu.study.goldens._regions import as_floats, tiles, ulp_of_one
from mc2emu.study.goldens._sample import RUN
from mc2emu.study.goldens._terms import SumTerms

_EXACT_RANKS = 8  # with more, there are too many orders to try
_FIRST_ORDERS = 128  # these give nearly all legal elements
_BATCH = 1 << 16
# Proving an element wrong takes all orders. After this many the dump has failed beyond doubt.
_ENOUGH_WRONG = 1024


def adds_on_arrival(call: Call) -> bool:
    """Tell whether the named chip adds a call's terms in no fixed order."""
    turn, chip = call.turn, call.request.target.chip
    if not (chip and turn.contract.reduces and adds_on_a_mesh(turn.algorithm) and call.ranks > 2):
        return False
    if turn.order or isinstance(turn.payload, Format):
        return False
    in_its_dtype = {*turn.partials, turn.gather, turn.out} == {turn.payload}
    has_levels = not turn.algorithm.reorderable
    races = (turn.byte_cut is not None or has_levels) and not chip.always_deterministic
    return in_its_dtype and (races or call.engine == "aiv")


def has_few_orders(call: Call) -> bool:
    """Tell whether all of a call's orders of arrival can be tried."""
    return call.ranks <= _EXACT_RANKS and call.turn.algorithm.reorderable


class ArrivalSearch:
    """Tries the orders of arrival on the elements that differ from the golden."""

    def __init__(self, golden: Golden, terms: SumTerms) -> None:
        self._call, self._terms, self._proven_wrong = golden.call, terms, 0
        others = range(1, golden.call.ranks if has_few_orders(golden.call) else 1)
        self._orders = np.random.default_rng(0).permutation(list(permutations(others)))
        turn = golden.call.turn
        self._shares_sums = turn.contract.regathers and turn.algorithm.gathers
        has_owners = self._shares_sums and has_few_orders(golden.call)
        self._starts, self._owners = _owners(golden.call) if has_owners else ([0], [0])

    @property
    def gave_up(self) -> bool:
        """Whether some elements that count as wrong were not tried."""
        return self._proven_wrong >= _ENOUGH_WRONG

    def expected(
        self, dumps: Mapping[int, Array], goldens: Mapping[int, Array]
    ) -> dict[int, Array]:
        """Return each rank's golden, with the dump's values wherever those are legal."""
        expected, first = dict[int, Array](), goldens[min(dumps)]
        # An all-reduce sums once, so ranks that have the same golden must have the same sums.
        alike = [r for r in dumps if self._shares_sums and _equal(goldens[r], first)]
        for group in filter(None, [alike, *([rank] for rank in dumps if rank not in alike)]):
            own = goldens[group[0]].copy()
            votes = sum(mismatched(dumps[rank], own).astype(np.int16) for rank in group)
            undecided, tried = np.asarray(2 * votes > len(group)), list[Array]()
            for rank in group:
                if not any(_equal(dumps[rank], other) for other in tried):
                    tried.append(dumps[rank])
                    self._adopt(rank, dumps[rank], own, undecided)
            expected |= dict.fromkeys(group, own)
        return expected

    def _adopt(self, rank: int, dump: Array, expected: Array, undecided: Array) -> None:
        wrong, width = mismatched(dump, expected) & undecided, dump.shape[1]
        for rows, columns in tiles(wrong):
            if self.gave_up:
                return
            row, column = wrong[rows, columns].nonzero()
            own = (row + rows.start) * width + column + columns.start
            own = own[self._are_legal(rank, own, dump.take(own), expected.take(own))]
            expected.put(own, dump.take(own))
            undecided.put(own, False)

    @np.errstate(all="ignore")
    def _are_legal(self, rank: int, own: Array, dump: Array, golden: Array) -> Array:
        contributions, at = self._terms.at(rank, own)
        terms, residual = contributions.values(at), self._terms.residual(rank, own)
        got, wanted, ranks = as_floats(dump), as_floats(golden), len(terms)
        # Each of two orders is within half an ulp of the exact sum for each addition.
        size = np.abs(terms).sum(axis=0)
        bound = ulp_of_one(dump.dtype) * ((ranks - 1) * size + np.abs(wanted))
        may_overflow = ~np.isfinite(got + wanted) & ~(size < largest(dump.dtype) / 2)
        near = (np.abs(got - wanted) <= bound) | may_overflow
        # Beside an element that no rounding explains, one that is near is so by chance.
        near &= ~np.isin(own // RUN, own[~near] // RUN)
        if not has_few_orders(self._call):
            return np.asarray(near)
        owner = np.take(self._owners, np.searchsorted(self._starts, own, "right") - 1)
        first = owner if self._shares_sums else np.full(len(own), rank)
        terms = np.take_along_axis(terms, (first + np.arange(ranks)[:, None]) % ranks, 0)

        def left_by(orders: Array, pending: Array) -> Array:
            """Return those of some elements that none of the orders gives."""
            while len(orders) and len(pending):
                batch, orders = np.split(orders, [max(_BATCH // len(pending), 1)])
                sums = _sums(terms[:, pending], batch, dump.dtype)
                if residual is not None:
                    sums = rounded(sums + residual[pending], dump.dtype)
                pending = pending[
                    mismatched(sums, np.broadcast_to(got[pending], sums.shape)).all(0)
                ]
            return pending

        rare = left_by(self._orders[:_FIRST_ORDERS], np.flatnonzero(near))
        for part in np.array_split(rare, len(rare) // 512 + 1):
            if not self.gave_up:
                part = left_by(self._orders[_FIRST_ORDERS:], part)
                self._proven_wrong += len(part)
            near[part] = False
        return np.asarray(near)


def _sums(terms: Array, orders: Array, dtype: DType) -> Array:
    """Add the other terms to the first, in each of some orders."""
    total = terms[0]
    for ranks in orders.T:
        total = rounded(contiguous(total + terms[ranks]), dtype)
    return np.asarray(total)


def _owners(call: Call) -> tuple[list[int], list[int]]:
    """Return the flat indices at which an all-reduce's owner changes, and the owners from there."""
    pieces, offset = [], 0
    for turn in call.graph().collectives:
        ownership = Ownership(turn)
        for loop, owner in np.ndindex(ownership.loops, call.ranks):
            start, stop, _ = ownership.piece(Piece(owner, 0), loop)
            pieces += [(offset + start, owner)] * (stop > start)
        offset += int(np.prod(turn.shape))
    pieces.sort()
    return [start for start, _ in pieces], [owner for _, owner in pieces]


def _equal(a: Array, b: Array) -> bool:
    return a.shape == b.shape and not mismatched(a, b).any()
