"""NHR, HCCL's nonuniform hierarchical ring: ceil(log2 N) steps, on any number of ranks.

Each block is summed up a binomial tree that is rooted at its owner, and comes down the same tree.
"""

from collections.abc import Iterator

from mc2emu.algorithms._algorithm import Algorithm, Slicing
from mc2emu.algorithms._schedule import Receive, Send, Step, Sum
from mc2emu.algorithms._symmetric import symmetric


def _rounds(size: int) -> list[tuple[int, range]]:
    """List each distance, with the places in a tree that have a child so far after them."""
    distances = (1 << bit for bit in range((size - 1).bit_length()))
    return [(d, range(0, size - d, 2 * d)) for d in distances]


def _reduce_scatter(size: int) -> Iterator[Step]:
    for d, parents in _rounds(size):
        yield [
            *(Send(-d, -place - d) for place in parents),
            *(Receive(d, -place) for place in parents),
            *(Sum((0, d), -place) for place in parents),
        ]


def _all_gather(size: int) -> Iterator[Step]:
    for d, parents in reversed(_rounds(size)):
        yield [
            *(Send(d, -place) for place in parents),
            *(Receive(-d, -place - d) for place in parents),
        ]


def _one_tree(rank: int, size: int) -> Iterator[Step]:
    """Sum the whole tensor up rank 0's tree, and broadcast it."""
    children = [rank + d for d, parents in _rounds(size) if rank in parents]
    parent = rank & rank - 1
    for child in children:
        yield [Receive(child, 0), Sum((rank, child), 0)]
    if rank:
        yield [Send(parent, 0)]
        yield [Receive(parent, 0)]
    for child in reversed(children):
        yield [Send(child, 0)]


NHR = Algorithm(
    "nhr",
    reduce_scatter=symmetric(_reduce_scatter),
    all_gather=symmetric(_all_gather),
    slices=Slicing("permuted"),
)
NHR_ONESHOT = Algorithm("nhr_oneshot", all_reduce=_one_tree, blocks=1, slices=Slicing("rounded"))
