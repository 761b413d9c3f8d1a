"""torch_npu.npu, which is torch.npu too."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import psutil
import torch

from mc2emu.machines._setting import usual_machine

from .._missing import placeholder
from . import amp  # noqa: F401
from ._devices import *  # noqa: F403
from ._devices import Device, device_count, get_device_name
from ._random import *  # noqa: F403
from ._random import generator
from ._streams import *  # noqa: F403

# Settings that change nothing here.
config = SimpleNamespace(allow_internal_format=True)
matmul = SimpleNamespace(allow_hf32=False)
conv = SimpleNamespace(allow_hf32=False)
# Activation checkpointing restores the generators only if this is true.
_initialized = True

_LACKING = """ExternalEvent MemPool NPUGraph NPUPluggableAllocator SyncLaunchStream graph
graph_pool_handle graph_task_group_begin graph_task_group_end graph_task_update_begin
graph_task_update_end make_graphed_callables mstx use_mem_pool"""


def is_bf16_supported() -> bool:
    return True


def is_current_stream_capturing() -> bool:
    return False


def empty_cache(*args: Any, **kwargs: Any) -> None:
    """Do nothing, as all memory is the host's."""


_lazy_init = reset_peak_memory_stats = reset_max_memory_allocated = empty_cache
set_compile_mode = set_option = set_per_process_memory_fraction = empty_cache


def _lazy_call(function: Any, **options: Any) -> None:
    function()


def memory_allocated(device: Device = None) -> int:
    """Return 0, as memory is not counted."""
    return 0


max_memory_allocated = memory_reserved = max_memory_reserved = memory_allocated


def memory_stats(device: Device = None) -> dict[str, int]:
    return {}


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """Return the host's free and total memory."""
    return (memory := psutil.virtual_memory()).available, memory.total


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
    # torch probes a device's module for many optional names, so the others must stay missing.
    if name in _LACKING.split():
        return placeholder("torch.npu", name)
    raise AttributeError(f"torch.npu.{name} is not in mc2emu's stand-in for torch_npu")
