"""Reduce-scatter, all-reduce and all-gather."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mc2emu.formats._dtypes import Array
from mc2emu.formats._format import EncodingLike, Format, parse_encoding
from mc2emu.formats._layout import byte_count, whole
from mc2emu.formats._levels import LevelsLike, parse_levels
from mc2emu.formats._tensor import QuantizedTensor, Spec, Tensor, as_tensor, spec_of
from mc2emu.machines._chips import A950, chip_of
from mc2emu.machines._files import MachineLike
from mc2emu.machines._scope import CallFacts
from mc2emu.machines._target import Places, ranks_in_a_server
from mc2emu.reference._chips import (
    ChipSumRules,
    default_algorithm,
    hccl_chip_sum,
    in_levels,
    named_machine,
    placed_algorithm,
    ruling,
)
from mc2emu.reference._orders import AlgorithmSpec, reference_algorithm
from mc2emu.reference._quantize import from_parts, parts_of
from mc2emu.reference._reduction import Reduction


def reduce_scatter(
    inputs: Sequence[Tensor],
    *,
    algorithm: AlgorithmSpec = None,
    out_dtype: DTypeLike | None = None,
    wire_format: EncodingLike | None = None,
    partial_format: LevelsLike | None = None,
    deterministic: bool | str = False,
    seed: int | None = None,
    machine: MachineLike | None = None,
    places: Places = None,
) -> list[Array]:
    """Compute what Communicator.reduce_scatter returns on each rank."""
    options = algorithm, out_dtype, partial_format, None, deterministic, seed, wire_format
    return reduction(
        "reduce_scatter", inputs, *options, named_machine(machine, places)
    ).reduce_scatter()


def all_reduce(
    inputs: Sequence[Tensor],
    *,
    algorithm: AlgorithmSpec = None,
    out_dtype: DTypeLike | None = None,
    wire_format: EncodingLike | None = None,
    partial_format: LevelsLike | None = None,
    deterministic: bool | str = False,
    gather_format: EncodingLike | None = None,
    seed: int | None = None,
    machine: MachineLike | None = None,
    places: Places = None,
) -> list[Array]:
    """Compute what Communicator.all_reduce returns on each rank."""
    options = algorithm, out_dtype, partial_format, gather_format, deterministic, seed, wire_format
    return reduction("all_reduce", inputs, *options, named_machine(machine, places)).all_reduce()


def reduction(
    op: str,
    inputs: Sequence[Tensor],
    algorithm: AlgorithmSpec = None,
    out_dtype: DTypeLike | None = None,
    partial_format: LevelsLike | None = None,
    gather_format: EncodingLike | None = None,
    deterministic: bool | str = False,
    seed: int | None = None,
    wire_format: EncodingLike | None = None,
    machine: MachineLike | None = None,
) -> Reduction:
    """Set up an all_reduce, a reduce_scatter or a reduce, with a machine's defaults."""
    inputs = checked_inputs(inputs, first_axis=0)
    size, x, chip_sum, to_all = len(inputs), inputs[0], None, op == "all_reduce"
    sent, gathers = spec_of(x), gather_format is not None
    if wire_format is not None:
        out = x.dtype if out_dtype is None and isinstance(x, np.ndarray) else out_dtype
        sent = Spec(x.shape, parse_encoding(wire_format, "wire_format"))
        has_gather = algorithm in (None, "auto") or reference_algorithm(algorithm).gathers
        if to_all and size > 1 and has_gather and not gathers and out is not None:
            gathers = sent.encoding != parse_encoding(out, "out_dtype")
            gather_format = wire_format if gathers else None
    formats = partial_format, gather_format
    if device := named_machine(machine):
        quantized = isinstance(x, QuantizedTensor)
        call = CallFacts(f"quant_{op}" if quantized else op, sum_facts(sent, *formats))
        phase = op if to_all else "reduce_scatter"
        if rule := ruling(device, size, call, op, phase, deterministic, gathers):
            chosen = str(rule.algorithm)
        else:
            is_vendors = chip_of(device) is A950 and quantized and to_all and not gathers
            chosen = default_algorithm(device, quantizes(x, wire_format, *formats), deterministic)
            chosen = in_levels("oneshot" if is_vendors else chosen, device, size, deterministic)
        algorithm = chosen if (is_free := algorithm in (None, "auto")) else algorithm
        own, usual = (placed_algorithm(spec, device, size) for spec in (algorithm, chosen))
        if is_free and not own.reorderable:  # a rule's algorithm that has one order as it is
            deterministic = False
        if rule and (rule.slices or rule.order) and own == usual:
            width, window = ranks_in_a_server(device, size), int(device.window_mib * 2**20)
            chip_sum = ChipSumRules(slices=rule.slices, order=rule.order, window=window)
            chip_sum = chip_sum._replace(server_ranks=width if rule.order else None)
    own = placed_algorithm(algorithm, device, size)
    chip_sum = chip_sum or hccl_chip_sum(device if wire_format is None else None, own, size)
    return Reduction(inputs, own, chip_sum, out_dtype, *formats, deterministic, seed, wire_format)


