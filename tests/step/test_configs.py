"""Configs and layouts: what is read, and what is refused before any work."""

import json
from pathlib import Path

import pytest
from hypothesis import given

from mc2emu.machines._chips import A2, A3
from mc2emu.step._layout import DISPATCH, EXCHANGE, GATHER, Layout, usual_route
from mc2emu.step._model import _FAMILIES, config_file, model_of, read_model
from mc2emu.step._steps import step_task

from strategies import BLOWS, garble

DENSE = {"model_type": "qwen3", "vocab_size": 1000, "hidden_size": 1024, "intermediate_size": 3072}
DENSE |= {"num_hidden_layers": 4, "num_attention_heads": 24, "num_key_value_heads": 6}
SPARSE = DENSE | {"model_type": "qwen3_moe", "num_experts": 64, "num_experts_per_tok": 4}


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        (DENSE | {"model_type": "gemma3"}, "", "or kimi_k2, got 'gemma3'"),
        (DENSE | {"model_type": "mistral"}, "", "no sliding_window, got 4096"),
        (DENSE | {"use_sliding_window": True}, "", "only use_sliding_window false, got True"),
        (DENSE | {"layer_types": ["linear_attention"]}, "", "got 'linear_attention'"),
        (DENSE | {"hidden_act": "gelu"}, "", "only hidden_act \"silu\", got 'gelu'"),
        (DENSE | {"attention_bias": True}, "", "no attention_bias for qwen3"),
        (DENSE | {"hidden_size": None}, "", "the key hidden_size is missing"),
        (DENSE | {"hidden_size": "wide"}, "", "hidden_size must be a whole number, got 'wide'"),
        (DENSE | {"num_key_value_heads": 5}, "", "must divide the 24 heads, got 5"),
        (SPARSE | {"num_experts_per_tok": 65}, "", "num_experts_per_tok must be at most 64"),
        ([], "", "it must hold a JSON object"),
        (DENSE, "--tp 5", "--tp must divide the 24 attention heads, got 5"),
        (DENSE, "--tp 4", "--tp must divide the 6 key-value heads, got 4"),
        (DENSE, "--ep 2", "--ep must be 1, as qwen3 has no experts"),
        (SPARSE, "--tp 2 --dp 3 --ep 4", "got --tp 2 --dp 3 --ep 4"),
        (SPARSE, "--ep 3", "--ep must divide the 64 experts, got 3"),
        (DENSE, "--dp 2000", "--tp times --dp must be at most 1024"),
        (DENSE, "--batch 0", "--batch must be numbers from 1"),
        (DENSE, "--weights fp8", "--weights must be 'bf16' or 'w8a8', got 'fp8'"),
    ],
)
def test_what_the_decoder_cannot_express_is_refused_by_name(cli, config, flags, cause):
    Path("config.json").write_text(json.dumps(config))
    status, out, err = cli(f"step . {flags}")
    assert (status, out) == (2, "")
    assert cause in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_is_read_as_people_save_it(tmp_path, encoding):
    text = json.dumps(SPARSE | {"hidden_size": 1024.0, "head_dim": None}, indent=1)
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    assert read_model(config_file(str(tmp_path))) == model_of(SPARSE)


@given(BLOWS)
def test_a_damaged_config_is_read_or_refused(tmp_path_factory, blows):
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_bytes(garble(json.dumps(SPARSE).encode(), blows))
    try:
        outcome = read_model(path).family
    except ValueError as error:
        outcome = str(error)
    assert outcome.startswith(("qwen3", str(path)))


@pytest.mark.torch
@pytest.mark.parametrize("family", sorted(_FAMILIES.keys() - {"kimi_k2"}))
def test_a_missing_key_has_the_default_of_transformers(family):
    transformers = pytest.importorskip("transformers")
    sizes = DENSE | {"num_attention_heads": 32, "num_experts_per_tok": 2, "sliding_window": None}
    sizes |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 16)
    sizes |= {"moe_intermediate_size": 3072, "kv_lora_rank": 64, "v_head_dim": 32}
    sizes |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "model_type": family}
    del sizes["num_key_value_heads"]
    assert model_of(sizes) == model_of(transformers.AutoConfig.for_model(**sizes).to_dict())


@pytest.mark.parametrize(
    ("chip", "layout", "route"),
    [
        (A3, Layout(2, 2, 4, context=9), DISPATCH),
        (A3, Layout(2, 2, 4, batch=1025, context=9), EXCHANGE),
        (A3, Layout(2, 2, 4, tokens=8), EXCHANGE),
        (A3, Layout(4, 1, 2, context=9), GATHER),
        (A2, Layout(2, 4, 8, context=9), GATHER),
        (A2, Layout(2, 8, 16, context=9), DISPATCH),
        (A2, Layout(2, 8, 16, batch=513, context=9), GATHER),
        (A2, Layout(2, 8, 16, tokens=100), GATHER),
    ],
)
def test_tokens_reach_their_experts_as_on_a_server(chip, layout, route):
    assert usual_route(layout, model_of(SPARSE), chip) == route


def test_atlas_a3_is_in_aiv_mode_unless_a_mode_is_stated(tmp_path, monkeypatch):
    def mode(machine):
        return step_task(model_of(DENSE), Layout(), str(machine)).mode

    monkeypatch.delenv("HCCL_OP_EXPANSION_MODE", raising=False)
    (path := tmp_path / "fitted.toml").write_text('base = "atlas-a3"\nmode = "default"')
    assert [mode("atlas-a3"), mode("atlas-a2"), mode(path)] == ["AIV", "", ""]
    monkeypatch.setenv("HCCL_OP_EXPANSION_MODE", "AI_CPU")
    assert mode("atlas-a3") == "AI_CPU"
