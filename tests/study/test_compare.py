import itertools
import threading

import numpy as np
import pytest

from mc2emu import (
    compare,
    plan,
    predict_collective,
    predict_fused,
    quantize,
    reference,
    save,
    spawn,
)
from mc2emu.algorithms import BUILTIN, hierarchical
from mc2emu.cli._comparison_table import as_text
from mc2emu.npu._cube import Cube
from mc2emu.study.compare._replay import replayed_sums

from support import SIGN, assert_same, bound, example, payloads

MESHES = "fullmesh", "oneshot"
XS = payloads(4, (16, 1024), "bfloat16")


@np.errstate(divide="ignore")
def median_db(got, exact):
    got, exact = np.asarray(got, np.float64), np.asarray(exact, np.float64)
    return np.median(10 * np.log10((exact**2).sum(-1) / ((got - exact) ** 2).sum(-1)))


def test_error_is_the_references_and_time_the_predictors():
    rows = compare("all_reduce", input=XS, m=[16, 8192], formats="mxfp4", gather_format="same")
    assert len(rows) == 2 * 4
    for row in rows:
        options = {"algorithm": row["algorithm"]}
        options |= {"gather_format": "mxfp4"} if row["algorithm"] != "oneshot" else {}
        got = reference.all_reduce([quantize(x, "mxfp4") for x in XS], **options)
        assert row["median_row_sqnr_db"] == pytest.approx(median_db(got, [np.sum(XS, 0, "f8")] * 4))
        call = {"shape": (row["m"], 1024), "format": "mxfp4", "ranks": 4}
        wanted = predict_collective("all_reduce", **call, **options)
        assert (row["predicted_time_us"], row["wire_bytes"]) == (wanted.time_us, wanted.wire_bytes)


@pytest.mark.parametrize("op", ["matmul_all_reduce", "matmul_reduce_scatter", "all_gather_matmul"])
def test_a_fused_operators_error_and_tilings(op):
    b = payloads(4, (1024, 128), "bfloat16", seed=1)
    rows = compare(op, a=XS, b=b, m=4096, algorithms="fullmesh", formats=["int8"], tile_m=[100])
    got = getattr(reference, op)(XS, b, comm_format="int8")
    exact = getattr(reference, op)(XS, b, out_dtype="float32")
    if op == "all_gather_matmul":
        got, exact = got[:1], exact[:1]
    # Of a gather's 64 rows, as many as one rank has are multiplied.
    assert rows[0]["median_row_sqnr_db"] == pytest.approx(median_db(got, exact), abs=0.5)
    times = {row["tiling"]: row["predicted_time_us"] for row in rows}
    problem = {"m": 4096, "k": 1024, "n": 128, "ranks": 4, "dtype": "bf16", "comm_format": "int8"}
    best, tiled = (predict_fused(plan(op, **problem, tile_m=height)) for height in (None, 100))
    wanted = {"planned": best.time_us, "tile_m=100": tiled.time_us, "unfused": best.unfused_us}
    assert times.items() >= wanted.items()


def test_each_ranks_sample_is_multiplied_once(monkeypatch):
    multiplied, multiply = [], Cube.multiply
    monkeypatch.setattr(Cube, "multiply", lambda *a: multiplied.append(a[1].shape) or multiply(*a))
    compare(
        "matmul_all_reduce",
        m=[1, 10**5],
        k=64,
        n=128,
        ranks=[2, 3],
        error_rows=5,
        formats=["bf16", "int8"],
        algorithms=["fullmesh", "oneshot"],
    )
    assert multiplied == [(5, 64)] * 3


def test_the_pareto_front_is_over_all_rows_and_the_devices_is_apart():
    sizes = {"m": 16384, "ranks": 4, "error_rows": 16}
    rows = compare("reduce_scatter", **sizes, machine="ascend-950", algorithms="fullmesh")
    assert [row["format"] for row in rows if row["pareto"]] == ["mxfp4_e2m1", "int8", "bfloat16"]
    assert [row["format"] for row in rows if row["pareto_on_device"]] == ["int8", "bfloat16"]
    assert all(row["runs_on_device"] == (not row["refusals"]) for row in rows)
    assert sorted(rows, key=lambda row: row["predicted_time_us"]) == rows


