"""How long the Cube takes.

It takes blocks of 128 x 256 in rounds of one for each core [NPU]. A matmul is never faster than
moving each tensor once at the rate of memory, not of the L2 cache. Bias, scales and x3 are free.
"""

from __future__ import annotations

from collections.abc import Sequence

from mc2emu.calls._costs import Product
from mc2emu.formats._layout import ceil_div, round_up
from mc2emu.machines._machine import Machine
from mc2emu.timing._blocks import BASE_M, BASE_N

# A core multiplies 4,096 pairs of 2-byte elements in a cycle, and twice as many of half the size.
_BYTES_PER_CYCLE = 8192
# Assumed: float32 has a quarter of float16's rate, half for its size and half again.
_WIDE_SLOWDOWN = 2
# A core loads rows this much at a time, and a short last load takes as long as a full one.
_LOAD_BYTES = 512
_ALIGNMENT = 128
# The side of the smallest tile that a core multiplies.
_FRACTAL = 16
# A relayout moves the weights at about a third of the memory's rate.
_RELAYOUT_PASSES = 3


def multiply_us(product: Product, heights: Sequence[int], machine: Machine) -> float:
    """Time a matmul of row ranges of these heights, each cut into its own base blocks."""
    down = sum(ceil_div(height, BASE_M) for height in heights)
    return _blocks_us(product, sum(heights), down, 1, machine)


def grouped_us(product: Product, groups: Sequence[tuple[int, int]], machine: Machine) -> float:
    """Time (count, rows) groups, whose blocks share the cores. An empty group reads no weight."""
    rows = sum(count * height for count, height in groups)
    down = sum(count * ceil_div(height, BASE_M) for count, height in groups)
    weights = sum(count for count, height in groups if height)
    return _blocks_us(product, rows, down, weights, machine)


def peak_us(multiply_adds: float, size: float, machine: Machine) -> float:
    """Time one core at its peak rate, on elements of `size` bytes."""
    cycles = multiply_adds * size * (_WIDE_SLOWDOWN if size > 2 else 1) / _BYTES_PER_CYCLE
    return cycles / (1e3 * machine.clock_ghz)


def _blocks_us(product: Product, rows: int, down: int, weights: int, machine: Machine) -> float:
    """Time `rows` rows in `down` rows of blocks, against that many `weights` in all."""
    k, n, a, b, out, _ = product
    cores, across = machine.cube_cores, ceil_div(n, BASE_N)
    if not down * across:
        return 0.0
    # With fewer blocks than cores, narrower ones put more cores to work.
    across = max(across, min(cores // down, ceil_div(n, _FRACTAL)))

    row_bytes = int(k * (size := max(a, b)))
    loaded = round_up(row_bytes, _LOAD_BYTES if row_bytes >= _LOAD_BYTES else _ALIGNMENT)
    block_us = peak_us(BASE_M * BASE_N * loaded / size, size, machine) / machine.cube_efficiency
    # A partial block is faster only in proportion to the operand bytes that it loads.
    block_us *= (rows / down + n / across) / (BASE_M + BASE_N)
    if _weight_row(product) % _ALIGNMENT:
        block_us *= 1 + machine.unaligned_penalty
    if not _weight_row(product) % _LOAD_BYTES:  # otherwise they are read from a copy
        in_use = (min(down, cores) * BASE_M * a + min(across, cores) * BASE_N * b) * k
        block_us *= 1 + machine.l2_penalty * min(in_use / (machine.l2_mib * 2**20), 2)

    cube_us = ceil_div(down * across, cores) * (block_us + machine.block_us)
    memory_us = (rows * (k * a + n * out) + weights * k * n * b) / (1e3 * machine.memory_gb_per_s)
    return max(cube_us, memory_us)


def relayout_us(product: Product, machine: Machine) -> float:
    """Time the copy of weights whose rows are not whole loads."""
    size = product.k * product.n * product.b * bool(_weight_row(product) % _LOAD_BYTES)
    return _RELAYOUT_PASSES * size / (1e3 * machine.memory_gb_per_s)


def _weight_row(product: Product) -> float:
    return (product.k if product.transposed else product.n) * product.b
