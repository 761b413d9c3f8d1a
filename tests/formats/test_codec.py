import pickle

import numpy as np
import pytest

from mc2emu import Codec, ErrorFeedback, dequant_sum, load, quantize, reference, save

from support import ROOT, SIGN, assert_same, by_sign

X = np.random.default_rng(0).standard_normal((3, 128)).astype(np.float32)


def like_sign(**changes):
    own = {"name": "mine", "group": 64, "nbytes": 12, "encode": SIGN.encode, "decode": SIGN.decode}
    return Codec(**own | changes)


@pytest.mark.parametrize("shape", [(3, 128), (2, 3, 50), (70,), (0, 64), (2, 0)])
def test_a_codec_works_on_rows_padded_with_zeros(shape):
    x = X.ravel()[: np.prod(shape)].reshape(shape)
    q = quantize(x, SIGN)
    assert q.nbytes == np.prod(shape[:-1]) * -(-shape[-1] // 64) * 12
    assert_same(q.dequantize(), by_sign(x))
    assert_same(q, reference.quantize(x, SIGN))
    assert_same(dequant_sum([q, q], "bfloat16"), reference.dequant_sum([q, q], "bfloat16"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"encode": lambda x: x[:, :5]}, r"codec mine: encode .* shape \(6, 12\) .* got \(6, 5\)"),
        ({"encode": lambda x: x[:, :12]}, "codec mine: encode must return uint8, got float32"),
        ({"encode": lambda x: None}, "codec mine: encode must return an array"),
        ({"decode": lambda x: x}, r"codec mine: decode .* shape \(6, 64\)"),
        ({"decode": lambda x: 1 / 0}, "codec mine: decode raised ZeroDivisionError"),
    ],
)
def test_a_faulty_codec_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        quantize(X, like_sign(**changes)).dequantize()


@pytest.mark.parametrize(
    "changes", [{"name": ""}, {"group": 0}, {"nbytes": 1.5}, {"decode": 3}, {"cost": 2}]
)
def test_bad_arguments(changes):
    with pytest.raises((TypeError, ValueError), match=next(iter(changes))):
        like_sign(**changes)


def test_a_codec_cannot_change_its_input():
    def careless(x):
        data = SIGN.encode(x)
        x[:] = 0
        return data

    x = X.copy()
    quantize(x, like_sign(encode=careless))
    assert_same(x, X)


def test_a_codec_is_not_taken_for_the_format_whose_name_it_has():
    q = quantize(X, like_sign(name="int8"))
    assert_same(q.dequantize(), by_sign(X))
    with pytest.raises(ValueError, match="codec int8"):
        quantize(X, "int8", out=q)


@pytest.mark.parametrize("format", ["int2", SIGN])
def test_feedback_adds_what_the_last_step_lost(format):
    feedback, residual = ErrorFeedback(), 0
    for step in X:
        wanted = reference.quantize(step + residual, format)
        assert_same(quantize(step, format, feedback=feedback), wanted)
        residual = step + residual - reference.dequantize(wanted)
        feedback = pickle.loads(pickle.dumps(feedback))


def test_feedback_serves_one_tensor_and_outlives_an_overflow():
    feedback = ErrorFeedback()
    quantize([np.inf, 1], "int4", feedback=feedback)
    assert quantize([7, 1], "int4", feedback=feedback).dequantize().tolist() == [7, 1]
    with pytest.raises(ValueError, match=r"shape \(2,\), not of .* \(3, 128\)"):
        quantize(X, "int4", feedback=feedback)
    feedback.reset()
    assert_same(quantize(X, "int4", feedback=feedback), quantize(X, "int4"))


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_files_keep_codecs_and_seeds(tmp_path, suffix):
    x = np.linspace(-1, 3, 140, dtype=np.float32).reshape(2, 70)
    tensors = {"nvfp4": quantize(x, "nvfp4_ts1"), "sign": quantize(x, SIGN)}
    tensors["uint3"] = quantize(x, "uint3min_fp16_g32_sr", seed=7)
    save(tmp_path / f"x{suffix}", tensors)
    for path in tmp_path / f"x{suffix}", ROOT / "tests" / "data" / f"version2{suffix}":
        got = load(path, codecs=SIGN)
        assert_same(list(got.values()), list(tensors.values()))
        assert got["uint3"].seed == 7
        for others in (), [like_sign()], [like_sign(name="sign", nbytes=13)]:
            with pytest.raises(ValueError, match=r"codec 'sign' \(64 elements in 12 bytes\); pass"):
                load(path, codecs=others)
