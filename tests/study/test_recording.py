import json

import numpy as np
import pytest

import mc2emu

from support import BF16


@pytest.mark.every_transport
def test_a_recording_predicts_what_was_called_and_counts_what_was_sent(world, tmp_path):
    x, w = np.ones((256, 256), BF16), np.ones((256, 128), BF16)

    def job(comm):
        comm.all_reduce(x)
        before = comm.stats.bytes_sent
        with mc2emu.record(comm) as recording:
            comm.matmul_all_reduce(x, w, tile_m=100, comm_format="int8")
            with pytest.raises(ValueError, match="algorithm"):
                comm.all_reduce(x, algorithm="none")
            with mc2emu.record(comm) as inner:
                comm.all_gather(mc2emu.quantize(x[: comm.rank + 1], "mxfp4"))
            comm.all_reduce(x, algorithm="doublering")
        sent = comm.stats.bytes_sent - before
        comm.all_reduce(x)
        recording.save_trace(tmp_path / f"{comm.rank}.json")
        trace = json.loads((tmp_path / f"{comm.rank}.json").read_text())
        each, total = recording.predict_each(), recording.predict()
        return sent, recording.ops, inner.ops, each, total, trace

    outcomes = world.run(job, machine="atlas-a3")
    _, ops, inner, each, total, trace = outcomes[0]
    assert (ops, inner) == (("matmul_all_reduce", "all_gather", "all_reduce"), ("all_gather",))
    assert total.bytes_sent == tuple(outcome[0] for outcome in outcomes)
    on = {"ranks": world.size, "machine": "atlas-a3"}
    plan = mc2emu.plan(
        ops[0], m=256, k=256, n=128, dtype=BF16, tile_m=100, comm_format="int8", **on
    )
    assert each[0] == mc2emu.predict_fused(plan)
    ring = mc2emu.predict_collective(
        ops[2], shape=x.shape, format=BF16, algorithm="doublering", **on
    )
    assert each[2] == ring
    assert total.time_us == pytest.approx(sum(part.time_us for part in each))
    assert total.refusals[0] == "atlas-a3 has no matmul_all_reduce"
    end = max(event["ts"] + event["dur"] for event in trace["traceEvents"] if "ts" in event)
    assert end == pytest.approx(total.time_us, abs=0.01)
    assert trace["otherData"]["clock"] == "predicted for atlas-a3"


def test_an_empty_recording():
    def job(comm):
        with mc2emu.record(comm) as recording:
            return recording.predict()

    total = mc2emu.spawn(job, 2)[0]
    assert (total.time_us, total.bytes_sent, total.timeline) == (0, (0, 0), ())
