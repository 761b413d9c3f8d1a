"""Lays a collective's transfers on a machine's links.

As in the executor, a transfer begins once both ranks have reached its step, and a rank adds once
all transfers of its step are over. The transfers of a wave that share a link or a port end
together, when it has moved all their bytes.
"""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mc2emu.collectives._collective import Collective
from mc2emu.formats._dtypes import Array
from mc2emu.formats._format import Encoding
from mc2emu.formats._layout import byte_count, whole
from mc2emu.machines._machine import Machine
from mc2emu.timing._stages import Stage
from mc2emu.timing._traffic import Traffic, load_of
from mc2emu.timing._vector_time import conversion, pass_us


class _Wave(NamedTuple):
    """Some transfers. The arrays have a row for the sending end, and one for the receiving end."""

    transfers: slice
    nodes: Array
    ports: Array
    ending: Array  # the nodes that have no later transfer


class _Routes(NamedTuple):
    """How traffic meets a topology."""

    remote: Array  # whether each transfer leaves its server
    waves: list[_Wave]
    ports: int


def collective_stages(
    call: Collective, machine: Machine, local: Encoding, slowdown: float = 1.0
) -> list[Stage]:
    """Time a collective on tensors that ranks hold as `local`. The links wait for conversions."""
    before, after = map(math.prod, call.largest_shapes)
    return [
        *conversion(local, call.payload, before, machine),
        *_steps(call, machine, slowdown),
        *(() if call.contract.reduces else conversion(call.payload, local, after, machine)),
    ]


def _steps(call: Collective, machine: Machine, slowdown: float) -> list[Stage]:
    """Time a collective on the rank that ends last, with each byte `slowdown` times as slow."""
    traffic, elements, sizes = load_of(call)
    routes = _routes(traffic, machine.topology, machine.ranks_per_server)
    nodes = traffic.ranks * traffic.nodes_per_rank

    # The NPU takes a tensor through its window a part at a time, and pays the latencies for each.
    loops = math.ceil(
        byte_count(call.payload, whole(call.size_shape)) / (machine.window_mib * 2**20)
    )
    size = sizes[traffic.item]
    moves = size > 0
    rate = np.where(routes.remote, machine.network_gb_per_s, machine.link_gb_per_s / slowdown)
    drain = size / (1e3 * rate)
    messages = np.bincount(traffic.sender, moves, nodes)[traffic.sender]
    step_us = np.where(routes.remote, machine.network_step_us, machine.step_us)
    lead = loops * (step_us + messages * machine.message_us) * moves
    adding = pass_us(traffic.passes, elements[traffic.added_piece], machine, loops)
    work = np.bincount(traffic.adder, adding, nodes)

    begun, arrived, latency = np.zeros((3, nodes))
    free = np.zeros(routes.ports)
    for transfers, ends, ports, ending in routes.waves:
        start = begun[ends].max(axis=0) + lead[transfers]
        for end in 0, 1:
            np.maximum.at(free, ports[end], start)
            np.add.at(free, ports[end], drain[transfers])
        stop = free[ports].max(axis=0)
        for end in 0, 1:
            np.maximum.at(arrived, ends[end], stop)
        begun[ending + 1] = np.maximum(arrived[ending], begun[ending]) + work[ending]
    np.maximum.at(latency, traffic.receiver, lead)
    np.maximum.at(latency, traffic.sender, lead)

    by_rank = begun.reshape(traffic.ranks, -1)
    first = int(by_rank[:, -1].argmax()) * traffic.nodes_per_rank
    steps = slice(first, first + traffic.nodes_per_rank - 1)
    stages = []
    for begin, end, waits, adds in zip(
        *(x[steps].tolist() for x in (begun, arrived, latency, work)), strict=True
    ):
        stages += [
            Stage("links", "handshake", waits, "latency"),
            Stage("links", "transfer", max(end - begin - waits, 0.0), "links"),
            Stage("vector", "sum", adds, "vector"),
        ]
    return stages


@lru_cache(maxsize=32)
def _routes(traffic: Traffic, topology: str, ranks_per_server: int) -> _Routes:
    source, target, ranks = traffic.source, traffic.target, traffic.ranks
    remote = source // ranks_per_server != target // ranks_per_server
    # A rank has a port for the network, and within its server one for each peer or for the switch.
    meshed = topology == "mesh"
    outward = np.where(remote, ranks, target * meshed) * ranks + source
    inward = np.where(remote, ranks, source * meshed) * ranks + target
    ports = np.stack([2 * outward, 2 * inward + 1])
    nodes = np.stack([traffic.sender, traffic.receiver])

    steps = np.arange(traffic.last_wave.size).reshape(ranks, -1)[:, :-1].ravel()
    steps = steps[np.argsort(traffic.last_wave[steps], kind="stable")]
    numbers = np.arange(traffic.last_wave.max() + 1)
    cuts = pairwise(np.searchsorted(traffic.wave, numbers).tolist())
    endings = pairwise(np.searchsorted(traffic.last_wave[steps], numbers).tolist())
    waves = [
        _Wave(slice(a, b), nodes[:, a:b], ports[:, a:b], steps[c:d])
        for (a, b), (c, d) in zip(cuts, endings, strict=True)
    ]
    return _Routes(remote, waves, 2 * ranks * (ranks + 1))