def test_the_fastest_row_within_an_error_budget():
    call = {"m": 16384, "ranks": 4, "error_rows": 8, "algorithms": "fullmesh"}
    call |= {"formats": ["bfloat16", "int8", "mxfp4"]}
    for budget, wanted in (10, ["mxfp4_e2m1"]), (30, ["int8"]), (46, ["bfloat16"]), (90, []):
        rows = compare("reduce_scatter", **call, min_sqnr_db=budget)
        assert [row["format"] for row in rows if row["fastest_within_budget"]] == wanted
        assert all(row["within_budget"] == (row["median_row_sqnr_db"] >= budget) for row in rows)
        text = " ".join(as_text(rows).split())
        line = f"Fastest within the budget of {budget} dB: fullmesh, {''.join(wanted)};"
        assert (line if wanted else "Most precise: fullmesh, bfloat16;") in text
        assert ("the device runs: fullmesh, bfloat16;" in text) == (budget < 46)
    for bad in "30", float("nan"), True:
        with pytest.raises(ValueError, match="min_sqnr_db must be a number of decibels"):
            compare("reduce_scatter", **call, min_sqnr_db=bad)


def test_a_scheme_that_overflows_is_not_within_a_budget():
    x = np.ones((3, 8), np.float16)
    x[0] = 60000
    [row] = compare("all_reduce", input=[x, x], algorithms="ring", formats="float16", min_sqnr_db=9)
    assert row["median_row_sqnr_db"] > 9
    assert not row["within_budget"]


def test_the_default_rows_across_servers():
    call = {"ranks": 32, "machine": "atlas-a3", "formats": "bfloat16", "error_rows": 1}
    rows = {row["algorithm"]: row for row in compare("reduce_scatter", m=64, n=64, **call)}
    own = predict_collective(
        "reduce_scatter", shape=(64, 64), format="bfloat16", ranks=32, machine="atlas-a3"
    )
    assert rows[own.algorithm]["is_baseline"]
    assert {"hierarchical:ranks_per_server=16", "pipeline:ranks_per_server=16"} < rows.keys()


def test_a_users_algorithm_can_be_on_the_front():
    own = {"algorithms": [example("two_level")(8), "fullmesh"], "formats": "int8", "ranks": 16}
    best, _ = compare("all_reduce", **own, error_rows=2)
    assert (best["pareto"], best["runs_on_device"]) == (True, False)
    assert best["algorithm"] != "fullmesh"


@pytest.mark.parametrize("algorithm", ["fullmesh", "doublering"])
def test_a_scheme_pays_from_where_it_beats_what_the_machine_runs(algorithm):
    def row(m, machine):
        own = {"algorithms": algorithm, "formats": "mxfp4", "error_rows": 1, "machine": machine}
        return compare("all_reduce", m=m, n=1024, **own)[0]

    start = row(1, "atlas-a3-aiv")["pays_from_m"]
    for m in start - 1, start:
        call = {"shape": (m, 1024), "ranks": 8, "machine": "atlas-a3-aiv"}
        usual = predict_collective("all_reduce", **call, format="bf16", algorithm="auto").time_us
        own = predict_collective("all_reduce", **call, format="mxfp4", algorithm=algorithm).time_us
        assert (row(m, "atlas-a3-aiv")["speedup"], own < usual) == (usual / own, m == start)
    # On a mesh, a quantized ring beats a plain ring, which the machine does not run.
    assert (row(1, "atlas-a2")["pays_from_m"] is None) == (algorithm == "doublering")


def test_each_tiling_has_its_own_size():
    problem = {"k": 512, "n": 1024, "dtype": "int8", "algorithms": "fullmesh", "error_rows": 1}
    rows = compare("matmul_all_reduce", m=2048, formats="int8", tile_m=16, **problem)
    verdicts = {((row["pays_from_m"] or 1 << 20) <= 2048, row["speedup"] > 1) for row in rows}
    assert verdicts == {(True, True), (False, False)}


