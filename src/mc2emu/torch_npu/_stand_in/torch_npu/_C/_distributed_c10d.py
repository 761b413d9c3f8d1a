"""The vendor's name for the process group."""

from functools import partial

from mc2emu.torch_npu.c10d._group import ProcessGroupHCCL  # noqa: F401

from .._missing import within

__getattr__ = partial(within, __name__)
