"""Judges an experiment's outcome: against the reference, exact arithmetic and bfloat16."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mc2emu import reference
from mc2emu.collectives._program import wire_bytes
from mc2emu.formats._dtypes import BFLOAT16, Array
from mc2emu.formats._tensor import QuantizedTensor, Tensor
from mc2emu.study._experiment import Experiment, Outcome
from mc2emu.study._measures import Errors, count_mismatches, measure


@dataclass(frozen=True)
class Report:
    """What `mc2emu run` tells. The fields are the keys of its JSON."""

    op: str
    ranks: int
    algorithm: str
    input: str
    shape: tuple[int, ...]
    format: str
    scale_rule: str
    partial_format: str | None
    gather_format: str | None
    out_dtype: str | None
    deterministic: bool
    matches_reference: bool
    mismatches: int
    error: Errors
    wire_bytes: int
    wire_bytes_bfloat16: int
    host_time_ms: float
    output: str | None


def judge(experiment: Experiment, outcomes: Sequence[Outcome]) -> Report:
    """Report on every rank's outcome."""
    op, ranks = experiment.op, len(outcomes)
    # From the originals, so that the reference checks the quantizer as well.
    payloads = [experiment.payload(o.original, reference.quantize) for o in outcomes]
    wanted = getattr(reference, op)(payloads, **experiment.options)
    mismatches = sum(count_mismatches(o.result, w) for o, w in zip(outcomes, wanted, strict=True))

    call = experiment.call(payloads[0], ranks)
    gathers = op == "all_gather"
    if gathers:
        call = replace(call, lengths=tuple(payload.shape[0] for payload in payloads))
    baseline = replace(call, payload=BFLOAT16, partial=BFLOAT16, gather=BFLOAT16, out=BFLOAT16)
    results = [_decoded(outcome.result) for outcome in outcomes]
    return Report(
        op=op,
        ranks=ranks,
        algorithm=call.algorithm.name,
        input=str(experiment.source),
        shape=payloads[0].shape,
        format=str(call.payload),
        scale_rule=call.scale_rule,
        partial_format=None if gathers else str(call.partial),
        gather_format=str(call.gather) if op == "all_reduce" and call.algorithm.gathers else None,
        out_dtype=None if gathers else str(call.out),
        deterministic=call.deterministic,
        matches_reference=mismatches == 0,
        mismatches=mismatches,
        error=measure(results, _exact(op, [outcome.original for outcome in outcomes], results)),
        wire_bytes=sum(outcome.bytes_sent for outcome in outcomes),
        wire_bytes_bfloat16=wire_bytes(baseline),
        host_time_ms=1000 * max(outcome.host_seconds for outcome in outcomes),
        output=experiment.output,
    )


@np.errstate(all="ignore")
def _exact(op: str, originals: Sequence[Tensor], results: Sequence[Array]) -> list[Array]:
    """Return what each rank would get in float64, from inputs that nothing has quantized."""
    if op == "all_gather":
        return [np.concatenate([_decoded(x).astype(np.float64) for x in originals])] * len(results)
    total = np.zeros(originals[0].shape)
    for x in originals:
        total += _decoded(x).astype(np.float64)
    if op == "all_reduce":
        return [total] * len(results)
    blocks = np.split(total.ravel(), np.cumsum([result.size for result in results])[:-1])
    return [block.reshape(result.shape) for block, result in zip(blocks, results, strict=True)]


def _decoded(x: Tensor) -> Array:
    return x.dequantize() if isinstance(x, QuantizedTensor) else x
