"""The one table of operators, and the functions that bind a call of one.

Nothing but an operator's own file and this table may test its name. Other code asks the contract or
the family, so that a new row works in every command and in the predictor.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

from mc2emu.algorithms._contracts import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    REDUCE_SCATTER,
    Contract,
)
from mc2emu.collectives._collective import Collective, collective
from mc2emu.formats._format import Encoding, Format
from mc2emu.fused._add_rms_norm import MatmulReduceNorm
from mc2emu.fused._call import MKN, Fused, Kinds
from mc2emu.fused._gather_matmul import GatherMatmul
from mc2emu.fused._matmul_reduce import MatmulReduce
from mc2emu.fused._options import AllReduceOptions, MatmulOptions, ReduceScatterOptions


class Operator(NamedTuple):
    """A row of the table."""

    name: str
    contract: Contract
    options: Set[str]
    family: type[Fused] | None = None  # of a fused operator
    vendor_algorithm: str | None = None  # of the vendor's name for a collective of quantized sums


_SUM = {"algorithm", "out_dtype", "partial_format", "deterministic"}
_MATMUL, _SCATTER, _REDUCE = (
    set(options.__annotations__)
    for options in (MatmulOptions, ReduceScatterOptions, AllReduceOptions)
)

OPERATORS = {
    row.name: row
    for row in [
        Operator("reduce_scatter", REDUCE_SCATTER, _SUM),
        Operator("all_reduce", ALL_REDUCE, _SUM | {"gather_format"}),
        Operator("all_gather", ALL_GATHER, {"algorithm"}),
        Operator("all_to_all", ALL_TO_ALL, {"algorithm", "send_counts"}),
        Operator("matmul_all_reduce", ALL_REDUCE, _REDUCE, MatmulReduce),
        Operator("matmul_reduce_scatter", REDUCE_SCATTER, _SCATTER, MatmulReduce),
        Operator("all_gather_matmul", ALL_GATHER, _MATMUL | {"return_gathered"}, GatherMatmul),
        Operator(
            "matmul_all_reduce_add_rms_norm", ALL_REDUCE, _REDUCE | {"epsilon"}, MatmulReduceNorm
        ),
        Operator("quant_all_reduce", ALL_REDUCE, {"out_dtype"}, vendor_algorithm="oneshot"),
        Operator(
            "quant_reduce_scatter", REDUCE_SCATTER, {"out_dtype"}, vendor_algorithm="fullmesh"
        ),
    ]
}
# Those of a Communicator, and among them the two kinds.
METHODS = {name: row for name, row in OPERATORS.items() if not row.vendor_algorithm}
COLLECTIVES = {name: row for name, row in METHODS.items() if not row.family}
FUSED = {name: row for name, row in METHODS.items() if row.family}
SUMS = {name: row for name, row in OPERATORS.items() if row.contract.reduces and not row.family}


def operator_named(op: str, among: Mapping[str, Operator], options: Iterable[str] = ()) -> Operator:
    """Return a row, having checked that it has options of these names."""
    if op not in among:
        raise ValueError(f"op must be one of {', '.join(among)}, got {op!r}")
    if stray := set(options) - among[op].options:
        raise TypeError(f"{op} has no option {min(stray)!r}")
    return among[op]


def bind_collective(
    op: str,
    ranks: int,
    shape: tuple[int, ...],
    payload: Encoding,
    scale_rule: str,
    options: Mapping[str, Any],
    among: Mapping[str, Operator] = COLLECTIVES,
) -> Collective:
    """Return the call in which every rank has a tensor of this shape and encoding."""
    row = operator_named(op, among, options)
    given = {"algorithm": row.vendor_algorithm, **options}
    return collective(row.contract, ranks, shape, payload, scale_rule, given)


def bind_fused(op: str, ranks: int, shape: MKN, kinds: Kinds, options: Mapping[str, Any]) -> Fused:
    """Return the call in which every rank multiplies (m, k) by (k, n), of these kinds."""
    row = operator_named(op, FUSED, options)
    assert row.family is not None
    return row.family.bind(op, row.contract, ranks, shape, kinds, options)


def vendor_name(call: Collective | Fused) -> str:
    """Name the vendor's operator that a call would be."""
    if isinstance(call, Collective) and isinstance(call.payload, Format):
        for row in SUMS.values():
            if row.vendor_algorithm and row.contract is call.contract:
                return row.name
    return call.op
