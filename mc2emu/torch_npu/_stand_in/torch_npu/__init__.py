"""What `import torch_npu` finds under `mc2emu exec`. Importing it gives torch an "npu" device."""

import enum
import importlib
from typing import Any

import torch

import mc2emu
from mc2emu.torch_npu import _clock
from mc2emu.torch_npu._codes import *  # noqa: F403
from mc2emu.torch_npu._registration import FUNCTIONS
from mc2emu.torch_npu._tensors import FRACTAL_NZ, ND, npu_format
from mc2emu.torch_npu.c10d import _backends
from mc2emu.torch_npu.device import _handover, _library, _native, _schemas

from . import _missing

_library.load()
_missing.install()

from . import _C, distributed, npu  # noqa: E402, F401

__version__ = f"0+mc2emu.{mc2emu.__version__}"
Format = enum.IntEnum("Format", {"ND": ND, "FRACTAL_NZ": FRACTAL_NZ})
unsupported_dtype = [torch.quint8, torch.quint4x2, torch.quint2x4, torch.qint32, torch.qint8]
__getattr__ = _missing.top_level_getattr


def get_npu_format(tensor: Any) -> int:
    return npu_format(tensor)


def set_machine(machine: Any) -> None:
    _ours.set_machine(machine)
    _clock.reset()


_native.install(npu)
_backends.install_hccl()
_handover.install()

_ours = importlib.import_module("mc2emu.torch_npu")
if not hasattr(_ours, "npu_swiglu"):  # partly imported: its `import torch` is what imported us
    importlib.reload(_ours)
globals().update({name: own.entry(needs_npu=True) for name, own in FUNCTIONS.items()})
_schemas.install()
torch.distributed.is_hccl_available = distributed.is_hccl_available
for _module in torch.distributed, torch.distributed.distributed_c10d:
    _module.batch_isend_irecv = distributed._batch_isend_irecv
