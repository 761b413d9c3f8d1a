"""What the vendor's server refuses in an Mc2Msg, and what its host code would write otherwise."""

from dataclasses import replace
from pathlib import Path

import pytest

from mc2emu import Mc2Msg, plan, predict_fused

from support import ROOT

AR, RS, AG = "matmul_all_reduce", "matmul_reduce_scatter", "all_gather_matmul"
SIZES = {"m": 64, "k": 256, "n": 48, "ranks": 2, "dtype": "float16"}


def with_fields(op, machine=None, **fields):
    return replace(plan(op, **SIZES, tile_m="vendor", machine=machine).msg, **fields)


@pytest.mark.parametrize("op", [AR, RS, AG])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("prepare_position", 2),
        ("prepare_position", 100),
        ("use_buffer_type", 7),
        ("task_type", 7),
        ("reduce_op", 1),
        ("reduce_op", 255),
        ("wait_policy", 256),
        ("notify_off", -1),
    ],
)
def test_an_undefined_code_is_refused(op, name, value):
    with pytest.raises(ValueError, match=f"{name} is {value},"):
        plan(op, **SIZES, msg=with_fields(op, **{name: value}))


def test_only_a_sum_reads_comm_order():
    with pytest.raises(ValueError, match="comm_order is 2"):
        plan(RS, **SIZES, msg=with_fields(RS, comm_order=2))
    assert plan(AG, **SIZES, msg=with_fields(AG, comm_order=2)).msg.comm_order == 2


def test_atlas_a3_needs_a_comm_alg():
    for machine, refusals in ("atlas-a2", 0), ("atlas-a3", 1):
        planned = plan(RS, **SIZES, msg=with_fields(RS, machine, comm_alg=0), machine=machine)
        assert len(predict_fused(planned).refusals) == refusals


@pytest.mark.parametrize(
    ("op", "fields", "listed"),
    [
        (AR, {"prepare_position": 1, "has_comm_out": 1}, {}),
        (AG, {}, {}),
        (RS, {"send_cnt": 32 * 256 * 2, "send_off": 32 * 256 * 2 * 2, "stride": 0}, {}),
        (
            RS,
            {"send_cnt": 5, "prepare_position": 0},
            {"send_cnt": [5, 3072], "prepare_position": [0, 1]},
        ),
        (AR, {"wait_policy": 9, "step_size": 3}, {"wait_policy": [9, 1], "step_size": [3, 0]}),
        (AG, {"reuse_mode": 0, "fun_id": 1}, {"reuse_mode": [0, 1], "fun_id": [1, 3]}),
    ],
)
def test_other_differences_are_listed_and_change_no_bit(report, op, fields, listed):
    line = f"{op} --m 64 --k 256 --n 48 --ranks 2 --dtype float16"
    report(f"{line} --tile-m vendor --output usual.bin")
    Path("msg.bin").write_bytes(with_fields(op, **fields).to_bytes())
    assert report(f"{line} --msg msg.bin --output y.bin")["msg_differences"] == listed
    assert Path("y.bin").read_bytes() == Path("usual.bin").read_bytes()


def test_a_released_message_is_still_taken():
    msg = Mc2Msg.from_bytes((ROOT / "tests" / "data" / "version1.msg").read_bytes())
    assert plan(AR, m=10, k=8, n=32, ranks=2, dtype="float16", msg=msg).tiling.tail_m == 2
