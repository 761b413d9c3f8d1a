"""Bad or mismatched arguments raise on every rank, and leave the communicator usable."""

import re

import numpy as np
import pytest

from mc2emu import predict_collective, quantize, reference, spawn
from mc2emu.algorithms import Algorithm

from support import assert_same, example

X = np.ones((4, 64), np.float32)
Q = quantize(X, "mxfp8")
RING = example("ring")


def errors(world, call):
    """Return what each rank raises, having checked that the next call works."""

    def job(comm):
        with pytest.raises((TypeError, ValueError, RuntimeError, ZeroDivisionError)) as caught:
            call(comm)
        assert (comm.all_reduce(X) == comm.size).all()
        return caught.type, str(caught.value)

    return world.run(job)


BAD = [
    (lambda c: c.all_reduce(X.astype(float)), TypeError, "got float64"),
    (lambda c: c.all_reduce(None), TypeError, "x must be a QuantizedTensor"),
    (lambda c: c.all_reduce(X, algorithm="star"), ValueError, "one of fullmesh.*'star'"),
    (lambda c: c.all_reduce(X, algorithm=2), TypeError, "a name or an Algorithm"),
    (lambda c: c.all_reduce(X, algoritm="oneshot"), TypeError, "algoritm"),
    (lambda c: c.all_reduce(X, out_dtype="int8"), ValueError, "out_dtype.*'int8'"),
    (lambda c: c.all_reduce(X, partial_format="fp7"), ValueError, "partial_format 'fp7'"),
    (lambda c: c.all_reduce(X, deterministic="no"), TypeError, "True or False"),
    (lambda c: c.all_reduce(X, algorithm="doublering", deterministic=True), ValueError, "order"),
    (lambda c: c.all_reduce(X, algorithm="switchwing", deterministic=True), ValueError, "order"),
    (lambda c: c.all_reduce(Q, algorithm="oneshot", gather_format="bf16"), ValueError, "no all-g"),
    (lambda c: c.reduce_scatter(X, algorithm="oneshot"), ValueError, "not reduce_scatter"),
    (lambda c: c.reduce_scatter(X, gather_format="fp8"), TypeError, "gather_format"),
    (lambda c: c.reduce_scatter(X[0, 0]), ValueError, "scalar"),
    (lambda c: c.all_gather(X, algorithm="oneshot"), ValueError, "not all_gather"),
    (lambda c: c.all_gather(np.array([{}])), TypeError, "Python objects"),
    (lambda c: c.all_gather(X[0, 0]), ValueError, "scalar"),
    (lambda c: c.all_to_all(X, return_counts=0), TypeError, "return_counts must be True"),
]


@pytest.mark.parametrize(("call", "kind", "message"), BAD, ids=[case[2] for case in BAD])
@pytest.mark.every_transport
def test_bad_arguments(world, call, kind, message):
    last = world.size - 1
    everywhere = errors(world, call)
    on_one = errors(world, lambda comm: call(comm) if comm.rank == last else comm.all_reduce(X))
    for got, text in everywhere + on_one:
        assert got is kind
        assert re.search(message, text)
    assert all(f"refused on rank {last}: " in text for _, text in on_one[:last])


MISMATCHED = [
    (lambda c: c.all_reduce(quantize(X[:3], "mxfp8")), r"shape: \(3, 64\) on rank 0, \(4, 64\) on"),
    (lambda c: c.all_reduce(quantize(X, "int4")), "format: int4 on rank 0, mxfp8_e4m3 on"),
    (lambda c: c.all_reduce(X), "format: float32 on rank 0, mxfp8_e4m3 on"),
    (lambda c: c.all_reduce(quantize(X, "mxfp8", "ceil")), "scale_rule: ceil on rank 0, floor on"),
    (lambda c: c.all_reduce(Q, algorithm=RING), "algorithm: ring on rank 0, fullmesh on"),
    (lambda c: c.all_reduce(Q, deterministic=True), "deterministic: True on rank 0, False on"),
    (
        lambda c: c.all_reduce(Q, gather_format="fp8"),
        "gather_format: fp8_e4m3 on rank 0, bfloat16 on",
    ),
    (lambda c: c.reduce_scatter(Q), "collective: reduce_scatter on rank 0, all_reduce on"),
    (lambda c: c.all_gather(Q), "collective: all_gather on rank 0, all_reduce on"),
    (
        lambda c: c.all_reduce(Q, algorithm=Algorithm("fullmesh", all_reduce=ring_all_reduce)),
        r"schedule: fullmesh #\w+ on rank 0, fullmesh #\w+ on",
    ),
]


