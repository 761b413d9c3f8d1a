"""Attention's two passes, run task by task from a schedule, on float32 arrays of lines.

One slot stands for the whole workspace, as each task is finished before the next begins. It holds
blocks transposed, as (key, query), so that any run of a row's blocks is one contiguous matrix.
The vector cores work on disjoint lines, so all lines of a section are computed at once.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from mc2emu.formats import _kernel
from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import BFLOAT16, FLOAT32, Array, new_array
from mc2emu.formats._layout import whole
from mc2emu.formats._tensor import stored
from mc2emu.train._masks import apply_masks
from mc2emu.train._schedule import BLOCK, AttentionSchedule, Section, Task


def forward(
    schedule: AttentionSchedule, scale: np.float32, q: Array, k: Array, v: Array
) -> tuple[Array, Array, Array]:
    """Return each line's largest score, its sum of weights, and its output."""
    peak, total, out = _zeros(len(q)), _zeros(len(q)), _zeros(len(q), v.shape[1])
    slot = _zeros(schedule.slot_blocks * BLOCK, BLOCK)
    for task in schedule.tasks:
        _cube1(task, q, k, slot)
        for section in task.sections:
            lines, scores = _lines(section), _scaled_scores(section, slot, scale)
            largest = scores.max(axis=0)
            if not section.starts_row:
                largest = np.maximum(largest, peak[lines])
                shrink = np.exp(peak[lines] - largest)
                total[lines] *= shrink
                out[lines] *= shrink[:, None]
            peak[lines] = largest
            scores -= largest
            _round(np.exp(scores, out=scores))
            # Like the NPU, sum the rounded weights by a product with a vector of ones.
            total[lines] += np.ones(len(scores), FLOAT32) @ scores
        _cube2(task, slot, v, out)
        for section in task.sections:
            if section.ends_row:
                out[_lines(section)] /= total[_lines(section), None]
    return peak, total, out


def backward(
    schedule: AttentionSchedule,
    scale: np.float32,
    q: Array,
    k: Array,
    v: Array,
    d_out: Array,
    peak: Array,
    total: Array,
    out: Array,
) -> tuple[Array, Array, Array]:
    """Return dq, dk and dv, from the forward pass's operands and results."""
    dq, dk, dv = (_zeros(*x.shape) for x in (q, k, v))
    log_total, mean_dp = np.log(total), np.vecdot(out, d_out)
    p_slot, ds_slot = _zeros(2, schedule.slot_blocks * BLOCK, BLOCK)
    for task in schedule.tasks:
        _cube1(task, q, k, p_slot)
        _cube1(task, d_out, v, ds_slot)
        for section in task.sections:
            p, ds = _scaled_scores(section, p_slot, scale), _blocks(section, ds_slot)
            p -= peak[_lines(section)]
            p -= log_total[_lines(section)]
            np.exp(p, out=p)
            ds -= mean_dp[_lines(section)]
            ds *= p  # before p is rounded
            _round(p)
            _round(ds)
        _cube3(task, p_slot, d_out, dv)
        _cube3(task, ds_slot, q, dk)
        _cube2(task, ds_slot, k, dq)
    dq *= scale
    dk *= scale
    return dq, dk, dv


def _cube1(task: Task, left: Array, right: Array, slot: Array) -> None:
    """blocks = left @ right.T"""
    for queries, keys, blocks in _products(task, slot):
        np.matmul(right[keys], left[queries].T, out=blocks)


def _cube2(task: Task, slot: Array, right: Array, out: Array) -> None:
    """out += blocks @ right"""
    for queries, keys, blocks in _products(task, slot):
        out[queries] += blocks.T @ right[keys]


def _cube3(task: Task, slot: Array, right: Array, out: Array) -> None:
    """out += blocks.T @ right"""
    for queries, keys, blocks in _products(task, slot):
        out[keys] += blocks @ right[queries]


def _products(task: Task, slot: Array) -> Iterator[tuple[slice, slice, Array]]:
    """Give the query lines, the key lines and the part of the slot for each row of each segment."""
    for segment in task.segments:
        first, stop = segment.lines.start, segment.lines.stop
        for line, start, count in segment.rows():
            keys = slice(segment.key_line, segment.key_line + count * BLOCK)
            blocks = slot[start * BLOCK : (start + count) * BLOCK, first:stop]
            yield slice(line + first, line + stop), keys, blocks


def _scaled_scores(section: Section, slot: Array, scale: np.float32) -> Array:
    scores = _blocks(section, slot)
    scores *= scale
    apply_masks(section, scores)
    return scores


def _round(x: Array) -> None:
    """Round a float32 array to bfloat16 precision, in place."""
    _kernel.add([stored(convert(x, BFLOAT16))], stored(x), whole(x.shape))


def _blocks(section: Section, slot: Array) -> Array:
    return slot[section.start_block * BLOCK : (section.start_block + section.blocks) * BLOCK]


def _lines(section: Section) -> slice:
    return slice(section.query_line, section.query_line + BLOCK)


def _zeros(*shape: int) -> Array:
    x = new_array(shape, FLOAT32)
    x.fill(0)
    return x
