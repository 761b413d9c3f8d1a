"""Compute the turns that the vendor's host code would choose for a call."""

from __future__ import annotations

from mc2emu.formats._layout import ceil_div, round_up
from mc2emu.machines._chips import A950
from mc2emu.machines.cutter._ascend_950 import ascend_950_cut
from mc2emu.machines.cutter._atlas import atlas_cut
from mc2emu.machines.cutter._input import HostInput, Phase
from mc2emu.machines.cutter._tiles import Tiles

# The most bytes that the Ascend 950 moves in a turn.
_TURN_BYTES = 2**28
_CCU_TURNS = 62


class UnknownCutError(ValueError):
    """The vendor's rules do not cover a call. The argument names what they do not cover.

    The cut depends on the chip, on `cube_cores`, and on whether an Atlas A2 has at most 96 MiB of
    L2. It also depends on four options: `deterministic`, in matmul_reduce_scatter on Atlas A2; the
    comm_quant scales on Atlas A2; an fp8 `comm_format`, in matmul_all_reduce on the 950; and
    comm_mode "ccu" on the 950. It is not known for one of those elsewhere, or for two together;
    but `deterministic` has no effect elsewhere, except in matmul_reduce_scatter on the 950.

    Nor is it known for the operators with an all-to-all; MX, per-block, 4-bit, float32 and
    weight-only operands; a float32 result; k or n of 0; "aiv"; an 8-bit gather or scatter on Atlas
    A2 and A3; or an operator, ranks, m, k or n outside the machine's `accepts` table.
    """

    def __str__(self) -> str:
        return f"the vendor's cut is not known for {self.args[0]}"


def vendor_cut(work: HostInput) -> tuple[int, int, int, int]:
    """Return (number of main turns, rows in each, number of tail turns, rows in each)."""
    if uncovered := list(work.uncovered()):
        raise UnknownCutError(", nor for ".join(uncovered))
    if not work.rows:
        return 1, 0, 0, 0
    on_950, gathers = work.chip is A950, work.phase is Phase.GATHER
    newer = on_950 and (gathers or work.ranks in A950.own_sum_ranks)
    tiles = ascend_950_cut(work) if newer else atlas_cut(work)
    if tiles.short == tiles.long:
        tiles.split(tiles.long)
    if on_950 and gathers:
        _limit_the_gather(tiles)

    # When communication is the bottleneck, a short first turn lets it start early.
    short_leads = tiles.has_short and not gathers and not tiles.cube_bound
    width = 2 * work.n if work.phase is Phase.SCATTER else 0
    width = work.n * work.ranks if work.comm_format is not None else width
    if on_950 and (tiles.short if short_leads else tiles.long) * width > _TURN_BYTES:
        tiles.split(ceil_div(work.rows, ceil_div(work.rows * width, _TURN_BYTES)))
    elif short_leads:
        return 1, tiles.short, tiles.longs, tiles.long
    return tiles.longs, tiles.long, int(tiles.has_short), tiles.short


def _limit_the_gather(tiles: Tiles) -> None:
    """Apply the 950's limits: four turns on the AI CPU, or _TURN_BYTES a turn on the CCU."""
    rows, highest = tiles.rows, _TURN_BYTES // tiles.work.row_bytes
    if not tiles.work.ccu:
        if tiles.turns > 4:
            tiles.split(max(tiles.long, round_up(ceil_div(rows, 4), 256)))
    elif tiles.long > highest >= 256:
        height = max(x for x in (256, 512, 1024, 2048) if x <= highest)
        if (
            rows <= _CCU_TURNS * height
            or 2048 < (height := round_up(ceil_div(rows, _CCU_TURNS), 256)) <= highest
        ):
            tiles.split(height)
