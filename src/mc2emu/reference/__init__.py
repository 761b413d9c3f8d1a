"""Each result stated slowly and plainly in NumPy, for all ranks at once.

The functions take the arguments of their namesakes; a collective takes a list of each rank's input
and returns a list of each rank's result. A fused operator's other tensors may each be a list with
one for each rank, or one array for all. None uses a kernel, a built-in schedule or the planner.
With `machine=` they state that chip's bits, and take its turns from the vendor's cutter.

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
