"""The residual add and RMS norm that may follow an all-reduce."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from mc2emu._arguments import number_above
from mc2emu.formats._convert import convert, rounded
from mc2emu.formats._dtypes import BFLOAT16, FLOAT32, Array
from mc2emu.npu._operands import floats

EPSILON = 1e-6


def parse_epsilon(epsilon: object) -> np.float32:
    """Return an epsilon that the NPU would take."""
    return np.float32(number_above(epsilon, "epsilon", 0, most=1))


class AddRmsNorm:
    """y = x + residual, and y / sqrt(mean(y^2) + epsilon) * gamma, for any rows at a time."""

    def __init__(
        self, residual: ArrayLike, gamma: ArrayLike, epsilon: float, m: int, n: int
    ) -> None:
        self.shape = np.shape(residual)
        self.epsilon = parse_epsilon(epsilon)
        self._residual = floats(residual, "residual", (m, n))
        self._gamma = floats(gamma, "gamma", (n,))

    @np.errstate(all="ignore")
    def apply(self, x: Array, rows: slice | Array) -> tuple[Array, Array]:
        """Return y and its norm, in the dtype of `x`."""
        wide = convert(x, FLOAT32) + self._residual[rows]
        y = convert(wide, x.dtype)
        if x.dtype != BFLOAT16:  # for which the NPU goes on with the unrounded sum
            wide = convert(y, FLOAT32)
        share = np.float32(1) / np.float32(wide.shape[1])
        factor = 1 / np.sqrt((wide * wide * share).sum(axis=1, keepdims=True) + self.epsilon)
        unit = rounded(wide * factor, x.dtype)
        return y, convert(unit * self._gamma, x.dtype)
