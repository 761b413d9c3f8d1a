"""The vendor's static int8 communication: fixed scales per column, so only int8 is sent."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from mc2emu.formats._convert import convert, rounded
from mc2emu.formats._dtypes import FLOAT16, FLOAT32, Array, DType
from mc2emu.npu._operands import floats


class StaticInt8:
    """The conversions before, between and after the reduce-scatter and the all-gather.

    For float16 the NPU divides and multiplies in float16. Doing so in float32 and rounding gives
    the same bits, as float32 has more than twice the precision.
    """

    def __init__(self, first: ArrayLike, second: ArrayLike, n: int, dtype: DType) -> None:
        self._dtype = dtype
        self.scales = [
            rounded(floats(scale, f"comm_quant_scale_{number}", (n,)), dtype)
            for number, scale in ((1, first), (2, second))
        ]

    @np.errstate(all="ignore")
    def quantize(self, product: Array) -> Array:
        """Convert a rank's product for the reduce-scatter."""
        return _to_int8(convert(product, FLOAT32) / self.scales[0])

    @np.errstate(all="ignore")
    def requantize(self, sums: Array) -> Array:
        """Convert the float32 sums for the all-gather."""
        return _to_int8(sums * (self.scales[0] / self.scales[1]))

    @np.errstate(all="ignore")
    def dequantize(self, codes: Array) -> Array:
        """Convert what was gathered to the result."""
        return convert(codes.astype(FLOAT32) * self.scales[1], self._dtype)


def _to_int8(values: Array) -> Array:
    """The NPU's cast goes through float16, so it rounds twice. It saturates, and NaN gives 0."""
    halves = rounded(values, FLOAT16)
    codes: Array = np.nan_to_num(np.rint(halves).clip(-128, 127), copy=False).astype(np.int8)
    return codes
