"""The training operators of one NPU, and the scheduler that assigns attention blocks to its cores.

Each operator takes the vendor's tensors in order, without the placeholders. The fields of the
vendor's parameter structure are keyword arguments, with the same defaults.
"""

from ._attention import (
    laser_attention as laser_attention,
    laser_attention_grad as laser_attention_grad,
)
from ._checker import check_schedule as check_schedule
from ._masks import causal_mask as causal_mask
from ._rms_norm import rms_norm_backward as rms_norm_backward
from ._schedule import (
    AttentionSchedule as AttentionSchedule,
    Section as Section,
    Segment as Segment,
    Task as Task,
)
from ._schedulers import attention_schedule as attention_schedule
from ._strided_matmul import strided_batch_matmul as strided_batch_matmul
from ._unpadded import (
    fast_softmax as fast_softmax,
    fast_softmax_grad as fast_softmax_grad,
    gen_attention_mask as gen_attention_mask,
    pad_with_hidden_state as pad_with_hidden_state,
    rope_grad as rope_grad,
    unpad_with_hidden_state as unpad_with_hidden_state,
)
