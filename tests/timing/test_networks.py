"""A torus, tiers between servers and slow links, against closed forms."""

from dataclasses import replace

import pytest

from mc2emu import predict_collective
from mc2emu.machines._files import as_toml, machine_from, parse_machine
from mc2emu.machines._network import SlowLink, Tier

from support import BARE

BLOCK = 4000  # bytes, which take 4 us on a link


def torus(*sides, **others):
    ranks = 1
    for side in sides:
        ranks *= side
    return replace(BARE, topology="torus", dimensions=sides, ranks_per_server=ranks, **others)


def tiered(*tiers, **others):
    """Servers of 2 ranks on a switch, whose ports are as fast as those to the first tier."""
    layout = {"topology": "switch", "ranks_per_server": 2, "network_gb_per_s": 1}
    return replace(BARE, **layout | others, network=tiers)


def predicted(op, ranks, machine, **options):
    shape = (ranks if op in ("all_to_all", "all_reduce") else 1, BLOCK // 4)
    call = {"shape": shape, "format": "float32", "ranks": ranks, "machine": machine}
    return predict_collective(op, **call, **options)


def blocks(op, ranks, machine, **options):
    """Return the time, in units of one block on one link."""
    return pytest.approx(predicted(op, ranks, machine, **options).time_us / 4)


def send(machine, *places):
    return blocks("send", 2, machine, places=places)


@pytest.mark.parametrize(
    ("sides", "load"),
    [((8,), 8), ((4, 4), 8), ((4, 8), 32), ((4, 4, 4), 32), ((5, 3), 9), ((2, 2, 2), 4)],
)
def test_an_all_to_all_on_a_torus_takes_as_long_as_its_bisection(sides, load):
    """A link of a side of k has N k / 8 blocks; N (k - 1/k) / 8 if k is odd, and N / 2 for 2."""
    machine = torus(*sides)
    assert blocks("all_to_all", machine.ranks_per_server, machine) == load


def test_a_ring_has_a_torus_to_itself_and_each_hop_has_a_latency():
    assert blocks("all_gather", 16, torus(4, 4), algorithm="ring") == 15
    waiting = torus(4, 6, step_us=40)
    assert send(waiting, 0, 5) == 1 + 10  # round the back
    assert send(waiting, 0, 2 * 6 + 3) == 1 + 5 * 10


def test_two_tori_are_joined_by_the_network():
    machine = torus(4, network_gb_per_s=0.5)
    assert blocks("all_to_all", 8, machine) == 4 / 0.5
    assert send(machine, 1, 2) == 1


def test_an_oversubscribed_tier_slows_only_those_who_share_it():
    machine = tiered(Tier(4), Tier(gb_per_s=0.25))
    # Each of a pod's 8 ranks sends 16 blocks out of it, by a way up of 8 x 0.25 GB/s.
    assert blocks("all_to_all", 24, machine) == 8 * 16 / 2
    assert blocks("all_to_all", 8, machine) == 6
    assert blocks("all_gather", 24, machine, algorithm="ring") == 23
    assert predicted("all_to_all", 24, machine).bound == "links"
    assert predicted("all_to_all", 24, machine).bytes_by_level["network"] == 24 * 22 * BLOCK


def test_a_tier_has_its_own_ports_and_latency_if_it_says_so():
    machine = tiered(Tier(2, step_us=4), Tier(2, 0.25, 40, pooled=False), Tier(gb_per_s=1 / 64))
    assert [send(machine, 0, die) for die in (1, 2, 4, 8)] == [1, 1 + 1, 4 + 10, 64 / 8 + 10]


def test_symmetry_changes_no_time():
    machine = tiered(Tier(2), Tier(3, 0.4, 2), Tier(None, 0.1, 5))
    for algorithm in "fullmesh", "ring", "nhr", "hierarchical:ranks_per_server=2":
        moved = predicted("all_reduce", 24, machine, algorithm=algorithm, places=range(24, 48))
        assert blocks("all_reduce", 24, machine, algorithm=algorithm) == moved.time_us / 4


def test_a_slow_link_or_die_slows_what_crosses_it():
    link, die = (SlowLink((2, 3), 0.25),), (SlowLink((3,), 0.5),)
    assert blocks("all_gather", 8, replace(BARE, slow=link)) == 4
    assert blocks("all_gather", 3, replace(BARE, slow=link)) == 1
    assert blocks("all_gather", 8, replace(BARE, slow=die, topology="switch")) == 7 * 2
    assert [send(torus(8, slow=link), 1, to) for to in (2, 4, 7)] == [1, 4, 1]


def test_atlas_a3_has_roce_beyond_its_supernode():
    def rate(die):
        call = {"shape": 1 << 26, "format": "float32", "ranks": 2, "machine": "atlas-a3"}
        return 4 * 2**26 / predict_collective("send", **call, places=[0, die]).time_us / 1e3

    assert rate(767) == rate(16) > 80
    assert rate(768) == pytest.approx(20, rel=0.05)


FILE = """
base = "atlas-a2"
topology = "torus"
dimensions = [4, 2.0]
slow = [{dies = [1, 7], share = 0.5}]
[[network]]
size = 24
gb_per_s = 196
step_us = 2.1
[[network]]
size = 2
pooled = false
"""


def test_a_network_is_read_and_written():
    machine = machine_from(FILE, "mine")
    assert (machine.dimensions, machine.ranks_per_server) == ((4, 2), 8)
    assert machine.network == (Tier(24, 196, 2.1), Tier(2, pooled=False))
    assert machine_from(as_toml(machine, "", {}), "mine") == machine
    with pytest.raises(ValueError, match="joins 384 dies, and this call needs 385"):
        send(machine, 0, 384)
    assert machine_from('base = "atlas-a3"\nnetwork = []', "x").network == ()
    assert parse_machine("atlas-a3").supernode_ranks == 768


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"torus"', '"mesh"', "must be given together"),
        ("dimensions = [4, 2.0]", "", "must be given together"),
        ("[4, 2.0]", "[4, 2]\nranks_per_server = 6", "has 8 dies, but ranks_per_server is 6"),
        ("[4, 2.0]", "8", "dimensions must be a list"),
        ("size = 24", "", "may be left out only in the last tier"),
        ("size = 24", "size = true", "network.size cannot be true"),
        ("gb_per_s = 196", "gb_per_sec = 196", "did you mean gb_per_s"),
        ("gb_per_s = 196", "gb_per_s = 0", "network.gb_per_s must be above"),
        ("pooled = false", "supernode = true", "only in the first tier"),
        ("share = 0.5", "share = 50", "slow.share must be above 1e-09 and at most 1"),
        ("[1, 7]", "[1, 2]", "must be neighbours"),
        ("[1, 7]", "[1, 1]", "two different dies"),
    ],
)
def test_a_bad_network_is_refused(old, new, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        machine_from(FILE.replace(old, new), "mine")
