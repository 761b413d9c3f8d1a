"""A symmetric schedule is checked, lowered and priced once, with the results of any other."""

import dataclasses
import pickle
import random

import numpy as np
import pytest

import mc2emu
from mc2emu import reference
from mc2emu.algorithms import BUILTIN, Algorithm, Receive, ScheduleError, Send, Sum, symmetric
from mc2emu.algorithms._builtin import parse_algorithm
from mc2emu.collectives._program import Program
from mc2emu.machines._files import parse_machine
from mc2emu.timing._routes import assign_links
from mc2emu.timing._traffic import load_of

import support
from support import assert_same, payloads

OPS = "reduce_scatter", "all_gather", "all_reduce", "all_to_all"


def _fold(size):
    """Bruck's pattern as a reduce-scatter: partial sums travel, at two levels."""
    while size > 1:
        half, moved = (size + 1) // 2, size // 2
        yield [
            *(Send(half, half + b, level=half % 2) for b in range(moved)),
            *(Receive(-half, b) for b in range(moved)),
            *(Sum((0, -half), b) for b in range(moved)),
        ]
        size = half


FOLD = Algorithm("fold", reduce_scatter=symmetric(_fold), all_gather=BUILTIN["fullmesh"].all_gather)
SYMMETRIC = [*(BUILTIN[x] for x in ("fullmesh", "doublering", "switchwing", "oneshot")), FOLD]
CALLS = [pytest.param(x, op, id=f"{x.name}-{op}") for x in SYMMETRIC for op in x.ops]


def general(algorithm):
    """Hide an algorithm's symmetry."""
    own = {op: getattr(algorithm, op) for op in OPS if getattr(algorithm, op)}
    hidden = {op: lambda rank, size, f=f: f(rank, size) for op, f in own.items()}
    return dataclasses.replace(algorithm, **hidden)


def bound(op, size, algorithm, format="bfloat16", shape=(64, 256), **options):
    return support.bound(op, size, shape, format, algorithm=algorithm, **options).turn


@pytest.mark.parametrize(("algorithm", "op"), CALLS)
@pytest.mark.parametrize("size", [2, 3, 8, 11])
def test_every_rank_has_the_same_program(algorithm, op, size):
    choices = [{}, {"format": "int8"}]
    if op in ("reduce_scatter", "all_reduce"):
        choices.append({"format": "mxfp8", "partial_format": "int8,float16"})
        if algorithm.reorderable:
            choices += [{"deterministic": True}, {"deterministic": True, "format": "int8"}]
    for options in choices:
        once, each = (bound(op, size, x, **options) for x in (algorithm, general(algorithm)))
        assert [len(call.trace().steps) for call in (once, each)] == [1, size]
        assert once.rounds_partial_sums == each.rounds_partial_sums
        assert once.trace().most_values == each.trace().most_values
        for rank in range(size):
            ours, theirs = Program(once, rank), Program(each, rank)
            assert (ours.slots, ours.steps) == (theirs.slots, theirs.steps)


def assert_same_times(ours, theirs):
    for name in "bytes_sent", "bytes_by_level", "bound":
        assert getattr(ours, name) == getattr(theirs, name)
    for name in "time_us", "comm_us", "unfused_us":
        assert getattr(ours, name) == pytest.approx(getattr(theirs, name), rel=1e-12)
    assert [x[:3] for x in ours.timeline] == [x[:3] for x in theirs.timeline]
    times = ([x[3:5] for x in own.timeline] for own in (ours, theirs))
    np.testing.assert_allclose(*times, rtol=1e-12)


@pytest.mark.parametrize(("algorithm", "op"), CALLS)
@pytest.mark.parametrize("machine", ["atlas-a2", "atlas-a3", "ascend-950"])
def test_the_same_prediction(algorithm, op, machine):
    rng, hidden = random.Random(f"{algorithm.name} {op} {machine}"), general(algorithm)
    # A chip cuts a sum by bytes only under its own algorithm, which the hidden one is not.
    machine = dataclasses.replace(parse_machine(machine), soc="")
    for ranks in 6, 16, 32:
        format = rng.choice(["bfloat16", "mxfp8"])
        scattered = rng.sample(range(64), ranks)
        for rows, places in (4 * ranks, None), (rng.randint(1, 99), None), (ranks, scattered):
            call = {"shape": (rows, 8192), "format": format, "ranks": ranks, "places": places}
            ours, theirs = (
                mc2emu.predict_collective(op, machine=machine, algorithm=x, **call)
                for x in (algorithm, hidden)
            )
            assert_same_times(ours, theirs)


