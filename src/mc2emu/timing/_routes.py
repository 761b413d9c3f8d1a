"""Which links a collective's messages take: in a package, in a server or between servers."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from mc2emu.formats._dtypes import Array
from mc2emu.machines._facts import places_of
from mc2emu.machines._machine import Machine
from mc2emu.timing._traffic import Traffic

LEVELS = "package", "server", "network"
PACKAGE, SERVER, NETWORK = range(len(LEVELS))


class Wave(NamedTuple):
    """Some messages. The arrays have a row for the sending end, and one for the receiving end."""

    messages: slice
    nodes: Array
    ports: Array
    ending: Array  # the nodes that have no later message


class Routes(NamedTuple):
    """Where traffic goes."""

    level: Array  # of each message
    waves: list[Wave]
    ports: int


_latest: WeakKeyDictionary[Traffic, tuple[object, Routes]] = WeakKeyDictionary()


def routes_of(traffic: Traffic, machine: Machine) -> Routes:
    """Route traffic between the ranks' places on a machine."""
    layout = machine.topology, machine.dies_per_package, machine.ranks_per_server, machine.places
    known = _latest.get(traffic)
    if known is None or known[0] != layout:
        known = _latest[traffic] = layout, _routed(traffic, machine)
    return known[1]


def _routed(traffic: Traffic, machine: Machine) -> Routes:
    source, target, ranks = traffic.source, traffic.target, traffic.ranks
    server, die = np.divmod(np.array(places_of(machine, ranks)), machine.ranks_per_server)
    package = die // machine.dies_per_package
    remote = server[source] != server[target]
    level = np.select([remote, package[source] != package[target]], [NETWORK, SERVER], PACKAGE)

    # A rank has a port for the network, and within its server one for each peer or for the switch.
    meshed = machine.topology == "mesh"
    outward = np.where(remote, ranks, target * meshed) * ranks + source
    inward = np.where(remote, ranks, source * meshed) * ranks + target
    ports = np.stack([2 * outward, 2 * inward + 1])
    nodes = np.stack([traffic.sender, traffic.receiver])

    steps = np.arange(traffic.nodes).reshape(ranks, -1)[:, :-1].ravel()
    steps = steps[np.argsort(traffic.last_wave[steps], kind="stable")]
    numbers = np.arange(traffic.last_wave.max() + 1)
    cuts = pairwise(np.searchsorted(traffic.wave, numbers).tolist())
    endings = pairwise(np.searchsorted(traffic.last_wave[steps], numbers).tolist())
    waves = [
        Wave(slice(a, b), nodes[:, a:b], ports[:, a:b], steps[c:d])
        for (a, b), (c, d) in zip(cuts, endings, strict=True)
    ]
    return Routes(level, waves, 2 * ranks * (ranks + 1))
