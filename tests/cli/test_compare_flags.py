"""`mc2emu compare`: its seed beside that of `run`, its schemes and its table."""

import json

import pytest

from mc2emu import save

from support import payloads

RING = "algorithm=doublering"


@pytest.mark.parametrize(
    ("op", "scheme"),
    [
        ("all_gather", "format=int4_sr"),
        ("all_reduce", f"{RING} format=int4_sr"),
        ("all_reduce", "format=int8 gather_format=int4_sr"),
        ("reduce_scatter", f"{RING} format=bf16 partial_format=int4_sr"),
        ("matmul_all_reduce", f"{RING} format=int4_sr tile_m=8"),
    ],
)
def test_run_and_compare_round_stochastically_from_the_same_seed(cli, report, op, scheme):
    save("x.npz", {f"rank{r}": x for r, x in enumerate(payloads(4, (8, 512), "float32"))})
    save("b.npz", {f"rank{r}": x for r, x in enumerate(payloads(4, (512, 512), "float32", 1))})
    data = "--a x.npz --b b.npz" if "matmul" in op else "--input x.npz"
    options = (option.split("=") for option in scheme.split())
    flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in options)
    errors = []
    for seed in 0, 5:
        ran = report(f"{op} {data} {flags} --seed {seed}")
        _, out, _ = cli(f"compare {op} {data} --seed {seed} --json --scheme", f"x: {scheme}")
        [row] = [row for row in json.loads(out) if row["scheme"] == "x"]
        assert ran["matches_reference"]
        assert row["sqnr_db"] == pytest.approx(ran["error"]["sqnr_db"], abs=1e-4)
        errors.append(row["sqnr_db"])
    assert abs(errors[0] - errors[1]) > 1e-3


def test_a_seed_may_have_more_than_64_bits(report):
    assert report(f"all_reduce --shape 2,64 --format int4_sr --seed {2**70}")["matches_reference"]


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ("format=mxfp8", True),
        ("format=nvfp4", True),
        ("format = uint4_fp16_g32", True),
        ("format=int8 gather_format=int8_bf16", True),
        (f"{RING} format=int8 partial_format=int8_e4m3", True),
        ("format=int8", False),
        ("format=float16", False),
    ],
)
def test_the_table_shows_ceil_where_it_changes_a_scale(cli, options, shown):
    line = "compare all_reduce --shape 2,256 --scale-rule ceil --scheme"
    status, out, _ = cli(line, f"x: {options}")
    assert (status, "ceil scales" in out) == (0, shown)


def test_a_schemes_algorithm_is_the_named_machines(cli):
    line = "compare all_reduce --ranks 16 --machine atlas-a3 --error-rows 1 --json"
    _, out, _ = cli(line, "--scheme", "x:", "--scheme", "y: algorithm=auto")
    rows = {row["scheme"]: row for row in json.loads(out)}
    assert (rows["x"]["algorithm"], rows["x"]["auto"]) == ("doublering", False)
    assert rows["y"]["auto"]
    assert rows["y"]["is_baseline"]


def test_a_title_is_broken_at_its_colon(cli, monkeypatch):
    title = "all_reduce on 8 ranks of atlas-a2: m 2, n 256"
    monkeypatch.setenv("COLUMNS", str(len(title)))
    _, out, _ = cli("compare all_reduce --shape 2,256 --formats int8 --algorithms fullmesh")
    assert out.splitlines()[:2] == title.split(": ")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--scheme", ": format=int8"], "a name and a colon"),
        (["--scheme", "x:", "--scheme", "x : format=int8"], "the name 'x' twice"),
        (["--scheme", "x: format=int8 format=int4"], "repeats format"),
        (["--baseline", "x: format=int8"], "--baseline takes options as key=value"),
        (["--baseline", "fullmesh"], "algorithm=fullmesh"),
    ],
)
def test_bad_schemes(cli, words, message):
    status, _, err = cli("compare all_reduce", *words)
    assert (status, message in err) == (2, True), err
