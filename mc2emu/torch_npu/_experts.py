"""The other functions that an expert-parallel layer calls, in the forms that frameworks use."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from mc2emu._arguments import whole_number
from mc2emu.formats._dtypes import Array, plain_dtype
from mc2emu.npu._matmul import Matmul
from mc2emu.runtime._agreement import Signature, agree
from mc2emu.runtime._communicator import links_of
from mc2emu.torch_npu import _clock, _shapes
from mc2emu.torch_npu._costs import Kernel, Operand, by_groups
from mc2emu.torch_npu._kinds import E8M0, FP8, HALVES, DTypeCode, kind_of
from mc2emu.torch_npu._operands import SMALL_FLOATS, scaled_floats
from mc2emu.torch_npu._registration import Args, registered
from mc2emu.torch_npu._rules import (
    NotEmulatedError,
    calling_on,
    either,
    not_emulated,
    require_feature,
)
from mc2emu.torch_npu._tensors import Tensor, TensorArg, arg, as_torch, padded

_FLOATS = *HALVES, "float32"
_OUR_NAMES = {"bias": "bias", "scale": "dequant_scale", "per_token_scale": "pertoken_scale"}


def _grouped_cost(args: Args, results: Sequence[Tensor]) -> Kernel:
    sizes = np.array(x.tolist() if isinstance(x := args.group_list, torch.Tensor) else x)
    is_counts = args.group_list_type == 1 and isinstance(x, torch.Tensor)
    a, b, y = (Operand.of(each[0]) for each in (args.x, args.weight, results))
    return by_groups(a, b, (sizes if is_counts else np.diff(sizes, prepend=0)).tolist(), y.kind)


@registered(_shapes.grouped_matmul, cost=_grouped_cost)
def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Sequence[Tensor] | None = None,
    scale: Sequence[Tensor] | None = None,
    offset: Sequence[Tensor] | None = None,
    antiquant_scale: Sequence[Tensor] | None = None,
    antiquant_offset: Sequence[Tensor] | None = None,
    per_token_scale: Sequence[Tensor] | None = None,
    group_list: Tensor | None = None,
    activation_input: Sequence[Tensor] | None = None,
    activation_quant_scale: Sequence[Tensor] | None = None,
    activation_quant_offset: Sequence[Tensor] | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    tuning_config: Sequence[int] | None = None,
    output_dtype: DTypeCode | None = None,
    x_dtype: DTypeCode | None = None,
    weight_dtype: DTypeCode | None = None,
    scale_dtype: DTypeCode | None = None,
    per_token_scale_dtype: DTypeCode | None = None,
) -> list[Tensor]:
    """Multiply consecutive groups of the rows of x[0] by consecutive experts of weight[0].

    `group_list` has cumulative sums, or counts if `group_list_type` is 1. Rows after the last group
    hold NaN, as the device does not write them. With `group_type` 2 the groups divide the k axis,
    and each gives its own product. Only lists of one tensor are emulated, with `split_item` 2 or 3.

    In the vendor's second overload `group_list` is a Python list, always of cumulative rows.
    """
    not_emulated(
        offset=offset or None,
        antiquant_scale=antiquant_scale or None,
        antiquant_offset=antiquant_offset or None,
        activation_input=activation_input or None,
        activation_quant_scale=activation_quant_scale or None,
        activation_quant_offset=activation_quant_offset or None,
        act_type=act_type or None,
    )
    if isinstance(group_list, list | tuple):
        group_list, group_type, group_list_type = torch.tensor(group_list, device="cpu"), 0, 0
    if split_item not in (2, 3) or group_type not in (0, 2) or group_list is None:
        raise NotEmulatedError(
            "only split_item 2 or 3 with group_type 0 or 2 and a group_list is emulated"
        )
    a, b = _single_tensor(x, "x", x_dtype), _single_tensor(weight, "weight", weight_dtype)
    lists = {"bias": bias, "scale": scale, "per_token_scale": per_token_scale}
    codes = {"scale": scale_dtype, "per_token_scale": per_token_scale_dtype}
    others = {
        name: _single_tensor(tensors, name, codes.get(name))
        for name, tensors in lists.items()
        if tensors not in (None, [], ())
    }
    if is_fp8 := a.kind in FP8 and b.kind in FP8 and not group_type:
        require_feature("has_mx", f"grouped matmul of {a.kind}")
    elif {a.kind, b.kind} & {*SMALL_FLOATS} or (a.kind != b.kind and b.kind.startswith("int")):
        raise NotEmulatedError(f"{a.kind} x with {b.kind} weight is not emulated in this form")
    else:
        a.expect_kind(*_FLOATS, "int8")
        b.expect_kind(a.kind, why="like x")
    if (len(a.shape), len(b.shape)) != (2, 2 if group_type else 3) or a.shape[1] != b.shape[-2]:
        form = "(k, n)" if group_type else "(experts, k, n)"
        raise ValueError(f"x must be (m, k) and weight {form}, got {a.shape} and {b.shape}")
    groups = _groups(group_list, group_list_type or 0, a.shape[1 if group_type else 0])
    if not group_type and len(groups) != len(b.array):
        raise ValueError(
            f"group_list has {len(groups)} entries, but weight has {len(b.array)} experts"
        )
    if is_fp8:
        out = a.kind if output_dtype is None else kind_of(output_dtype, "output_dtype")
        parts = [_fp8_product(a, b, others, *each, out) for each in enumerate(groups)]
        return [as_torch(padded(np.concatenate(parts), a.shape[0]))]
    out = _result_kind(a, others, output_dtype)
    if group_type:
        not_emulated(**others)
        return [as_torch(np.stack([_product(a.array[:, x], b.array[x], {}, out) for x in groups]))]
    return [as_torch(padded(_by_rows(a, b, others, groups, out), a.shape[0]))]


@registered(_shapes.init_routing)
def npu_moe_init_routing(
    x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Sort the (token, slot) pairs by expert.

    Return the sorted rows of x, the sorted position of each number in `row_idx`, and the sorted
    expert ids.
    """
    rows, numbers, ids = (
        arg(x, "x"),
        arg(row_idx, "row_idx"),
        arg(expert_idx, "expert_idx"),
    )
    if len(rows.shape) != 2 or len(ids.shape) != 2 or not ids.shape[0] == rows.shape[0] > 0:
        raise ValueError(
            f"x must be (tokens, hidden) and expert_idx (tokens, top_k), got {rows.shape} and "
            f"{ids.shape}"
        )
    for table in numbers, ids:
        table.expect_kind("int32")
    if not np.array_equal(np.sort(numbers.array, axis=None), np.arange(ids.array.size)):
        raise ValueError(f"row_idx must hold each number below {ids.array.size} once")
    order = np.argsort(ids.array, axis=None, kind="stable")
    picked, (tokens, top_k) = numbers.array.ravel()[order], ids.shape
    active = picked[: min(whole_number(active_num, "active_num", 0), tokens) * top_k]
    places = np.argsort(picked).astype(np.int32)
    return (
        as_torch(rows.array[active % tokens]),
        as_torch(places),
        as_torch(ids.array.ravel()[order]),
    )


