"""The base class that runs a fused operator's jobs on one rank's tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mc2emu.collectives._collective import Collective
from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import Array, DType
from mc2emu.formats._noise import derived
from mc2emu.formats._tensor import Tensor
from mc2emu.fused._jobs import Job
from mc2emu.npu._matmul import Matmul


class Operands(NamedTuple):
    """A rank's tensors: its matmul, and its other arguments by name."""

    matmul: Matmul
    options: Mapping[str, Any]


class Device(NamedTuple):
    """The runtime's services for a call in progress."""

    rank: int
    communicate: Callable[..., Tensor]  # takes a Collective, a Tensor and optionally a seed
    observe: Callable[[slice | Array, Array], None]  # called with the rows and each accumulator
    seed: int  # for stochastic rounding; the same on all ranks


class Work(ABC):
    """A call in progress. If a debug mode disables an engine, its output counts as zeros."""

    def __init__(self, matmul: Matmul, device: Device, shape: tuple[int, int], out: DType) -> None:
        # Values that must be equal on all ranks, but are not fields of the call.
        self.shared: dict[str, str] = {}
        self._matmul, self._device, self._result = matmul, device, np.zeros(shape, out)
        # Tensors that one engine has produced and the other has yet to consume, by turn.
        self._in_flight: dict[int | None, Tensor] = {}

    @abstractmethod
    def do(self, job: Job) -> None:
        """Run one job."""

    @abstractmethod
    def result(self) -> Any:
        """Return what the operator returns, once all jobs are done."""

    def _payload(self, x: Array, call: Collective, turn: int | None) -> Tensor:
        """Convert what this rank sends in a turn."""
        return convert(x, call.payload, call.scale_rule, self._seed(self._device.rank, turn))

    def _seed(self, rank: int, turn: int | None) -> int:
        return derived(self._device.seed, rank, turn or 0)

    def _product(self, a: Tensor, rows: slice | Array, dtype: DType) -> Array:
        return self._matmul.product(a, rows, dtype, self._device.observe)
