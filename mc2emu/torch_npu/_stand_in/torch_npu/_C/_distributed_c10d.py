"""The vendor's name for the process group."""

from functools import partial

from mc2emu.torch_npu.c10d._hccl import ProcessGroupHCCL as ProcessGroupHCCL

from .._missing import placeholder

__getattr__ = partial(placeholder, __name__)
