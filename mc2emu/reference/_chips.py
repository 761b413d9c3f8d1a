"""How each chip sums plain tensors, element by element."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from mc2emu.formats._dtypes import Array
from mc2emu.machines._chips import A2, A3, A950, chip_of
from mc2emu.machines._files import MachineLike
from mc2emu.machines._machine import AutoRule, Machine, matching_rules
from mc2emu.machines._scope import CallFacts
from mc2emu.machines._target import (
    Places,
    call_facts,
    placement_facts,
    ranks_in_a_server,
    target_of,
)
from mc2emu.reference._orders import AlgorithmSpec, OwnAlgorithm, reference_algorithm


class ChipSumRules(NamedTuple):
    """A chip's summing behaviour that no option controls. The defaults apply without a machine."""

    ascending: bool = False
    in_float32: bool = False
    from_zero: bool = False
    mesh_window: int | None = None  # in bytes, if the sum is cut as on Atlas A2
    ring_window: int | None = None  # likewise for Atlas A3
    slices: str | None = None  # those that a machine's rule names
    order: str | None = None  # likewise
    server_ranks: int | None = None  # if a strict sum adds each server's ranks first
    window: int = 200 << 20  # for an algorithm that has slices of its own


def named_machine(spec: MachineLike | None, places: Places = None) -> Machine | None:
    """Parse a machine, if one is named."""
    return target_of(spec, places).named_machine


def ruling(
    machine: Machine,
    size: int,
    call: CallFacts,
    op: str,
    phase: str,
    ordered: bool | str,
    gathers: bool,
) -> AutoRule | None:
    """Find the first of a machine's rules whose algorithm can make the sum `phase` as asked."""
    if ordered == "strict" and chip_of(machine) is A2:
        return None
    facts = call_facts(machine, size, {**call.facts, "deterministic": str(ordered).lower()})
    for rule in matching_rules(machine, CallFacts(call.op, facts), op):
        own = reference_algorithm(rule.algorithm)
        fits = own.reorderable or not ordered or rule.is_deterministic
        if rule.algorithm and phase in own.ops and fits and (own.gathers or not gathers):
            return rule
    return None


def placed_algorithm(spec: AlgorithmSpec, machine: Machine | None, size: int) -> OwnAlgorithm:
    """Return an algorithm, with the machine's servers if it leaves their size open."""
    algorithm = reference_algorithm(spec)
    if machine is None or algorithm.for_servers is None:
        return algorithm
    if placement_facts(machine, size)["servers"] == 1:
        return algorithm.for_servers(size)
    return algorithm.for_servers(ranks_in_a_server(machine, size) or 1)


def default_algorithm(machine: Machine | None, quantized: bool, deterministic: bool | str) -> str:
    """Name the algorithm of a sum that goes through HCCL, if no rule names one."""
    ring = chip_of(machine) is A3 and not quantized and not deterministic
    return "doublering" if ring else "fullmesh"


def in_levels(algorithm: str, machine: Machine, size: int, deterministic: bool | str) -> str:
    """Name the algorithm of a collective that may span the machine's servers."""
    if deterministic or not (width := ranks_in_a_server(machine, size)):
        return algorithm
    within = "fullmesh" if algorithm == "oneshot" else algorithm
    return f"hierarchical:ranks_per_server={width}:within={within}"


def hccl_chip_sum(
    machine: Machine | None, algorithm: OwnAlgorithm, size: int, ccu: bool = True
) -> ChipSumRules:
    """Return how HCCL sums a plain tensor. This applies only under the chip's own algorithm."""
    if machine is None or (chip := chip_of(machine)) is None:
        return ChipSumRules()
    window = int(machine.window_mib * 2**20)
    if algorithm != reference_algorithm("doublering" if chip is A3 else "fullmesh"):
        return ChipSumRules(window=window)
    if chip is A950:
        return (
            ChipSumRules(ascending=True, in_float32=True) if ccu and size <= 8 else ChipSumRules()
        )
    if chip is A2:
        return ChipSumRules(mesh_window=window, server_ranks=ranks_in_a_server(machine, size))
    return ChipSumRules(ring_window=window)


