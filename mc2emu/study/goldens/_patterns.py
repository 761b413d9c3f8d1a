"""Generated inputs that expose a kernel's bugs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mc2emu._memory import require_memory
from mc2emu.calls._workload import generated
from mc2emu.formats._dtypes import FLOAT16, Array, DType
from mc2emu.formats._format import Encoding, Format
from mc2emu.formats._layout import ceil_div
from mc2emu.formats._tensor import Spec, Tensor
from mc2emu.study._inputs import Source
from mc2emu.study._measures import CHECKED_BYTES

_RUN = 32


@dataclass(frozen=True)
class _Pattern(Source):
    shape: tuple[int, ...]
    kind: DType
    seed: int
    payload: Encoding  # what the values will be converted to

    def __post_init__(self) -> None:
        require_memory(CHECKED_BYTES * math.prod(self.shape), f"a pattern of shape {self.shape}")

    def _run_and_offset(self, length: int) -> tuple[Array, Array]:
        """Return each element's run of `length` elements, and its offset in that run."""
        *rows, width = self.shape
        row = np.arange(math.prod(rows)).reshape(*rows, 1)
        run, place = np.divmod(np.arange(width), length)
        return row * ceil_div(width, length) + run, place

    def _draw_per_group(self, stream: int, count: int) -> Array:
        """Draw a random number below `count` for each group, the same on all ranks."""
        groups, _ = self._run_and_offset(
            self.payload.group if isinstance(self.payload, Format) else _RUN
        )
        numbers = self._shared_generator(stream).integers(count, size=groups.max(initial=0) + 1)
        drawn: Array = numbers[groups]
        return drawn

    def _shared_generator(self, stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, 0, 0, stream + 1])


class PositionCoded(_Pattern):
    """Powers of two, exact in every format, whose sum encodes its position and its ranks.

    The signs of each run of 32 elements are the run's index in binary, lowest bit first and with
    minus for 1. Rank r contributes 2^((r + a) mod 8 - b), with a and b drawn for each group, so
    that shifted scales or exchanged ranks change the sum.
    """

    def read(self, rank: int, size: int) -> dict[int, Tensor]:
        run, place = self._run_and_offset(_RUN)
        a, b = self._draw_per_group(0, 8), self._draw_per_group(1, 8)
        values = (1 - 2 * (run >> place & 1)) * 2.0 ** ((rank + a) % 8 - b)
        return {rank: values.astype(self.kind)}

    def __str__(self) -> str:
        return f"position-coded {self.kind}, seed {self.seed}"


class OrderSensitive(_Pattern):
    """In each group, two ranks hold large values that cancel, so earlier terms are rounded away."""

    def read(self, rank: int, size: int) -> dict[int, Tensor]:
        if size < 3:
            raise ValueError(f"the order of a sum cannot show on {size} ranks; use at least 3")
        plus = self._draw_per_group(0, size)
        minus = (plus + 1 + self._draw_per_group(1, size - 1)) % size
        sign = (plus == rank).astype(np.int8) - (minus == rank)
        large = self._shared_generator(2).standard_normal(self.shape, np.float32)
        large *= 2.0**11 if FLOAT16 in (self.kind, self.payload) else 2.0**22
        small = np.asarray(generated(Spec(self.shape, self.kind), self.seed, rank))
        return {rank: np.where(sign, (sign * large).astype(self.kind), small)}

    def __str__(self) -> str:
        return f"order-sensitive {self.kind}, seed {self.seed}"


PATTERNS: dict[str, Callable[..., Source]] = {"position": PositionCoded, "order": OrderSensitive}
