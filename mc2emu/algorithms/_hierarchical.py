"""Two levels: one algorithm within each server, and another between servers.

The ranks with the same local index in every server form a rail. Each server first reduces the
blocks that a rail owns onto its own member of that rail. The rail then reduces them across servers.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from mc2emu.algorithms._algorithm import Algorithm, traced
from mc2emu.algorithms._contracts import CONTRACTS, REDUCE_SCATTER
from mc2emu.algorithms._schedule import (
    Receive,
    ScheduleError,
    ScheduleFunction,
    Send,
    Step,
    Sum,
    renumbered,
)
from mc2emu.algorithms._symmetric import Layered

_WITHIN, _BETWEEN = 0, 1


@dataclass(frozen=True)
class TwoLevels(Layered):
    """The schedules. If the last server is not full, its ranks share the rails round-robin."""

    ranks_per_server: int
    within: Algorithm
    between: Algorithm

    @property
    def lanes(self) -> int:
        """The larger lane count. The other level maps its lanes onto these round-robin."""
        return max(self.within.lanes, self.between.lanes)

    def layers(self) -> tuple[int, Iterable[ScheduleFunction]]:
        levels = self.within, self.between
        parts = [
            self.between.all_reduce,
            *(x for y in levels for x in (y.reduce_scatter, y.all_gather)),
        ]
        return self.ranks_per_server, filter(None, parts)

    def reduce_scatter(self, rank: int, size: int) -> Iterator[Step]:
        """Reduce-scatter within servers, and then between them."""
        op = "reduce_scatter"
        return chain(self._in_server(op, rank, size), self._on_rails(op, rank, size))

    def all_gather(self, rank: int, size: int) -> Iterator[Step]:
        """All-gather between servers, and then within them."""
        op = "all_gather"
        return chain(self._on_rails(op, rank, size), self._in_server(op, rank, size))

    def all_reduce(self, rank: int, size: int) -> Iterator[Step]:
        """Reduce-scatter within servers, all-reduce between them, and all-gather within them."""
        # The level's own all_reduce fits only if it has a block per rank and an all-gather phase.
        fits = self.between.blocks is None and self.between.gathers
        yield from self._in_server("reduce_scatter", rank, size)
        for op in ["all_reduce"] if fits else ["reduce_scatter", "all_gather"]:
            yield from self._on_rails(op, rank, size)
        yield from self._in_server("all_gather", rank, size)

    def _server(self, rank: int, size: int) -> range:
        first = rank - rank % self.ranks_per_server
        return range(first, min(first + self.ranks_per_server, size))

    def _in_server(self, op: str, rank: int, size: int) -> Iterator[Step]:
        server = self._server(rank, size)
        if len(server) > 1:
            if CONTRACTS[op].reduces:
                _check_owner_adds_last(self.within, len(server))
            blocks: list[list[int]] = [[] for _ in server]
            for block in range(size):
                blocks[block % self.ranks_per_server % len(server)].append(block)
            yield from self._run_among(self.within, op, rank, server, blocks, _WITHIN)

    def _on_rails(self, op: str, rank: int, size: int) -> Iterator[Step]:
        width, own = self.ranks_per_server, self._server(rank, size)
        servers = [self._server(first, size) for first in range(0, size, width)]
        schedules = []
        for rail in range(own.index(rank), width, len(own)) if len(servers) > 1 else ():
            members = [server[rail % len(server)] for server in servers]
            blocks = [server[rail : rail + 1] for server in servers]
            schedules.append(self._run_among(self.between, op, rank, members, blocks, _BETWEEN))
        for steps in zip_longest(*schedules, fillvalue=()):
            yield list(chain(*steps))

    def _run_among(
        self,
        algorithm: Algorithm,
        op: str,
        rank: int,
        members: Sequence[int],
        blocks: Sequence[Sequence[int]],
        level: int,
    ) -> Iterator[Step]:
        """Run an algorithm among some ranks, with its block b standing for all of `blocks[b]`."""
        # Check the level by itself first, as only valid ranks, blocks and lanes can be renumbered.
        traced(algorithm, CONTRACTS[op], len(members), None)

        def translated(action: Send | Receive | Sum) -> Iterable[Send | Receive | Sum]:
            lanes = range(action.lane, self.lanes, algorithm.lanes)
            pieces = [(block, lane) for block in blocks[action.block] for lane in lanes]
            if isinstance(action, Send):
                return (Send(members[action.to], *piece, level + action.level) for piece in pieces)
            if isinstance(action, Receive):
                return (Receive(members[action.source], *piece) for piece in pieces)
            terms = renumbered(action.terms, members)
            return (Sum(terms, *piece) for piece in pieces)

        for step in algorithm.schedule(op, members.index(rank), len(members)):
            yield list(chain.from_iterable(map(translated, step)))


def _check_owner_adds_last(within: Algorithm, size: int) -> None:
    """Raise unless each rank computes its own block's sum, which the next level then adds to."""
    for values in traced(within, REDUCE_SCATTER, size, None).results:
        for value in values:
            if not value.terms:
                raise ScheduleError(
                    "within must make a block's last addition on the rank that owns it, but on "
                    f"{size} ranks {within.name} adds {value.piece} on another rank"
                )
