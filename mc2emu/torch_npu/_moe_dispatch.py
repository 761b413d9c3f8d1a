"""The vendor's MoE dispatch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np

from mc2emu.formats._dtypes import FLOAT32, Array
from mc2emu.formats._format import Format
from mc2emu.formats._layout import paired_scales
from mc2emu.formats._tensor import QuantizedTensor
from mc2emu.machines._chips import A2, A3, Chip
from mc2emu.moe._dispatch import Dispatched
from mc2emu.moe._kernels import MoeKernel
from mc2emu.moe._tokens import TokenCall
from mc2emu.npu._block_quant import encoded
from mc2emu.torch_npu import _shapes
from mc2emu.torch_npu._clock import job
from mc2emu.torch_npu._dry import SkippedError
from mc2emu.torch_npu._kinds import E8M0, FP4, FP8, HALVES, DTypeCode, kind_of
from mc2emu.torch_npu._moe_layer import MoeLayer, MoeOutcome, vendor_names
from mc2emu.torch_npu._registration import registered
from mc2emu.torch_npu._rules import calling_on, either, rule
from mc2emu.torch_npu._tensors import Tensor, TensorArg, arg, as_torch, optional_args, padded

# The element types that expand_x may have under each quant_mode that quantizes.
_KINDS = {1: ("int8", "hifloat8"), 2: ("int8", *FP8), 3: FP8, 4: (*FP8, *FP4), 5: FP8}
_UNEMULATED_MODES = 1, 5
# The types of already quantized tokens, and of their scales.
_SCALES_OF = {
    **dict.fromkeys(FP8, ("float32", E8M0, "uint8")),
    **dict.fromkeys(FP4, (E8M0, "uint8")),
    **dict.fromkeys(("hifloat8", "int32"), ("float32",)),
}


@registered(_shapes.dispatch)
def npu_moe_distribute_dispatch_v2(
    x: Tensor,
    expert_ids: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    scales: Tensor | None = None,
    x_active_mask: Tensor | None = None,
    expert_scales: Tensor | None = None,
    elastic_info: Tensor | None = None,
    performance_info: Tensor | None = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0,
    quant_mode: int = 0,
    global_bs: int = 0,
    expert_token_nums_type: int = 1,
    comm_alg: str = "",
    zero_expert_num: int = 0,
    copy_expert_num: int = 0,
    const_expert_num: int = 0,
    y_dtype: DTypeCode | None = None,
    x_dtype: DTypeCode | None = None,
    scales_dtype: DTypeCode | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Send each token to its experts.

    Return expand_x, dynamic_scales, assist_info_for_combine, expert_token_nums, ep_recv_counts,
    tp_recv_counts and expand_scales. Elements that the device never writes hold NaN. If the type
    has no NaN, they hold -1 in an index table and 0 in a token's row. e8m0 scales are uint8.

    On Atlas A2 and under "ccu", assist_info_for_combine holds ordinals: for each of this rank's
    (token, slot) pairs, how many earlier pairs chose the same expert. Otherwise it holds each
    received row's (rank, token, slot) [NPU]. The ordinals under "ccu" are our choice: the device
    counts by rank there. Under "any" and "relaxed", combine accepts either layout.

    The hierarchy has servers of 8 ranks on Atlas A2, and 16 on A3. On up to 8 ranks, Atlas A2 runs
    a full mesh whatever `comm_alg` says. Otherwise, with no `comm_alg`, it takes the hierarchy only
    with HCCL_INTRA_PCIE_ENABLE=1 and HCCL_INTRA_ROCE_ENABLE=0. The 950's `comm_alg` is empty or
    "ccu", and only its dispatch takes "fullmesh_v1" and "fullmesh_v2" [NPU].
    """
    return _dispatch(2, locals())