@pytest.mark.parametrize(("ranks", "tiling"), [(8, "vendor"), (16, "unfused")])
def test_a_fused_baseline_is_the_vendors_operator_or_else_the_pair(ranks, tiling):
    sizes = {"m": 1024, "k": 512, "n": 1024, "ranks": ranks}
    rows = compare("matmul_all_reduce", **sizes, schemes={"x": {"format": "int8"}}, error_rows=1)
    [baseline] = [row for row in rows if row["is_baseline"]]
    assert (len(rows), baseline["tiling"], baseline["runs_on_device"]) == (2, tiling, True)
    given = {"tile_m": "vendor"} if tiling == "vendor" else {"algorithm": "auto"}
    wanted = predict_fused(plan("matmul_all_reduce", **sizes, dtype="bf16", **given))
    time = wanted.time_us if tiling == "vendor" else wanted.unfused_us
    assert {row["baseline_time_us"] for row in rows} == {time}


SCHEMES = {
    "two-shot": {"format": "int4_g32", "gather_format": "int8", "deterministic": True},
    "ring": {"algorithm": "doublering", "format": "mxfp8", "partial_format": "bf16"},
    "wide": {"format": "float32"},
}


def test_named_schemes_against_a_named_baseline():
    rows = compare("all_reduce", input=XS, schemes=SCHEMES, baseline="wide", scale_rule="ceil")
    rows = {row["scheme"]: row for row in rows}
    assert rows.keys() == SCHEMES.keys()
    for name, options in SCHEMES.items():
        row, format = rows[name], options["format"]
        options = {key: value for key, value in options.items() if key != "format"}
        xs = [x.astype(format) if name == "wide" else quantize(x, format, "ceil") for x in XS]
        got = reference.all_reduce(xs, **options)
        assert row["median_row_sqnr_db"] == pytest.approx(median_db(got[0], np.sum(XS, 0, "f8")))
        wanted = predict_collective(
            "all_reduce", shape=(16, 1024), ranks=4, format=format, **options
        )
        assert row["speedup"] == rows["wide"]["predicted_time_us"] / wanted.time_us
        assert row["is_baseline"] == (name == "wide")
    keys = "payload_bits_per_element", "partial_format", "gather_format", "gather_bits_per_element"
    assert [rows["two-shot"][key] for key in keys] == [5, None, "int8", 8.25]
    assert [rows["ring"][key] for key in keys] == [8.25, "bfloat16", "bfloat16", 16]


@pytest.mark.parametrize("op", ["all_gather", "all_gather_matmul", "moe_dispatch"])
def test_a_baseline_of_options_gets_a_row(op):
    sizes = {"tokens": 2, "hidden": 256} if op == "moe_dispatch" else {"m": 64, "n": 256}
    own = {"schemes": {"x": {"format": "mxfp4"}}, "baseline": {"format": "mxfp8"}}
    rows = {row["scheme"]: row for row in compare(op, **sizes, **own, error_rows=2)}
    assert {name: row["bits_per_element"] for name, row in rows.items()} == {
        "x": 4.25,
        "baseline": 8.25,
    }
    assert rows["x"]["baseline_time_us"] == rows["baseline"]["predicted_time_us"]


@pytest.mark.parametrize("algorithm", BUILTIN.values(), ids=lambda a: a.name)
@pytest.mark.parametrize(("ranks", "shape"), [(1, (3, 70)), (4, (3, 200)), (8, (9, 96))])
def test_the_sums_have_the_bits_that_ranks_give(algorithm, ranks, shape):
    fixed_order = {"deterministic": True, "out_dtype": "float32"}
    choices = [
        ("bfloat16", {}),
        ("mxfp4", {"gather_format": "int8_g32", "out_dtype": "float32"}),
        ("int8_g64", {"partial_format": "float16"}),
        *([("int8_g32", fixed_order)] if algorithm.name in MESHES else []),
    ]
    for op, (format, options) in itertools.product(["all_reduce", "reduce_scatter"], choices):
        if op not in algorithm.ops:
            continue
        options = options | {"algorithm": algorithm}
        if op != "all_reduce" or not algorithm.gathers:
            options.pop("gather_format", None)
        xs = payloads(ranks, shape, format)
        wanted = getattr(reference, op)(xs, **options)
        if op == "reduce_scatter":
            wanted = [np.concatenate(wanted)]
        call = bound(op, ranks, shape, format, **options).turn
        got = replayed_sums(call, xs)
        assert_same(got, wanted[:1] if algorithm.gathers else wanted)


