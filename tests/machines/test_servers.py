"""Across servers, a machine's own algorithm has two levels, whichever way it is asked for."""

from dataclasses import replace

import pytest

import mc2emu
from mc2emu import Machine, compare, predict_collective, reference
from mc2emu.machines._files import parse_machine

from support import assert_same, payloads

CALL = {"shape": (8192, 4096), "format": "bfloat16", "ranks": 32}


@pytest.mark.parametrize("op", ["all_reduce", "reduce_scatter", "all_gather"])
@pytest.mark.parametrize(
    ("machine", "name"),
    [
        ("atlas-a2", "pipeline:ranks_per_server=8"),
        ("atlas-a3", "hierarchical:ranks_per_server=16:within=doublering:between=nhr"),
        ("ascend-950", "hierarchical"),
    ],
)
def test_two_levels_are_chosen_and_accepted_and_a_flat_mesh_is_refused(op, machine, name):
    own, flat = (
        predict_collective(op, algorithm=x, machine=machine, **CALL) for x in ("auto", "fullmesh")
    )
    assert (own.algorithm, own.refusals) == (name, ())
    assert flat.refusals == (f"{op} has two levels across servers, not fullmesh",)


@pytest.mark.parametrize(
    ("places", "name"),
    [
        ([0, 1, 8, 9], "hierarchical:ranks_per_server=2"),
        ([0, 1, 2, 8], "hierarchical:ranks_per_server=3"),
        ([0, 8, 16, 24], "fullmesh"),
        ([0, 8, 1, 9], "fullmesh"),
        ([4, 5, 6, 7], "fullmesh"),
    ],
)
def test_the_levels_follow_the_places(places, name):
    got = predict_collective("all_reduce", algorithm="auto", places=places, **CALL | {"ranks": 4})
    assert (got.algorithm, got.refusals) == (name, ())


@pytest.mark.parametrize("op", ["all_reduce", "matmul_all_reduce"])
def test_the_baseline_has_two_levels(op):
    given = {"algorithms": "hierarchical", "formats": "bf16", "error_rows": 1, "n": 256}
    rows = compare(op, ranks=16, machine=Machine(name="own", cube_cores=20, l2_mib=192), **given)
    [baseline] = (row for row in rows if row["is_baseline"])
    assert (baseline["algorithm"], baseline["speedup"]) == ("hierarchical", 1)


def test_moes_baseline_is_the_hierarchy_where_that_is_faster():
    rows = compare("moe_dispatch", ranks=64, formats="bf16", error_rows=1)
    assert (rows[0]["algorithm"], rows[0]["speedup"]) == ("hierarchy", 1)


@pytest.mark.parametrize(
    ("name", "format"), [("atlas-a2", "mxfp8"), ("atlas-a3", "mxfp8"), ("ascend-950", "bfloat16")]
)
def test_a_sum_that_no_rule_covers_has_two_meshes(name, format):
    machine, xs = replace(parse_machine(name), ranks_per_server=4), payloads(8, (8, 64), format)
    got = mc2emu.spawn(lambda comm: comm.all_reduce(xs[comm.rank]), 8, machine=machine)
    assert_same(got, reference.all_reduce(xs, machine=machine))
    assert_same(got, reference.all_reduce(xs, algorithm=mc2emu.algorithms.hierarchical(4)))
