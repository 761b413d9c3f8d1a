"""What `run` and `compare` need for an expert-parallel operator: a workload, and its reference."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from mc2emu import reference
from mc2emu.files._rankfiles import path_of, per_rank
from mc2emu.files._tensors import load
from mc2emu.formats._dtypes import PLAIN_DTYPES, Array
from mc2emu.formats._tensor import QuantizedTensor
from mc2emu.machines._machine import Machine
from mc2emu.moe._call import Arguments
from mc2emu.moe._wire import Payload
from mc2emu.study._inputs import Files


def read_expert_ids(source: Any, ranks: int | None) -> Sequence[Any]:
    """Return each rank's ids, of shape (tokens, top_k). A single table is split among the ranks."""
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        source = None if per_rank(name) else load(path_of(name, 0))
        if isinstance(source, dict) and len(source) == 1 and "rank0" not in source:
            [source] = source.values()
        if not isinstance(source, np.ndarray):
            count = (files := Files(name, None, None)).ranks()
            return [ids for rank in range(count) for ids in files.read(rank, count).values()]
    if isinstance(source, np.ndarray) and source.ndim < 3:
        return np.array_split(np.atleast_1d(source), ranks or 8)
    return list(source)


def reference_results(
    op: str, arguments: Sequence[Arguments], options: Arguments, machine: Machine | None
) -> list[Any]:
    """Return the reference's result on each rank, given each rank's arguments."""
    joined = {
        name: [own[name] for own in arguments] if isinstance(first, np.ndarray) else first
        for name, first in arguments[0].items()
    }
    return list(getattr(reference, op)(**joined, **options, machine=machine))


def exact(op: str, arguments: Sequence[Arguments]) -> list[Array]:
    """Return each rank's main result in float64, with nothing quantized."""
    wide = [{name: _widened(x) for name, x in own.items()} for own in arguments]
    return list(map(main_result, reference_results(op, wide, {}, None)))


def main_result(result: Any, decoded: bool = True) -> Any:
    """Return the first tensor of a result. Rows with a scale each are always decoded."""
    if not isinstance(result, tuple):
        return result
    x, scales = result[:2]
    if isinstance(x, QuantizedTensor):
        return x.dequantize() if decoded else x
    return Payload(x, scales).values() if x.itemsize == 1 else x


def _widened(x: Any) -> Any:
    return x.astype(np.float64) if isinstance(x, np.ndarray) and x.dtype in PLAIN_DTYPES else x
