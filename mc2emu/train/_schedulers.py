"""The three schedulers. Each assigns work to the cores from queues of folded strips."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from mc2emu._arguments import check_bool, whole_number
from mc2emu.train._fold import Fold, row_pairs, single_rows, unfolded
from mc2emu.train._schedule import BLOCK, AttentionSchedule, Section, Segment, Task

SCHEDULERS = "backward", "online", "row_group"
MOST_HEADS = 512
_MOST_CORES = 1024
# At these limits, a call takes seconds to schedule and minutes to run.
_MOST_CELLS, _MOST_LINES = 1 << 22, 1 << 25


class _Run(NamedTuple):
    """A ColumnRun, or part of one, with its batch, head and position in the fold."""

    batch: int
    head: int
    row: int
    column: int
    fold_row: int
    fold_column: int
    kx: int


def attention_schedule(
    scheduler: str = "backward",
    *,
    seq: int,
    kv_seq: int | None = None,
    heads: int = 1,
    kv_heads: int | None = None,
    batch: int = 1,
    causal: bool = False,
    window: int | None = None,
    cores: int = 24,
) -> AttentionSchedule:
    """Fold the 128 x 128 blocks of the score matrices, and assign them to the cube cores.

    `scheduler` is "backward", or for the forward pass "online" or "row_group". With a `window`,
    which implies `causal`, query i sees keys i - window to i.

    "backward" and "online" fold pairs of rows, whose upper row ends in a wasted cell: it takes
    space in the workspace, but is skipped. In each loop a core takes the next 16 cells in the
    first, and its own next 64 in the second, where pairs go round-robin and stay on one core.
    "row_group" folds single rows, and each group of cores takes the next. Its cores split the
    columns equally, and any leftover columns by lines. A group has 1 core up to 4,096 keys, 2 up to
    8,192, 4 below 16,384, and then 8, or 4 on 20 cores. Each core or group has two slots in the
    workspace. The NPU uses 20 or 24 cores, and counts 25 as 24. All of that is the vendor's.

    These are ours. Up to 1,024 cores are accepted, and a group is halved until it divides them.
    With a window the vendor's backward pass uses an older kernel; we fold that by single rows.

    >>> s = attention_schedule(seq=4096, heads=8, causal=True)
    >>> s.fold_shape, s.cells, s.loops, s.tail
    ((16, 34), 4352, 12, 128)
    """
    if scheduler not in SCHEDULERS:
        raise ValueError(f"scheduler must be one of {', '.join(SCHEDULERS)}, got {scheduler!r}")
    seq = token_count(seq, "seq")
    kv_seq = seq if kv_seq is None else token_count(kv_seq, "kv_seq")
    heads = whole_number(heads, "heads", 1, MOST_HEADS)
    kv_heads = heads if kv_heads is None else whole_number(kv_heads, "kv_heads", 1)
    batch = whole_number(batch, "batch", 1)
    causal = check_bool(causal, "causal") or window is not None
    reach = seq if window is None else token_count(window, "window", seq)
    cores = whole_number(cores, "cores", 1, _MOST_CORES)
    cores = 24 if cores == 25 else cores  # as on the NPU
    if heads % kv_heads:
        raise ValueError(f"kv_heads must divide the {heads} heads, got {kv_heads}")
    if causal and kv_seq != seq:
        raise ValueError(f"kv_seq must equal seq, {seq}, under a mask; got {kv_seq}")
    if scheduler == "online" and reach < seq:
        raise ValueError(f"the online scheduler takes no window, got {window}; row_group does")

    by_row = scheduler == "row_group"
    if not causal:
        fold = unfolded(seq // BLOCK, kv_seq // BLOCK, ky=1 if by_row else 2)
    elif by_row or reach < seq:
        fold = single_rows(seq // BLOCK, reach // BLOCK)
    else:
        fold = row_pairs(seq // BLOCK)
    group = _group_size(kv_seq, cores) if by_row else 1
    slot_blocks = {"backward": 16, "online": 64, "row_group": fold.width}[scheduler]
    schedule = AttentionSchedule(
        scheduler=scheduler,
        seq=seq,
        kv_seq=kv_seq,
        heads=heads,
        kv_heads=kv_heads,
        batch=batch,
        causal=causal,
        window=reach if reach < seq else None,
        cores=cores,
        fold_shape=(fold.height, fold.width),
        slot_blocks=slot_blocks,
        cells_per_loop=cores // group * slot_blocks,
        tasks=(),
    )
    if schedule.cells > _MOST_CELLS or batch * heads * seq > _MOST_LINES:
        raise ValueError(
            f"{batch} x {heads} heads of {seq} queries make {schedule.cells:,} cells; "
            "one call is limited to 2^25 queries and 2^22 cells"
        )
    return replace(schedule, tasks=tuple(_assign_tasks(schedule, fold, group)))


def token_count(value: object, argument: str, most: float = math.inf) -> int:
    """Check a sequence length, which must be a positive multiple of two blocks."""
    count = whole_number(value, argument, -(2**63), most)
    if count <= 0 or count % (2 * BLOCK):
        raise ValueError(f"{argument} must be a positive multiple of {2 * BLOCK}, got {count}")
    return count


def _group_size(kv_seq: int, cores: int) -> int:
    wanted = 1 if kv_seq <= 4096 else 2 if kv_seq <= 8192 else 4 if kv_seq < 16384 else 8
    return math.gcd(wanted, cores)  # so 4 in place of 8 on 20 cores, as on the NPU


def _assign_tasks(s: AttentionSchedule, fold: Fold, group: int) -> Iterator[Task]:
    groups = s.cores // group
    # Online softmax keeps a row's state in its core, so each core gets a queue of whole strips.
    queues: list[deque[_Run]] = [deque() for _ in range(groups if s.scheduler == "online" else 1)]
    for index, strip in enumerate(_strips(s, fold)):
        queues[index % len(queues)].extend(strip)

    loop = 0
    while any(queues):
        for index in range(groups):
            if runs := _take(queues[index % len(queues)], s.slot_blocks // fold.ky):
                cores = range(index * group, (index + 1) * group)
                slot = loop % 2 * s.cells_per_loop + index * s.slot_blocks
                segments = tuple(_segments(s, runs, fold.ky, cores))
                yield Task(loop, cores, slot, segments, tuple(_sections(s, runs, fold.ky)))
        loop += 1


def _strips(s: AttentionSchedule, fold: Fold) -> Iterator[list[_Run]]:
    for stacked in range(s.batch * s.heads):
        for i in range(0, fold.height, fold.ky):
            strip, j = [], 0
            for row, column, kx in fold.strip(i):
                strip.append(_Run(*divmod(stacked, s.heads), row, column, i, j, kx))
                j += kx
            yield strip


def _take(queue: deque[_Run], columns: int) -> list[_Run]:
    """Remove up to `columns` columns from the front of a queue, and return them."""
    taken = []
    while queue and columns:
        run = queue.popleft()
        if run.kx > columns:
            column, j, kx = run.column + columns, run.fold_column + columns, run.kx - columns
            queue.appendleft(run._replace(column=column, fold_column=j, kx=kx))
            run = run._replace(kx=columns)
        taken.append(run)
        columns -= run.kx
    return taken


def _segments(s: AttentionSchedule, runs: list[_Run], ky: int, cores: range) -> Iterator[Segment]:
    """Give each core an equal number of columns, and split the leftover columns by lines."""

    def place(own: list[_Run], core: int, lines: range, start: int) -> Iterator[Segment]:
        for run in own:
            kv_head = run.batch * s.kv_heads + run.head // (s.heads // s.kv_heads)
            key_line = kv_head * s.kv_seq + run.column * BLOCK
            unused = run.column + run.kx > s.needed(run.row).stop
            yield Segment(
                core=core,
                **run._asdict(),
                ky=ky,
                lines=lines,
                query_line=_query_line(s, run),
                key_line=key_line,
                start_block=start,
                upper_right=unused,
            )
            start += run.kx * ky

    queue, each = deque(runs), sum(run.kx for run in runs) // len(cores)
    for y, core in enumerate(cores):
        yield from place(_take(queue, each), core, range(BLOCK), y * each * ky)
    share = BLOCK // len(cores)
    for y, core in enumerate(cores):
        lines = range(y * share, (y + 1) * share)
        yield from place(list(queue), core, lines, len(cores) * each * ky)


def _sections(s: AttentionSchedule, runs: list[_Run], ky: int) -> Iterator[Section]:
    start = 0
    for run in runs:
        for y in range(ky):
            needed = s.needed(row := run.row + y)
            stop = min(run.column + run.kx, needed.stop)
            if stop > run.column:
                yield Section(
                    query_line=_query_line(s, run) + y * BLOCK,
                    start_block=start,
                    blocks=stop - run.column,
                    masks_first=(row - run.column) * BLOCK == s.window,
                    masks_last=s.causal and stop == needed.stop,
                    starts_row=run.column == needed.start,
                    ends_row=stop == needed.stop,
                )
            start += run.kx


def _query_line(s: AttentionSchedule, run: _Run) -> int:
    return (run.batch * s.heads + run.head) * s.seq + run.row * BLOCK
