"""The table of operators.

Only an operator's own files and this table may test its name or its family. Other code asks the
Call or the Workload, so that a new row works in every command and in the predictor.
"""

from __future__ import annotations

from typing import Any

from mc2emu.algorithms._contracts import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    BROADCAST,
    GATHER,
    REDUCE,
    REDUCE_SCATTER,
    SCATTER,
    SEND,
    Contract,
)
from mc2emu.calls._call import Call, Operator
from mc2emu.calls._collective import CollectiveCall
from mc2emu.calls._kernels import AttentionKernel, GroupedKernel, MatmulKernel, VectorKernel
from mc2emu.calls._matmul import LocalMatmul
from mc2emu.calls._workload import CollectiveWorkload, MatmulWorkload
from mc2emu.fused._add_rms_norm import MatmulReduceNorm
from mc2emu.fused._all_to_all import AllToAllMatmul, MatmulAllToAll
from mc2emu.fused._gather_matmul import GatherMatmul
from mc2emu.fused._matmul_reduce import MatmulReduce
from mc2emu.fused._options import (
    AllReduceOptions,
    LocalOptions,
    MatmulOptions,
    ReduceScatterOptions,
)
from mc2emu.moe._combine import Combine, CombineNorm
from mc2emu.moe._dispatch import Dispatch
from mc2emu.moe._grouped import ExchangeThenMultiply, MultiplyThenExchange
from mc2emu.moe._options import CombineOptions, DispatchOptions, GroupedOptions
from mc2emu.moe._workload import CombineWorkload, DispatchWorkload, GroupedWorkload, ReturnWorkload

_SUM = "algorithm", "out_dtype", "partial_format", "deterministic"


def _collective(contract: Contract, *options: str, ranks: int | None = None) -> Operator:
    return Operator(contract.name, CollectiveCall, CollectiveWorkload, contract, {*options}, ranks)


def _quant(contract: Contract) -> Operator:
    """The vendor's sum of quantized tensors, whose algorithm is fixed."""
    row = f"quant_{contract.name}", CollectiveCall, CollectiveWorkload, contract
    return Operator(*row, {"out_dtype"}, machine="ascend-950")


def _fused(name: str, family: type[Call], contract: Contract, options: Any, *more: str) -> Operator:
    return Operator(name, family, MatmulWorkload, contract, {*options.__annotations__, *more})


def _routed(name: str, family: type[Call], workload: Any, options: Any, *more: str) -> Operator:
    return Operator(name, family, workload, ALL_TO_ALL, {*options.__annotations__, *more})


def _kernel(name: str, family: type[Call], sizes: str) -> Operator:
    no_workload: Any = None
    return Operator(name, family, no_workload, ALL_GATHER, {"dtype", *sizes.split()}, 1)


def _by_name(*rows: Operator) -> dict[str, Operator]:
    return {row.name: row for row in rows}


# A Communicator has a method for each row of the first three parts.
COLLECTIVES = _by_name(
    _collective(REDUCE_SCATTER, *_SUM, "wire_format"),
    _collective(ALL_REDUCE, *_SUM, "wire_format", "gather_format"),
    _collective(ALL_GATHER, "algorithm"),
    _collective(ALL_TO_ALL, "algorithm", "send_counts"),
)
FUSED = _by_name(
    _fused("matmul_all_reduce", MatmulReduce, ALL_REDUCE, AllReduceOptions),
    _fused("matmul_reduce_scatter", MatmulReduce, REDUCE_SCATTER, ReduceScatterOptions),
    _fused("all_gather_matmul", GatherMatmul, ALL_GATHER, MatmulOptions, "return_gathered"),
    _fused(
        "matmul_all_reduce_add_rms_norm", MatmulReduceNorm, ALL_REDUCE, AllReduceOptions, "epsilon"
    ),
    _fused("matmul_all_to_all", MatmulAllToAll, ALL_TO_ALL, MatmulOptions),
    _fused("all_to_all_matmul", AllToAllMatmul, ALL_TO_ALL, MatmulOptions, "return_gathered"),
)
ROUTED = _by_name(
    _routed("moe_dispatch", Dispatch, DispatchWorkload, DispatchOptions),
    _routed("moe_combine", Combine, CombineWorkload, CombineOptions),
    _routed("moe_combine_add_rms_norm", CombineNorm, CombineWorkload, CombineOptions, "epsilon"),
    _routed(
        "alltoallv_gmm", ExchangeThenMultiply, GroupedWorkload, GroupedOptions, "return_permuted"
    ),
    _routed("gmm_alltoallv", MultiplyThenExchange, ReturnWorkload, GroupedOptions),
)
ROOTED = _by_name(
    _collective(BROADCAST, "root"),
    _collective(REDUCE, *_SUM, "gather_format", "root"),
    _collective(GATHER, "root"),
    _collective(SCATTER, "root"),
    _collective(SEND, "root", ranks=2),
)
_QUANT = _by_name(_quant(ALL_REDUCE), _quant(REDUCE_SCATTER))
_MATMUL = Operator(
    "matmul", LocalMatmul, MatmulWorkload, ALL_GATHER, {*LocalOptions.__annotations__}, 1
)

OPERATORS = COLLECTIVES | FUSED | ROUTED | ROOTED | _QUANT | _by_name(_MATMUL)
EVERY_COLLECTIVE = COLLECTIVES | ROOTED | _QUANT
SUMS = {name: row for name, row in (COLLECTIVES | _QUANT).items() if row.contract.reduces}

# The kernels of one device are only timed, from sizes. No command runs them.
KERNELS = _by_name(
    _kernel("matmul", MatmulKernel, "m k n b_dtype out_dtype transpose_b"),
    _kernel("grouped_matmul", GroupedKernel, "groups k n b_dtype out_dtype transpose_b"),
    _kernel(
        "attention",
        AttentionKernel,
        "sequences heads kv_heads head_dim value_dim causal backward shares_cache",
    ),
    _kernel("vector", VectorKernel, "kernel read written elements width"),
)
