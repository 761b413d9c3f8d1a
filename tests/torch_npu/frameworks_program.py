"""Whole models on the device. Both ranks of a torchrun job run these in turn."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
import torch_npu
from torch import nn
from torch.distributed.tensor import DTensor

RANK, DEVICE = int(os.environ["RANK"]), torch.device("npu", int(os.environ["RANK"]))
pytestmark = pytest.mark.filterwarnings("default")  # the frameworks have many of their own

SIZES = {"hidden_size": 32, "intermediate_size": 64, "moe_intermediate_size": 16, "vocab_size": 96}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_experts_per_tok": 2}
SIZES |= {"initializer_range": 0.3, "eos_token_id": None}
MLA = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
MODELS = {
    "qwen3_moe": {"num_experts": 4, "num_key_value_heads": 2},
    "deepseek_v3": {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "v_head_dim": 8}
    | {"first_k_dense_replace": 1, "num_key_value_heads": 4, **MLA},
}


@pytest.fixture(scope="module", autouse=True)
def _group():
    torch.npu.set_device(RANK)
    dist.init_process_group("hccl")
    yield
    dist.destroy_process_group()


def on_cpu(x):
    return (x.full_tensor() if isinstance(x, DTensor) else x).cpu()


@pytest.mark.parametrize("experts", [None, "all_reduce", "all_to_all"])
@pytest.mark.parametrize("kind", MODELS)
def test_an_moe_model_has_the_cpus_tokens_and_gradients(kind, experts):
    """Under tensor parallelism, and with each way to reach experts on other ranks."""
    transformers = pytest.importorskip("transformers")
    from transformers.distributed import DistributedConfig

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **MODELS[kind])
    whole = transformers.AutoModelForCausalLM.from_config(config)
    whole.save_pretrained(folder := f"{os.environ['FOLDER']}/{kind}-{experts}")
    dist.barrier()
    layout = {"ep_size": 2, "ep_implementation": experts} if experts else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, distributed_config=DistributedConfig(tp_size=2, **layout)
    )
    sharded = [name for name, x in model.named_parameters() if isinstance(x, DTensor)]
    assert model.device == DEVICE
    assert any(("mlp.experts" if experts else "self_attn") in name for name in sharded)

    prompt = torch.arange(3, 11)[None]
    tokens = whole.eval().generate(prompt, max_new_tokens=6, do_sample=False)
    got = model.generate(prompt.to(DEVICE), max_new_tokens=6, do_sample=False)
    assert got.tolist() == tokens.tolist()
    assert len(tokens[0, 8:].unique()) > 2

    for each, x in (whole, tokens), (model, got.clone()):
        each.train()(x, labels=x).loss.backward()
    for name, x in whole.named_parameters():
        gradient = on_cpu(model.get_parameter(name).grad)
        torch.testing.assert_close(gradient, x.grad, rtol=1e-3, atol=1e-4, msg=name)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_has_the_losses_of_one_process(stage):
    deepspeed = pytest.importorskip("deepspeed")
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 5))
    model, batches = copy.deepcopy(whole), torch.randn(4, 6, 8)
    zero = {"stage": stage, "overlap_comm": True, "reduce_bucket_size": 200}
    zero |= {"allgather_bucket_size": 200, "stage3_param_persistence_threshold": 0}
    settings = {"train_batch_size": 6, "zero_optimization": zero, "gradient_clipping": 0}
    optimizers = [torch.optim.AdamW(each.parameters(), 0.01) for each in (model, whole)]
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizers[0], config=settings)
    assert engine.device == DEVICE
    for batch in batches:
        loss = engine(batch.chunk(2)[RANK].to(DEVICE)).square().mean()
        engine.backward(loss)
        engine.step()
        dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
        (wanted := whole(batch).square().mean()).backward()
        optimizers[1].step()
        optimizers[1].zero_grad()
        assert loss.item() == pytest.approx(wanted.item(), rel=1e-5)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_compiled_layer_of_the_vendors_functions_has_the_same_bits(backend):
    hcom = dist.group.WORLD._get_backend(DEVICE).get_hccl_comm_name(RANK)

    def layer(x, gamma, up, down):
        normed, _ = torch_npu.npu_rms_norm(x, gamma)
        hidden, _ = torch_npu.npu_all_gather_base_mm(normed.detach(), up, hcom, 2)
        part = torch.ops.npu.npu_mm_reduce_scatter_base(torch_npu.npu_swiglu(hidden), down, hcom, 2)
        total = torch_npu.npu_mm_all_reduce_base(part, up, hcom)
        dist.all_reduce(total)
        return total * torch_npu.npu_swiglu(normed.tile(4))

    torch.manual_seed(RANK)
    shapes = (8, 256), (256,), (256, 512), (256, 256)
    x, *weights = ((torch.randn(shape) / 9).half().to(DEVICE) for shape in shapes)
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    ys = [each(x.requires_grad_(), *weights) for each in (compiled, layer)]
    gradients = [torch.autograd.grad(y.sum(), x)[0] for y in ys]
    assert torch.equal(*ys)
    assert torch.equal(*gradients)
    assert gradients[0].any()
