"""Halving-doubling, the hierarchical algorithm, and a format for each level."""

import pickle
import random

import numpy as np
import pytest

import mc2emu
from mc2emu import quantize, reference
from mc2emu.algorithms import (
    BUILTIN,
    Algorithm,
    Receive,
    ScheduleError,
    Send,
    Sum,
    SumTree,
    hierarchical,
)
from mc2emu.collectives._program import Program
from mc2emu.reference._orders import reference_algorithm

from support import BF16, assert_same, bound, payloads

LEVELS = ["fullmesh", "doublering", "switchwing", "ring", "nhr", "halvingdoubling"]
RINGS = "hierarchical:ranks_per_server=3:within=doublering:between=halvingdoubling"


def spelt(tree):
    return tree if isinstance(tree, int) else ([*map(spelt, tree.terms)], tree.sent, tree.level)


def run(op, inputs, **options):
    return mc2emu.spawn(lambda comm: getattr(comm, op)(inputs[comm.rank], **options), len(inputs))


@pytest.mark.parametrize("size", [*range(1, 10), 12, 13])
def test_the_schedules_make_the_sums_that_the_reference_states(size):
    rng = random.Random(size)
    drawn = [hierarchical(rng.randint(1, 6), rng.choice(LEVELS[:5]), x) for x in LEVELS]
    for algorithm in *map(BUILTIN.get, ["halvingdoubling", "hierarchical", "pipeline"]), *drawn:
        algorithm.check("all_gather", size)
        for op in "reduce_scatter", "all_reduce":
            got, wanted = (
                [{piece: spelt(tree) for piece, tree in own.items()} for own in x.check(op, size)]
                for x in (algorithm, reference_algorithm(algorithm.name))
            )
            assert got == wanted, algorithm.name


def test_halving_and_doubling():
    def sent(*terms):
        return SumTree(terms, sent=True)

    def sizes(rank, size):
        steps = BUILTIN["halvingdoubling"].schedule("all_reduce", rank, size)
        return [sum(isinstance(action, Send) for action in step) for step in steps]

    trees = BUILTIN["halvingdoubling"].check("reduce_scatter", 5)
    assert trees[4][4, 0] == SumTree((SumTree((4, 2)), sent(3, sent(0, 1))))
    assert (sizes(5, 8), sizes(1, 5)) == ([4, 2, 1, 1, 2, 4], [5, 0])


@pytest.mark.parametrize(("within", "between"), [("int4", "int4"), ("int8", "int4")])
def test_qgz_and_sdp4bit_by_hand(within, between):
    inputs = payloads(4, (4, 256), within)
    x = [reference.dequantize(q) for q in inputs]
    options = {"algorithm": hierarchical(2), "partial_format": [within, between]}
    for b, got in enumerate(run("reduce_scatter", inputs, out_dtype="float32", **options)):
        near, far = x[b] + x[b ^ 1], x[b ^ 2] + x[b ^ 3]
        assert_same(got, (near + reference.dequantize(quantize(far, between)))[b : b + 1])


@pytest.mark.parametrize("algorithm", ["halvingdoubling", "hierarchical:ranks_per_server=2", RINGS])
@pytest.mark.parametrize("size", [1, 4, 7])
def test_formats_by_level(algorithm, size):
    rng = random.Random(f"{algorithm} {size}")
    formats = ["int8", "int4_g32", "mxfp4", "bfloat16", "float16", "float32"]
    for op in ["reduce_scatter", "all_reduce"] * 4:
        format, shape = rng.choice(formats), (9, 300)
        inputs = payloads(size, shape, format)
        options = {"algorithm": algorithm, "partial_format": rng.choices(formats, k=2)}
        if op == "all_reduce":
            options["gather_format"] = rng.choice([None, *formats])

        def job(comm, op=op, inputs=inputs, options=options):
            return getattr(comm, op)(inputs[comm.rank], **options), comm.stats.bytes_sent

        got, sent = zip(*mc2emu.spawn(job, size), strict=True)
        assert_same(list(got), getattr(reference, op)(inputs, **options))
        assert op != "all_reduce" or len({x.tobytes() for x in got}) == 1
        predicted = mc2emu.predict_collective(op, shape=shape, format=format, ranks=size, **options)
        assert predicted.bytes_sent == sent


def test_each_level_carries_its_format_on_any_machine():
    algorithm = hierarchical(8, within="doublering")
    options = {"algorithm": algorithm, "partial_format": "int8,mxfp4", "format": "int8"}
    a2, a3 = (
        mc2emu.predict_collective(
            "reduce_scatter", shape=(16, 1024), ranks=16, machine=m, **options
        )
        for m in ("atlas-a2", "atlas-a3")
    )
    int8, mxfp4 = (quantize(np.ones(1024), name).nbytes for name in ("int8", "mxfp4"))
    assert a2.bytes_sent == a3.bytes_sent == (14 * int8 + mxfp4,) * 16
    assert (a2.bytes_by_level["network"], a3.bytes_by_level["network"]) == (16 * mxfp4, 0)


