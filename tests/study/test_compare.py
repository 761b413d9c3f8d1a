import numpy as np
import pytest

from mc2emu import compare, plan, predict_collective, predict_fused, quantize, reference, save
from mc2emu.npu._cube import Cube

from support import example, payloads

XS = payloads(4, (16, 1024), "bfloat16")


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
    )
    assert multiplied == [(5, 64)] * 3


def test_pareto_rows_are_those_that_the_machine_takes_and_nothing_beats():
    rows = compare("reduce_scatter", m=16384, ranks=4, machine="ascend-950", error_rows=16)
    assert [row["format"] for row in rows if row["pareto"]] == ["int8", "bfloat16"]
    assert (rows[0]["format"], rows[0]["pareto"], len(rows[0]["refusals"])) == (
        "mxfp4_e2m1",
        False,
        1,
    )
    assert sorted(rows, key=lambda row: row["predicted_time_us"]) == rows


def test_the_size_from_which_a_format_pays():
    def rows(m):
        own = {"algorithms": example("ring"), "formats": ["bf16", "int8"], "error_rows": 1}
        return compare("all_reduce", m=m, n=1024, **own)

    [start] = {row["pays_from_m"] for row in rows(1)} - {None}
    assert [rows(m)[0]["format"] for m in (start - 1, start)] == ["bfloat16", "int8"]


def test_each_tiling_has_its_own_size():
    problem = {"k": 512, "n": 1024, "dtype": "int8", "algorithms": "fullmesh", "error_rows": 1}
    rows = compare("matmul_all_reduce", m=2048, formats=["bf16", "int8"], **problem)
    plain = {row["tiling"]: row["predicted_time_us"] for row in rows if row["format"] == "bfloat16"}
    verdicts = [
        (row["pays_from_m"] <= 2048, row["predicted_time_us"] < plain[row["tiling"]])
        for row in rows
        if row["format"] == "int8"
    ]
    assert set(verdicts) == {(True, True), (False, False)}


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
        ("matmul", {}, "op must be one of"),
        ("all_reduce", {"k": 4}, "k does not apply"),
        ("all_reduce", {"m": [4, 0]}, "m must be at least 1"),
        ("all_reduce", {"formats": []}, "formats is empty"),
        ("all_reduce", {"shape": (4, 4), "m": 4}, "not both"),
        ("all_reduce", {"input": XS, "n": 8}, "the data has n = 1024"),
        ("all_reduce", {"input": XS, "ranks": 8}, "is for 4 ranks"),
        ("all_reduce", {"input": [XS[0], XS[1][:2]]}, "one shape on all ranks"),
        ("all_reduce", {"input": [quantize(XS[0], "int8")]}, "give plain values"),
        ("all_reduce", {"m": 10**8, "error_rows": 10**8}, "of memory"),
        ("all_gather", {"algorithms": "oneshot"}, "not all_gather"),
        ("matmul_all_reduce", {"a": XS}, "both a and b"),
        ("matmul_all_reduce", {"a": XS, "b": XS}, "b must be"),
        ("matmul_reduce_scatter", {"m": [8, 1]}, "do not divide"),
    ],
)
def test_bad_arguments(op, options, message):
    with pytest.raises(ValueError, match=message):
        compare(op, **options)
