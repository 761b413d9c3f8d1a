"""The vendor's functions as operators of torch, and what frameworks ask for as they start.

It runs under `mc2emu exec`.
"""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch_npu
from torch.nn import functional

from mc2emu.torch_npu import _vllm_ascend

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")


def block(x, gamma, router, up, cos, sin):
    """A decoder layer in which every function has a gradient."""
    normed, _ = torch_npu.npu_rms_norm(x, gamma)
    heads = torch_npu.npu_rotary_mul(normed.view(1, 8, 4, 16), cos, sin)
    hidden = torch.ones(8, 8, dtype=torch.bool, device=x.device).triu(1)
    seen = torch_npu.npu_fusion_attention(heads, heads, heads, 4, "BSND", atten_mask=hidden)[0]
    weights, ids, _ = torch_npu.npu_moe_gating_top_k((tokens := seen.view(8, 64)) @ router, 2)
    rows, places = torch_npu.npu_moe_token_permute(tokens, ids)
    return torch_npu.npu_moe_token_unpermute(torch_npu.npu_swiglu(rows @ up), places, weights)


def operands(device):
    torch.manual_seed(0)
    shapes = (8, 64), (64,), (64, 4), (64, 128), (1, 8, 1, 16), (1, 8, 1, 16)
    return [torch.randn(shape).bfloat16().to(device).requires_grad_() for shape in shapes]


def with_gradients(function, xs):
    y = function(*xs)
    return y, *torch.autograd.grad(y.float().square().sum(), xs)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_compiled_block_has_the_same_bits(backend):
    xs, compiled = operands("npu"), torch.compile(block, backend=backend, fullgraph=True)
    for got, wanted in zip(with_gradients(compiled, xs), with_gradients(block, xs), strict=True):
        assert wanted.any()
        assert torch.equal(got, wanted)


def test_meta_tensors_give_the_shapes():
    results = (with_gradients(block, operands(device)) for device in ("meta", "npu"))
    for got, wanted in zip(*results, strict=True):
        assert got.is_meta
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_decode_step_writes_its_cache(backend):
    def step(token, keys, values, slots, blocks):
        torch_npu.npu_scatter_pa_kv_cache(token, token, keys, values, slots, cache_mode="Norm")
        paged = {"block_table": blocks, "block_size": 4, "actual_seq_lengths_kv": [3]}
        paged |= {"input_layout": "TND", "actual_seq_lengths": [1], "num_heads": 2}
        caches = keys.flatten(2), values.flatten(2)
        return torch_npu.npu_fused_infer_attention_score(token, *caches, **paged)[0]

    token, cache = (torch.randn(shape).half().npu() for shape in ((1, 2, 16), (2, 4, 2, 16)))
    tables = torch.tensor([6]).int().npu(), torch.tensor([[1]]).int().npu()
    got, keys = torch.compile(step, backend=backend, fullgraph=True), cache.clone()
    assert torch.equal(
        got(token, keys, cache.clone(), *tables), step(token, cache, cache.clone(), *tables)
    )
    assert torch.equal(keys[1, 2], token[0])


def test_compiled_dropout_has_the_same_mask_in_backward_or_is_refused():
    def attention(q, v):
        return torch_npu.npu_fusion_attention(q, q, v, 1, "BSH", keep_prob=0.5)[0]

    q, v = torch.zeros(1, 16, 16).npu(), torch.eye(16)[None].npu().requires_grad_()
    weights = torch.compile(attention)(q, v)
    weights.backward(v.detach())
    assert weights.unique().tolist() == [0, 1 / 8]
    assert torch.equal(v.grad, weights.mT)
    with pytest.raises(RuntimeError, match="dropout is not emulated"):
        torch.compile(attention, backend="aot_eager")(q, v)


def test_integers_that_the_npu_takes_and_the_cpu_refuses():
    ids = torch.tensor([3, 0, 3, 1], dtype=torch.int32).npu()
    counts = torch.histc(ids, 4, 0, 3)
    assert (counts.tolist(), counts.dtype) == ([1, 1, 0, 2], torch.int32)
    assert functional.one_hot(ids, 4).sum(0).tolist() == [1, 1, 0, 2]
    assert functional.nll_loss(-torch.arange(16.0).view(4, 4).npu(), ids).item() == 7.75


@pytest.mark.filterwarnings("ignore:this NPU has no float64")
@pytest.mark.parametrize(("machine", "wide"), [("atlas-a3", 32), ("relaxed", 64), ("any", 64)])
def test_a_cast_to_float64(machine, wide, monkeypatch):
    """DeepSpeed sums such a norm across ranks, which HCCL could not do in float64."""
    monkeypatch.setenv("MC2EMU_MACHINE", machine)
    assert torch.ones(2).half().npu().double().dtype == getattr(torch, f"float{wide}")
    assert torch.ones(2).double().npu().dtype == torch.float64


def test_only_the_vendors_names_exist():
    assert not hasattr(torch_npu, "npu_no_such_function")
    with pytest.raises(NotImplementedError, match="npu_incre_flash_attention"):
        torch_npu.npu_incre_flash_attention()


def test_what_frameworks_call_as_they_start(monkeypatch):
    import acl.rt
    import torchair
    from torch_npu.op_plugin.atb._atb_ops import _register_atb_extensions
    from torch_npu.utils.collect_env import get_cann_version

    _register_atb_extensions()
    assert torchair.register_fx_node_ge_converter(None)(block) is block
    assert get_cann_version().split(".")[0].isdigit()
    with pytest.raises(NotImplementedError, match=r"acl\.rt\.memcpy"):
        acl.rt.memcpy()
    for machine, number in ("atlas-a2", 223), ("atlas-a3", 252), ("ascend-950", 260):
        monkeypatch.setenv("MC2EMU_MACHINE", machine)
        assert torch.npu.get_soc_version() == number
    monkeypatch.setattr(torch.accelerator, "memory_stats", torch.npu.memory_stats)
    monkeypatch.setattr(torch.accelerator, "get_memory_info", torch.npu.mem_get_info)
    free, capacity = torch.accelerator.get_memory_info()
    assert capacity - free == torch.accelerator.memory_stats()["allocated_bytes.all.current"]
    monkeypatch.setattr(torch, "Event", torch.npu.Event)
    (event := torch.Event()).record()
    assert event.query()


def test_the_kernels_of_vllm_ascend(monkeypatch):
    triton = SimpleNamespace()
    monkeypatch.setitem(sys.modules, "vllm.triton_utils", SimpleNamespace(triton=triton))
    _vllm_ascend.install()

    @triton.jit(do_not_specialize=["tokens"])
    def _compute_slot_mapping_kernel(): ...

    starts, positions = torch.tensor([0, 2, 3]).npu(), torch.tensor([3, 4, 0]).npu()
    blocks, slots = torch.tensor([[5, 2], [7, 0]]).npu(), torch.zeros(4, dtype=torch.long).npu()
    _compute_slot_mapping_kernel[(3,)](
        3, 4, starts, positions, blocks, 2, 4, slots, TOTAL_CP_WORLD_SIZE=1, PAD_ID=-1
    )
    assert slots.tolist() == [23, 8, 28, -1]
    with pytest.raises(NotImplementedError, match="Triton kernel block"):
        triton.jit(block)[(1,)]()

    scores = torch.tensor([[1.0, 2, 1, 6]]).log().npu()
    weights, ids, _ = torch.ops._C_ascend.moe_gating_top_k(scores, 2, 1, 1, 0, 1, 0, False, 2, 0)
    assert ids.tolist() == [[3, 1]]
    assert weights[0].tolist() == pytest.approx([1.5, 0.5])
