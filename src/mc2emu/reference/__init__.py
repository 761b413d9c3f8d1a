"""Each result stated slowly and plainly in NumPy, for all ranks at once.

The functions take the arguments of their namesakes; a collective takes a list of each rank's input
and returns a list of each rank's result. A fused operator's other tensors may each be a list with
one for each rank, or one array for all. None uses a kernel, a built-in schedule or the planner.
"""

from mc2emu.reference._collectives import all_gather, all_reduce, reduce_scatter
from mc2emu.reference._fixpipe import fixpipe
from mc2emu.reference._fused import (
    all_gather_matmul,
    matmul_all_reduce,
    matmul_all_reduce_add_rms_norm,
    matmul_reduce_scatter,
)
from mc2emu.reference._quantize import dequant_sum, dequantize, quantize

__all__ = [
    "all_gather",
    "all_gather_matmul",
    "all_reduce",
    "dequant_sum",
    "dequantize",
    "fixpipe",
    "matmul_all_reduce",
    "matmul_all_reduce_add_rms_norm",
    "matmul_reduce_scatter",
    "quantize",
    "reduce_scatter",
]
