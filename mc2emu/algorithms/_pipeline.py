"""HCCL's pipeline: a ring between the servers, whose transfers overlap those on each one's mesh.

Each step handles the blocks of one server. If the last server is not full, its ranks share the
rails round-robin, as in `hierarchical`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from mc2emu.algorithms._schedule import Receive, Send, Step, Sum
from mc2emu.algorithms._symmetric import Rotation, Symmetric
from mc2emu.formats._layout import ceil_div


@dataclass(frozen=True)
class Pipeline(Symmetric):
    """The schedules."""

    ranks_per_server: int

    def rotation(self, size: int) -> Rotation | None:
        width = min(self.ranks_per_server, size)
        return None if size % width else Rotation(size, 1, (width,))

    def reduce_scatter(self, rank: int, size: int) -> Iterator[Step]:
        """Add the server's terms to the sums that arrive, and pass them to the server before."""
        server, leaving = self._server(rank, size), list[Send]()
        peers = [*range(rank + 1, server.stop), *range(server.start, rank)]
        stages = self._stages(rank, size, +1)
        for index, blocks in enumerate([*stages[1:], stages[0]]):
            step: list[Send | Receive | Sum] = [*leaving]
            leaving.clear()
            for block in blocks:
                if (holder := self._holder(block, rank, 0, size)) != rank:
                    step.append(Send(holder, block))
                    continue
                earlier = [self._holder(block, rank, +1, size)] if index else []
                step += [Receive(source, block) for source in (*earlier, *peers)]
                step.append(Sum((*earlier, rank, *peers), block))
                leaving.append(Send(self._holder(block, rank, -1, size), block, level=1))
            yield step

    def all_gather(self, rank: int, size: int, way: int = +1) -> Iterator[Step]:
        """Pass each block to the next server, while the local peers read it."""
        peers = [peer for peer in self._server(rank, size) if peer != rank]
        stages = self._stages(rank, size, -way)
        for blocks, arriving in zip(stages, [*stages[1:], range(0)], strict=True):
            step: list[Send | Receive] = []
            for block in blocks:
                if (holder := self._holder(block, rank, 0, size)) != rank:
                    step.append(Receive(holder, block))
                    continue
                step += [Send(peer, block) for peer in peers]
                if arriving:
                    step.append(Send(self._holder(block, rank, way, size), block, level=1))
            own = (block for block in arriving if self._holder(block, rank, 0, size) == rank)
            yield [*step, *(Receive(self._holder(x, rank, -way, size), x) for x in own)]

    def all_reduce(self, rank: int, size: int) -> Iterator[Step]:
        """Run both phases in the same direction."""
        return chain(self.reduce_scatter(rank, size), self.all_gather(rank, size, -1))

    def _server(self, rank: int, size: int, ahead: int = 0) -> range:
        width = self.ranks_per_server
        first = (rank // width + ahead) % ceil_div(size, width) * width
        return range(first, min(first + width, size))

    def _stages(self, rank: int, size: int, way: int) -> list[range]:
        """List each server's blocks, going one way around from the rank's own server."""
        count = ceil_div(size, self.ranks_per_server)
        return [self._server(rank, size, way * ahead) for ahead in range(count)]

    def _holder(self, block: int, rank: int, ahead: int, size: int) -> int:
        """Return the member of a block's rail in the server that is `ahead` of the rank's."""
        server = self._server(rank, size, ahead)
        return server[block % self.ranks_per_server % len(server)]
