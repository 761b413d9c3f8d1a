"""The machine that a call is for, and the places of its ranks on it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from mc2emu._arguments import whole_number
from mc2emu.formats._layout import ceil_div
from mc2emu.machines._chips import Chip, chip_of
from mc2emu.machines._files import MachineLike, parse_machine
from mc2emu.machines._machine import Machine
from mc2emu.machines._scope import ADJACENT

USUAL_MACHINE = "atlas-a2"
Places = Iterable[int] | None


class Target(NamedTuple):
    """A call's machine, which times it and may refuse it.

    If the user `named` it, it also decides the call's algorithm, turns and bits.
    """

    machine: Machine
    named: bool

    @property
    def named_machine(self) -> Machine | None:
        """The machine, if the user named it."""
        return self.machine if self.named else None

    @property
    def chip(self) -> Chip | None:
        """The chip whose bits the call has, if it has a chip's."""
        return chip_of(self.named_machine)


def target_of(machine: MachineLike | None, places: Places = None) -> Target:
    """Parse an optional machine, and put rank r on die places[r]."""
    parsed = parse_machine(USUAL_MACHINE if machine is None else machine)
    if places is not None:
        if not isinstance(places, Iterable):
            raise TypeError(f"places must be a list with a die for each rank, got {places!r}")
        dies = tuple(whole_number(place, "each of places", 0, 2**31) for place in places)
        if len(set(dies)) < len(dies):
            raise ValueError(f"places must name each die once, got {dies}")
        parsed = replace(parsed, places=dies)
    return Target(parsed, machine is not None)


def places_of(machine: Machine, ranks: int) -> Sequence[int]:
    """Return the die on which each rank of a call sits. In order from die 0, it is a range."""
    if machine.places is not None and len(machine.places) != ranks:
        raise ValueError(f"places must name a die for each of {ranks} ranks, got {machine.places}")
    return range(ranks) if machine.places in (None, tuple(range(ranks))) else machine.places or ()


def placement_facts(machine: Machine, ranks: int) -> dict[str, str | int]:
    """Describe where a call's ranks are, with the keys that a machine file's tables use."""
    places = places_of(machine, ranks)
    # Do the ranks share packages and servers as they would with rank r on die r?
    adjacent = all(
        _first_of_each(places, size) == _first_of_each(range(ranks), size)
        for size in (machine.dies_per_package, machine.ranks_per_server)
    )
    servers = len({place // machine.ranks_per_server for place in places})
    return {"ranks": ranks, "servers": servers, "placement": ADJACENT if adjacent else "scattered"}


def call_facts(machine: Machine, ranks: int, own: Mapping[str, str | int]) -> dict[str, str | int]:
    """Add where a call's ranks are to its own facts, and the shares of its bytes."""
    facts, size = placement_facts(machine, ranks) | dict(own), int(own["bytes"])
    width = ranks if facts["servers"] == 1 else ranks_in_a_server(machine, ranks) or 1
    return facts | {
        "ranks_per_server": 0 if ranks % width else width,
        "supernodes": len({die // machine.supernode_ranks for die in places_of(machine, ranks)}),
        "bytes_per_rank": ceil_div(size, ranks),
        "bytes_per_rail": ceil_div(size, width),
    }


def ranks_in_a_server(machine: Machine, ranks: int) -> int | None:
    """Count the ranks of each server, if there are two levels: several servers, of several ranks.

    The ranks must fill the servers in order, and all but the last equally.
    """
    servers = [place // machine.ranks_per_server for place in places_of(machine, ranks)]
    counts = [len(list(run)) for _, run in groupby(servers)]
    regular = len(counts) == len(set(servers)) and set(counts[:-1]) == {max(counts)}
    return counts[0] if regular and counts[0] > 1 else None


def _first_of_each(places: Sequence[int], size: int) -> list[int]:
    """For each rank, find the lowest rank in the same group of `size` dies."""
    first: dict[int, int] = {}
    return [first.setdefault(place // size, rank) for rank, place in enumerate(places)]
