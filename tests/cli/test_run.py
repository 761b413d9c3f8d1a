"""`mc2emu run` on threads: its report, its files and its complaints."""

import re
from pathlib import Path

import numpy as np
import pytest

from mc2emu import load, quantize, reference, save
from mc2emu.formats import _kernel

from support import BF16, ROOT, assert_same

X = np.random.default_rng(0).standard_normal((3, 6, 64)).astype(BF16)
TWO_LEVEL = ROOT / "scripts" / "algorithms" / "two_level.py"


def wanted(op="all_reduce"):
    return getattr(reference, op)([reference.quantize(x, "mxfp4") for x in X])


def test_the_report_is_what_the_output_shows(report):
    save("x.npy", X)
    got = report("all_reduce --input x.npy --format mxfp4 --output y.safetensors")
    assert_same(list(load("y.safetensors").values()), wanted())
    exact = X.astype(float).sum(axis=0)
    noise = wanted()[0].astype(float) - exact
    rows = 10 * np.log10((exact**2).sum(axis=1) / (noise**2).sum(axis=1))
    assert got["error"] == pytest.approx(
        {
            "sqnr_db": 10 * np.log10((exact**2).sum() / (noise**2).sum()),
            "median_row_sqnr_db": np.median(rows),
            "worst_row_sqnr_db": rows.min(),
            "max_abs_error": np.abs(noise).max(),
            "non_finite_rows": 0,
        }
    )
    assert (got["ranks"], got["shape"], got["matches_reference"]) == (3, [6, 64], True)
    assert (got["wire_bytes"], got["wire_bytes_bfloat16"]) == (2 * 12 * (17 + 64), 2 * 12 * 128)


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("all_reduce --machine ascend-950", ["oneshot", "mxfp8_e4m3", [32, 1152]]),
        ("reduce_scatter --machine ascend-950", ["fullmesh", "bfloat16", [48, 768]]),
        ("all_reduce --machine atlas-a2", ["fullmesh", "bfloat16", [48, 768]]),
    ],
)
def test_a_refused_sum_comes_with_one_that_the_device_accepts(report, line, wanted):
    other = report(f"{line} --algorithm doublering --format mxfp8")["alternative"]
    assert [other[key] for key in ("algorithm", "format", "shape")] == wanted
    line += f" --algorithm {wanted[0]} --format {wanted[1]} --dtype bfloat16"
    own = report(line, "--shape", str(wanted[2]))
    assert (own["alternative"], own["predicted"]["refusals"]) == (None, [])
    assert (own["wire_bytes"], own["predicted"]["time_us"]) == (
        other["wire_bytes"],
        other["time_us"],
    )


def test_the_text_labels_host_time(cli):
    status, out, _ = cli("run all_reduce --transport threads --format int8")
    assert status == 0
    for text in "GPT-2 sample, (48, 768)", "bit for bit", "median row", "host time", "bfloat16's":
        assert text in out


@pytest.mark.parametrize(
    "line",
    [
        "all_reduce --format fp8 --algorithm oneshot --deterministic --out-dtype fp32 --ranks 3",
        "all-reduce --format mxint4 --scale-rule ceil --algorithm doublering --gather-format hif8",
        "reduce_scatter --shape 2x3x33 --dtype fp16 --partial-format fp32 --ranks 4",
        "reduce_scatter --shape 100 --format int8 --algorithm switchwing",
        "all_gather --shape 2,33 --format mxfp4 --algorithm doublering --ranks 9",
        "all_gather --format bf16 --seed 1 --ranks 1",
        "all_reduce --shape 0,5 --ranks 2",
    ],
)
def test_operators_and_options(report, line):
    assert report(line)["mismatches"] == 0


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        ("--format int8 --partial-format int4", "payload int8, no partial sum travels, gather"),
        ("--format int8 --partial-format int4 --algorithm doublering", "partial sums int4"),
        ("--format int8 --algorithm doublering --ranks 2", "no partial sum travels"),
        ("--format int8 --partial-format fp16", "partial sums float16"),
        (
            "--format int8 --partial-format int8,int4 --algorithm hierarchical:ranks_per_server=2",
            "partial sums int8,int4",
        ),
        (
            "--format int8 --scale-rule ceil --gather-format mxfp8",
            "int8, no .*e4m3, .*scales round up",
        ),
    ],
)
def test_the_text_names_only_formats_that_act(cli, flags, line):
    assert re.search(line, cli(f"run all_reduce --shape 4,64 --transport threads {flags}")[1])


