"""A cut under construction, and the steps that the vendor's tiling heuristics share."""

from __future__ import annotations

from mc2emu.formats._layout import ceil_div, round_up
from mc2emu.machines.cutter._estimates import Estimates
from mc2emu.machines.cutter._input import Phase


def round_down(value: int, step: int) -> int:
    """Return the largest multiple of `step` that is at most `value`."""
    return value // step * step


class Tiles:
    """`longs` tiles of `long` rows, and optionally one tile of `short` rows.

    Initially one tile holds all rows.
    """

    def __init__(self, estimates: Estimates, least: int, cube_us: float, link_us: float) -> None:
        """Take a tile's minimum height, and the cube's and the links' time for all rows."""
        self.estimates, self.work = estimates, estimates.work
        self.cube_us, self.link_us = cube_us, link_us
        self.cube_bound = cube_us >= link_us
        self.imbalance = max(cube_us, link_us) / min(cube_us, link_us)

        self.rows = self.long = self.most = self.work.rows
        self.longs, self.short, self.has_short = 1, 0, False
        # The parameters that a heuristic may change.
        self.least, self.step, self.most_turns = least, 256 if estimates.newer else 128, 16
        self.short_share, self.rounds_up = 0.75, False

    @property
    def turns(self) -> int:
        """The number of tiles, long and short."""
        return self.longs + self.has_short

    def reserve_short(self) -> bool:
        """Reserve a short tile and return True, if there are enough rows for two tiles."""
        self.has_short = self.rows >= 2 * self.least
        self.short = self.least if self.has_short else 0
        return self.has_short

    def balance(self) -> None:
        """Size a long tile so that its faster stage lasts as long as the short tile's slower."""
        times = self.estimates
        if self.cube_bound:
            self.long = times.link_rows(times.cube_us(self.short, times.slices))
        else:
            self.long = times.cube_rows(times.link_us(self.short))

    def clamp(self) -> None:
        """Keep a long tile's height between the short tile's and the number of remaining rows."""
        self.long = min(max(self.long, self.short), self.rows - self.short)

    def split(self, height: int) -> None:
        """Cut long tiles of a height, and leave the remainder as the short one."""
        self.long = min(height, self.rows)
        self.longs, self.short = divmod(self.rows, self.long)
        self.has_short = self.short > 0

    def finish_older_reduce(self) -> None:
        """Finish a cut of the older all-reduce."""
        rows, step, work = self.rows, self.step, self.work
        self._align_long()
        self._spread()
        if self.cube_bound and work.k > work.n and self.long < min(2 * self.least, rows / 8):
            self._resize(round_down(max(2 * self.least, rows // 8), step))
        if self.turns > 16:
            self._resize(round_up(rows // 15, step))
        if self.short >= self.long + step:
            self._resize(round_up(rows // self.turns, step))
        middling = (self.longs + 2) * step <= self.short <= 2 * self.longs * step
        if self.imbalance > 1.75 and self.short >= self.long + step and middling:
            self._resize(round_up(self.long + step, step))
        if not self.cube_bound and self.longs == 1:
            if self.short % step <= 16 or round_up(self.short, step) <= 512 < self.long:
                self.short = round_up(self.short, step)
            self.long = rows - self.short

    def finish(self) -> None:
        """Finish any other cut."""
        rows, step = self.rows, self.step
        self._align_long()
        self._place_the_rest()
        if self.turns > self.most_turns:
            if rows % (self.most_turns * step):
                self._resize(round_up(rows // (self.most_turns - 1), step))
            else:
                self.split(rows // self.most_turns)
        self._set_long(self.long)
        if self.long > 1024:
            self._set_long(ceil_div(rows - round_up(self.short, step), self.longs))
            return
        least, grown = max(step, self.least), self.short + self.longs * step
        if 0 < self.short < least and self.long > 2 * least and grown <= self.long:
            self._set_long(self.long - step)
        if self.short > self.long and rows // self.turns > self.turns * step:
            self._set_long(round_up(rows // self.turns, step))

    def _align_long(self) -> None:
        """Align the long tiles, and count them."""
        self.clamp()
        over = self.long % self.step
        up = self.rounds_up or over > self.step * (0.5 if self.cube_bound else 0.75)
        self.long = min(self.long - over + (self.step if up else 0), self.most)
        self.longs = max(1, (self.rows - int(self.short_share * self.short)) // self.long)

    def _place_the_rest(self) -> None:
        """Correct the aligned tiles where they cover too few or too many rows."""
        work, gathers = self.work, self.work.phase is Phase.GATHER
        rest = self._left - self.short
        lopsided = 2 * self.short >= self.long and not 0 <= rest < self.short
        large = work.k * work.n >= 2**25 or (gathers and self.estimates.newer)
        if lopsided and self.longs <= 2 and (large or not self.cube_bound):
            self.long, self.longs, lopsided = self.short, self.rows // self.short - 1, False
        if self.turns == 2 and not gathers:
            self._spread()
        elif lopsided and self._left >= self.long:
            self.longs += 1
            self._fit_short()

    def _spread(self) -> None:
        """Grow the long tiles if the remaining rows would more than double the short tile."""
        if self._left > 2 * self.short:
            self.long += round_down((self._left - self.short) // self.turns, self.step)
        self._fit_short()

    def _resize(self, height: int) -> None:
        self.split(height)
        self._fit_short()

    def _fit_short(self) -> None:
        """Give the short tile the remaining rows, plus one long tile if they are too few."""
        self.short, self.has_short = self._left, self._left > 0
        if 0 < self.short < self.step / 2 and self.longs > 1:
            self.longs -= 1
            self.short += self.long

    def _set_long(self, height: int) -> None:
        self.long = height
        self.short = self._left

    @property
    def _left(self) -> int:
        return self.rows - self.longs * self.long
