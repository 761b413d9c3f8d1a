"""Which rank sends which token where. Every rank computes all of it from all ranks' expert ids.

A pair is a token and one of its slots. The router's slots come first, then one for each shared
expert. A place is an expert on a rank, numbered rank * (experts on a routed rank) + local expert.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mc2emu._arguments import check_bool, whole_number
from mc2emu.formats._dtypes import Array, as_array
from mc2emu.formats._format import Encoding, Format


class ExpertLayer(NamedTuple):
    """Where the experts are. The first `shared_ranks` ranks hold only shared ones."""

    ranks: int
    experts: int
    shared_experts: int
    shared_ranks: int
    zero_experts: int
    copy_experts: int
    server_ranks: int  # 0 without the hierarchy
    spread_shared: bool

    @property
    def local(self) -> int:
        """The number of experts on each rank that holds routed experts."""
        return self.experts // (self.ranks - self.shared_ranks)

    @property
    def ids(self) -> int:
        """How many expert ids there are: the routed, the zero, and the copy experts."""
        return self.experts + self.zero_experts + self.copy_experts

    def local_on(self, rank: int) -> int:
        """Count a rank's experts."""
        return 1 if rank < self.shared_ranks else self.local

    def places(self, rank: int, ids: Array) -> Array:
        """Return the place of each of a rank's pairs, or -1. An unused slot has the id -1."""
        routed = np.where(
            (ids >= 0) & (ids < self.experts), ids + self.shared_ranks * self.local, -1
        )
        active = (ids >= 0).any(axis=1, keepdims=True)
        shared = np.where(active, self._shared_holders(rank, len(ids)) * self.local, -1)
        return np.hstack([routed, shared]).astype(np.int32)

    def _shared_holders(self, rank: int, tokens: int) -> Array:
        holders, count = self.shared_ranks, self.shared_experts
        if self.spread_shared and rank >= holders > 0:
            ends = (np.arange(1, tokens + 1) + rank * tokens // holders) * holders
            return (-(-ends // max(tokens, 1)) - 1 - rank)[:, None]
        copies = holders // count if count else 1
        return np.tile(np.arange(count) * copies + rank % copies, (tokens, 1))


def expert_layer(ranks: int, options: Mapping[str, Any]) -> ExpertLayer:
    """Check the options that place the experts, and return the layer."""

    def count(name: str, default: int = 0) -> int:
        return whole_number(options.get(name, default), name, 0, 1 << 20)

    experts = whole_number(options.get("experts"), "experts", 1, 1 << 20)
    holders = count("shared_ranks")
    shared, server = count("shared_experts", min(holders, 1)), count("server_ranks")
    spread = check_bool(options.get("spread_shared", False), "spread_shared")
    if holders >= ranks or experts % (ranks - holders):
        others = f" ({ranks} minus shared_ranks={holders})" if holders else ""
        raise ValueError(
            f"{ranks - holders} ranks{others} cannot share {experts} experts equally; experts must "
            "be a multiple of the number of ranks that hold them"
        )
    if (holders or shared) and not (holders and shared and holders % shared == 0):
        raise ValueError(
            "shared_ranks must be a positive multiple of shared_experts, or both must be 0; got "
            f"shared_ranks={holders} and shared_experts={shared}"
        )
    if spread and shared > 1:
        raise ValueError(f"spread_shared needs shared_experts=1, got {shared}")
    if server and ranks % server:
        raise ValueError(f"server_ranks is {server}, which does not divide {ranks} ranks")
    specials = count("zero_experts"), count("copy_experts")
    if server and (holders or specials[1]):
        raise ValueError(
            "with server_ranks (the hierarchy), shared_ranks and copy_experts must be 0; got "
            f"{holders} and {specials[1]}"
        )
    return ExpertLayer(ranks, experts, shared, holders, *specials, server, spread)


def check_id_table(shape: tuple[int, ...], dtype: Encoding, whose: str = "") -> None:
    """Raise unless a tensor of this shape and type can be expert_ids."""
    if isinstance(dtype, Format) or dtype.kind not in "iu" or len(shape) != 2 or not shape[1]:
        raise ValueError(
            f"{whose}expert_ids must be integers of shape (tokens, top_k), got {dtype} "
            f"of shape {shape}"
        )


def checked_ids(
    table: ArrayLike, limit: int, active: Array | None = None, whose: str = ""
) -> Array:
    """Check expert ids, and set inactive ones to -1. On the NPU, bad ids are undefined."""
    ids = as_array(table)
    check_id_table(ids.shape, ids.dtype, whose)
    active = np.ones(ids.shape, bool) if active is None else active
    for token, slot in np.argwhere(active & ((ids < 0) | (ids >= limit)))[:1].tolist():
        raise ValueError(
            f"{whose}expert_ids[{token}, {slot}] is {ids[token, slot]}, outside 0 to {limit - 1}"
        )
    used = np.where(active, ids.astype(np.int64), -1)
    ordered = np.sort(used, axis=1)
    repeats = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
    for token, slot in np.argwhere(repeats)[:1].tolist():
        raise ValueError(f"{whose}expert_ids[{token}] repeats expert {ordered[token, slot]}")
    return used


def ordinals_of(places: Array) -> Array:
    """For each of a rank's pairs, count the earlier pairs with the same place; 0 if unused."""
    numbers = numbered_within(places.ravel() + 1).reshape(places.shape)
    return np.where(places >= 0, numbers, 0).astype(np.int32)


def numbered_within(groups: Array, by: Array | None = None) -> Array:
    """Number the items of each group from 0, in order or by a key. Group ids must be >= 0."""
    return _numbered(groups, _ascending(groups) if by is None else np.lexsort((by, groups)))


def _numbered(groups: Array, order: Array) -> Array:
    """Number the items of each group from 0, given an `order` that sorts them by group."""
    sizes, numbers = np.bincount(groups), np.empty(len(groups), np.int64)
    numbers[order] = np.arange(len(groups)) - (sizes.cumsum() - sizes).repeat(sizes)
    return numbers


def _ascending(keys: Array) -> Array:
    """Sort stably. NumPy has a radix sort for keys of up to 16 bits."""
    return keys.astype(np.min_scalar_type(keys.max(initial=0))).argsort(kind="stable")


class Pairs:
    """All pairs that are sent, sorted by (source rank, token, slot), with an array per field."""

    def __init__(self, layer: ExpertLayer, places: Sequence[Array]) -> None:
        self.layer, every = layer, np.concatenate(places)
        tokens = [len(own) for own in places]
        self._where = np.flatnonzero(every >= 0)
        numbers = self._where // every.shape[1]
        self.slot = self._where - numbers * every.shape[1]
        self.source = np.arange(layer.ranks).repeat(tokens)[numbers]
        self.token = numbers - np.cumsum([0, *tokens])[self.source]
        self.place = every.take(self._where).astype(np.int64)
        self.target = self.place // layer.local
        self.received = np.bincount(self.target, minlength=layer.ranks)
        self._by_place = _ascending(self.place)

    @cached_property
    def row(self) -> Array:
        """Each pair's row on its target rank."""
        return _numbered(self.target, self._by_place)

    @cached_property
    def relay(self) -> Array:
        """Each pair's relay: the rank on the target's server with the source's local index."""
        size = self.layer.server_ranks
        return np.asarray(self.target // size * size + self.source % size)

    def column(self, tables: Sequence[Array]) -> Array:
        """Pick each pair's entry from every rank's (tokens, slots)."""
        picked: Array = np.concatenate(tables).take(self._where)
        return picked

    def on(self, rank: int) -> Array:
        """List the pairs that a rank's experts get, in the order of their rows."""
        return self._by_place[self.received[:rank].sum() :][: self.received[rank]]

    def sources(self, pairs: Array) -> Array:
        """Return the (rank, token, slot) of some pairs."""
        columns = self.source[pairs], self.token[pairs], self.slot[pairs]
        return np.stack(columns, 1).astype(np.int32)

    def counts(self, rank: int) -> Array:
        """Count a rank's rows by local expert and source."""
        layer, own = self.layer, self.on(rank)
        cells = self.place[own] % layer.local * layer.ranks + self.source[own]
        counts = np.bincount(cells, minlength=layer.local_on(rank) * layer.ranks)
        return counts.reshape(-1, layer.ranks)


class Hop:
    """One all-to-all of the pairs.

    Consecutive pairs with the same sender, receiver and `key` are sent as one row.
    """

    def __init__(
        self, ranks: int, senders: Array, receivers: Array, key: Array | None = None
    ) -> None:
        links = senders * ranks + receivers
        self._first = order = _ascending(links)
        self._row = np.empty(len(links), np.int64)  # each pair's index among all ranks' rows
        if key is None:
            self._row[order] = np.arange(len(links))
        else:
            new = np.diff([links[order], key[order]], prepend=-1).any(axis=0)
            self._row[order], self._first = new.cumsum() - 1, order[new]
        self.counts = np.bincount(links[self._first], minlength=ranks**2).reshape(ranks, ranks)
        self._starts = self.counts.cumsum().reshape(ranks, ranks) - self.counts
        self._shifts = self.counts.cumsum(axis=0) - self.counts - self._starts
        self._senders, self._links = senders, links
        self.most_sent, self.most_received = (int(self.counts.sum(axis).max()) for axis in (1, 0))

    def departure(self, pairs: Array) -> Array:
        """Return each pair's row index in its sender's send buffer."""
        return np.asarray(self._row[pairs] - self._starts[self._senders[pairs], 0])

    def arrival(self, pairs: Array) -> Array:
        """Return each pair's row index in its receiver's receive buffer."""
        return np.asarray(self._row[pairs] + self._shifts.take(self._links[pairs]))

    def sent_by(self, rank: int) -> Array:
        """List a pair for each row that a rank sends, in order."""
        return self._first[self._starts[rank, 0] :][: self.counts[rank].sum()]
