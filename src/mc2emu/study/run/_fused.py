"""An experiment with a fused operator."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mc2emu.files._rankfiles import Shape
from mc2emu.formats._dtypes import FLOAT32, Array, kernel_input
from mc2emu.formats._tensor import QuantizedTensor, Tensor
from mc2emu.fused._call import Fused, fused
from mc2emu.fused._jobs import jobs_of
from mc2emu.npu._matmul import Matmul
from mc2emu.reference._fused import Statement
from mc2emu.study._measures import count_mismatches, measure
from mc2emu.study.run import _report
from mc2emu.study.run._experiment import Experiment, Outcome
from mc2emu.tiling._turns import COMMUNICATION_ONLY

_EPSILON = 1e-6


@dataclass(frozen=True)
class FusedExperiment(Experiment):
    """Its sources are `a`, `b` and perhaps `msg`. `seed` makes an RMS norm's residual and gamma."""

    seed: int

    def arguments(self, inputs: Mapping[str, Any], ranks: int) -> dict[str, Any]:
        try:
            return self._bind(inputs, ranks)[0]
        except ValueError as error:
            if str(error).startswith("msg."):
                raise ValueError(f"{self.sources['msg']}: {error}") from None
            raise

    def elements(self, shapes: Mapping[str, Shape], ranks: int) -> int:
        if not shapes["a"] or len(shapes["b"]) != 2:
            return 0  # the operator will refuse them
        (*leading, k), (first, second) = shapes["a"], shapes["b"]
        rows = math.prod(leading) * (ranks if self.op == "all_gather_matmul" else 1)
        n = second if first == k else first
        results = 2 if self.op.endswith("rms_norm") else 1
        return ranks * ((rows + n) * k + results * rows * n)

    def judge(self, outcomes: Sequence[Outcome]) -> _report.Report:
        arguments, call, accumulate = self._bind(outcomes[0].inputs, len(outcomes))
        shape = arguments.pop("a").shape
        del arguments["b"]
        a, b = ([_operand(outcome.inputs[name]) for outcome in outcomes] for name in "ab")
        statement = Statement(self.op, a, b, arguments)

        # Float32 sums along K have no fixed bits. So the products must be near the ideal ones, and
        # all that follows must be bit for bit what the reference makes of those very products.
        products, near = statement.accumulators(), None
        if accumulate == FLOAT32 and call.debug_mode != COMMUNICATION_ONLY:
            verdicts = [_adopt(products[r], o, statement, r) for r, o in enumerate(outcomes)]
            near = all(verdicts)
        results = [np.asarray(outcome.result) for outcome in outcomes]
        mismatches = sum(
            map(count_mismatches, results, map(np.asarray, statement.results(products)))
        )

        problem, settings = call.problem, _report.settings_of(call.turn)
        settings["out_dtype"] = str(call.out)
        return _report.Report(
            op=self.op,
            input=" and ".join(dict.fromkeys(map(str, self.sources.values()))),
            shape=shape,
            matmul=_report.MatmulReport(
                m=problem.m,
                k=problem.k,
                n=problem.n,
                operands=call.operands,
                turns=call.cut,
                debug_mode=call.debug_mode,
                products_within_float32_error=near,
            ),
            **settings,
            matches_reference=mismatches == 0 and near is not False,
            mismatches=mismatches,
            error=measure(results, self._exact(Statement(self.op, a, b, {}), arguments, results)),
            wire_bytes=sum(outcome.bytes_sent for outcome in outcomes),
            wire_bytes_bfloat16=_report.bfloat16_bytes(j.call for j in jobs_of(call, 0) if j.call),
            host_time_ms=1000 * max(outcome.host_seconds for outcome in outcomes),
            output=self.output,
            **_report.predicted_of(call, self.machine),
        )

    def _bind(
        self, inputs: Mapping[str, Any], ranks: int
    ) -> tuple[dict[str, Any], Fused, np.dtype]:
        a, b = _operand(inputs["a"]), _operand(inputs["b"])
        options = {**self.options, "msg": inputs.get("msg")}
        matmul = Matmul(a, b, options)
        call = fused(self.op, ranks, matmul.shape, *matmul.kinds, options)
        call.turn.trace()
        arguments = {"a": a, "b": b, **options}
        if self.op.endswith("rms_norm"):
            rng, n = np.random.default_rng(self.seed), call.problem.n
            arguments["residual"] = rng.standard_normal((*matmul.leading, n)).astype(call.out)
            arguments["gamma"] = rng.uniform(0.5, 1.5, n).astype(call.out)
            arguments["epsilon"] = _EPSILON
        return arguments, call, matmul.cube.accumulate

    @np.errstate(all="ignore")
    def _exact(
        self, plain: Statement, arguments: Mapping[str, Any], results: Sequence[Array]
    ) -> list[Array]:
        """Return what each rank would get in float64, with nothing quantized on the way."""
        operands = zip(plain.rows, plain.weights, strict=True)
        products = (a.astype(np.float64) @ b.astype(np.float64) for a, b in operands)
        if self.op == "all_gather_matmul":
            return list(products)
        total = sum(products, np.zeros(()))
        if self.op == "matmul_reduce_scatter":
            return np.split(total, len(results))
        if "residual" in arguments:
            y = total + arguments["residual"].reshape(total.shape).astype(np.float64)
            rms = np.sqrt(np.square(y).sum(axis=1, keepdims=True) / y.shape[1] + _EPSILON)
            total = np.stack([y, y / rms * arguments["gamma"].astype(np.float64)])
        return [total] * len(results)


def _operand(x: Tensor) -> Tensor:
    """Take NumPy's default float64 as float32."""
    wide = not isinstance(x, QuantizedTensor) and x.dtype == np.float64
    return kernel_input(x, "an operand") if wide else x


@np.errstate(all="ignore")
def _adopt(product: Array, outcome: Outcome, statement: Statement, rank: int) -> bool:
    """Put a rank's own accumulators in place of the ideal ones, and tell whether they were near."""
    a, b, ideal = statement.rows[rank], statement.weights[rank], product.copy()
    for rows, accumulator in outcome.timeline.products:
        product[rows] = accumulator
    # In any order, each of the K terms meets at most K roundings, and a subnormal step at worst.
    steps = len(b) + 2
    bound = steps * (2.0**-24 * (np.abs(a) @ np.abs(b)).astype(np.float64) + 2.0**-149)
    return bool(np.all((np.abs(product - ideal) <= bound) | ~np.isfinite(bound)))
