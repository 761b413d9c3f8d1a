"""Importing this makes a program that was written for CUDA use the NPU."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.jit._builtins import _find_builtin, _register_builtin
from torch.utils._device import _device_constructors

from .. import npu
from .._C._distributed_c10d import ProcessGroupHCCL
from .._factory import class_for

_NAMED = re.compile(r"\b(?:cuda|nccl)\b")
_LIKE = "empty", "full", "ones", "rand", "randint", "randn", "zeros"
# For each module or class, the functions that take the name of a device or a backend.
_TRANSLATED = {
    torch: [
        *(name for name, f in vars(torch).items() if id(f) in map(id, _device_constructors())),
        *(f"{name}_like" for name in _LIKE),
        "load",
        "normal",
        "set_default_device",
    ],
    torch.Tensor: [
        "to",
        "new_empty",
        "new_empty_strided",
        "new_full",
        "new_ones",
        "new_tensor",
        "new_zeros",
    ],
    torch.nn.Module: ["to", "to_empty"],
    torch.autocast: ["__init__"],
    torch.amp.GradScaler: ["__init__"],
    torch.distributed: ["init_process_group", "new_group"],
    torch.distributed.device_mesh.DeviceMesh: ["__init__"],
    torch.distributed.device_mesh: ["init_device_mesh"],
}


def _for_npu(value: Any) -> Any:
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    if isinstance(value, str) and re.fullmatch(r"(cuda|nccl)(:\d+)?|\w+:\w+(,\w+:\w+)*", value):
        return _NAMED.sub(lambda name: {"cuda": "npu", "nccl": "hccl"}[name[0]], value)
    return value


def _translating(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_for_npu, args), **{key: _for_npu(x) for key, x in kwargs.items()})

    if builtin := _find_builtin(function):  # TorchScript knows it by its identity
        _register_builtin(call, builtin)
    return call


for _owner, _names in _TRANSLATED.items():
    for _name in _names:
        setattr(_owner, _name, _translating(getattr(_owner, _name)))
for _name, _own in vars(npu).items():
    if (
        hasattr(torch.cuda, _name)
        and not _name.startswith("__")
        and _name not in ("torch", "amp", "memory", "random")
    ):
        setattr(torch.cuda, _name, _translating(_own) if type(_own) is type(_for_npu) else _own)
for _inner in npu.memory, npu.random:
    _theirs = getattr(torch.cuda, _inner.__name__.rpartition(".")[2])
    vars(_theirs).update({name: getattr(torch.cuda, name) for name in _inner.__all__})
torch.cuda.default_generators = npu.default_generators
torch.Generator = class_for(torch.Generator, _translating(torch.Generator))
torch.Tensor.cuda = _translating(torch.Tensor.npu)
torch.Tensor.is_cuda = torch.Tensor.is_npu
torch.nn.Module.cuda = _translating(torch.nn.Module.npu)
torch.distributed.ProcessGroupNCCL = ProcessGroupHCCL
torch.distributed.is_nccl_available = torch.distributed.is_hccl_available
torch.distributed.Backend.default_device_backend_map["cuda"] = "hccl"
