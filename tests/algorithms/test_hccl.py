"""HCCL's own algorithms: examples worked by hand from its source, and the reference."""

import dataclasses
import random

import numpy as np
import pytest

import mc2emu
from mc2emu import reference
from mc2emu.algorithms import Send
from mc2emu.algorithms._builtin import parse_algorithm
from mc2emu.machines._files import parse_machine
from mc2emu.study.compare._replay import replayed_sums

from support import assert_same, bound, payloads

OF_2, OF_4 = "hierarchical:ranks_per_server=2", "hierarchical:ranks_per_server=4"
SMALL_WINDOW = dataclasses.replace(parse_machine("atlas-a2"), window_mib=17 / 1024)


def added(tree, inputs):
    """Add by a tree of pairs, rounding to the inputs' dtype at each addition."""
    return (
        inputs[tree] if isinstance(tree, int) else added(tree[0], inputs) + added(tree[1], inputs)
    )


def shifted(tree, by, size):
    return (tree + by) % size if isinstance(tree, int) else [shifted(x, by, size) for x in tree]


def terms(size, length):
    return list(np.random.default_rng(size).standard_normal((size, length)).astype(np.float16))


def run(op, inputs, machine=None, **options):
    """Return rank 0's result, having checked all ranks' bits and bytes."""

    def job(comm):
        return getattr(comm, op)(inputs[comm.rank], **options), comm.stats.bytes_sent

    got, sent = zip(*mc2emu.spawn(job, len(inputs), machine=machine), strict=True)
    assert_same(list(got), getattr(reference, op)(inputs, machine=machine, **options))
    x = inputs[0]
    call = {"shape": x.shape, "format": getattr(x, "format", None) or x.dtype, "ranks": len(inputs)}
    assert mc2emu.predict_collective(op, machine=machine, **call, **options).bytes_sent == sent
    return got[0]


def sends(algorithm, op, rank, size):
    steps = parse_algorithm(algorithm).schedule(op, rank, size)
    return [[(x.to, x.block) for x in step if isinstance(x, Send)] for step in steps]


@pytest.mark.parametrize(
    ("algorithm", "size", "tree"),
    [
        ("ring", 5, ((((1, 2), 3), 4), 0)),
        ("nhr", 6, (((0, 1), (2, 3)), (4, 5))),
        ("halvingdoubling", 6, (((0, 1), 4), ((2, 3), 5))),
        ("pipeline:ranks_per_server=1", 5, ((((4, 3), 2), 1), 0)),
        ("pipeline:ranks_per_server=2", 6, (((((4, 5), 2), 3), 0), 1)),
        (f"{OF_2}:between=ring:first=between", 6, (((2, 4), 0), ((3, 5), 1))),
    ],
)
def test_the_first_block(algorithm, size, tree):
    inputs = terms(size, 256 * size)
    assert_same(run("reduce_scatter", inputs, algorithm=algorithm), added(tree, inputs)[:256])


@pytest.mark.parametrize(
    ("algorithm", "size", "tree"),
    [
        ("doubling", 8, (((0, 1), (2, 3)), ((4, 5), (6, 7)))),
        ("doubling", 6, (((0, 4), (1, 5)), (2, 3))),
        ("nhr_oneshot", 6, (((0, 1), (2, 3)), (4, 5))),
        (f"{OF_2}:between=nhr_oneshot", 6, (((0, 1), (2, 3)), (4, 5))),
    ],
)
def test_whole_tensors(algorithm, size, tree):
    inputs = terms(size, 500)
    assert_same(run("all_reduce", inputs, algorithm=algorithm), added(tree, inputs))


