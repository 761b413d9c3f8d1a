"""What `import torch_npu` finds under `mc2emu exec`. Importing it gives torch an "npu" device."""

import enum

import mc2emu.torch_npu
from mc2emu.torch_npu import _device, _handover, _hccl
from mc2emu.torch_npu._tensors import FRACTAL_NZ, ND

from . import npu

__version__ = f"0+mc2emu.{mc2emu.__version__}"
Format = enum.IntEnum("Format", {"ND": ND, "FRACTAL_NZ": FRACTAL_NZ})

_device.install(npu)
_hccl.install()
_handover.install()
for _name in mc2emu.torch_npu.__all__:
    _found = getattr(mc2emu.torch_npu, _name)
    globals()[_name] = _device.giving_npu_tensors(_found) if callable(_found) else _found


def __getattr__(name: str) -> object:
    raise AttributeError(f"torch_npu.{name} is not in mc2emu's stand-in for torch_npu")
