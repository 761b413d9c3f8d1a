"""What torch_npu adds to torch.distributed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import distributed

from mc2emu.torch_npu.c10d._group import Sizes

from .._missing import placeholder

__getattr__ = partial(placeholder, __name__)
_make_hccl_premul_sum = distributed._make_nccl_premul_sum
_one_by_one = distributed.batch_isend_irecv


def is_hccl_available() -> bool:
    return True


is_available = _is_support_hccl_comm_name = is_hccl_available


def all_gather_into_tensor_uneven(
    output: torch.Tensor,
    input: torch.Tensor,
    output_split_sizes: Sizes = None,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    """Gather tensors whose numbers of rows differ by rank."""
    return _call(
        group, async_op, "all_gather_into_tensor_uneven", output, input, output_split_sizes
    )


def reduce_scatter_tensor_uneven(
    output: torch.Tensor,
    input: torch.Tensor,
    input_split_sizes: Sizes = None,
    op: Any = distributed.ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    """Reduce, and give each rank its own number of rows."""
    return _call(
        group, async_op, "reduce_scatter_tensor_uneven", output, input, input_split_sizes, op
    )


def _batch_isend_irecv(p2p_op_list: Sequence[Any]) -> list[Any]:
    """Take the place of torch's function. For NPU tensors it returns one handle for all."""
    distributed.distributed_c10d._check_p2p_op_list(p2p_op_list)
    group = p2p_op_list[0].group or distributed.group.WORLD
    if not (p2p_op_list[0].tensor.is_npu and hasattr(group, "batch_isend_irecv")):
        return list(_one_by_one(p2p_op_list))
    kinds = [each.op.__name__ for each in p2p_op_list]
    tensors = [
        torch.view_as_real(x) if (x := each.tensor).is_complex() else x for each in p2p_op_list
    ]
    return [group.batch_isend_irecv(kinds, tensors, [each.group_peer for each in p2p_op_list])]


def _call(group: Any, async_op: bool, name: str, *arguments: Any) -> Any:
    if distributed.get_rank(group) < 0:
        return None
    work = getattr(group or distributed.distributed_c10d._get_default_group(), name)(*arguments)
    if async_op:
        return work
    work.wait()
    return None
