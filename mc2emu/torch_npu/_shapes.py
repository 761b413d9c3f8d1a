"""The results of the functions whose kernels compute in NumPy, from the arguments' shapes."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from mc2emu.formats._layout import ceil_div, round_up
from mc2emu.machines._chips import A2, A3, chip_of
from mc2emu.machines._setting import usual_machine
from mc2emu.torch_npu._kinds import AS_BYTES, FP4, HALVES, WORDS, DTypeCode, kind_of
from mc2emu.torch_npu._registration import Args
from mc2emu.torch_npu._tensors import Tensor

Results = tuple[Tensor | None, ...]


def quant_all_reduce(args: Args) -> Tensor:
    width = args.x.shape[-1] * _in_a_byte(args.x, args.x_dtype)
    return _new(args.x, [*args.x.shape[:-1], width], args.output_dtype, torch.bfloat16)


def quant_reduce_scatter(args: Args) -> Tensor:
    whole = quant_all_reduce(args).flatten(0, -2)
    return whole.new_empty(len(whole) // args.world_size, whole.shape[1])


def mm_all_reduce(args: Args) -> Tensor:
    kind, scale = element_kind(args.x1, args.x1_dtype), args.dequant_scale
    usual = torch.float16 if kind == "int8" else torch.bfloat16
    if kind == "int8" and scale is not None and scale.dtype == torch.bfloat16:
        usual = torch.bfloat16
    shape = [*args.x1.shape[:-1], _columns(args.x2, args.x2_dtype)]
    return args.x1.new_empty(shape) if kind in HALVES else _new(args.x1, shape, args.y_dtype, usual)


def mm_all_reduce_add_rms_norm(args: Args) -> Results:
    return _new(args.residual, args.residual.shape), _new(args.residual, args.residual.shape)


def all_gather_mm(args: Args) -> Results:
    rows = len(args.self) * args.world_size
    gathered = _new(args.self, [rows, args.self.shape[1]] if args.gather_output else [0])
    return _product(args, rows), gathered


def mm_reduce_scatter(args: Args) -> Tensor:
    return _product(args, len(args.self) // args.world_size)


def matmul_all_to_all(args: Args) -> Tensor:
    return _new(args.x1, [len(args.x1) * args.world_size, args.x2.shape[1] // args.world_size])


def all_to_all_matmul(args: Args) -> Results:
    rows, (k, n) = len(args.x1) // args.world_size, args.x2.shape
    return _new(args.x1, [rows, n]), _new(args.x1, [rows, k]) if args.all2all_out_flag else None


def gmm_alltoallv(args: Args) -> Results:
    n = args.gmm_weight.shape[1 if args.trans_gmm_weight else 2]
    y = _new(args.gmm_x, [sum(map(int, args.recv_counts)), n])
    if args.mm_x is None:
        return y, None
    return y, _new(args.mm_x, [len(args.mm_x), args.mm_weight.shape[not args.trans_mm_weight]])


def alltoallv_gmm(args: Args) -> Results:
    shape = sum(map(int, args.recv_counts)), args.gmm_x.shape[1]
    return *gmm_alltoallv(args), _new(args.gmm_x, shape) if args.permute_out_flag else None


def dispatch_rows(args: Args, is_first_version: bool) -> int:
    """Count the most rows that a rank could receive."""
    (tokens, top_k), ranks = args.expert_ids.shape, args.ep_world_size
    tokens, holders = args.global_bs or tokens * ranks, args.shared_expert_rank_num
    if args.ep_rank_id >= holders:
        return int(tokens * min(_local_experts(args), top_k))
    if is_first_version:
        return int(tokens // holders)
    return ceil_div(tokens, ranks) * ceil_div(ranks, holders // args.shared_expert_num)


def dispatch(args: Args) -> Results:
    x, ranks, is_first = args.x, args.ep_world_size, not hasattr(args, "y_dtype")
    rows, local, mode = dispatch_rows(args, is_first), _local_experts(args), args.quant_mode
    code = None if is_first else args.y_dtype
    kind = kind_of(code, "y_dtype") if code is not None else "int8" if mode else None
    is_same = kind in (None, element_kind(x, None if is_first else args.x_dtype))
    width = x.shape[1] // (2 if kind in FP4 and not is_same else 1)
    data = x.new_empty(rows, width, dtype=x.dtype if is_same else _dtype(kind))
    scales = x.new_empty(rows, dtype=torch.float32)
    if mode == 3:
        scales = scales.new_empty(rows, ceil_div(x.shape[1], 128))
    elif mode == 4:
        scales = x.new_empty(rows, round_up(ceil_div(x.shape[1], 32), 2), dtype=torch.uint8)
    elif not mode and args.scales is not None:
        scales = args.scales.new_empty(rows, *args.scales.shape[1:])
    pairs, weighs = args.expert_ids.numel(), args.expert_scales is not None
    has_tables = weighs and (is_first or chip_of(usual_machine()) in (A2, A3))
    slots = (args.global_bs or len(x) * ranks) * args.expert_ids.shape[1]
    return (
        data,
        scales,
        _new(x, [pairs if is_first else max(pairs, 128 * rows)], torch.int32),
        _new(x, [local], torch.int64),
        _new(x, [local * ranks + has_tables * 2 * slots * (ranks // 8)], torch.int32),
        _new(x, [args.tp_world_size], torch.int32),
        _new(x, [rows], torch.float32),
    )


def combine(args: Args) -> Tensor:
    return _new(args.expand_x, [len(args.expert_ids), args.expand_x.shape[1]])


def combine_add_rms_norm(args: Args) -> Results:
    x = args.residual_x
    return _new(x, x.shape), _new(x, [len(x), 1, 1], torch.float32), _new(x, x.shape)


def grouped_matmul(args: Args) -> list[Tensor]:
    x, groups = args.x[0], [len(args.group_list)] * (args.group_type == 2)
    return [_new(x, [*groups, len(x), args.weight[0].shape[-1]], args.output_dtype)]


def init_routing(args: Args) -> Results:
    tokens, top_k = args.expert_idx.shape
    rows = _new(args.x, [min(args.active_num, tokens) * top_k, args.x.shape[1]])
    return rows, _new(args.row_idx, [tokens * top_k]), _new(args.expert_idx, [tokens * top_k])


def quant_matmul(args: Args) -> Tensor:
    shape = [*args.x1.shape[:-1], _columns(args.x2, args.x2_dtype)]
    return _new(args.x1, shape, args.output_dtype, torch.int8)


def trans_quant_param(args: Args) -> Tensor:
    shapes = (x.shape for x in (args.scale, args.offset) if x is not None)
    return _new(args.scale, torch.broadcast_shapes(*shapes), torch.int64)


def dynamic_quant(args: Args) -> Results:
    x = args.input
    return _new(x, x.shape, torch.int8), _new(x, x.shape[:-1], torch.float32)


def dynamic_mx_quant(args: Args) -> Results:
    x, scales = args.input, [*args.input.shape, 2]
    scales[args.axis % x.dim()] = ceil_div(x.shape[args.axis], 2 * args.block_size)
    width = ceil_div(x.shape[-1], 2 if kind_of(args.dst_type, "dst_type") in FP4 else 1)
    return _new(x, [*x.shape[:-1], width], args.dst_type), _new(x, scales, torch.uint8)


def dynamic_block_quant(args: Args) -> Results:
    *leading, rows, columns = args.x.shape
    blocks = ceil_div(rows, args.row_block_size), ceil_div(columns, args.col_block_size)
    return _new(args.x, args.x.shape, args.dst_type), _new(
        args.x, [*leading, *blocks], torch.float32
    )


def swiglu(args: Args) -> Tensor:
    return _new(args.self, args.self.chunk(2, args.dim)[0].shape)


def _product(args: Args, rows: int) -> Tensor:
    """The result of the gather's or the scatter's matmul."""
    x, scale, code = args.self, args.x2_scale, getattr(args, "output_dtype", None)
    shape = rows, _columns(args.x2, getattr(args, "x2_dtype", None))
    if element_kind(x, getattr(args, "x1_dtype", None)) in HALVES:
        return _new(x, shape)
    if x.dtype == torch.int8 and scale is not None and element_kind(scale, None) in WORDS:
        return _new(x, shape, torch.float16)
    return _new(x, shape, getattr(args, "y_dtype", code), torch.bfloat16)


def _local_experts(args: Args) -> int:
    holders = args.shared_expert_rank_num
    return 1 if args.ep_rank_id < holders else args.moe_expert_num // (args.ep_world_size - holders)


def _columns(weights: Tensor, code: DTypeCode | None) -> int:
    return int(weights.shape[1]) * _in_a_byte(weights, code)


def _in_a_byte(x: Tensor, code: DTypeCode | None) -> int:
    """Count the elements of the last axis in a byte. 4-bit ones pack along the contiguous axis."""
    return 2 if element_kind(x, code) in ("int4", *FP4) and x.stride(-1) == 1 else 1


def element_kind(x: Tensor, code: DTypeCode | None) -> str:
    """Name the type of a tensor's elements: its `code`, or else its dtype."""
    return kind_of(x.dtype if code is None else code, "a dtype")


def _dtype(kind: str | None) -> torch.dtype:
    return torch.uint8 if kind in AS_BYTES else getattr(torch, str(kind))


def _new(
    like: Tensor,
    shape: Sequence[int],
    code: DTypeCode | None = None,
    usual: DTypeCode | None = None,
) -> Tensor:
    return like.new_empty(shape, dtype=_dtype(element_kind(like, usual if code is None else code)))
