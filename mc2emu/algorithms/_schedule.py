"""The actions that a schedule is written in: Send, Receive and Sum.

A tensor is cut into blocks, and each block into lanes; one lane of one block is a piece. A rank
holds one value of each piece, at first its own contribution. A schedule is one rank's steps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

Terms: TypeAlias = tuple["int | Terms", ...]


@dataclass(frozen=True, slots=True)
class Send:
    """Send this rank's value of a piece, as it is when the step begins.

    A partial sum that this rank has made travels in the `partial_format` of the `level`.
    """

    to: int
    block: int
    lane: int = 0
    level: int = 0


@dataclass(frozen=True, slots=True)
class Receive:
    """Receive a piece from `source`.

    A finished piece (a complete sum, or data that is not reduced) becomes this rank's value.
    Anything else is kept until a Sum names `source` as a term.
    """

    source: int
    block: int
    lane: int = 0


@dataclass(frozen=True, slots=True)
class Sum:
    """Add terms from left to right, and make the sum this rank's value of the piece.

    A term is this rank's number, for its value so far; another rank's number, for what was received
    from that rank; or a tuple of terms, which are added first.
    """

    terms: Terms
    block: int
    lane: int = 0


# A step's transfers run together. Its sums follow in order, once all transfers are complete.
Step: TypeAlias = Iterable[Send | Receive | Sum]
# Called with (rank, size).
ScheduleFunction: TypeAlias = Callable[[int, int], Iterable[Step]]


def checked_steps(steps: Iterable[Step]) -> Iterable[Step]:
    """Return what a user's schedule function returned, or raise if it is not iterable."""
    if not isinstance(steps, Iterable):
        raise ScheduleError(f"a schedule function must yield or return its steps, got {steps!r}")
    return steps


def renumbered(terms: Terms, ranks: Sequence[int]) -> Terms:
    """Replace each rank r in the terms with `ranks[r]`."""
    return tuple(renumbered(t, ranks) if isinstance(t, Iterable) else ranks[t] for t in terms)


class SentRank(int):
    """In a SumTree, a rank whose contribution crossed a link before it was added."""

    __slots__ = ()
    sent = True


class SumTree(NamedTuple):
    """How a sum is computed: its terms in order, each a rank's contribution or an earlier sum."""

    terms: tuple[int | SumTree, ...]
    sent: bool = False  # whether it crossed a link before it was used
    level: int = 0  # at which the rank that computed it sent it


class ScheduleError(ValueError):
    """A collective's or an attention schedule is malformed, deadlocks or gives a wrong result."""
