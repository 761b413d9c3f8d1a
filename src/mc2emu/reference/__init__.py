"""Each result stated slowly and plainly in NumPy, for all ranks at once.

The functions take the arguments of their namesakes; a collective takes a list of each rank's input
and returns a list of each rank's result. None uses a kernel or a built-in schedule.
"""

from mc2emu.reference._collectives import all_gather, all_reduce, reduce_scatter
from mc2emu.reference._quantize import dequant_sum, dequantize, quantize

__all__ = ["all_gather", "all_reduce", "dequant_sum", "dequantize", "quantize", "reduce_scatter"]
