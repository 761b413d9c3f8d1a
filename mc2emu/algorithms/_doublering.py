"""Doublering: the front half of each block goes clockwise, and the back half counterclockwise."""

from collections.abc import Iterator

from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.algorithms._schedule import Receive, Send, Step, Sum
from mc2emu.algorithms._symmetric import symmetric

# The direction of each lane. The number of lanes is the NPU's DOUBLE_RING_FACTOR.
_DIRECTIONS = (+1, -1)


def _reduce_scatter(size: int) -> Iterator[Step]:
    for step in range(1, size):
        actions: list[Send | Receive | Sum] = []
        for lane, way in enumerate(_DIRECTIONS):
            arriving = -way * (step + 1)
            actions += [
                Send(way, -way * step, lane),
                Receive(-way, arriving, lane),
                Sum((-way, 0), arriving, lane),
            ]
        yield actions


def _all_gather(size: int) -> Iterator[Step]:
    for step in range(1, size):
        actions: list[Send | Receive] = []
        for lane, way in enumerate(_DIRECTIONS):
            actions += [Send(way, -way * (step - 1), lane), Receive(-way, -way * step, lane)]
        yield actions


DOUBLERING = Algorithm(
    "doublering",
    reduce_scatter=symmetric(_reduce_scatter),
    all_gather=symmetric(_all_gather),
    lanes=len(_DIRECTIONS),
    comm_alg=2,
)
