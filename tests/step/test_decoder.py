"""The decoder's logits on four real ranks, against those of transformers in float32."""

from pathlib import Path

import pytest

from mc2emu.step._layout import DISPATCH, EXCHANGE

from support import MC2EMU, TORCHRUN, run

pytestmark = pytest.mark.torch

RANKS, BATCH, EXPERTS = 4, 3, 8
# A prefill, a second one after it, a decode step, and one that checks a draft. Of a prefill, only
# the last token has logits.
LENGTHS, SCORED = [5, 17, 1, 2], [4, 21, 22, 23, 24]
SIZES = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 99, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= dict.fromkeys(["bos_token_id", "eos_token_id"])
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED = MOE | {"n_routed_experts": EXPERTS, "first_k_dense_replace": 1}
MLA = {"kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 24}
MLA |= {"num_key_value_heads": 4, "n_group": 2, "topk_group": 1, **SHARED}
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": None},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "mixtral": {"num_local_experts": EXPERTS, "num_experts_per_tok": 2},
    "qwen3_moe": MOE | {"num_experts": EXPERTS, "mlp_only_layers": [1]},
    "qwen3_moe normalized": MOE | {"num_experts": EXPERTS, "norm_topk_prob": True},
    "glm4_moe": SHARED
    | {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5},
    "minimax_m2": {
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "head_dim": 16,
        "rotary_dim": 8,
    },
    "deepseek_v3": MLA | {"q_lora_rank": 48},
    "deepseek_v3 plain query": MLA | {"q_lora_rank": None, "rope_interleave": False},
}
SP, W8A8, FUSED = {"sequence_parallel": True}, {"weights": "w8a8"}, {"fused": True}
DENSE = {"tp": {"tp": 4}, "sp": {"tp": 2, "dp": 2, **SP}}
SPARSE = {
    "ep within tp": {"tp": 4, "ep": 2},
    "ep by all-gather": {"tp": 2, "dp": 2, "ep": 4},
    "ep by dispatch": {"tp": 2, "dp": 2, "ep": 4, "experts_by": DISPATCH},
    "ep by all-to-all": {"tp": 2, "dp": 2, "ep": 4, "experts_by": EXCHANGE, **SP},
}
# These go through the same code in every family, so two have them.
OPTIONS = {
    "dp": {"dp": 4},
    "fused tp": {"tp": 4, **FUSED},
    "fused sp": DENSE["sp"] | FUSED,
    "two sets of experts": {"dp": 4, "ep": 2, "experts_by": DISPATCH},
    "fused all-to-all": SPARSE["ep by all-to-all"] | FUSED,
    "w8a8 fused tp": {"tp": 2, "dp": 2, "ep": 4, **FUSED, **W8A8},
    "w8a8 fused sp": SPARSE["ep by dispatch"] | SP | FUSED | W8A8,
    "w8a8 all-to-all": {"tp": 4, "ep": 4, "experts_by": EXCHANGE, **W8A8},
}
CASES = {
    f"{name}, {label}": (name, layout)
    for name, own in MODELS.items()
    for label, layout in (
        (DENSE if " " not in name else {"tp": DENSE["tp"]})
        | (SPARSE if "num_experts_per_tok" in own and " " not in name else {})
        | (OPTIONS if name in ("glm4_moe", "deepseek_v3") else {})
    ).items()
}


def random_model(name):
    """Its routers read only features that no layer changes, so rounding changes no choice."""
    import torch

    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name.split()[0], **SIZES | MODELS[name])
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for key, x in model.state_dict().items():
        x.normal_(std=x.shape[-1] ** -0.5) if x.dim() > 1 else x.uniform_(0.5, 1.5)
        if key.endswith(("o_proj.weight", "down_proj.weight", "down_proj")):
            x[..., :EXPERTS, :] = 0
        elif key.endswith("post_attention_layernorm.weight"):
            x[:EXPERTS] = 1
        elif key.endswith("mlp.gate.weight"):
            x.copy_(torch.eye(*x.shape)[torch.randperm(EXPERTS)] / 2)
        elif key.endswith("correction_bias"):
            x.copy_(torch.arange(EXPERTS) % 4 != 1)
    table = model.model.embed_tokens.weight.normal_()
    table[:, :EXPERTS] = 1.3 ** torch.rand(len(table), EXPERTS).argsort() / 2
    for x in model.state_dict().values():
        x.copy_(x.bfloat16())
    return model


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    import torch

    folder, models = tmp_path_factory.mktemp("decoder"), {x: random_model(x) for x in MODELS}
    ids = torch.randint(SIZES["vocab_size"], (RANKS, BATCH, sum(LENGTHS)))
    common, wanted = {}, {}
    for name, model in models.items():
        weights = model.state_dict() | dict(model.named_buffers())
        common[name] = {"config": model.config.to_diff_dict(), "weights": weights}
        wanted[name] = model(ids.flatten(0, 1)).logits[:, SCORED].unflatten(0, (RANKS, BATCH))
    cases = {
        label: common[name] | {"ids": ids, "lengths": LENGTHS, "layout": layout}
        for label, (name, layout) in CASES.items()
    }
    torch.save(cases, folder / "cases.pt")
    program = Path(__file__).with_name("decoder_program.py")
    command = MC2EMU, "exec", "--machine", "relaxed", "--", *TORCHRUN, RANKS, program, folder
    done = run(*command, timeout=400)
    assert done.returncode == 0, done.stderr
    return wanted, [torch.load(folder / f"logits{rank}.pt") for rank in range(RANKS)]


def test_the_logits_are_those_of_transformers(outcomes):
    wanted, by_rank = outcomes
    errors = {}
    for label, (name, layout) in CASES.items():
        for rank, got in enumerate(by_rank):
            exact = wanted[name][rank // layout.get("tp", 1)]
            worst = float(((got[label] - exact).norm(dim=-1) / exact.norm(dim=-1)).max())
            errors[label] = max(worst, errors.get(label, 0)) if worst == worst else float("inf")
    assert {x: e for x, e in errors.items() if e > (0.05 if "w8a8" in x else 0.02)} == {}
