"""Generated data that makes a kernel's faults show."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mc2emu.formats._dtypes import FLOAT16, Array
from mc2emu.formats._format import Encoding, Format
from mc2emu.formats._layout import ceil_div
from mc2emu.formats._tensor import Tensor
from mc2emu.study._inputs import Generated

_RUN = 32


@dataclass(frozen=True, kw_only=True)
class _Pattern(Generated):
    payload: Encoding  # what the values will be converted to

    def _numbered(self, length: int) -> tuple[Array, Array]:
        """Number each element's run of `length` within the tensor, and its place in the run."""
        *rows, width = self.shape
        row = np.arange(math.prod(rows)).reshape(*rows, 1)
        run, place = np.divmod(np.arange(width), length)
        return row * ceil_div(width, length) + run, place

    def _drawn(self, stream: int, count: int) -> Array:
        """Give the elements of each group a number below `count`, the same on all ranks."""
        groups, _ = self._numbered(self.payload.group if isinstance(self.payload, Format) else _RUN)
        numbers = self._shared(stream).integers(count, size=groups.max(initial=0) + 1)
        drawn: Array = numbers[groups]
        return drawn

    def _shared(self, stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, 0, 0, stream + 1])


class PositionCoded(_Pattern):
    """Powers of two, which every format holds: a sum tells where it is from and who is in it.

    The signs of each 32 elements spell that run's number, lowest bit first and with minus for 1.
    Rank r contributes 2^((r + a) mod 8 - b), with a and b drawn for each group, so that no shift
    of the scales and no exchange of ranks gives the same sum.
    """

    def read(self, rank: int, size: int) -> dict[int, Tensor]:
        run, place = self._numbered(_RUN)
        a, b = self._drawn(0, 8), self._drawn(1, 8)
        values = (1 - 2 * (run >> place & 1)) * 2.0 ** ((rank + a) % 8 - b)
        return {rank: values.astype(self.kind)}

    def __str__(self) -> str:
        return f"position-coded {self.kind}, seed {self.seed}"


class OrderSensitive(_Pattern):
    """In each group two ranks hold large values that cancel, and swallow what is added before."""

    def read(self, rank: int, size: int) -> dict[int, Tensor]:
        if size < 3:
            raise ValueError(f"the order of a sum cannot show on {size} ranks; use at least 3")
        plus = self._drawn(0, size)
        minus = (plus + 1 + self._drawn(1, size - 1)) % size
        sign = (plus == rank).astype(np.int8) - (minus == rank)
        large = self._shared(2).standard_normal(self.shape, np.float32)
        large *= 2.0**11 if FLOAT16 in (self.kind, self.payload) else 2.0**22
        small = np.asarray(super().read(rank, size)[rank])
        return {rank: np.where(sign, (sign * large).astype(self.kind), small)}

    def __str__(self) -> str:
        return f"order-sensitive {self.kind}, seed {self.seed}"


PATTERNS = {"position": PositionCoded, "order": OrderSensitive}
