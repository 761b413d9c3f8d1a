"""An experiment with a collective."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mc2emu import reference
from mc2emu._operators import OPERATORS
from mc2emu.collectives._collective import Collective
from mc2emu.collectives._ownership import Ownership
from mc2emu.files._rankfiles import Shape, check_holds
from mc2emu.formats._codec import Codec
from mc2emu.formats._dtypes import Array, kernel_input
from mc2emu.formats._format import Encoding, Format
from mc2emu.formats._quantize import quantize
from mc2emu.formats._tensor import QuantizedTensor, Tensor, payload_of
from mc2emu.machines._device import collective_on
from mc2emu.study._input_errors import check_scale_rule
from mc2emu.study._measures import count_mismatches, measure
from mc2emu.study.run._experiment import Experiment, Outcome
from mc2emu.study.run._report import Report

USUAL_FORMAT = Format("fp8_e4m3", "e8m0", 32)  # the default of the vendor's quant_ operators


@dataclass(frozen=True)
class CollectiveExperiment(Experiment[Collective]):
    """The source `x` is converted to `format`, if given. A source `seed` seeds the rounding."""

    format: Encoding | None
    scale_rule: str | None

    @property
    def codecs(self) -> list[Codec]:
        return [self.format] if isinstance(self.format, Codec) else []

    def bind(self, inputs: Mapping[str, Any], ranks: int) -> tuple[Collective, Tensor]:
        x, encoding, scale_rule = payload_of(self._payload(inputs, quantize))
        name = OPERATORS[self.op].contract.name  # which differs for the vendor's sums
        call = collective_on(self.device, name, ranks, x.shape, encoding, scale_rule, self.options)
        call.trace()
        if self.output is not None:
            shapes = set(map(Ownership(call).result_shape, range(ranks)))
            check_holds(self.output, isinstance(call.out, Format), len(shapes) > 1)
        return call, x

    def elements(self, shapes: Mapping[str, Shape], ranks: int) -> int:
        results = round(ranks * OPERATORS[self.op].contract.growth(ranks))
        return math.prod(shapes["x"]) * (ranks + results)

    def assess(self, call: Collective, operands: Tensor, outcomes: Sequence[Outcome]) -> Report:
        originals = [outcome.inputs["x"] for outcome in outcomes]
        # Quantized again, so that the reference checks the quantizer as well.
        payloads = [self._payload(outcome.inputs, reference.quantize) for outcome in outcomes]
        options = {**self.options, "machine": self.device}
        if call.contract.reduces:
            options["seed"] = outcomes[0].inputs.get("seed")
        wanted = getattr(reference, call.op)(payloads, **options)
        mismatches = sum(map(count_mismatches, (outcome.result for outcome in outcomes), wanted))
        results = [_decoded(outcome.result) for outcome in outcomes]
        error = measure(results, self._exact(call, originals, results))
        return self._report(
            call, outcomes, matches_reference=mismatches == 0, mismatches=mismatches, error=error
        )

    def _payload(
        self, inputs: Mapping[str, Any], quantizer: Callable[..., QuantizedTensor]
    ) -> Tensor:
        original: Tensor = inputs["x"]
        format = self.format
        if isinstance(original, QuantizedTensor):
            if format is not None and format != original.format:
                raise ValueError(f"the input is already {original.format}; leave out --format")
            return replace(original, scale_rule=self.scale_rule or original.scale_rule)
        if format is None and OPERATORS[self.op].vendor_algorithm:
            format = USUAL_FORMAT
        values = kernel_input(original, f"a rank's tensor in {self.sources['x']}")
        if isinstance(format, Format):
            return quantizer(values, format, self.scale_rule or "floor", seed=inputs.get("seed"))
        check_scale_rule(self.scale_rule, format)
        if format is None:
            return values if OPERATORS[self.op].contract.reduces else original
        with np.errstate(over="ignore"):
            return values.astype(format)

    @np.errstate(all="ignore")
    def _exact(
        self, call: Collective, originals: Sequence[Tensor], results: Sequence[Array]
    ) -> list[Array]:
        """Return what each rank would get in float64, from inputs that nothing has quantized."""
        wide = (_decoded(x).astype(np.float64) for x in originals)
        if not call.contract.reduces:
            return list(getattr(reference, call.op)(list(wide), **self.options))
        total = sum(wide, np.zeros(originals[0].shape))
        if call.contract.regathers:
            return [total] * len(results)
        blocks = np.split(total.ravel(), np.cumsum([result.size for result in results])[:-1])
        return [block.reshape(result.shape) for block, result in zip(blocks, results, strict=True)]


def _decoded(x: Tensor) -> Array:
    return x.dequantize() if isinstance(x, QuantizedTensor) else x
