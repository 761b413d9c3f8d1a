"""Operators of torch that are one kernel on the NPU, and that torch computes in many here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from mc2emu.torch_npu import _clock
from mc2emu.torch_npu._costs import Kernel, Operand, by_groups, heads_first, matmul
from mc2emu.torch_npu._registration import Args, Function, by_autograd
from mc2emu.torch_npu._tensors import Tensor

_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    state: int = -1,
) -> tuple[Tensor, int]:
    """Return torch's own result, and the `state` of the generator that its dropout began with."""
    operands = query, key, value, mask, p, is_causal
    if not p or query.is_meta:
        return _attend(*operands, scale=scale, enable_gqa=enable_gqa), state
    generator = torch.npu.default_generators[query.device.index]
    now = generator.get_state()
    if state >= 0:
        generator.set_state(now.new_tensor(list(state.to_bytes(len(now)))))
    out = _attend(*operands, scale=scale, enable_gqa=enable_gqa)
    if state >= 0:
        generator.set_state(now)
    return out, int.from_bytes(now.tolist())


def _attend(*operands: Any, **options: Any) -> Tensor:
    """Within a fused kernel, the device leaves this operator to torch."""
    return torch.nn.functional.scaled_dot_product_attention(*operands, **options)


def _with_the_same_state(
    function: Function, args: Args, constants: Sequence[Any], gradient: Tensor
) -> Mapping[str, Tensor | None]:
    [args.state] = constants
    return by_autograd(function, args, constants, gradient)


def _attention_cost(args: Args, results: Any) -> Kernel:
    return heads_first([Operand.of(x) for x in (args.query, args.key, args.value)], args.is_causal)


_ATTENTION = Function(
    scaled_dot_product_attention, None, _with_the_same_state, (), _attention_cost, is_torchs=True
)


def attention(*arguments: Any) -> Tensor:
    """Run a call that the CPU has no fused kernel for. Backward computes its weights again."""
    return _ATTENTION.with_gradient(partial(_ATTENTION.run, False), *arguments)[0]


def grouped_mm(a: Tensor, b: Tensor, ends: Tensor | None = None, *options: Any) -> Tensor:
    """Run torch's loop over the groups."""
    with _clock.fused("aten::_grouped_mm", a.device) as launch:
        y = torch.ops.aten._grouped_mm.default.redispatch(_CPU_KERNEL, a, b, ends, *options)
        operands, out = (Operand.of(a), Operand.of(b)), Operand.of(y).kind
        if ends is None:
            launch.charge(lambda: matmul(*operands, out))
        else:
            sizes = ends.diff(prepend=ends.new_zeros(1)).tolist()
            launch.charge(lambda: by_groups(*operands, sizes, out))
        return y