@pytest.mark.parametrize(
    ("algorithm", "tree", "owners", "loop", "length"),
    [
        ("ring", ((((1, 2), 3), 4), 0), range(5), 8704, 1792),
        ("nhr", (((0, 1), (2, 3)), (4, 5)), [0, 2, 4, 1, 3, 5], 8704, 1472),
        ("nhr", (((0, 1), (2, 3)), ((4, 5), (6, 7))), [0, 4, 2, 6, 1, 5, 3, 7], 8704, 1088),
        ("pipeline:ranks_per_server=1", ((2, 1), 0), range(3), 1536, 512),
    ],
)
def test_slices_and_their_owners_in_each_window(algorithm, tree, owners, loop, length):
    """A window of 17 KiB holds 8,704 float16, in slices that are multiples of 64."""
    size = len(owners)
    inputs, at = terms(size, 2 * loop), np.arange(2 * loop)
    sums = np.array([added(shifted(tree, owner, size), inputs) for owner in owners])
    got = run("all_reduce", inputs, SMALL_WINDOW, algorithm=algorithm)
    assert_same(got, sums[at % loop // length, at])


@pytest.mark.parametrize("within", ["fullmesh", "doubling"])
def test_each_level_cuts_the_slices_of_the_one_below(within):
    inputs = terms(6, 1000)
    sums = [added(shifted((((2, 3), (4, 5)), (0, 1)), 2 * x, 6), inputs) for x in range(3)]
    lengths = [192, 192, 128, 192, 192, 104] if within == "fullmesh" else [384, 384, 232]
    servers = np.repeat(np.arange(len(lengths)) % 3, lengths)
    got = run("all_reduce", inputs, algorithm=f"{OF_2}:within={within}:between=ring")
    assert_same(got, np.choose(servers, sums))


def test_a_servers_two_rings_take_the_halves_of_its_slices():
    inputs = terms(12, 4 * 384)
    # The first of four slices has 192 elements on each ring, and 128 for each of three servers.
    ways = (((1, 2), 3), 0), (((3, 2), 1), 0)
    rings = [[added(shifted(way, 4 * x, 12), inputs) for x in range(3)] for way in ways]
    sums = np.array([[added(shifted(((1, 2), 0), x, 3), own) for x in range(3)] for own in rings])
    got = run("all_reduce", inputs, algorithm=f"{OF_4}:within=doublering:between=ring")
    at = np.arange(384)
    assert_same(got[:384], sums[at // 192, at // 128, at])


def test_the_steps():
    assert sends("nhr", "reduce_scatter", 0, 6) == [[(5, 5), (5, 3), (5, 1)], [(4, 4)], [(2, 2)]]
    assert sends("nhr", "all_gather", 0, 6) == [[(4, 0)], [(2, 0)], [(1, 0), (1, 4), (1, 2)]]
    assert sends("ring", "all_gather", 0, 4) == [[(1, 0)], [(1, 3)], [(1, 2)]]
    # A pipeline's step sends to the server before, while the mesh works on the next blocks.
    steps = sends("pipeline:ranks_per_server=2", "all_reduce", 0, 6)
    assert steps[:3] == [[(1, 3)], [(4, 2), (1, 5)], [(4, 4), (1, 1)]]
    assert steps[3:] == [[(1, 0), (4, 0)], [(1, 2), (4, 2)], [(1, 4)]]
    assert sends("pipeline:ranks_per_server=2", "all_gather", 0, 6)[0] == [(1, 0), (2, 0)]


@pytest.mark.parametrize("algorithm", ["ring", "nhr", "doubling", "pipeline", "nhr_oneshot"])
def test_the_programs_of_2_to_33_ranks_have_the_references_bits(algorithm):
    for size in range(2, 34):
        format = "int8_g32" if size % 3 == 0 else "bfloat16"
        inputs = payloads(size, (3, 23 * size), format)
        got = replayed_sums(
            bound("all_reduce", size, (3, 23 * size), format, algorithm=algorithm).turn, inputs
        )
        assert_same(got, reference.all_reduce(inputs, algorithm=algorithm)[: len(got)])


@pytest.mark.parametrize(
    ("algorithm", "size"),
    [
        ("nhr", 7),
        ("doubling", 7),
        ("pipeline:ranks_per_server=3", 7),
        (f"{OF_4}:within=doublering:between=nhr", 16),
        (f"{OF_4}:within=doublering:between=nhr", 10),
        (f"{OF_4}:within=doubling:between=nhr", 12),
        ("hierarchical:ranks_per_server=3:within=halvingdoubling:between=nhr:first=between", 9),
        (f"{OF_2}:between=doubling", 7),
        (f"{OF_2}:between=ring:servers_per_supernode=2:across=nhr", 16),
        (f"{OF_2}:between=nhr:servers_per_supernode=3:across=nhr_oneshot", 9),
    ],
)
def test_on_ranks(algorithm, size):
    rng = random.Random(algorithm)
    for op in parse_algorithm(algorithm).ops:
        run(op, payloads(size, (size + 1, 700), "bfloat16"), SMALL_WINDOW, algorithm=algorithm)
    levels = rng.sample(["int8_g32", "mxfp4", "float16"], 3)
    run("all_reduce", payloads(size, (5, 96), "mxfp8"), algorithm=algorithm, partial_format=levels)


@pytest.mark.parametrize("name", ["pipeline", "hierarchical:ranks_per_server=auto:between=nhr"])
def test_servers_that_are_left_open_are_the_machines(name):
    def chosen(machine, **call):
        call = {"shape": 999, "format": "float16", "ranks": 32, "algorithm": name, **call}
        return mc2emu.predict_collective("all_reduce", machine=machine, **call).algorithm

    assert chosen(None) == name
    assert "ranks_per_server=16" in chosen("atlas-a3")
    assert "ranks_per_server=4" in chosen("atlas-a2", places=range(0, 64, 2))
    of_3, inputs = dataclasses.replace(SMALL_WINDOW, ranks_per_server=3), terms(9, 999)
    spelt = run("all_reduce", inputs, SMALL_WINDOW, algorithm=f"{name}:ranks_per_server=3")
    assert_same(run("all_reduce", inputs, of_3, algorithm=name), spelt)


def test_a_machines_rule_names_its_levels(tmp_path):
    (path := tmp_path / "mine.toml").write_text(
        'base = "atlas-a2"\nranks_per_server = 2\n[[auto]]\nops = ["all_reduce"]\n'
        'algorithm = "hierarchical:ranks_per_server=auto:between=ring"\n'
    )
    inputs = terms(6, 1000)
    wanted = reference.all_reduce(inputs, algorithm=f"{OF_2}:between=ring")[0]
    assert_same(run("all_reduce", inputs, path), wanted)
    assert not bound("all_reduce", 6, (1000,), "float16", path).refusals


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (f"{OF_4}:first=between", "needs full servers"),
        (f"{OF_4}:within=doubling", "needs full servers"),
        ("hierarchical:ranks_per_server=3:within=doubling", "within.*3"),
        ("hierarchical:across=nhr", "give both or neither"),
        ("hierarchical:first=between:between=doubling", "between"),
        ("pipeline:within=ring", "pipeline takes ranks_per_server"),
    ],
)
def test_levels_that_do_not_fit(algorithm, message):
    with pytest.raises(ValueError, match=message):
        reference.all_reduce(terms(6, 8), algorithm=algorithm)
    with pytest.raises(ValueError, match=message):
        bound("all_reduce", 6, (8,), "float16", algorithm=algorithm).agreed()
