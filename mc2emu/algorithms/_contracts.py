"""The pre- and postcondition of each collective. Other code tests these, never an op's name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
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
    block_axes: int = 1  # there are ranks ** block_axes blocks
    root: int | None = None
    from_root: bool = False  # whether only the root starts with blocks, or else only it ends so

    @property
    def scatters(self) -> bool:
        """Whether each rank ends with a part of a sum."""
        return self.reduces and self.ends is not _every

    @property
    def regathers(self) -> bool:
        """Whether ranks end with all of a sum, so that finished sums travel."""
        return self.reduces and self.ends is _every

    @property
    def keeps_shape(self) -> bool:
        """Whether a result has the input's shape, so that the blocks may be cut anywhere."""
        return self.starts is self.ends

    @property
    def moves_rows(self) -> bool:
        """Whether a block is some rows of axis 0, whose number its first holder decides."""
        return not (self.reduces or self.keeps_shape)

    @property
    def has_algorithms(self) -> bool:
        """Whether its schedule depends on the algorithm."""
        return self.root is None or self.reduces

    def holdings(self, rank: int, ranks: int, blocks: int | None = None) -> tuple[range, range]:
        """Return the blocks that a rank starts with, and those that it ends with."""
        blocks = blocks or ranks**self.block_axes
        starts, ends = self.starts(rank, ranks, blocks), self.ends(rank, ranks, blocks)
        if self.root in (None, rank):
            return starts, ends
        return (range(0), ends) if self.from_root else (starts, range(0))

    def growth(self, ranks: int) -> float:
        """Return the size of the largest result over that of the largest input."""
        starts, ends = self.holdings(self.root or 0, ranks)
        return len(ends) / len(starts)


@cache
def with_root(contract: Contract, root: int) -> Contract:
    """Return a contract that has a root, with that rank as the root."""
    return contract if root == contract.root else replace(contract, root=root)


REDUCE_SCATTER = Contract("reduce_scatter", True, _every, _own, 7)
ALL_GATHER = Contract("all_gather", False, _own, _every, 6)
ALL_REDUCE = Contract("all_reduce", True, _every, _every, 2, phases=(REDUCE_SCATTER, ALL_GATHER))
ALL_TO_ALL = Contract("all_to_all", False, _from_rank, _for_rank, 10, block_axes=2)
BROADCAST = Contract("broadcast", False, _every, _every, 1, root=0, from_root=True)
REDUCE = Contract("reduce", True, _every, _every, 3, root=0)
GATHER = Contract("gather", False, _own, _every, 11, root=0)
SCATTER = Contract("scatter", False, _every, _own, 12, root=0, from_root=True)
SEND = Contract("send", False, _every, _every, 4, block_axes=0, root=0, from_root=True)
# Those for which an Algorithm has a schedule, and all.
SCHEDULED = {each.name: each for each in (REDUCE_SCATTER, ALL_REDUCE, ALL_GATHER, ALL_TO_ALL)}
CONTRACTS = SCHEDULED | {each.name: each for each in (BROADCAST, REDUCE, GATHER, SCATTER, SEND)}
