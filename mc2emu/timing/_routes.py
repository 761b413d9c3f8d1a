"""The resources that each message of a collective uses: links, ports, and the ways into tiers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from operator import mul
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from mc2emu.formats._dtypes import Array
from mc2emu.machines._machine import Machine
from mc2emu.machines._network import Tier
from mc2emu.machines._target import places_of
from mc2emu.timing._traffic import Graph, Load

LEVELS = "package", "server", "network"
# A message's level is where its ends first meet. Each further tier has the next number.
PACKAGE, SERVER, NETWORK = range(len(LEVELS))


class Use(NamedTuple):
    """One resource of each message, whose rate is that of a `level`."""

    resource: Array
    level: Any  # a number, or one for each message
    weight: Any  # how many times as long it takes as at that rate; 0 if it does not use this one


class Wave(NamedTuple):
    """The messages of one wave. `nodes` has a row of senders and one of receivers."""

    messages: slice
    nodes: Array
    resources: list[Array]  # for each use
    ending: Array  # the nodes that have no later message


class Routes(NamedTuple):
    """Where a graph's messages go."""

    level: Array  # of each message
    hops: Any  # on a torus, how many links each takes
    uses: list[Use]
    waves: list[Wave]
    resources: int


_latest: WeakKeyDictionary[Graph, tuple[object, Routes]] = WeakKeyDictionary()


def assign_links(load: Load, machine: Machine) -> tuple[Graph, Routes]:
    """Route a collective between the ranks' places on a machine."""
    graph = load.graph(_period(machine, load.traffic.ranks))
    layout: tuple[object, ...] = machine.topology, machine.dimensions, machine.dies_per_package
    layout += _units(machine), [x.pooled for x in machine.network], machine.slow, machine.places
    known = _latest.get(graph)
    if known is None or known[0] != layout:
        known = _latest[graph] = layout, _routes(graph, machine)
    return graph, known[1]


def by_level(machine: Machine, slowdown: float) -> tuple[Array, Array]:
    """Return each level's rate and latency. `slowdown` applies within a server."""
    rates = [*[machine.link_gb_per_s / slowdown] * NETWORK, machine.network_gb_per_s]
    steps = [*[machine.step_us] * NETWORK, machine.network_step_us]
    for level, tier in enumerate(machine.network, NETWORK):
        rates[level:] = [tier.gb_per_s or rates[-1]]
        steps[level:] = [steps[-1] if tier.step_us is None else tier.step_us]
    return np.array(rates, float), np.array(steps, float)


def _units(machine: Machine) -> list[int]:
    """Count the dies of a server, and those that each tier joins."""
    sizes = (tier.size or 2**32 for tier in machine.network or [Tier()])
    return [min(x, 2**32) for x in accumulate(sizes, mul, initial=machine.ranks_per_server)]


def _period(machine: Machine, ranks: int) -> int:
    """Return a rotation of the ranks that leaves the links between them the same."""
    period = max((unit for unit in _units(machine) if unit < ranks), default=ranks)
    is_regular = places_of(machine, ranks) == range(ranks) and not machine.slow
    return period if is_regular and ranks % period == 0 else ranks


