"""Slow, simple NumPy implementations of every operator, for all ranks at once.

Each function takes the same arguments as the operator of that name. A collective takes a list of
the ranks' inputs and returns a list of their results. A fused operator's other tensors may each be
a list with one entry per rank, or one array for all. No function uses a native kernel, a built-in
schedule or the planner. With `machine=`, the result has that chip's bits, and the turns come from
the vendor's tiling rules.

The training operators are float64 formulas, with no rounding and none of the NPU's limits.
"""

from mc2emu.reference._all_to_all import all_to_all
from mc2emu.reference._attention import laser_attention, laser_attention_grad
from mc2emu.reference._collectives import all_gather, all_reduce, reduce_scatter
from mc2emu.reference._fixpipe import fixpipe
from mc2emu.reference._fused import (
    all_gather_matmul,
    all_to_all_matmul,
    matmul_all_reduce,
    matmul_all_reduce_add_rms_norm,
    matmul_all_to_all,
    matmul_reduce_scatter,
)
from mc2emu.reference._grouped import alltoallv_gmm, gmm_alltoallv
from mc2emu.reference._moe import moe_combine, moe_combine_add_rms_norm, moe_dispatch
from mc2emu.reference._quantize import dequant_sum, dequantize, quantize
from mc2emu.reference._train import (
    fast_softmax,
    fast_softmax_grad,
    gen_attention_mask,
    pad_with_hidden_state,
    rms_norm_backward,
    rope_grad,
    strided_batch_matmul,
    unpad_with_hidden_state,
)

__all__ = [
    "all_gather",
    "all_gather_matmul",
    "all_reduce",
    "all_to_all",
    "all_to_all_matmul",
    "alltoallv_gmm",
    "dequant_sum",
    "dequantize",
    "fast_softmax",
    "fast_softmax_grad",
    "fixpipe",
    "gen_attention_mask",
    "gmm_alltoallv",
    "laser_attention",
    "laser_attention_grad",
    "matmul_all_reduce",
    "matmul_all_reduce_add_rms_norm",
    "matmul_all_to_all",
    "matmul_reduce_scatter",
    "moe_combine",
    "moe_combine_add_rms_norm",
    "moe_dispatch",
    "pad_with_hidden_state",
    "quantize",
    "reduce_scatter",
    "rms_norm_backward",
    "rope_grad",
    "strided_batch_matmul",
    "unpad_with_hidden_state",
]
