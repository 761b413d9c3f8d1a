"""The vendor's MoE dispatch and combine."""

import numpy as np
import pytest
from routers import EXAMPLE, EXAMPLE_IDS, EXAMPLE_WEIGHTS, EXAMPLE_X, choices, rows

from mc2emu import compare, reference

from support import BF16, assert_same
from tensors import npu, on_ranks, torch

pytestmark = pytest.mark.torch

H, TOKENS = 1024, 3
DISPATCH = {1: npu.npu_moe_distribute_dispatch, 2: npu.npu_moe_distribute_dispatch_v2}
COMBINE = {1: npu.npu_moe_distribute_combine, 2: npu.npu_moe_distribute_combine_v2}


class Layer:
    """Each rank's tokens and choices, with the arguments that both functions take."""

    def __init__(self, ranks, experts, among=None, version=2, tokens=None, **options):
        tokens = tokens or [TOKENS] * ranks
        self.ranks, self.experts, self.version = ranks, experts, version
        self.hidden = H if version == 2 else 7168
        self.x, self.options = rows(tokens, self.hidden), options | {"moe_expert_num": experts}
        self.ids, self.weights = choices(tokens, range(among or experts), 3)

    def dispatch(self, **own):
        given = DISPATCH[self.version], self.ranks, self.x, self.ids
        self.got = [
            list(part) for part in zip(*on_ranks(*given, **self.options | own), strict=True)
        ]
        self.made = rows(map(len, self.got[0]), self.hidden, seed=7)
        return self.got

    def combine(self, *more, function=None, **own):
        tensors = self.made, self.ids, self.got[2], self.got[4], self.weights, *more
        own = {"expand_scales": self.got[6]} | self.options | own
        return on_ranks(function or COMBINE[self.version], self.ranks, *tensors, **own)

    def reference_algorithm(self, **options):
        return reference.moe_combine(self.made, self.ids, self.weights, self.experts, **options)


def written(arrays, wanted):
    return [own[: len(part)] for own, part in zip(arrays, wanted, strict=True)]


@pytest.mark.parametrize(("version", "table"), [(1, "ordinals"), (2, "sources")])
def test_the_worked_example(version, table):
    npu.set_machine("relaxed")
    layer = Layer(2, 4, version=version)
    layer.x, layer.ids, layer.weights = list(EXAMPLE_X), list(EXAMPLE_IDS), EXAMPLE_WEIGHTS
    small, scales, _, running, *_ = layer.dispatch(quant_mode=2, expert_token_nums_type=0)
    x, unused, info, per_expert, counts, tp, weights = layer.dispatch(expert_scales=layer.weights)
    found = {
        "rows": x,
        "running counts": counts,
        table: info if version == 1 else [own.reshape(-1, 3) for own in info],
        "weights": weights,
        "int8 rows": small,
        "scale bits": [own.view(np.uint32) for own in scales],
    }
    for name, arrays in found.items():
        assert [own.tolist() for own in written(arrays, EXAMPLE[name])] == EXAMPLE[name], name
    assert_same(per_expert, list(np.int64([[4, 3], [3, 2]])))
    assert_same(running, list(np.int64([[4, 7], [3, 5]])))
    assert (x[0].shape, info[0].shape, tp[0].shape) == (
        (12, 2),
        (6 if version < 2 else 1536,),
        (0,),
    )
    for unwritten in x[1][5:], scales[1][5:], weights[1][5:], unused[1]:
        assert set(np.isnan(unwritten).ravel()) == {True}

    factors = [np.resize((2 * r + np.r_[1:3]).repeat(per_expert[r]), 12) for r in range(2)]
    layer.made = [(own * by[:, None]).astype(BF16) for own, by in zip(x, factors, strict=True)]
    assert [own.tolist() for own in layer.combine()] == EXAMPLE["combined"]


@pytest.mark.parametrize(
    ("machine", "ranks", "version"),
    [
        *[("atlas-a2", 8, 2), ("atlas-a3", 2, 2), ("ascend-950", 3, 2), ("any", 2, 2)],
        *[("atlas-a2", 8, 1), ("atlas-a3", 8, 1), ("ascend-950", 4, 1), ("any", 2, 1)],
    ],
)
def test_there_and_back_with_a_rank_that_gets_nothing(machine, ranks, version):
    npu.set_machine(machine)
    tokens = [1 + rank % 3 for rank in range(ranks)]
    layer = Layer(ranks, 3 * ranks, 3 * ranks - 3, version, tokens, global_bs=3 * ranks)
    x, _, info, *_ = layer.dispatch()
    wanted = reference.moe_dispatch(layer.x, layer.ids, layer.experts)
    assert_same(written(x, own := [each[0] for each in wanted]), own)
    assert np.isnan(x[-1]).all()
    by_ordinals = version == 1 or machine in ("atlas-a2", "any")
    tables = [each[5 if by_ordinals else 3].ravel() for each in wanted]
    assert_same(written(info, tables), tables)
    assert_same(layer.combine(), layer.reference_algorithm())


