"""Which calls each chip takes. No call here has data or a group, which is the last thing checked.

A call is a line of text, as in tests/data/vendor_calls.txt.
"""

import inspect
import json
import math
import mmap
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from mc2emu import plan, predict_fused, predict_moe, spawn

from tensors import npu, on_ranks, torch

pytestmark = pytest.mark.torch

ACCEPT, REFUSE, UNEMULATED = "accept", "refuse", "not emulated"
A2, A3, A950 = "atlas-a2", "atlas-a3", "ascend-950"
HELD_IN = {"hifloat8": "uint8", "int4": "int8", "float4_e2m1fn_x2": "uint8"}
MAP_NORESERVE = 0x4000


def blank(dtype, shape, marks):
    """Return zeros in untouched pages: T transposed, Z in the NZ format, S a slice of columns."""
    stored = [*shape[:-2], *shape[:-3:-1]] if "T" in marks else shape
    stored[-1] = stored[-1] // (2 if dtype in ("int4", "float4_e2m1fn_x2") else 1) + ("S" in marks)
    held = getattr(torch, HELD_IN.get(dtype, dtype))
    size = math.prod(stored) * held.itemsize
    pages = mmap.mmap(-1, size + 8, mmap.MAP_PRIVATE | MAP_NORESERVE)
    x = torch.frombuffer(pages, dtype=torch.uint8)[:size].view(held).view(stored)
    if "Z" in marks:
        x.untyped_storage().npu_format = 29
    x = x[..., 1:] if "S" in marks else x
    return x.mT if "T" in marks else x


@pytest.fixture
def judge(monkeypatch):
    """Return a function from a call to its verdict and error. Of two arguments, the last counts."""

    def verdict(line, window="200"):
        function, machine, ranks, *words = line.split()
        npu.set_machine(machine)
        call = getattr(npu, f"npu_{function}")
        names = inspect.signature(call).parameters
        given = dict.fromkeys(names.keys() & {"hcom", "group_ep"}, "none")
        given |= dict.fromkeys(names.keys() & {"world_size", "ep_world_size"}, int(ranks))
        with monkeypatch.context() as patch:
            patch.setenv("HCCL_BUFFSIZE", window)
            for name, text in (word.split("=") for word in words):
                if name.startswith("HCCL"):
                    patch.setenv(name, text)
                elif tensor := re.fullmatch(r"(\w+)(\[.*\])(\w*)", text):
                    given[name] = blank(tensor[1], json.loads(tensor[2]), tensor[3])
                    code = f"{name.replace('self', 'x1')}_dtype"
                    if tensor[1] in HELD_IN and code in names:
                        given[code] = getattr(npu, tensor[1])
                elif name.endswith("_dtype"):
                    given[name] = getattr(npu, text)
                else:
                    given[name] = text if text[0].isalpha() else json.loads(text)
            with pytest.raises(RuntimeError) as caught:
                call(**given)
        if isinstance(error := caught.value, NotImplementedError):
            return UNEMULATED, str(error)
        return ACCEPT if "hcom must be the name" in str(error) else REFUSE, str(error)

    return verdict


# The calls that we judge otherwise than the vendor's tests of tiling, with the number of each.
DIFFERENT = {
    # The function refuses another y_dtype before it reaches the tiling code.
    r"accept all_gather_quant_mm ascend-950 .* x2=(b?float16)\S* y_dtype=(?!\1)": 3,
    # These tests spoil an output, which torch_npu allocates. Another takes the same arguments.
    r"refuse moe_distribute_dispatch_v2 .* x=float16\S* .* quant_mode=4 comm_alg=ccu": 2,
    # The host code has no such rules, and the manual names both as supported.
    r"refuse moe_distribute_combine ascend-950 (4 |.* comm_quant_mode=2)": 2,
}
LEFT_OUT = {r"accept .* self=int4": 27, r"accept .* const_expert_num": 2, r"accept .*_mode=1": 1}


