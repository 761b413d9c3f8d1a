"""Fullmesh: one step, to all peers at once."""

from collections.abc import Iterator

from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.algorithms._schedule import Receive, Send, Step, Sum
from mc2emu.algorithms._symmetric import symmetric


def _reduce_scatter(size: int) -> Iterator[Step]:
    peers = range(1, size)
    yield [
        *(Send(to=peer, block=peer) for peer in peers),
        *(Receive(source=peer, block=0) for peer in peers),
        Sum((0, *peers), block=0),
    ]


def _all_gather(size: int) -> Iterator[Step]:
    peers = range(1, size)
    yield [
        *(Send(to=peer, block=0) for peer in peers),
        *(Receive(source=peer, block=peer) for peer in peers),
    ]


def _all_to_all(size: int) -> Iterator[Step]:
    peers = range(1, size)
    yield [
        *(Send(to=peer, block=peer) for peer in peers),
        *(Receive(source=peer, block=peer * size) for peer in peers),
    ]


FULLMESH = Algorithm(
    "fullmesh",
    reduce_scatter=symmetric(_reduce_scatter),
    all_gather=symmetric(_all_gather),
    all_to_all=symmetric(_all_to_all, blocks="pairs"),
    reorderable=True,
    comm_alg=1,
)
