"""The residual add and RMS norm that may follow an all-reduce."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from mc2emu._arguments import number_above
from mc2emu.formats._convert import convert, rounded
from mc2emu.formats._dtypes import BFLOAT16, FLOAT32, Array, DType
from mc2emu.formats._layout import round_up
from mc2emu.npu._operands import floats

EPSILON = 1e-6


def parse_epsilon(epsilon: object) -> np.float32:
    """Check that epsilon is in (0, 1], and return it as float32."""
    return np.float32(number_above(epsilon, "epsilon", 0, most=1))


class AddRmsNorm:
    """y = x + residual, and y / sqrt(mean(y^2) + epsilon) * gamma, on any subset of rows."""

    def __init__(
        self, residual: ArrayLike, gamma: ArrayLike, epsilon: float, m: int, n: int
    ) -> None:
        self.shape = np.shape(residual)
        self.epsilon = parse_epsilon(epsilon)
        self._residual = floats(residual, "residual", (m, n))
        self._gamma = floats(gamma, "gamma", (n,))

    def apply(self, x: Array, rows: slice | Array, cores: int | None) -> tuple[Array, Array]:
        """Return y and its norm in the dtype of `x`. `cores` selects the NPU kernel to match."""
        return self.normalize(convert(x, FLOAT32), rows, x.dtype, _takes_rounded_y(x, cores))[:2]

    @np.errstate(all="ignore")
    def normalize(
        self,
        x: Array,
        rows: slice | Array,
        dtype: DType,
        rounds: tuple[bool, bool] = (False, False),
    ) -> tuple[Array, Array, Array]:
        """Return y and its norm in `dtype`, and each row's 1 / RMS, for float32 rows `x`.

        `rounds` says whether the RMS is computed from the rounded y, and whether the rounded y is
        the one that is normalized.
        """
        wide = x + self._residual[rows]
        y = convert(wide, dtype)
        measured, scaled = (convert(y, FLOAT32) if own else wide for own in rounds)
        share = np.float32(1) / np.float32(wide.shape[1])
        mean = (measured * measured * share).sum(axis=1, keepdims=True)
        factor = 1 / np.sqrt(mean + self.epsilon)
        return y, convert(rounded(scaled * factor, dtype) * self._gamma, dtype), factor


def _takes_rounded_y(x: Array, cores: int | None) -> tuple[bool, bool]:
    """Return the `rounds` argument of `normalize` for the kernel that the NPU would pick."""
    if x.dtype != BFLOAT16:
        return True, True
    if cores is None:  # the general kernel
        return False, False
    rows, n = x.shape
    if n > 12288:
        return False, True
    small = rows <= cores or round_up(n, 16) <= 2000
    return small, small
