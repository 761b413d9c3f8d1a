"""Sums of plain tensors, in which only what crosses a link is quantized."""

import random

import numpy as np
import pytest

import mc2emu
from mc2emu import quantize, reference
from mc2emu.study.compare._replay import replayed_sums

from support import BF16, SIGN, assert_same, bound, payloads


def run(op, inputs, machine=None, **options):
    def job(comm):
        return getattr(comm, op)(inputs[comm.rank], **options)

    return mc2emu.spawn(job, len(inputs), machine=machine)


@pytest.mark.parametrize("format", ["int4", "bfloat16"])
def test_a_ring_and_a_mesh_by_hand(format):
    def sent(x):
        return (
            x.astype(BF16).astype("f") if format == "bfloat16" else quantize(x, format).dequantize()
        )

    x = np.random.default_rng(0).standard_normal((3, 3, 256)).astype("f")
    by_owner = [[x[(b + i) % 3, b] for i in range(3)] for b in range(3)]
    ring = np.array([sent(sent(b) + c) + own for own, b, c in by_owner])
    mesh = np.array([own + sent(b) + sent(c) for own, b, c in by_owner])
    for algorithm, sums in ("ring", ring), ("fullmesh", mesh):
        options = {"algorithm": algorithm, "wire_format": format}
        assert_same(np.concatenate(run("reduce_scatter", x, **options)), sums)
        assert_same(run("all_reduce", x, **options), [sent(sums)] * 3)
        assert_same(run("all_reduce", x, **options, gather_format="float32"), [sums] * 3)


def test_nothing_is_quantized_on_one_rank():
    inputs = payloads(1, (3, 100), "float16")
    assert_same(run("all_reduce", inputs, wire_format="int2"), inputs)


@pytest.mark.parametrize("algorithm", [None, *mc2emu.algorithms.BUILTIN])
def test_bits_and_bytes(algorithm):
    rng = random.Random(str(algorithm))
    for format in "mxfp4", rng.choice(["nvfp4", "int4_sr", SIGN, "float16"]):
        size, dtype = rng.choice([3, 5, 10]), rng.choice(["float32", "bfloat16"])
        machine = rng.choice([None, "atlas-a2-aiv", "atlas-a3", "ascend-950"])
        inputs = payloads(size, (7, 100), dtype)
        options = {"algorithm": algorithm, "wire_format": format}

        def job(comm, inputs=inputs, options=options):
            with mc2emu.record(comm) as recording:
                for _ in range(2):  # a small sum that is repeated is played from a tape
                    x = inputs[comm.rank].copy()
                    comm.all_reduce(x, out=x, **options)
            return x, comm.stats.bytes_sent, recording

        got, sent, recordings = zip(*mc2emu.spawn(job, size, machine=machine), strict=True)
        assert_same(list(got), reference.all_reduce(inputs, machine=machine, **options))
        assert recordings[0].predict().bytes_sent == sent
        turn = bound("all_reduce", size, (7, 100), dtype, machine, **options).turn
        assert_same(replayed_sums(turn, inputs)[0], got[0])


def test_in_place_through_shared_memory():
    inputs = payloads(3, (3, 1 << 17), "float32")
    options = {"algorithm": "ring", "wire_format": "int8"}

    def job(comm):
        (x := comm.empty((3, 1 << 17), "float32"))[:] = inputs[comm.rank]
        return comm.all_reduce(x, out=x, **options).copy()

    assert_same(mc2emu.spawn(job, 3), reference.all_reduce(inputs, **options))


def test_a_ring_is_more_precise_and_faster_than_with_a_quantized_payload():
    schemes = {
        "wire": {"algorithm": "ring", "wire_format": "int8"},
        "payload": {"algorithm": "ring", "format": "int8", "gather_format": "same"},
    }
    rows = mc2emu.compare("all_reduce", schemes=schemes, baseline="payload", error_rows=16)
    wire, payload = rows
    assert (wire["scheme"], wire["wire_format"], wire["bits_per_element"]) == ("wire", "int8", 8.25)
    assert wire["wire_bytes"] == payload["wire_bytes"]
    assert wire["median_row_sqnr_db"] > payload["median_row_sqnr_db"] + 0.5


def test_no_machine_runs_it_and_no_measurement_backs_it():
    call = {"shape": (4096, 4096), "format": "bfloat16", "ranks": 8, "machine": "atlas-a2"}
    prediction = mc2emu.predict_collective("all_reduce", **call, wire_format="bfloat16")
    assert prediction.refusals == ("all_reduce has no wire_format",)
    assert prediction.typical_error is None


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (quantize(np.ones(8), "int8"), {}, "wire_format is for an unquantized x, but x is int8"),
        (np.ones(8, "f"), {"deterministic": True}, "cannot be deterministic=True"),
        (np.ones((), "f"), {}, "int4 needs an axis"),
        (np.ones(8, "f"), {"wire_format": "fp7"}, "wire_format.*'fp7'"),
    ],
)
def test_bad_arguments(x, options, message):
    with pytest.raises(ValueError, match=message):
        run("all_reduce", [x, x], **{"wire_format": "int4", **options})


def test_ranks_must_agree_on_it():
    def job(comm):
        comm.all_reduce(np.ones(8, "f"), wire_format=["int4", None][comm.rank])

    with pytest.raises(ValueError, match="wire_format"):
        mc2emu.spawn(job, 2)