@registered(lambda args: args.x_ref, writes=["x_ref"])
def _npu_distribute_barrier(
    x_ref: Tensor,
    group: str,
    world_size: int,
    *,
    time_out: Tensor | None = None,
    elastic_info: Tensor | None = None,
) -> Tensor:
    """Wait for all ranks, and return `x_ref`. The communicator's timeout replaces `time_out`."""
    with calling_on(group, world_size) as ranks:
        not_emulated(elastic_info=elastic_info)
        require_feature("has_barrier", "distribute_barrier", ranks.machine)
        with _clock.communicating(links := links_of(ranks.comm)) as pace:
            agree(links, Signature({"collective": "barrier"}))
            pace.place(0)
        return x_ref


def _single_tensor(tensors: Any, name: str, code: DTypeCode | None) -> TensorArg:
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"{name} must be a list of tensors, got {type(tensors).__name__}")
    if len(tensors) != 1:
        raise NotEmulatedError(f"only one tensor in {name} is emulated, got {len(tensors)}")
    return arg(tensors[0], name, code)


def _groups(group_list: Tensor, kind: int, length: int) -> list[slice]:
    either(kind, "group_list_type", 0, 1)
    (table := arg(group_list, "group_list")).expect_kind("int64")
    ends = [0, *(table.array.cumsum() if kind else table.array.ravel()).tolist()]
    if len(ends) < 2 or ends != sorted(ends) or ends[-1] > length:
        what = "counts that add up to" if kind else "running sums up to"
        raise ValueError(f"group_list must be {what} at most {length}, got {table.array.tolist()}")
    return [slice(*pair) for pair in pairwise(ends)]