def test_the_calls_of_the_vendors_unit_tests(judge):
    lines = (Path(__file__).parents[1] / "data" / "vendor_calls.txt").read_text().splitlines()
    calls = [line for line in lines if not line.startswith("#")]
    different, left_out = Counter(), Counter()
    for line in calls:
        theirs, call = line.split(maxsplit=1)
        if (ours := judge(call, window="6000")[0]) != theirs:
            kinds, found = (LEFT_OUT, left_out) if ours == UNEMULATED else (DIFFERENT, different)
            found[next((kind for kind in kinds if re.match(kind, line)), line)] += 1
    assert len(calls) == 449
    assert different == DIFFERENT
    assert left_out == LEFT_OUT


def dispatch(machine, ranks, tokens=8, hidden=7168, top_k=8, experts=256, version="_v2"):
    return (
        f"moe_distribute_dispatch{version} {machine} {ranks} x=float16[{tokens},{hidden}] "
        f"expert_ids=int32[{tokens},{top_k}] ep_rank_id=0 moe_expert_num={experts} "
    )


def first(machine, ranks, **sizes):
    return dispatch(machine, ranks, version="", **sizes)


def combine(machine):
    return (
        f"moe_distribute_combine_v2 {machine} 16 expand_x=float16[32,1024] expert_ids=int32[2,2] "
        "assist_info_for_combine=int32[4096] ep_send_counts=int32[16] expert_scales=float32[2,2] "
        "ep_rank_id=0 moe_expert_num=16 "
    )


def matmul(function, machine, ranks=2, dtype="float16", k=256):
    a = "self" if "scatter" in function or "gather" in function else "x1"
    rows = k * ranks if function == "all_to_all_matmul" else k
    return f"{function} {machine} {ranks} {a}={dtype}[32,{k}] x2={dtype}[{rows},64] "


def grouped(function, machine, ranks, local):
    counts = str([1] * ranks * local).replace(" ", "")
    return (
        f"{function} {machine} {ranks} gmm_x=float16[{ranks * local},32] "
        f"gmm_weight=float16[{local},32,32] send_counts={counts} recv_counts={counts}"
    )


AR, AG, RS = "mm_all_reduce_base", "all_gather_base_mm", "mm_reduce_scatter_base"
QUANT_AG, QUANT_RS = "all_gather_quant_mm", "quant_mm_reduce_scatter"
TO_ALL = "matmul_all_to_all", "all_to_all_matmul"
HIERARCHY = dispatch(A3, 16, 64, 6144) + "comm_alg=hierarchy expert_scales=float32[64,8] "
FP8 = matmul(AR, A950, dtype="float8_e4m3fn") + "y_dtype=float16 "
WEIGHTS = "x2=int8[256,64] antiquant_scale=float16[64] "
GROUPS = WEIGHTS + "antiquant_group_size=64 antiquant_scale=float16[4,64] "
FP8_WEIGHTS = "x2=float8_e4m3fn[256,64] antiquant_scale=float16[64] "
MX = "pertoken_scale=float8_e8m0fnu[32,5,2] dequant_scale=float8_e8m0fnu[64,5,2] "
BLOCKS = "x1_scale=float32[1,2] x2_scale=float32[2,1] y_dtype=float16"
INT8 = "x2_scale=int64[64] comm_mode=aiv "

