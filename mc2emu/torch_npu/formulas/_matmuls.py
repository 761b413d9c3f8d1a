"""Matmuls that are torch's with other arguments. On the device they have the cube's order."""

from __future__ import annotations

from collections.abc import Sequence

from mc2emu.torch_npu._costs import Kernel, Operand, matmul
from mc2emu.torch_npu._registration import Args, registered
from mc2emu.torch_npu._rules import either, not_emulated
from mc2emu.torch_npu._tensors import Tensor
from mc2emu.torch_npu.formulas._common import FLOATS, HALVES, expect, expect_shape


def _batched_cost(args: Args, y: Tensor) -> Kernel:
    pairs = (args.input, args.perm_x1), (args.weight, args.perm_x2)
    a, b = (Operand.of(x.permute(order or (0, 1, 2))) for x, order in pairs)
    return matmul(a, b, a.kind)


def _added_cost(args: Args, results: None) -> Kernel:
    return matmul(Operand.of(args.x.t()), Operand.of(args.weight), "float32")


@registered(cost=_batched_cost)
def npu_transpose_batchmatmul(
    input: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    perm_x1: Sequence[int] | None = None,
    perm_x2: Sequence[int] | None = None,
    perm_y: Sequence[int] | None = None,
    batch_split_factor: int | None = 1,
) -> Tensor:
    """Return the (m, batch, n) product of the permuted operands.

    With `batch_split_factor` f, it is (f, m, batch * n / f).
    """
    not_emulated(bias=bias, scale=scale)
    expect(*FLOATS, axes=3, input=input)
    expect(input.dtype, axes=3, weight=weight)
    either(first := tuple(perm_x1 or (0, 1, 2)), "perm_x1", (0, 1, 2), (1, 0, 2))
    either(second := tuple(perm_x2 or (0, 1, 2)), "perm_x2", (0, 1, 2), (0, 2, 1))
    either(tuple(perm_y or (1, 0, 2)), "perm_y", (1, 0, 2))
    y = input.permute(first).bmm(weight.permute(second)).transpose(0, 1)
    if (parts := batch_split_factor or 1) > 1:
        y = y.flatten(1).unflatten(1, (parts, -1)).transpose(0, 1)
    return y.contiguous()


@registered(writes=["C"], cost=_added_cost)
def _npu_matmul_add_fp32(x: Tensor, weight: Tensor, C: Tensor) -> None:
    """Add x.T @ weight to the float32 C."""
    expect(*HALVES, axes=2, x=x, weight=weight)
    expect_shape((x.shape[1], weight.shape[1]), C=C)
    C.addmm_(x.t().float(), weight.float())
