"""What an experiment tells."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from mc2emu.collectives._collective import Collective
from mc2emu.formats._dtypes import BFLOAT16
from mc2emu.fused._call import Fused
from mc2emu.machines._files import parse_machine
from mc2emu.machines._machine import Machine
from mc2emu.study._measures import Errors
from mc2emu.study.goldens._dumps import Verdict
from mc2emu.tiling._turns import Cut
from mc2emu.timing._predict import predict
from mc2emu.timing._prediction import Prediction
from mc2emu.timing._traffic import bytes_sent


@dataclass(frozen=True, kw_only=True)
class MatmulReport:
    """What the report of a fused operator adds."""

    m: int
    k: int
    n: int
    operands: str
    turns: Cut
    debug_mode: int
    # None where the products' bits are defined, and so are part of the comparison.
    products_within_float32_error: bool | None


@dataclass(frozen=True, kw_only=True)
class Report:
    """The fields are the keys of `mc2emu run --json`."""

    op: str
    input: str
    shape: tuple[int, ...]
    matmul: MatmulReport | None = None
    ranks: int
    algorithm: str
    format: str
    scale_rule: str
    partial_format: str | None
    rounds_partial_sums: bool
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
    machine: Machine
    predicted: Prediction
    saved_case: str | None = None
    expect: Verdict | None = None


def shared_fields(
    call: Collective | Fused, machine: str, sent: Iterable[int], seconds: Iterable[float]
) -> dict[str, Any]:
    """Return the fields that every operator fills alike, given each rank's bytes and host time."""
    turn, parsed = call.turn if isinstance(call, Fused) else call, parse_machine(machine)
    calls = [job.call for job in call.jobs() if job.call] if isinstance(call, Fused) else [call]
    return call.describe() | {
        "ranks": turn.ranks,
        "rounds_partial_sums": turn.rounds_partial_sums,
        "wire_bytes": sum(sent),
        "wire_bytes_bfloat16": _bfloat16_bytes(calls),
        "host_time_ms": 1000 * max(seconds),
        "machine": parsed,
        "predicted": predict(call, parsed),
    }


def _bfloat16_bytes(calls: Iterable[Collective]) -> int:
    """Count what all ranks would send if the calls were in plain bfloat16."""
    plain = (
        replace(c, payload=BFLOAT16, partial=BFLOAT16, gather=BFLOAT16, out=BFLOAT16) for c in calls
    )
    return sum(count * int(bytes_sent(call).sum()) for call, count in Counter(plain).items())
