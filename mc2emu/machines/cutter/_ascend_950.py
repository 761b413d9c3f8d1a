"""The Ascend 950's tiling heuristics for the all-gather, and for sums on 4 or 8 ranks."""

from __future__ import annotations

from mc2emu.formats._layout import round_up
from mc2emu.machines._chips import A950
from mc2emu.machines.cutter._estimates import CURVES, Estimates, efficiency_by_shape, line
from mc2emu.machines.cutter._input import HostInput, Phase
from mc2emu.machines.cutter._tiles import Tiles, round_down

# By collective and ranks.
_LINES = {
    (Phase.REDUCE, 4): line(13.3265, 36.1964),
    (Phase.REDUCE, 8): line(6.1588, 34.8712),
    (Phase.SCATTER, 4): line(5.8087, 5.6810),
    (Phase.SCATTER, 8): line(2.642023, 7.700559),
    (Phase.GATHER, 4): line(5.841842, 8.590666),
}
_HCCL_ALL_REDUCE = line(9.2419, 22)


def ascend_950_cut(work: HostInput) -> Tiles:
    """Estimate the matmul's and the collective's time, and apply the operator's heuristic."""
    reduces = work.phase is Phase.REDUCE
    slices, link_factor = work.ranks if reduces else work.slices, 1.0
    if reduces and work.ranks == 8 and work.ccu and work.element == 1 and work.k >= 4608:
        slices, curve = 1, _HCCL_ALL_REDUCE
    elif (work.phase, work.ranks) in _LINES:
        curve = _LINES[work.phase, work.ranks]
    else:
        curve, link_factor = CURVES[A950], 8 / work.ranks
    efficiency = efficiency_by_shape(work, slices)
    times = Estimates(work, slices, efficiency, curve, link_factor, newer=True)
    cube_us = times.cube_us(work.rows, 1 if reduces else work.ranks)
    tiles = Tiles(times, 256, cube_us, times.link_us(work.rows))
    {Phase.REDUCE: _reduce, Phase.SCATTER: _scatter, Phase.GATHER: _gather}[work.phase](tiles)
    return tiles


def _overflows_l2(work: HostInput) -> bool:
    return (work.rows + work.n) * work.k * work.element > 2**27


def _reduce(tiles: Tiles) -> None:
    work, times, rows = tiles.work, tiles.estimates, tiles.rows
    tiles.least = max(256, times.link_rows(100), times.cube_rows(60))
    tiles.least *= 2 if _overflows_l2(work) else 1
    if not tiles.reserve_short():
        return
    tiles.balance()
    tiles.long = max(tiles.long, tiles.short)
    if (rows - tiles.short) // tiles.long >= 4:
        tiles.long, tiles.least = 2 * tiles.long, 2 * tiles.least
    tiles.finish()
    if not tiles.cube_bound and rows > 1024 and tiles.imbalance >= 4 and tiles.cube_us >= 60:
        tiles.short = round_up((rows + 1) // 3, 256)
        tiles.long, tiles.longs, tiles.has_short = rows - tiles.short, 1, True
    if work.comm_format is not None and tiles.long % 256:
        tiles.split(max(256, round_down(tiles.long, 256)))


def _scatter(tiles: Tiles) -> None:
    work, rows, large = tiles.work, tiles.rows, _overflows_l2(tiles.work)
    if large and rows > 1024:
        tiles.least = 512
    if work.ranks == 8 and not work.ccu:
        tiles.most_turns = 4
    if rows * work.n <= work.machine.cube_cores * 2**17 or not tiles.reserve_short():
        return
    tiles.balance()
    wide = large and work.n >= 2 * rows * work.ranks
    shallow = work.element == 1 and tiles.imbalance > 2 and work.k < 2048
    if rows % tiles.short == 0 and (wide or shallow):
        tiles.long = tiles.short
    tiles.finish()


def _gather(tiles: Tiles) -> None:
    work, times = tiles.work, tiles.estimates
    tiles.cube_bound = True
    if tiles.imbalance < 2 and min(times.cube_us(128, work.ranks), times.link_us(128)) > 40:
        tiles.least = tiles.step = 128
    if tiles.reserve_short():
        own_us = times.cube_us(work.rows, 1) / efficiency_by_shape(work, 1, power=0.6)
        tiles.long = times.link_rows(own_us)
        tiles.finish()
