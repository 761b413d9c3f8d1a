"""The decoder's attention over a paged cache: with grouped queries, or with latents."""

from __future__ import annotations

from typing import Any, NamedTuple, cast

import torch
import torch_npu
from torch import Tensor

from mc2emu.calls._kernels import CAUSAL_MASK
from mc2emu.formats._layout import ceil_div
from mc2emu.step._layout import Layout
from mc2emu.step._model import Latents
from mc2emu.step._shards import DTYPE, Linear, Norm, Shard, placed
from mc2emu.torch_npu._registration import registered

_BLOCK = 128  # the tokens in a block of the cache
_LATENT_EPSILON = 1e-6  # whatever the config says


class Requests(NamedTuple):
    """A step's tokens, in the order of their requests, as attention needs them."""

    layout: Layout
    rows: Tensor  # 0, 1, 2 and so on
    slots: Tensor  # in the cache; -1 for padding
    blocks: Tensor  # of each request
    angles: Tensor  # each token's cosines and sines
    mask: Tensor

    def rotated(self, query: Tensor, key: Tensor, size: int, interleaved: bool = False) -> Any:
        """Apply rotary to two tensors of (tokens, heads * size)."""
        mode = "interleave" if interleaved else "half"
        return torch_npu.npu_mrope(self.rows, query, key, self.angles, size, rotary_mode=mode)

    def store(self, key: Tensor, value: Tensor, caches: list[Tensor]) -> None:
        """Write two tensors of (tokens, heads * size) to their caches."""
        rows = (x.unflatten(1, own.shape[2:]) for x, own in zip((key, value), caches, strict=True))
        torch_npu.npu_scatter_pa_kv_cache(*rows, *caches, self.slots, cache_mode="Norm")

    def attend(self, query: Tensor, key: Tensor, value: Tensor, paged: bool, **options: Any) -> Any:
        """Run causal attention. Key and value are a cache, or else all requests' tokens in turn."""
        batch, tokens = self.layout.batch, self.layout.tokens
        length, counts = self.layout.context + tokens, range(1, batch + 1)
        if paged:
            options |= {"block_table": self.blocks, "block_size": _BLOCK}
        return torch_npu.npu_fused_infer_attention_score(
            query,
            *(x.flatten(2) if paged else x for x in (key, value)),
            actual_seq_lengths=[tokens * count for count in counts],
            actual_seq_lengths_kv=[length * (1 if paged else count) for count in counts],
            num_heads=query.shape[1],
            num_key_value_heads=key.shape[-2],
            input_layout="TND",
            atten_mask=self.mask,
            sparse_mode=3,
            **options,
        )[0]


