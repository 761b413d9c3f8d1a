"""Fullmesh: one step, to all peers at once."""

from collections.abc import Iterator

from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.algorithms._schedule import Receive, Send, Step, Sum


def peers_of(rank: int, size: int) -> list[int]:
    """List the other ranks, from the next one up."""
    return [(rank + distance) % size for distance in range(1, size)]


def _reduce_scatter(rank: int, size: int) -> Iterator[Step]:
    peers = peers_of(rank, size)
    yield [
        *(Send(to=peer, block=peer) for peer in peers),
        *(Receive(source=peer, block=rank) for peer in peers),
        Sum((rank, *peers), block=rank),
    ]


def _all_gather(rank: int, size: int) -> Iterator[Step]:
    peers = peers_of(rank, size)
    yield [
        *(Send(to=peer, block=rank) for peer in peers),
        *(Receive(source=peer, block=peer) for peer in peers),
    ]


def _all_to_all(rank: int, size: int) -> Iterator[Step]:
    peers = peers_of(rank, size)
    yield [
        *(Send(to=peer, block=rank * size + peer) for peer in peers),
        *(Receive(source=peer, block=peer * size + rank) for peer in peers),
    ]


FULLMESH = Algorithm(
    "fullmesh",
    reduce_scatter=_reduce_scatter,
    all_gather=_all_gather,
    all_to_all=_all_to_all,
    reorderable=True,
    comm_alg=1,
)