# Each rule has a call that is just taken, what turns it into a refused one, and the reason.
RULES = {
    "the 950's window": (dispatch(A950, 8, 53), dispatch(A950, 8, 54), "HCCL_BUFFSIZE=203"),
    "A3's window": (dispatch(A3, 8, 26), dispatch(A3, 8, 27), "HCCL_BUFFSIZE=202"),
    "A3's hierarchy": (HIERARCHY + "HCCL_BUFFSIZE=600", "HCCL_BUFFSIZE=599", "BUFFSIZE=600"),
    "version 1's window": (first(A3, 8, tokens=28), first(A3, 8, tokens=29), "BUFFSIZE=203"),
    **{
        f"version 1 on {x}: {name}": (first(x, 8, **taken), first(x, 8, **refused), why)
        for x in (A3, A950)
        for name, taken, refused, why in [
            ("hidden", {}, {"hidden": 4096}, "hidden 7,168"),
            ("top_k", {}, {"top_k": 9}, "top_k 1 to 8"),
            ("experts", {"experts": 512}, {"experts": 520}, "experts 1 to 512"),
        ]
    },
    "version 1's ranks on A3": (first(A3, 144, experts=288), first(A3, 4), "ranks 8, 16, 32"),
    "version 1's ranks on the 950": (first(A950, 4), first(A950, 6, experts=6), "ranks 2, 4, 8"),
    "version 1's hidden on A2": (first(A2, 16), first(A2, 16, hidden=7200), "32 to 7,168"),
    "version 1's local experts on A2": (first(A2, 16), first(A2, 8), "local experts 1 to 24"),
    "version 1's mask": (first(A3, 8), "x_active_mask=bool[8]", "takes no mask"),
    "version 1's shared experts": (first(A3, 8), "shared_expert_num=0", "must be 1"),
    "version 1's shared ranks": (
        first(A3, 8, experts=30) + "shared_expert_rank_num=2",
        "shared_expert_rank_num=3",
        "that divide 8",
    ),
    "ccu": (dispatch(A950, 8) + "comm_alg=ccu", dispatch(A3, 8) + "comm_alg=ccu", "comm_alg must"),
    "ccu's mask": (
        dispatch(A950, 8) + "comm_alg=ccu x_active_mask=bool[8]",
        "x_active_mask=bool[8,8]",
        "only a 1-D mask",
    ),
    "comm_alg on A2": (
        dispatch(A2, 8) + "comm_alg=other",
        dispatch(A2, 16) + "comm_alg=other",
        "comm_alg must",
    ),
    "combine's comm_alg": (
        combine(A3) + "comm_alg=fullmesh_v2",
        combine(A950) + "comm_alg=fullmesh_v2",
        "must be '' or 'ccu'",
    ),
    "combine's table": (combine(A3), "assist_info_for_combine=int32[4095]", "least 4096 entries"),
    "combine's tp_rank_id": (combine(A3), "tp_rank_id=1", "tp_rank_id must be 0"),
    "combine's NZ": (combine(A3), "ep_send_counts=int32[16]Z", "ep_send_counts must have the ND"),
    "performance_info": (
        combine(A3) + "performance_info=int64[16]",
        "performance_info=int64[8]",
        "must have shape",
    ),
    "constant experts on A2": (dispatch(A2, 8), "const_expert_num=1", "no const_expert_num"),
    "quantized tokens": (
        dispatch(A950, 8) + "x=float8_e5m2[8,7168] scales=float32[8,56]",
        dispatch(A950, 8) + "x=float8_e5m2[8,7168]",
        "need their scales",
    ),
    "fp8's lone scale": (FP8 + "dequant_scale=int64[64]", "dequant_scale=float32[64]", "packs a"),
    **{
        f"{function}: aiv's {name}": (matmul(function, A3, 8) + "comm_mode=aiv", change, why)
        for function in (AG, RS, QUANT_AG, QUANT_RS)
        for name, change, why in [
            ("ranks", matmul(function, A3, 16) + "comm_mode=aiv", "ranks 2, 4 or 8 under"),
            ("window", "HCCL_BUFFSIZE=199", "needs HCCL_BUFFSIZE=200"),
        ]
    },
    **{
        f"{x}: A2's window": (
            matmul(x, A3) + "HCCL_BUFFSIZE=199",
            matmul(x, A2) + "HCCL_BUFFSIZE=199",
            "needs HCCL_BUFFSIZE=200",
        )
        for x in TO_ALL
    },
    "aiv's gather": (matmul(AG, A2, k=64) + "comm_mode=aiv", "bias=float16[64]", "takes no bias"),
    "aiv's bias": (matmul(RS, A2) + "comm_mode=aiv", "bias=bfloat16[64]", "float16 or float32"),
    "no aiv in the all-reduce": (matmul(AR, A2), "comm_mode=aiv", "has no comm_mode 'aiv'"),
    "the low-bit gather's mode": (matmul(QUANT_AG, A950), matmul(QUANT_AG, A2), "must be 'aiv'"),
    "the low-bit scatter's mode": (matmul(QUANT_RS, A3), "comm_mode=ai_cpu", "must be 'aiv'"),
    **{
        f"{x}: {name}": (matmul(x, A950) + "y_dtype=float16", f"{name}={value}", name)
        for x in (QUANT_AG, QUANT_RS)
        for name, value in [("y_dtype", "bfloat16"), ("group_sizes", "[0,0,64]")]
    },
    "a packed scale's result": (
        matmul(QUANT_RS, A2, dtype="int8") + INT8 + "y_dtype=float16",
        "y_dtype=bfloat16",
        "y_dtype cannot be",
    ),
    "the rows of blocks": (
        matmul(QUANT_RS, A950, dtype="hifloat8") + BLOCKS,
        matmul(QUANT_AG, A950, dtype="hifloat8") + BLOCKS,
        "multiple of 128 rows",
    ),
    **{
        f"{x}: a slice on {refuser}": (
            matmul(x, taker) + "x2=float16[256,64]S",
            matmul(x, refuser) + "x2=float16[256,64]S",
            "not a slice",
        )
        for x, taker, refuser in [(AR, A950, A2), (AG, A3, A2), (RS, A3, A2), (TO_ALL[0], A950, A3)]
    },
    "16-bit NZ weights": (matmul(AR, A2), "x2=float16[256,64]Z", "not NZ"),
    "NZ weights on the 950": (matmul(AR, A950) + WEIGHTS, "x2=int8[256,64]Z", "not NZ"),
    "NZ weights on A2": (
        matmul(AR, A2) + WEIGHTS + "x2=int8[256,64]Z",
        "antiquant_scale=float16[1]",
        "not NZ",
    ),
    **{f"{x}: an NZ bias": (matmul(x, A950), "bias=float16[64]Z", "not NZ") for x in TO_ALL},
    "an NZ x2": (matmul(TO_ALL[1], A3), "x2=float16[512,64]Z", "not NZ"),
    "NZ scales": (
        f"quant_reduce_scatter {A950} 2 x=int8[2,1024] scales=float32[2,8]",
        "scales=float32[2,8]Z",
        "scales must have the ND",
    ),
    "NZ scales of a matmul": (
        matmul(QUANT_RS, A950, dtype="hifloat8") + BLOCKS,
        "x2_scale=float32[2,1]Z",
        "x2_scale must have the ND",
    ),
    "the layout of groups": (matmul(AR, A2) + GROUPS, "x2=int8[256,64]T", "a transposed view"),
    "the 950's groups": (
        matmul(AR, A950) + GROUPS,
        "x2=int8[256,48] antiquant_scale=float16[4,48]",
        "in steps of 32",
    ),
    "fp8 weights": (matmul(AR, A950) + FP8_WEIGHTS, "antiquant_scale=float16[1]", "each column"),
    "e5m2 weights": (matmul(AR, A950) + FP8_WEIGHTS, "x2=float8_e5m2[256,64]", "not multiply"),
    "an odd number of MX groups": (
        FP8 + MX + "x1=float8_e4m3fn[32,272] x2=float8_e4m3fn[272,64]T",
        "x1=float4_e2m1fn_x2[32,272] x2=float4_e2m1fn_x2[272,64]T",
        "even number of MX groups",
    ),
    "a k of 0": (
        matmul(AR, A2, k=0),
        matmul(AR, A2, dtype="int8", k=0) + "dequant_scale=int64[64]",
        "empty in k",
    ),
    "A2's widest all-to-all": (
        matmul(TO_ALL[0], A2) + "x2=float16[256,368640]",
        "x2=float16[256,368642]",
        "n 1 to 368,640",
    ),
    "48 local experts": (
        grouped("alltoallv_gmm", A950, 4, 48),
        grouped("gmm_alltoallv", A950, 4, 48),
        "local_experts 1 to 32",
    ),
    "384 experts": (
        grouped("alltoallv_gmm", A3, 8, 48),
        grouped("alltoallv_gmm", A3, 16, 32),
        "experts 1 to 384, not 512",
    ),
}