@registered(_shapes.dispatch)
def npu_moe_distribute_dispatch(
    x: Tensor,
    expert_ids: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    scales: Tensor | None = None,
    x_active_mask: Tensor | None = None,
    expert_scales: Tensor | None = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0,
    quant_mode: int = 0,
    global_bs: int = 0,
    expert_token_nums_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Version 1 of dispatch. Its third result is always the (tokens, top_k) ordinals.

    It takes at most 512 experts, and has limits of its own [NPU]. Atlas A2 takes multiples of 8
    ranks up to 256, a hidden size in multiples of 32 up to 7,168, top-16, and on a full mesh 24
    experts a rank. Atlas A3 takes 8, 16, 32, 64, 128, 144, 256 or 288 ranks, a hidden size of 7,168
    and top-8; no mask, one shared expert, and shared ranks that divide the ranks. The 950 is like
    Atlas A3, and also takes 2 or 4 ranks.
    """
    return _dispatch(1, locals())


def _dispatch(
    version: int, arguments: Mapping[str, Any]
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    with (
        calling_on(arguments["group_ep"], arguments["ep_world_size"]) as group,
        vendor_names(),
    ):
        layer = MoeLayer(group, version, arguments)
        either(arguments["expert_token_nums_type"], "expert_token_nums_type", 0, 1)
        x = arg(arguments["x"], "x", arguments.get("x_dtype"))
        if len(x.shape) != 2:
            raise ValueError(f"x must be (tokens, hidden), got {x.shape}")
        options, kind = _payload(x, arguments)
        if (mode := arguments["quant_mode"]) in _UNEMULATED_MODES:
            layer.unemulated.append(f"quant_mode {mode}")
        if weights := optional_args(expert_scales=arguments["expert_scales"]).get("expert_scales"):
            weights.expect_kind("float32")
            weights.expect_shape(layer.ids.shape)
            options["weights"] = weights.array

        def own_rules(chip: Chip, kernel: MoeKernel) -> Iterator[str]:
            if kernel.server_ranks and not weights:
                yield "the hierarchy needs expert_scales"
            if mode in _UNEMULATED_MODES and not (chip.has_mx and version == 2):
                yield f"quant_mode must be 0 or 2, got {mode}"

        hidden = x.shape[1] * (2 if x.kind in FP4 else 1)
        try:
            outcome = layer.run("moe_dispatch", lambda _: options, own_rules, hidden)
        except SkippedError as skipped:  # a dry run times the experts' matmuls by their rows
            own = cast(TokenCall, skipped.call).typical_counts(layer.rank, job().skew)
            skipped.values = {3: own if arguments["expert_token_nums_type"] else own.cumsum()}
            raise
        got: Dispatched = outcome.result
        rows, per_expert = layer.capacity, got.counts.sum(axis=1, dtype=np.int64)
        data, scales = _planes(got, rows, kind)
        counts = got.counts.cumsum(dtype=np.int32)
        # The hierarchy stores its own tables after the counts. Version 1 always has room for them.
        has_tables = weights is not None and (version == 1 or outcome.chip in (A2, A3))
        tables = has_tables * 2 * layer.global_bs * layer.top_k * (group.size // 8)
        return (
            as_torch(data).view(arguments["x"].dtype) if kind == x.kind else as_torch(data),
            as_torch(scales),
            as_torch(_assist_info(layer, outcome)),
            as_torch(per_expert if arguments["expert_token_nums_type"] else per_expert.cumsum()),
            as_torch(padded(counts, len(counts) + tables)),
            as_torch(padded(counts[:0], arguments["tp_world_size"])),
            as_torch(padded(np.empty(0, FLOAT32) if got.weights is None else got.weights, rows)),
        )


def _payload(x: TensorArg, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """Return the options that describe the payload, and the element type of expand_x."""
    mode, code = arguments["quant_mode"], arguments.get("y_dtype")
    either(mode, "quant_mode", 0, *_KINDS)
    kind = kind_of(code, "y_dtype") if code is not None else "int8" if mode else x.kind
    scales = None
    if arguments["scales"] is not None:
        scales = arg(arguments["scales"], "scales", arguments.get("scales_dtype"))
    if mode == 0:
        return _unchanged(x, scales, kind, arguments.get("comm_alg")), kind
    x.expect_kind(*HALVES, why=f"under quant_mode {mode}")
    either(kind, f"y_dtype under quant_mode {mode}", *_KINDS[mode])
    rule(scales or mode != 1, "quant_mode 1 needs scales")
    if scales:
        rule(mode < 4, f"quant_mode {mode} takes no scales")
        scales.expect_kind("float32")
        shared = arguments["shared_expert_num"] * bool(arguments["shared_expert_rank_num"])
        shapes = [(shared + arguments["moe_expert_num"], x.shape[1]), x.shape[1:], (1,)]
        scales.expect_shape(*shapes[:1] if mode > 1 else shapes if kind == "int8" else shapes[2:])
    if mode in _UNEMULATED_MODES:
        return {"x": x.array}, kind
    format = Format(kind, "e8m0", 32) if mode == 4 else Format(kind, "float32", 128)
    name = f"token_{format.element}" if mode == 2 else format
    return {"x": x.array, "comm_format": name, "smooth_scales": scales and scales.array}, kind


def _unchanged(
    x: TensorArg, scales: TensorArg | None, kind: str, comm_alg: str | None
) -> dict[str, Any]:
    """Return the options for quant_mode 0. Already quantized tokens are sent with their scales."""
    if x.kind in (*HALVES, "float32") and scales:
        raise ValueError(f"scales must be None for {x.kind} tokens under quant_mode 0")
    if x.kind in HALVES and kind == "hifloat8" and comm_alg != "ccu":
        return {"x": encoded(x.array.astype(FLOAT32), "hif8")}
    either(kind, "y_dtype under quant_mode 0", x.kind)
    x.expect_kind(*HALVES, *_SCALES_OF)
    rule(scales or x.kind in HALVES, f"{x.kind} tokens need their scales under quant_mode 0")
    if not scales:
        return {"x": x.array}
    scales.expect_kind(*_SCALES_OF.get(x.kind, ()), why=f"with {x.kind} tokens")
    axes = 1 if x.kind == "int32" else 2
    rule(
        len(scales.shape) == axes and scales.shape[1:] <= x.shape[1:],
        f"scales must be {axes}-D, and no wider than x; got {scales.shape}",
    )
    return {"x": x.array, "scales": scales.array.view(scales.held_in)}


def _planes(got: Dispatched, rows: int, kind: str) -> tuple[Array, Array]:
    """Return expand_x and dynamic_scales. e8m0 scales are uint8, as from the MX quantizer."""
    if not isinstance(got.x, QuantizedTensor):
        scales = np.empty(0, FLOAT32) if got.scales is None else got.scales
        return padded(got.x, rows, kind), padded(scales, rows, E8M0)
    if (scales := got.x.scales).itemsize == 1:
        pairs = paired_scales(scales).view(np.uint8)
        scales = pairs.reshape(len(pairs), 2 * pairs.shape[1])
    return padded(got.x.data, rows, kind), padded(scales, rows, E8M0)


def _assist_info(layer: MoeLayer, outcome: MoeOutcome) -> Array:
    ordinals, sources = outcome.result.ordinals.ravel(), outcome.result.sources.ravel()
    own = ordinals if outcome.kernel.by_ordinals else sources
    length = len(ordinals) if layer.version == 1 else max(len(ordinals), 128 * layer.capacity)
    return padded(own[:0] if outcome.kernel.server_ranks and outcome.chip is A2 else own, length)
