"""The time of one device's kernels, against closed forms and properties."""

import dataclasses
import sys

import numpy as np
import pytest

from mc2emu._operators import OPERATORS
from mc2emu.calibration._calibrate import calibrate
from mc2emu.calibration._tables import read_timings
from mc2emu.machines._files import BUILTIN_MACHINES, machine_from, parse_machine
from mc2emu.timing._kernels import kernel_time
from mc2emu.timing._predict import predict

from support import BARE, run

BF16 = "bfloat16"
PRODUCT = {"k": 1024, "n": 256, "b_dtype": BF16, "out_dtype": BF16, "transpose_b": False}
HEADS = {"heads": 1, "kv_heads": 1, "head_dim": 128, "value_dim": 128}
FLAGS = {"causal": False, "backward": False, "shares_cache": False}
USUAL = {
    "matmul": {"m": 128, **PRODUCT},
    "grouped_matmul": {"groups": ((4, 128),), **PRODUCT},
    "attention": {"sequences": ((1, 128, 1024),), **HEADS, **FLAGS},
    "vector": {"kernel": "add", "read": 4096, "written": 2048, "elements": 1024, "width": 256},
}
BLOCK_US = 128 * 256 * 1024 / 4096 / 1e3  # one block of PRODUCT, or the usual attention, on BARE
SLOW_MEMORY = {"memory_gb_per_s": 1e-3, "attention_memory_share": 1, "vector_memory_share": 1}


def timed(op, machine, **sizes):
    return kernel_time(op, parse_machine(machine), **{"dtype": BF16} | USUAL[op] | sizes)


def bare_us(op, constants=(), **sizes):
    return timed(op, dataclasses.replace(BARE, **dict(constants)), **sizes).us


@pytest.mark.parametrize("machine", BUILTIN_MACHINES)
@pytest.mark.parametrize(
    ("a", "b", "out"),
    [(BF16,) * 3, ("float32",) * 3, ("int8", "int8", BF16), ("float16", "int8", "float16")],
)
def test_a_matmul_takes_as_long_as_the_operator(machine, a, b, out):
    operator, sizes = (
        OPERATORS["matmul"],
        {"m": 300, "k": 4096, "n": 1000, "dtype": a, "b_dtype": b},
    )
    workload = operator.workload.of(operator, None, sizes)
    whole = predict(workload.bound({"out_dtype": out, "transpose_b": True}, machine))
    got = timed("matmul", machine, **sizes, out_dtype=out, transpose_b=True)
    assert got == (whole.time_us, whole.typical_error, whole.uncalibrated)


@pytest.mark.parametrize("op", ["matmul", "grouped_matmul"])
@pytest.mark.parametrize(("dtype", "factor"), [("float32", 4), ("int8", 0.5), ("int4", 0.25)])
def test_the_cubes_rate_depends_on_the_dtype(op, dtype, factor):
    assert bare_us(op, dtype=dtype, b_dtype=dtype) == pytest.approx(factor * bare_us(op))


@pytest.mark.parametrize(
    ("a", "b", "out", "extra"),
    [
        ("int8", "int8", BF16, 7),
        ("int8", "int8", "float16", 0),
        ("float16", "int8", "float16", 7),
        (BF16, BF16, BF16, 0),
    ],
)
def test_dequantizing_on_the_vector_cores_lengthens_the_launch(a, b, out, extra):
    sizes = {"dtype": a, "b_dtype": b, "out_dtype": out}
    slower = bare_us("matmul", {"mixed_launch_us": 7}, **sizes)
    assert slower - bare_us("matmul", **sizes) == pytest.approx(extra)


@pytest.mark.parametrize(("count", "rounds"), [(4, 1), (5, 2), (4000, 1000)])
def test_the_groups_share_the_cores(count, rounds):
    us = bare_us("grouped_matmul", {"cube_cores": 4}, groups=((count, 128),))
    assert us == pytest.approx(rounds * BLOCK_US)


