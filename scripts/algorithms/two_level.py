"""A two-level all-reduce, which keeps most of the traffic inside each server.

mc2emu run all_reduce --algorithm scripts/algorithms/two_level.py:two_level:ranks_per_server=4
"""

from collections.abc import Iterator

from mc2emu.algorithms import Algorithm, Receive, Send, Step, Sum


def two_level(ranks_per_server: int = 4) -> Algorithm:
    """Reduce-scatter within servers and then across them, and all-gather the way back."""

    def all_reduce(rank: int, size: int) -> Iterator[Step]:
        if ranks_per_server < 1 or size % ranks_per_server:
            raise ValueError(f"ranks_per_server={ranks_per_server} does not divide {size} ranks")

        def rail(member: int) -> range:
            """The ranks in the same slot of every server, and so the blocks that they own."""
            return range(member % ranks_per_server, size, ranks_per_server)

        first = rank - rank % ranks_per_server
        near = [peer for peer in range(first, first + ranks_per_server) if peer != rank]
        far = [peer for peer in rail(rank) if peer != rank]

        yield [
            *(Send(peer, block) for peer in near for block in rail(peer)),
            *(Receive(peer, block) for peer in near for block in rail(rank)),
            *(Sum((rank, *near), block) for block in rail(rank)),
        ]
        yield [
            *(Send(peer, peer) for peer in far),
            *(Receive(peer, rank) for peer in far),
            Sum((rank, *far), rank),
        ]
        yield [*(Send(peer, rank) for peer in far), *(Receive(peer, peer) for peer in far)]
        yield [
            *(Send(peer, block) for peer in near for block in rail(rank)),
            *(Receive(peer, block) for peer in near for block in rail(peer)),
        ]

    return Algorithm(f"two_level({ranks_per_server})", all_reduce=all_reduce)
