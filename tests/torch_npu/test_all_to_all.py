"""The vendor's matmuls with an all-to-all."""

import numpy as np
import pytest
from routers import assert_same_fields, rows

from mc2emu import reference

from support import assert_same, payloads
from tensors import npu, on_ranks

pytestmark = pytest.mark.torch


@pytest.mark.parametrize("machine", ["atlas-a2", "atlas-a3", "ascend-950"])
@pytest.mark.parametrize("ranks", [2, 8])
def test_the_even_ones(machine, ranks):
    npu.set_machine(machine)
    a, b = payloads(ranks, (16, 32), "bfloat16"), payloads(ranks, (32, 64), "bfloat16", 1)
    bias = payloads(ranks, (64,), "float32")
    assert_same(
        on_ranks(npu.npu_matmul_all_to_all, ranks, a, b, bias=bias, all2all_axes=(-1, -2)),
        reference.matmul_all_to_all(a, b, bias=bias, machine=machine),
    )
    b = [own.T for own in payloads(ranks, (64, 32 * ranks), "bfloat16", 2)]
    wanted = reference.all_to_all_matmul(a, b, bias=bias, return_gathered=True, machine=machine)
    assert_same(on_ranks(npu.npu_all_to_all_matmul, ranks, a, b, bias=bias), wanted)
    got = on_ranks(npu.npu_all_to_all_matmul, ranks, a, b, bias=bias, all2all_out_flag=False)
    assert_same_fields(got, [(y, None) for y, _ in wanted])


@pytest.mark.parametrize(
    ("ranks", "options", "message"),
    [
        (2, {"bias": np.ones(48, "bfloat16")}, "takes a float32 bias"),
        (2, {"all2all_axes": (-2, -1)}, "all2all_axes"),
        (2, {"comm_mode": "aiv"}, "aiv"),
        (3, {}, "ranks"),
    ],
)
def test_refusals_of_the_even_ones(ranks, options, message):
    npu.set_machine("atlas-a3")
    a, b = np.ones((6, 32), "bfloat16"), np.ones((32, 48), "bfloat16")
    with pytest.raises(ValueError, match=message):
        on_ranks(npu.npu_matmul_all_to_all, ranks, a, b, **options)


@pytest.mark.parametrize(("machine", "ranks"), [("atlas-a3", 8), ("any", 2), ("relaxed", 3)])
def test_the_grouped_ones(machine, ranks):
    npu.set_machine(machine)
    counts = np.random.default_rng(0).integers(0, 3, (ranks, ranks, 2))
    counts[:, -1], counts[:, 0, 0] = 0, 1
    sent, got = ([tuple(x.ravel()) for x in own] for own in (counts, counts.swapaxes(0, 1)))
    x, w = rows(map(sum, sent), 32), payloads(ranks, (2, 32, 32), "bfloat16")
    beside = {"mm_a": rows([2] * ranks, 32, seed=1), "mm_b": w[0][0]}
    options = {"mm_x": beside["mm_a"], "mm_weight": w[0][0].T.copy(), "trans_mm_weight": True}
    lists = {"send_counts": sent, "recv_counts": got}
    there = on_ranks(npu.npu_alltoallv_gmm, ranks, x, w, permute_out_flag=True, **lists, **options)
    wanted = reference.alltoallv_gmm(x, w, sent, return_permuted=True, **beside)
    assert_same(there, [(y, mm, permuted) for y, _, mm, permuted in wanted])

    y, lists = [own[0] for own in there], {"send_counts": got, "recv_counts": sent}
    back = on_ranks(npu.npu_gmm_alltoallv, ranks, y, w, trans_gmm_weight=True, **lists)
    wanted = reference.gmm_alltoallv(y, w, got, transpose_b=True)
    assert_same_fields(back, [(own[0], None) for own in wanted])


def test_atlas_a2_has_no_grouped_one():
    npu.set_machine("atlas-a2")
    tensors = np.ones((2, 32), "float16"), np.ones((1, 32, 32), "float16")
    with pytest.raises(RuntimeError, match="alltoallv_gmm"):
        on_ranks(npu.npu_alltoallv_gmm, 2, *tensors, send_counts=(1, 1), recv_counts=(1, 1))
