"""How long the Cube takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mc2emu.formats._format import Encoding
from mc2emu.formats._layout import ceil_div, element_size, round_up
from mc2emu.machines._machine import Machine
from mc2emu.timing._blocks import BASE_M, BASE_N
from mc2emu.timing._stages import Stage

# A core multiplies 4,096 pairs of 2-byte elements in a cycle, and twice as many of half the size.
_BYTES_PER_CYCLE = 8192
# A core loads rows this much at a time, and a short last load takes as long as a full one.
_LOAD_BYTES = 512
_ALIGNMENT = 128
# The side of the smallest tile that a core multiplies.
_FRACTAL = 16
# A relayout moves the weights at about a third of the memory's rate.
_RELAYOUT_PASSES = 3


class Product(NamedTuple):
    """A matmul's k and n, and the element size in bytes of a, b and the output."""

    k: int
    n: int
    a: float
    b: float
    out: float
    transposed: bool  # whether b is (n, k)

    @property
    def weight_row(self) -> float:
        """The bytes in a row of b."""
        return (self.k if self.transposed else self.n) * self.b

    @property
    def needs_relayout(self) -> bool:
        """Whether b's rows are not a multiple of 512 bytes, so that it is read from a copy."""
        return self.weight_row % _LOAD_BYTES != 0


def product_of(
    k: int, n: int, a: Encoding, b: Encoding, out: Encoding, transposed: bool
) -> Product:
    """Build a Product from the encodings of a matmul's tensors."""
    return Product(k, n, element_size(a), element_size(b), element_size(out), transposed)


def multiply(product: Product, heights: Sequence[int], machine: Machine) -> Stage:
    """Time a matmul of row ranges of these heights, each cut into its own base blocks."""
    k, n, a, b, out, _ = product
    rows, cores = sum(heights), machine.cube_cores
    down, across = sum(ceil_div(height, BASE_M) for height in heights), ceil_div(n, BASE_N)
    if not down * across:
        return Stage("cube", "multiply", 0.0)
    # With fewer blocks than cores, narrower ones put more cores to work.
    across = max(across, min(cores // down, ceil_div(n, _FRACTAL)))

    row_bytes = int(k * max(a, b))
    loaded = round_up(row_bytes, _LOAD_BYTES if row_bytes >= _LOAD_BYTES else _ALIGNMENT)
    cycles = BASE_M * BASE_N * loaded / _BYTES_PER_CYCLE
    block_us = cycles / (1e3 * machine.clock_ghz * machine.cube_efficiency)
    # A partial block is faster only in proportion to the operand bytes that it loads.
    block_us *= (rows / down + n / across) / (BASE_M + BASE_N)
    if product.weight_row % _ALIGNMENT:
        block_us *= 1 + machine.unaligned_penalty
    if not product.needs_relayout:
        in_use = (min(down, cores) * BASE_M * a + min(across, cores) * BASE_N * b) * k
        block_us *= 1 + machine.l2_penalty * min(in_use / (machine.l2_mib * 2**20), 2)

    cube_us = ceil_div(down * across, cores) * (block_us + machine.block_us)
    memory_us = (rows * (k * a + n * out) + k * n * b) / (1e3 * machine.memory_gb_per_s)
    return Stage("cube", "multiply", max(cube_us, memory_us))


def relayout(product: Product, machine: Machine) -> Stage:
    """Time the copy of the weights with which the fused gather and scatter begin."""
    size = product.k * product.n * product.b * product.needs_relayout
    return Stage("cube", "relayout", _RELAYOUT_PASSES * size / (1e3 * machine.memory_gb_per_s))
