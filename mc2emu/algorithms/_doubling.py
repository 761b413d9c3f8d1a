"""Recursive doubling: ranks swap and add whole tensors with partners 1, 2, 4, ... ranks away.

The ranks beyond the largest power of two first add into ranks 0, 1, ..., and get their results.
"""

from collections.abc import Iterator

from mc2emu.algorithms._algorithm import Algorithm, Slicing
from mc2emu.algorithms._schedule import Receive, Send, Step, Sum
from mc2emu.algorithms._symmetric import Hypercube


def _all_reduce(rank: int, size: int) -> Iterator[Step]:
    bits = size.bit_length() - 1
    twin = rank ^ 1 << bits
    if twin < rank:
        yield [Send(twin, 0)]
        yield [Receive(twin, 0)]
        return
    if twin < size:
        yield [Receive(twin, 0), Sum((rank, twin), 0)]
    for partner in (rank ^ 1 << bit for bit in range(bits)):
        yield [Send(partner, 0), Receive(partner, 0), Sum((rank, partner), 0)]
    if twin < size:
        yield [Send(twin, 0)]


DOUBLING = Algorithm(
    "doubling",
    all_reduce=Hypercube(_all_reduce, digits=0),
    blocks=1,
    gathers=False,
    slices=Slicing("rounded"),
)
