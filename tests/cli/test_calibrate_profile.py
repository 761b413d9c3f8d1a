"""Fitting a machine to a folder of the vendor's profiler."""

import json
from pathlib import Path

import pytest
from hypothesis import given

from mc2emu.calibration._profile import Profile
from mc2emu.machines._files import parse_machine

from strategies import BLOWS, garble
from support import MC2EMU, run

A2 = parse_machine("atlas-a2")
HEADER = (
    "Name,Type,Duration(us),Block Num,Input Shapes,Input Data Types,Input Formats,Output Shapes,"
    "Output Data Types,Output Formats,cube_utilization(%)\n"
)
KERNELS = HEADER + (
    'a,MatMulV2,50\t,20,"""100,512;1024,512""",DT_BF16;DT_BF16,ND;ND,"""100,1024""",DT_BF16,ND,9\n'
    'a,MatMulV2,70,20,"""100,512;1024,512""",DT_BF16;DT_BF16,ND;ND,"""100,1024""",DT_BF16,ND,9\n'
    'a,MatMulV2,900,20,"""100,512;1024,512""",DT_BF16;DT_BF16,ND;ND,"""100,1024""",DT_BF16,ND,9\n'
    'b,QuantBatchMatmulV3,30,20,"""9,512;64,32,16,32;2048""",INT8;INT8;FLOAT,ND;FRACTAL_NZ;ND,'
    '"""9,2048""",DT_BF16,ND,9\n'
    'c,RmsNorm,8,40,"""64,512;512;""",FLOAT16;FLOAT16;FLOAT,ND;ND;ND,"""64,512""",FLOAT16,ND,0\n'
    'd,Conv2D,25,20,"""8,8;8,8""",FLOAT;FLOAT,ND;ND,"""8,8""",FLOAT,ND,9\n'
    "hcom_allReduce__1,hcom_allReduce_,7000,0,N/A,N/A,N/A,N/A,N/A,N/A,N/A\n"
)


def call(elapsed, waited, sizes):
    """`sizes` has the count and the time of the transfers of each size."""
    link = {"Transit Size(MB)": sum(float(size) * count for size, (count, _) in sizes.items())}
    link |= {"Transit Time(ms)": sum(ms for _, ms in sizes.values()), "Size Distribution": sizes}
    return {
        "Communication Time Info": {"Elapse Time(ms)": elapsed, "Wait Time(ms)": waited},
        "Communication Bandwidth Info": {"HCCS": link, "SDMA": link},
    }


CALLS = json.dumps(
    {
        "step": {
            "collective": {
                "hcom_allReduce__1@7": call(7, 5, {"16.0": [6, 5.4]}),
                "hcom_allGather__2@8": call(4, 0, {"10.0": [6, 3.6]}),  # round a ring
                "hcom_allGather__3@7": call(0.5, 0, {"0.001": [3, 0.01]}),
                "hcom_allGather__4@7": call(0.05, 0, {"0.1": [3, 0.03]}),  # of the first's group
                "Total Op Info": call(11.5, 5, {"1.0": [1, 9]}),
            }
        }
    }
)


def folder(kernels=KERNELS, calls=CALLS):
    (path := Path("run/host_ascend_pt/ASCEND_PROFILER_OUTPUT")).mkdir(parents=True, exist_ok=True)
    (path / "kernel_details.csv").write_bytes(kernels.encode("utf-8", "surrogateescape"))
    (path / "communication.json").write_text(calls)
    return sorted(path.iterdir())


