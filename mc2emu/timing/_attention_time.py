"""How long a fused attention kernel takes.

The query heads that share a key head are stacked as rows. A task takes up to 128 of those rows
through the keys that they see, on one core.
"""

from __future__ import annotations

import math

from mc2emu.calls._costs import Attend
from mc2emu.formats._layout import ceil_div
from mc2emu.machines._machine import Machine
from mc2emu.timing._blocks import BASE_M
from mc2emu.timing._cube_time import peak_us

# A task of one row still loads all its keys and values, in this share of a full task's time.
_THINNEST = 1 / 3
# The head_dim and value_dim together that the constants are for.
_USUAL_WIDTH = 256
# A task applies a causal mask to at most this many keys.
_MASKED_KEYS = 512
# The backward pass has five matmuls for the forward's two.
_BACKWARD = 2.5


def attention_us(cost: Attend, machine: Machine) -> float:
    """Time a kernel from its launch. Its loads and its tasks overlap in part."""
    cached = machine.attention_l2_share * machine.l2_mib * 2**20
    rate = 1e3 * machine.memory_gb_per_s * machine.attention_memory_share
    busy = math.hypot(max(_bytes(cost) - cached, 0) / rate, _cores_us(cost, machine))
    return machine.attention_launch_us + busy * (_BACKWARD if cost.backward else 1)


def _bytes(cost: Attend) -> float:
    query = cost.heads * (cost.head_dim + cost.value_dim)  # with its result
    key = cost.kv_heads * (cost.head_dim + (0 if cost.shares_cache else cost.value_dim))
    return cost.size * sum(x * (q * query + kv * key) for x, q, kv in cost.sequences if q)


def _cores_us(cost: Attend, machine: Machine) -> float:
    """Time the tasks in rounds of one for each core, or split along the keys if that is faster."""
    tasks, total, longest = 0, 0.0, 0.0
    for count, q_len, kv_len in cost.sequences:
        rows = q_len * ceil_div(cost.heads, max(cost.kv_heads, 1))
        if own := count * cost.kv_heads * (tiles := ceil_div(rows, BASE_M)):
            us = _task_us(cost, rows / tiles / BASE_M, q_len, kv_len, machine)
            tasks, total, longest = tasks + own, total + own * us, max(longest, us)
    whole = max(ceil_div(tasks, machine.cube_cores) * total / max(tasks, 1), longest)
    return min(whole, machine.attention_split_us + total / machine.cube_cores)


def _task_us(cost: Attend, filled: float, q_len: int, kv_len: int, machine: Machine) -> float:
    """Time a sequence's mean task, which has the share `filled` of a full task's rows."""
    keys, mask_us, width = float(kv_len), 0.0, cost.head_dim + cost.value_dim
    if cost.causal and q_len > 1:
        keys = min(kv_len - min(q_len, kv_len) / 2 + BASE_M, kv_len)
        mask_us = machine.attention_mask_us * filled * min(kv_len / _MASKED_KEYS, 1)
    full_us = peak_us(BASE_M * keys * width, cost.size, machine) / machine.attention_efficiency
    full_us *= 1 + machine.attention_wide_penalty * max(width / _USUAL_WIDTH - 1, 0)
    full_us += machine.attention_task_us * width / _USUAL_WIDTH
    return full_us * (_THINNEST + (1 - _THINNEST) * filled) + mask_us
