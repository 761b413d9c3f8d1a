import errno
import json
import os
import struct

import numpy as np
import pytest
import safetensors.numpy

from mc2emu import QuantizedTensor, load, quantize, save
from mc2emu.files._rankfiles import read_all

from support import BF16, FORMATS, ROOT, assert_same

X = np.random.default_rng(0).standard_normal((2, 3, 70)).astype(np.float32)
DTYPES = ["float32", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int8", "bool"]


def safetensors_file(path, dtype, shape, data):
    header = json.dumps({"x": {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}})
    path.write_bytes(struct.pack("<Q", len(header)) + header.encode() + bytes(data))
    return path


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".NPZ"])
def test_containers_keep_every_type(tmp_path, suffix):
    tensors = {f"q/{f}": quantize(X[..., 1:], f, "ceil") for f in [*FORMATS, "hif8_g64_max224"]}
    tensors |= {dtype: X.astype(dtype) for dtype in DTYPES}
    tensors |= {"file": X[:0], "scalar": X[0, 0, :1].reshape(()), "名 =1": quantize(X[:0], "int4")}
    save(tmp_path / f"x{suffix}", tensors)
    got = load(tmp_path / f"x{suffix}")
    assert list(got) == sorted(tensors)
    for name, tensor in tensors.items():
        assert_same(got[name], tensor)
    for sole in X, quantize(X, "mxfp4"):
        save(tmp_path / f"x{suffix}", sole)
        assert_same(load(tmp_path / f"x{suffix}"), sole)


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_array_in_npy_and_bin(tmp_path, dtype):
    x = X.astype(dtype).T
    save(tmp_path / "x.npy", x)
    save(tmp_path / "x.bin", x)
    assert_same(load(tmp_path / "x.npy"), x)
    assert_same(np.load(tmp_path / "x.npy").view(dtype), x)
    assert_same(load(tmp_path / "x.bin", shape=(-1, 3, 2), dtype=dtype), x)
    assert (tmp_path / "x.bin").read_bytes() == x.tobytes()


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_layout_version_1_still_opens(suffix):
    got = load(ROOT / "tests" / "data" / f"version1{suffix}")
    wanted = QuantizedTensor(np.uint8([[0x71, 0x0F]]), np.uint8([[127]]), "mxfp4", (1, 3), "ceil")
    assert_same([got["plain"], got["quantized"]], [np.array([1.5, -2], BF16), wanted])


def test_other_programs_files(tmp_path):
    np.save(tmp_path / "x.npy", np.asfortranarray(X).astype(">f4"))
    np.savez_compressed(tmp_path / "x.npz", a=X)
    safetensors.numpy.save_file({"a": X}, tmp_path / "x.safetensors", {"format": "pt"})
    assert_same(load(tmp_path / "x.npy"), X)
    for name in "x.npz", "x.safetensors":
        assert_same(load(tmp_path / name)["a"], X)
    save(tmp_path / "x.safetensors", {"a": X.astype(">f4")})
    assert_same(safetensors.numpy.load_file(tmp_path / "x.safetensors")["a"], X)


@pytest.mark.parametrize(
    ("dtype", "data", "wanted"),
    [
        ("BF16", [0xC0, 0x3F, 0x00, 0xC0], [1.5, -2]),
        ("F8_E4M3", [0x7E, 0xB8], [448, -1]),
        ("F8_E5M2", [0x7B, 0xBC], [57344, -1]),
        ("F8_E8M0", [127, 134], [1, 128]),
        ("F4", [0x71], [0.5, 6]),
    ],
)
def test_safetensors_small_floats(tmp_path, dtype, data, wanted):
    path = safetensors_file(tmp_path / "x.safetensors", dtype, [1, 2], data)
    assert load(path)["x"].astype(float).tolist() == [wanted]