def test_each_group_with_rows_reads_its_weight():
    us = bare_us("grouped_matmul", SLOW_MEMORY, groups=((9, 0), (3, 2)))
    assert us == pytest.approx(2 * (3 * 1024 * 256 + 6 * (1024 + 256)))


def test_attention_does_two_matmuls_and_its_backward_five():
    assert bare_us("attention") == pytest.approx(BLOCK_US)
    assert bare_us("attention", backward=True) == pytest.approx(2.5 * BLOCK_US)


@pytest.mark.parametrize("machine", [BARE, *BUILTIN_MACHINES])
def test_a_causal_mask_saves_about_half_of_a_long_sequence(machine):
    sizes = {"sequences": ((1, 32768, 32768),), "heads": 32, "kv_heads": 8}
    causal, full = (timed("attention", machine, **sizes, causal=x).us for x in (True, False))
    assert 0.5 < causal / full < 0.55


@pytest.mark.parametrize(("shared", "width"), [(False, 256), (True, 128)])
def test_decoding_reads_the_cache_once_for_all_heads(shared, width):
    sizes = {"sequences": ((3, 1, 1000),), "heads": 8, "shares_cache": shared}
    us = bare_us("attention", SLOW_MEMORY, **sizes)
    assert us == pytest.approx(2 * 3 * (1000 * width + 8 * 256))


@pytest.mark.parametrize(("split_us", "us"), [(1, 1 + BLOCK_US / 8), (100, BLOCK_US)])
def test_idle_cores_share_the_keys_if_that_is_faster(split_us, us):
    constants = {"cube_cores": 8, "attention_split_us": split_us}
    assert bare_us("attention", constants) == pytest.approx(us)


def test_a_vector_kernel_moves_its_tensors_but_for_results_in_the_cache():
    assert bare_us("vector", SLOW_MEMORY) == pytest.approx(4096 + 2048)
    assert bare_us("vector", SLOW_MEMORY | {"vector_l2_share": 2**-10}) == pytest.approx(5120)
    assert bare_us("vector", SLOW_MEMORY | {"vector_l2_share": 1}) == pytest.approx(4096)


@pytest.mark.parametrize(
    ("kernel", "instructions"),
    [("add", 2), ("no_such_kernel", 2), ("gelu", 12), ("_softmax_backward_data", 32)],
)
def test_a_vector_kernel_has_instructions_for_each_element(kernel, instructions):
    constants = {"vector_gops": 1e-3, "vector_efficiency": 1}
    assert bare_us("vector", constants, kernel=kernel) == pytest.approx(1024 * instructions)


@pytest.mark.parametrize(
    ("kernel", "width", "rows"),
    [("dynamic_quant", 256, 4), ("rms_norm", 256, 0), ("rms_norm", 8, 128), ("add", 8, 0)],
)
def test_rows_cost_time_if_they_are_scaled_or_unaligned(kernel, width, rows):
    us = bare_us("vector", {"vector_row_us": 1}, kernel=kernel, width=width)
    assert us == pytest.approx(rows, abs=1e-6)


GROWING = [
    ("grouped_matmul", lambda x: {"groups": ((x, 16),)}),
    ("attention", lambda x: {"sequences": ((x, 1, 2048),)}),
    ("attention", lambda x: {"sequences": ((4, 1, x),)}),
    ("attention", lambda x: {"sequences": ((2, x, x),), "causal": True, "heads": 8}),
    ("vector", lambda x: {"read": 999 * x, "written": 999 * x, "elements": 499 * x}),
    ("vector", lambda x: {"kernel": "rms_norm", "read": 512 * x, "elements": 256 * x}),
]


@pytest.mark.parametrize("machine", BUILTIN_MACHINES)
@pytest.mark.parametrize(("op", "sizes"), GROWING)
def test_time_grows_from_a_floor(machine, op, sizes):
    times = [timed(op, machine, **sizes(x)).us for x in (0, *(1 << x for x in range(18)))]
    assert times == sorted(times)
    assert 1 < times[0] < 60


