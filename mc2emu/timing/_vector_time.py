"""How long the vector cores take: to add, to convert, and for a kernel of their own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mc2emu.calls._costs import DECODE, ENCODE, VectorStream
from mc2emu.formats._codec import Codec
from mc2emu.formats._dtypes import FLOAT32, Array
from mc2emu.formats._format import Encoding, Format
from mc2emu.formats._layout import element_size, scale_bytes
from mc2emu.machines._machine import Machine
from mc2emu.timing._stages import Stage

# A flat kernel starts more cores as its tensors grow, which doubles its launch by this size.
_ALL_CORES_BYTES = 2**18
# A kernel that takes rows has started all cores by this many.
_ALL_CORES_ROWS = 128


class Pass(NamedTuple):
    """The cost per element of one pass of additions or conversions. The fields may be arrays."""

    memory_bytes: Any = 0  # read and written by the vector cores
    instructions: Any = 0
    added_bytes: Any = 0  # by the DMA engine, as for a sum in one plain dtype
    dma_bytes: Any = 0  # read and written by the DMA engine for that sum


def pass_of(terms: Sequence[Encoding], out: Encoding) -> Pass:
    """Describe the pass that adds these terms, or that converts a single term."""
    if len(terms) > 1 and not isinstance(out, Format) and all(term == out for term in terms):
        return Pass(0, 0, (len(terms) - 1) * out.itemsize, (len(terms) + 1) * out.itemsize)
    decoding, adding = sum(_instructions(term, DECODE) for term in terms), len(terms) - 1
    steps = decoding + adding + _instructions(out, ENCODE)
    return Pass(sum(map(_with_scales, (*terms, out))), steps)


def pass_us(cost: Pass, machine: Machine) -> Array:
    """Return the time per element of a pass, or of an array of passes."""
    vector = np.maximum(
        cost.memory_bytes / machine.memory_gb_per_s, cost.instructions / machine.vector_gops
    )
    us: Array = (cost.added_bytes / machine.reduce_gb_per_s + vector) / 1e3
    return us


def vector_stage(name: str, cost: Pass, elements: int, machine: Machine) -> Stage:
    """Time one pass."""
    us = float(pass_us(cost, machine)) * elements + machine.task_us * (elements > 0)
    return Stage("vector", name, us)


def stream_us(cost: VectorStream, machine: Machine) -> float:
    """Time a kernel from its launch. Its loads and its instructions overlap in part."""
    size = cost.read + cost.written
    launch = machine.vector_launch_us * (2 if cost.rows else 1 + min(size / _ALL_CORES_BYTES, 1))
    launch += machine.vector_spread_us * min(cost.rows / _ALL_CORES_ROWS, 1)
    # The kernel ends with its last results still in the L2 cache.
    cached = min(cost.written, machine.vector_l2_share * machine.l2_mib * 2**20)
    memory = (size - cached) / (1e3 * machine.memory_gb_per_s * machine.vector_memory_share)
    compute = cost.instructions / (1e3 * machine.vector_gops * machine.vector_efficiency)
    return launch + math.hypot(
        memory, compute + cost.row_by_row * cost.rows * machine.vector_row_us
    )


def conversion(source: Encoding, target: Encoding, elements: int, machine: Machine) -> list[Stage]:
    """Time a conversion. There is no stage if the encodings are the same."""
    if source == target:
        return []
    name = "dequantize" if element_size(target) > element_size(source) else "quantize"
    return [vector_stage(name, pass_of([source], target), elements, machine)]


def largest_magnitude_stage(source: Encoding, elements: int, machine: Machine) -> Stage:
    """Time the pass that finds a tensor scale: a magnitude and a maximum for each element."""
    cost = Pass(_with_scales(source), _instructions(source, DECODE) + 2)
    return vector_stage("quantize", cost, elements, machine)


def _instructions(encoding: Encoding, quantized: int) -> float:
    if isinstance(encoding, Codec):
        return encoding.cost[quantized == DECODE] if encoding.cost else quantized
    return quantized if element_size(encoding) < 2 else int(encoding != FLOAT32)


def _with_scales(encoding: Encoding) -> float:
    if isinstance(encoding, Format):
        return element_size(encoding) + scale_bytes(encoding) / encoding.group
    return encoding.itemsize