@pytest.mark.parametrize(
    "algorithm",
    [hierarchical(2), hierarchical(3, "doublering"), "halvingdoubling", "doublering"],
    ids=lambda algorithm: getattr(algorithm, "name", algorithm),
)
@pytest.mark.parametrize("levels", [("int8", "int4_g32"), ("int4_sr", SIGN), ("nvfp4", "float16")])
def test_so_have_sums_with_a_format_for_each_level(algorithm, levels):
    options = {"algorithm": algorithm, "partial_format": levels, "gather_format": levels[0]}
    xs = [quantize(x, levels[0]) for x in payloads(6, (7, 256), "float32")]
    wanted = spawn(lambda comm: comm.all_reduce(xs[comm.rank], **options), 6)
    call = bound("all_reduce", 6, (7, 256), xs[0].format, **options).turn
    assert_same(replayed_sums(call, xs), wanted[:1])


def test_an_error_is_measured_without_ranks(monkeypatch):
    monkeypatch.delattr(threading.Thread, "start")
    [row] = compare("all_reduce", shape=(4, 64), ranks=40, formats="int8", algorithms="oneshot")
    assert 40 < row["median_row_sqnr_db"] < 50


@pytest.mark.parametrize("shape", [(1 << 20,), (8, 2, 4, 1024)])
def test_a_tensor_keeps_its_axes(shape):
    call = {"shape": shape, "ranks": 8, "machine": "ascend-950"}
    [row] = compare("reduce_scatter", **call, algorithms="fullmesh", formats="mxfp8")
    wanted = predict_collective("reduce_scatter", **call, format="mxfp8")
    assert (row["predicted_time_us"], row["refusals"]) == (wanted.time_us, list(wanted.refusals))


def test_a_file_gives_what_its_tensors_do(tmp_path):
    save(tmp_path / "x.bin", np.stack(XS))
    options = {"formats": "int4", "error_rows": 5, "ranks": 2}
    from_file = compare(
        "all_gather", input=tmp_path / "x.bin", shape=(16, 1024), dtype="bf16", **options
    )
    assert from_file == compare("all_gather", input=XS, **options)
    assert from_file != compare("all_gather", input=XS, seed=1, **options)


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        ("barrier", {}, "op must be one of"),
        ("all_reduce", {"k": 4}, "k does not apply"),
        ("all_reduce", {"m": [4, 0]}, "m must be at least 1"),
        ("all_reduce", {"formats": []}, "formats is empty"),
        ("all_reduce", {"shape": (4, 4), "m": 4}, "not both"),
        ("all_reduce", {"input": XS, "n": 8}, "the data has n = 1024"),
        ("all_reduce", {"input": XS, "ranks": 8}, "is for 4 ranks"),
        ("all_reduce", {"input": [XS[0], XS[1][:2]]}, "one shape on all ranks"),
        ("all_reduce", {"input": [quantize(XS[0], "int8")]}, "give plain values"),
        ("all_reduce", {"m": 10**8, "n": 1 << 13, "error_rows": 1 << 16, "ranks": 64}, "of memory"),
        ("all_reduce", {"schemes": {}}, "schemes is empty"),
        ("all_gather", {"schemes": {"x": {"gather_format": "int8"}}}, "may have algorithm, format"),
        ("all_reduce", {"schemes": {"x": {"format": "int9"}}}, "scheme 'x': format 'int9'"),
        ("all_reduce", {"schemes": SCHEMES, "baseline": "x"}, "one of the schemes two-shot, ring"),
        ("all_reduce", {"schemes": {"atlas-a2": {}}}, "name of the baseline's row"),
        ("moe", {"schemes": {"baseline": {}}, "baseline": {}}, "name of the baseline's row"),
        ("all_gather", {"algorithms": "oneshot"}, "not all_gather"),
        ("matmul_all_reduce", {"a": XS}, "both a and b"),
        ("matmul_all_reduce", {"a": XS, "b": XS}, "b must be"),
        ("matmul_reduce_scatter", {"m": [8, 1]}, "do not divide"),
    ],
)
def test_bad_arguments(op, options, message):
    with pytest.raises(ValueError, match=message):
        compare(op, **options)
