"""Programs that start their own ranks."""

import json
import sys
from pathlib import Path

import pytest

from support import MC2EMU, TORCHRUN, python, run, started
from tensors import npu

pytestmark = pytest.mark.torch

PROGRAM = Path(__file__).with_name("ascend_program.py")
PUBLIC = """float4_e1m2fn_x2 float4_e2m1fn_x2 float8_e4m3fn float8_e5m2 float8_e8m0fnu hifloat8 int4
npu_all_gather_base_mm npu_dtype_cast npu_dynamic_block_quant npu_dynamic_mx_quant npu_format_cast
npu_mm_all_reduce_add_rms_norm npu_mm_all_reduce_base npu_mm_reduce_scatter_base
npu_quant_all_reduce npu_quant_matmul npu_quant_reduce_scatter npu_trans_quant_param set_machine
npu_moe_distribute_dispatch npu_moe_distribute_dispatch_v2 npu_moe_distribute_combine
npu_moe_distribute_combine_v2 npu_moe_distribute_combine_add_rms_norm npu_moe_init_routing
npu_matmul_all_to_all npu_all_to_all_matmul npu_alltoallv_gmm npu_gmm_alltoallv npu_swiglu
npu_all_gather_quant_mm npu_quant_mm_reduce_scatter npu_grouped_matmul npu_dynamic_quant
_npu_distribute_barrier npu_fusion_attention npu_fused_infer_attention_score npu_rms_norm
npu_rms_norm_backward npu_add_rms_norm npu_scaled_masked_softmax npu_rotary_mul npu_interleave_rope
npu_mrope npu_scatter_pa_kv_cache npu_scatter_nd_update npu_scatter_nd_update_ npu_moe_gating_top_k
npu_dequant_swiglu_quant npu_moe_token_permute npu_moe_token_unpermute npu_moe_init_routing_v2
npu_moe_finalize_routing npu_moe_re_routing npu_transpose_batchmatmul _npu_matmul_add_fp32
npu_swiglu_backward"""
CODES = """bfloat16 bool complex32 complex64 complex128 float16 float32 float64 int8 int16 int32
int64 uint8 uint16 uint32 uint64"""


def test_the_public_names():
    names = {name for name in vars(npu) if name[0] != "_" or "npu_" in name}
    assert names - {"c10d", "device", "formulas"} == set(PUBLIC.split() + CODES.split())


def test_operator_tests_pass_unchanged_and_none_is_skipped():
    done = run(MC2EMU, "exec", "--", "python", PROGRAM, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stderr.split()[-6:-3] + done.stderr.split()[-1:] == ["Ran", "9", "tests", "OK"]


def test_a_picked_machine_skips_the_tests_of_others():
    done = run(MC2EMU, "exec", "--machine", "atlas-a2", "python", PROGRAM, "Device")
    assert done.stderr.endswith("OK (skipped=1)\n")


def test_torchrun_with_no_barrier_at_the_end():
    done = run(MC2EMU, "exec", "--", "torchrun", *TORCHRUN[1:], 2, PROGRAM, timeout=120)
    assert (done.returncode, done.stdout) == (0, "[1024.0]\n" * 2), done.stderr


def test_the_command_keeps_its_arguments_and_its_status():
    script = "import sys; print(sys.argv[1:]); sys.exit(7)"
    done = run(MC2EMU, "exec", "python", "-c", script, "--csv", "--help", "--json")
    assert (done.returncode, done.stdout) == (7, "['--csv', '--help', '--json']\n")
    done = run(MC2EMU, "exec", "--", "no-such-program")
    assert (done.returncode, "cannot run no-such-program" in done.stderr) == (2, True)
    shown = json.loads(run(MC2EMU, "exec", "--json", "--machine", "RELAXED", "--", "x").stdout)
    assert (shown["command"], shown["environment"]["MC2EMU_MACHINE"]) == (["x"], "relaxed")
    assert "No module named 'torch_npu'" in python("-c", "import torch_npu").stderr


FAULTY = """
import os, sys, time, numpy as np, mc2emu, torch.distributed as dist
rank, fault = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", "file://" + sys.argv[3], rank=rank, world_size=2)
dist.barrier()
if rank and fault == "absent":
    time.sleep(4), sys.exit()
try:
    comm = mc2emu.Communicator.from_torch(timeout=2)
    comm.all_reduce(np.ones(9, "f"))
    if rank:
        exec(fault)
    else:
        comm.all_reduce(np.ones(9, "f"))
except Exception as error:
    print(type(error).__name__, error)
if fault == "comm.close()":
    dist.barrier()
"""


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("sys.exit()", "RankExitError rank 1 left while rank 0 was waiting for it: rank 1 exited"),
        (
            "comm.close()",
            "RankExitError rank 1 left while rank 0 was waiting for it: rank 1 closed",
        ),
        (
            "os._exit(0)",
            "RankExitError rank 1 left while rank 0 was waiting for it: the connection",
        ),
        ("time.sleep(4)", "RankTimeoutError rank 0 timed out after 2 s waiting for rank 1"),
        ("absent", "RankTimeoutError rank 0 timed out after 2 s waiting for rank 1 to create"),
    ],
)
def test_a_rank_that_fails_its_peer(fault, message, tmp_path):
    command = sys.executable, "-c", FAULTY
    with started(*command, 1, fault, tmp_path / "meeting") as other:
        done = run(*command, 0, fault, tmp_path / "meeting")
        assert other.wait(30) == 0
    assert (done.returncode, done.stdout[: len(message)]) == (0, message), done.stderr
