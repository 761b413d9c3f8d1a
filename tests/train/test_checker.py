"""The schedule checker finds faults that are planted in good schedules."""

from dataclasses import replace

import pytest

from mc2emu.algorithms import ScheduleError
from mc2emu.train import attention_schedule, check_schedule

CAUSAL = attention_schedule(seq=768, heads=2, kv_heads=1, causal=True, cores=2)
WINDOW = attention_schedule(seq=768, window=256, cores=1)
ONLINE = attention_schedule("online", seq=256, kv_seq=8192, cores=2)
SHARED = attention_schedule("row_group", seq=4352, window=256, cores=2)


def with_task(schedule, index, **changes):
    tasks = list(schedule.tasks)
    tasks[index] = tasks[index]._replace(**changes)
    return replace(schedule, tasks=tuple(tasks))


def with_part(schedule, kind, index=0, **changes):
    """Change a segment or a section of the first task."""
    parts = list(getattr(schedule.tasks[0], kind))
    parts[index] = parts[index]._replace(**changes)
    return with_task(schedule, 0, **{kind: tuple(parts)})


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (replace(CAUSAL, tasks=CAUSAL.tasks[:-1]), "block 0 in row 0 of batch 0, head 1 is done 0"),
        (
            replace(CAUSAL, tasks=(*CAUSAL.tasks, CAUSAL.tasks[0]._replace(loop=4))),
            "block 0 in row 0 of batch 0, head 0 is done 2 times, and must be once",
        ),
        (replace(ONLINE, causal=True), "block 1 in row 0 .* done 1 times, and must be skipped"),
        (with_task(CAUSAL, 2, loop=0), "loop 0, core 0: core 0 is not free"),
        (replace(CAUSAL, cores=1), "core 1 is not free"),
        (with_task(CAUSAL, 1, slot=0), "still in use by loop 0"),
        (with_task(CAUSAL, 2, slot=0), "loop 1, core 0: its slot is still in use by loop 0"),
        (with_task(CAUSAL, 1, slot=8), "no slot of the workspace begins at block 8"),
        (with_task(CAUSAL, 0, sections=CAUSAL.tasks[0].sections[1:]), "no section takes block 0"),
        (with_part(CAUSAL, "segments", core=1), "a segment of core 1"),
        (with_part(CAUSAL, "segments", head=2, query_line=1792), "there is no batch 0, head 2"),
        (with_part(CAUSAL, "segments", key_line=768), r"not those of block \(2, 0\)"),
        (with_part(CAUSAL, "segments", 1, start_block=6), "block 6 of the slot is written twice"),
        (with_part(CAUSAL, "segments", start_block=12), "leaves the slot of 16 blocks"),
        (with_part(CAUSAL, "segments", upper_right=False), "no section takes block 3"),
        (with_part(SHARED, "segments", -1, lines=range(65, 128)), "does not find its scores"),
        (with_part(SHARED, "segments", -1, lines=range(63, 128)), "written twice"),
        (with_part(CAUSAL, "sections", blocks=0), "a section is empty"),
        (with_part(CAUSAL, "sections", masks_last=False), "a mask in the wrong place"),
        (with_part(WINDOW, "sections", 2, masks_first=False), "a mask in the wrong place"),
        (with_part(ONLINE, "sections", ends_row=True), "starts or ends in the wrong section"),
        (
            with_task(
                ONLINE,
                1,
                cores=range(1, 2),
                segments=tuple(s._replace(core=1) for s in ONLINE.tasks[1].segments),
            ),
            "row 0 of batch 0, head 0 has left the cores that hold its softmax",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named(faulty, message):
    with pytest.raises(ScheduleError, match=message):
        check_schedule(faulty)


@pytest.mark.parametrize("schedule", [CAUSAL, WINDOW, ONLINE, SHARED], ids=lambda s: s.scheduler)
def test_no_field_can_change_unnoticed(schedule):
    check_schedule(schedule)
    for kind in "segments", "sections":
        for index, part in enumerate(getattr(schedule.tasks[0], kind)):
            # No result depends on the place in the fold, or on which core of a group does the work.
            for name in set(part._fields) - {"fold_row", "fold_column", "core", "lines"}:
                value = getattr(part, name)
                step = 128 if name.endswith("line") else 1
                for other in [not value] if type(value) is bool else [value - step, value + step]:
                    with pytest.raises(ScheduleError):
                        check_schedule(with_part(schedule, kind, index, **{name: other}))