def test_an_npy_of_bfloat16_needs_its_dtype(tmp_path):
    x, path = X.astype(BF16), tmp_path / "x.npy"
    np.save(path, x)
    with pytest.raises(ValueError, match=r"raw 2-byte records.*--dtype"):
        load(path)
    with pytest.raises(ValueError, match="raw 2-byte records, not the float32"):
        load(path, dtype="float32")
    assert_same(load(path, dtype="bf16"), x)
    np.save(path, x.view(np.uint16))
    assert_same(load(path, dtype="bfloat16"), x)
    np.save(path, X.astype(np.float16))
    with pytest.raises(ValueError, match="holds float16, not the bfloat16"):
        load(path, dtype="bfloat16")


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_fp8_as_numpy_saves_it(tmp_path, dtype):
    np.save(tmp_path / "x.npy", X.astype(dtype))
    assert_same(load(tmp_path / "x.npy", dtype=dtype), X.astype(dtype))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("x.txt", {}, "must end in .safetensors"),
        ("x.bin", {"dtype": "fp32"}, "give its shape and dtype"),
        ("x.bin", {"dtype": "fp32", "shape": 5}, r"has 12 bytes, but float32 \(5,\) takes 20"),
        ("x.bin", {"dtype": "fp32", "shape": (-1, 2)}, "takes 8"),
        ("x.bin", {"dtype": "object", "shape": (1,)}, "dtype must be"),
        ("x.npy", {"shape": (3,)}, "states its own shapes"),
        ("x.npy", {}, "not a readable .npy file"),
        ("x.npz", {}, "not a readable .npz file"),
        ("x.safetensors", {}, "not a readable .safetensors file"),
    ],
)
def test_bad_loads(tmp_path, name, options, message):
    (tmp_path / name).write_bytes(b"twelve bytes")
    with pytest.raises(ValueError, match=message):
        load(tmp_path / name, **options)


def test_nothing_is_unpickled(tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}]))
    np.savez(tmp_path / "x.npz", a=np.array([{}]))
    for name in "x.npy", "x.npz":
        with pytest.raises(ValueError, match="pickled Python objects, which are never loaded"):
            load(tmp_path / name)


def test_a_later_layout_is_refused(tmp_path):
    safetensors.numpy.save_file({"a": X}, tmp_path / "x.safetensors", {"mc2emu": '{"version": 4}'})
    with pytest.raises(ValueError, match="version 4; a later mc2emu"):
        load(tmp_path / "x.safetensors")


@pytest.mark.parametrize(
    ("name", "tensors", "message"),
    [
        ("x.npy", quantize(X, "int8"), "holds one plain array"),
        ("x.bin", {"a": X}, "holds one plain array"),
        ("x.npz", {"a": quantize(X, "int8"), "a.data": X}, "'a.data' names both"),
        ("x.npz", {1: X}, "names must be strings"),
        ("x.npz", [X], "got list"),
        ("x.safetensors", {"a": X.astype(complex)}, "cannot hold 'a'"),
    ],
)
def test_a_refused_save_leaves_the_old_file(tmp_path, name, tensors, message):
    (tmp_path / name).write_text("old")
    with pytest.raises((ValueError, TypeError), match=message):
        save(tmp_path / name, tensors)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("nameless", [True, False], ids=["local disk", "NFS"])
def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch, nameless):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if not nameless:
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # which cannot be opened to write
    save(tmp_path / "x.npy", X)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*x\.npy"):
        save(tmp_path / "x.npy", -X)
    assert_same([load(path) for path in tmp_path.iterdir()], [X])


def test_a_link_and_a_mode_are_kept(tmp_path):
    target, link = tmp_path / "target.npy", tmp_path / "link.npy"
    target.touch(0o600)
    link.symlink_to(target)
    save(link, X)
    assert (link.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o600)
    assert_same(load(target), X)


def test_bits_that_torch_viewed_as_signed_integers(tmp_path):
    x = X.astype("bfloat16")
    np.save(tmp_path / "x.npy", x.view(np.int16))
    assert_same(load(tmp_path / "x.npy", dtype="bfloat16"), x)
    np.save(tmp_path / "x.npy", np.int32([1]))
    with pytest.raises(ValueError, match="holds int32, not the float32"):
        load(tmp_path / "x.npy", dtype="float32")


@pytest.mark.parametrize("stored", ["bfloat16", "int16"])
def test_a_dtype_is_for_the_arrays_that_it_fits(tmp_path, stored):
    x, ids = X.astype("bfloat16"), np.arange(3, dtype="int64" if stored == "int16" else "uint16")
    np.savez(tmp_path / "x.npz", x=x.view(stored), ids=ids)
    got = load(tmp_path / "x.npz", dtype="bfloat16")
    assert_same([got["x"], got["ids"]], [x, ids])
    with pytest.raises(ValueError, match="not the float32 that was given"):
        load(tmp_path / "x.npz", dtype="float32")


def test_the_ranks_of_a_stacked_tensor_keep_its_seed(tmp_path):
    save(tmp_path / "x.npz", quantize(X, "int4_sr", seed=7))
    assert [x.seed for x in read_all(str(tmp_path / "x.npz"), None, None, None)] == [7, 7]
