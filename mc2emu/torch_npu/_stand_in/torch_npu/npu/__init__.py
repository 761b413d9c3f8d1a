"""torch_npu.npu, which is torch.npu too."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch

from mc2emu.machines._setting import usual_machine

from .._missing import placeholder
from . import amp, memory, random  # noqa: F401
from ._devices import *  # noqa: F403
from ._devices import Device, device_count, get_device_name
from ._streams import *  # noqa: F403
from .memory import *  # noqa: F403
from .memory import mem_get_info
from .mstx import mstx  # noqa: F401
from .random import *  # noqa: F403
from .random import generator

# Settings that change nothing here.
config = SimpleNamespace(allow_internal_format=True)
matmul = SimpleNamespace(allow_hf32=False)
conv = SimpleNamespace(allow_hf32=False)
# Activation checkpointing restores the generators only if this is true.
_initialized = True

_SOC_VERSIONS = {"Ascend910B2": 221, "Ascend910B4": 224, "Ascend910B": 223}
_SOC_VERSIONS |= {"Ascend910_9381": 252, "Ascend910_93": 253, "Ascend950": 260}
# The legacy constructors, such as torch.npu.FloatTensor.
_TENSOR_TYPES = (
    "Bool",
    "Byte",
    "Char",
    "Short",
    "Int",
    "Long",
    "Half",
    "BFloat16",
    "Float",
    "Double",
)
_LACKING = """ExternalEvent MemPool NPUGraph NPUPluggableAllocator SyncLaunchStream graph
graph_pool_handle graph_task_group_begin graph_task_group_end graph_task_update_begin
graph_task_update_end make_graphed_callables use_mem_pool"""


def is_bf16_supported() -> bool:
    return True


def is_current_stream_capturing() -> bool:
    return False


def set_option(*args: Any, **kwargs: Any) -> None:
    """Do nothing, as it sets how kernels are compiled."""


_lazy_init = set_compile_mode = set_option


def _lazy_call(function: Any, **options: Any) -> None:
    function()


def get_soc_version() -> int:
    """Return torch_npu's number for the chip."""
    known = (number for name, number in _SOC_VERSIONS.items() if get_device_name().startswith(name))
    return next(known, -1)


def get_device_properties(device: Device = None) -> SimpleNamespace:
    return SimpleNamespace(
        name=get_device_name(device),
        total_memory=mem_get_info()[1],
        cube_core_num=usual_machine().cube_cores,
        vector_core_num=2 * usual_machine().cube_cores,
        L2_cache_size=int(usual_machine().l2_mib * 2**20),
    )


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def __getattr__(name: str) -> Any:
    if name == "default_generators":
        return tuple(map(generator, range(device_count())))
    if name.endswith("Tensor") and name.removesuffix("Tensor") in _TENSOR_TYPES:
        return lambda *args: getattr(torch, name)(*args).npu()
    # torch probes a device's module for many optional names, so the others must stay missing.
    if name in _LACKING.split():
        return placeholder("torch.npu", name)
    raise AttributeError(f"torch.npu.{name} is not in mc2emu's stand-in for torch_npu")
