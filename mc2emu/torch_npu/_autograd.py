"""Joins a function that computes in NumPy to torch: its errors, its device, and autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from mc2emu.torch_npu._rules import calling
from mc2emu.torch_npu._tensors import Tensor

_P = ParamSpec("_P")
_R = TypeVar("_R")


def numpy_kernel(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Put a function's results on its operands' device. A backward pass through them raises."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        device = next((x.device for x in tensors if not x.is_cpu), "cpu")

        def placed() -> Any:
            with calling(function.__name__):
                results = function(*args, **kwargs)
            return tree_map_only(torch.Tensor, lambda x: x.to(device), results)

        if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
            return placed()
        structure, *results = _NoGradient.apply(function.__name__, placed, *tensors)
        return tree_unflatten(results, structure)

    return call


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, compute: Callable[[], Any], *operands: Tensor) -> Any:
        ctx.function = name
        results, structure = tree_flatten(compute())
        # Detaching makes no result a view, which the program could not change in place.
        return structure, *tree_map_only(torch.Tensor, torch.Tensor.detach, results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(
            f"{ctx.function} has no gradient, here as on the NPU; call it within a "
            "torch.autograd.Function of your own, or detach its operands"
        )
