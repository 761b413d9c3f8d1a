"""All-to-all before or after a matmul, plain or grouped."""

import numpy as np
import pytest
from routers import assert_same_fields, call, rows

from mc2emu import record, reference, spawn

from support import assert_same, payloads

GROUPED = pytest.mark.parametrize("op", ["alltoallv_gmm", "gmm_alltoallv"])


@pytest.mark.parametrize("world", [3], indirect=True)
def test_rows_and_columns_change_places(world):
    a, b = np.arange(72.0, dtype="f").reshape(3, 6, 4), np.arange(72.0, dtype="f").reshape(12, 6)
    wanted = np.split(np.vstack(a) @ b[:4], 3, axis=1)
    assert_same(call(world, "matmul_all_to_all", list(a), b[:4]), wanted)
    wanted = [(z @ b, z) for z in np.split(np.hstack(a), 3)]
    assert_same(call(world, "all_to_all_matmul", list(a), b, return_gathered=True), wanted)


@pytest.mark.every_transport
@pytest.mark.parametrize("op", ["matmul_all_to_all", "all_to_all_matmul"])
def test_the_even_ones_equal_the_reference(world, op):
    size = world.size
    shapes = (
        [(7, 40), (40, 35 * size)] if op.startswith("matmul") else [(7 * size, 35), (35 * size, 9)]
    )
    a, b = (payloads(size, shape, "bfloat16", i) for i, shape in enumerate(shapes))
    for options in (
        {"bias": payloads(size, shapes[1][1:], "float32")},
        {"tile_m": 3, "algorithm": "switchwing"},
        {"tile_m": 2, "comm_format": "mxfp4"},
        {"machine": "atlas-a3"},
    ):
        wanted = getattr(reference, op)(a, b, **options)
        assert_same(call(world, op, a, b, **options), wanted)


def grouped(size, local=3):
    """The last rank gets nothing, and the second expert of the others."""
    counts = np.random.default_rng(size).integers(0, 4, (size, size, local))
    counts[:, max(size - 1, 1) :] = counts[..., 1] = 0
    return rows(counts.sum((1, 2)), 40), payloads(size, (local, 40, 33), "bfloat16"), list(counts)


@pytest.mark.every_transport
@GROUPED
def test_the_grouped_ones_equal_the_reference(world, op):
    x, weights, counts = grouped(world.size)
    beside = {"mm_a": rows([2] * world.size, 33), "mm_b": weights[0][0].T}
    for options in (
        beside | {"recv_counts": list(np.swapaxes(counts, 0, 1))},
        {"experts_per_turn": 2, "algorithm": "switchwing", "comm_format": "mxfp8"},
        {"comm_format": "token_int8", "transpose_b": True},
    ):
        b = [own.swapaxes(1, 2) for own in weights] if "transpose_b" in options else weights
        options |= {"return_permuted": True} if op == "alltoallv_gmm" else {}
        wanted = getattr(reference, op)(x, b, counts, **options)
        assert_same_fields(call(world, op, x, b, counts, **options), wanted)


def test_one_grouped_operator_undoes_the_other_and_their_bytes_are_predicted():
    x, _, counts = grouped(3)
    same = np.tile(np.eye(40, dtype="bfloat16"), (3, 1, 1))

    def rank_main(comm):
        with record(comm) as recording:
            there = comm.alltoallv_gmm(x[comm.rank], same, counts[comm.rank])
            assert_same(comm.gmm_alltoallv(there.y, same, there.counts).y, x[comm.rank])
        assert recording.predict().bytes_sent[comm.rank] == comm.stats.bytes_sent > 0

    spawn(rank_main, 3, timeout=30)


@GROUPED
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"send_counts": [1, 2]}, "add up to the 2 rows"),
        ({"send_counts": [3, -1]}, "an integer >= 0"),
        ({"recv_counts": [2, 1]}, "rank 0 sends 1 rows of local expert 0 to rank 1"),
        ({"weights": np.ones((1, 3, 4), "f")}, "x has k = 4"),
        ({"mm_a": np.ones((1, 1), "f")}, "together"),
    ],
)
def test_one_ranks_fault_raises_on_all(op, wrong, message):
    def rank_main(comm):
        good = {
            "x": np.ones((2, 4), "f"),
            "weights": np.ones((1, 4, 4), "f"),
            "send_counts": [1, 1],
        }
        with pytest.raises(ValueError, match=message):
            getattr(comm, op)(**good | (wrong if comm.rank else {}))
        assert set(getattr(comm, op)(**good).y.ravel()) == {4}

    spawn(rank_main, 2, timeout=30)
