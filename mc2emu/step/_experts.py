"""The decoder's mixture of experts, with the three ways in which tokens reach them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
import torch_npu
from torch import Tensor

from mc2emu.step._layout import DISPATCH, GATHER
from mc2emu.step._model import Mixture
from mc2emu.step._shards import DTYPE, Mlp, Peers, Shard, Weights, placed, placed_int8
from mc2emu.torch_npu._dry import vary_peers


class ExpertPeers(NamedTuple):
    """The ranks that hold one set of experts, and those of them with other tokens than this."""

    all: Peers
    across: Peers


def expert_peers(shard: Shard) -> ExpertPeers:
    """Make the group that a layout's experts need."""
    tp, ep = shard.layout.tp, shard.layout.ep
    if shard.layout.experts_by == GATHER:
        return ExpertPeers(Peers(), Peers(max(ep // tp, 1), tp))
    return ExpertPeers(Peers(ep), Peers())


class Experts:
    """A router, this rank's experts, and any shared ones."""

    def __init__(self, shard: Shard, name: str, peers: ExpertPeers) -> None:
        self._shard, self._peers, layout, hidden = shard, peers, shard.layout, shard.model.hidden
        self._mixture = mixture = cast(Mixture, shard.model.mixture)
        experts, width = mixture.experts, mixture.width
        # With fewer sets of experts than tensor-parallel ranks, those also divide each expert.
        parts = max(layout.tp // layout.ep, 1)
        place, part = divmod(torch.distributed.get_rank() % (layout.ep * parts), parts)
        self._own = range(place * (count := experts // layout.ep), (place + 1) * count)
        own = slice(self._own.start, self._own.stop)
        up = shard.checkpoint(f"{name}.experts.gate_up_proj", (experts, 2 * width, hidden))
        down = shard.checkpoint(f"{name}.experts.down_proj", (experts, hidden, width))
        self._up: Weights
        self._up, self._down = (
            placed_int8(x) if shard.is_int8 else (placed(x.mT), None)
            for x in (
                up[own].unflatten(1, (2, parts, -1))[:, :, part].flatten(1, 2),
                down[own].unflatten(2, (parts, -1))[:, :, part],
            )
        )
        self._router, self._bias = placed(shard.weight(f"{name}.gate", experts, hidden)).T, None
        if mixture.sigmoid:
            holder = name if shard.model.family == "minimax_m2" else f"{name}.gate"
            self._bias = placed(shard.checkpoint(f"{holder}.e_score_correction_bias", (experts,)))
        if layout.sequence_parallel and layout.experts_by != GATHER:
            shard = replace(shard, tp=Peers())  # each rank has whole shared experts, for its tokens
        width = mixture.shared_width
        self._shared = Mlp(shard, f"{name}.shared_experts", width) if width else None

    def __call__(self, x: Tensor) -> Any:
        shard, layout = self._shard, self._shard.layout
        if layout.experts_by == GATHER:
            x, across = shard.whole(x), self._peers.across
            y = across.reduce_scatter(self._of_own_experts(across.all_gather(x)))
            return shard.summed(y.add_(self._shared.partial(x)) if self._shared else y)
        send = self._dispatched if layout.experts_by == DISPATCH else self._exchanged
        y = send(x) if layout.sequence_parallel else shard.tp.all_gather(send(shard.tp.share(x)))
        return y.add_(self._shared(x)) if self._shared else y

    def _routed(self, x: Tensor) -> Any:
        """Return each token's weights and experts."""
        mixture = self._mixture
        return torch_npu.npu_moe_gating_top_k(
            x @ self._router,
            mixture.top_k,
            bias=self._bias,
            k_group=mixture.chosen_groups,
            group_count=mixture.groups,
            group_select_mode=int(mixture.groups > 1),
            renorm=int(mixture.normalizes and not mixture.sigmoid),
            norm_type=int(mixture.sigmoid),
            routed_scaling_factor=mixture.factor,
        )[:2]

    def _sorted(self, x: Tensor, ids: Tensor, experts: range) -> Any:
        """Return the rows of some experts, each pair's place, the counts, and the rows' scales."""
        return torch_npu.npu_moe_init_routing_v2(
            x,
            ids,
            active_num=ids.numel(),
            expert_num=self._mixture.experts,
            expert_tokens_num_type=1,
            expert_tokens_num_flag=True,
            active_expert_range=[experts.start, experts.stop],
            quant_mode=1 if self._shard.is_int8 else -1,
        )

    def _mlp(self, rows: Tensor, scales: Tensor, counts: Tensor) -> Any:
        def product(x: Tensor, own: Weights, scales: Tensor) -> Any:
            weights, columns = own
            options = {"group_list": counts, "group_list_type": 1, "group_type": 0, "split_item": 2}
            if columns is not None:
                options |= {"scale": [columns], "per_token_scale": [scales], "output_dtype": DTYPE}
            return torch_npu.npu_grouped_matmul([x], [weights], **options)[0]

        y = product(rows, self._up, scales)
        if not self._shard.is_int8:
            return product(torch_npu.npu_swiglu(y), self._down, scales)
        y, scales = torch_npu.npu_dequant_swiglu_quant(
            y, group_index=counts, activate_left=True, quant_mode=1
        )
        return product(y, self._down, scales)

    def _of_own_experts(self, x: Tensor) -> Any:
        """Return this rank's term of every token's result."""
        weights, ids = self._routed(x)
        rows, places, counts, scales = self._sorted(x, ids, self._own)
        return _weighted(self._mlp(rows, scales, counts), places, weights, ids)

    def _dispatched(self, x: Tensor) -> Any:
        (weights, ids), peers = self._routed(x), self._peers.all
        group = peers.hcom, peers.size, peers.rank, self._mixture.experts
        rows, scales, sources, counts, received, *_ = torch_npu.npu_moe_distribute_dispatch_v2(
            x, ids, *group, quant_mode=2 * self._shard.is_int8
        )
        y = self._mlp(rows, scales, counts)
        return torch_npu.npu_moe_distribute_combine_v2(
            y, ids, sources, received, weights.float(), *group
        )

    def _exchanged(self, x: Tensor) -> Any:
        """Send the rows with all-to-alls, whose sizes the host must first read."""
        (weights, ids), peers = self._routed(x), self._peers.all
        rows, places, counts, scales = self._sorted(x, ids, range(self._mixture.experts))
        vary_peers(table := peers.all_gather(counts[None]), *ids.shape)
        on_host = table.cpu()
        sent, got = on_host[peers.rank].view(peers.size, -1), peers.share(on_host, 1)
        if self._shard.layout.fused and not self._shard.is_int8:
            group = peers.hcom, peers.size
            there, back = sent.flatten().tolist(), got.flatten().tolist()
            y = torch_npu.npu_alltoallv_gmm(rows, self._up[0], *group, there, back)[0]
            y = torch_npu.npu_swiglu(y)
            y = torch_npu.npu_gmm_alltoallv(y, self._down[0], *group, back, there)[0]
            return _weighted(y, places, weights, ids)
        there, back = sent.sum(1).tolist(), got.sum(1).tolist()
        rows, scales, order, counts = torch_npu.npu_moe_re_routing(
            peers.all_to_all(rows, there, back),
            peers.share(table, 1),
            per_token_scales=peers.all_to_all(scales, there, back) if self._shard.is_int8 else None,
            idx_type=1,
        )
        y = self._mlp(rows, scales, counts).index_select(0, order)
        return _weighted(peers.all_to_all(y, back, there), places, weights, ids)


def _weighted(rows: Tensor, places: Tensor, weights: Tensor, ids: Tensor) -> Any:
    """Add each token's rows."""
    return torch_npu.npu_moe_finalize_routing(rows, None, None, None, weights, places, ids, 2)
