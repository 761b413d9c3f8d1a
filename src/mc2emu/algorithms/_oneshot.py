"""Oneshot: everyone sends everything to everyone, and sums it starting from its own."""

from collections.abc import Iterator

from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.algorithms._fullmesh import peers_of
from mc2emu.algorithms._schedule import Receive, Send, Step, Sum


def _all_reduce(rank: int, size: int) -> Iterator[Step]:
    peers = peers_of(rank, size)
    yield [
        *(Send(to=peer, block=0) for peer in peers),
        *(Receive(source=peer, block=0) for peer in peers),
        Sum((rank, *peers), block=0),
    ]


ONESHOT = Algorithm("oneshot", all_reduce=_all_reduce, blocks=1, gathers=False, reorderable=True)