def ring_all_reduce(rank, size):
    return RING.schedule("all_reduce", rank, size)


@pytest.mark.parametrize(
    "world", [2, 3, 8, pytest.param("mpi", marks=pytest.mark.mpi)], indirect=True
)
class TestSeveralRanks:
    @pytest.mark.parametrize(("odd", "message"), MISMATCHED, ids=range(len(MISMATCHED)))
    def test_mismatched_calls(self, world, odd, message):
        others = {2: "rank 1", 3: "ranks 1, 2"}.get(world.size, f"ranks 1-{world.size - 1}")
        for kind, text in errors(world, lambda c: c.all_reduce(Q) if c.rank else odd(c)):
            assert kind is ValueError
            assert re.fullmatch(f"the ranks disagree on the {message} {others}", text)

    def test_all_gather_needs_the_same_later_axes(self, world):
        for _, text in errors(world, lambda comm: comm.all_gather(X[:, : 1 + comm.rank])):
            assert "shape after axis 0: (1,) on rank 0, (2,) on rank 1" in text

    def test_a_format_differs_from_the_dtype_of_its_name(self, world):
        bare, scaled = X.astype(np.int8), quantize(X, "int8")
        for _, text in errors(world, lambda comm: comm.all_gather(scaled if comm.rank else bare)):
            assert "disagree on the format: int8 on rank 0, int8_g128 on rank" in text

    def test_quantized_vectors_join_only_between_groups(self, world):
        for kind, text in errors(world, lambda comm: comm.all_gather(quantize(X[0, :33], "mxfp8"))):
            assert kind is ValueError
            assert "rank 0 sends 33 elements" in text

    def test_a_broken_schedule_never_runs(self, world):
        lazy = Algorithm("lazy", all_reduce=lambda rank, size: [])
        for _, text in errors(world, lambda comm: comm.all_reduce(X, algorithm=lazy)):
            assert "lacking ranks" in text

    def test_a_schedule_that_crashes_on_one_rank(self, world):
        crash = Algorithm("crash", all_reduce=lambda rank, size: 1 / 0)
        got = errors(world, lambda c: c.all_reduce(X, algorithm=RING if c.rank else crash))
        assert [kind for kind, _ in got] == [ZeroDivisionError] + [RuntimeError] * (world.size - 1)


def test_defaults_and_aliases_agree(world):
    spelt = {"algorithm": "FullMesh", "out_dtype": "bf16", "partial_format": "MXFP8_E4M3"}
    got = world.run(lambda comm: comm.all_reduce(Q, **(spelt if comm.rank % 2 else {})))
    assert all((result == world.size).all() for result in got)


@pytest.mark.parametrize("op", ["all_reduce", "reduce_scatter", "all_gather"])
def test_none_is_the_default(op):
    nones = {"algorithm": None} | ({} if op == "all_gather" else {"deterministic": None})
    got = spawn(lambda comm: getattr(comm, op)(X, **nones), 2)
    assert_same(got, getattr(reference, op)([X, X], **nones))
    call = {"shape": X.shape, "format": "fp32", "ranks": 2}
    assert predict_collective(op, **call, **nones) == predict_collective(op, **call)


@pytest.mark.every_transport
def test_identity(world):
    def job(comm):
        return comm.rank, comm.size, comm.name

    first, second = world.run(job), world.run(job)
    assert first == [(rank, world.size, first[0][2]) for rank in range(world.size)]
    assert first[0][2] != second[0][2]
