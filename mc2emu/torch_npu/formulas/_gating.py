"""The choice of each token's experts, and the activation between an expert's two matmuls."""

from __future__ import annotations

import torch

from mc2emu.torch_npu._clock import job
from mc2emu.torch_npu._costs import Kernel, Operand, vector_pass
from mc2emu.torch_npu._kinds import DTypeCode, kind_of
from mc2emu.torch_npu._registration import Args, by_autograd, registered
from mc2emu.torch_npu._rules import either, not_emulated
from mc2emu.torch_npu._tensors import Tensor
from mc2emu.torch_npu.formulas._common import (
    FLOATS,
    HALVES,
    as_int8,
    expect,
    expect_shape,
    int8_rows,
    only_first,
    segment_of,
    wide,
)


@registered(backward=by_autograd)
def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    input_ids: Tensor | None = None,
    tid2eid: Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weights and numbers of each token's best k experts, and all experts' scores.

    A score is a softmax, or a sigmoid under `norm_type` 1. `bias` affects only the choice, which is
    within the best `k_group` groups. Sigmoids are normalized to add up to 1, as is either under
    `renorm`. Of equal scores the first wins.
    """
    not_emulated(input_ids=input_ids, tid2eid=tid2eid)
    for name, mode in (
        ("group_select_mode", group_select_mode),
        ("norm_type", norm_type),
        ("renorm", renorm),
    ):
        either(mode, name, 0, 1)
    expect(*FLOATS, axes=2, x=x)
    expect(x.dtype, bias=bias)
    expect_shape(x.shape[1:], bias=bias)
    experts = x.shape[1]
    if not 0 < k_group <= group_count or experts % group_count:
        raise ValueError(
            f"group_count must divide {experts} experts and be at least k_group, {k_group}; got "
            f"{group_count}"
        )
    if not 0 < k <= (most := experts // group_count * k_group):
        raise ValueError(f"k must be 1 to {most}, the experts of the chosen groups; got {k}")
    scores = wide(x).sigmoid() if norm_type else wide(x).softmax(-1)
    ranked = (scores if bias is None else scores + bias).detach().unflatten(1, (group_count, -1))
    if k_group < group_count:
        best = _best(ranked.topk(2 if group_select_mode else 1).values.sum(-1), k_group)
        left_out = ranked.new_ones(ranked.shape[:2], dtype=torch.bool).scatter_(1, best, False)
        ranked = ranked.masked_fill(left_out[..., None], -torch.inf)
    weights = scores.gather(1, chosen := _best(ranked.flatten(1), k))
    if norm_type or renorm:
        weights = weights / (weights.sum(-1, keepdim=True) + eps)
    return (weights * routed_scaling_factor).to(x.dtype), chosen.int(), scores.float()


def _activation_cost(args: Args, results: tuple[Tensor, Tensor]) -> Kernel:
    """It leaves out the rows after the last group."""
    x, *made = map(Operand.of, (args.x, *results))
    if (
        args.group_index is not None
        and x.shape[2:] == ()
        and (rows := sum(args.group_index.tolist()))
    ):
        x, *made = (each.first(rows) for each in (x, *made))
    return vector_pass("dequant_swiglu_quant", [x], made)


@registered(cost=_activation_cost)
def npu_dequant_swiglu_quant(
    x: Tensor,
    *,
    weight_scale: Tensor | None = None,
    activation_scale: Tensor | None = None,
    bias: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    group_index: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    dst_type: DTypeCode | None = None,
    round_mode: int | None = None,
    activate_dim: int | None = None,
    swiglu_mode: int = 0,
    clamp_limit: float = 7.0,
    glu_alpha: float = 1.702,
    glu_bias: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Scale a matmul's result, apply SwiGLU, and return it as int8, with a scale for each row.

    `group_index` counts each expert's rows, and the scales then have a row for each. `quant_scale`
    is a factor before dynamic quantization (`quant_mode` 1), and else the divisor.
    """
    not_emulated(
        dst_type=None if dst_type is None or kind_of(dst_type, "dst_type") == "int8" else dst_type,
        round_mode=round_mode or None,
        activate_dim=None if activate_dim in (None, -1, x.dim() - 1) else activate_dim,
    )
    either(quant_mode, "quant_mode", 0, 1)
    either(swiglu_mode, "swiglu_mode", 0, 1, 2)
    expect(torch.int32, *HALVES, x=x)
    expect(torch.int64, axes=1, group_index=group_index)
    if x.dim() < 2 or x.shape[-1] % 2:
        raise ValueError(f"x must have rows of even length, got shape {tuple(x.shape)}")
    rows = x.flatten(0, -2)
    groups = None if group_index is None else segment_of(group_index, len(rows))

    def by_row(table: Tensor) -> Tensor:
        if groups is None or group_index is None:
            return table.reshape(1, -1)
        return table.reshape(len(group_index), -1)[groups]

    is_early = bias is not None and not bias.is_floating_point()
    y = wide(rows + by_row(bias) if bias is not None and is_early else rows)
    y = y if weight_scale is None else y * by_row(weight_scale)
    y = y if activation_scale is None else y * activation_scale.reshape(-1, 1)
    y = y if bias is None or is_early else y + by_row(bias)
    gate, linear = y.chunk(2, -1)[:: 1 if activate_left else -1]
    if swiglu_mode:
        gate, linear = (y[:, ::2], y[:, 1::2]) if swiglu_mode == 1 else (gate, linear)
        gate, linear = gate.clamp(max=clamp_limit), linear.clamp(-clamp_limit, clamp_limit)
        y = gate * (glu_alpha * gate).sigmoid() * (linear + glu_bias)
    else:
        y = gate * gate.sigmoid() * linear
    if quant_mode:
        codes, scales = int8_rows(y if quant_scale is None else y * by_row(quant_scale))
    else:
        y = y if quant_scale is None else y / by_row(quant_scale)
        codes = as_int8(y if quant_offset is None else y + by_row(quant_offset))
        scales = y.new_full((len(y),), torch.nan)
    if group_index is not None:
        codes, scales = (only_first(each, group_index.sum()) for each in (codes, scales))
    return codes.view(*x.shape[:-1], x.shape[-1] // 2), scales.view(x.shape[:-1])


def _best(scores: Tensor, count: int) -> Tensor:
    if job().dry_ranks:  # which gives torch's own choice the job's routing
        return scores.topk(count).indices
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :count]
