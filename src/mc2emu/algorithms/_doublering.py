"""Doublering: the front half of each block goes clockwise, and the back half the other way."""

from collections.abc import Iterator

from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.algorithms._schedule import Receive, Send, Step, Sum

# The direction of each lane. Their number is the NPU's DOUBLE_RING_FACTOR.
_WAYS = (+1, -1)


def _reduce_scatter(rank: int, size: int) -> Iterator[Step]:
    for step in range(1, size):
        actions: list[Send | Receive | Sum] = []
        for lane, way in enumerate(_WAYS):
            source, arriving = (rank - way) % size, (rank - way * (step + 1)) % size
            actions += [
                Send((rank + way) % size, (rank - way * step) % size, lane),
                Receive(source, arriving, lane),
                Sum((source, rank), arriving, lane),
            ]
        yield actions


def _all_gather(rank: int, size: int) -> Iterator[Step]:
    for step in range(1, size):
        actions: list[Send | Receive] = []
        for lane, way in enumerate(_WAYS):
            actions += [
                Send((rank + way) % size, (rank - way * (step - 1)) % size, lane),
                Receive((rank - way) % size, (rank - way * step) % size, lane),
            ]
        yield actions


DOUBLERING = Algorithm(
    "doublering",
    reduce_scatter=_reduce_scatter,
    all_gather=_all_gather,
    lanes=len(_WAYS),
    comm_alg=2,
)
