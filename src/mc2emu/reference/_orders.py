"""The order in which each algorithm adds the contributions to a block."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

_PHASED = "reduce_scatter", "all_reduce", "all_gather"
_OFFERED = {
    "fullmesh": (*_PHASED, "all_to_all"),
    "doublering": _PHASED,
    "switchwing": (*_PHASED, "all_to_all"),
    "oneshot": ("all_reduce",),
}


class Tree(Protocol):
    """A sum of ranks' contributions and earlier sums, from left to right."""

    @property
    def terms(self) -> Sequence[int | Tree]: ...

    @property
    def sent(self) -> bool: ...


# For each rank, the sum that it ends with for each (block, lane).
Orders: TypeAlias = Sequence[Mapping[tuple[int, int], int | Tree]]


class OwnAlgorithm(Protocol):
    """What the reference needs of a user's Algorithm: the sums that the checker saw."""

    @property
    def lanes(self) -> int: ...

    @property
    def gathers(self) -> bool: ...

    @property
    def reorderable(self) -> bool: ...

    def check(self, op: str, size: int) -> Orders: ...


class _StatedSum(NamedTuple):
    terms: Sequence[int | Tree]
    sent: bool = False


class _Stated(NamedTuple):
    """A built-in algorithm, by the orders that define it."""

    name: str

    @property
    def lanes(self) -> int:
        return 2 if self.name == "doublering" else 1

    @property
    def gathers(self) -> bool:
        return self.name != "oneshot"

    @property
    def reorderable(self) -> bool:
        return self.name in ("fullmesh", "oneshot")

    def check(self, op: str, size: int) -> Orders:
        def walk(first: int, way: int) -> list[int]:
            return [(first + way * step) % size for step in range(size)]

        if op not in _OFFERED[self.name]:
            offered = ", ".join(_OFFERED[self.name])
            raise ValueError(f"algorithm {self.name} offers {offered}, not {op}")
        if self.name == "oneshot":
            return [{(0, 0): _StatedSum(walk(rank, +1))} for rank in range(size)]

        blocks: list[dict[tuple[int, int], int | Tree]] = []
        for b in range(size):
            if self.name == "fullmesh":
                blocks.append({(b, 0): _StatedSum(walk(b, +1))})
            elif self.name == "switchwing":
                blocks.append({(b, 0): _StatedSum(walk(b - 1, -1))})
            else:
                blocks.append({(b, 0): _ring(walk(b + 1, +1)), (b, 1): _ring(walk(b - 1, -1))})
        if op == "reduce_scatter":
            return blocks
        return [{piece: tree for block in blocks for piece, tree in block.items()}] * size


def _ring(ranks: list[int]) -> Tree:
    total = _StatedSum(ranks[:2])
    for rank in ranks[2:]:
        total = _StatedSum([_StatedSum(total.terms, sent=True), rank])
    return total


def stated(algorithm: str | OwnAlgorithm | None) -> OwnAlgorithm:
    """Return the built-in algorithm of that name, or a user's as it is."""
    if algorithm is None:
        return _Stated("fullmesh")
    if not isinstance(algorithm, str):
        return algorithm
    if algorithm.lower() not in _OFFERED:
        raise ValueError(f"algorithm must be one of {', '.join(_OFFERED)}, got {algorithm!r}")
    return _Stated(algorithm.lower())


def deterministic_order(size: int, ascending: bool) -> Tree:
    """Return the one order for every block: rank by rank, or else the halving tree."""
    slots: list[int | Tree] = list(range(size))
    if ascending:
        return _StatedSum(slots)
    half = 1
    while 2 * half <= size:
        half *= 2
    for i in range(size - half):
        slots[i] = _StatedSum([slots[i], slots[half + i]])
    while half := half // 2:
        for i in range(half):
            slots[i] = _StatedSum([slots[i], slots[half + i]])
    return _StatedSum([0]) if isinstance(slots[0], int) else slots[0]