def _result_kind(a: TensorArg, others: dict[str, TensorArg], code: DTypeCode | None) -> str:
    out = a.kind if code is None else kind_of(code, "output_dtype")
    if a.kind != "int8":
        if stray := others.keys() - {"bias"}:
            raise ValueError(f"{min(stray)} is for int8 operands, not {a.kind}")
        either(out, f"output_dtype for {a.kind} operands", a.kind)
    elif not (out in HALVES if "scale" in others else out == "int32" and others.keys() <= {"bias"}):
        raise NotEmulatedError(
            "int8 operands are emulated with a scale and a float16 or bfloat16 output_dtype, or "
            "with no scale and int32"
        )
    return out


def _by_rows(
    a: TensorArg, b: TensorArg, others: dict[str, TensorArg], groups: list[slice], out: str
) -> Array:
    experts, _, n = b.shape
    for name, tensor in others.items():
        if tensor.shape != (shape := a.shape[:1] if name == "per_token_scale" else (experts, n)):
            raise ValueError(f"{name} must have shape {shape}, got {tensor.shape}")
    products = []
    for expert, rows in enumerate(groups):
        options = {
            _OUR_NAMES[name]: x.values[rows if name == "per_token_scale" else expert]
            for name, x in others.items()
        }
        products.append(_product(a.array[rows], b.array[expert], options, out))
    return np.concatenate(products)


def _fp8_product(
    a: TensorArg, b: TensorArg, others: dict[str, TensorArg], expert: int, rows: slice, out: str
) -> Array:
    """Multiply one expert's rows, with MX scales, or with scales by row and by column."""
    if not (scale := others.get("scale")) or out not in _FLOATS:
        raise NotEmulatedError(f"{a.kind} without a scale and a wider output_dtype is not emulated")
    if scale.shape[:1] != b.shape[:1]:
        raise ValueError(f"scale must have a row for each expert, got shape {scale.shape}")
    if scale.kind != E8M0 and len(scale.shape) > 2:
        raise NotEmulatedError("a scale for each block of the weights is not emulated")
    own, columns = b.array[expert], np.atleast_1d(scale.array[expert])
    if scale.kind == E8M0:  # as (n, k / 64, 2), for weights stored as (n, k)
        own, columns = np.asfortranarray(own), columns.swapaxes(0, 1).copy().swapaxes(0, 1)
    if by_row := others.get("per_token_scale"):
        by_row = by_row._replace(array=by_row.array[rows])
    if bias := others.get("bias"):
        bias = bias._replace(array=bias.array[expert])
    operands = a._replace(array=a.array[rows]), b._replace(array=own)
    options = scaled_floats(*operands, by_row, scale._replace(array=columns), bias, out, None)
    options |= {"bias": None, "late_bias": options.get("bias")}
    if rows.start == rows.stop:
        return np.empty((0, b.shape[2]), out)
    return Matmul(options["a"], options["b"], options).whole(plain_dtype(out, "out"))


def _product(a: Array, b: Array, options: dict[str, Any], out: str) -> Array:
    if not a.size:
        return np.zeros((len(a), b.shape[1]), out)
    matmul = Matmul(a, b, options)
    return matmul.cube.multiply(a) if out == "int32" else matmul.whole(plain_dtype(out, "out"))