@pytest.mark.parametrize(
    ("mode", "kind", "format"),
    [
        (2, None, "token_int8"),
        (2, torch.float8_e5m2, "token_fp8_e5m2"),
        (3, torch.float8_e4m3fn, "fp8_e4m3"),
        (4, torch.float8_e4m3fn, "mxfp8_e4m3"),
        (4, npu.float4_e2m1fn_x2, "mxfp4_e2m1"),
    ],
)
def test_quant_modes(mode, kind, format):
    layer, smooth = Layer(2, 4), None if mode == 4 else rows([4], H, "float32")[0]
    found = layer.dispatch(quant_mode=mode, y_dtype=kind, scales=smooth)
    options = {"comm_format": format, "smooth_scales": smooth, "machine": "ascend-950"}
    for rank, (x, scales, *_) in enumerate(
        reference.moe_dispatch(layer.x, layer.ids, 4, **options)
    ):
        planes = (x, scales) if mode == 2 else (x.data, x.scales)
        for ours, theirs in zip(found, planes, strict=False):
            assert ours[rank].shape == (12, *theirs.shape[1:])
            assert ours[rank][: len(theirs)].tobytes() == theirs.tobytes()


def test_quantized_tokens_travel_with_their_scales():
    layer, scales = Layer(2, 4), rows([TOKENS] * 2, 8, "float32")
    layer.x = [own.astype("float8_e4m3fn") for own in layer.x]
    wanted = reference.moe_dispatch(layer.x, layer.ids, 4, scales=scales)
    for index, arrays in enumerate(layer.dispatch(scales=scales)[:2]):
        assert_same(written(arrays, own := [each[index] for each in wanted]), own)


@pytest.mark.parametrize(
    ("mode", "format"), [(2, "combine_int8"), (3, "mxfp8_e5m2"), (4, "mxfp8_e4m3")]
)
def test_comm_quant_modes_after_another_chips_dispatch(mode, format):
    (layer := Layer(2, 4)).dispatch()
    wanted = layer.reference_algorithm(comm_format=format, machine="ascend-950")
    assert_same(layer.combine(comm_quant_mode=mode), wanted)


@pytest.mark.parametrize(
    ("machine", "axes", "inactive"),
    [("atlas-a2", 1, np.nan), ("atlas-a2", 2, 0), ("atlas-a3", 2, np.nan)],
)
def test_masks_and_special_experts(machine, axes, inactive):
    npu.set_machine(machine)
    mask = np.array([[1, 0, 1], [1, 1, 1], [0, 0, 0]] if axes == 2 else [1, 1, 0], bool)
    layer = Layer(2, 2, 4, x_active_mask=mask, zero_expert_num=1, copy_expert_num=1)
    layer.dispatch()
    wanted = layer.reference_algorithm(mask=mask, zero_experts=1, copy_experts=1, original=layer.x)
    for own in wanted:
        own[2] = inactive
    assert_same(layer.combine(ori_x=layer.x), wanted)
    with pytest.raises(ValueError, match="need ori_x"):
        layer.combine()


@pytest.mark.parametrize(("version", "shared"), [(1, 1), (2, 1), (2, 2)])
def test_shared_ranks(version, shared):
    layer = Layer(4, 4, version=version, shared_expert_num=shared, shared_expert_rank_num=2)
    options = {"shared_ranks": 2, "shared_experts": shared, "spread_shared": version == 1}
    x = layer.dispatch()[0]
    wanted = [own[0] for own in reference.moe_dispatch(layer.x, layer.ids, 4, **options)]
    assert [len(own) for own in x] == [6 * shared] * 2 + [24] * 2
    assert_same(written(x, wanted), wanted)
    assert_same(layer.combine(), layer.reference_algorithm(**options))


@pytest.mark.parametrize(("machine", "server"), [("atlas-a2", 8), ("atlas-a3", 16)])
def test_the_hierarchy_takes_the_weights_that_dispatch_was_given(machine, server, monkeypatch):
    monkeypatch.setenv("HCCL_BUFFSIZE", "512")
    npu.set_machine(machine)
    layer = Layer(16, 16, comm_alg="hierarchy")
    layer.dispatch(expert_scales=layer.weights)
    options = {"server_ranks": server, "machine": machine}
    wanted = (
        layer.reference_algorithm(**options),
        layer.reference_algorithm(comm_format="combine_int8", **options),
    )
    layer.weights = [own * 0 for own in layer.weights]
    assert_same((layer.combine(), layer.combine(comm_quant_mode=2)), wanted)


def test_the_hierarchy_of_atlas_a3_takes_only_equal_batches(monkeypatch):
    monkeypatch.setenv("HCCL_BUFFSIZE", "512")
    npu.set_machine("atlas-a3")
    layer = Layer(16, 16, tokens=[2] + [3] * 15, comm_alg="hierarchy", global_bs=48)
    with pytest.raises(RuntimeError, match="same number of tokens"):
        layer.dispatch(expert_scales=layer.weights)


