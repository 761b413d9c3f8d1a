"""A rank's share of the weights, and the collectives of tensor and sequence parallelism."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
import torch_npu
from torch import Tensor

from mc2emu.step._layout import TOKENS, Layout
from mc2emu.step._model import Model

# Gives a whole tensor by transformers' name and its shape: on the CPU, or on "meta" for no values.
Checkpoint = Callable[[str, tuple[int, ...]], Tensor]
Weights = tuple[Tensor, Tensor | None]  # with the scales of their columns, if they are int8
DTYPE = torch.bfloat16


class Peers:
    """This rank, and the others of `size` that are `stride` apart."""

    def __init__(self, size: int = 1, stride: int = 1, carries: str = TOKENS) -> None:
        self.size, self.rank = size, dist.get_rank() // stride % size
        first = dist.get_rank() - self.rank * stride
        ranks = list(range(first, first + size * stride, stride))
        options = {"use_local_synchronization": True, "group_desc": carries}
        self._group: Any = size > 1 and dist.new_group(ranks, **options)

    @cached_property
    def hcom(self) -> str:
        """The group's name for the vendor's operators."""
        return str(self._group._get_backend(torch.device("npu")).get_hccl_comm_name(self.rank))

    def share(self, x: Tensor, axis: int = 0) -> Tensor:
        """Return this rank's part of an axis."""
        return x.narrow(axis, self.rank * (length := x.shape[axis] // self.size), length)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum in place."""
        if self.size > 1:
            dist.all_reduce(x, group=self._group)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Join the ranks' rows."""
        if self.size == 1:
            return x
        out = x.new_empty(self.size * len(x), *x.shape[1:])
        dist.all_gather_into_tensor(out, x.contiguous(), self._group)
        return out

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Return this rank's rows of the sum."""
        if self.size == 1:
            return x
        dist.reduce_scatter_tensor(out := torch.empty_like(self.share(x)), x, group=self._group)
        return out

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send so many rows to each rank."""
        out = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(out, x, received, sent, self._group)
        return out


@dataclass(frozen=True)
class Shard:
    """What all of a rank's layers share. The `tp` ranks divide each layer."""

    model: Model
    layout: Layout
    checkpoint: Checkpoint
    tp: Peers

    @property
    def is_int8(self) -> bool:
        """Whether the layers' weights and activations are int8."""
        return self.layout.weights == "w8a8"

    @cached_property
    def norms(self) -> Peers:
        """The same ranks, for the sums of a norm."""
        return Peers(self.tp.size, carries="norms")

    def weight(self, name: str, *shape: int) -> Tensor:
        """Read a module's whole weight."""
        return self.checkpoint(f"{name}.weight", shape)

    def whole(self, x: Tensor) -> Tensor:
        """Return all tokens, given those that a rank has between two layers."""
        return self.tp.all_gather(x) if self.layout.sequence_parallel else x

    def summed(self, x: Tensor) -> Tensor:
        """Add the ranks' partial results, and return the tokens that this rank keeps."""
        return (self.tp.reduce_scatter if self.layout.sequence_parallel else self.tp.all_reduce)(x)


def placed(x: Tensor, dtype: torch.dtype = DTYPE) -> Tensor:
    """Put a weight on the device."""
    own = torch.empty(x.shape, dtype=dtype, device="npu")
    return own if x.is_meta else own.copy_(x)


def placed_int8(weights: Tensor, dtype: torch.dtype = torch.float32) -> Weights:
    """Put (..., n, k) weights on the device as (..., k, n) int8, with a scale for each column."""
    if weights.is_meta:
        return placed(weights.mT, torch.int8), placed(weights[..., 0], dtype)
    scales = (weights.float().abs().amax(-1).clamp(min=1e-30) / 127).to(dtype)
    codes = (weights.float() / scales[..., None]).round().clamp(-127, 127)
    return placed(codes.mT, torch.int8), placed(scales, dtype)


class Norm:
    """An RMS norm."""

    def __init__(self, gamma: Tensor, epsilon: float) -> None:
        self.gamma, self.epsilon = placed(gamma), epsilon

    def __call__(self, x: Tensor) -> Any:
        return torch_npu.npu_rms_norm(x, self.gamma, self.epsilon)[0]

    def after_adding(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Return the norm of a sum, and the sum."""
        normed, _, total = torch_npu.npu_add_rms_norm(x, residual, self.gamma, self.epsilon)
        return normed, total


class Linear:
    """A matmul with (n, k) weights: alone, or with the collective before or after it."""

    def __init__(self, shard: Shard, weights: Tensor, bias: Tensor | None = None) -> None:
        self._shard, self._fuses = shard, shard.layout.fused and shard.tp.size > 1
        self._bias = None if bias is None else placed(bias)
        # The fused all-reduce gives bfloat16 only if its scales are.
        dtype = DTYPE if self._fuses and not shard.layout.sequence_parallel else torch.float32
        own: Weights = placed_int8(weights, dtype) if shard.is_int8 else (placed(weights).T, None)
        self._b, self._scales = own

    def __call__(self, x: Tensor) -> Any:
        if self._scales is None:
            return x @ self._b if self._bias is None else torch.addmm(self._bias, x, self._b)
        a, rows = torch_npu.npu_dynamic_quant(x)
        options = {"pertoken_scale": rows, "output_dtype": DTYPE}
        return self._biased(torch_npu.npu_quant_matmul(a, self._b, self._scales, **options))

    def of_whole(self, x: Tensor) -> Any:
        """Multiply all tokens, given those that this rank has."""
        if not (self._fuses and self._shard.layout.sequence_parallel):
            return self(self._shard.whole(x))
        options = {"gather_output": self._shard.is_int8}  # which that kernel cannot do without
        return self._biased(self._with_ranks(torch_npu.npu_all_gather_base_mm, x, **options)[0])

    def summed(self, x: Tensor) -> Any:
        """Multiply, and add the ranks' products."""
        if not self._fuses:
            return self._shard.summed(self(x))
        if self._shard.layout.sequence_parallel:
            return self._with_ranks(torch_npu.npu_mm_reduce_scatter_base, x)
        options = {}
        if self._scales is not None:
            x, rows = torch_npu.npu_dynamic_quant(x)
            options = {"pertoken_scale": rows, "dequant_scale": self._scales}
        return torch_npu.npu_mm_all_reduce_base(x, self._b, self._shard.tp.hcom, **options)

    def _with_ranks(self, function: Callable[..., Any], x: Tensor, **options: Any) -> Any:
        if self._scales is not None:
            x, rows = torch_npu.npu_dynamic_quant(x)
            options |= {"x1_scale": rows[:, None], "x2_scale": self._scales, "comm_mode": "aiv"}
        return function(x, self._b, self._shard.tp.hcom, self._shard.tp.size, **options)

    def _biased(self, y: Tensor) -> Tensor:
        return y if self._bias is None else y.add_(self._bias)


class Mlp:
    """A gated MLP, whose columns the ranks divide."""

    def __init__(self, shard: Shard, name: str, width: int) -> None:
        hidden, share = shard.model.hidden, shard.tp.share
        halves = [share(shard.weight(f"{name}.{x}_proj", width, hidden)) for x in ("gate", "up")]
        self._up = Linear(shard, torch.cat(halves))
        self._down = Linear(shard, share(shard.weight(f"{name}.down_proj", hidden, width), 1))

    def __call__(self, x: Tensor) -> Any:
        return self._down.summed(torch_npu.npu_swiglu(self._up.of_whole(x)))

    def partial(self, x: Tensor) -> Any:
        """Return this rank's term of the result, with no communication."""
        return self._down(torch_npu.npu_swiglu(self._up(x)))
