"""Engines, "auto", the levels of links and the ranks' places, against closed forms."""

import dataclasses
import json
import math

import numpy as np
import pytest

import mc2emu
from mc2emu import plan, predict_collective, predict_fused
from mc2emu.algorithms import Algorithm, Receive, Send, Sum
from mc2emu.algorithms._builtin import BUILTIN
from mc2emu.machines._files import parse_machine

from support import BARE

KIB, MIB = 1 << 10, 1 << 20
FREE = dataclasses.replace(BARE, link_gb_per_s=1e12)
# Two servers of two packages.
LAYERED = dataclasses.replace(BARE, topology="switch", dies_per_package=2, ranks_per_server=4)


def predicted(op, size, ranks, machine, **options):
    shape = size // 4 // (ranks if op == "all_gather" else 1)
    call = {"shape": shape, "format": "float32", "ranks": ranks, "machine": machine}
    return predict_collective(op, **call | options)


def halving(rank, size):
    for distance in (size >> step for step in range(1, size.bit_length())):
        peer, first = rank ^ distance, rank // distance * distance
        kept = range(first, first + distance)
        yield [
            *(Send(peer, block ^ distance) for block in kept),
            *(Receive(peer, block) for block in kept),
            *(Sum((rank, peer), block) for block in kept),
        ]


def doubling(rank, size):
    for distance in (1 << step for step in range(size.bit_length() - 1)):
        peer, first = rank ^ distance, rank // distance * distance
        held = range(first, first + distance)
        yield [*(Send(peer, b) for b in held), *(Receive(peer, b ^ distance) for b in held)]