def test_whole_numbers_as_people_type_them(report):
    got = report("matmul_all_reduce --m 1,024 --k 8 --n 8 --ranks 2.0")
    assert (got["matmul"]["m"], got["ranks"]) == (1024, 2)


def test_a_wrong_kernel_is_caught(cli, monkeypatch):
    add = _kernel.add
    monkeypatch.setattr(_kernel, "add", lambda terms, *a, **k: add(terms[::-1], *a, **k))
    status, out, _ = cli("run all_reduce --transport threads")
    assert status == 1
    assert "MISMATCH in" in out


def test_the_seed_decides_generated_data(report):
    errors = [report(f"all_reduce --shape 4,64 --format int4 --seed {s}")["error"] for s in "001"]
    assert errors[0] == errors[1] != errors[2]


def test_every_layout_of_input_gives_one_result(report):
    save("stack.safetensors", {"anything": X})
    save("named.npz", {f"rank{r}": x for r, x in enumerate(X)})
    save("quantized.safetensors", quantize(X, "mxfp4"))
    np.save("raw.npy", X)
    np.save("double.npy", X.astype(float))
    np.save("bits.npy", X.view(np.int16))
    np.savez("dump.npz", x=X, ids=np.arange(6))
    X.tofile("all.bin")
    for rank, x in enumerate(X):
        x.tofile(f"in{rank}.bin")
        save(f"in{rank}.safetensors", {"x": x})
    for flags in [
        "stack.safetensors",
        "named.npz --ranks 3 --shape 6,64",
        "quantized.safetensors",
        "raw.npy --dtype bfloat16",
        "double.npy",
        "bits.npy --dtype bfloat16",
        "dump.npz --dtype bfloat16",
        "all.bin --shape 6,64 --dtype bf16",
        "all.bin --shape 3,6,64 --dtype bf16 --ranks 3",
        "in{rank}.bin --shape 6,64 --dtype bf16",
        "in{rank}.safetensors",
    ]:
        report(f"all_reduce --format mxfp4 --output y.npy --input {flags}")
        assert_same(list(load("y.npy")), wanted())


def test_ranks_past_nine_keep_their_order(report):
    save("x.safetensors", {f"rank{r}": np.full(r % 2 + 1, r) for r in range(12)})
    report("all_gather --input x.safetensors --output y.npz")
    assert load("y.npz")["rank11"].tolist() == np.repeat(range(12), [1, 2] * 6).tolist()


def test_one_output_file_per_rank(report):
    save("x.npy", X)
    report("reduce_scatter --input x.npy --format mxfp4 --output y{rank}.bin")
    got = [load(f"y{rank}.bin", shape=(2, 64), dtype=BF16) for rank in range(3)]
    assert_same(got, wanted("reduce_scatter"))
    report("all_gather --input x.npy --format mxfp4 --output y{rank}.safetensors")
    assert_same(load("y2.safetensors")["rank2"], wanted("all_gather")[2])


