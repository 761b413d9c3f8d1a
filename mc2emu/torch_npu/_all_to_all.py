"""The vendor's all-to-all before or after a matmul, plain or grouped."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mc2emu.formats._dtypes import as_array
from mc2emu.fused._call import COMM_MODES
from mc2emu.moe._grouped import GroupedResult
from mc2emu.torch_npu import _shapes
from mc2emu.torch_npu._fused import check_operands, run
from mc2emu.torch_npu._kinds import HALVES
from mc2emu.torch_npu._registration import registered
from mc2emu.torch_npu._rules import calling_on, either, rule
from mc2emu.torch_npu._tensors import Tensor, arg, as_torch, optional_args


@registered(_shapes.matmul_all_to_all)
def npu_matmul_all_to_all(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    bias: Tensor | None = None,
    all2all_axes: Sequence[int] | None = None,
    comm_mode: str | None = None,
) -> Tensor:
    """Return this rank's block of columns of every rank's x1 @ x2 + bias, stacked in rank order."""
    return as_torch(_run_matmul("matmul_all_to_all", [-1, -2], locals()))


@registered(_shapes.all_to_all_matmul)
def npu_all_to_all_matmul(
    x1: Tensor,
    x2: Tensor,
    hcom: str,
    world_size: int,
    bias: Tensor | None = None,
    all2all_axes: Sequence[int] | None = None,
    all2all_out_flag: bool = True,
    comm_mode: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return (z @ x2 + bias, z). z has this rank's block of rows of every x1, side by side."""
    op, kept = "all_to_all_matmul", bool(all2all_out_flag)
    result = _run_matmul(op, [-2, -1], locals(), return_gathered=kept)
    return (as_torch(result[0]), as_torch(result[1])) if kept else (as_torch(result), None)


@registered(_shapes.alltoallv_gmm)
def npu_alltoallv_gmm(
    gmm_x: Tensor,
    gmm_weight: Tensor,
    hcom: str,
    ep_world_size: int,
    send_counts: Sequence[int],
    recv_counts: Sequence[int],
    *,
    send_counts_tensor: Tensor | None = None,
    recv_counts_tensor: Tensor | None = None,
    mm_x: Tensor | None = None,
    mm_weight: Tensor | None = None,
    trans_gmm_weight: bool = False,
    trans_mm_weight: bool = False,
    permute_out_flag: bool = False,
    comm_mode: str | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Send rows to their experts and multiply them.

    Return (gmm_y, mm_x @ mm_weight, the received rows). In both lists of counts, entry p * local
    experts + e is for peer p and local expert e.
    """
    y, _, mm, rows = _run_grouped("alltoallv_gmm", locals())
    return as_torch(y), _optional(mm), _optional(rows)


@registered(_shapes.gmm_alltoallv)
def npu_gmm_alltoallv(
    gmm_x: Tensor,
    gmm_weight: Tensor,
    hcom: str,
    ep_world_size: int,
    send_counts: Sequence[int],
    recv_counts: Sequence[int],
    *,
    send_counts_tensor: Tensor | None = None,
    recv_counts_tensor: Tensor | None = None,
    mm_x: Tensor | None = None,
    mm_weight: Tensor | None = None,
    trans_gmm_weight: bool = False,
    trans_mm_weight: bool = False,
    comm_mode: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Multiply each expert's rows and send them back. Return (y, mm_x @ mm_weight).

    To undo npu_alltoallv_gmm, swap its two lists of counts.
    """
    y, _, mm, _ = _run_grouped("gmm_alltoallv", locals())
    return as_torch(y), _optional(mm)


def _run_matmul(op: str, axes: list[int], arguments: Mapping[str, Any], **own: Any) -> Any:
    with calling_on(arguments["hcom"], arguments["world_size"]) as group:
        if (asked := arguments["all2all_axes"]) is not None:
            either(list(asked), "all2all_axes", None, axes)
        x1, x2 = arg(arguments["x1"], "x1"), arg(arguments["x2"], "x2")
        check_operands(x1, x2, 0, axes=(2,))
        x1.expect_kind(*HALVES)
        x2.expect_kind(x1.kind, why="like x1")
        x2.expect_nd()
        if bias := optional_args(bias=arguments["bias"]).get("bias"):
            bias.expect_kind(x1.kind, "float32")
            bias.expect_shape(x2.shape[1:])
            bias.expect_nd()
        b = x2.array.T if x2.transposed else x2.array
        own |= {"a": x1.array, "b": b, "transpose_b": x2.transposed, "bias": bias and bias.array}
        return run(op, group, arguments["comm_mode"], own, x2)


def _run_grouped(op: str, arguments: Mapping[str, Any]) -> GroupedResult:
    with calling_on(arguments["hcom"], arguments["ep_world_size"]) as group:
        for name in "send_counts_tensor", "recv_counts_tensor":
            rule(arguments[name] is None, f"{name} is reserved, and must be None")
        either(arguments["comm_mode"], "comm_mode", None, *COMM_MODES)
        x, weights = (arg(arguments[name], name) for name in ("gmm_x", "gmm_weight"))
        mm = optional_args(mm_x=arguments["mm_x"], mm_weight=arguments["mm_weight"])
        for tensor in weights, *mm.values():
            tensor.expect_kind(x.kind, why="like gmm_x")
        options = {name: arguments[name] for name in ("send_counts", "recv_counts", "comm_mode")}
        options |= {"x": x.array, "weights": weights.array}
        options["transpose_b"] = bool(arguments["trans_gmm_weight"])
        options["return_permuted"] = bool(arguments.get("permute_out_flag"))
        if len(mm) == 1:
            raise ValueError("mm_x and mm_weight must be given together")
        if mm:
            a, b = (tensor.array for tensor in mm.values())
            options |= {"mm_a": a, "mm_b": b.T if arguments["trans_mm_weight"] else b}
        options["tokens"] = int(np.sum(as_array(arguments["recv_counts"])))
        result: GroupedResult = group.run(op, lambda _: options)
        return result


def _optional(array: Any) -> Tensor | None:
    return None if array is None else as_torch(array)
