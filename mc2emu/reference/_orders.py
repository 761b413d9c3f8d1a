"""The order in which each algorithm adds the contributions to a block."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias, cast

from mc2emu.algorithms._msccl import is_msccl, read_msccl

_PHASED = "reduce_scatter", "all_reduce", "all_gather"
_OFFERED = {
    "fullmesh": (*_PHASED, "all_to_all"),
    "doublering": _PHASED,
    "switchwing": (*_PHASED, "all_to_all"),
    "oneshot": ("all_reduce",),
    "halvingdoubling": _PHASED,
    "hierarchical": _PHASED,
    "ring": _PHASED,
    "nhr": _PHASED,
    "doubling": ("all_reduce",),
    "pipeline": _PHASED,
    "nhr_oneshot": ("all_reduce",),
}
_UNCUT = "oneshot", "doubling", "nhr_oneshot"  # these send whole tensors
_EACH_RANK_SUMS = "oneshot", "doubling"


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
    def ops(self) -> tuple[str, ...]: ...

    @property
    def lanes(self) -> int: ...

    @property
    def gathers(self) -> bool: ...

    @property
    def reorderable(self) -> bool: ...

    @property
    def slices(self) -> tuple[str, tuple[int, ...], int] | None:
        """HCCL's cut: its top rule, the widths below that, and a server's lanes (0 if uncut)."""

    @property
    def for_servers(self) -> Callable[[int], OwnAlgorithm] | None: ...

    def check(self, op: str, size: int) -> Orders: ...


AlgorithmSpec: TypeAlias = str | os.PathLike[str] | OwnAlgorithm | None


class _SentLeaf(int):
    sent = True


class _SumNode(NamedTuple):
    terms: Sequence[int | Tree]
    sent: bool = False
    level: int = 0


def _sent(term: int | Tree, level: int) -> int | Tree:
    return _SentLeaf(term) if isinstance(term, int) else _SumNode(term.terms, True, level)


def _order(name: str, terms: Sequence[int | Tree], owner: int, lane: int, level: int) -> int | Tree:
    """Return the tree by which an algorithm sums `terms` on the rank that holds `terms[owner]`."""
    if len(terms) == 1:
        return terms[0]
    if name == "halvingdoubling":
        return _halved(terms, owner, level)
    own, others = terms[owner], [*terms[owner + 1 :], *terms[:owner]]
    if name in ("nhr", "nhr_oneshot"):
        return _by_neighbours([own, *others] if name == "nhr" else terms, level)
    if name == "doubling":
        return _doubled(terms, owner, level)
    if name in ("ring", "doublering"):
        total, *stops = [*(others[::-1] if lane and name == "doublering" else others), own]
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
        kept, sent = (held[:half], held[half:]) if place < half else (held[half:], held[:half])
        held = [_SumNode([a, _sent(b, level)]) for a, b in zip(kept, sent, strict=True)]
        place %= half
    return held[0]


def _by_neighbours(terms: Sequence[int | Tree], level: int) -> int | Tree:
    """Add neighbours round by round, each pair where its first term is."""
    while len(terms) > 1:
        pairs = zip(terms[::2], terms[1::2], strict=False)
        terms = [*(_SumNode([a, _sent(b, level)]) for a, b in pairs), *terms[len(terms) // 2 * 2 :]]
    return terms[0]


def _doubled(terms: Sequence[int | Tree], owner: int, level: int) -> int | Tree:
    """Fold the last terms onto the first until a power of two is left, then add neighbours."""
    count = 2 ** int(math.log2(len(terms)))
    held = [*terms[:count]]
    for index, extra in enumerate(terms[count:]):
        held[index] = _SumNode([held[index], _sent(extra, level)])
    return _by_neighbours([held[index ^ owner % count] for index in range(count)], level)


def _pipelined(owner: int, size: int, width: int) -> int | Tree:
    """Visit the servers downwards, ending at the owner's. Each adds its ranks to what arrives."""
    servers, home = _groups(range(size), width), owner // width
    terms: list[int | Tree] = []
    for ranks in [*servers[home:], *servers[:home]][::-1]:
        place = owner % width % len(ranks)
        peers = [*ranks[place + 1 :], *ranks[:place]]
        terms = [*(_sent(x, 1) for x in terms), ranks[place], *(_sent(x, 0) for x in peers)]
        terms = [_SumNode(terms)] if terms[1:] else terms
    return terms[0]