@pytest.mark.parametrize("op", ["reduce_scatter", "all_gather", "all_reduce"])
@pytest.mark.parametrize(
    ("name", "ranks", "is_symmetric"),
    [
        ("hierarchical", 32, True),
        ("hierarchical:ranks_per_server=4:within=doublering:between=switchwing", 24, True),
        ("hierarchical:ranks_per_server=16:within=switchwing:between=doublering", 32, True),
        ("hierarchical:ranks_per_server=3:between=halvingdoubling", 24, True),
        (
            "hierarchical:ranks_per_server=4:within=halvingdoubling:between=nhr:first=between",
            24,
            True,
        ),
        (
            "hierarchical:ranks_per_server=4:between=ring:servers_per_supernode=3:across=nhr",
            24,
            True,
        ),
        ("pipeline:ranks_per_server=4", 24, True),
        ("halvingdoubling", 16, True),
        ("hierarchical:ranks_per_server=5", 12, False),
        ("hierarchical:ranks_per_server=4:between=halvingdoubling", 12, False),
    ],
)
def test_two_levels_are_symmetric_if_both_are_and_the_servers_are_full(
    op, name, ranks, is_symmetric
):
    algorithm = parse_algorithm(name)
    once, each = (bound(op, ranks, x, "int8") for x in (algorithm, general(algorithm)))
    assert len(once.trace().steps) == (1 if is_symmetric else ranks)

    def additions(program):
        """The slots' order may differ."""
        slots, added = program.slots, (x for step in program.steps for x in step.additions)
        return {(slots[x.out], *(slots[term] for term in x.terms), *x[2:]) for x in added}

    for rank in 1, ranks - 2:
        assert additions(Program(once, rank)) == additions(Program(each, rank))
    for rows in 4 * ranks, ranks + 9:
        call = {"shape": (rows, 8192), "format": "bfloat16", "ranks": ranks}
        both = algorithm, general(algorithm)
        assert_same_times(*(mc2emu.predict_collective(op, algorithm=x, **call) for x in both))


@pytest.mark.parametrize("name", ["fullmesh", "doublering"])
def test_the_same_plan(name):
    problem = {"m": 2048, "k": 1024, "n": 4096, "ranks": 32, "dtype": "bfloat16"}
    ours, theirs = (
        mc2emu.plan("matmul_all_reduce", **problem, algorithm=x)
        for x in (BUILTIN[name], general(BUILTIN[name]))
    )
    assert ours.tiling == theirs.tiling
    assert_same_times(*map(mc2emu.predict_fused, (ours, theirs)))


@pytest.mark.parametrize(("rows", "priced"), [(64, 8), (63, 64)])
def test_one_server_stands_for_all_if_blocks_are_alike(rows, priced):
    load = load_of(bound("reduce_scatter", 64, "doublering", shape=(rows, 256)))
    assert assign_links(load, parse_machine("atlas-a2"))[0].period == priced


@pytest.mark.parametrize("size", [1, 5, 8])
def test_a_users_symmetric_algorithm(size):
    inputs = payloads(size, (9, 300), "int8")
    options = {"algorithm": pickle.loads(pickle.dumps(FOLD)), "partial_format": "int4,mxfp8"}
    got = mc2emu.spawn(lambda comm: comm.all_reduce(inputs[comm.rank], **options), size)
    assert_same(got, reference.all_reduce(inputs, **options))


def test_the_same_verdict_on_damaged_schedules():
    rng, verdicts = random.Random(0), []
    for _ in range(300):
        size, algorithm = rng.randint(2, 5), rng.choice([FOLD, BUILTIN["doublering"]])
        steps = [list(step) for step in algorithm.schedule("all_reduce", 0, size)]
        action = (step := rng.choice(steps)).pop(rng.randrange(len(step)))
        if rng.random() < 0.5:
            action = dataclasses.replace(action, block=rng.randrange(size))
        rng.choice([step, *steps, []]).append(action)
        mine = Algorithm("mine", all_reduce=symmetric(lambda _, x=steps: x), lanes=algorithm.lanes)
        for each in mine, general(mine):
            try:
                verdicts.append(bool(bound("all_reduce", size, each).trace()))
            except ScheduleError:
                verdicts.append(False)
    assert verdicts[::2] == verdicts[1::2]
    assert 50 < sum(verdicts[::2]) < 250


def test_blocks_that_do_not_rotate_as_the_collectives_do():
    # Right for rank 0 if blocks rotated, but they are stated to stay.
    steps = symmetric(lambda size: [[Send(1, 0), Receive(1, 1)]], blocks="fixed")
    with pytest.raises(ScheduleError, match="used before it has been received"):
        bound("all_gather", 2, Algorithm("mine", all_gather=steps)).trace()


def test_bad_arguments():
    with pytest.raises(ValueError, match="blocks must be one of fixed, ranks, pairs, got 2"):
        symmetric(_fold, blocks=2)
    with pytest.raises(TypeError, match="steps must be a function of the size"):
        symmetric([])


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (None, "must yield or return its steps, got None"),
        ([Send(1, 0)], "a step must be a list"),
        ([["send"]], "is not a Send"),
        ([[Send("next", 0)]], "must name another rank"),
        ([[Send(1, None)]], "names no piece"),
        ([[Sum(np.arange(2), 0)]], "terms of a Sum must be ranks or tuples"),
        ([[Sum(iter([0, 1]), 0)]], "terms of a Sum must be ranks or tuples"),
    ],
)
def test_malformed_steps(steps, message):
    for schedule in symmetric(lambda _: steps), lambda rank, size: steps:
        with pytest.raises(ScheduleError, match=f"^mine all_reduce on 2 ranks: .*{message}"):
            bound("all_reduce", 2, Algorithm("mine", all_reduce=schedule)).trace()
