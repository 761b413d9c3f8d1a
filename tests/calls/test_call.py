"""What every Call does: it is bound once, knows its outputs, and lists sound jobs."""

import numpy as np
import pytest

import mc2emu
from mc2emu import reference
from mc2emu._operators import OPERATORS, ROOTED
from mc2emu.calls._call import bind
from mc2emu.calls._jobs import COMM, CUBE, Job, JobGraph
from mc2emu.formats._tensor import spec_of
from mc2emu.machines._target import target_of
from mc2emu.runtime._communicator import perform
from mc2emu.testing import assert_matches
from mc2emu.timing._predict import predict

from support import BARE, BF16, assert_same, bound, payloads


@pytest.mark.parametrize("op", OPERATORS)
def test_outputs_describe_the_results(op):
    operator = OPERATORS[op]
    sizes = {"m": 16, "k": 32, "n": 64} if "k" in operator.workload.small else {}
    workload = operator.workload.of(operator, operator.ranks or 4, sizes, {})

    def rank_main(comm):
        arguments = workload.arguments(comm.rank, 0, {}, {})
        call, result = perform(
            comm, bind(operator, comm.size, arguments, target_of(None)), arguments
        )
        results = result if isinstance(result, tuple) else [result]
        wanted = call.outputs(comm.rank)
        return wanted, tuple(map(spec_of, results[: len(wanted)]))

    for wanted, got in mc2emu.spawn(rank_main, workload.ranks):
        assert got == wanted


@pytest.mark.parametrize("op", ["all_reduce", "all_to_all", "matmul_all_reduce", "moe_dispatch"])
def test_a_repeated_call_is_bound_once(op, monkeypatch):
    family, binds = OPERATORS[op].family, []
    original = family.bind
    monkeypatch.setattr(family, "bind", lambda request: binds.append(request) or original(request))
    x = np.ones((3, 37), BF16)  # a shape that no other test has bound
    others = {"matmul_all_reduce": [x.T], "moe_dispatch": [np.zeros((3, 1), int), 1]}.get(op, [])
    mc2emu.spawn(lambda comm: [getattr(comm, op)(x.copy(), *others) for _ in range(3)], 1)
    assert len(binds) == 1


def test_an_unknown_dependency_is_an_error():
    multiply, reduce = Job(CUBE, "multiply", 0, ()), Job(COMM, "reduce", 0, ())
    JobGraph([multiply, reduce._replace(after=(multiply.key,))]).checked()
    with pytest.raises(RuntimeError, match=r"waits for \(\('multiply', 1\),\)"):
        JobGraph([multiply, reduce._replace(after=(("multiply", 1),))]).checked()


def test_a_refusal_is_a_record():
    [refusal] = bound("quant_all_reduce", 16, (16, 1024), "int8", "ascend-950").refusals
    assert (refusal.subject, refusal.argument, refusal.value) == ("quant_all_reduce", "ranks", "16")
    assert refusal == "quant_all_reduce takes ranks 2, 4 or 8, not 16"


@pytest.mark.every_transport
@pytest.mark.parametrize("op", ["broadcast", "reduce", "gather", "scatter"])
def test_a_collective_with_a_root_sends_what_is_predicted(world, op):
    size, xs = world.size, payloads(world.size, (7, 33), "float16")
    for root in {0, size // 2, size - 1}:

        def rank_main(comm, root=root):
            arguments = {"x": xs[comm.rank], "root": root}
            call, result = perform(
                comm, bind(ROOTED[op], size, arguments, target_of(None)), arguments
            )
            return result, comm.stats.bytes_sent, predict(call).bytes_sent

        got, sent, predicted = zip(*world.run(rank_main), strict=True)
        assert sent == predicted[0]
        if op == "broadcast":
            assert_same(list(got), [xs[root]] * size)
        elif op == "scatter":
            assert_same(list(got), np.array_split(xs[root], size))
        else:
            assert_same(got[root], reference.all_reduce(xs)[0] if op == "reduce" else np.vstack(xs))
            assert sum(x.size for x in got) == got[root].size


@pytest.mark.parametrize("gather_format", [None, "int8"])
@pytest.mark.parametrize(
    ("ranks", "algorithm"),
    [
        (3, "halvingdoubling"),
        (6, "halvingdoubling"),
        (6, "hierarchical:ranks_per_server=2:between=halvingdoubling"),
    ],
)
def test_a_reduce_whose_root_finishes_another_ranks_sum(ranks, algorithm, gather_format):
    xs = payloads(ranks, (7, 300), "float16")
    options = {"algorithm": algorithm, "gather_format": gather_format}
    for root in range(ranks):

        def rank_main(comm, root=root):
            arguments = {"x": xs[comm.rank], "root": root, **options}
            call, result = perform(
                comm, bind(ROOTED["reduce"], ranks, arguments, target_of(None)), arguments
            )
            return result, comm.stats.bytes_sent, predict(call).bytes_sent

        got, sent, predicted = zip(*mc2emu.spawn(rank_main, ranks), strict=True)
        assert_same(got[root], reference.all_reduce(xs, **options)[0])
        assert sent == predicted[0]


@pytest.mark.parametrize(
    ("op", "ranks", "steps", "sent"),
    [
        ("send", 2, 1, 1),
        ("scatter", 8, 1 / 8, 7 / 8),
        ("gather", 8, 1, 7),
        ("broadcast", 8, 2 / 8, 7),  # a scatter, and an all-gather
        ("reduce", 8, 2 / 8, 7 + 7 / 8),  # a reduce-scatter, and a gather
    ],
)
def test_the_time_of_a_collective_with_a_root_on_a_mesh(op, ranks, steps, sent):
    got = mc2emu.predict_collective(
        op, shape=(8, 1000), format="float32", ranks=ranks, machine=BARE
    )
    assert (got.time_us, got.wire_bytes) == (pytest.approx(32 * steps), 32_000 * sent)


@pytest.mark.every_transport
@pytest.mark.parametrize("algorithm", ["fullmesh", "doublering", "halvingdoubling"])
@pytest.mark.parametrize("format", ["float16", "mxfp8", "int4_sr", "nvfp4"])
def test_a_small_sum_is_right_each_time_that_it_is_repeated(world, algorithm, format):
    inputs = [payloads(world.size, (5, 160), format, seed) for seed in range(4)]

    def rank_main(comm):
        results, sent = [], []
        for step, xs in enumerate(inputs):
            x, options = xs[comm.rank], {"algorithm": algorithm, "seed": step}
            out = x.copy() if step == 3 and format == "float16" else None
            results.append(comm.all_reduce(x if out is None else out, out=out, **options))
            results.append(comm.reduce_scatter(x, **options))
            sent.append(comm.stats.bytes_sent)
        assert sent == [sent[0] * (step + 1) for step in range(4)]
        return results

    wanted = [
        op(xs, algorithm=algorithm, seed=step)
        for step, xs in enumerate(inputs)
        for op in (reference.all_reduce, reference.reduce_scatter)
    ]
    for got, own in zip(zip(*world.run(rank_main), strict=True), wanted, strict=True):
        assert_same(list(got), own)


def test_a_golden_has_its_machines_bits():
    xs = payloads(4, (64, 1024), "float16")
    dumps = mc2emu.spawn(lambda comm: comm.all_reduce(xs[comm.rank]), 4, machine="atlas-a3")
    assert_matches(dumps, "all_reduce", xs, machine="atlas-a3")
    with pytest.raises(AssertionError):
        assert_matches(dumps, "all_reduce", xs)
