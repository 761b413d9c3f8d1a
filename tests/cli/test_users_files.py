"""Algorithm files import their neighbours, and no command replaces one of its inputs."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from mc2emu import save

ALGORITHM = """
from dataclasses import replace
from mc2emu.algorithms import BUILTIN
import my_helper
def mine(): import my_late_helper; return replace(BUILTIN["fullmesh"], name=my_helper.NAME)
"""


@pytest.fixture(autouse=True)
def folders(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in "one", "two":
        Path(name).mkdir()
        Path(name, "al.py").write_text(ALGORITHM)
        Path(name, "my_helper.py").write_text(f"NAME = {name!r}")
        Path(name, "my_late_helper.py").write_text("")
    yield
    sys.modules.pop("my_late_helper", None)


def test_each_algorithm_file_imports_the_modules_beside_it(cli):
    line = (
        "compare all_reduce --shape 4,64 --formats bf16 --algorithms one/al.py:mine,two/al.py:mine"
    )
    assert {row["algorithm"] for row in json.loads(cli(line, "--json")[1])} == {"one", "two"}


RUN = "run all_reduce --transport threads --ranks 2"


@pytest.mark.parametrize(
    "line",
    [
        f"{RUN} --algorithm one/al.py:mine --trace one/al.py",
        f"{RUN} --algorithm one/al.py:mine --trace one/my_helper.py",
        f"{RUN} --algorithm one/al.py:mine --trace one/my_late_helper.py",
        f"{RUN} --machine ~/m.toml --trace m.toml",
        f"{RUN} --output y{{rank}}.npy --trace y1.npy",
        f"{RUN} --input x.npy --trace link.csv",
        "plan matmul_all_reduce --algorithm one/al.py:mine --msg-out one/al.py",
        "plan matmul_all_reduce --machine m.toml --trace m.toml",
        "compare all_reduce --input x.npy --csv link.csv",
        "compare all_reduce --input x{rank}.npy --csv link1.csv",
        "calibrate t.csv --machine m.toml --output m.toml",
        "calibrate t.toml --output t.toml",
    ],
)
def test_no_output_replaces_an_input(cli, monkeypatch, tmp_path, line):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in "x.npy", "x0.npy", "x1.npy":
        save(name, np.ones((2, 4, 64), np.float32))
    Path("link.csv").symlink_to("x.npy")
    Path("link1.csv").symlink_to("x1.npy")
    Path("m.toml").write_text('base = "atlas-a2"')
    for name in "t.csv", "t.toml":
        Path(name).write_text("op,ranks,dtype,bytes,time_us\nall_reduce,2,float32,64,9")

    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    status, out, err = cli(line)
    assert (status, out, "would overwrite" in err) == (2, "", True)
    assert before == {path: path.read_bytes() for path in before}
