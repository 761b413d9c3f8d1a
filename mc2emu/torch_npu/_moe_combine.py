"""The vendor's MoE combine, with and without an RMS norm."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mc2emu.formats._dtypes import Array
from mc2emu.formats._format import COMBINE_INT8
from mc2emu.machines._chips import A2, Chip
from mc2emu.machines._setting import candidate_machines, chosen_machines
from mc2emu.moe._kernels import MoeKernel
from mc2emu.moe._routing import ordinals_of
from mc2emu.torch_npu import _shapes
from mc2emu.torch_npu._moe_layer import OUR_NAMES, MoeLayer, vendor_names
from mc2emu.torch_npu._registration import registered
from mc2emu.torch_npu._rules import calling_on, either, rule
from mc2emu.torch_npu._tensors import Tensor, TensorArg, arg, as_torch, optional_args

_FORMATS = {0: None, 2: COMBINE_INT8, 3: "mxfp8_e5m2", 4: "mxfp8_e4m3"}
_RESERVED = "activation_scale", "weight_scale", "group_list"
# The tensors with a row for each token.
_BY_TOKEN = "ori_x", "shared_expert_x", "residual_x"
_CONSTANTS = "const_expert_alpha_1", "const_expert_alpha_2", "const_expert_v"


@registered(_shapes.combine)
def npu_moe_distribute_combine_v2(
    expand_x: Tensor,
    expert_ids: Tensor,
    assist_info_for_combine: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    tp_send_counts: Tensor | None = None,
    x_active_mask: Tensor | None = None,
    expand_scales: Tensor | None = None,
    shared_expert_x: Tensor | None = None,
    elastic_info: Tensor | None = None,
    ori_x: Tensor | None = None,
    const_expert_alpha_1: Tensor | None = None,
    const_expert_alpha_2: Tensor | None = None,
    const_expert_v: Tensor | None = None,
    performance_info: Tensor | None = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0,
    global_bs: int = 0,
    comm_quant_mode: int = 0,
    comm_alg: str = "",
    zero_expert_num: int = 0,
    copy_expert_num: int = 0,
    const_expert_num: int = 0,
) -> Tensor:
    """Send each row of expand_x back to its token's rank, and sum each token's weighted rows.

    The index tables need not come from dispatch; they are checked against all ranks' expert ids.
    The hierarchy takes its weights from `expand_scales`. An inactive token's row holds NaN, as the
    device does not write it. With a 2-D mask on Atlas A2 it holds zeros.
    """
    [y] = _combine(2, "moe_combine", locals())
    return as_torch(y)


@registered(_shapes.combine)
def npu_moe_distribute_combine(
    expand_x: Tensor,
    expert_ids: Tensor,
    expand_idx: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    tp_send_counts: Tensor | None = None,
    x_active_mask: Tensor | None = None,
    activation_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    group_list: Tensor | None = None,
    expand_scales: Tensor | None = None,
    shared_expert_x: Tensor | None = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0,
    global_bs: int = 0,
    out_dtype: int = 0,
    comm_quant_mode: int = 0,
    group_list_type: int = 0,
) -> Tensor:
    """Version 1 of combine. Its `expand_idx` holds this rank's (tokens, top_k) ordinals."""
    [y] = _combine(1, "moe_combine", locals())
    return as_torch(y)


