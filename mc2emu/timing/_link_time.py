"""Simulates a collective's messages on a machine's links.

As in the executor, a message begins once both ranks have reached its step, and a rank adds once
all messages of its step are over. The messages of a wave that share a resource end
together, when that resource has moved all their bytes.

Unaligned slices of a gather, a scatter or an all-to-all are slower to move and much slower to add,
as measured on Atlas A2. An all-reduce is spared, as HCCL chooses its slices. Atlas A3's
measurements show no such cost, so its constants for that are 0.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mc2emu.collectives._collective import Collective
from mc2emu.formats._dtypes import Array
from mc2emu.formats._format import Encoding, has_tensor_scale
from mc2emu.formats._layout import Span, byte_count, byte_ranges, whole
from mc2emu.machines._machine import Machine, driven_by
from mc2emu.machines._target import places_of
from mc2emu.timing._routes import NETWORK, PACKAGE, Routes, assign_links, by_level
from mc2emu.timing._stages import Stage, duration
from mc2emu.timing._traffic import ALIGNMENT, Graph, Load, load_of
from mc2emu.timing._vector_time import conversion, largest_magnitude_stage, pass_us

# An unaligned sum takes longer the smaller its slices' alignment is, down to this many bytes.
_WORST_ALIGNMENT = 16
# Rows this far apart fall on the same memory channels.
_ALIASING_BYTES = 2048
# A row that is not a multiple of 32 bytes is copied in parts, at four times the overhead.
_DMA_BYTES, _UNALIGNED_ROW = 32, 4


class _Costs(NamedTuple):
    """What each message costs, in microseconds."""

    latency: Array
    copying: Array  # into the window, before it may leave
    occupied: list[Array]  # how long it takes each of its resources
    minimum: Array  # the shortest transfer time, which a package's own link sets


def launched_stages(
    call: Collective, machine: Machine, engine: str | None, local: Encoding
) -> list[Stage]:
    """Time a standalone collective, on tensors that ranks hold in the encoding `local`."""
    driven, alignment = driven_by(machine, engine), load_of(call).alignment
    slowdown = 1 + driven.unaligned_link_penalty * (alignment < ALIGNMENT)
    steps = _steps(call, alignment, driven, slowdown)
    launch = Stage("launch", "launch", driven.collective_launch_us)
    issue = issue_stage(call, driven, steps)
    return [launch, issue, *_with_conversions(call, machine, local, steps)]


def turn_stages(
    call: Collective, machine: Machine, local: Encoding, slowdown: float
) -> list[Stage]:
    """Time a collective within a kernel, with each byte `slowdown` times as slow."""
    return _with_conversions(call, machine, local, _steps(call, ALIGNMENT, machine, slowdown))


def pushed_stages(call: Collective, machine: Machine) -> list[Stage]:
    """Time rows that the vector cores write to their peers, by one port in a whole supernode."""
    servers = len({die // machine.ranks_per_server for die in places_of(machine, call.ranks)})
    slowdown = 1 + machine.supernode_penalty * (1 - 1 / servers)
    if machine.network and machine.network[0].supernode:
        beyond = {"ranks_per_server": machine.supernode_ranks, "network": machine.network[1:]}
        machine = machine._with(beyond | {"topology": "switch", "dimensions": ()})
    return turn_stages(call, machine, call.payload, slowdown)


def row_slowdown(call: Collective, machine: Machine) -> float:
    """Return how many times slower bytes move row by row than as one contiguous range."""
    width = call.shape[-1] if call.shape else 0
    if not (row := width and byte_ranges(call.payload, Span(0, width, width))[0][1]):
        return 1
    overhead = machine.row_overhead_bytes * (_UNALIGNED_ROW if row % _DMA_BYTES else 1)
    return 1 + machine.stride_penalty * (row % _ALIASING_BYTES == 0) + overhead / row


def issue_stage(call: Collective, machine: Machine, steps: list[Stage]) -> Stage:
    """Return the time to issue a collective's tasks that its steps do not hide."""
    traffic = load_of(call).traffic
    tasks = machine.issue_step_us * (traffic.nodes_per_rank - 1)
    total = machine.issue_us + tasks + machine.issue_peer_us * traffic.most_peers
    exposed = total - machine.issue_overlap * duration(steps)
    return Stage("launch", "issue", max(exposed, 0.0) if call.ranks > 1 else 0.0)