def test_a_sum_sent_at_two_levels_and_one_passed_on():
    # Ranks 2 and 3 each finish the sum. That of ranks 0 and 1 reaches rank 3 by way of rank 4.
    steps = [
        [[Send(1, 0)], [Receive(2, 0)]],
        [
            [Receive(0, 0), Sum((1, 0), 0)],
            [Send(2, 0, level=1), Send(4, 0, level=2), Receive(2, 0)],
        ],
        [
            [Send(3, 0), Receive(1, 0), Receive(3, 0), Receive(4, 0), Sum((1, 2, 3, 4), 0)],
            [Send(0, 0), Send(1, 0, level=1)],
        ],
        [
            [Send(2, 0), Receive(2, 0), Receive(4, 0), Receive(4, 0), Sum((2, 3, 4, 4), 0)],
            [Send(4, 0)],
        ],
        [
            [Send(2, 0, level=1), Receive(1, 0)],
            [Send(3, 0), Sum((1,), 0)],
            [Send(3, 0), Receive(3, 0)],
        ],
    ]
    algorithm = Algorithm("mine", all_reduce=lambda rank, _: steps[rank], blocks=1)
    assert algorithm.check("all_reduce", 5)[3][0, 0].terms[-1].level == 2
    inputs = payloads(5, (300,), "float32")
    options = {"algorithm": algorithm, "partial_format": ["int8", "float16", "mxfp4"]}
    assert_same(run("all_reduce", inputs, **options), reference.all_reduce(inputs, **options))


@pytest.mark.parametrize("op", ["matmul_all_reduce", "matmul_reduce_scatter"])
def test_a_fused_operator(op):
    rng = np.random.default_rng(0)
    a, b = (list(rng.integers(-9, 9, (6, *x)).astype(BF16)) for x in ((12, 16), (16, 256)))
    options = {"algorithm": RINGS, "comm_format": "int8", "partial_format": ("int8", "int4")}
    got = mc2emu.spawn(lambda comm: getattr(comm, op)(a[comm.rank], b[comm.rank], **options), 6)
    assert_same(got, getattr(reference, op)(a, b, **options))


def test_an_addition_names_its_sum():
    options = {"algorithm": hierarchical(2), "gather_format": "int8"}
    call = bound("all_reduce", 4, (512,), "int4", **options).turn
    ids = [[addition.sum_id for addition in step.additions] for step in Program(call, 3).steps]
    assert ids == [[(2, 2)] * 2, [(0, 4)] * 2, [(0, 4)], [(0, 4)] * 2]


def test_trees_that_differ_in_their_level_are_not_equal():
    _, tree = hierarchical(2).check("reduce_scatter", 4)[0][0, 0].terms
    assert tree == pickle.loads(pickle.dumps(tree)) == SumTree((2, 3), sent=True, level=1)
    assert tree != SumTree((2, 3), sent=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "hierarchical:4"}, "hierarchical takes ranks_per_server"),
        ({"algorithm": "hierarchical:ranks_per_server=2,within=doublering"}, "ranks_per_server"),
        ({"algorithm": "hierarchical:ranks_per_server=0"}, "ranks_per_server"),
        ({"algorithm": "hierarchical:between=oneshot"}, "between"),
        ({"algorithm": "hierarchical:within=oneshot"}, "within"),
        ({"algorithm": "fullmesh:ranks_per_server=2"}, "algorithm must be one of"),
        ({"partial_format": []}, "a format for each level"),
        ({"partial_format": ["int8", None]}, "a format for each level"),
        ({"partial_format": "int8,fp7"}, "'fp7' is not a format"),
    ],
)
def test_bad_options(options, message):
    inputs = payloads(2, (8,), "float32")
    with pytest.raises(ValueError, match=message):
        reference.all_reduce(inputs, **options)
    with pytest.raises(ValueError, match=message):
        mc2emu.predict_collective("all_reduce", shape=8, format="float32", ranks=2, **options)


@pytest.mark.parametrize("level", [-1, 16, "far"])
def test_a_bad_level(level):
    algorithm = Algorithm("mine", all_gather=lambda r, _: [[Send(1 - r, r, level=level)]])
    with pytest.raises(ScheduleError, match="must name a level from 0 to 15"):
        algorithm.check("all_gather", 2)


@pytest.mark.parametrize("level", ["within", "between"])
@pytest.mark.parametrize(
    ("action", "message"),
    [
        (Send(2, 0), "must name another rank"),
        (Send(1, 5), "names no piece"),
        (Send(1, 0, lane=3), "names no piece"),
        (Sum((0, 7), 0), "names rank 7"),
        ("send", "is not a Send"),
    ],
)
def test_a_level_is_checked_in_its_own_numbers(level, action, message):
    mesh = BUILTIN["fullmesh"]

    def broken(rank, size):
        yield [] if rank else [action]
        yield from mesh.reduce_scatter(rank, size)

    mine = Algorithm("mine", reduce_scatter=broken, all_gather=mesh.all_gather)
    with pytest.raises(ScheduleError, match=f"mine reduce_scatter on 2 ranks: .*{message}"):
        hierarchical(2, **{level: mine}).check("reduce_scatter", 4)


def test_a_server_must_add_last_on_the_owner():
    algorithm = hierarchical(3, within=BUILTIN["halvingdoubling"])
    with pytest.raises(ScheduleError, match="halvingdoubling adds block 1 lane 0 on another rank"):
        algorithm.check("all_reduce", 6)


@pytest.mark.parametrize("shape", [(5, 200), (3, 20), (1000,)])
def test_groups_that_do_not_divide_each_other(shape):
    def encode(x):
        return (x - x[:, :1]).astype("f2").view("u1")

    codec = mc2emu.Codec("less_first", 24, 48, encode, lambda data: data.view("f2"))
    inputs = payloads(2, shape, "mxfp8")
    options = {"algorithm": hierarchical(1, between="doublering"), "gather_format": codec}
    assert bound("all_reduce", 2, shape, "mxfp8", **options).turn.unit == 96
    total = quantize(reference.dequant_sum(inputs), codec).dequantize()
    assert_same(run("all_reduce", inputs, out_dtype="float32", **options), [total] * 2)
