"""The tiling heuristics of Atlas A2 and A3.

The Ascend 950 also uses them for sums, except on 4 or 8 ranks. The thresholds are the vendor's, who
gives no reasons for them.
"""

from __future__ import annotations

from mc2emu.formats._layout import round_up
from mc2emu.machines._chips import A2, A3, A950
from mc2emu.machines.cutter._estimates import (
    CURVES,
    Blocks,
    Estimates,
    cube_rate,
    efficiency_by_shape,
)
from mc2emu.machines.cutter._input import HostInput, Phase
from mc2emu.machines.cutter._tiles import Tiles


def atlas_cut(work: HostInput) -> Tiles:
    """Estimate the matmul's and the collective's time, and apply the operator's heuristic."""
    rows, ranks, least = work.rows, work.ranks, _least_height(work)
    blocks = Blocks(work, least, work.slices)
    efficiency = (
        efficiency_by_shape(work, work.slices) if work.chip is A950 else blocks.efficiency()
    )
    for factor in _misalignment(work):
        efficiency *= factor
    link_factor = _link_factor(work) * _penalty(work, efficiency)
    times = Estimates(work, work.slices, efficiency, CURVES[work.chip], link_factor)

    if work.chip is A3 and ranks > 2:
        totals = times.cube_us(rows * work.slices, ranks), times.link_us(rows * ranks)
    else:
        slices = 1 if work.phase is Phase.REDUCE else ranks
        totals = times.cube_us(rows, slices), times.link_us(rows)
    tiles = Tiles(times, least, *totals)
    if work.static_int8:
        tiles.cube_bound = tiles.cube_us >= 0.7 * tiles.link_us
    if blocks.near_cache_limit():
        tiles.most = round_up(least, 128)
    tiles.rounds_up = ranks == 2 and tiles.cube_bound and min(work.n, work.k) < 2048

    heuristics = {Phase.REDUCE: _reduce, Phase.SCATTER: _scatter, Phase.GATHER: _gather}
    (_reduce_in_int8 if work.static_int8 else heuristics[work.phase])(tiles)
    return tiles


