"""The report of an experiment."""

from __future__ import annotations

from dataclasses import dataclass

from mc2emu.machines._machine import Machine
from mc2emu.study._measures import Errors
from mc2emu.study.goldens._dumps import DumpComparison
from mc2emu.study.run._alternative import Alternative
from mc2emu.tiling._turns import Cut
from mc2emu.timing._prediction import Prediction


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class RoutingReport:
    """What the report of an expert-parallel operator adds."""

    experts: int
    top_k: int
    rows_by_rank: list[int]  # how many rows each rank's experts receive


@dataclass(frozen=True, kw_only=True)
class Report:
    """The fields are the keys of `mc2emu run --json`."""

    op: str
    input: str
    shape: tuple[int, ...]
    matmul: MatmulReport | None = None
    routing: RoutingReport | None = None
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
    # The share of the elements in which the ranks' results differ, where all get the same tensor.
    ranks_differ: float | None
    error: Errors
    wire_bytes: int
    wire_bytes_bfloat16: int
    host_time_ms: float
    output: str | None
    machine: Machine
    as_device: bool
    predicted: Prediction
    alternative: Alternative | None = None
    saved_case: str | None = None
    expect: DumpComparison | None = None