@pytest.mark.parametrize("name", RULES)
def test_both_sides_of_a_rule(judge, name):
    taken, change, reason = RULES[name]
    verdict, error = judge(taken)
    assert verdict == ACCEPT, error
    verdict, error = judge(f"{taken} {change}" if "=" in change.split()[0] else change)
    assert verdict == REFUSE
    assert reason in error


@pytest.mark.parametrize(
    "call",
    [
        dispatch(A950, 8) + "quant_mode=1 scales=float32[1]",
        dispatch(A950, 8) + "quant_mode=5 y_dtype=float8_e5m2",
        dispatch("any", 8) + "elastic_info=int32[20]",
        dispatch("relaxed", 3, experts=3) + "const_expert_num=1",
        combine(A950) + "comm_alg=ccu comm_quant_mode=2",
    ],
)
def test_what_the_device_takes_and_we_lack_is_not_emulated(judge, call):
    assert judge(call)[0] == UNEMULATED


@pytest.mark.parametrize(
    ("op", "options", "argument"),
    [
        ("matmul_all_reduce_add_rms_norm", {"epsilon": 1}, "epsilon"),
        ("matmul_all_reduce", {"comm_mode": "aiv"}, "comm_mode"),
        ("matmul_reduce_scatter", {"comm_mode": "aiv", "ranks": 16, "machine": A3}, "ranks"),
        ("all_gather_matmul", {"dtype": "int8", "ranks": 16, "machine": A3}, "ranks"),
        ("matmul_reduce_scatter", {"dtype": "int8", "comm_mode": "ai_cpu"}, "comm_mode"),
    ],
)
def test_plan_has_the_same_rules(op, options, argument):
    sizes = {"m": 64, "k": 256, "n": 64, "ranks": 2, "dtype": "float16", "machine": A2}
    refusals = predict_fused(plan(op, **sizes | options)).refusals
    assert [why.argument for why in refusals] == [argument]


