"""All ranks' programs of a collective, as arrays of messages and additions.

A node is one step of one rank, numbered rank * nodes_per_rank + step; each rank's last node stands
for its end. An item is a piece in an encoding, numbered encoding * pieces + piece. The items that
go from one node to another are one message.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from mc2emu.algorithms._checker import Piece, without_collection
from mc2emu.algorithms._rooted import rooted_steps
from mc2emu.algorithms._schedule import Send
from mc2emu.collectives._collective import Collective
from mc2emu.collectives._ownership import Ownership
from mc2emu.collectives._program import Program
from mc2emu.formats._dtypes import Array
from mc2emu.formats._format import Encoding
from mc2emu.formats._layout import byte_count, byte_ranges
from mc2emu.timing._vector_time import Pass, pass_of

# The DMA engine works on this many bytes at a time.
ALIGNMENT = 128


class Traffic:
    """A collective's transfers and additions, for any shape. If symmetric, only rank 0's."""

    @without_collection()
    def __init__(self, call: Collective) -> None:
        self.ranks, self.lanes = call.ranks, call.algorithm.lanes
        self.pieces = call.blocks * self.lanes
        encodings: dict[Encoding, int] = {}
        kinds: dict[tuple[int, ...], int] = {}
        sends: list[int] = []
        receives: list[int] = []
        additions: list[int] = []
        # A broadcast has no symmetry, and its N^2 messages would be slow to check and lower.
        only_moves = not call.contract.has_algorithms and call.ranks > 1
        if only_moves := only_moves and call.payload == call.gather == call.out:
            steps = rooted_steps(call.contract, self.lanes, 0, call.ranks)
            self.rotation, self.nodes_per_rank, traced = None, 1 + len([*steps]), 0
            encodings[call.payload], sends = 0, _rooted_sends(call, self.nodes_per_rank)
        else:
            self.rotation, traced = (trace := call.trace()).rotation, len(trace.steps)
            self.nodes_per_rank = 1 + max(map(len, trace.steps)) + (call.wire is not None)
        for rank in range(traced):
            program = Program(call, rank)
            piece = [slot.piece.block * self.lanes + slot.piece.lane for slot in program.slots]
            code = [encodings.setdefault(slot.encoding, len(encodings)) for slot in program.slots]
            for node, step in enumerate(program.steps, rank * self.nodes_per_rank):
                for to, slot in step.sends:
                    sends += rank, to, piece[slot], node, code[slot]
                for source, slot in step.receives:
                    receives += source, rank, piece[slot], node
                for terms, out, *_ in step.additions:
                    kind = (code[out], *(code[term] for term in terms))
                    additions += node, piece[out], kinds.setdefault(kind, len(kinds))

        self.encodings = known = list(encodings)
        passes = [pass_of([known[code] for code in terms], known[out]) for out, *terms in kinds]
        self.passes = Pass(*np.array(passes, float).reshape(-1, len(Pass._fields)).T)  # by kind
        self._additions = _columns(additions, 3)

        sent, received = _columns(sends, 5), _columns(receives, 4)
        links = np.unique(sent[0] * self.ranks + sent[1])
        self.most_peers = int(np.bincount(links // self.ranks).max(initial=0))
        if self.rotation or only_moves:  # each send is received in the step of the same number
            receiver = sent[1] * self.nodes_per_rank + sent[3] % self.nodes_per_rank
        else:  # the sends of one piece between two ranks match in order, and lexsort is stable
            sent, received = (c[:, np.lexsort(c[:3])] for c in (sent, received))
            receiver = received[3]
        self._transfers = sent[3], receiver, sent[2], sent[4]
        self._graphs: dict[int, Graph] = {}

    def graph(self, period: int) -> Graph:
        """Build the graph of the first `period` ranks: all of them, unless it is symmetric."""
        if period not in self._graphs:
            by = np.arange(period if self.rotation else 1)[:, None]
            nodes, ahead = self.ranks * self.nodes_per_rank, by * self.nodes_per_rank
            sender, receiver, piece, code = self._transfers
            if self.rotation:
                rank, step = np.divmod(receiver, self.nodes_per_rank)
                receiver = self.rotation.rank(rank, by) * self.nodes_per_rank + step
            pairs = ((sender + ahead) * nodes + receiver).ravel()
            items = (code * self.pieces + self.rotated(piece, by)).ravel()
            adder, piece, kind = self._additions
            added = np.broadcast_arrays(adder + ahead, self.rotated(piece, by), kind)
            self._graphs[period] = Graph(self, period, pairs, items, [x.ravel() for x in added])
        return self._graphs[period]

    def rotated(self, piece: Array, by: Array | int) -> Array:
        """Return the pieces that rank `by` uses where rank 0 uses `piece`."""
        if not self.rotation:
            return piece
        block, lane = np.divmod(piece, self.lanes)
        rotated: Array = self.rotation.block(block, by) * self.lanes + lane
        return rotated


class Graph:
    """The messages and additions of the first `period` ranks, with messages sorted by wave.

    A wave holds the messages that can begin once all earlier waves are over, and no sooner.
    Rank r represents r + period, r + 2 * period and so on, and receives their messages too.
    Nodes are renumbered here as step * period + rank, so that a wave's nodes are close in memory.
    """

    def __init__(
        self, traffic: Traffic, period: int, pairs: Array, items: Array, additions: list[Array]
    ) -> None:
        self.ranks, self.period, self.nodes_per_rank = traffic.ranks, period, traffic.nodes_per_rank
        self.nodes = period * self.nodes_per_rank
        adder, self.added_piece, self.added_kind = additions
        self.adder = self._step_major(adder)

        pairs, message = np.unique(pairs, return_inverse=True)
        sender, receiver = np.divmod(pairs, self.ranks * self.nodes_per_rank)
        target = (receiver // self.nodes_per_rank).astype(np.int32)
        receiver %= self.nodes
        waves, last_wave = self._waves(sender, receiver)
        self.last_wave = last_wave.reshape(period, -1).T.ravel()
        order = np.argsort(waves, kind="stable")
        self.wave_starts = np.searchsorted(waves[order], np.arange(self.last_wave.max() + 1))
        self.ends = np.stack([self._step_major(nodes[order]) for nodes in (sender, receiver)])
        self.target = target[order]  # the actual destination rank, not its representative
        place = np.empty_like(order)
        place[order] = np.arange(len(order))
        self.item, self.message = items, place[message]

    @property
    def source(self) -> Array:
        """The rank that sends each message."""
        source: Array = self.ends[0] % self.period
        return source

    def _step_major(self, nodes: Array) -> Array:
        rank, step = np.divmod(nodes, self.nodes_per_rank)
        renumbered: Array = step * self.period + rank
        return renumbered

    def _waves(self, senders: Array, receivers: Array) -> tuple[Array, Array]:
        """Return each message's wave, and the wave in which each node ends."""
        steps = np.arange(self.nodes_per_rank)
        first = np.tile(steps, self.period)
        while True:
            waves, last = np.maximum(first[senders], first[receivers]), first.copy()
            np.maximum.at(last, senders, waves)
            np.maximum.at(last, receivers, waves)
            lag = np.maximum.accumulate(last.reshape(self.period, -1) - steps, axis=1)
            following = (np.pad(lag[:, :-1], ((0, 0), (1, 0))) + steps).ravel()
            if np.array_equal(following, first):
                return waves, last
            first = following