@pytest.mark.parametrize("op", USUAL)
def test_an_odd_dtype_or_an_empty_size_has_a_time_but_no_error_figure(op):
    odd = [{"dtype": x} for x in ("complex64", "hifloat8", "float4_e2m1fn_x2", "bits", "uint1")]
    if op != "vector":
        odd += [{name: 0} for name in ("m", "k", "n", "heads", "head_dim") if name in USUAL[op]]
    odd += [{name: ()} for name in ("groups", "sequences") if name in USUAL[op]]
    odd += [{name: 0 for name, x in USUAL[op].items() if type(x) is int}]
    for sizes in odd:
        us, error, reasons = timed(op, "atlas-a3", **sizes)
        assert 1 < us < 1000
        assert error is None
        assert reasons


@pytest.mark.parametrize(
    ("machine", "op", "sizes", "measured_us"),
    [
        ("atlas-a3", "attention", {"sequences": ((32, 1, 4096),), "heads": 8, "kv_heads": 8}, 491),
        (
            "atlas-a3",
            "matmul",
            {"m": 9, "k": 4096, "n": 6144, "dtype": "int8", "b_dtype": "int8"},
            31.8,
        ),
        ("ascend-950", "grouped_matmul", {"groups": ((8, 32),), "k": 512, "n": 1024}, 11.9),
        (
            "ascend-950",
            "vector",
            {"kernel": "gelu", "read": 2**25, "written": 2**25, "elements": 2**24},
            30.1,
        ),
    ],
)
def test_the_built_in_machines_meet_some_published_times(machine, op, sizes, measured_us):
    us, error, reasons = timed(op, machine, **sizes)
    assert us == pytest.approx(measured_us, rel=0.2)
    assert 0 < error < 0.2
    assert reasons == ()


def test_a_kernel_unlike_those_measured_is_uncalibrated():
    assert timed("vector", "ascend-910b4", kernel="neg").uncalibrated == ()
    [reason] = timed("vector", "ascend-910b4", kernel="cumsum").uncalibrated
    assert reason.argument == "kernel"


def test_calibrate_finds_the_constants_of_a_users_table(tmp_path):
    start = parse_machine("ascend-950")
    own = {"attention_launch_us": 30, "grouped_launch_us": 12, "vector_launch_us": 4}
    true, lines = dataclasses.replace(start, **own), []
    for x in 1, 2, 8, 32, 128, 1024:
        attention = timed("attention", true, sequences=((x, 1, 512),)).us
        grouped = timed("grouped_matmul", true, groups=((1, x + 1), (3, x))).us
        vector = timed("vector", true, read=4096 * x).us
        lines += [
            f"attention,bf16,{attention},{x},1,512,1,1,128",
            f"grouped_matmul,bf16,{grouped},,,,,,,4,{4 * x + 1},1024,256",
            f"vector,bf16,{vector},,,,,,,,,,,add,{4096 * x},2048,1024,256",
        ]
    header = "op,dtype,time_us,batch,q_len,kv_len,heads,kv_heads,head_dim,groups,m,k,n,kernel"
    (table := tmp_path / "t.csv").write_text(
        "\n".join([f"{header},read,written,elements,width", *lines])
    )
    done = calibrate(read_timings(table, start), start)
    assert {name: getattr(done.machine, name) for name in own} == pytest.approx(own, rel=0.03)
    assert np.abs(done.left_out).max() < 0.05
    assert timed("vector", done.machine).uncalibrated == ()


def test_a_machine_has_the_size_of_its_memory():
    sizes = {name: parse_machine(name).memory_gib for name in BUILTIN_MACHINES}
    assert sizes.items() >= {"atlas-a3": 64, "ascend-910b4": 32, "ascend-950dt": 144}.items()
    assert machine_from("cube_cores = 2\nl2_mib = 8", "old").memory_gib == 64
    with pytest.raises(ValueError, match="memory_gib"):
        machine_from('base = "atlas-a2"\nmemory_gib = 0', "empty")


def test_timing_a_kernel_loads_no_large_library():
    code = "import sys, mc2emu.timing._kernels; print({'scipy', 'matplotlib'} & {*sys.modules})"
    assert run(sys.executable, "-c", code).stdout == "set()\n"
