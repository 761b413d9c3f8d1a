"""The commands with a codec from a file, and with the open formats."""

import json

import numpy as np
import pytest

from mc2emu import load, quantize, save
from mc2emu._operators import COLLECTIVES, FUSED, ROUTED

from support import MC2EMU, ROOT, SIGN, assert_same, run

FILE = f"{ROOT}/scripts/formats/sign.py:sign"
LAMBDAS = """
from mc2emu import Codec
half = Codec("half", 1, 2, lambda x: x.astype("f2").view("u1"), lambda data: data.view("f2"))
"""


@pytest.mark.parametrize("format", [FILE, "uint3_bf16_g16_sr", "nvfp4"])
@pytest.mark.parametrize("op", COLLECTIVES | FUSED | ROUTED)
def test_every_operator_matches_the_reference(report, op, format):
    sizes = "--m 24 --k 64 --n 96" if "matmul" in op else ""
    got = report(f"{op} --ranks 2 {sizes} --format", format)
    assert got["matches_reference"]
    assert got["format"] == format.rpartition(":")[2]


def test_a_codec_for_one_level_and_the_gather(report):
    line = "all_reduce --ranks 8 --format int8 --algorithm hierarchical:ranks_per_server=2"
    got = report(line, "--partial-format", f"int4_sr,{FILE}", "--gather-format", FILE)
    assert (got["partial_format"], got["gather_format"]) == ("int4_sr,sign", "sign")


def test_files_in_a_codec_go_in_and_out(cli, report):
    qs = {f"rank{r}": quantize(np.arange(128.0).reshape(2, 64) - 50 * r, SIGN) for r in range(2)}
    save("in.npz", qs)
    report("all_gather --input in.npz --output out{rank}.npz --format", FILE)
    [got] = load("out1.npz", codecs=SIGN).values()
    assert_same(got.data, np.vstack([q.data for q in qs.values()]))
    status, _, err = cli("run all_gather --input in.npz --transport threads")
    assert status == 2
    assert "--format file.py:name" in err


@pytest.mark.launches
def test_a_codec_that_cannot_be_pickled_runs_on_mpi(tmp_path):
    (tmp_path / "own.py").write_text(LAMBDAS)
    done = run(
        MC2EMU, "run", "all_to_all", "--ranks", "2", "--json", "--format", f"{tmp_path}/own.py:half"
    )
    assert json.loads(done.stdout)["matches_reference"]


@pytest.mark.parametrize("format", [FILE, "int4_sr"])
def test_bench_checks_any_format(cli, format):
    line = "bench all_reduce -b 8K -e 8K -n 1 --ranks 3 --transport threads --algorithm doublering"
    assert cli(line, "--format", format, "--gather-format", format)[0] == 0
