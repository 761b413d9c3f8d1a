"""The exact terms of a sum: the ranks' payloads, or the products that a fused operator sends."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from mc2emu.calls._collective import payload_of
from mc2emu.collectives._ownership import Ownership
from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import FLOAT32, Array, contiguous
from mc2emu.formats._rows import take_rows
from mc2emu.formats._tensor import Tensor
from mc2emu.npu._matmul import Matmul
from mc2emu.study.goldens._contributions import Contributions
from mc2emu.study.goldens._golden import Golden


class SumTerms:
    """The terms of a golden's first result."""

    def __init__(self, golden: Golden) -> None:
        self._golden, self._fused = golden, golden.fused

    @staticmethod
    def of(golden: Golden) -> SumTerms | None:
        """Return the terms, unless the operator sums nothing, or not these alone."""
        fused = golden.fused
        sums = fused and fused.turn.contract.reduces and not (fused.debug_mode or fused.static_int8)
        return SumTerms(golden) if sums or golden.sums_its_input else None

    def at(self, rank: int, own: Array) -> tuple[Contributions, Array]:
        """Return tensors with the terms of some flat indices of a result, and the indices there."""
        turn, fused = self._golden.call.turn, self._fused
        if fused is None:
            first = Ownership(turn).block(rank).start if turn.contract.scatters else 0
            return self._payloads, own + first
        row, column = np.divmod(own, fused.problem.n)
        rows, place = np.unique(row, return_inverse=True)
        dtype, sent = FLOAT32 if fused.converts else fused.out, list[Tensor]()
        for matmul, factors in zip(self._matmuls, fused.factors(rank, rows), strict=True):
            product = matmul.product(take_rows(matmul.a, factors.rows), factors.rows, dtype)
            sent.append(convert(product, turn.payload, turn.scale_rule))
        return Contributions(sent), place.reshape(own.shape) * fused.problem.n + column

    def residual(self, rank: int, own: Array) -> Array | None:
        """Return what is added to the finished sum, if anything is."""
        x = self._golden.arguments[rank].get("residual")
        return None if x is None else contiguous(x).take(own).astype(FLOAT32)

    @cached_property
    def _payloads(self) -> Contributions:
        return Contributions(
            [payload_of(self._golden.call.turn, x) for x in self._golden.arguments]
        )

    @cached_property
    def _matmuls(self) -> list[Matmul]:
        return [Matmul(own["a"], own["b"], own) for own in self._golden.arguments]
