"""The public functions that predict a call from its sizes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from mc2emu._arguments import check_given, one_of
from mc2emu._operators import EVERY_COLLECTIVE, ROUTED
from mc2emu.formats._format import EncodingLike, Format, parse_encoding
from mc2emu.machines._files import MachineLike
from mc2emu.machines._machine import AutoRule
from mc2emu.machines._scope import Scope
from mc2emu.machines._target import Target
from mc2emu.timing._plan import Plan, call_of
from mc2emu.timing._predict import predict
from mc2emu.timing._prediction import Prediction


def predict_collective(
    op: str,
    *,
    shape: Sequence[int] | int,
    format: EncodingLike,
    ranks: int,
    machine: MachineLike | None = None,
    dtype: DTypeLike | None = "bfloat16",
    scale_rule: str = "floor",
    engine: str | None = None,
    places: Iterable[int] | None = None,
    **options: Any,
) -> Prediction:
    """Predict a collective of one rank's `shape`, with its options.

    A `machine` chooses the defaults, as it does for a Communicator. Without one, the call has
    mc2emu's defaults, and is timed on atlas-a2.
    For a quantized `format` the time includes quantizing from `dtype`, and in an all-gather or
    all-to-all also dequantizing. Pass `dtype=None` for an already quantized tensor, to omit both.
    `engine` defaults to the machine's choice. `places` gives each rank's die; by default 0, 1, ...

    >>> plain, quantized = (
    ...     predict_collective("reduce_scatter", shape=(8192, 8192), format=name, ranks=8)
    ...     for name in ("bfloat16", "mxfp8")
    ... )
    >>> quantized.time_us < plain.time_us, quantized.bound, quantized.refusals
    (True, 'links', ('atlas-a2 has no quant_reduce_scatter',))
    """
    operator = EVERY_COLLECTIVE[one_of(op, "op", EVERY_COLLECTIVE)].check_options(options)
    payload = parse_encoding(format, "format")
    held = dtype if dtype is not None and isinstance(payload, Format) else payload
    check_given(shape=shape, ranks=ranks)
    workload = operator.workload.of(operator, ranks, {"shape": shape, "dtype": held})
    npu, named = target = workload.target(machine, places)
    if engine is not None:
        rule = AutoRule((Scope(operator.contract.name, ()),), str(engine).lower())
        target = Target(replace(npu, auto=(rule, *npu.auto)), named)
    options |= {"comm_format": payload, "scale_rule": scale_rule}
    return predict(workload.call(workload.explicit(options, target), target))


def predict_fused(plan: Plan) -> Prediction:
    """Predict a fused operator, with the turns of `plan.msg` on `plan.machine`.

    >>> from mc2emu import plan
    >>> p = plan("matmul_all_reduce", m=8192, k=3584, n=8192, ranks=8, dtype="bfloat16")
    >>> predict_fused(p).speedup > 1.5
    True
    """
    return predict(call_of(plan))


def predict_moe(
    op: str,
    *,
    ranks: int | None = None,
    tokens: int | None = None,
    hidden: int | None = None,
    experts: int | None = None,
    top_k: int | None = None,
    n: int | None = None,
    skew: float | None = None,
    expert_ids: Sequence[ArrayLike] | None = None,
    dtype: DTypeLike = "bfloat16",
    seed: int = 0,
    machine: MachineLike | None = None,
    places: Iterable[int] | None = None,
    **options: Any,
) -> Prediction:
    """Predict an expert-parallel operator, given its non-tensor options.

    By default each of 8 ranks has 128 tokens of 7,168 elements, each routed to 8 of 256 experts.
    `expert_ids` holds a (tokens, top_k) array for each rank. Without it the ids are random, with
    the i-th most popular expert drawn in proportion to 1 / i^skew. In a grouped matmul, `n` is the
    width on the experts' side (256 by default).

    >>> even, skewed = (predict_moe("moe_dispatch", skew=x, machine="atlas-a3") for x in (0, 1.5))
    >>> skewed.time_us > 1.5 * even.time_us
    True
    """
    operator = ROUTED[one_of(op, "op", ROUTED)].check_options(options)
    sizes = {"tokens": tokens, "hidden": hidden, "experts": experts, "top_k": top_k, "n": n}
    router = {"skew": skew, "expert_ids": expert_ids, "dtype": dtype, "seed": seed}
    workload = operator.workload.of(operator, ranks, sizes | router)
    return predict(workload.bound(options, machine, places))
