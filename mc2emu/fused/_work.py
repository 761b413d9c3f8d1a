"""The base class that runs a fused operator's jobs on one rank's tensors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mc2emu.calls._call import Arguments, Device, Work
from mc2emu.collectives._collective import Collective
from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import Array, DType
from mc2emu.formats._noise import derived, parse_seed
from mc2emu.formats._tensor import Tensor
from mc2emu.fused._call import Fused
from mc2emu.npu._matmul import Matmul


class FusedWork(Work):
    """If a debug mode disables an engine, its output counts as zeros."""

    def __init__(self, call: Fused, arguments: Arguments, device: Device) -> None:
        self._call, self._device, self._base_seed = call, device, parse_seed(arguments.get("seed"))
        self._matmul = Matmul(arguments["a"], arguments["b"], arguments, call.matmul)
        self.agreed: dict[str, Any] = {"seed": self._base_seed}
        *leading, width = self._shape = call.outputs(device.rank)[0].shape
        self._result = np.zeros((math.prod(leading), width), call.out)
        # Tensors that one engine has produced and the other has yet to consume, by turn.
        self._in_flight: dict[int | None, Tensor] = {}

    def result(self) -> Any:
        return self._result.reshape(self._shape)

    def _payload(self, x: Array, call: Collective, turn: int | None) -> Tensor:
        """Convert what this rank sends in a turn."""
        return convert(x, call.payload, call.scale_rule, self._seed(self._device.rank, turn))

    def _seed(self, rank: int, turn: int | None) -> int:
        return derived(self._base_seed, rank, turn or 0)

    def _product(self, a: Tensor, rows: slice | Array, dtype: DType) -> Array:
        return self._matmul.product(a, rows, dtype, self._device.observe)
