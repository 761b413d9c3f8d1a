"""The script that refits the built-in machines, on copies of them and on made-up times."""

import dataclasses
import runpy
import shutil

import pytest

from mc2emu import predict_collective
from mc2emu.machines import _files

from support import ROOT

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "scripts")
    SCRIPT = runpy.run_path(str(ROOT / "scripts" / "refit.py"))


def test_every_marked_constant_belongs_to_a_fit():
    def marks(paths):
        lines = ((path, x) for path in paths for x in SCRIPT["marked_lines"](path))
        return {(path, mark[3]) for path, (_, _, mark) in lines if mark}

    fits = {(path, "steps") for path in _files.BUILTIN_MACHINES.values()}
    for name, table, *_ in SCRIPT["FITS"]:
        fits |= {(path, table) for path in SCRIPT["files_of"](name)}
    assert set() < marks(_files.BUILTIN_MACHINES.values()) <= fits


def test_a_fit_rewrites_its_own_constants_and_no_other_line(tmp_path, monkeypatch):
    true = dataclasses.replace(_files.parse_machine("atlas-a2"), link_gb_per_s=45)
    lines = ["op,ranks,dtype,bytes,time_us"]
    for ranks in 2, 8:
        for power in range(12, 30, 2):
            call = {"shape": 1 << power, "format": "fp32", "ranks": ranks, "machine": true}
            time = predict_collective("all_reduce", **call).time_us
            lines.append(f"all_reduce,{ranks},fp32,{4 << power},{time}")
    (table := tmp_path / "a2_hccl_sweep.csv").write_text("\n".join(lines))
    shutil.copy(_files.BUILTIN_MACHINES["atlas-a2"], copy := tmp_path / "copy.toml")
    monkeypatch.setitem(_files.BUILTIN_MACHINES, "copy", copy)
    before = copy.read_text().splitlines()

    SCRIPT["fit"]("copy", [table])
    changed = set(copy.read_text().splitlines()) - set(before)
    assert all("fitted to a2_hccl_sweep" in line for line in changed)
    assert _files.parse_machine(copy).link_gb_per_s == pytest.approx(45, rel=0.05)


@pytest.mark.parametrize(
    ("machine", "op", "ranks", "size", "measured_us"),
    [
        ("atlas-a3-aiv", "all_reduce", 8, 3072, 5.16),
        ("atlas-a3-aiv", "all_gather", 8, 4194304, 34.83),
        ("atlas-a3-aiv", "all_gather", 8, 6291456, 158.7),
        ("atlas-a3-aiv", "all_gather", 2, 1 << 30, 4335),
        ("atlas-a3-aiv", "all_to_all", 32, 32768, 20.21),
        ("atlas-a2", "all_gather", 2, 8192, 38.24),
        ("atlas-a2", "reduce_scatter", 8, 476837184, 32390),
    ],
)
def test_the_built_in_machines_meet_some_published_times(machine, op, ranks, size, measured_us):
    format, elements = ("bf16", size // 2) if "a3" in machine else ("fp32", size // 4)
    shape = elements // ranks if op == "all_gather" else elements
    got = predict_collective(
        op, shape=shape, format=format, ranks=ranks, machine=machine, algorithm="auto"
    )
    assert (got.time_us, got.uncalibrated) == (pytest.approx(measured_us, rel=0.2), ())
