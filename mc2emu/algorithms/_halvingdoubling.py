"""Recursive halving and doubling: log2(N) steps, each with one partner.

The exchanges need a power of two of ranks. With r ranks more than that, each of the first r odd
ranks first sends its contribution to the even rank before it, which then acts for the pair.
"""

from collections.abc import Iterator
from itertools import chain

from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.algorithms._schedule import Receive, Send, Step, Sum
from mc2emu.algorithms._symmetric import Hypercube


def _pair_count(size: int) -> int:
    return size - (1 << size.bit_length() - 1)


def _exchanges(rank: int, size: int) -> list[tuple[int, range, range]]:
    """List a rank's partners, farthest first, as (partner, own blocks, partner's blocks)."""
    pairs = _pair_count(size)
    if rank < 2 * pairs and rank % 2:
        return []

    def rank_at(place: int) -> int:
        return place + min(place, pairs)

    def half(place: int, length: int) -> range:
        first = place - place % length
        return range(rank_at(first), rank_at(first + length))

    place = max(rank // 2, rank - pairs)
    distances = [1 << bit for bit in reversed(range(size.bit_length() - 1))]
    return [(rank_at(place ^ d), half(place, d), half(place ^ d, d)) for d in distances]


def _in_pair(rank: int, size: int, sender: int, blocks: range | list[int]) -> Iterator[Step]:
    """Yield the step in which the even (0) or odd (1) rank of each pair sends to the other."""
    if rank < 2 * _pair_count(size):
        action = Send if rank % 2 == sender else Receive
        yield [action(rank ^ 1, block) for block in blocks]


def _halve(rank: int, size: int) -> Iterator[Step]:
    for step in _in_pair(rank, size, 1, range(size)):
        sums = [] if rank % 2 else [Sum((rank, rank + 1), block) for block in range(size)]
        yield [*step, *sums]
    for partner, own, theirs in _exchanges(rank, size):
        yield [
            *(Send(partner, block) for block in theirs),
            *(Receive(partner, block) for block in own),
            *(Sum((rank, partner), block) for block in own),
        ]


def _double(rank: int, size: int) -> Iterator[Step]:
    for partner, own, theirs in reversed(_exchanges(rank, size)):
        yield [
            *(Send(partner, block) for block in own),
            *(Receive(partner, block) for block in theirs),
        ]


def _reduce_scatter(rank: int, size: int) -> Iterator[Step]:
    return chain(_halve(rank, size), _in_pair(rank, size, 0, [rank | 1]))


def _all_gather(rank: int, size: int) -> Iterator[Step]:
    yield from _in_pair(rank, size, 1, [rank | 1])
    yield from _double(rank, size)
    yield from _in_pair(rank, size, 0, [block for block in range(size) if block != rank | 1])


def _all_reduce(rank: int, size: int) -> Iterator[Step]:
    """Run both phases, without sending a paired odd rank its block in between."""
    return chain(_halve(rank, size), _double(rank, size), _in_pair(rank, size, 0, range(size)))


HALVINGDOUBLING = Algorithm(
    "halvingdoubling",
    reduce_scatter=Hypercube(_reduce_scatter),
    all_gather=Hypercube(_all_gather),
    all_reduce=Hypercube(_all_reduce),
)
