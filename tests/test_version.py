"""A version stands for its default bits and predicted times, and every report names it.

After raising the version, record its results with: python tests/test_version.py
"""

import json
import re
import zlib
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

import mc2emu
from mc2emu.cli.commands._app import run_command

ROOT = Path(__file__).parents[1]
RECORD = ROOT / "tests" / "data" / "released.json"
THREADS = "--transport threads"
MATMUL = "--m 256 --k 256 --n 32 --ranks 4"
CALLS = [
    f"{call} {machine}".strip()
    for call in (
        "all_reduce --ranks 4",
        "all_reduce --ranks 4 --format mxfp8",
        "all_reduce --ranks 4 --format int8 --algorithm doublering",
        "reduce_scatter --ranks 4 --shape 512,1024 --dtype bfloat16",
        f"matmul_all_reduce {MATMUL}",
        f"matmul_reduce_scatter {MATMUL}",
        f"all_gather_matmul {MATMUL}",
        "moe_combine --ranks 4 --tokens 4 --format combine_int8",
    )
    for machine in ("", "--machine atlas-a2", "--machine atlas-a3-aiv", "--machine ascend-950")
]


def results_of(call):
    with TemporaryDirectory() as folder, redirect_stdout(StringIO()) as out:
        output = Path(folder, "y.bin")
        assert run_command([*f"run {call} {THREADS} --json --output".split(), str(output)]) == 0
        bits = zlib.crc32(output.read_bytes())
    return [bits, round(json.loads(out.getvalue())["predicted"]["time_us"], 3)]


@pytest.mark.parametrize("call", CALLS)
def test_other_bits_or_times_need_another_version(call):
    recorded = json.loads(RECORD.read_text())[mc2emu.__version__][call]
    assert results_of(call) == pytest.approx(recorded, abs=0.002)


def test_the_changelog_begins_with_this_version():
    assert (
        re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)[0] == mc2emu.__version__
    )


@pytest.mark.parametrize(
    "line",
    [
        f"run all_reduce --ranks 2 {THREADS}",
        f"bench all_reduce -b 8 -e 8 --ranks 2 {THREADS}",
        "plan matmul_all_reduce",
        "compare all_reduce --error-rows 1 --formats int8 --algorithms fullmesh",
    ],
)
def test_a_report_names_the_version(cli, line):
    assert f"mc2emu {mc2emu.__version__}" in cli(line)[1]
    report = json.loads(cli(f"{line} --json")[1])
    rows = report if isinstance(report, list) else [report]
    assert {row["mc2emu_version"] for row in rows} == {mc2emu.__version__}


def test_a_table_and_a_trace_name_the_version(cli):
    heading, row = cli("compare all_reduce --error-rows 1 --formats int8 --csv")[1].splitlines()[:2]
    assert heading.endswith(",mc2emu_version")
    assert row.endswith(f",{mc2emu.__version__}")
    cli("plan all_reduce --trace trace.json")
    about = json.loads(Path("trace.json").read_text())["otherData"]
    assert about["mc2emu_version"] == mc2emu.__version__


def test_a_case_says_which_other_version_saved_it(cli):
    cli(f"run all_reduce --ranks 2 {THREADS} --save-case case")
    assert "saved by" not in cli(f"run all_reduce {THREADS} --case case")[1]
    path = Path("case/manifest.json")
    manifest = json.loads(path.read_text())
    assert manifest["mc2emu_version"] == mc2emu.__version__
    path.write_text(json.dumps(manifest | {"mc2emu_version": "0.1.9"}))
    status, out, _ = cli(f"run all_reduce {THREADS} --case case")
    assert status == 0
    assert "case (saved by mc2emu 0.1.9)" in out


if __name__ == "__main__":
    assert mc2emu.__version__ not in json.loads(RECORD.read_text()), "raise the version first"
    lines = (f'  "{call}": {results_of(call)}' for call in CALLS)
    RECORD.write_text(f'{{"{mc2emu.__version__}": {{\n' + ",\n".join(lines) + "\n}}\n")
