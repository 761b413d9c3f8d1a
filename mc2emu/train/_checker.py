"""Verifies a block schedule by running it symbolically."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from mc2emu.algorithms import ScheduleError
from mc2emu.train._schedule import BLOCK, AttentionSchedule, Section, Segment, Task

_ALL_LINES = (1 << BLOCK) - 1


class _Visit(NamedTuple):
    """A section, with the columns of the blocks that it finds in the workspace."""

    section: Section
    columns: list[int]
    task: Task


def check_schedule(schedule: AttentionSchedule) -> None:
    """Raise ScheduleError unless every needed block is computed exactly once, and no other block.

    Each block must have the right operands and masks, and nothing in the workspace may be
    overwritten before it is used. In a forward schedule, a row must also stay on the same cores.
    """
    _check_slots(schedule)
    visits: dict[int, list[_Visit]] = defaultdict(list)
    for task in schedule.tasks:
        for visit in _simulate(schedule, task):
            visits[visit.section.query_line].append(visit)
    for line in range(0, schedule.batch * schedule.heads * schedule.seq, BLOCK):
        _check_row(schedule, line, visits[line])
    if (assigned := sum(schedule.load())) != schedule.cells:
        raise ScheduleError(f"the folds have {schedule.cells} cells, but {assigned:g} are assigned")


def _check_slots(s: AttentionSchedule) -> None:
    last_loop: dict[int, int] = {}  # of each core
    last_user: dict[int, Task] = {}  # of each slot
    for task in s.tasks:
        for core in task.cores:
            if not 0 <= core < s.cores or last_loop.get(core, -1) >= task.loop:
                raise _task_error(task, f"core {core} is not free")
            last_loop[core] = task.loop
        if task.slot not in range(0, 2 * s.cells_per_loop, s.slot_blocks):
            raise _task_error(task, f"no slot of the workspace begins at block {task.slot}")
        # The cube fills the next loop's slot while the vector cores still read this loop's.
        if (other := last_user.get(task.slot)) and task.loop - other.loop < 2:
            raise _task_error(task, f"its slot is still in use by loop {other.loop}")
        last_user[task.slot] = task


def _simulate(s: AttentionSchedule, task: Task) -> Iterator[_Visit]:
    # For each block of the slot: whose scores it holds, and a bit for each line that is written.
    held: dict[int, tuple[int, int]] = {}
    written: dict[int, int] = defaultdict(int)
    for segment in task.segments:
        _check_operands(s, task, segment)
        lines = (1 << segment.lines.stop) - (1 << segment.lines.start)
        for query_line, start, blocks in segment.rows():
            if not 0 <= start <= s.slot_blocks - blocks:
                raise _task_error(task, f"a segment leaves the slot of {s.slot_blocks} blocks")
            for at, column in enumerate(range(segment.column, segment.column + blocks), start):
                scores = query_line, column
                if held.setdefault(at, scores) != scores or written[at] & lines:
                    raise _task_error(task, f"block {at} of the slot is written twice")
                written[at] |= lines

    for section in task.sections:
        columns = []
        for at in range(section.start_block, section.start_block + section.blocks):
            if written.pop(at, 0) != _ALL_LINES or held[at][0] != section.query_line:
                raise _task_error(
                    task, f"a section does not find its scores in block {at} of the slot"
                )
            columns.append(held[at][1])
        if not columns:
            raise _task_error(task, "a section is empty")
        yield _Visit(section, columns, task)
    if written:
        raise _task_error(task, f"no section takes block {min(written)} of the slot")


def _check_operands(s: AttentionSchedule, task: Task, segment: Segment) -> None:
    if segment.core not in task.cores:
        raise _task_error(task, f"it has a segment of core {segment.core}")
    batch, head, row = segment.batch, segment.head, segment.row
    last = row + segment.ky - 1
    if not (0 <= batch < s.batch and 0 <= head < s.heads and 0 <= row <= last < s.seq // BLOCK):
        raise _task_error(task, f"there is no batch {batch}, head {head}, rows {row} to {last}")
    query = _split_line(segment.query_line, s.heads, s.seq)
    key = _split_line(segment.key_line, s.kv_heads, s.kv_seq)
    kv_head = head * s.kv_heads // s.heads
    if query != (batch, head, row * BLOCK) or key != (batch, kv_head, segment.column * BLOCK):
        raise _task_error(task, f"the operands are not those of block ({row}, {segment.column})")


def _check_row(s: AttentionSchedule, line: int, visits: list[_Visit]) -> None:
    batch, head, token = _split_line(line, s.heads, s.seq)
    row = token // BLOCK
    name = f"row {row} of batch {batch}, head {head}"
    done, needed = sorted(column for visit in visits for column in visit.columns), s.needed(row)
    if done != list(needed):
        column = min(c for c in {*done, *needed} if done.count(c) != (c in needed))
        raise ScheduleError(
            f"block {column} in {name} is done {done.count(column)} times, "
            f"and must be {'once' if column in needed else 'skipped'}"
        )
    diagonal = row if s.causal else None
    edge = row - s.window // BLOCK if s.window else None
    for index, (section, columns, task) in enumerate(visits):
        masked_first = columns[0] if section.masks_first else None
        masked_last = columns[-1] if section.masks_last else None
        wanted = tuple(column if column in columns else None for column in (edge, diagonal))
        if (masked_first, masked_last) != wanted:
            raise _task_error(task, f"{name} has a mask in the wrong place")
        if (section.starts_row, section.ends_row) != (index == 0, index == len(visits) - 1):
            raise _task_error(task, f"{name} starts or ends in the wrong section")
        if s.scheduler != "backward" and task.cores != visits[0].task.cores:
            raise _task_error(task, f"{name} has left the cores that hold its softmax")


def _split_line(line: int, heads: int, seq: int) -> tuple[int, int, int]:
    """Return the batch, the head and the token of a line."""
    return *divmod(line // seq, heads), line % seq


def _task_error(task: Task, problem: str) -> ScheduleError:
    return ScheduleError(f"loop {task.loop}, core {task.cores.start}: {problem}")
