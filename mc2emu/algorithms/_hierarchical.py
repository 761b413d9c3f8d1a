"""Two levels: one algorithm within each server, and another between servers.

The ranks with the same local index in every server form a rail. Each server first reduces the
blocks that a rail owns onto its own member of that rail. The rail then reduces them across servers.
The algorithm between servers may have two levels itself.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from mc2emu.algorithms._algorithm import Algorithm, Slicing, symmetry, traced
from mc2emu.algorithms._contracts import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER, Contract
from mc2emu.algorithms._ring import DOUBLERING
from mc2emu.algorithms._schedule import Receive, ScheduleError, Send, Step, Sum, renumbered
from mc2emu.algorithms._symmetric import Rotation, Symmetric

_WITHIN, _BETWEEN = 0, 1


@dataclass(frozen=True)
class TwoLevels(Symmetric):
    """The schedules. If the last server is not full, its ranks share the rails round-robin.

    If `within` has only an all-reduce, or `between` comes first, every rail carries all blocks.
    """

    ranks_per_server: int
    within: Algorithm
    between: Algorithm
    between_first: bool = False

    def algorithm(self, name: str) -> Algorithm:
        """Return the algorithm with these levels."""
        within, between, width = self.within, self.between, self.ranks_per_server
        phased = within.reduce_scatter and between.reduce_scatter
        slices, lanes = None, within.lanes if within.reduce_scatter else 0
        if between.slices and not self.between_first and (lanes < 2 or within is DOUBLERING):
            slices = Slicing(between.slices.rule, (width, *between.slices.widths), lanes)
        return Algorithm(
            name,
            reduce_scatter=self.reduce_scatter if phased else None,
            all_gather=self.all_gather if phased else None,
            all_reduce=self.all_reduce,
            lanes=self.lanes,
            blocks=self._fixed_blocks,
            gathers=bool(phased) or (within.gathers and between.gathers),
            slices=slices if between.lanes == 1 else None,
        )

    @property
    def lanes(self) -> int:
        """The larger lane count. The other level maps its lanes onto these round-robin."""
        return max(self.within.lanes, self.between.lanes)

    def rotation(self, size: int) -> Rotation | None:
        width, strides = min(self.ranks_per_server, size), set[int]()
        if size % width or self._fixed_blocks:
            return None
        for level, ranks, stride in (self.within, width, 1), (self.between, size // width, width):
            phases = [REDUCE_SCATTER, ALL_GATHER] if level.reduce_scatter else []
            found, *others = {symmetry(level, x, ranks) for x in (*phases, *_all_reduce_of(level))}
            if found is None or others:
                return None
            strides |= {stride * own for own in (1, *found.strides)}
        return Rotation(size, 1, tuple(sorted(strides - {1, size})))

    def reduce_scatter(self, rank: int, size: int) -> Iterator[Step]:
        """Reduce-scatter at the first level, and then at the other."""
        levels = [run(REDUCE_SCATTER, rank, size) for run in (self._in_server, self._on_rails)]
        return chain(*(reversed(levels) if self.between_first else levels))

    def all_gather(self, rank: int, size: int) -> Iterator[Step]:
        """All-gather in the reverse order."""
        levels = [run(ALL_GATHER, rank, size) for run in (self._in_server, self._on_rails)]
        return chain(*(levels if self.between_first else reversed(levels)))

    def all_reduce(self, rank: int, size: int) -> Iterator[Step]:
        """Sum at the first level, all-reduce at the other, and gather what the first scattered."""
        levels = [(self.within, self._in_server), (self.between, self._on_rails)]
        (first, outer), (second, inner) = reversed(levels) if self.between_first else levels
        yield from outer(REDUCE_SCATTER if first.reduce_scatter else ALL_REDUCE, rank, size)
        for contract in _all_reduce_of(second):
            yield from inner(contract, rank, size)
        if first.reduce_scatter:
            yield from outer(ALL_GATHER, rank, size)

    @property
    def _fixed_blocks(self) -> int | None:
        blocks = None if self.between.reduce_scatter else self.between.blocks
        return blocks and blocks * self.ranks_per_server

    def _server(self, rank: int, size: int) -> range:
        first = rank - rank % self.ranks_per_server
        return range(first, min(first + self.ranks_per_server, size))

    def _in_server(self, contract: Contract, rank: int, size: int) -> Iterator[Step]:
        server, width = self._server(rank, size), self.ranks_per_server
        if len(server) == 1:
            return
        if contract.reduces and size > width and not self.between_first:
            _check_owner_adds_last(self.within, "within", contract, len(server))
        blocks: list[list[int]] = [[] for _ in (server if self.within.reduce_scatter else [0])]
        for block in server if self.between_first else range(self._fixed_blocks or size):
            blocks[block % width % len(blocks)].append(block)
        yield from self._run_among(self.within, contract, rank, server, blocks, _WITHIN)

    def _on_rails(self, contract: Contract, rank: int, size: int) -> Iterator[Step]:
        width, own = self.ranks_per_server, self._server(rank, size)
        if size <= width:
            return
        servers = [self._server(first, size) for first in range(0, size, width)]
        every = range(self._fixed_blocks or size)
        shares = [every[first : first + width] for first in every[::width]]
        carries_all = self.between_first or not self.within.reduce_scatter
        if carries_all and size % width:
            cause = "first=between" if self.between_first else f"within={self.within.name}"
            raise ScheduleError(
                f"{cause} needs full servers, but the last has {size % width} ranks"
            )
        if contract.reduces and self.between_first:
            _check_owner_adds_last(self.between, "between", contract, len(servers))
        schedules = []
        for rail in range(own.index(rank), width, len(own)):
            members = [server[rail % len(server)] for server in servers]
            blocks = shares if carries_all else [share[rail : rail + 1] for share in shares]
            steps = self._run_among(self.between, contract, rank, members, blocks, _BETWEEN)
            schedules.append(steps)
        for together in zip_longest(*schedules, fillvalue=()):
            yield list(chain(*together))

    def _run_among(
        self,
        algorithm: Algorithm,
        contract: Contract,
        rank: int,
        members: Sequence[int],
        blocks: Sequence[Sequence[int]],
        level: int,
    ) -> Iterator[Step]:
        """Run an algorithm among some ranks, with its block b standing for all of `blocks[b]`."""
        # Check the level by itself first, as only valid ranks, blocks and lanes can be renumbered.
        traced(algorithm, contract, len(members), None)

        def translated(action: Send | Receive | Sum) -> Iterable[Send | Receive | Sum]:
            lanes = range(action.lane, self.lanes, algorithm.lanes)
            pieces = [(block, lane) for block in blocks[action.block] for lane in lanes]
            if isinstance(action, Send):
                return (Send(members[action.to], *piece, level + action.level) for piece in pieces)
            if isinstance(action, Receive):
                return (Receive(members[action.source], *piece) for piece in pieces)
            terms = renumbered(action.terms, members)
            return (Sum(terms, *piece) for piece in pieces)

        for step in algorithm.schedule(contract.name, members.index(rank), len(members)):
            yield list(chain.from_iterable(map(translated, step)))


def _all_reduce_of(level: Algorithm) -> list[Contract]:
    """Use a level's phases, unless its own all_reduce has a block per rank and an all-gather."""
    fits = not level.reduce_scatter or (level.blocks is None and level.gathers)
    return [ALL_REDUCE] if fits else [REDUCE_SCATTER, ALL_GATHER]


def _check_owner_adds_last(level: Algorithm, role: str, contract: Contract, size: int) -> None:
    """Raise unless each rank computes the sums that it ends with, which the next level adds to."""
    for values in traced(level, contract, size, None).results:
        for value in values:
            if not value.terms:
                raise ScheduleError(
                    f"{role} must make a block's last addition on the rank that owns it, but on "
                    f"{size} ranks {level.name} adds {value.piece} on another rank"
                )
