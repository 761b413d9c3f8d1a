"""Schedules that are the same on every rank up to a rotation, and so are written for rank 0."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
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

    With a `width`, a number is a server and a place within it, and each wraps around by itself.
    """

    size: int
    digits: int
    width: int = 1

    def rank(self, rank: Any, by: Any) -> Any:
        """Return the rank that is to `by` as `rank` is to rank 0."""
        if (width := self.width) == 1:
            return (rank + by) % self.size
        return (rank // width + by // width) * width % self.size + (rank + by) % width

    def back(self, by: int) -> int:
        """Return what undoes a rotation."""
        return -(by // self.width) * self.width % self.size + -by % self.width

    def block(self, block: Any, by: Any) -> Any:
        """Return the block that rank `by` uses where rank 0 uses `block`."""
        if self.digits == 2:
            return self.rank(block // self.size, by) * self.size + self.rank(block, by)
        return self.rank(block, by) if self.digits else block + 0 * by

    def mask(self, ranks: int, by: int) -> int:
        """Rotate a bit mask of ranks."""
        every, places = (1 << self.size) - 1, by % self.width
        if places:
            wrapped = every // ((1 << self.width) - 1) * ((1 << places) - 1)
            ranks = (ranks << places & every & ~wrapped) | (ranks >> self.width - places & wrapped)
        shifted = ranks << (by - places) % self.size
        return (shifted | shifted >> self.size) & every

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


@dataclass(frozen=True)
class _Symmetric:
    steps: Callable[[int], Iterable[Step]]
    digits: int

    def __call__(self, rank: int, size: int) -> Iterator[Step]:
        rotation = Rotation(size, self.digits)
        for step in checked_steps(self.steps(size)):
            yield [rotation.action(x, rank) for x in step] if isinstance(step, Iterable) else step


class Layered(ABC):
    """Its methods are schedules that run other schedules within and between servers."""

    @abstractmethod
    def layers(self) -> tuple[int, Iterable[ScheduleFunction]]:
        """Return the ranks of a server, and the schedules that it runs."""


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
    return _Symmetric(steps, _DIGITS[blocks])


def rotation_of(
    phases: Sequence[ScheduleFunction], size: int, blocks: int, owned: bool
) -> Rotation | None:
    """Return the rotation from rank 0's steps to any rank's, or None if all must be checked.

    `owned` is whether ranks start or end with different blocks, which must then rotate.
    """
    if len(phases) == 1 and isinstance(owner := getattr(phases[0], "__self__", None), Layered):
        width, parts = owner.layers()
        rotates = all(isinstance(each, _Symmetric) and each.digits == 1 for each in parts)
        fills = blocks == size > width and not size % width
        return Rotation(size, 1, width) if rotates and fills else None
    kinds = {each.digits if isinstance(each, _Symmetric) else None for each in phases}
    if len(kinds) != 1 or (digits := kinds.pop()) is None or size == 1:
        return None
    fits = blocks == size**digits if digits else not owned
    return Rotation(size, digits) if fits else None