def _least_height(work: HostInput) -> int:
    """Return the fewest rows for which a turn keeps the cube busy and moves 64 KiB."""
    n, cores = max(work.n, 128), work.machine.cube_cores
    weights = n * max(work.k, 128)
    slices = work.ranks if work.phase is Phase.GATHER and work.chip is A2 else work.slices
    if slices > 2:
        busy = (5 if work.chip is A950 else 10) * 2**30 // (weights * slices)
    else:
        by_work = 2**32 // 20 * cores // weights
        by_size = 6 * 2**20 // 20 * cores // (weights // 1024 + n)
        busy = max(384, max(by_work, by_size) // slices)
    return max(128, 65536 // work.row_bytes, busy)


def _misalignment(work: HostInput) -> list[float]:
    """List the factors by which an all-reduce's k lowers the cube's efficiency."""
    if work.phase is not Phase.REDUCE:
        return []
    if cube_rate(work) == 4096:
        return [0.7] if work.k % 128 else []
    if work.k % 256:
        return [0.5 if work.chip is A950 else 0.8]
    return [0.7] if work.chip is A950 and work.k % 512 else []


def _link_factor(work: HostInput) -> float:
    """Scale the chip's curve, which is that of an all-reduce on 8 ranks."""
    ranks, chip = work.ranks, work.chip
    if work.phase is Phase.REDUCE:
        return 2.0517 * 8 / ranks if chip is A950 else 0.3 if work.static_int8 else 1.15
    if chip is A3:
        return 1.15 * 0.6 * (4 / 7) * (ranks - 1) / ranks
    factor = (2.09136 if chip is A950 else 1.15) * 4 / ranks
    return factor * (1 + ranks / 20) if _deterministic(work) else factor


def _penalty(work: HostInput, efficiency: float) -> float:
    """Return the factor by which a memory-heavy matmul is assumed to slow the links."""
    if work.chip is A950 or work.slices <= 2:
        return 1
    severe, mild = (3, 1.5) if work.phase is Phase.GATHER else (1.5, 1.2)
    return severe if efficiency < 0.85 else mild if work.k >= 8192 and work.n > 5120 else 1


def _deterministic(work: HostInput) -> bool:
    return work.deterministic and work.phase is Phase.SCATTER and work.chip is A2


def _reduce(tiles: Tiles) -> None:
    work = tiles.work
    if tiles.imbalance < 2 and work.rows < 2 * tiles.least and work.k * work.n >= 2**25:
        tiles.least //= 2
    if tiles.reserve_short():
        tiles.balance()
        tiles.finish_older_reduce()


def _reduce_in_int8(tiles: Tiles) -> None:
    work, times, rows = tiles.work, tiles.estimates, tiles.rows
    tiles.short_share = 0.25
    if tiles.imbalance < 2 and not tiles.cube_bound:
        tiles.least //= 2
    if not tiles.reserve_short():
        return
    if not tiles.cube_bound or rows < 2048:
        times.link_factor *= 1.4 if work.k <= 1024 else 1
        _even_out(tiles, times.cube_rows(times.link_us(tiles.short)))
    elif tiles.imbalance <= 2:
        growth = 2 if rows > 4 * tiles.least else 1.5 if rows > 3 * tiles.least else 1
        tiles.long = tiles.short = int(growth * tiles.least)
    else:
        times.link_factor *= 2 if work.k >= 4096 else 1
        _even_out(tiles, times.link_rows(times.cube_us(tiles.short, 1)))
    tiles.finish_older_reduce()


def _even_out(tiles: Tiles, height: int) -> None:
    """Choose a height for the long tiles that is near `height` and leaves a small remainder."""
    tiles.long, tiles.rounds_up = height, True
    tiles.clamp()
    rows = tiles.rows - tiles.short
    count, rest = divmod(rows, tiles.long)
    if rest > 1.25 * tiles.short:
        tiles.long = rows // (count + 1) if 2 * rest > tiles.long else tiles.long + rest // count


def _scatter(tiles: Tiles) -> None:
    work, cube_us, link_us = tiles.work, tiles.cube_us, tiles.link_us
    if link_us > 1.5 * cube_us and work.n >= 4096 and work.k >= 1024:
        tiles.least = 128
    fewer = tiles.imbalance < 1.15 or (cube_us > 1.5 * link_us and work.rows >= 512)
    if _deterministic(work) and work.n <= 4096 and fewer:
        tiles.least = max(tiles.least, 256)
    if 2 * link_us <= cube_us < 3 * link_us:
        tiles.least = max(tiles.least, 2**22 // work.n // work.ranks)
    if work.chip is A950 and work.ranks > 8 and not work.ccu:
        tiles.most_turns = 4
    if tiles.reserve_short():
        tiles.balance()
        tiles.finish()


def _gather(tiles: Tiles) -> None:
    work, times, rows = tiles.work, tiles.estimates, tiles.rows
    if _penalty(work, times.efficiency) > 1 and not 2048 < rows <= 4096:
        tiles.most_turns = 8
    link_heavy = tiles.link_us > 2 * tiles.cube_us and work.k >= 8192
    few_rows = not tiles.cube_bound and rows < 2 * tiles.least and work.slices > 2
    if few_rows or (link_heavy and work.chip is A2):
        tiles.least = tiles.step = 64 if work.n > 2048 and rows <= 512 else 128
    # A rank multiplies its own rows first. If that hides the whole gather, one turn is enough.
    own_us = times.cube_us(rows, 1) * times.efficiency / Blocks(work, rows, 1).efficiency()
    hides_link = tiles.link_us < own_us and rows <= tiles.most and work.k <= 32768
    if hides_link or not tiles.reserve_short():
        return
    if tiles.cube_bound and work.ranks > 2:
        tiles.long = times.link_rows(own_us)
    elif link_heavy:
        tiles.long = tiles.short
    else:
        tiles.balance()
    tiles.finish()