def test_an_epsilon_of_1_is_refused(judge):
    call = matmul("mm_all_reduce_add_rms_norm", A2) + "residual=float16[1,32,64] gamma=float16[64]"
    assert judge(f"{call} epsilon=0.5")[0] == ACCEPT
    assert "takes an epsilon below 1, not 1" in judge(f"{call} epsilon=1")[1]


def test_a_prediction_has_the_950s_window():
    sizes = {"ranks": 8, "hidden": 7168, "experts": 256, "top_k": 8, "machine": A950}
    assert not predict_moe("moe_dispatch", tokens=53, **sizes).refusals
    assert "HCCL_BUFFSIZE=203" in predict_moe("moe_dispatch", tokens=54, **sizes).refusals[0]


def before_the_950():
    a, b = np.ones((2, 256), "e"), np.ones((256, 2), "e")
    return on_ranks(npu.npu_mm_reduce_scatter_base, 2, a, b, comm_mode="aiv")[0].tolist()


def only_on_the_950():
    return npu.npu_dynamic_mx_quant(torch.ones(1, 64).half())[0].shape


@pytest.mark.parametrize("order", [1, -1])
def test_one_chip_must_take_all_the_calls_of_a_process(order):
    earlier, later = (before_the_950, only_on_the_950)[::order]
    result = earlier()
    with pytest.raises(RuntimeError, match=r"no one chip takes both.*earlier ones \(npu_"):
        later()
    assert earlier() == result
    npu.set_machine("any")
    assert later()


def test_a_call_that_fails_rules_out_no_chip():
    a, b = torch.ones(2, 256).half(), torch.ones(256, 2).half()
    with pytest.raises(RuntimeError, match="hcom must be"):
        npu.npu_mm_reduce_scatter_base(a, b, "none", 2, comm_mode="aiv")
    with pytest.raises(RuntimeError, match="shape"):
        on_ranks(npu.npu_mm_reduce_scatter_base, 2, [a, a.repeat(2, 1)], b, comm_mode="aiv")
    assert only_on_the_950()


def test_named_machines_and_relaxed_rules_rule_out_no_chip():
    assert spawn(lambda _: only_on_the_950(), 1, machine=A950)
    assert before_the_950() == [[512, 512]]
    npu.set_machine("relaxed")
    assert only_on_the_950()
    assert before_the_950() == [[512, 512]]


def test_earlier_calls_change_no_bits():
    x = torch.tensor([[0.1787109375, 0.357421875]]).half()
    before = npu.npu_dynamic_block_quant(x)[0]
    only_on_the_950()
    assert torch.equal(npu.npu_dynamic_block_quant(x)[0], before)
