"""A collective that spans servers, which HCCL runs in two levels: within them, and between them."""

from __future__ import annotations

from itertools import groupby

from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.algorithms._builtin import hierarchical, parse_algorithm
from mc2emu.collectives._collective import Collective
from mc2emu.machines._facts import places_of
from mc2emu.machines._machine import Machine


def ranks_in_a_server(machine: Machine, ranks: int) -> int | None:
    """Count the ranks of each server, if there are two levels: several servers, of several ranks.

    The ranks must fill the servers in order, and all but the last equally.
    """
    servers = [place // machine.ranks_per_server for place in places_of(machine, ranks)]
    counts = [len(list(run)) for _, run in groupby(servers)]
    regular = len(counts) == len(set(servers)) and set(counts[:-1]) == {max(counts)}
    return counts[0] if regular and counts[0] > 1 else None


def across_servers(call: Collective, machine: Machine) -> Algorithm:
    """Return the call's algorithm, as the first of two levels if the machine has two for it."""
    width = ranks_in_a_server(machine, call.ranks)
    if width is None or call.deterministic or call.op not in hierarchical().ops:
        return call.algorithm
    has_phases = call.algorithm.reduce_scatter and call.algorithm.all_gather
    return hierarchical(width, call.algorithm if has_phases else parse_algorithm(None))