@registered(_shapes.combine_add_rms_norm)
def npu_moe_distribute_combine_add_rms_norm(
    expand_x: Tensor,
    expert_ids: Tensor,
    expand_idx: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    residual_x: Tensor,
    gamma: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    tp_send_counts: Tensor | None = None,
    x_active_mask: Tensor | None = None,
    activation_scale: Tensor | None = None,
    weight_scale: Tensor | None = None,
    group_list: Tensor | None = None,
    expand_scales: Tensor | None = None,
    shared_expert_x: Tensor | None = None,
    elastic_info: Tensor | None = None,
    ori_x: Tensor | None = None,
    const_expert_alpha_1: Tensor | None = None,
    const_expert_alpha_2: Tensor | None = None,
    const_expert_v: Tensor | None = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    tp_rank_id: int = 0,
    expert_shard_type: int = 0,
    shared_expert_num: int = 1,
    shared_expert_rank_num: int = 0,
    global_bs: int = 0,
    out_dtype: int = 0,
    comm_quant_mode: int = 0,
    group_list_type: int = 0,
    comm_alg: str = "",
    norm_eps: float = 1e-6,
    zero_expert_num: int = 0,
    copy_expert_num: int = 0,
    const_expert_num: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return (x * rstd * gamma, rstd, x), where x is version 2's combine plus `residual_x`.

    rstd is (tokens, 1, 1). `residual_x` and the other two results are (tokens, 1, hidden).
    """
    op = "moe_combine_add_rms_norm"
    x, y, rstd = _combine(2, op, locals())
    return as_torch(y[:, None]), as_torch(rstd[:, None]), as_torch(x[:, None])


def _combine(version: int, op: str, arguments: Mapping[str, Any]) -> list[Array]:
    with (
        calling_on(arguments["group_ep"], arguments["ep_world_size"]) as group,
        vendor_names(expand_x="x"),
    ):
        layer, x = MoeLayer(group, version, arguments), arg(arguments["expand_x"], "expand_x")
        options = _options(layer, x, arguments)
        name = "expand_idx" if "expand_idx" in arguments else "assist_info_for_combine"
        info, row_weights = arg(arguments[name], name), arguments["expand_scales"]
        info.expect_kind("int32")

        def own_options(kernel: MoeKernel) -> dict[str, Any]:
            if not kernel.server_ranks:
                return options | _row_order(layer, kernel, info, int(options["counts"].sum()))
            if row_weights is None:
                raise ValueError("the hierarchy needs expand_scales, as dispatch returns them")
            return options | {"row_weights": arg(row_weights, "expand_scales").array}

        def own_rules(chip: Chip, kernel: MoeKernel) -> Iterator[str]:
            if options["weights"] is None and not kernel.drops_weights:
                yield "expert_scales may not be empty"
            if chip is A2:  # its host code checks no lengths
                return
            rows, pairs = layer.capacity, layer.ids.size
            # Version 1 multiplies the rows that it needs by tp_world_size, even by 0.
            if x.shape[0] < rows and (version == 2 or arguments["tp_world_size"]):
                yield f"expand_x must have at least {rows} rows, got {x.shape[0]}"
            if version == 1 and info.shape != (pairs,):
                yield f"expand_idx must have shape ({pairs},), got {info.shape}"
            lengths = {name: pairs if kernel.by_ordinals else 128 * rows, "ep_send_counts": 0}
            if kernel.server_ranks and row_weights is not None:
                lengths["expand_scales"] = rows
            for table, least in lengths.items():
                if len(shape := tuple(arguments[table].shape)) != 1 or shape[0] < least:
                    length = f", with at least {least} entries" if least else ""
                    yield f"{table} must be 1-D{length}; got {shape}"

        outcome = layer.run(op, own_options, own_rules)
        results = [*outcome.result] if isinstance(outcome.result, tuple) else [outcome.result]
        if (mask := layer.mask) is not None and not (outcome.chip is A2 and mask.ndim == 2):
            for result in results:
                result[~(mask if mask.ndim == 1 else mask.any(axis=1))] = np.nan
        return results


def _options(layer: MoeLayer, x: TensorArg, arguments: Mapping[str, Any]) -> dict[str, Any]:
    for name in _RESERVED:
        rule(arguments.get(name) is None, f"{name} is reserved, and must be None")
    for name in "out_dtype", "group_list_type":
        rule(not arguments.get(name), f"{name} is reserved, and must be 0")
    either(arguments["comm_quant_mode"], "comm_quant_mode", *_FORMATS)
    if len(x.shape) != 2:
        raise ValueError(f"expand_x must be (rows, hidden), got {x.shape}")
    weights, sums = (arg(arguments[name], name) for name in ("expert_scales", "ep_send_counts"))
    weights.expect_kind("float32")
    if weights.array.size:
        weights.expect_shape(layer.ids.shape)
    sums.expect_kind("int32")
    if sums.array.size < (cells := layer.experts.local_on(layer.rank) * layer.group.size):
        raise ValueError(f"ep_send_counts must have {cells} entries, got {sums.array.size}")
    options = {
        "x": x.array,
        "weights": weights.array if weights.array.size else None,
        "counts": np.diff(sums.array.ravel()[:cells], prepend=0),
        "comm_format": _FORMATS[arguments["comm_quant_mode"]],
    }
    shape = layer.tokens, x.shape[1]
    for name, tensor in optional_args(**{name: arguments.get(name) for name in _BY_TOKEN}).items():
        tensor.expect_kind(x.kind, why="like expand_x")
        if tensor.shape[-1:] != shape[1:] or tensor.array.size != shape[0] * shape[1]:
            raise ValueError(f"{name} must hold {shape[0]} rows of {shape[1]}, got {tensor.shape}")
        axes = len(tensor.shape)
        rule(
            axes == 2 or (axes == 3 and name != "ori_x"), f"{name} must be 2-D, got {tensor.shape}"
        )
        options[OUR_NAMES[name]] = tensor.array.reshape(shape)
    constants = optional_args(**{name: arguments.get(name) for name in _CONSTANTS})
    if count := arguments.get("const_expert_num", 0):
        needed = len(constants) == len(_CONSTANTS) and "original" in options
        rule(needed, f"const_expert_num needs ori_x, {', '.join(_CONSTANTS)}")
    for tensor in constants.values():
        tensor.expect_kind(x.kind, why="like expand_x")
        tensor.expect_shape((count, shape[1]))
    rule(layer.version > 1 or "shared_output" not in options, "shared_expert_x needs version 2")
    if "gamma" in arguments:
        arg(arguments["residual_x"], "residual_x").expect_shape((shape[0], 1, shape[1]))
        (gamma := arg(arguments["gamma"], "gamma")).expect_kind(x.kind, why="like expand_x")
        options |= {"gamma": gamma.array, "epsilon": arguments["norm_eps"]}
    return options


def _row_order(layer: MoeLayer, kernel: MoeKernel, info: TensorArg, rows: int) -> dict[str, Array]:
    """Read the assist_info: this rank's ordinals, or the sources of its rows."""
    table, pairs = info.array.ravel(), layer.ids.size
    by_ordinals = kernel.by_ordinals
    is_known = len(candidate_machines(layer.group.machine)) == 1 and chosen_machines()
    if layer.version > 1 and not is_known:
        # The dispatch may have run as another machine, so infer the layout from the table.
        sent = np.where(layer.ids < layer.experts.experts, layer.ids, -1)
        if layer.mask is not None and layer.mask.shape == layer.ids.shape[: layer.mask.ndim]:
            sent[~layer.mask.astype(bool)] = -1
        ordinals = ordinals_of(sent).ravel()
        by_ordinals = len(table) == pairs or np.array_equal(table[:pairs], ordinals)
    if len(table) < (length := pairs if by_ordinals else 3 * rows):
        raise ValueError(f"{info.name} must have at least {length} entries, got {len(table)}")
    return (
        {"ordinals": table[:pairs]} if by_ordinals else {"sources": table[:length].reshape(-1, 3)}
    )
