"""Oneshot: each rank sends its whole tensor to every peer, and sums starting from its own."""

from collections.abc import Iterator

from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.algorithms._schedule import Receive, Send, Step, Sum
from mc2emu.algorithms._symmetric import symmetric


def _all_reduce(size: int) -> Iterator[Step]:
    peers = range(1, size)
    yield [
        *(Send(to=peer, block=0) for peer in peers),
        *(Receive(source=peer, block=0) for peer in peers),
        Sum((0, *peers), block=0),
    ]


ONESHOT = Algorithm(
    "oneshot",
    all_reduce=symmetric(_all_reduce, blocks="fixed"),
    blocks=1,
    gathers=False,
    reorderable=True,
)