class Load(NamedTuple):
    """A collective's traffic, with the sizes that its shape gives."""

    traffic: Traffic
    elements: Array  # of each piece
    item_sizes: Array  # in bytes
    alignment: int  # in bytes, of the blocks within a rank's tensor; at most ALIGNMENT
    uniform: bool  # whether the schedule is symmetric and all ranks move the same sizes

    def graph(self, period: int) -> Graph:
        """Return the smallest graph that represents all ranks, if links repeat every `period`."""
        rotation = self.traffic.rotation
        strides = rotation.strides if rotation else ()
        repeats = self.uniform and not any(period % x and x % period for x in strides)
        return self.traffic.graph(period if repeats else self.traffic.ranks)

    def sizes(self, graph: Graph) -> Array:
        """Count the bytes of each message."""
        return np.bincount(graph.message, self.item_sizes[graph.item], len(graph.target))


def bytes_sent(call: Collective) -> Array:
    """Count the data and scale bytes that each rank sends."""
    load = load_of(call)
    graph = load.graph(1)
    sent = np.bincount(graph.source, load.sizes(graph), graph.period).astype(np.int64)
    return np.tile(sent, call.ranks // graph.period)


_in_use: WeakValueDictionary[Collective, Traffic] = WeakValueDictionary()


@lru_cache(maxsize=32)
def traffic_of(shapeless: Collective) -> Traffic:
    """Return a shapeless call's traffic. It is reused while referenced, even after eviction."""
    return _in_use.get(shapeless) or _in_use.setdefault(shapeless, Traffic(shapeless))


def load_of(call: Collective) -> Load:
    """Return what a collective moves and adds."""
    return Load(traffic_of(call.shapeless), *_sizes(call))


@lru_cache(maxsize=4096)
def _sizes(call: Collective) -> tuple[Array, Array, int, bool]:
    traffic, ownership = traffic_of(call.shapeless), Ownership(call)
    examples, kinds = ownership.kinds()
    pieces = [Piece(block, lane) for block in examples for lane in range(traffic.lanes)]
    repeats = [ownership.repeats(piece) for piece in pieces]
    elements = np.array([sum(n * (x.stop - x.start) for n, x in own) for own in repeats], np.int64)
    sizes = np.zeros((len(traffic.encodings), len(pieces)), np.int64)
    for row, encoding in zip(sizes, traffic.encodings, strict=True):
        row[:] = [sum(count * byte_count(encoding, x) for count, x in own) for own in repeats]
    example = (kinds[:, None] * traffic.lanes + np.arange(traffic.lanes)).ravel()
    elements, sizes = elements[example], sizes[:, example]
    # Where HCCL may choose the blocks itself, it aligns them.
    blocks = (
        () if call.contract.keeps_shape else max(call.holdings(call.contract.root or 0), key=len)
    )
    ranges = (byte_ranges(call.payload, ownership.block(block))[0] for block in blocks[:-1])
    alignment = math.gcd(ALIGNMENT, *(stop - start for start, stop in ranges))
    steps = {1, *(traffic.rotation.strides if traffic.rotation else ())}
    moved = [traffic.rotated(np.arange(traffic.pieces), by) for by in steps]
    uniform = all(np.array_equal(x, x[order]) for x in (elements, *sizes) for order in moved)
    return elements, sizes.ravel(), alignment, uniform and traffic.rotation is not None


def _rooted_sends(call: Collective, nodes_per_rank: int) -> list[int]:
    sends: list[int] = []
    for rank in range(call.ranks):
        steps = rooted_steps(call.contract, lanes := call.algorithm.lanes, rank, call.ranks)
        for node, step in enumerate(steps, rank * nodes_per_rank):
            for x in step:
                sends += (rank, x.to, x.block * lanes + x.lane, node, 0) if type(x) is Send else ()
    return sends


def _columns(flat: list[int], count: int) -> Array:
    return np.array(flat, np.int64).reshape(-1, count).T