def requests_of(shard: Shard, layout: Layout) -> Requests:
    """Describe a step. Its shard's layout decides how much room each request has."""
    batch, each, model = layout.batch, _blocks_of_each(shard.layout), shard.model
    positions = torch.arange(layout.context, layout.context + layout.tokens).repeat(batch)
    slots = positions + torch.arange(batch).repeat_interleave(layout.tokens) * each * _BLOCK
    padding = 0, layout.rows - len(slots)
    frequencies = shard.checkpoint("model.rotary_emb.inv_freq", (model.rotary_dim // 2,)).float()
    angles = (
        torch.nn.functional.pad(positions, padding).to(frequencies.device)[:, None] * frequencies
    )
    return Requests(
        layout,
        torch.arange(layout.rows, device="npu"),
        torch.nn.functional.pad(slots, padding, value=-1).to("npu"),
        torch.arange(batch * each, dtype=torch.int32).view(batch, each).to("npu"),
        placed(torch.cat([angles.cos(), angles.sin()], 1)),
        placed(torch.ones(CAUSAL_MASK, dtype=torch.int8, device=angles.device).triu(1), torch.int8),
    )


class GroupedAttention:
    """Attention in which several query heads share a key and a value."""

    def __init__(self, shard: Shard, name: str) -> None:
        self._shard, model, tp = shard, shard.model, shard.tp
        size, counts = model.head_dim, {"q": model.heads, "k": model.kv_heads, "v": model.kv_heads}
        self._widths = [max(heads // tp.size, 1) * size for heads in counts.values()]

        def own(pattern: str, *columns: int) -> list[Tensor]:
            """With fewer heads than ranks, several ranks have the same one."""
            return [
                shard.checkpoint(pattern.format(letter), (heads * size, *columns)).narrow(
                    0, heads * tp.rank // tp.size * size, width
                )
                for (letter, heads), width in zip(counts.items(), self._widths, strict=False)
            ]

        bias = torch.cat(own(name + ".{}_proj.bias")) if model.has_bias else None
        self._qkv = Linear(shard, torch.cat(own(name + ".{}_proj.weight", model.hidden)), bias)
        out = shard.weight(f"{name}.o_proj", model.hidden, model.heads * size)
        self._out = Linear(shard, tp.share(out, 1))
        self._caches = [_cache(shard.layout, self._widths[1] // size, size) for _ in "kv"]
        del counts["v"]
        gammas = own(name + ".{}_norm.weight") if model.qk_norm == "all" else []
        if model.qk_norm == "head":
            gammas = [shard.weight(f"{name}.{letter}_norm", size) for letter in counts]
        self._gammas = list(map(placed, gammas))

    def __call__(self, x: Tensor, requests: Requests) -> Any:
        shard, size = self._shard, self._shard.model.head_dim
        query, key, value = self._qkv.of_whole(x).split(self._widths, 1)
        if self._gammas:
            squares = None
            if shard.model.qk_norm == "all" and shard.tp.size > 1:
                squares = shard.norms.all_reduce(qk_mean_squares(query, key, shard.tp.size))
            angles, epsilon = requests.angles, shard.model.epsilon
            query, key = qk_norm_rope(query, key, self._gammas, squares, angles, size, epsilon)
        else:
            query, key = requests.rotated(query, key, size)
        requests.store(key, value, self._caches)
        heads, (keys, values) = query.unflatten(1, (-1, size)), self._caches
        return self._out.summed(
            requests.attend(heads, keys, values, True, scale=size**-0.5).flatten(1)
        )


# vllm-ascend has these two as Triton kernels. Registering makes each one kernel here too.


@registered(lambda args: args.query.new_empty(len(args.query), 2, dtype=torch.float32))
def qk_mean_squares(query: Tensor, key: Tensor, ranks: int) -> Tensor:
    """Return one rank's terms of the mean squares of each token's whole query and key."""
    return torch.stack([x.float().square().mean(1) for x in (query, key)], 1) / ranks


@registered(lambda args: tuple(x.new_empty(x.shape) for x in (args.query, args.key)))
def qk_norm_rope(
    query: Tensor,
    key: Tensor,
    gammas: list[Tensor],
    squares: Tensor | None,
    angles: Tensor,
    size: int,
    epsilon: float,
) -> Any:
    """Norm each head or each token, by its own mean square unless it is given, and apply rotary."""

    def normed(x: Tensor, at: int) -> Tensor:
        x = x.float().unflatten(1, (-1, len(gammas[at])))
        mean = x.square().mean(2, keepdim=True) if squares is None else squares[:, at, None, None]
        return (x * (mean + epsilon).rsqrt() * gammas[at]).flatten(1).to(DTYPE)

    rows = torch.arange(len(query), device=query.device)
    return torch_npu.npu_mrope(rows, normed(query, 0), normed(key, 1), angles, size)


class LatentAttention:
    """Attention whose cache holds one latent for all heads, and one key for rotary."""

    def __init__(self, shard: Shard, name: str) -> None:
        self._shard, model, share = shard, shard.model, shard.tp.share
        self._latents = query, key, _ = cast(Latents, model.latents)
        hidden, rotary, heads = model.hidden, model.rotary_dim, model.heads
        self._sizes = model.head_dim - rotary, model.value_dim
        down = [shard.weight(f"{name}.kv_a_proj_with_mqa", key + rotary, hidden)]
        if query:
            down.append(shard.weight(f"{name}.q_a_proj", query, hidden))
            self._query_norm = Norm(shard.weight(f"{name}.q_a_layernorm", query), _LATENT_EPSILON)
        self._down = Linear(shard, torch.cat(down))
        self._key_norm = Norm(shard.weight(f"{name}.kv_a_layernorm", key), _LATENT_EPSILON)
        kind = "q_b_proj" if query else "q_proj"
        self._query = Linear(
            shard, share(shard.weight(f"{name}.{kind}", heads * model.head_dim, query or hidden))
        )
        self._up = placed(share(shard.weight(f"{name}.kv_b_proj", heads * sum(self._sizes), key)))
        out = shard.weight(f"{name}.o_proj", hidden, heads * model.value_dim)
        self._out = Linear(shard, share(out, 1))
        self._caches = [_cache(shard.layout, 1, size) for size in (key, rotary)]

    def __call__(self, x: Tensor, requests: Requests) -> Any:
        shard, model, (has_query, key, interleaved) = self._shard, self._shard.model, self._latents
        latent, key_rope, query = shard.whole(self._down(x)).tensor_split(
            (key, key + model.rotary_dim), 1
        )
        query = self._query(self._query_norm(query)) if has_query else self._query.of_whole(x)
        query, rope = query.unflatten(1, (-1, model.head_dim)).tensor_split(self._sizes[:1], 2)
        rope, key_rope = requests.rotated(rope.flatten(1), key_rope, model.rotary_dim, interleaved)
        requests.store(self._key_norm(latent), key_rope, self._caches)
        options = {"scale": model.head_dim**-0.5, "query_rope": rope.view(*query.shape[:2], -1)}
        attend = self._on_latents if requests.layout.decodes else self._on_heads
        return self._out.summed(attend(query, requests, options).flatten(1))

    def _on_latents(self, query: Tensor, requests: Requests, options: dict[str, Any]) -> Any:
        """Apply the key's projection to the query, and the value's to the result."""
        (latents, ropes), heads_first = self._caches, {"perm_x1": (1, 0, 2), "perm_y": (1, 0, 2)}
        keys, values = self._up.unflatten(0, (query.shape[1], -1)).split(self._sizes, 1)
        query = torch_npu.npu_transpose_batchmatmul(query, keys, **heads_first)
        out = requests.attend(query, latents, latents, True, key_rope=ropes.flatten(2), **options)
        return torch_npu.npu_transpose_batchmatmul(out, values, perm_x2=(0, 2, 1), **heads_first)

    def _on_heads(self, query: Tensor, requests: Requests, options: dict[str, Any]) -> Any:
        """Project the latents of all tokens, the cached ones too, to keys and values."""
        batch, length = requests.layout.batch, requests.layout.context + requests.layout.tokens
        latents, ropes = (
            x.view(batch, -1, x.shape[-1])[:, :length].flatten(0, 1) for x in self._caches
        )
        key, value = (latents @ self._up.T).unflatten(1, (query.shape[1], -1)).split(self._sizes, 2)
        ropes = ropes[:, None].expand(-1, query.shape[1], -1)
        return requests.attend(query, key, value, False, key_rope=ropes, **options)


def _blocks_of_each(layout: Layout) -> int:
    return ceil_div(layout.context + layout.tokens, _BLOCK)


def _cache(layout: Layout, heads: int, size: int) -> Tensor:
    blocks = layout.batch * _blocks_of_each(layout)
    return torch.empty(blocks, _BLOCK, heads, size, dtype=DTYPE, device="npu")