def _groups(terms: Sequence[int | Tree], width: int) -> list[Sequence[int | Tree]]:
    return [terms[first : first + width] for first in range(0, len(terms), width)]


class _BuiltinOrders(NamedTuple):
    """A built-in algorithm, defined by its orders of summation. A flat one has a single level."""

    name: str
    levels: tuple[str, ...]  # the algorithm of each, from a server's on
    widths: tuple[int, ...] = ()  # how many each level but the last joins
    between_first: bool = False
    for_servers: Callable[[int], OwnAlgorithm] | None = None

    @property
    def ops(self) -> tuple[str, ...]:
        return ("all_reduce",) if set(self.levels) & set(_UNCUT) else _OFFERED[self.name]

    @property
    def lanes(self) -> int:
        return 2 if "doublering" in self.levels else 1

    @property
    def gathers(self) -> bool:
        return not set(self.levels) & set(_EACH_RANK_SUMS)

    @property
    def reorderable(self) -> bool:
        return self.name in ("fullmesh", "oneshot")

    @property
    def slices(self) -> tuple[str, tuple[int, ...], int] | None:
        *lower, top = self.levels
        if top == "pipeline":
            return "floor", (), 1
        is_hccls = top in ("ring", "nhr", "doubling", "nhr_oneshot")
        if not is_hccls or self.between_first or "doublering" in lower[1:]:
            return None
        rule = "permuted" if top == "nhr" else "rounded"
        return rule, self.widths, 0 if lower[:1] == ["doubling"] else self.lanes

    def check(self, op: str, size: int) -> Orders:
        if op not in self.ops:
            raise ValueError(f"algorithm {self.name} offers {', '.join(self.ops)}, not {op}")
        if self.widths and size > (width := self.widths[0]):
            if size % width and (self.between_first or self.levels[0] == "doubling"):
                raise ValueError(f"this algorithm needs full servers, of {width} ranks")
            doubles = self.levels[0].endswith("doubling") and not self.between_first
            if doubles and (uneven := [x for x in (width, size % width) if x & x - 1]):
                raise ValueError(
                    f"within={self.levels[0]} needs a power of two of ranks in each server, "
                    f"got {uneven[0]}"
                )
        blocks = range(math.prod(self.widths) if self.levels[-1] in _UNCUT else size)
        lanes = range(self.lanes)
        sums = [
            {(b, lane): self._sum(b, lane, rank, size) for b in blocks for lane in lanes}
            for rank in range(1 if self.gathers else size)
        ]
        if op == "reduce_scatter":
            return [{(b, lane): sums[0][b, lane] for lane in lanes} for b in blocks]
        return sums * size if self.gathers else sums

    def _sum(self, block: int, lane: int, rank: int, size: int) -> int | Tree:
        """Return the sum that `rank` gets for a piece."""
        if size == 1:
            return _SumNode([0])
        if self.name == "pipeline":
            return _pipelined(block, size, self.widths[0])
        if not self.between_first:
            return self._upwards(0, range(size), block, lane, rank)
        width = min(self.widths[0], size)
        rails = (range(rail, size, width) for rail in range(width))
        sums = [self._upwards(1, rail, block // width, lane, 0) for rail in rails]
        return _order(self.levels[0], sums, block % width, lane, 0)

    def _upwards(
        self, level: int, terms: Sequence[int | Tree], block: int, lane: int, rank: int
    ) -> int | Tree:
        """Sum at one level and at all above it. `block` and `rank` count in this level's terms."""
        name = self.levels[level]
        owner = rank if name in _EACH_RANK_SUMS else block
        if level == len(self.widths):
            return _order(name, terms, owner, lane, level)
        width = self.widths[level]
        sums = [_order(name, x, owner % width % len(x), lane, level) for x in _groups(terms, width)]
        return self._upwards(level + 1, sums, block // width, lane, rank // width)


def reference_algorithm(algorithm: AlgorithmSpec) -> OwnAlgorithm:
    """Return the built-in algorithm of that name, or a user's or an MSCCL file's as it is."""
    if is_msccl(algorithm):
        return read_msccl(algorithm)
    if algorithm is None:
        return reference_algorithm("fullmesh")
    if not isinstance(algorithm, str):
        return cast(OwnAlgorithm, algorithm)
    name, *parameters = algorithm.lower().split(":")
    if name in ("hierarchical", "pipeline"):
        return _in_servers(name, parameters)
    if name not in _OFFERED or parameters:
        raise ValueError(f"algorithm must be one of {', '.join(_OFFERED)}, got {algorithm!r}")
    return _BuiltinOrders(name, (name,))


def _in_servers(name: str, parameters: Sequence[str], width: int | None = None) -> _BuiltinOrders:
    lower, count = "fullmesh|doublering|switchwing|ring|nhr", r"0*[1-9]\d*"
    turned = "first=between" in parameters
    top = lower if turned else f"{lower}|halvingdoubling|doubling|nhr_oneshot"
    allowed = {"ranks_per_server": f"{count}|auto"}
    if name == "hierarchical":
        allowed |= {
            "within": f"{lower}|halvingdoubling" + "|doubling" * (not turned),
            "between": lower if any(x.startswith("across=") for x in parameters) else top,
            "first": "within|between",
            "servers_per_supernode": count,
            "across": top,
        }
    chosen = {"ranks_per_server": "auto" if name == "pipeline" else "8"}
    for text in parameters:
        key, _, value = text.partition("=")
        if key not in allowed or not re.fullmatch(allowed[key], value):
            choices = ", ".join(f"{key}={x}".replace(count, "N") for key, x in allowed.items())
            raise ValueError(f"{name} takes {choices}; got {text!r}")
        chosen[key] = value
    if ("across" in chosen) != ("servers_per_supernode" in chosen):
        raise ValueError(
            "servers_per_supernode and across make a third level; give both or neither"
        )
    is_open = width is None and chosen["ranks_per_server"] == "auto"
    widths = [width or (8 if is_open else int(chosen["ranks_per_server"]))]
    levels = [chosen.get("within", "fullmesh"), chosen.get("between", "fullmesh")]
    if "across" in chosen:
        widths.append(int(chosen["servers_per_supernode"]))
        levels.append(chosen["across"])
    return _BuiltinOrders(
        name,
        (name,) if name == "pipeline" else tuple(levels),
        tuple(widths),
        turned,
        partial(_in_servers, name, parameters) if is_open else None,
    )


def deterministic_order(size: int, ascending: bool, server_ranks: int | None = None) -> Tree:
    """Return the order that all blocks share: ascending ranks, or else the halving tree.

    With `server_ranks` there is a tree for each server, and one of their sums.
    """
    ranks: list[int | Tree] = list(range(size))
    if ascending or size == 1:
        return _SumNode(ranks)
    width = server_ranks or size
    return cast(Tree, _halving([_halving(ranks[i : i + width]) for i in range(0, size, width)]))


def ruled_order(name: str, size: int, owner: int, server_ranks: int | None) -> Tree:
    """Return the order that a machine's rule names, for the block of `owner`."""

    def tree(terms: list[int | Tree], own: int) -> int | Tree:
        count = len(terms)
        if name == "neighbours":
            first = 2 ** math.ceil(math.log2(count) - 1) if count > 1 else 0
            return _SumNode([tree(terms[:first], 0), tree(terms[first:], 0)]) if first else terms[0]
        if name == "descending":
            return _halving([terms[(own - k) % count] for k in range(count)])
        if count < 3:
            return _halving(terms)
        home = min(own, count - 2)
        slots = {(home + k) % (count - 1): terms[(own - k) % count] for k in range(1, count - 1)}
        slots[home] = _SumNode([terms[own], terms[(own + 1) % count]])
        return _halving([slots[at] for at in sorted(slots)])

    if server_ranks is None:
        return cast(Tree, tree([*range(size)], owner)) if size > 1 else _SumNode([0])
    return cast(Tree, tree([tree([*x], 0) for x in _groups(range(size), server_ranks)], 0))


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
