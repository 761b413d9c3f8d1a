"""Schedules that are the same on every rank up to a rotation, and so are written for rank 0."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from mc2emu.algorithms._schedule import (
    Receive,
    ScheduleFunction,
    Send,
    Step,
    Sum,
    Terms,
    checked_steps,
)

# A block's number, written in base `size`, has this many digits that are ranks.
_DIGITS = {"fixed": 0, "ranks": 1, "pairs": 2}


class Rotation(NamedTuple):
    """Adds to every rank's number, modulo the size. Ranks and blocks may be arrays.

    `strides` cut a number into fields, each of which wraps around by itself. With (8,) they are a
    place in a server of 8, and the server. With (2, 4, ...) they are bits, so it is an XOR.
    """

    size: int
    digits: int
    strides: tuple[int, ...] = ()

    def rank(self, rank: Any, by: Any) -> Any:
        """Return the rank that is to `by` as `rank` is to rank 0."""
        if not self.strides:
            return (rank + by) % self.size
        total, low = 0, 1
        for high in *self.strides, self.size:
            total, low = total + (rank // low + by // low) * low % high, high
        return total

    def back(self, by: int) -> int:
        """Return what undoes a rotation."""
        return sum(-(by // low) * low % high for low, high in self._spans())

    def block(self, block: Any, by: Any) -> Any:
        """Return the block that rank `by` uses where rank 0 uses `block`."""
        if self.digits == 2:
            return self.rank(block // self.size, by) * self.size + self.rank(block, by)
        return self.rank(block, by) if self.digits else block + 0 * by

    def mask(self, ranks: int, by: int) -> int:
        """Rotate a bit mask of ranks."""
        every = (1 << self.size) - 1
        for low, high in self._spans():
            if shift := by // low * low % high:
                wrapped = every // ((1 << high) - 1) * ((1 << shift) - 1)
                ranks = (ranks << shift & every & ~wrapped) | (ranks >> high - shift & wrapped)
        return ranks

    def terms(self, terms: int | Terms, by: int) -> Any:
        """Rotate the terms of a sum."""
        if isinstance(terms, (tuple, list, range)):
            return tuple(self.terms(term, by) for term in terms)
        return self.rank(terms, by)

    def action(self, action: Any, by: int) -> Any:
        """Rotate an action. A malformed one is returned as it is, for the checker to report."""
        try:
            match action:
                case Send(to, block, lane, level):
                    return Send(self.rank(to, by), self.block(block, by), lane, level)
                case Receive(source, block, lane):
                    return Receive(self.rank(source, by), self.block(block, by), lane)
                case Sum(terms, block, lane):
                    return Sum(self.terms(terms, by), self.block(block, by), lane)
        except TypeError:
            pass
        return action

    def _spans(self) -> Iterable[tuple[int, int]]:
        return pairwise((1, *self.strides, self.size))


class Symmetric(ABC):
    """A schedule, or an object whose methods are schedules, that knows its own symmetry."""

    @abstractmethod
    def rotation(self, size: int) -> Rotation | None:
        """Return the rotation from rank 0's steps to any rank's, if this size has one."""


@dataclass(frozen=True)
class _Cyclic(Symmetric):
    steps: Callable[[int], Iterable[Step]]
    digits: int

    def rotation(self, size: int) -> Rotation:
        return Rotation(size, self.digits)

    def __call__(self, rank: int, size: int) -> Iterator[Step]:
        rotation = self.rotation(size)
        for step in checked_steps(self.steps(size)):
            yield [rotation.action(x, rank) for x in step] if isinstance(step, Iterable) else step


@dataclass(frozen=True)
class Hypercube(Symmetric):
    """A schedule that, on a power of two of ranks, is rank 0's with each number XOR the rank."""

    steps: ScheduleFunction
    digits: int = 1

    def rotation(self, size: int) -> Rotation | None:
        strides = tuple(1 << bit for bit in range(1, size.bit_length() - 1))
        return Rotation(size, self.digits, strides) if size.bit_count() == 1 else None

    def __call__(self, rank: int, size: int) -> Iterable[Step]:
        return self.steps(rank, size)


def symmetric(steps: Callable[[int], Iterable[Step]], blocks: str = "ranks") -> ScheduleFunction:
    """Make every rank's schedule from rank 0's, which is then checked and lowered only once.

    Rank r runs `steps(size)` with r added to every rank and block, modulo the size, so -1 is the
    previous rank. For an all-to-all, pass `blocks="pairs"`: r is added to a block's source and to
    its destination. For an all-reduce with its own number of blocks, pass `blocks="fixed"`: block
    numbers do not change.

    >>> shift = symmetric(lambda size: [[Send(1, 0), Receive(-1, -1)]])
    >>> list(shift(2, 4))
    [[Send(to=3, block=2, lane=0, level=0), Receive(source=1, block=1, lane=0)]]
    """
    if not callable(steps):
        raise TypeError(f"steps must be a function of the size, got {steps!r}")
    if not isinstance(blocks, str) or blocks not in _DIGITS:
        raise ValueError(f"blocks must be one of {', '.join(_DIGITS)}, got {blocks!r}")
    return _Cyclic(steps, _DIGITS[blocks])


def rotation_of(
    phases: Sequence[ScheduleFunction], size: int, blocks: int, owned: bool
) -> Rotation | None:
    """Return the rotation from rank 0's steps to any rank's, or None if all must be checked.

    `owned` is whether ranks start or end with different blocks, which must then rotate.
    """
    owners = (getattr(each, "__self__", each) for each in phases)
    first, *others = {x.rotation(size) if isinstance(x, Symmetric) else None for x in owners}
    if first is None or others:
        return None
    return first if (blocks == size**first.digits if first.digits else not owned) else None
