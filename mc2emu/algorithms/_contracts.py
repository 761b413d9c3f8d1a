"""The pre- and postcondition of each collective. Other code tests these, never an op's name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

# Maps (rank, ranks, blocks) to the blocks that the rank holds. Its tensor is their concatenation.
Holding: TypeAlias = Callable[[int, int, int], range]


def _every(rank: int, ranks: int, blocks: int) -> range:
    return range(blocks)


def _own(rank: int, ranks: int, blocks: int) -> range:
    return range(rank, rank + 1)


def _from_rank(rank: int, ranks: int, blocks: int) -> range:
    """The all-to-all blocks that a rank sends. Blocks are numbered source * ranks + destination."""
    return range(rank * ranks, (rank + 1) * ranks)


def _for_rank(rank: int, ranks: int, blocks: int) -> range:
    """The all-to-all blocks that a rank receives."""
    return range(rank, blocks, ranks)


@dataclass(frozen=True, eq=False)
class Contract:
    """The blocks that a rank starts and ends with, and what happens to them on the way."""

    name: str
    reduces: bool  # if so, a block ends as the sum over all ranks; if not, it arrives as it was
    starts: Holding
    ends: Holding
    hccl_code: int  # its HcclCMDType
    phases: tuple[Contract, ...] = ()  # run in order if an algorithm has no schedule for this one

    @property
    def scatters(self) -> bool:
        """Whether each rank ends with a part of a sum."""
        return self.reduces and self.ends is not _every

    @property
    def regathers(self) -> bool:
        """Whether each rank ends with all of a sum, so that finished sums travel."""
        return self.reduces and self.ends is _every

    def holdings(self, rank: int, ranks: int, blocks: int | None = None) -> tuple[range, range]:
        """Return the blocks that a rank starts with, and those that it ends with."""
        blocks = blocks or self.block_count(ranks)
        return self.starts(rank, ranks, blocks), self.ends(rank, ranks, blocks)

    def block_count(self, ranks: int) -> int:
        """Count the blocks. Unless they are summed, each starts on one rank, in rank order."""
        return ranks if self.reduces else ranks * len(self.starts(0, ranks, 0))

    def growth(self, ranks: int) -> float:
        """Return the size of a rank's result over that of its input, for equal blocks."""
        starts, ends = self.holdings(0, ranks)
        return len(ends) / len(starts)


REDUCE_SCATTER = Contract("reduce_scatter", True, _every, _own, 7)
ALL_GATHER = Contract("all_gather", False, _own, _every, 6)
ALL_REDUCE = Contract("all_reduce", True, _every, _every, 2, phases=(REDUCE_SCATTER, ALL_GATHER))
ALL_TO_ALL = Contract("all_to_all", False, _from_rank, _for_rank, 10)

CONTRACTS = {each.name: each for each in (REDUCE_SCATTER, ALL_REDUCE, ALL_GATHER, ALL_TO_ALL)}
