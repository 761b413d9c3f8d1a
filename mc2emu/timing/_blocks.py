"""Tiles one turn's matmul over the cube cores. This changes no value, so it is only reported."""

from __future__ import annotations

import math

from mc2emu.formats._layout import ceil_div
from mc2emu.machines._machine import Machine
from mc2emu.tiling._structs import MC2MatmulV3TilingData, TileInfo, TileL2Tiling
from mc2emu.tiling._turns import Problem

BASE_M, BASE_N = 128, 256


def base_blocks(problem: Problem, height: int) -> tuple[int, int]:
    """Count the base blocks of a turn of that height, down and across."""
    rings = 2 if problem.two_way else 1
    return ceil_div(height, BASE_M) * rings * _slices(problem), ceil_div(problem.n, BASE_N)


def l2_tiling(
    problem: Problem, height: int, sizes: tuple[int, int, int], machine: Machine
) -> TileL2Tiling:
    """Group a turn's base blocks, given the bytes in an element of a, of b and of the result."""
    down, across = base_blocks(problem, height)
    rows, k, n = height * (1 + problem.two_way) * _slices(problem), problem.k, problem.n
    a, b, c = rows * k * sizes[0], k * n * sizes[1], rows * n * sizes[2]
    # The vendor's thresholds are in MiB of a 192 MiB cache, and we scale them to the machine's.
    mib = machine.l2_mib / 192 * 2**20
    share, small = (64, 16) if machine.cube_cores > 20 and rows + n + k < 24576 else (45, 15)

    def group(blocks: int, operand: int, block_bytes: int) -> int:
        whole = operand <= small * mib
        return blocks if whole else min(blocks, math.ceil(share * mib / block_bytes))

    tall, wide = group(down, a, BASE_M * k * sizes[0]), group(across, b, BASE_N * k * sizes[1])
    crowded = problem.ranks > 2 and a + b + c >= 192 * mib and max(a, b, c) >= 128 * mib
    if not (crowded and machine.cube_cores <= tall * wide < down * across):
        return TileL2Tiling()
    m_groups, n_groups = ceil_div(down, tall), ceil_div(across, wide)
    return TileL2Tiling(
        m_l2_tile_cnt=m_groups,
        n_l2_tile_cnt=n_groups,
        m_tile_blocks=tall,
        n_tile_blocks=wide,
        m_tail_blocks=down - (m_groups - 1) * tall,
        n_tail_blocks=across - (n_groups - 1) * wide,
        rank_tile_num=_slices(problem),
        enable_l2_tile=1,
    )


def tail_splits(problem: Problem, height: int, machine: Machine) -> TileInfo:
    """Split the blocks of the cores' last round, along M and N in turn, to occupy idle cores."""
    last_round = math.prod(base_blocks(problem, height)) % machine.cube_cores
    room = machine.cube_cores // last_round if last_round else 1
    n_ways = math.isqrt(room)
    m_ways = min(n_ways + 1, room // n_ways)
    return TileInfo(m_tail_cnt=m_ways, n_tail_cnt=n_ways, k_tail_cnt=1)


def matmul_tiling(splits: TileInfo, machine: Machine) -> MC2MatmulV3TilingData:
    """Return the Ascend 950 matmul's form of the splits, with no rebalancing of ragged edges."""
    cores = machine.cube_cores
    return MC2MatmulV3TilingData(
        m_tail_cnt=splits.m_tail_cnt,
        n_tail_cnt=splits.n_tail_cnt,
        k_tail_cnt=splits.k_tail_cnt,
        m_base_tail_split_cnt=1,
        n_base_tail_split_cnt=1,
        asw_window_len=max(d for d in range(1, math.isqrt(cores) + 1) if cores % d == 0),
    )


def _slices(problem: Problem) -> int:
    """Count the ranks' slices that a turn multiplies."""
    gathers = problem.sends_a and len(problem.contract.holdings(0, problem.ranks)[0]) == 1
    return problem.ranks - 1 if gathers else problem.slices
