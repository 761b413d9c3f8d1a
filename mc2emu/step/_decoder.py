"""A decoder in the vendor's operators, as vllm-ascend calls them. It runs under `mc2emu exec`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mc2emu.step._attention import GroupedAttention, LatentAttention, Requests, requests_of
from mc2emu.step._experts import ExpertPeers, Experts, expert_peers
from mc2emu.step._layout import Layout
from mc2emu.step._model import Model
from mc2emu.step._shards import Checkpoint, Mlp, Norm, Peers, Shard, placed

# What one layer hands to the next: the normed tokens, and the residual stream.
Stream = tuple[Tensor, Tensor]


class Ends:
    """The embedding and the head. The ranks divide the vocabulary."""

    def __init__(self, shard: Shard) -> None:
        self._shard, model = shard, shard.model

        def table(name: str) -> Tensor:
            whole = shard.weight(name, model.vocabulary, model.hidden)
            padding = 0, 0, 0, -model.vocabulary % shard.tp.size
            return placed(shard.tp.share(torch.nn.functional.pad(whole, padding)))

        self._embedding, self._norm = table("model.embed_tokens"), _norm_before(shard, 0)
        self._head = self._embedding if model.is_tied else table("lm_head")

    def embedded(self, ids: Tensor) -> Stream:
        """Look up the padded tokens of a step."""
        if (tp := self._shard.tp).size == 1:
            return self._norm(x := self._embedding[ids]), x
        ids = ids - tp.rank * len(self._embedding)
        own = ids.clamp(0, len(self._embedding) - 1)
        x = self._shard.summed(self._embedding[own].masked_fill_((own != ids)[:, None], 0))
        return self._norm(x), x

    def logits(self, stream: Stream, layout: Layout) -> Tensor:
        """Return the logits of all tokens of a decode step, or else of each request's last."""
        x, tp = self._shard.whole(stream[0])[: layout.batch * layout.tokens], self._shard.tp
        x = x if layout.decodes else x[layout.tokens - 1 :: layout.tokens].contiguous()
        parts = tp.all_gather((x @ self._head.T)[None])
        return parts.transpose(0, 1).flatten(1)[:, : self._shard.model.vocabulary].float()


class DecoderLayer:
    """Attention, an MLP or experts, and the norm after each."""

    def __init__(self, shard: Shard, index: int, peers: ExpertPeers) -> None:
        name, model = f"model.layers.{index}", shard.model
        attention = LatentAttention if model.latents else GroupedAttention
        self._attention = attention(shard, f"{name}.self_attn")
        gamma = shard.weight(f"{name}.post_attention_layernorm", model.hidden)
        self._norms = Norm(gamma, model.epsilon), _norm_before(shard, index + 1)
        self._mlp: Any = (
            Experts(shard, f"{name}.mlp", peers)
            if model.sparse[index]
            else Mlp(shard, f"{name}.mlp", model.width)
        )

    def __call__(self, stream: Stream, requests: Requests) -> Stream:
        x, residual = self._norms[0].after_adding(self._attention(stream[0], requests), stream[1])
        return self._norms[1].after_adding(self._mlp(x), residual)


class Decoder:
    """One rank of a model. `layout` is its longest step, for which it has a cache."""

    def __init__(self, model: Model, layout: Layout, checkpoint: Checkpoint) -> None:
        self._shard = shard = Shard(model, layout, checkpoint, Peers(layout.tp))
        self.ends, self._peers = Ends(shard), expert_peers(shard)
        self._layers: dict[int, DecoderLayer] = {}

    def layer(self, index: int) -> DecoderLayer:
        """Return a layer, which is loaded on its first use."""
        if index not in self._layers:
            self._layers[index] = DecoderLayer(self._shard, index, self._peers)
        return self._layers[index]

    def prepared(self, ids: Tensor, context: int) -> tuple[Tensor, Requests]:
        """Put a step on the device: (batch, tokens) new ids after so many cached ones."""
        layout = self._shard.layout._replace(tokens=ids.shape[1], context=context)
        ids = torch.nn.functional.pad(ids.flatten(), (0, layout.rows - ids.numel()))
        return ids.to("npu"), requests_of(self._shard, layout)

    def __call__(self, ids: Tensor, requests: Requests) -> Tensor:
        stream = self.ends.embedded(ids)
        for index in range(len(self._shard.model.sparse)):
            stream = self.layer(index)(stream, requests)
        return self.ends.logits(stream, requests.layout)


def _norm_before(shard: Shard, index: int) -> Norm:
    is_last = index == len(shard.model.sparse)
    name = "model.norm" if is_last else f"model.layers.{index}.input_layernorm"
    return Norm(shard.weight(name, shard.model.hidden), shard.model.epsilon)