def _routes(graph: Graph, machine: Machine) -> Routes:
    places, units = np.array(places_of(machine, graph.ranks)), _units(machine)
    if places.max() >= units[-1]:
        raise ValueError(
            f"the network of {machine.name} joins {units[-1]:,} dies, and this call needs "
            f"{places.max() + 1:,}; add a tier, or leave out the last one's size"
        )
    source, target = graph.source, graph.target
    package = places % units[0] // machine.dies_per_package
    level = (package[source] != package[target]).astype(np.int8)
    for number, unit in enumerate(units[:-1], NETWORK):
        level[(places // unit)[source] != (places // unit)[target]] = number

    uses = [*_ports(graph, machine, level, places), *_ways_up(graph, machine, level, places)]
    hops: Any = 1
    if machine.dimensions:
        links = [*_torus_links(machine, places[source], places[target], level < NETWORK)]
        uses, hops = uses + links, np.maximum(sum(use.weight > 0 for use in links), 1)
    uses, count = _numbered([use for use in uses if np.any(use.weight)] or uses[:1])

    steps = np.argsort(graph.last_wave[: -graph.period], kind="stable")  # all but the ranks' ends
    endings = np.searchsorted(graph.last_wave[steps], np.arange(len(graph.wave_starts)))
    cuts = (pairwise(starts.tolist()) for starts in (graph.wave_starts, endings))
    waves = [
        Wave(slice(a, b), graph.ends[:, a:b], [x.resource[a:b] for x in uses], steps[c:d])
        for (a, b), (c, d) in zip(*cuts, strict=True)
    ]
    return Routes(level, hops, uses, waves, count)


# Resources are first named as kind + _KINDS * number, so that those of two kinds differ.
_EXIT, _ENTRY, _TORUS, _TIERS, _KINDS = 0, 1, 2, 3, 32


def _ports(graph: Graph, machine: Machine, level: Array, places: Array) -> Iterator[Use]:
    """A rank has a port for the first tier, and in its server one for the switch or each peer."""
    source, target, remote = graph.source, graph.target, level >= NETWORK
    distance = (target - source) % graph.ranks if machine.topology == "mesh" else 0
    first = graph.period * np.where(remote, 0, 1 + distance)
    weight = _slowed(machine, places[source], places[target])
    weight = weight * remote if machine.dimensions else weight
    own = np.minimum(level, NETWORK)
    for kind, rank in (_EXIT, source), (_ENTRY, target % graph.period):
        yield Use(kind + _KINDS * (first + rank), own, weight)


def _ways_up(graph: Graph, machine: Machine, level: Array, places: Array) -> Iterator[Use]:
    """A message passes the way into each tier up to its own, and the way out at the far end."""
    for index, (tier, unit) in enumerate(zip(machine.network, _units(machine), strict=False)):
        if index and (crosses := level >= NETWORK + index).any():
            sharing = unit if tier.pooled else 1
            for side, rank in enumerate([graph.source, graph.target % graph.period]):
                resource = _TIERS + 2 * index + side + _KINDS * (places[rank] // sharing)
                yield Use(resource, NETWORK + index, crosses / sharing)


def _torus_links(machine: Machine, at: Array, goal: Array, is_local: Array) -> Iterator[Use]:
    """Go the shorter way along each dimension in turn. Half way round, odd places go back."""
    sides = machine.dimensions
    for axis, side in enumerate(sides):
        stride = math.prod(sides[axis + 1 :])
        start = at // stride % side
        ahead = (goal // stride - start) % side * is_local
        is_back = 2 * ahead + start % 2 * (side > 2) > side
        left = np.where(is_back, side - ahead, ahead)
        for hop in range(left.max(initial=0)):
            here = at // stride % side
            following = at + stride * ((here + 1 - 2 * is_back) % side - here) * (hop < left)
            resource = _TORUS + _KINDS * ((at * len(sides) + axis) * 2 + is_back)
            yield Use(
                resource, SERVER, ((hop < left) * _slowed(machine, at, following)).astype("f")
            )
            at = following


def _slowed(machine: Machine, source: Array, target: Array) -> Any:
    """Return how many times slower than its rate the link between each two dies is."""
    factor: Any = 1
    for slow in machine.slow:
        touches = [(source == die) | (target == die) for die in slow.dies]
        factor = np.maximum(factor, np.all(touches, axis=0) / slow.share)
    return factor


def _numbered(uses: list[Use]) -> tuple[list[Use], int]:
    """Number the resources from 0. A message that skips a use repeats one that it has."""
    own = uses[0].resource
    for use in uses[1:]:
        own = np.where(use.weight, use.resource, own)
    names = np.unique(
        np.concatenate([np.unique(np.where(x.weight, x.resource, own)) for x in uses])
    )
    numbers = (np.searchsorted(names, np.where(x.weight, x.resource, own)) for x in uses)
    return [x._replace(resource=n) for x, n in zip(uses, numbers, strict=True)], len(names)
