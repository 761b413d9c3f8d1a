"""All-to-all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mc2emu.formats._dtypes import Array, as_array
from mc2emu.formats._tensor import QuantizedTensor, Tensor
from mc2emu.machines._files import MachineLike
from mc2emu.reference._collectives import check_offered, checked_inputs, joined
from mc2emu.reference._orders import AlgorithmSpec
from mc2emu.reference._quantize import from_parts, parts_of, quantize


def all_to_all(
    inputs: Sequence[Tensor],
    *,
    send_counts: Any = None,
    algorithm: AlgorithmSpec = None,
    return_counts: bool = False,
    machine: MachineLike | None = None,
) -> list[Any]:
    """Compute what Communicator.all_to_all returns on each rank; no algorithm or chip changes it.

    `send_counts` has each rank's counts or None, or is one list of counts for all ranks.
    """
    inputs, size = checked_inputs(inputs, first_axis=1), len(inputs)
    check_offered("all_to_all", algorithm, machine, size)
    if send_counts is None or all(x is not None and not np.shape(x) for x in send_counts):
        send_counts = [send_counts] * size
    sent = [split_rows(x, counts, size) for x, counts in zip(inputs, send_counts, strict=True)]
    results = []
    for parts in zip(*sent, strict=True):
        result = joined(parts)
        results.append((result, [part.shape[0] for part in parts]) if return_counts else result)
    return results


def split_rows(x: Tensor, send_counts: Any, size: int) -> list[Tensor]:
    rows = x.shape[0]
    even = [len(part) for part in np.array_split(np.arange(rows), size)]
    counts: Array = as_array(even if send_counts is None else send_counts)
    if counts.shape != (size,) or counts.min() < 0 or counts.sum() != rows:
        raise ValueError(
            f"send_counts must be {size} counts that add up to {rows}, got {send_counts}"
        )
    edges = np.cumsum(counts)[:-1]
    if not isinstance(x, QuantizedTensor):
        return list(np.split(x, edges))
    data_edges = scale_edges = edges
    if len(x.shape) == 1:
        group = x.format.group
        if np.any((edges % group > 0) & (edges < rows)):
            raise ValueError(
                f"a 1-D {x.format} tensor can be split only between groups, got {counts}"
            )
        scale_edges = -(-edges // group)
        data_edges = scale_edges * quantize(np.zeros(group), x.format).data.size
    data, *scales = parts_of(x)
    planes = np.split(data, data_edges), *(np.split(plane, scale_edges) for plane in scales)
    return [from_parts(parts, x, count) for count, *parts in zip(counts, *planes, strict=True)]
