"""A block schedule, as data. The names in brackets are those of the vendor's address_const.h.

A line is one token of one head, counted through all batches and heads as in BNSD. A line number
times a tensor's head size is an offset in elements.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

BLOCK = 128


class Segment(NamedTuple):
    """`ky` rows of `kx` blocks, starting at (row, column), that one cube core multiplies.

    It stands for the vendor's BackWardAddr, ForWardAddrOnline and PhyAddr structures.
    """

    core: int
    batch: int
    head: int
    row: int
    column: int
    fold_row: int  # [iR]
    fold_column: int  # [iC]
    kx: int
    ky: int
    lines: range  # within each block: all 128, unless the cores of a group split the blocks
    query_line: int  # [left]
    key_line: int  # [right]
    start_block: int  # [out], within the slot; a second row is kx blocks further [lineStride]
    upper_right: bool  # the first row's last cell is unused: it takes space, but is skipped

    def rows(self) -> Iterator[tuple[int, int, int]]:
        """Give the first query line, the start block and the count of useful blocks of each row."""
        for y in range(self.ky):
            if blocks := self.kx - (self.upper_right and y == 0):
                yield self.query_line + y * BLOCK, self.start_block + y * self.kx, blocks


class Section(NamedTuple):
    """Consecutive blocks of one row [SECTION_INFO]. Vector cores split their lines equally."""

    query_line: int  # [globalLinesInHeads] of vector core 0
    start_block: int  # [sectionStartBlock]
    blocks: int  # [len]
    masks_first: bool  # [headApplyMask]: the window begins in the first block
    masks_last: bool  # [tailApplyMask]: the last block is on the diagonal
    starts_row: bool  # [isHeadSection]
    ends_row: bool  # [isTailSection]


class Task(NamedTuple):
    """What one cube core, or one group of them, does in one loop and one slot [LOCAL_INFO]."""

    loop: int
    cores: range
    slot: int  # the index of the slot's first block in the workspace
    segments: tuple[Segment, ...]
    sections: tuple[Section, ...]

    @property
    def vector_lines(self) -> tuple[range, ...]:
        """The lines of every block that each vector core takes. A cube core has two."""
        share = BLOCK // (2 * len(self.cores))
        return tuple(range(start, start + share) for start in range(0, BLOCK, share))


@dataclass(frozen=True, kw_only=True)
class AttentionSchedule:
    """Which core does which block of the score matrices in which loop [GLOBAL_INFO].

    The fields up to `cores` are the arguments of `attention_schedule`, after defaults.
    """

    scheduler: str
    seq: int
    kv_seq: int
    heads: int
    kv_heads: int
    batch: int
    causal: bool
    window: int | None
    cores: int
    # One head's (rows, columns) of cells [blockNumPerCol, blockNumPerRow]
    fold_shape: tuple[int, int]
    slot_blocks: int  # [blockNumPerCube]
    cells_per_loop: int  # [blockNumPerLoop]
    tasks: tuple[Task, ...] = field(repr=False)

    def needed(self, row: int) -> range:
        """Return the columns of the blocks in which a row of blocks has any score to compute."""
        if not self.causal:
            return range(self.kv_seq // BLOCK)
        return range(max(0, row - (self.window or self.seq) // BLOCK), row + 1)

    @property
    def cells(self) -> int:
        """The number of cells in all heads, including the unused ones."""
        return self.batch * self.heads * self.fold_shape[0] * self.fold_shape[1]

    @property
    def wasted(self) -> int:
        """The number of unused cells."""
        return sum(segment.upper_right for task in self.tasks for segment in task.segments)

    @property
    def loops(self) -> int:
        """The number of loops [loopTimes]."""
        return self.tasks[-1].loop + 1

    @property
    def tail(self) -> int:
        """The cells of the last loop, or 0 if it is full [tailBlockNum]."""
        return round(sum(self.load(self.loops - 1))) % self.cells_per_loop

    def load(self, loop: int | None = None) -> list[float]:
        """Count each cube core's cells, in one loop or in all. Shared cells count in part."""
        cells = [0.0] * self.cores
        for task in self.tasks:
            if loop in (None, task.loop):
                for segment in task.segments:
                    cells[segment.core] += segment.kx * segment.ky * len(segment.lines) / BLOCK
        return cells
