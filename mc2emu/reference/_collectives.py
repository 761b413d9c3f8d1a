"""Reduce-scatter, all-reduce and all-gather."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mc2emu.formats._dtypes import Array
from mc2emu.formats._format import EncodingLike, Format
from mc2emu.formats._levels import LevelsLike, parse_levels
from mc2emu.formats._tensor import QuantizedTensor, Tensor, as_tensor
from mc2emu.machines._chips import A950, chip_of, parse_device
from mc2emu.machines._files import MachineLike
from mc2emu.reference._chips import default_algorithm, hccl_chip_sum, in_levels
from mc2emu.reference._orders import OwnAlgorithm, stated
from mc2emu.reference._quantize import from_parts, parts_of
from mc2emu.reference._reduction import Reduction


def reduce_scatter(
    inputs: Sequence[Tensor],
    *,
    algorithm: str | OwnAlgorithm | None = None,
    out_dtype: DTypeLike | None = None,
    partial_format: LevelsLike | None = None,
    deterministic: bool = False,
    seed: int | None = None,
    machine: MachineLike | None = None,
) -> list[Array]:
    """Compute what Communicator.reduce_scatter returns on each rank."""
    inputs, device = checked_inputs(inputs, first_axis=0), parse_device(machine)
    if algorithm is None:
        algorithm = default_algorithm(device, quantizes(inputs[0], partial_format), deterministic)
        algorithm = in_levels(algorithm, device, len(inputs), deterministic)
    chip_sum = hccl_chip_sum(device, algorithm := stated(algorithm), len(inputs))
    formats = partial_format, None
    return Reduction(
        inputs, algorithm, chip_sum, out_dtype, *formats, deterministic, seed
    ).reduce_scatter()


def all_reduce(
    inputs: Sequence[Tensor],
    *,
    algorithm: str | OwnAlgorithm | None = None,
    out_dtype: DTypeLike | None = None,
    partial_format: LevelsLike | None = None,
    deterministic: bool = False,
    gather_format: EncodingLike | None = None,
    seed: int | None = None,
    machine: MachineLike | None = None,
) -> list[Array]:
    """Compute what Communicator.all_reduce returns on each rank."""
    inputs, device = checked_inputs(inputs, first_axis=0), parse_device(machine)
    formats = partial_format, gather_format
    if algorithm is None:
        algorithm = default_algorithm(device, quantizes(inputs[0], *formats), deterministic)
        if chip_of(device) is A950 and quantizes(inputs[0]) and gather_format is None:
            algorithm = "oneshot"
        algorithm = in_levels(algorithm, device, len(inputs), deterministic)
    chip_sum = hccl_chip_sum(device, algorithm := stated(algorithm), len(inputs))
    return Reduction(
        inputs, algorithm, chip_sum, out_dtype, *formats, deterministic, seed
    ).all_reduce()


def all_gather(
    inputs: Sequence[Tensor],
    *,
    algorithm: str | OwnAlgorithm | None = None,
    machine: MachineLike | None = None,
) -> list[Any]:
    """Compute what Communicator.all_gather returns on each rank, under any algorithm or chip."""
    inputs = checked_inputs(inputs, first_axis=1)
    parse_device(machine)
    stated(algorithm).check("all_gather", len(inputs))
    return [joined(inputs) for _ in inputs]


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
