"""SwiGLU and its gradient, each computed in float32 and rounded once."""

from __future__ import annotations

import numpy as np

from mc2emu.formats._dtypes import FLOAT32, Array
from mc2emu.torch_npu import _shapes
from mc2emu.torch_npu._kinds import HALVES
from mc2emu.torch_npu._registration import Args, Function, registered
from mc2emu.torch_npu._tensors import Tensor, TensorArg, arg, as_torch


def _gradient(_: Function, args: Args, constants: object, gradient: Tensor) -> dict[str, Tensor]:
    return {"self": npu_swiglu_backward(gradient, args.self, args.dim)}


@registered(_shapes.swiglu, backward=_gradient)
@np.errstate(all="ignore")
def npu_swiglu(self: Tensor, dim: int = -1) -> Tensor:
    """Return a * sigmoid(a) * b for the halves a and b of an axis."""
    a, sigmoid, b = _halves(x := arg(self, "x"), dim)
    return as_torch((a * sigmoid * b).astype(x.array.dtype))


@registered(lambda args: args.self.new_empty(args.self.shape))
@np.errstate(all="ignore")
def npu_swiglu_backward(grad_output: Tensor, self: Tensor, dim: int = -1) -> Tensor:
    """Return the gradient of npu_swiglu's operand."""
    a, sigmoid, b = _halves(x := arg(self, "x"), dim)
    g, swish = arg(grad_output, "grad_output").array.astype(FLOAT32), a * sigmoid
    halves = g * b * (sigmoid + swish * (1 - sigmoid)), g * swish
    return as_torch(np.concatenate(halves, dim).astype(x.array.dtype))


def _halves(x: TensorArg, dim: int) -> tuple[Array, Array, Array]:
    """Return a, sigmoid(a) and b."""
    x.expect_kind(*HALVES, "float32")
    if x.shape[np.lib.array_utils.normalize_axis_index(dim, len(x.shape))] % 2:
        raise ValueError(f"axis {dim} must have an even length, got shape {x.shape}")
    a, b = np.split(x.array.astype(FLOAT32), 2, dim)
    # NumPy's float32 exp differs by CPU.
    return a, 1 / (1 + np.exp(-a, dtype=np.float64).astype(FLOAT32)), b
