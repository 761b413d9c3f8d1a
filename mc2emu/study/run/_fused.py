"""An experiment with a fused operator."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mc2emu._operators import FUSED, matmul_of
from mc2emu.files._rankfiles import Shape
from mc2emu.formats._dtypes import Array
from mc2emu.formats._tensor import Tensor
from mc2emu.fused._call import Fused
from mc2emu.fused._work import Operands
from mc2emu.machines._device import fused_on, wants_vendor_cut, with_vendor_cut
from mc2emu.machines._files import parse_machine
from mc2emu.reference._fused import STATEMENTS
from mc2emu.reference._statement import Statement
from mc2emu.study._inputs import Generated, as_operand
from mc2emu.study._measures import count_mismatches, measure
from mc2emu.study.run._experiment import Experiment, Outcome
from mc2emu.study.run._report import MatmulReport, Report
from mc2emu.tiling._turns import COMMUNICATION_ONLY


@dataclass(frozen=True)
class FusedExperiment(Experiment[Fused]):
    """Its sources are `a`, `b` and perhaps `msg`. Other tensors are generated from `seed`."""

    seed: int

    def bind(self, inputs: Mapping[str, Any], ranks: int) -> tuple[Fused, Operands]:
        options = dict(self.options)
        matmul = matmul_of(self.op, ranks, self._a(inputs, ranks), as_operand(inputs["b"]), options)
        options["msg"] = inputs.get("msg")
        if not self.as_device and wants_vendor_cut(options):  # take only its turns, as an Mc2Msg
            options["tile_m"] = None
            call = fused_on(None, self.op, ranks, matmul.shape, matmul.kinds, options)
            options["msg"] = with_vendor_cut(call, parse_machine(self.machine)).msg()
        try:
            call = fused_on(self.device, self.op, ranks, matmul.shape, matmul.kinds, options)
        except ValueError as error:
            if str(error).startswith("msg."):
                raise ValueError(f"{self.sources['msg']}: {error}") from None
            raise
        call.turn.trace()
        others = call.sample_tensors(np.random.default_rng(self.seed), matmul.leading)
        return call, Operands(matmul, options | others)

    def elements(self, shapes: Mapping[str, Shape], ranks: int) -> int:
        if not shapes["a"] or len(shapes["b"]) != 2:
            return 0  # the operator will refuse them
        (*leading, k), (first, second) = shapes["a"], shapes["b"]
        family, growth = FUSED[self.op].family or Fused, FUSED[self.op].contract.growth(ranks)
        rows = math.prod(leading) * (round(growth) if family.sends_a else 1)
        n = second if first == k else first
        return ranks * ((rows + n) * k + family.results * rows * n)

    def assess(self, call: Fused, operands: Operands, outcomes: Sequence[Outcome]) -> Report:
        a = [self._a(outcome.inputs, len(outcomes)) for outcome in outcomes]
        b = [as_operand(outcome.inputs["b"]) for outcome in outcomes]
        statement = STATEMENTS[self.op](a, b, {**operands.options, "machine": self.device})

        # BLAS's float32 sums have no fixed bits. So the products must be near the ideal ones, and
        # all that follows must be bit for bit what the reference makes of those very products.
        products, near = statement.accumulators(), None
        by_blas = operands.matmul.cube.accumulation.has_undefined_bits
        if by_blas and call.debug_mode != COMMUNICATION_ONLY:
            within = [
                _take_accumulators(products[r], o, statement, r) for r, o in enumerate(outcomes)
            ]
            near = all(within)
        results = [np.asarray(outcome.result) for outcome in outcomes]
        wanted = map(np.asarray, statement.results(products))
        mismatches = sum(map(count_mismatches, results, wanted))
        sizes = call.problem.m, call.problem.k, call.problem.n
        return self._report(
            call,
            outcomes,
            matmul=MatmulReport(*sizes, call.operands, call.cut, call.debug_mode, near),
            matches_reference=mismatches == 0 and near is not False,
            mismatches=mismatches,
            error=measure(results, statement.exact()),
        )

    def _a(self, inputs: Mapping[str, Any], ranks: int) -> Tensor:
        """Return a rank's a. A generated one is (m, k), and is reshaped as the operator expects."""
        a, family = as_operand(inputs["a"]), FUSED[self.op].family or Fused
        return family.as_given(a, ranks) if isinstance(self.sources["a"], Generated) else a


@np.errstate(all="ignore")
def _take_accumulators(product: Array, outcome: Outcome, statement: Statement, rank: int) -> bool:
    """Copy a rank's own accumulators into `product`; tell whether they are within the bound."""
    a, b, ideal = statement.rows[rank], statement.weights[rank], product.copy()
    for rows, accumulator in outcome.timeline.products:
        product[rows] = accumulator
    # In any order, each of the K terms meets at most K roundings, and a subnormal step at worst.
    steps = len(b) + 2
    bound = steps * (2.0**-24 * (np.abs(a) @ np.abs(b)).astype(np.float64) + 2.0**-149)
    return bool(np.all((np.abs(product - ideal) <= bound) | ~np.isfinite(bound)))
