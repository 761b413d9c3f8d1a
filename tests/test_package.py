"""The public surface, and the examples that describe it."""

import doctest
import importlib
import pkgutil
import shutil
import sysconfig
from pathlib import Path

import pytest

import mc2emu

from support import python

TRAINING = (
    "fast_softmax fast_softmax_grad gen_attention_mask laser_attention laser_attention_grad "
    "pad_with_hidden_state rms_norm_backward rope_grad strided_batch_matmul unpad_with_hidden_state"
)
PUBLIC = {
    "mc2emu": "Codec Communicator ErrorFeedback Format QuantizedTensor RankExitError "
    "RankTimeoutError algorithms "
    "dequant_sum load quantize reference save spawn plan Plan Machine Mc2Msg RCSTiling TileInfo "
    "record Recording testing train compare predict_collective predict_fused Prediction "
    "predict_moe Dispatched GroupedResult "
    "fixpipe FixpipeParamsV220 FixpipeParamsArch3510 scale_word to_nz "
    "MC2ServerCfg MC2HcommCfg TileL2Tiling MC2MatmulV3TilingData",
    "mc2emu.testing": "Errors assert_matches builtin_machines gpt2_sample measure_error",
    "mc2emu.algorithms": "BUILTIN Algorithm Receive ScheduleError Send Step Sum SumTree "
    "hierarchical symmetric",
    "mc2emu.reference": "all_gather all_reduce all_to_all dequant_sum dequantize quantize "
    "reduce_scatter fixpipe moe_dispatch moe_combine moe_combine_add_rms_norm alltoallv_gmm "
    "gmm_alltoallv matmul_all_to_all all_to_all_matmul "
    "all_gather_matmul matmul_all_reduce matmul_all_reduce_add_rms_norm matmul_reduce_scatter "
    + TRAINING,
    "mc2emu.train": "AttentionSchedule Section Segment Task attention_schedule causal_mask "
    "check_schedule " + TRAINING,
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names(name):
    module = importlib.import_module(name)
    names = getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"])
    assert sorted(names) == sorted(PUBLIC[name].split())
    assert all(hasattr(module, public) for public in names)


MEMBERS = {
    "Communicator": "all_gather all_gather_matmul all_reduce all_to_all all_to_all_matmul "
    "alltoallv_gmm close empty from_torch gmm_alltoallv matmul_all_reduce "
    "matmul_all_reduce_add_rms_norm matmul_all_to_all matmul_reduce_scatter moe_combine "
    "moe_combine_add_rms_norm moe_dispatch name rank reduce_scatter size split stats",
    "Format": "element group limit name rounding scale tensor_scale",
    "Codec": "cost decode encode nbytes element group limit name rounding scale tensor_scale",
    "ErrorFeedback": "nbytes reset",
    "QuantizedTensor": "data dequantize format nbytes scale_rule scales seed shape tensor_scale",
}


@pytest.mark.parametrize("name", MEMBERS)
def test_the_public_members(name):
    kind = getattr(mc2emu, name)
    members = {*dir(kind), *getattr(kind, "__dataclass_fields__", ())}
    assert {x for x in members if not x.startswith("_")} == set(MEMBERS[name].split())


def test_importing_loads_little_and_threads_need_no_mpi():
    script = (
        "import sys, mc2emu; print('numpy' in sys.modules); "
        "mc2emu.spawn(id); print('mpi4py' in sys.modules)"
    )
    assert python("-c", script).stdout.split() == ["False", "False"]


def test_it_is_marked_as_typed():
    assert (Path(mc2emu.__file__).parent / "py.typed").is_file()


def test_the_examples_in_docstrings():
    found = pkgutil.walk_packages(mc2emu.__path__, "mc2emu.")
    names = [
        x.name for x in found if not x.name.startswith(("mc2emu.__main__", "mc2emu.torch_npu"))
    ]
    modules = list(map(importlib.import_module, names))
    failed, attempted = map(sum, zip(*map(doctest.testmod, modules), strict=True))
    assert (failed, attempted > 5) == (0, True)


def test_all_but_the_vendors_functions_works_without_torch():
    script = """
import sys
sys.modules["torch"] = None
import mc2emu
from mc2emu.cli.commands._app import run_command
[getattr(mc2emu, name) for name in mc2emu.__all__]
assert run_command("run quant_all_reduce --transport threads".split()) == 0
assert run_command("exec -- true".split()) == 2
import mc2emu.torch_npu
"""
    complaints = python("-c", script).stderr.splitlines()
    assert "mc2emu exec needs torch, from mc2emu's extra [torch]" in complaints[0]
    assert "mc2emu.torch_npu needs torch" in complaints[-1]


def test_the_source_folder_says_that_it_is_no_installed_package(tmp_path):
    source = Path(mc2emu.__file__).parent
    shutil.copytree(source, tmp_path / "mc2emu", ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    # -S leaves out the hook of an editable install.
    libraries = {"PYTHONPATH": sysconfig.get_path("purelib")}
    done = python("-S", "-c", "import mc2emu", cwd=tmp_path, env=libraries)
    assert f"source folder, {tmp_path / 'mc2emu'}, which has no compiled core" in done.stderr
