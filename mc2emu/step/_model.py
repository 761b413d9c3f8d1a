"""A model's architecture, from its Hugging Face config.json."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mc2emu._arguments import check_bool, either_of, number_above, parse_int, whole_number
from mc2emu._extras import require_extra
from mc2emu._limits import read_small

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_LARGEST = 1 << 24


class Latents(NamedTuple):
    """The sizes of multi-head latent attention."""

    query: int  # 0 if the query is projected at once
    key: int
    interleaved: bool  # whether rotary turns neighbours, and not halves


class Mixture(NamedTuple):
    """A mixture of experts, and its router."""

    experts: int
    top_k: int
    width: int
    shared_width: int
    sigmoid: bool  # in place of a softmax; such a router also has a bias
    normalizes: bool
    groups: int
    chosen_groups: int
    factor: float


class Model(NamedTuple):
    """A decoder's sizes. `sparse` tells for each layer whether it has experts."""

    family: str
    vocabulary: int
    hidden: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    rotary_dim: int
    has_bias: bool  # in query, key and value
    qk_norm: str  # over each "head", over "all" heads, or ""
    epsilon: float
    is_tied: bool
    sparse: tuple[bool, ...]
    mixture: Mixture | None
    latents: Latents | None


_SIGMOID = {"sigmoid": True, "n_shared_experts": 1}
# For each model_type: transformers' defaults where they differ from Llama's, and what it implies.
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"sliding_window": 4096, "num_key_value_heads": 8},
    "qwen2": {"qkv_bias": True, "num_key_value_heads": 32},
    "qwen3": {"qk_norm": "head", "head_dim": 128, "num_key_value_heads": 32},
    "mixtral": {"experts": "num_local_experts", "rms_norm_eps": 1e-5, "num_key_value_heads": 8},
    "qwen3_moe": {
        "experts": "num_experts",
        "qk_norm": "head",
        "norm_topk_prob": False,
        "num_key_value_heads": 4,
    },
    "minimax_m2": {
        "experts": "num_local_experts",
        "qk_norm": "all",
        "sigmoid": True,
        "head_dim": 128,
        "num_key_value_heads": 8,
    },
    "glm4_moe": {
        "experts": "n_routed_experts",
        "first_k_dense_replace": 1,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1e-5,
        "num_key_value_heads": 8,
        **_SIGMOID,
    },
    "deepseek_v3": {
        "experts": "n_routed_experts",
        "has_latents": True,
        "first_k_dense_replace": 3,
        "routed_scaling_factor": 2.5,
        "q_lora_rank": 1536,
        "n_group": 8,
        "topk_group": 4,
        **_SIGMOID,
    },
}
_FAMILIES["kimi_k2"] = _FAMILIES["deepseek_v3"]
# The only values that the decoder has for these keys, besides null.
_ONLY = {"hidden_act": "silu", "mlp_bias": False, "moe_layer_freq": 1}
_ONLY |= {"shared_intermediate_size": 0, "use_sliding_window": False}


def config_file(name: str) -> Path:
    """Find a config.json, given it, its folder, or a name on the hub."""
    path = Path(name).expanduser()
    if path.exists() or name.lower().endswith(".json") or not _HUB_NAME.fullmatch(name):
        return path / "config.json" if path.is_dir() else path
    require_extra("huggingface_hub", "models", f"{name} is no file, and reading it from the hub")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # each release of the library has its own kinds
        why = str(error).strip().partition("\n")[0]
        raise ValueError(f"{name} is no file, and the hub did not give its config: {why}") from None