def up_and_down_a_tree(rank, size):
    children = [child for child in (2 * rank + 1, 2 * rank + 2) if child < size]
    if children:
        yield [*(Receive(child, 0) for child in children), Sum((rank, *children), 0)]
    if rank:
        yield [Send((rank - 1) // 2, 0)]
        yield [Receive((rank - 1) // 2, 0)]
    if children:
        yield [Send(child, 0) for child in children]


HALVING_DOUBLING = Algorithm("halving_doubling", reduce_scatter=halving, all_gather=doubling)
TREE = Algorithm("tree", all_reduce=up_and_down_a_tree, blocks=1)


@pytest.mark.parametrize("ranks", [4, 16, 64])
def test_the_pieces_for_one_peer_are_one_message_and_their_sums_one_task(ranks):
    machine = dataclasses.replace(FREE, ranks_per_server=64, message_us=10, task_us=1)
    got = predicted("all_reduce", 8 * KIB, ranks, machine, algorithm=HALVING_DOUBLING)
    assert got.time_us == pytest.approx(math.log2(ranks) * (2 * 10 + 1))


@pytest.mark.parametrize("name", ["atlas-a2", "atlas-a3", "ascend-950"])
def test_halving_doubling_grows_with_the_logarithm_of_the_ranks(name):
    machine = dataclasses.replace(parse_machine(name), ranks_per_server=64)
    few, more, most = (
        predicted("all_reduce", 8 * KIB, ranks, machine, algorithm=HALVING_DOUBLING).time_us
        for ranks in (4, 16, 64)
    )
    assert most - more == pytest.approx(more - few, rel=0.1)


@pytest.mark.parametrize(
    ("changes", "wanted"),
    [
        ({"fan_us": 5}, 5 * 3),
        ({"stage_us_per_mb": 2}, 2 * MIB / 1e6),
        ({"copy_us_per_mb": 2}, 2 * 7 * MIB / 1e6),
        ({"link_gb_per_s": 4, "link_share": 0.5}, MIB / 2e3),
        ({"issue_us": 100, "issue_step_us": 10, "issue_peer_us": 1}, 117),
        ({"issue_us": 100, "step_us": 40}, 100),
        ({"issue_us": 100, "step_us": 40, "issue_overlap": 0.25}, 130),
        ({"issue_us": 100, "step_us": 400, "issue_overlap": 0.25}, 400),
    ],
)
def test_each_cost_of_an_engine(changes, wanted):
    machine = dataclasses.replace(FREE, **{"issue_overlap": 1} | changes)
    assert predicted("all_gather", 8 * MIB, 8, machine).time_us == pytest.approx(wanted)


@pytest.mark.parametrize(("extra", "share"), [(0, 0), (64, 1 / 7), (32, 3 / 7), (16, 1), (4, 1)])
def test_unaligned_slices(extra, share):
    block = 4 * KIB + extra
    summing = dataclasses.replace(FREE, unaligned_sum_us_per_mb=1e6)
    got = predicted("reduce_scatter", 4 * block, 4, summing).time_us
    assert got == pytest.approx(share * 5 * block, abs=1e-6)
    copying = dataclasses.replace(BARE, unaligned_link_penalty=0.5)
    got = predicted("all_gather", 4 * block, 4, copying).time_us
    assert got == pytest.approx(block / 1e3 * (1.5 if extra else 1))
    assert predicted("all_reduce", 4 * block, 4, summing).time_us < 1e-6


@pytest.mark.parametrize(
    ("op", "size", "ranks", "options", "algorithm", "engine"),
    [
        ("all_reduce", 4 * KIB, 8, {}, "oneshot", "aiv"),
        ("all_reduce", 4 * KIB, 8, {"format": "int8"}, "fullmesh", "aiv"),
        ("all_reduce", 4 * KIB, 8, {"gather_format": "int8"}, "fullmesh", "aiv"),
        ("all_reduce", 4 * KIB, 32, {}, "fullmesh", "aiv"),
        ("all_reduce", 4 * KIB, 2, {"places": [0, 16]}, "fullmesh", "aiv"),
        ("all_reduce", 8 * MIB, 8, {}, "fullmesh", "aiv"),
        ("all_reduce", 9 * MIB, 8, {}, "doublering", "ai_cpu"),
        ("all_reduce", 9 * MIB, 8, {"deterministic": True}, "fullmesh", "ai_cpu"),
        ("all_gather", 4 * MIB, 8, {}, "fullmesh", "aiv"),
        (
            "all_gather",
            4 * MIB,
            32,
            {},
            "halvingdoubling",
            "ai_cpu_two_levels",
        ),
        ("all_gather", 4 * KIB, 8, {"engine": "ai_cpu"}, "fullmesh", "ai_cpu"),
        ("all_to_all", 64 * MIB, 8, {}, "fullmesh", "aiv_all_to_all"),
    ],
)
def test_what_atlas_a3_takes_in_aiv_mode(op, size, ranks, options, algorithm, engine):
    got = predicted(op, size, ranks, "atlas-a3-aiv", **options)
    assert (got.algorithm, got.engine) == (algorithm, engine)
    assert got == predicted(op, size, ranks, "atlas-a3-aiv", algorithm=algorithm, **options)


def test_auto_elsewhere():
    assert predicted("all_reduce", KIB, 8, BARE, algorithm="AUTO").algorithm == "fullmesh"
    quantized = predicted("all_reduce", MIB, 8, "ascend-950", algorithm="auto", format="mxfp8")
    assert (quantized.algorithm, quantized.engine) == ("oneshot", "aiv")
    layer = {"m": 512, "k": 512, "n": 512, "ranks": 8, "machine": "atlas-a3", "algorithm": "auto"}
    fused = [predict_fused(plan("all_gather_matmul", dtype=x, **layer)) for x in ("bf16", "int8")]
    got = [(each.algorithm, each.engine) for each in fused]
    assert got == [("doublering", "ai_cpu"), ("fullmesh", "aiv_fused")]
    with pytest.raises(ValueError, match="'auto' is a machine's choice"):
        mc2emu.spawn(lambda comm: comm.all_reduce(np.ones(4, "f4"), algorithm="auto"), 2)


def test_the_commands_take_auto(cli):
    flags = "--machine atlas-a3-aiv --ranks 4 --json"
    rows = json.loads(
        cli(f"compare all_reduce --m 1,4096 --algorithms auto --formats bf16 {flags}")[1]
    )
    assert [(row["algorithm"], row["auto"]) for row in rows] == [
        ("oneshot", True),
        ("doublering", True),
    ]
    sweep = "-b 4K -e 256K -f 64 -n 1 --algorithm auto --transport threads"
    rows = json.loads(cli(f"bench all_reduce {sweep} {flags}")[1])["rows"]
    assert [(row["predicted"]["algorithm"], row["wrong"]) for row in rows] == [
        ("oneshot", 0),
        ("fullmesh", 0),
    ]


def test_an_algorithms_name_does_not_change_its_time():
    copy = dataclasses.replace(BUILTIN["doublering"], name="mine")
    for size in 4 * KIB, 64 * MIB:
        own, other = (
            predicted("all_reduce", size, 8, "atlas-a3", algorithm=x) for x in (copy, "doublering")
        )
        assert own.time_us == other.time_us
    impostor = dataclasses.replace(TREE, name="fullmesh")
    got = predicted("all_reduce", MIB, 8, "atlas-a3", algorithm=impostor, format="bf16")
    assert got.uncalibrated[0].endswith("not your own fullmesh")


@pytest.mark.parametrize(
    ("places", "level", "rate"),
    [(None, "package", 2), ([1, 2], "server", 4), ([3, 4], "network", 1)],
)
def test_two_ranks_talk_at_the_rate_of_their_level(places, level, rate):
    machine = dataclasses.replace(LAYERED, package_gb_per_s=2, link_gb_per_s=4, network_gb_per_s=1)
    got = predicted("all_gather", 2 * MIB, 2, machine, places=places)
    assert got.time_us == pytest.approx(MIB / 1e3 / rate)
    assert got.bytes_by_level == {"package": 0, "server": 0, "network": 0} | {level: 2 * MIB}


def test_bytes_by_level():
    got = predicted("all_gather", 8 * KIB, 8, LAYERED, algorithm="fullmesh").bytes_by_level
    assert got == {"package": 8 * KIB, "server": 16 * KIB, "network": 32 * KIB}
    problem = {"m": 4, "k": 128, "n": 8, "ranks": 2, "dtype": "bf16", "machine": LAYERED}
    fused = predict_fused(plan("all_gather_matmul", places=[0, 4], **problem))
    assert fused.bytes_by_level["network"] == fused.wire_bytes == 2 * KIB


@pytest.mark.every_transport
def test_a_split_communicator_is_timed_at_its_ranks_places(world):
    def rank_main(comm):
        turned = comm.split(0, -comm.rank)
        group = turned.split(turned.rank % 2)
        with mc2emu.record(group) as recording:
            group.all_gather(np.ones(256, "f4"))
        return recording.predict(LAYERED)

    for rank, got in enumerate(world.run(rank_main)):
        places = [r for r in reversed(range(world.size)) if r % 2 == rank % 2]
        wanted = predicted("all_gather", KIB * len(places), len(places), LAYERED, places=places)
        assert (got.time_us, got.bytes_by_level) == (wanted.time_us, wanted.bytes_by_level)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"places": [0]}, "a die for each of 2 ranks"),
        ({"places": []}, "a die for each of 2 ranks"),
        ({"places": [1, 1]}, "each die once"),
        ({"places": [0, -1]}, "at least 0"),
        ({"places": 3}, "must be a list"),
        ({"engine": "ccu"}, "no engine 'ccu'; the machine names ai_cpu, ai_cpu_two_levels"),
    ],
)
def test_bad_places_and_engines(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        predicted("all_gather", KIB, 2, "atlas-a3", **options)


@pytest.mark.parametrize("name", ["atlas-a2", "atlas-a3", "ascend-950"])
def test_waiting_for_another_ranks_latency_is_latency(name):
    bounds = [predicted("all_reduce", x, 8, name, algorithm=TREE).bound for x in (4, 256 * MIB)]
    assert bounds == ["latency", "links"]


@pytest.mark.parametrize(
    ("key", "bound"),
    [("memory_gb_per_s", "memory"), ("vector_gops", "vector"), ("link_gb_per_s", "links")],
)
def test_the_bound_is_the_slow_part(key, bound):
    machine = dataclasses.replace(parse_machine("ascend-950"), **{key: 1})
    assert predicted("all_reduce", MIB, 8, machine, format="int8").bound == bound


def test_a_prediction_has_a_typical_error_or_a_reason():
    def verdict(**options):
        call = {"format": "bfloat16", "algorithm": "auto"} | options
        got = predicted("all_reduce", 4 * MIB, 4, "atlas-a3-aiv", **call)
        return got.typical_error, got.p90_error, got.uncalibrated

    median, p90, reasons = verdict()
    assert (0 < median < p90 < 0.35, reasons) == (True, ())
    for name, value, usual in (
        ("gather_format", "int8", "plain"),
        ("partial_format", "float32", "same"),
    ):
        reason = f"all_reduce was measured with {name} {usual}, not {value}"
        assert verdict(**{name: value}) == (None, None, (reason,))


def test_a_quantized_sum_is_backed_only_without_its_quantizing():
    call = {"shape": (1024, 8192), "format": "int8", "ranks": 2, "algorithm": "auto"}
    given, made = (
        predict_collective("all_reduce", machine="ascend-950dt", dtype=x, **call)
        for x in (None, "bf16")
    )
    assert given.uncalibrated == ()
    assert made.uncalibrated == (
        "quant_all_reduce was measured with input quantized, not unquantized",
    )
