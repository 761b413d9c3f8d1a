"""An experiment with all_reduce, reduce_scatter or all_gather."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mc2emu import reference
from mc2emu.collectives._collective import Collective, gathering, reduction
from mc2emu.collectives._ownership import Ownership
from mc2emu.files._rankfiles import Shape, check_holds
from mc2emu.formats._dtypes import Array, kernel_input
from mc2emu.formats._format import Encoding, Format
from mc2emu.formats._quantize import quantize
from mc2emu.formats._tensor import QuantizedTensor, Tensor, payload_of
from mc2emu.study._blame import check_scale_rule
from mc2emu.study._measures import count_mismatches, measure
from mc2emu.study.run._experiment import Experiment, Outcome
from mc2emu.study.run._report import Report, bfloat16_bytes, predicted_of, settings_of


@dataclass(frozen=True)
class CollectiveExperiment(Experiment):
    """Its source `x` is converted to `format`, if that is given."""

    format: Encoding | None
    scale_rule: str | None

    def arguments(self, inputs: Mapping[str, Any], ranks: int) -> dict[str, Any]:
        payload = self._payload(inputs["x"], quantize)
        call = self._call(payload, ranks)
        call.trace()
        if self.output is not None:
            scatters = self.op == "reduce_scatter"
            uneven = scatters and len(set(map(Ownership(call).result_shape, range(ranks)))) > 1
            check_holds(self.output, isinstance(call.out, Format), uneven)
        return {"x": payload, **self.options}

    def elements(self, shapes: Mapping[str, Shape], ranks: int) -> int:
        results = {"reduce_scatter": 1, "all_reduce": ranks, "all_gather": ranks**2}[self.op]
        return math.prod(shapes["x"]) * (ranks + results)

    def judge(self, outcomes: Sequence[Outcome]) -> Report:
        originals = [outcome.inputs["x"] for outcome in outcomes]
        # Quantized again, so that the reference checks the quantizer as well.
        payloads = [self._payload(x, reference.quantize) for x in originals]
        wanted = getattr(reference, self.op)(payloads, **self.options)
        mismatches = sum(map(count_mismatches, (outcome.result for outcome in outcomes), wanted))
        call = self._call(payloads[0], len(outcomes))
        if self.op == "all_gather":
            call = replace(call, lengths=tuple(payload.shape[0] for payload in payloads))
        results = [_decoded(outcome.result) for outcome in outcomes]
        return Report(
            op=self.op,
            input=str(self.sources["x"]),
            shape=payloads[0].shape,
            **settings_of(call),
            matches_reference=mismatches == 0,
            mismatches=mismatches,
            error=measure(results, self._exact(originals, results)),
            wire_bytes=sum(outcome.bytes_sent for outcome in outcomes),
            wire_bytes_bfloat16=bfloat16_bytes([call]),
            host_time_ms=1000 * max(outcome.host_seconds for outcome in outcomes),
            output=self.output,
            **predicted_of(call, self.machine),
        )

    def _format_for(self, original: Tensor) -> Encoding | None:
        return self.format

    def _payload(self, original: Tensor, quantizer: Callable[..., QuantizedTensor]) -> Tensor:
        format = self._format_for(original)
        if isinstance(original, QuantizedTensor):
            if format is not None and format != original.format:
                raise ValueError(f"the input is already {original.format}; leave out --format")
            return replace(original, scale_rule=self.scale_rule or original.scale_rule)
        values = kernel_input(original, f"a rank's tensor in {self.sources['x']}")
        if isinstance(format, Format):
            return quantizer(values, format, self.scale_rule or "floor")
        check_scale_rule(self.scale_rule, format)
        if format is None:
            return original if self.op == "all_gather" else values
        with np.errstate(over="ignore"):
            return values.astype(format)

    def _call(self, payload: Tensor, ranks: int) -> Collective:
        x, encoding, scale_rule = payload_of(payload)
        if self.op != "all_gather":
            return reduction(self.op, ranks, x.shape, encoding, scale_rule, **self.options)
        return gathering(ranks, x.shape, encoding, scale_rule, **self.options)

    @np.errstate(all="ignore")
    def _exact(self, originals: Sequence[Tensor], results: Sequence[Array]) -> list[Array]:
        """Return what each rank would get in float64, from inputs that nothing has quantized."""
        wide = (_decoded(x).astype(np.float64) for x in originals)
        if self.op == "all_gather":
            return [np.concatenate(list(wide))] * len(results)
        total = sum(wide, np.zeros(originals[0].shape))
        if self.op == "all_reduce":
            return [total] * len(results)
        blocks = np.split(total.ravel(), np.cumsum([result.size for result in results])[:-1])
        return [block.reshape(result.shape) for block, result in zip(blocks, results, strict=True)]


def _decoded(x: Tensor) -> Array:
    return x.dequantize() if isinstance(x, QuantizedTensor) else x
