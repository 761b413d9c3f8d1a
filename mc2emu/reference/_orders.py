"""The order in which each algorithm adds the contributions to a block."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias, cast

_PHASED = "reduce_scatter", "all_reduce", "all_gather"
_OFFERED = {
    "fullmesh": (*_PHASED, "all_to_all"),
    "doublering": _PHASED,
    "switchwing": (*_PHASED, "all_to_all"),
    "oneshot": ("all_reduce",),
    "halvingdoubling": _PHASED,
    "hierarchical": _PHASED,
}


class Tree(Protocol):
    """A sum of ranks' contributions and earlier sums, from left to right."""

    @property
    def terms(self) -> Sequence[int | Tree]: ...

    @property
    def sent(self) -> bool: ...

    @property
    def level(self) -> int: ...


# For each rank, the sum that it ends with for each (block, lane).
Orders: TypeAlias = Sequence[Mapping[tuple[int, int], int | Tree]]


class OwnAlgorithm(Protocol):
    """The part of a user's Algorithm that the reference uses: the sums that the checker found."""

    @property
    def lanes(self) -> int: ...

    @property
    def gathers(self) -> bool: ...

    @property
    def reorderable(self) -> bool: ...

    def check(self, op: str, size: int) -> Orders: ...


class _SumNode(NamedTuple):
    terms: Sequence[int | Tree]
    sent: bool = False
    level: int = 0


def _sent(term: int | Tree, level: int) -> int | Tree:
    return term if isinstance(term, int) else _SumNode(term.terms, True, level)


def _order(name: str, terms: Sequence[int | Tree], owner: int, lane: int, level: int) -> int | Tree:
    """Return the tree by which an algorithm sums `terms` on the rank that holds `terms[owner]`."""
    if len(terms) == 1:
        return terms[0]
    if name == "halvingdoubling":
        return _halved(terms, owner, level)
    own, others = terms[owner], [*terms[owner + 1 :], *terms[:owner]]
    if name == "doublering":
        total, *stops = [*(others[::-1] if lane else others), own]
        for term in stops:
            total = _SumNode([_sent(total, level), term])
        return total
    arrived = [_sent(term, level) for term in others]
    return _SumNode([*arrived[::-1], own] if name == "switchwing" else [own, *arrived])


def _halved(terms: Sequence[int | Tree], owner: int, level: int) -> int | Tree:
    """Pair off the first ranks until a power of two is left, then fold onto the owner's half."""
    pairs = len(terms) - 2 ** int(math.log2(len(terms)))
    held: list[int | Tree] = [
        *(_SumNode([terms[2 * i], _sent(terms[2 * i + 1], level)]) for i in range(pairs)),
        *terms[2 * pairs :],
    ]
    place = owner // 2 if owner < 2 * pairs else owner - pairs
    while half := len(held) // 2:
        kept, given = (held[:half], held[half:]) if place < half else (held[half:], held[:half])
        held = [_SumNode([a, _sent(b, level)]) for a, b in zip(kept, given, strict=True)]
        place %= half
    return held[0]


class _BuiltinOrders(NamedTuple):
    """A built-in algorithm, defined by its orders of summation.

    A flat algorithm is treated as a single server.
    """

    name: str
    within: str
    between: str = "fullmesh"
    ranks_per_server: int | None = None

    @property
    def lanes(self) -> int:
        return 2 if "doublering" in (self.within, self.between) else 1

    @property
    def gathers(self) -> bool:
        return self.name != "oneshot"

    @property
    def reorderable(self) -> bool:
        return self.name in ("fullmesh", "oneshot")

    def check(self, op: str, size: int) -> Orders:
        if op not in _OFFERED[self.name]:
            offered = ", ".join(_OFFERED[self.name])
            raise ValueError(f"algorithm {self.name} offers {offered}, not {op}")
        if self.name == "oneshot":
            return [{(0, 0): self._sum(rank, 0, size)} for rank in range(size)]
        lanes = range(self.lanes)
        blocks = [{(b, lane): self._sum(b, lane, size) for lane in lanes} for b in range(size)]
        if op == "reduce_scatter":
            return blocks
        return [{piece: tree for block in blocks for piece, tree in block.items()}] * size

    def _sum(self, owner: int, lane: int, size: int) -> int | Tree:
        if size == 1:
            return _SumNode([0])
        width = self.ranks_per_server or size
        servers = [range(size)[first : first + width] for first in range(0, size, width)]
        sums = [
            _order(self.within, ranks, owner % width % len(ranks), lane, 0) for ranks in servers
        ]
        return _order(self.between, sums, owner // width, lane, 1)


def is_offered(algorithm: str, op: str) -> bool:
    """Tell whether the built-in algorithm of that name implements a collective."""
    return op in _OFFERED[algorithm.partition(":")[0]]


def reference_algorithm(algorithm: str | OwnAlgorithm | None) -> OwnAlgorithm:
    """Return the built-in algorithm of that name, or a user's as it is."""
    if algorithm is None:
        return reference_algorithm("fullmesh")
    if not isinstance(algorithm, str):
        return algorithm
    name, *parameters = algorithm.lower().split(":")
    if name == "hierarchical":
        return _two_levels(parameters)
    if name not in _OFFERED or parameters:
        raise ValueError(f"algorithm must be one of {', '.join(_OFFERED)}, got {algorithm!r}")
    return _BuiltinOrders(name, within=name)


def _two_levels(parameters: Sequence[str]) -> _BuiltinOrders:
    level = "fullmesh|doublering|switchwing"
    pattern = rf"ranks_per_server=0*[1-9]\d*|within=({level})|between=({level}|halvingdoubling)"
    given = {"ranks_per_server": "8", "within": "fullmesh", "between": "fullmesh"}
    for text in parameters:
        if not re.fullmatch(pattern, text):
            raise ValueError(
                f"hierarchical takes ranks_per_server=N, within={level} and "
                f"between={level}|halvingdoubling; got {text!r}"
            )
        key, value = text.split("=")
        given[key] = value
    width = int(given["ranks_per_server"])
    return _BuiltinOrders("hierarchical", given["within"], given["between"], width)


def deterministic_order(size: int, ascending: bool, server_ranks: int | None = None) -> Tree:
    """Return the order that all blocks share: ascending ranks, or else the halving tree.

    With `server_ranks` there is a tree for each server, and one of their sums.
    """
    ranks: list[int | Tree] = list(range(size))
    if ascending or size == 1:
        return _SumNode(ranks)
    width = server_ranks or size
    return cast(Tree, _halving([_halving(ranks[i : i + width]) for i in range(0, size, width)]))


def _halving(slots: list[int | Tree]) -> int | Tree:
    size = len(slots)
    half = 1
    while 2 * half <= size:
        half *= 2
    for i in range(size - half):
        slots[i] = _SumNode([slots[i], slots[half + i]])
    while half := half // 2:
        for i in range(half):
            slots[i] = _SumNode([slots[i], slots[half + i]])
    return slots[0]
