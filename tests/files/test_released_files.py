"""What earlier releases stored opens with the values that they gave it."""

import pickle

import pytest

from mc2emu import load, quantize, save, spawn

from support import ROOT, assert_same

DATA = ROOT / "tests" / "data"


@pytest.mark.parametrize("name", ["version1_formats.npz", "version2_formats.safetensors"])
def test_tensors_keep_their_values_also_when_saved_again(tmp_path, name):
    tensors, values = load(DATA / name), load(DATA / "formats_values.npz")
    save(tmp_path / name, tensors)
    assert_same(list(load(tmp_path / name).values()), list(tensors.values()))
    assert_same([q.dequantize() for q in tensors.values()], [values[key] for key in tensors])
    assert tensors["nvfp4"].format.name == "nvfp4_ts1"
    assert tensors["uint4_fp16_g32"].format.name == "uint4min_fp16_g32"


def test_pickled_error_feedback_goes_on_where_it_stopped():
    x = load(DATA / "feedback_input.npy")

    def second_step(comm):
        feedback = pickle.loads((DATA / f"feedback_rank{comm.rank}.pickle").read_bytes())
        q = quantize(x * (comm.rank + 1), "int4_g32", feedback=feedback)
        options = {"algorithm": "doublering", "gather_format": "int4_g32", "out_dtype": "float32"}
        return comm.all_reduce(q, feedback=feedback, **options)

    assert_same(spawn(second_step, 2)[0], load(DATA / "feedback_next_sum.npy"))