def mesh_owners(count: int, itemsize: int, size: int, window: int) -> Array:
    """Return the rank that sums each element of an all-reduce on Atlas A2."""
    at, total = np.arange(count), count * itemsize
    if total < 100 * 1024 and size % 2 == 0:
        return np.zeros(count, int)
    shares = np.array([len(x) for x in np.array_split(np.arange(total // 16384), size)]) * 16384
    shares[-1] += total % 16384
    if total > (size - 1) * 16384 and shares[0] <= window and shares[-1] <= window:
        return np.searchsorted(np.cumsum(shares), at * itemsize, side="right")
    place, length = _in_loops(count, size * max(window // itemsize, 1))
    each = length // size
    return np.where(each > 0, np.minimum(place // np.maximum(each, 1), size - 1), size - 1)


def ruled_owners(count: int, itemsize: int, size: int, slices: str, window: int) -> Array:
    """Return the rank that sums each element of an all-reduce, under a rule's slices."""
    at = np.arange(count)
    if slices == "root":
        return 0 * at
    if slices == "paged":
        place, length = (x * itemsize for x in _in_loops(count, max(window, 128) // itemsize))
        return np.asarray(place // (16384 * np.ceil(length / size / 16384).astype(int)))
    if slices == "aligned":
        return at * itemsize // max(32 * math.ceil(math.ceil(count / size) * itemsize / 32), 1)
    return (
        np.minimum(at // (count // size), size - 1) if count >= size else np.full(count, size - 1)
    )


def ring_owners(count: int, itemsize: int, size: int, window: int) -> tuple[Array, Array]:
    """Return the rank that sums each element of an all-reduce on Atlas A3, and the ring."""
    place, length = (x * itemsize for x in _in_loops(count, max(window, 128) // itemsize))
    each = _up_to_128(length / size)
    owner = place // each
    return owner, _ring(place % each, np.minimum(each, length - owner * each), size)


def level_owners(
    count: int, itemsize: int, blocks: int, window: int, slices: tuple[str, tuple[int, ...], int]
) -> tuple[Array, Array] | None:
    """Return each element's block and lane in HCCL's own all-reduces. Unequal servers have none."""
    rule, widths, server_lanes = slices
    if rule == "floor":
        place, length = _in_loops(count, blocks * max((window - 16384) // itemsize, 1))
        each = length // blocks
        owner = np.where(each > 0, np.minimum(place // np.maximum(each, 1), blocks - 1), blocks - 1)
        return owner, 0 * owner
    place, length = (x * itemsize for x in _in_loops(count, max(window, 128) // itemsize))
    block, lane, stride = 0 * place, 0 * place, 1
    for level, width in enumerate([*widths, blocks]):
        parts = min(width, blocks // stride)
        if blocks % (stride * parts):
            return None
        if level or server_lanes:
            each = _up_to_128(length / parts)
            index, place = np.divmod(place, each)
            length = np.minimum(each, length - index * each)
            permutes = rule == "permuted" and level == len(widths)
            block = block + stride * (_nhr_order(parts)[index] if permutes else index)
        if level == 0 and server_lanes == 2:
            lane = _ring(place, length, parts)
        stride *= parts
    return block, lane


def _nhr_order(size: int) -> Array:
    """Return the owner of each slice in memory: even places go first, in ever shorter runs."""
    runs = np.arange(size)[None]
    while (length := runs.shape[1]) > 3:
        runs = np.concatenate([runs[:, ::2], runs[:, 1::2]], axis=1)
        if length % 2:
            break
        runs = runs.reshape(-1, length // 2)
    return runs.ravel()


def ring_lanes(count: int, itemsize: int, size: int, window: int, in_ring: int) -> Array:
    """Return the ring that each element of a reduce-scatter's block takes on Atlas A3."""
    place, length = _in_loops(count, max(window // (size * 128), 1) * 128 // itemsize)
    return _ring(place * itemsize, length * itemsize, in_ring)


def _in_loops(count: int, most: int) -> tuple[Array, Array]:
    """Return each element's place in its loop, and the length of that loop."""
    loop, place = np.divmod(np.arange(count), most)
    return place, np.minimum(most, count - loop * most)


def _ring(byte: Array, length: Array, size: int) -> Array:
    two_rings = size >= 4 and size % 2 == 0
    lanes: Array = ((byte >= _up_to_128(length / 2)) & two_rings).astype(int)
    return lanes


def _up_to_128(size: Array) -> Array:
    rounded: Array = np.ceil(size / 128).astype(int) * 128
    return rounded
