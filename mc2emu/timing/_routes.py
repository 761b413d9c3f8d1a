"""Which links a collective's messages take: in a package, in a server or between servers."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from mc2emu.formats._dtypes import Array
from mc2emu.machines._machine import Machine
from mc2emu.machines._target import places_of
from mc2emu.timing._traffic import Graph, Load

LEVELS = "package", "server", "network"
PACKAGE, SERVER, NETWORK = range(len(LEVELS))


class Wave(NamedTuple):
    """The messages of one wave. `nodes` and `ports` have a row of senders and one of receivers."""

    messages: slice
    nodes: Array
    ports: Array
    ending: Array  # the nodes that have no later message


class Routes(NamedTuple):
    """Where a graph's messages go."""

    level: Array  # of each message
    waves: list[Wave]
    ports: int


_latest: WeakKeyDictionary[Graph, tuple[object, Routes]] = WeakKeyDictionary()


def assign_links(load: Load, machine: Machine) -> tuple[Graph, Routes]:
    """Route a collective between the ranks' places on a machine."""
    graph = load.graph(_period(machine, load.traffic.ranks))
    layout = machine.topology, machine.dies_per_package, machine.ranks_per_server, machine.places
    known = _latest.get(graph)
    if known is None or known[0] != layout:
        known = _latest[graph] = layout, _routes(graph, machine)
    return graph, known[1]


def _period(machine: Machine, ranks: int) -> int:
    """Return a rotation of the ranks that leaves the links between them the same."""
    period = machine.ranks_per_server
    return period if places_of(machine, ranks) == range(ranks) and ranks % period == 0 else ranks


def _routes(graph: Graph, machine: Machine) -> Routes:
    source, target, ranks, period = graph.source, graph.target, graph.ranks, graph.period
    server, die = np.divmod(np.array(places_of(machine, ranks)), machine.ranks_per_server)
    package = die // machine.dies_per_package
    remote = server[source] != server[target]
    level = np.where(package[source] != package[target], np.int8(SERVER), np.int8(PACKAGE))
    level[remote] = NETWORK

    # A rank has a port for the network, and within its server one for each peer or for the switch.
    distance = (target - source) % ranks if machine.topology == "mesh" else 0
    distance = np.where(remote, ranks, distance)
    numbers = np.cumsum(np.bincount(distance, minlength=1) > 0)  # renumbers the ports in use
    first = 2 * period * numbers[distance]
    ports = np.stack([first + source, first + period + target % period])

    steps = np.argsort(graph.last_wave[:-period], kind="stable")  # all nodes but the ranks' ends
    endings = np.searchsorted(graph.last_wave[steps], np.arange(len(graph.wave_starts)))
    cuts = (pairwise(starts.tolist()) for starts in (graph.wave_starts, endings))
    waves = [
        Wave(slice(a, b), graph.ends[:, a:b], ports[:, a:b], steps[c:d])
        for (a, b), (c, d) in zip(*cuts, strict=True)
    ]
    return Routes(level, waves, 2 * period * (numbers[-1] + 1))
