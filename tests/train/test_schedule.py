"""The block schedulers, against worked examples and against masks written out token by token."""

import collections
import itertools
import math

import numpy as np
import pytest
from hypothesis import given, strategies as st

from mc2emu.train import Section, Segment, attention_schedule, check_schedule

SCHEDULERS = ["backward", "online", "row_group"]


@st.composite
def schedules(draw, scheduler):
    def tokens(most):
        return 256 * draw(st.integers(1, most))

    seq, kv_heads = tokens(10), draw(st.integers(1, 2))
    masks = [{"causal": True}, {"kv_seq": tokens(70)}]
    if scheduler != "online":
        masks.append({"window": tokens(seq // 256)})
    return attention_schedule(
        scheduler,
        seq=seq,
        batch=draw(st.integers(1, 2)),
        heads=kv_heads * draw(st.integers(1, 3)),
        kv_heads=kv_heads,
        cores=draw(st.sampled_from([20, 24]) | st.integers(1, 32)),
        **draw(st.sampled_from(masks)),
    )


def segments(schedule):
    return [segment for task in schedule.tasks for segment in task.segments]


def fold_table(schedule):
    """Spell each cell of one head's fold as the row and the column of its block."""
    table = np.full(schedule.fold_shape, "??")
    for s in segments(schedule):
        for y, x in np.ndindex(s.ky, s.kx):
            useless = s.upper_right and (y, x) == (0, s.kx - 1)
            block = "xx" if useless else f"{s.row + y}{s.column + x}"
            table[s.fold_row + y, s.fold_column + x] = block
    return [" ".join(row) for row in table]


def test_the_worked_example():
    s = attention_schedule(seq=4096, heads=8, causal=True, cores=24)
    assert (s.fold_shape, s.cells, s.loops, s.tail, s.wasted) == ((16, 34), 4352, 12, 128, 128)
    assert (s.load(11), s.load()) == ([16] * 8 + [0] * 16, [192] * 8 + [176] * 16)


def test_a_full_last_loop_is_no_tail():
    s = attention_schedule(seq=512, heads=48)
    assert (s.cells, s.loops, s.tail) == (768, 2, 0)


def test_the_folds():
    pairs = ["20 21 22 xx 00 xx", "30 31 32 33 10 11", "40 41 42 43 44 xx", "50 51 52 53 54 55"]
    assert fold_table(attention_schedule(seq=768, causal=True)) == pairs
    assert fold_table(attention_schedule("online", seq=512, causal=True)) == pairs[:2]
    assert fold_table(attention_schedule(seq=256, kv_seq=512)) == ["00 01 02 03", "10 11 12 13"]
    single = ["20 21 22 10 11", "30 31 32 33 00", "40 41 42 43 44", "51 52 53 54 55"]
    assert fold_table(attention_schedule(seq=768, window=512)) == single
    assert fold_table(attention_schedule("row_group", seq=512, causal=True)) == single[:2]


def test_a_task_that_crosses_into_the_next_batch():
    # Each head is one strip of 6 columns, and core 1 takes columns 8 to 15 of all 24.
    task = attention_schedule(seq=512, batch=2, heads=2, kv_heads=1, causal=True).tasks[1]
    assert (task.loop, task.cores, task.slot) == (0, range(1, 2), 16)
    assert task.vector_lines == (range(64), range(64, 128))
    assert task.segments == (
        Segment(1, 0, 1, 2, 2, 0, 2, 2, 2, range(128), 768, 256, 0, True),
        Segment(1, 0, 1, 0, 0, 0, 4, 2, 2, range(128), 512, 0, 4, True),
        Segment(1, 1, 0, 2, 0, 0, 0, 4, 2, range(128), 1280, 512, 8, True),
    )
    assert task.sections[:3] == (
        Section(768, 0, 1, masks_first=False, masks_last=True, starts_row=False, ends_row=True),
        Section(896, 2, 2, masks_first=False, masks_last=True, starts_row=False, ends_row=True),
        Section(512, 4, 1, masks_first=False, masks_last=True, starts_row=True, ends_row=True),
    )


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@given(data=st.data())
def test_every_block_with_a_visible_score_is_done_once(scheduler, data):
    s = data.draw(schedules(scheduler))
    check_schedule(s)
    # How far a query is past a key is greatest and least in a block's corners.
    i, j = (np.arange(n).reshape(-1, 128)[:, [0, -1]].ravel() for n in (s.seq, s.kv_seq))
    past = i[:, None] - j
    visible = (past >= 0) & (past <= (s.window or math.inf)) | (not s.causal)
    needed = visible.reshape(len(i) // 2, 2, -1, 2).any(axis=(1, 3))
    lines = np.zeros((s.batch, s.heads, *needed.shape), int)
    for g in segments(s):
        own = lines[g.batch, g.head, g.row : g.row + g.ky, g.column : g.column + g.kx]
        own += len(g.lines)
        own[0, -1] -= len(g.lines) * g.upper_right
    assert (lines == 128 * needed).all()
    assert s.cells == sum(s.load()) == s.batch * s.heads * needed.sum() + s.wasted
    paired = s.causal and not s.window and scheduler != "row_group"
    assert s.wasted == paired * s.batch * s.heads * s.seq // 256


@given(schedules("backward"))
def test_backward_deals_sixteen_cells_at_a_time(s):
    assert (s.loops, s.tail) == (math.ceil(s.cells / (16 * s.cores)), s.cells % (16 * s.cores))
    last = s.tail or 16 * s.cores
    assert s.load(s.loops - 1) == [min(max(last - 16 * c, 0), 16) for c in range(s.cores)]
    assert max(s.load()) - min(s.load()) <= 16
    height, width = s.fold_shape
    for task in s.tasks:
        first = task.segments[0]
        row = (first.batch * s.heads + first.head) * height + first.fold_row
        cells_before = row * width + first.fold_column * first.ky
        assert cells_before == 16 * (task.loop * s.cores + first.core)
        assert task.slot == 16 * (task.loop % 2 * s.cores + first.core)


@given(schedules("online"))
def test_online_deals_whole_strips_in_turn(s):
    height, width = s.fold_shape
    strips = s.batch * s.heads * height // 2
    assert s.loops == math.ceil(math.ceil(strips / s.cores) * width / 32)
    assert max(s.load()) - min(s.load()) <= 2 * width
    for g in segments(s):
        assert g.core == ((g.batch * s.heads + g.head) * height + g.fold_row) // 2 % s.cores


@given(schedules("row_group"))
def test_a_group_shares_whole_rows_evenly(s):
    (height, width), size = s.fold_shape, len(s.tasks[0].cores)
    assert s.loops == math.ceil(s.batch * s.heads * height / (s.cores // size))
    assert max(s.load()) - min(s.load()) <= width / size
    for row, task in enumerate(s.tasks):
        assert (task.loop, task.cores.start // size) == divmod(row, s.cores // size)
        assert all(section.starts_row and section.ends_row for section in task.sections)
        assert len(task.vector_lines) == 2 * size
        assert list(itertools.chain(*task.vector_lines)) == list(range(128))
        columns = collections.defaultdict(list)
        for g in task.segments:
            columns[g.core, len(g.lines)] += range(g.fold_column, g.fold_column + g.kx)
        each = width // size
        for y, core in enumerate(task.cores if size > 1 else ()):
            assert columns[core, 128] == list(range(y * each, (y + 1) * each))
            assert columns[core, 128 // size] == list(range(size * each, width))


@pytest.mark.parametrize(
    ("seq", "cores", "size"),
    [(4096, 24, 1), (4352, 24, 2), (8192, 20, 2), (16128, 24, 4), (16384, 24, 8), (16384, 20, 4)],
)
def test_groups_grow_with_the_keys(seq, cores, size):
    s = attention_schedule("row_group", seq=seq, window=256, cores=cores)
    check_schedule(s)
    assert {len(task.cores) for task in s.tasks} == {size}


def test_a_window_over_everything_is_causal():
    assert attention_schedule(seq=512, window=512) == attention_schedule(seq=512, causal=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheduler": "forward"}, "one of backward, online, row_group, got 'forward'"),
        ({"seq": 384}, "seq must be a positive multiple of 256, got 384"),
        ({"kv_seq": 0}, "kv_seq must be a positive multiple of 256, got 0"),
        ({"kv_seq": 256, "causal": True}, "kv_seq must equal seq, 512"),
        ({"window": 768}, "window must be at most 512"),
        ({"scheduler": "online", "window": 256}, "takes no window"),
        ({"heads": 513}, "heads must be at most 512"),
        ({"heads": 4, "kv_heads": 3}, "kv_heads must divide the 4 heads"),
        ({"cores": 0}, "cores must be at least 1"),
        ({"cores": 10**9}, "cores must be at most 1024"),
        ({"seq": 2**20}, "one call is limited to"),
        ({"batch": 2**17}, "one call is limited to"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        attention_schedule(**{"seq": 512, **options})
