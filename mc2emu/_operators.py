"""The table of operators, and the functions that bind arguments to a call.

Only an operator's own file and this table may compare its name. Other code queries the contract or
the family, so that a new row works in every command and in the predictor.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple, TypeAlias

from mc2emu.algorithms._contracts import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    REDUCE_SCATTER,
    Contract,
)
from mc2emu.collectives._collective import Collective, collective
from mc2emu.formats._format import Encoding, Format
from mc2emu.formats._tensor import Tensor
from mc2emu.fused._add_rms_norm import MatmulReduceNorm
from mc2emu.fused._all_to_all import AllToAllMatmul, MatmulAllToAll
from mc2emu.fused._call import MKN, Fused, Kinds
from mc2emu.fused._gather_matmul import GatherMatmul
from mc2emu.fused._matmul_reduce import MatmulReduce
from mc2emu.fused._options import AllReduceOptions, MatmulOptions, ReduceScatterOptions
from mc2emu.moe._call import Routed, RoutedWork
from mc2emu.moe._combine import CombineNormWork, CombineWork
from mc2emu.moe._dispatch import DispatchWork
from mc2emu.moe._grouped import ExchangeThenMultiply, MultiplyThenExchange
from mc2emu.moe._options import CombineOptions, DispatchOptions, GroupedOptions
from mc2emu.npu._matmul import Matmul

AnyCall: TypeAlias = Collective | Fused | Routed


class Operator(NamedTuple):
    """A row of the table."""

    name: str
    contract: Contract
    options: Set[str]
    family: type[Fused] | None = None  # set for a fused operator
    vendor_algorithm: str | None = None  # set for the vendor's quant_* operators, which fix it
    work: type[RoutedWork] | None = None  # set for an expert-parallel operator


_SUM = {"algorithm", "out_dtype", "partial_format", "deterministic"}
_MATMUL, _SCATTER, _REDUCE = (
    set(options.__annotations__)
    for options in (MatmulOptions, ReduceScatterOptions, AllReduceOptions)
)
_DISPATCH, _COMBINE, _GROUPED = (
    set(options.__annotations__) for options in (DispatchOptions, CombineOptions, GroupedOptions)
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
        Operator("matmul_all_to_all", ALL_TO_ALL, _MATMUL, MatmulAllToAll),
        Operator("all_to_all_matmul", ALL_TO_ALL, _MATMUL | {"return_gathered"}, AllToAllMatmul),
        Operator("moe_dispatch", ALL_TO_ALL, _DISPATCH, work=DispatchWork),
        Operator("moe_combine", ALL_TO_ALL, _COMBINE, work=CombineWork),
        Operator(
            "moe_combine_add_rms_norm", ALL_TO_ALL, _COMBINE | {"epsilon"}, work=CombineNormWork
        ),
        Operator(
            "alltoallv_gmm", ALL_TO_ALL, _GROUPED | {"return_permuted"}, work=ExchangeThenMultiply
        ),
        Operator("gmm_alltoallv", ALL_TO_ALL, _GROUPED, work=MultiplyThenExchange),
        Operator("quant_all_reduce", ALL_REDUCE, {"out_dtype"}, vendor_algorithm="oneshot"),
        Operator(
            "quant_reduce_scatter", REDUCE_SCATTER, {"out_dtype"}, vendor_algorithm="fullmesh"
        ),
    ]
}
# The operators that are methods of Communicator, and then their three kinds.
METHODS = {name: row for name, row in OPERATORS.items() if not row.vendor_algorithm}
COLLECTIVES = {name: row for name, row in METHODS.items() if not row.family and not row.work}
FUSED = {name: row for name, row in METHODS.items() if row.family}
ROUTED = {name: row for name, row in METHODS.items() if row.work}
SUMS = {name: row for name, row in OPERATORS.items() if row.contract.reduces and not row.family}


def operator_named(op: str, among: Mapping[str, Operator], options: Iterable[str] = ()) -> Operator:
    """Look up `op` in `among`, and check that it accepts all of `options`."""
    if op not in among:
        raise ValueError(f"op must be one of {', '.join(among)}, got {op!r}")
    if unknown := set(options) - among[op].options:
        known = ", ".join(sorted(among[op].options))
        raise TypeError(f"{op} has no option {min(unknown)!r}; it takes {known}")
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
    """Bind a collective in which every rank has a tensor of this shape and encoding."""
    row = operator_named(op, among, options)
    given = {"algorithm": row.vendor_algorithm, **options}
    return collective(row.contract, ranks, shape, payload, scale_rule, given)


def bind_fused(op: str, ranks: int, shape: MKN, kinds: Kinds, options: Mapping[str, Any]) -> Fused:
    """Bind a fused call in which every rank multiplies (m, k) by (k, n), encoded as `kinds`."""
    row = operator_named(op, FUSED, options)
    assert row.family is not None
    return row.family.bind(op, row.contract, ranks, shape, kinds, options)


def matmul_of(op: str, ranks: int, a: Tensor, b: Tensor, options: Mapping[str, Any]) -> Matmul:
    """Check one rank's tensors for a fused operator, and return its matmul."""
    family = operator_named(op, FUSED, options).family  # reports an unknown option first
    assert family is not None
    return Matmul(family.as_multiplied(a, ranks), b, options)


def work_of(op: str, options: Iterable[str] = ()) -> type[RoutedWork]:
    """Return the class that runs an expert-parallel operator, after checking `options`."""
    work = operator_named(op, ROUTED, options).work
    assert work is not None
    return work


def vendor_name(call: AnyCall) -> str:
    """Return the name of the vendor's operator that corresponds to a call."""
    if isinstance(call, Collective) and isinstance(call.payload, Format):
        for row in SUMS.values():
            if row.vendor_algorithm and row.contract is call.contract:
                return row.name
    return call.op