def test_algorithms_from_files(report):
    ring = report("all_reduce --format mxfp8 --algorithm", f"{TWO_LEVEL.with_stem('ring')}:ring")
    assert (ring["algorithm"], ring["matches_reference"]) == ("ring", True)
    for parameters, name in ("", "two_level(4)"), (":ranks_per_server=2", "two_level(2)"):
        got = report("all_reduce --format int4 --algorithm", f"{TWO_LEVEL}:two_level{parameters}")
        assert (got["algorithm"], got["matches_reference"]) == (name, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Missing argument"),
        ("barrier", "OP must be one of"),
        ("all_reduce --rank 2", "--ranks"),
        ("all_reduce --ranks 0", "--ranks"),
        ("all_reduce --timeout 0", "timeout must be above"),
        ("all_reduce --format fp9", "--format 'fp9' is not a format"),
        ("all_reduce --scale-rule ceil", "for a quantized payload"),
        ("all_reduce --shape 1,024", "--shape must be"),
        ("all_reduce --ranks 2.5", "must be a whole number"),
        ("all_reduce --shape 4,-1", "--shape must be"),
        ("all_reduce --shape 99999999,99999999", "beyond the limit"),
        ("all_reduce --dtype int8", "dtype must be float32"),
        ("all_reduce --algorithm star", "one of fullmesh"),
        ("all_reduce --algorithm doublering --deterministic", "cannot choose the order"),
        ("all_gather --out-dtype fp32", "--out-dtype does not apply to all_gather"),
        ("all_reduce --algorithm none.py:ring", "none.py: No such file"),
        ("all_reduce --algorithm crash.py:ring", "crash.py, line 2: ZeroDivisionError"),
        ("all_reduce --algorithm quits.py:ring", "quits.py, line 1: SystemExit: 0"),
        ("all_reduce --algorithm lazy.py:quits", "lazy.py, line 4: SystemExit"),
        ("all_reduce --algorithm lazy.py", "such as lazy.py:lazy"),
        ("all_reduce --algorithm lazy.py:lazy", "lacking ranks"),
        ("all_reduce --algorithm lazy.py:lazy:a=1", "takes no parameters"),
        ("all_reduce --input none.npy", "none.npy: No such file"),
        ("all_reduce --input \x1b[2J.npy", r"\x1b[2J.npy: No such file"),
        ("all_reduce --input x.npy --ranks 8", "for 3 ranks, but the job has 8"),
        ("all_reduce --input x.npy --shape 6,65", "but the flags say"),
        ("all_reduce --input x.npy --seed 1", "--seed"),
        ("all_reduce --input x.npy --output ./x.npy", "would overwrite"),
        ("all_reduce --input two{rank}.npy --output two1.npy", "would overwrite"),
        ("all_reduce --output ~nobody-at-all/y.npy", "folder does not exist"),
        ("all_reduce --link-gb-per-s 1e-300", "link_gb_per_s must be"),
        ("all_reduce --algorithm lazy.py:typo", "lazy.py, line 3: NameError"),
        ("all_reduce --tile-m 4", "--tile-m does not apply to all_reduce"),
        ("matmul_all_reduce --shape 4,4", "--shape does not apply"),
        ("all_gather_matmul --deterministic", "--deterministic does not apply"),
        ("matmul_all_reduce --scale-rule ceil", "for a quantized payload"),
        ("matmul_all_reduce --a x.npy", "give both --a and --b"),
        ("matmul_all_reduce --a x.npy --b x.npy", "b must be (64, n)"),
        ("matmul_reduce_scatter --m 100", "8 ranks do not divide"),
        ("matmul_all_reduce --accumulate fp16", "accumulate must be"),
        ("matmul_all_reduce --msg old.npy", "neither the 128 bytes of an Mc2Msg (it has 3)"),
        ("all_reduce --input raw.npy", "give their dtype (--dtype)"),
        ("all_reduce --input flat.npy", "needs an axis of ranks"),
        ("all_reduce --input text.npy", "text.npy must hold real numbers"),
        ("all_gather --input complex.npy", "but holds complex64"),
        ("all_reduce --input gap.npz", "it has 'rank0', 'rank2'"),
        ("all_reduce --input ragged.npz", "(6, 64) on rank 0, (5, 64) on rank 1"),
        ("all_reduce --input q.npz --format int4", "already int8"),
        ("all_reduce --input x.bin", "--shape, --dtype"),
        ("all_reduce --input x.bin --shape 3,6,64 --dtype bf16", "give --ranks 3"),
        ("all_reduce --input in{rank}.npy --ranks 2", "in1.npy: No such file"),
        ("all_reduce --output y.csv", "must end in"),
        ("all_reduce --output none/y.npy", "folder does not exist"),
        ("all_gather --format int8 --output old.npy", "use .safetensors"),
        ("reduce_scatter --ranks 5 --output old.npy", "differ in shape"),
    ],
)
def test_bad_usage_gets_one_line_and_status_2(cli, flags, message):
    for name in "x.npy", "x.bin", "in0.npy", "two0.npy", "two1.npy":
        save(name, X)
    np.save("raw.npy", X)
    np.save("flat.npy", np.ones(8))
    np.save("text.npy", [["a"]])
    np.save("complex.npy", np.ones((2, 4), np.complex64))
    save("gap.npz", {"rank0": X, "rank2": X})
    save("ragged.npz", {"rank0": X[0], "rank1": X[1, :5]})
    save("q.npz", quantize(X, "int8"))
    Path("old.npy").write_text("old")
    Path("crash.py").write_text("import math\n1 / 0\n")
    Path("quits.py").write_text("import sys; sys.exit(0)")
    Path("lazy.py").write_text(
        "from mc2emu.algorithms import *\nlazy = Algorithm('lazy', all_reduce=lambda r, n: [])\n"
        "typo = Algorithm('typo', all_reduce=lambda r, n: stpes)\n"
        "quits = Algorithm('quits', all_reduce=lambda r, n: __import__('sys').exit())"
    )
    status, out, err = cli(f"run --transport threads {flags}")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("mc2emu: error: ")
    assert message in err
    assert Path("old.npy").read_text() == "old"