def test_the_950s_ccu_has_ordinals():
    npu.set_machine("ascend-950")
    info = (layer := Layer(2, 4, comm_alg="ccu")).dispatch()[2]
    tables = [each[5].ravel() for each in reference.moe_dispatch(layer.x, layer.ids, 4)]
    assert_same(written(info, tables), tables)
    assert_same(layer.combine(), layer.reference_algorithm())


@pytest.mark.parametrize(("version", "tables"), [(1, 2 * 8 * TOKENS * 3), (2, 0)])
def test_on_the_950_only_version_1_has_room_for_tables_after_its_counts(version, tables):
    npu.set_machine("ascend-950")
    layer = Layer(8, 8, version=version)
    assert len(layer.dispatch()[4][0]) == 8
    assert len(layer.dispatch(expert_scales=layer.weights)[4][0]) == 8 + tables


def test_one_server_of_atlas_a2_has_no_hierarchy():
    npu.set_machine("atlas-a2")
    (layer := Layer(8, 8, comm_alg="hierarchy")).dispatch()
    assert_same(layer.combine(), layer.reference_algorithm())
    [row] = compare("moe_combine", hidden=H, algorithms=["hierarchy"], formats=["bfloat16"])
    assert "never the hierarchy" in str(row)


def test_combine_add_rms_norm():
    (layer := Layer(2, 4)).dispatch()
    gamma, shared = rows([1], H, seed=3)[0][0], rows([TOKENS] * 2, H, seed=4)
    given = layer.made, layer.ids, layer.weights, 4, layer.x, gamma
    wanted = reference.moe_combine_add_rms_norm(*given, shared_output=shared, machine="atlas-a3")
    norm = npu.npu_moe_distribute_combine_add_rms_norm
    got = layer.combine([x[:, None] for x in layer.x], gamma, function=norm, shared_expert_x=shared)
    assert_same(got, [(y[:, None], rstd[:, None], x[:, None]) for x, y, rstd in wanted])


def test_combines_errors_name_the_vendors_arguments():
    npu.set_machine("atlas-a2")
    (layer := Layer(2, 4)).dispatch()
    with pytest.raises(RuntimeError, match="takes shared_expert_x only"):
        layer.combine(shared_expert_x=layer.x)
    layer.made = [own.astype(np.int32) for own in layer.made]
    with pytest.raises(ValueError, match=": expand_x must be"):
        layer.combine()


def test_a_call_that_overflows_the_window_is_told_the_size(monkeypatch):
    npu.set_machine("atlas-a3")
    layer = Layer(2, 256)
    layer.ids = choices([27] * 2, range(256), 8)[0]
    layer.x = [np.ones((27, 7168), BF16)] * 2
    with pytest.raises(RuntimeError, match=r"needs HCCL_BUFFSIZE=202 \(MiB\) or more, not 200"):
        layer.dispatch(quant_mode=2)
    monkeypatch.setenv("HCCL_BUFFSIZE", "202")
    assert sum(own.sum() for own in layer.dispatch(quant_mode=2)[3]) == 2 * 27 * 8


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tp_world_size": 2}, RuntimeError, "tp_world_size must be at most 1"),
        ({"elastic_info": np.zeros(8, "i")}, NotImplementedError, "elastic_info"),
        ({"const_expert_num": 1}, NotImplementedError, "constant experts"),
        ({"quant_mode": 1, "scales": np.ones(1, "f")}, RuntimeError, "must be 0 or 2, got 1"),
        ({"quant_mode": 4, "y_dtype": torch.float8_e5m2}, RuntimeError, "takes format"),
        ({"comm_alg": "fullmesh"}, RuntimeError, "comm_alg must be"),
        ({"global_bs": 5}, ValueError, "at least 6"),
        ({"global_bs": 7}, RuntimeError, "multiple of 2"),
        ({"x_active_mask": np.array([False, True, True])}, RuntimeError, "trues first"),
        ({"x_active_mask": np.ones(3, bool), "global_bs": 8}, RuntimeError, "no mask"),
        ({"tp_world_size": -1}, ValueError, "tp_world_size must be"),
        ({"quant_mode": 2, "scales": np.ones((3, H), "f")}, ValueError, r": scales must .*\(4,"),
        ({"quant_mode": 2, "scales": np.ones((2, 2, H), "f")}, ValueError, r"shape \(4, 1024"),
        ({"moe_expert_num": 0}, ValueError, ": moe_expert_num must"),
        ({"shared_expert_rank_num": -1}, ValueError, ": shared_expert_rank_num must"),
        ({"zero_expert_num": 0.5}, TypeError, "^zero_expert_num must"),
        ({"moe_expert_num": 2}, ValueError, "takes top_k 1 to 2, not 3"),
    ],
)
def test_refusals(options, error, message):
    npu.set_machine("atlas-a3")
    with pytest.raises(error, match=message):
        Layer(2, 4).dispatch(**options)


@pytest.mark.parametrize(
    "name", ["npu_mega_moe", "npu_moe_distribute_dispatch_setup", "npu_quant_gmm_alltoallv"]
)
def test_what_is_left_out_is_refused_by_name(name):
    with pytest.raises(NotImplementedError, match=name):
        getattr(npu, name)()
