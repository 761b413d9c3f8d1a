"""Switchwing: one peer at a time; in step s, rank r sends only to r + s."""

from collections.abc import Iterator

from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.algorithms._schedule import Receive, Send, Step, Sum
from mc2emu.algorithms._symmetric import symmetric


def _reduce_scatter(size: int) -> Iterator[Step]:
    for step in range(1, size):
        last = [Sum(tuple(reversed(range(size))), block=0)] if step == size - 1 else []
        yield [Send(step, block=step), Receive(-step, block=0), *last]


def _all_gather(size: int) -> Iterator[Step]:
    for step in range(1, size):
        yield [Send(step, block=0), Receive(-step, block=-step)]


def _all_to_all(size: int) -> Iterator[Step]:
    """HCCL calls this pairwise."""
    for step in range(1, size):
        yield [Send(step, block=step), Receive(-step, block=-step * size)]


SWITCHWING = Algorithm(
    "switchwing",
    reduce_scatter=symmetric(_reduce_scatter),
    all_gather=symmetric(_all_gather),
    all_to_all=symmetric(_all_to_all, blocks="pairs"),
    comm_alg=3,
)
