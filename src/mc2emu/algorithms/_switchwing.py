"""Switchwing: one peer at a time; in step s, rank r sends to r + s alone."""

from collections.abc import Iterator

from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.algorithms._schedule import Receive, Send, Step, Sum


def _partners(rank: int, size: int) -> list[tuple[int, int]]:
    return [((rank + step) % size, (rank - step) % size) for step in range(1, size)]


def _reduce_scatter(rank: int, size: int) -> Iterator[Step]:
    partners = _partners(rank, size)
    terms = (*(source for _, source in partners), rank)
    for step, (to, source) in enumerate(partners, 1):
        last = [Sum(terms, block=rank)] if step == size - 1 else []
        yield [Send(to, block=to), Receive(source, block=rank), *last]


def _all_gather(rank: int, size: int) -> Iterator[Step]:
    for to, source in _partners(rank, size):
        yield [Send(to, block=rank), Receive(source, block=source)]


def _all_to_all(rank: int, size: int) -> Iterator[Step]:
    """HCCL calls this pairwise."""
    for to, source in _partners(rank, size):
        yield [Send(to, block=rank * size + to), Receive(source, block=source * size + rank)]


SWITCHWING = Algorithm(
    "switchwing",
    reduce_scatter=_reduce_scatter,
    all_gather=_all_gather,
    all_to_all=_all_to_all,
    comm_alg=3,
)
