"""Slow, simple NumPy implementations of every operator, for all ranks at once.

Each function takes the same arguments as the operator of that name. A collective takes a list of
the ranks' inputs and returns a list of their results. A fused operator's other tensors may each be
a list with one entry per rank, or one array for all. No function uses a native kernel, a built-in
schedule or the planner. With `machine=`, the result has that chip's bits, and the turns come from
the vendor's tiling rules. A sum also takes `places=`, each rank's die, as a subgroup has them.

The training operators are float64 formulas, with no rounding and none of the NPU's limits.
"""

from ._all_to_all import all_to_all as all_to_all
from ._attention import (
    laser_attention as laser_attention,
    laser_attention_grad as laser_attention_grad,
)
from ._collectives import (
    all_gather as all_gather,
    all_reduce as all_reduce,
    reduce_scatter as reduce_scatter,
)
from ._fixpipe import fixpipe as fixpipe
from ._fused import (
    all_gather_matmul as all_gather_matmul,
    all_to_all_matmul as all_to_all_matmul,
    matmul_all_reduce as matmul_all_reduce,
    matmul_all_reduce_add_rms_norm as matmul_all_reduce_add_rms_norm,
    matmul_all_to_all as matmul_all_to_all,
    matmul_reduce_scatter as matmul_reduce_scatter,
)
from ._grouped import alltoallv_gmm as alltoallv_gmm, gmm_alltoallv as gmm_alltoallv
from ._moe import (
    moe_combine as moe_combine,
    moe_combine_add_rms_norm as moe_combine_add_rms_norm,
    moe_dispatch as moe_dispatch,
)
from ._quantize import dequant_sum as dequant_sum, dequantize as dequantize, quantize as quantize
from ._train import (
    fast_softmax as fast_softmax,
    fast_softmax_grad as fast_softmax_grad,
    gen_attention_mask as gen_attention_mask,
    pad_with_hidden_state as pad_with_hidden_state,
    rms_norm_backward as rms_norm_backward,
    rope_grad as rope_grad,
    strided_batch_matmul as strided_batch_matmul,
    unpad_with_hidden_state as unpad_with_hidden_state,
)
