"""How long it takes to add, quantize and dequantize."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mc2emu.formats._dtypes import FLOAT32, Array
from mc2emu.formats._format import SCALES, Encoding, Format
from mc2emu.formats._layout import element_size
from mc2emu.machines._machine import Machine
from mc2emu.timing._stages import Stage

# Instructions per element: widen and scale; and magnitude, maximum, divide and narrow.
_DECODE, _ENCODE = 2, 4


class Pass(NamedTuple):
    """What one pass of additions or conversions costs for each element."""

    inline_bytes: float  # added by the DMA engine, as for a sum in one plain dtype
    memory_bytes: float  # read and written by the vector cores
    instructions: float


def pass_of(terms: Sequence[Encoding], out: Encoding) -> Pass:
    """Describe the pass that adds these terms, or converts the one."""
    if len(terms) > 1 and not isinstance(out, Format) and all(term == out for term in terms):
        return Pass((len(terms) - 1) * out.itemsize, 0, 0)
    steps = sum(_steps(term, _DECODE) for term in terms) + len(terms) - 1 + _steps(out, _ENCODE)
    return Pass(0, sum(map(_with_scales, (*terms, out))), steps)


def pass_us(costs: Array, elements: Array, machine: Machine, loops: int = 1) -> Array:
    """Time passes, given as the rows of an array of Pass, each over its elements in some loops."""
    inline, moved, instructions = costs.T
    each = inline / machine.reduce_gb_per_s + np.maximum(
        moved / machine.memory_gb_per_s, instructions / machine.vector_gops
    )
    us: Array = each * elements / 1e3 + loops * machine.task_us * (elements > 0)
    return us


def vector_stage(name: str, cost: Pass, elements: int, machine: Machine) -> Stage:
    """Time one pass."""
    us = pass_us(np.array(cost), np.array(float(elements)), machine)
    return Stage("vector", name, float(us), "vector")


def conversion(source: Encoding, target: Encoding, elements: int, machine: Machine) -> list[Stage]:
    """Time a change of encoding, if it is one."""
    if source == target:
        return []
    name = "dequantize" if element_size(target) > element_size(source) else "quantize"
    return [vector_stage(name, pass_of([source], target), elements, machine)]


def _steps(encoding: Encoding, quantized: int) -> int:
    return quantized if element_size(encoding) < 2 else int(encoding != FLOAT32)


def _with_scales(encoding: Encoding) -> float:
    if isinstance(encoding, Format):
        return element_size(encoding) + SCALES[encoding.scale].storage.itemsize / encoding.group
    return encoding.itemsize
