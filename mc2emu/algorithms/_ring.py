"""Ring: in each of N - 1 steps, every rank passes one block to the next rank."""

from collections.abc import Iterator, Sequence
from functools import partial

from mc2emu.algorithms._algorithm import Algorithm, Slicing
from mc2emu.algorithms._schedule import Receive, Send, Step, Sum
from mc2emu.algorithms._symmetric import symmetric


def _reduce_scatter(ways: Sequence[int], size: int) -> Iterator[Step]:
    for step in range(1, size):
        actions: list[Send | Receive | Sum] = []
        for lane, way in enumerate(ways):
            arriving = -way * (step + 1)
            actions += [
                Send(way, -way * step, lane),
                Receive(-way, arriving, lane),
                Sum((-way, 0), arriving, lane),
            ]
        yield actions


def _all_gather(ways: Sequence[int], size: int) -> Iterator[Step]:
    for step in range(1, size):
        actions: list[Send | Receive] = []
        for lane, way in enumerate(ways):
            actions += [Send(way, -way * (step - 1), lane), Receive(-way, -way * step, lane)]
        yield actions


RING = Algorithm(
    "ring",
    reduce_scatter=symmetric(partial(_reduce_scatter, [+1])),
    all_gather=symmetric(partial(_all_gather, [+1])),
    slices=Slicing("rounded"),
)
# The front half of each block goes clockwise, and the back half counterclockwise.
DOUBLERING = Algorithm(
    "doublering",
    reduce_scatter=symmetric(partial(_reduce_scatter, [+1, -1])),
    all_gather=symmetric(partial(_all_gather, [+1, -1])),
    lanes=2,  # the NPU's DOUBLE_RING_FACTOR
    comm_alg=2,
)
