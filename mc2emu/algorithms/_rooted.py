"""The schedule of the collectives that have a root."""

from collections.abc import Iterator
from itertools import product

from mc2emu.algorithms._contracts import Contract
from mc2emu.algorithms._schedule import Receive, Send, Step


def rooted_steps(contract: Contract, lanes: int, rank: int, size: int) -> Iterator[Step]:
    """Move each rank's block between it and the root. A reduce has reduce-scattered before.

    If all ranks end with all blocks, they then all-gather, as in HCCL's broadcast.
    """
    root, blocks = contract.root or 0, size**contract.block_axes
    others = [other for other in range(size) if other != root]
    links = product(others if rank == root else [rank], range(lanes))
    action = Send if (rank == root) == contract.from_root else Receive
    yield [action(other if rank == root else root, other % blocks, lane) for other, lane in links]
    if contract.from_root and contract.keeps_shape and blocks > 1:
        sources = [] if rank == root else [peer for peer in range(size) if peer != rank]
        yield [
            *(Send(peer, rank) for peer in others if peer != rank),
            *(Receive(peer, peer) for peer in sources),
        ]