def sum_facts(x: Spec, partial: LevelsLike | None, gather: EncodingLike | None) -> dict[str, Any]:
    """Describe a sum of `x` for a machine's rules."""
    partials = ",".join(
        map(str, parse_levels(x.encoding if partial is None else partial, "partial_format"))
    )
    gathered = None if gather is None else parse_encoding(gather, "gather_format")
    facts = {
        "bytes": byte_count(x.encoding, whole(x.shape)),
        "partial_format": "same" if partials == str(x.encoding) else partials,
        "gather_format": str(gathered) if isinstance(gathered, Format) else "plain",
    }
    if isinstance(x.encoding, Format):
        return facts | {"format": str(x.encoding), "h": x.shape[-1]}
    return facts | {"format": "plain", "dtype": str(x.encoding)}


def all_gather(
    inputs: Sequence[Tensor],
    *,
    algorithm: AlgorithmSpec = None,
    machine: MachineLike | None = None,
) -> list[Any]:
    """Compute what Communicator.all_gather returns on each rank, under any algorithm or chip."""
    inputs = checked_inputs(inputs, first_axis=1)
    check_offered("all_gather", algorithm, machine, len(inputs))
    return [joined(inputs) for _ in inputs]


def check_offered(op: str, algorithm: Any, machine: MachineLike | None, size: int) -> None:
    """Check the algorithm and the machine of a collective whose result neither changes."""
    if not (named_machine(machine) and algorithm == "auto"):
        placed_algorithm(algorithm, named_machine(machine), size).check(op, size)


def quantizes(x: Tensor | None, *formats: LevelsLike | None) -> bool:
    """Tell whether a tensor is quantized, or any of some formats is."""
    named = (x for spec in formats if spec is not None for x in parse_levels(spec, "format"))
    return isinstance(x, QuantizedTensor) or any(isinstance(each, Format) for each in named)


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Join tensors of one kind along axis 0."""
    quantized = [x for x in parts if isinstance(x, QuantizedTensor)]
    if not quantized:
        return np.concatenate([np.asarray(x) for x in parts])
    first = quantized[0]
    lengths = [q.shape[0] for q in quantized if q.shape[0]]
    if len(first.shape) == 1 and any(length % first.format.group for length in lengths[:-1]):
        raise ValueError(f"1-D {first.format} tensors join only between groups, got {lengths}")
    planes = zip(*map(parts_of, quantized), strict=True)
    return from_parts(map(np.concatenate, planes), first, sum(lengths))


def checked_inputs(inputs: Sequence[Tensor], first_axis: int) -> list[Tensor]:
    """Check that the ranks' inputs have one encoding, and the same shape from `first_axis` on."""
    inputs = list(map(as_tensor, inputs))
    if len(inputs) == 0:
        raise ValueError("inputs must hold one tensor for each rank, got none")
    kinds = [
        f"{x.format} {x.scale_rule} {x.shape[first_axis:]}"
        if isinstance(x, QuantizedTensor)
        else f"{x.dtype.name} {x.shape[first_axis:]}"
        for x in inputs
    ]
    for rank, kind in enumerate(kinds):
        if kind != kinds[0]:
            raise ValueError(f"the inputs differ: rank 0 has {kinds[0]}, rank {rank} has {kind}")
    return inputs
