"""RMS norms and the masked softmax, in float32 with one rounding."""

from __future__ import annotations

import torch

from mc2emu.torch_npu._registration import by_autograd, registered
from mc2emu.torch_npu._rules import not_emulated
from mc2emu.torch_npu._tensors import Tensor
from mc2emu.torch_npu.formulas._common import FLOATS, expect, expect_shape, wide

_MASKED = -10000.0  # so a row that is wholly masked comes out uniform


@registered(backward=by_autograd)
def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Return x * rstd * gamma and the float32 rstd, over as many last axes as `gamma` has."""
    expect(*FLOATS, x=self)
    expect(self.dtype, torch.float32, gamma=gamma)
    y, rstd = _normed(wide(self), gamma, epsilon)
    return y.to(self.dtype), rstd


@registered()
def npu_rms_norm_backward(
    dy: Tensor, self: Tensor, gamma: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of npu_rms_norm's x and, in float32, of its gamma."""
    expect(*FLOATS, x=self)
    expect_shape(self.shape, dy=dy)
    axes = _axes(self, gamma)
    rstd = rstd.reshape(*self.shape[: axes[0]], *[1] * len(axes))
    normed, scaled = wide(self) * rstd, wide(dy) * gamma
    dx = (scaled - normed * (scaled * normed).mean(axes, keepdim=True)) * rstd
    return dx.to(self.dtype), (dy * normed).sum_to_size(gamma.shape)


@registered()
def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """Return npu_rms_norm's results for x1 + x2, and that sum."""
    expect(*FLOATS, x1=x1)
    expect(x1.dtype, x2=x2, gamma=gamma)
    expect_shape(x1.shape, x2=x2)
    y, rstd = _normed(total := wide(x1) + x2, gamma, epsilon)
    return y.to(x1.dtype), rstd, total.to(x1.dtype)


@registered(backward=by_autograd)
def npu_scaled_masked_softmax(
    x: Tensor, mask: Tensor, scale: float = 1, fixed_triu_mask: bool = False
) -> Tensor:
    """Return the softmax of x * scale along the last axis, without what `mask` marks."""
    not_emulated(fixed_triu_mask=fixed_triu_mask or None)
    expect(*FLOATS, axes=4, x=x)
    expect(torch.bool, mask=mask)
    return (wide(x) * scale).masked_fill(mask.bool(), _MASKED).softmax(-1).to(x.dtype)


def _axes(x: Tensor, gamma: Tensor) -> tuple[int, ...]:
    if not gamma.dim() or gamma.shape != x.shape[-gamma.dim() :]:
        raise ValueError(
            f"gamma must have the last axes of x, {tuple(x.shape)}; got {tuple(gamma.shape)}"
        )
    return tuple(range(-gamma.dim(), 0))


def _normed(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    rstd = (x.square().mean(_axes(x, gamma), keepdim=True) + epsilon).rsqrt()
    return (x * rstd * gamma).contiguous(), rstd
