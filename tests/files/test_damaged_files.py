"""Every reader, on files that are cut short, garbled or far too large."""

import io
import json
import os
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from mc2emu import _limits, load, plan, quantize, save
from mc2emu.cli.commands._app import run_command
from mc2emu.machines._files import BUILTIN_MACHINES

from strategies import BLOWS, garble
from support import assert_same

X = np.arange(2 * 2 * 32, dtype=np.float32).reshape(2, 2, 32)
PROBLEM = {"m": 8, "k": 4, "n": 4, "ranks": 2, "dtype": "bfloat16"}
MSG = plan("matmul_all_reduce", **PROBLEM, tile_m=3).msg
FUSED = "matmul_all_reduce --m 8 --k 4 --n 4 --msg"
# A file's name, how to write it, and the flags that read it.
FILES = {
    "x.npy": (lambda path: save(path, X.astype("bfloat16")), "all_reduce --input"),
    "x.npz": (lambda path: save(path, quantize(X, "mxfp4")), "all_reduce --input"),
    "packed.npz": (lambda path: np.savez_compressed(path, X), "all_reduce --input"),
    "x.safetensors": (lambda path: save(path, quantize(X, "int8")), "all_reduce --input"),
    "x.bin": (lambda path: save(path, X), "all_reduce --shape 64 --dtype fp32 --input"),
    "x.msg": (lambda path: path.write_bytes(MSG.to_bytes()), FUSED),
    "x.json": (lambda path: path.write_text(MSG.to_json()), FUSED),
}


def read(path, capsys):
    """Use a file in a command, and return the status, having checked that an error is one line."""
    status = run_command(f"run {FILES[path.name][1]} {path} --ranks 2 --transport threads".split())
    out, err = capsys.readouterr()
    if status:
        assert (status, out, err[-1]) == (2, "", "\n")
        assert err[:-1].isprintable()
        assert len(err) < 2000
        assert path.name in err
    return status


@pytest.mark.parametrize("name", FILES)
@given(kept=st.floats(0, 1, exclude_max=True))
def test_a_truncated_file_is_refused_in_one_line(tmp_path, capsys, name, kept):
    FILES[name][0](path := tmp_path / name)
    os.truncate(path, int(kept * path.stat().st_size))
    assert read(path, capsys) == 2


@pytest.mark.parametrize("name", FILES)
@given(blows=BLOWS)
@settings(max_examples=100)
def test_a_garbled_file_is_read_or_refused_in_one_line(tmp_path, capsys, name, blows):
    FILES[name][0](path := tmp_path / name)
    path.write_bytes(garble(path.read_bytes(), blows))
    assert read(path, capsys) in (0, 2)


@given(blows=BLOWS)
@settings(max_examples=200)
def test_a_garbled_machine_file_is_read_or_named(tmp_path, blows):
    path = tmp_path / "mine.toml"
    lines = BUILTIN_MACHINES["atlas-a2"].read_bytes().splitlines(keepends=True)
    path.write_bytes(garble(b"".join(line for line in lines if line[:1] != b"#"), blows))
    try:
        outcome = plan("matmul_all_reduce", **PROBLEM, machine=path).machine.name + ".toml"
    except ValueError as error:
        outcome = str(error)
    assert "mine.toml" in outcome


@given(st.dictionaries(st.text(st.characters(codec="utf-8"), max_size=8), st.just(X), max_size=3))
def test_any_name_comes_back_or_is_refused(tmp_path, tensors):
    for path in tmp_path / "x.safetensors", tmp_path / "x.npz":
        if path.suffix == ".npz" and "\0" in "".join(tensors):
            with pytest.raises(ValueError, match="cannot hold the name"):
                save(path, tensors)
        else:
            save(path, tensors)
            assert set(load(path)) == set(tensors)


def npy(shape, version=1):
    file = io.BytesIO()
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    getattr(np.lib.format, f"write_array_header_{version}_0")(file, header)
    return file.getvalue()


def archive(*members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as out:
        for name, raw in members:
            out.writestr(name, raw)
    return file.getvalue()


def safetensors_file(shape):
    entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, 4 * int(np.prod(shape))]}
    header = json.dumps({"x": entry}).encode()
    return struct.pack("<Q", len(header)) + header


@pytest.mark.parametrize(
    ("name", "raw", "message"),
    [
        ("x.npy", npy((1 << 28,)), "takes 1,073,741,824 bytes, but 0 follow"),
        ("x.npy", npy((2,)) + bytes(12), "takes 8 bytes, but 12 follow"),
        ("x.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\x7f", "the limit is 10,000"),
        ("x.npz", archive(("a.npy", npy((1 << 28,), 2))), "takes 1,073,741,824 bytes"),
        ("x.npz", archive(("a.npy", npy((0,))), ("a", npy((0,)))), "two members named 'a'"),
        ("x.safetensors", safetensors_file([1 << 28]), "not a readable"),
        ("x.safetensors", struct.pack("<Q", 1 << 30) + b"{}", "header too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_is_not_taken_at_its_word(tmp_path, name, raw, message):
    (tmp_path / name).write_bytes(raw)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            load(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", FILES)
def test_a_huge_file_is_not_read(tmp_path, capsys, name):
    (path := tmp_path / name).touch()
    os.truncate(path, 1 << 42)  # sparse
    status = run_command(f"run {FILES[name][1]} {path} --transport threads".split())
    message = (
        f"the limit for such a file is {_limits.TEXT_BYTES:,}"
        if "--msg" in FILES[name][1]
        else "GiB of memory"
    )
    assert (status, message in capsys.readouterr().err) == (2, True)


@pytest.mark.parametrize("name", FILES)
def test_a_pipe_or_a_folder_is_no_file(tmp_path, capsys, name):
    os.mkfifo(path := tmp_path / name)
    assert read(path, capsys) == 2
    path.unlink()
    path.mkdir()
    assert read(path, capsys) == 2


def test_field_names_beyond_latin_1(tmp_path):
    records = np.zeros(3, [("\u5f20\u91cf", "<f4")])
    with pytest.warns(UserWarning, match="format 3.0"):
        np.save(tmp_path / "x.npy", records)
    assert_same(load(tmp_path / "x.npy"), records)