def _with_conversions(
    call: Collective, machine: Machine, local: Encoding, steps: list[Stage]
) -> list[Stage]:
    """Add the conversions before and after the steps. They do not overlap the transfers."""
    before, after = map(math.prod, call.largest_shapes)
    scans = call.scale_exchange and not has_tensor_scale(local)
    return [
        *([largest_magnitude_stage(local, before, machine)] if scans else ()),
        *conversion(local, call.payload, before, machine),
        *steps,
        *(() if call.contract.reduces else conversion(call.payload, local, after, machine)),
    ]


@lru_cache(maxsize=32)  # a plan's search, and each figure of its prediction, repeat arguments
def _steps(call: Collective, alignment: int, machine: Machine, slowdown: float) -> list[Stage]:
    """Time the steps of the rank that ends last."""
    load = load_of(call)._replace(alignment=alignment)
    graph, routes = assign_links(load, machine)
    # A tensor larger than HCCL's window takes several loops, and each loop pays the latencies.
    size = byte_count(call.sent, whole(call.size_shape))
    loops = math.ceil(size / (machine.window_mib * 2**20))
    costs = _costs(load, graph, routes, machine, slowdown)
    work = _addition_times(load, graph, machine, loops)
    waiting = loops * costs.latency
    lead = waiting + costs.copying

    period = graph.period
    begun, arrived, latency = np.zeros((3, graph.nodes))
    free = np.zeros(routes.resources)
    for messages, (senders, receivers), resources, ending in routes.waves:
        start = np.maximum(begun[senders], begun[receivers]) + lead[messages]
        for own in resources:
            np.maximum.at(free, own, start)
        for own, occupied in zip(resources, costs.occupied, strict=True):
            np.add.at(free, own, occupied[messages])
        stop = start + costs.minimum[messages]
        for own in resources:
            np.maximum(stop, free[own], out=stop)
        for nodes in senders, receivers:
            np.maximum.at(arrived, nodes, stop)
        begun[ending + period] = np.maximum(arrived[ending], begun[ending]) + work[ending]
    for nodes in graph.ends:
        np.maximum.at(latency, nodes, waiting)

    steps = slice(int(begun[-period:].argmax()), -period, period)
    exchange = call.scale_exchange
    stages = list(_steps(exchange, ALIGNMENT, machine, slowdown)) if exchange else []
    columns = (x[steps].tolist() for x in (begun, arrived, latency, work))
    for begin, end, waits, adds in zip(*columns, strict=True):
        stages += [
            Stage("links", "handshake", waits),
            Stage("links", "transfer", max(end - begin - waits, 0.0)),
            Stage("vector", "sum", adds),
        ]
    return stages


def _costs(load: Load, graph: Graph, routes: Routes, machine: Machine, slowdown: float) -> _Costs:
    sender, size = graph.ends[0], load.sizes(graph)
    level, (rates, steps) = routes.level, by_level(machine, slowdown)
    moves, remote = size > 0, level >= NETWORK

    # There may be millions of messages, so terms are added in place, and only if they are not 0.
    latency = steps[level] * routes.hops
    if machine.message_us:
        latency += (machine.message_us * np.bincount(sender, moves))[sender]
    if machine.fan_us:
        fans = 2 * sender + remote
        latency += (machine.fan_us * np.log2(1 + np.bincount(fans, moves)))[fans]
    latency *= moves
    copying = float(machine.stage_us_per_mb) * size
    if machine.copy_us_per_mb:
        copying += (machine.copy_us_per_mb * np.bincount(sender, size))[sender]
    copying /= 1e6
    copying *= moves
    # A message within a package has a link of its own, but leaves the die by the same port.
    kilobytes = size / (1e3 * machine.link_share)
    minimum = kilobytes / (machine.package_gb_per_s / slowdown) * (level == PACKAGE)
    occupied = [kilobytes / rates[use.level] * use.weight for use in routes.uses]
    return _Costs(latency, copying, occupied, minimum)


def _addition_times(load: Load, graph: Graph, machine: Machine, loops: int) -> Array:
    """Time each node's additions, which run as one task."""
    passes, elements = load.traffic.passes, load.elements[graph.added_piece]
    shortfall = ALIGNMENT / max(load.alignment, _WORST_ALIGNMENT) - 1
    unaligned = machine.unaligned_sum_us_per_mb * shortfall / (ALIGNMENT / _WORST_ALIGNMENT - 1)
    each = pass_us(passes, machine) + unaligned * passes.dma_bytes / 1e6
    work = np.bincount(graph.adder, each[graph.added_kind] * elements, graph.nodes)
    return np.where(work > 0, work + loops * machine.task_us, 0.0)