def read_model(path: Path) -> Model:
    """Read a config.json."""
    raw = read_small(path)
    try:
        if not isinstance(config := json.loads(raw), dict):
            raise TypeError("it must hold a JSON object, as a config.json does")
        return model_of(config)
    except (json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None


def model_of(config: Mapping[str, Any]) -> Model:
    """Describe the model of a config, or raise if the decoder cannot express it."""
    if not isinstance(family := config.get("model_type"), str) or family not in _FAMILIES:
        raise ValueError(f"model_type must be {either_of([*_FAMILIES])}, got {family!r}")
    implied = _FAMILIES[family]
    keys = _Keys({**implied, **config})
    _refuse_features(keys.values)
    hidden, heads = keys.count("hidden_size"), keys.count("num_attention_heads")
    if "has_latents" in implied:
        ranks = keys.count("q_lora_rank", 0), keys.count("kv_lora_rank")
        latents = Latents(*ranks, keys.flag("rope_interleave", True))
        kv_heads, value_dim, rotary = heads, *map(keys.count, ("v_head_dim", "qk_rope_head_dim"))
        head_dim = keys.count("qk_nope_head_dim") + rotary
    else:
        latents, kv_heads = None, keys.count("num_key_value_heads", heads)
        head_dim = value_dim = keys.count("head_dim", hidden // heads)
        rope = config.get("rope_parameters")
        share = (rope if isinstance(rope, dict) else {}).get("partial_rotary_factor")
        share = number_above(
            share or keys.number("partial_rotary_factor", 1), "partial_rotary_factor", 0, 1
        )
        rotary = keys.count("rotary_dim", int(head_dim * share))
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads must divide the {heads} heads, got {kv_heads}")
    if rotary % 2 or not 0 < rotary <= head_dim:
        raise ValueError(f"rotary needs an even part of a head of {head_dim}, got {rotary}")
    mixture = _mixture(keys, implied) if "experts" in implied else None
    first, every = keys.count("first_k_dense_replace", 0), keys.count("decoder_sparse_step", 1)
    if not isinstance(dense := config.get("mlp_only_layers") or [], list):
        raise TypeError(f"mlp_only_layers must be a list, got {dense!r}")
    return Model(
        family,
        keys.count("vocab_size"),
        hidden,
        keys.count("intermediate_size"),
        heads,
        kv_heads,
        head_dim,
        value_dim,
        rotary,
        has_bias="qkv_bias" in implied or keys.flag("attention_bias", False),
        qk_norm=implied.get("qk_norm", "head" * keys.flag("use_qk_norm", False)),
        epsilon=keys.number("rms_norm_eps", 1e-6),
        is_tied=keys.flag("tie_word_embeddings", False),
        sparse=tuple(
            bool(mixture) and at >= first and not (at + 1) % every and at not in dense
            for at in range(
                whole_number(keys.count("num_hidden_layers"), "num_hidden_layers", 1, 4096)
            )
        ),
        mixture=mixture,
        latents=latents,
    )


class _Keys(NamedTuple):
    """Reads a config's values. null stands for the default."""

    values: Mapping[str, Any]

    def count(self, key: str, default: int | None = None) -> int:
        value = self._value(key, default)
        return whole_number(parse_int(value), key, int(default != 0), _LARGEST)

    def number(self, key: str, default: float) -> float:
        return number_above(self._value(key, default), key, 0, _LARGEST)

    def flag(self, key: str, default: bool) -> bool:
        return check_bool(self._value(key, default), key)

    def _value(self, key: str, default: object) -> object:
        if (value := self.values.get(key)) is None and default is None:
            raise ValueError(f"the key {key} is missing")
        return default if value is None else value


def _refuse_features(config: Mapping[str, Any]) -> None:
    for key, only in _ONLY.items():
        if config.get(key) not in (None, only):
            raise ValueError(f"the decoder has only {key} {json.dumps(only)}, got {config[key]!r}")
    # Qwen's configs give a window that they do not use.
    if config.get("sliding_window") and not config["model_type"].startswith("qwen"):
        raise ValueError(f"the decoder has no sliding_window, got {config['sliding_window']!r}")
    if others := [x for x in config.get("layer_types") or () if x != "full_attention"]:
        raise ValueError(f"the decoder has only full_attention in layer_types, got {others[0]!r}")
    if config.get("attention_bias") and config["model_type"] not in ("glm4_moe", "qwen2"):
        raise ValueError(f"the decoder has no attention_bias for {config['model_type']}")


def _mixture(keys: _Keys, implied: Mapping[str, Any]) -> Mixture:
    # transformers saves each family's count of experts under a common name too.
    experts = keys.count(implied["experts"], keys.values.get("num_local_experts"))
    width = keys.count("moe_intermediate_size", keys.count("intermediate_size"))
    groups, chosen = keys.count("n_group", 1), keys.count("topk_group", 1)
    if experts % groups or chosen > groups:
        raise ValueError(f"n_group must divide {experts} experts, and be at least topk_group")
    top_k = keys.count("num_experts_per_tok")
    return Mixture(
        experts,
        whole_number(top_k, "num_experts_per_tok", 1, experts // groups * chosen),
        width,
        width * keys.count("n_shared_experts", 0),
        "sigmoid" in implied,
        keys.flag("norm_topk_prob", True),
        groups,
        chosen,
        keys.number("routed_scaling_factor", 1),
    )
