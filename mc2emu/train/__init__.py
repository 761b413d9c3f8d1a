"""The training operators of one NPU, and the scheduler that assigns attention blocks to its cores.

Each operator takes the vendor's tensors in order, without the placeholders. The fields of the
vendor's parameter structure are keyword arguments, with the same defaults.
"""

from mc2emu.train._attention import laser_attention, laser_attention_grad
from mc2emu.train._checker import check_schedule
from mc2emu.train._masks import causal_mask
from mc2emu.train._rms_norm import rms_norm_backward
from mc2emu.train._schedule import AttentionSchedule, Section, Segment, Task
from mc2emu.train._schedulers import attention_schedule
from mc2emu.train._strided_matmul import strided_batch_matmul
from mc2emu.train._unpadded import (
    fast_softmax,
    fast_softmax_grad,
    gen_attention_mask,
    pad_with_hidden_state,
    rope_grad,
    unpad_with_hidden_state,
)

__all__ = [
    "AttentionSchedule",
    "Section",
    "Segment",
    "Task",
    "attention_schedule",
    "causal_mask",
    "check_schedule",
    "fast_softmax",
    "fast_softmax_grad",
    "gen_attention_mask",
    "laser_attention",
    "laser_attention_grad",
    "pad_with_hidden_state",
    "rms_norm_backward",
    "rope_grad",
    "strided_batch_matmul",
    "unpad_with_hidden_state",
]