@pytest.mark.parametrize("saved", [KERNELS, "\ufeff" + KERNELS.replace("\n", "\r\n") + ",,\r\n"])
def test_each_kernel_and_call_gets_its_sizes_and_its_median_time(cli, saved):
    profile = Profile(folder(saved), A2, None)
    plain, quantized, norm, total, small = profile.rows
    sizes = [dict(x.call.request.arguments) for x in (plain, quantized, norm)]
    assert [x.time_us for x in profile.rows] == [70, 30, 8, 2000, 50]
    assert [sizes[0][x] for x in ("m", "k", "n", "transpose_b")] == [100, 512, 1024, True]
    assert [sizes[1][x] for x in ("m", "k", "n", "transpose_b")] == [9, 512, 2048, False]
    assert [sizes[2][x] for x in ("kernel", "read", "written")] == ["rms_norm", 66560, 65536]
    assert (total.op, total.call.ranks, total.call.facts.facts["bytes"]) == ("all_reduce", 4, 64e6)
    assert (small.call.ranks, small.call.facts.facts["bytes"]) == (4, 4e5)
    left_out = {"Conv2D": 25, "hcom_allGather": 500, "hcom_allGather, which needs --ranks": 4000}
    assert profile.left_out == left_out
    ring = Profile(folder(saved), A2, 7).rows[-2].call
    assert (ring.ranks, ring.facts.facts["bytes"]) == (7, 70e6)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (
            {"kernels": KERNELS[:-20]},
            "line 8: it has 7 fields, and the header 11; the file is cut off",
        ),
        ({"kernels": KERNELS[: len(HEADER) + 24]}, "the file is cut off"),
        ({"kernels": "a,b\n1,2\n"}, "kernel_details.csv: it has no column Type"),
        (
            {"kernels": "Type,Duration(us)\n"},
            "Input Shapes, as a kernel_details.csv does; profile with",
        ),
        ({"kernels": KERNELS.replace(",70,", ",-7,")}, "line 3: Duration(us) must be above 0"),
        ({"kernels": "\udcff\udcfe"}, "is not UTF-8"),
        ({"calls": CALLS[:-30]}, "communication.json: it is cut off, or is not JSON"),
        ({"calls": '{"traceEvents": []}'}, "it is not the profiler's communication.json"),
        ({"kernels": HEADER, "calls": "{}"}, "no kernel with shapes; profile with"),
    ],
)
def test_a_cut_off_or_foreign_file_is_refused_with_its_cause(cli, files, cause):
    folder(**files)
    status, _, err = cli("calibrate run --output mine.toml")
    assert (status, Path("mine.toml").exists()) == (2, False)
    assert cause in err


@given(BLOWS, BLOWS)
def test_a_damaged_profile_is_read_or_refused(tmp_path_factory, first, second):
    paths = [tmp_path_factory.getbasetemp() / x for x in ("kernel_details.csv", "calls.json")]
    for path, text, blows in zip(paths, (KERNELS, CALLS), (first, second), strict=True):
        path.write_bytes(garble(text.encode(), blows))
    try:
        outcome = Profile(paths, A2, 8).rows
    except ValueError as error:
        outcome = str(paths[0].parent) in str(error)
    assert outcome


PROGRAM = """
import torch, torch.distributed as dist, torch_npu
from torch_npu.profiler import profile, tensorboard_trace_handler
dist.init_process_group("hccl")
empty = lambda *shape: torch.empty(shape, dtype=torch.bfloat16, device="npu")
with profile(on_trace_ready=tensorboard_trace_handler("run")):
    for tokens in 1, 16, 200, 1024, 8192:
        for width in 256, 1024, 4096, 12288:
            x = torch_npu.npu_rms_norm(empty(tokens, 4096), empty(4096))[0]
            x = torch.nn.functional.linear(x, empty(width, 4096))
            x = torch_npu.npu_swiglu(x + x) @ empty(width // 2, 4096)
        dist.all_reduce(x)
        dist.all_gather([empty(tokens, 4096) for _ in range(4)], x)
        q = empty(1, 16, tokens, 128)
        torch_npu.npu_fusion_attention(q, q, q, 16, "BNSD")
"""


@pytest.mark.torch
def test_our_own_profile_of_a_changed_machine_gives_that_machine(cli):
    changes = {"link_gb_per_s": 45, "memory_gb_per_s": 800, "cube_efficiency": 0.7, "launch_us": 9}
    changes |= {"vector_launch_us": 4, "attention_efficiency": 0.3}
    lines = [f"{name} = {value}" for name, value in changes.items()]
    Path("true.toml").write_text("\n".join(['base = "atlas-a2"', *lines]))
    flags = "--dry-run", "--ranks", 4, "--machine", "true.toml"
    done = run(MC2EMU, "exec", *flags, "--", "python", "-c", PROGRAM, timeout=200)
    assert done.returncode == 0, done.stderr

    status, out, err = cli("calibrate run --output mine.toml --json")
    assert (status, err) == (0, "")
    found, errors = parse_machine("mine.toml"), json.loads(out)["errors"]
    assert {name: getattr(found, name) for name in changes} == pytest.approx(changes, rel=0.05)
    assert errors.keys() == {"matmul", "vector", "attention", "all_reduce", "all_gather"}
    assert max(x["after"]["p90_percent"] for x in errors.values()) < 3
