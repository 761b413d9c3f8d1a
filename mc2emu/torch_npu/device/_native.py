"""The Python part of the native device."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.dlpack import DLDeviceType

import mc2emu
from mc2emu._core._native import MULTIPLY
from mc2emu.job._settings import JobSettings
from mc2emu.machines._chips import chip_of
from mc2emu.machines._setting import chosen_machines, usual_machine
from mc2emu.torch_npu import _clock, _dry
from mc2emu.torch_npu._registration import require_one_npu
from mc2emu.torch_npu.c10d._work import finish
from mc2emu.torch_npu.device import _composites

# On any accelerator, torch's composite kernels for these call fused cells that we lack.
_RECURRENT = "lstm.input", "lstm.data", "lstm_cell", "gru.input", "gru.data", "gru_cell"
_LEAST_DEVICES = 16

# A torch Library's kernels are unregistered when it is collected, so keep a reference.
_libraries: list[Any] = []


def install(npu: ModuleType) -> None:
    """Register the device permanently, with `npu` as torch.npu. The library must be loaded."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    devices = max(_LEAST_DEVICES, npu.device_count(), ranks)
    checks = not (job := _clock.job()).ignores_races
    # A race is reported at the innermost line that is in none of these.
    folders = [str(Path(module.__file__ or "").parent) + os.sep for module in (torch, mc2emu)]
    torch.ops.mc2emu.start(devices, MULTIPLY, checks, [*folders, contextlib.__file__])
    _libraries.append(own := torch.library.Library("mc2emu", "IMPL"))
    answers: dict[str, Callable[..., Any]] = {
        "is_relaxed": lambda: not chosen_machines(),
        "lacks_float64": _lacks_float64,
        "capacity": lambda: int(usual_machine().memory_gib * 2**30),
        "admit": npu._admit,
        "finish": finish,
        "price": _clock.price,
        "flush": _clock.flush,
        "route": _dry.route,
        "attention": _composites.attention,
    }
    for name, function in answers.items():
        own.impl(name, _never_compiled(function), "CPU")
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", npu)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)

    _libraries.append(aten := torch.library.Library("aten", "IMPL"))
    for name in _RECURRENT:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        for key in "AutogradPrivateUse1", "PrivateUse1":
            aten.impl(name, partial(_run_on_cpu, op), key)
    # Sparse and nested tensors would stay on the CPU. So give embeddings dense gradients, and keep
    # TransformerEncoder from converting a padded batch to a nested tensor.
    aten.impl("embedding_sparse_backward", torch.ops.aten.embedding_dense_backward, "PrivateUse1")
    aten.impl("_nested_tensor_from_mask_left_aligned", lambda x, mask: False, "PrivateUse1")

    aten.impl("_grouped_mm", _never_compiled(_composites.grouped_mm), "PrivateUse1")

    _bypass_inductor()
    _name_for_dlpack()
    _start_clock(job)


def _lacks_float64() -> bool:
    return len(machines := chosen_machines()) == 1 and chip_of(machines[0]) is not None


def _never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep torch.compile out of a kernel, without importing it."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def _start_clock(job: JobSettings) -> None:
    _clock.reset()
    if job.range:
        torch.ops.mc2emu.mark_range(job.range)
    if job.dry_ranks:
        torch.ops.mc2emu.start_dry_run()
    if job.ledgers:
        atexit.register(_clock.flush)
        # A process that multiprocessing has forked runs only this one.
        threading._register_atexit(_clock.flush)  # type: ignore[attr-defined]
        os.register_at_fork(before=_clock.flush)  # or the child would write them again


def _bypass_inductor() -> None:
    """Have torch.compile run a graph with NPU tensors as traced: Inductor has no code for them."""
    generate = torch._TorchCompileInductorWrapper.__call__

    def compiled(self: Any, module: Any, inputs: Any, **options: Any) -> Any:
        values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
        if any(isinstance(x, torch.Tensor) and x.is_npu for x in values):
            return module.forward
        return generate(self, module, inputs, **options)

    torch._TorchCompileInductorWrapper.__call__ = compiled


def _name_for_dlpack() -> None:
    """Let `from_dlpack` take an NPU tensor. torch knows the device only by its former name."""
    others = torch.Tensor.__dlpack_device__

    def device(x: torch.Tensor) -> tuple[Any, int]:
        return (DLDeviceType.kDLExtDev, x.device.index) if x.is_npu else others(x)

    torch.Tensor.__dlpack_device__ = device


def _run_on_cpu(op: Callable[..., Any], *arguments: Any) -> Any:
    # A packed sequence's batch sizes stay on the CPU.
    tensors = (x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor))
    require_one_npu(str(op), [x for x in tensors if x.dtype != torch.int64])
    result = op(*tree_map_only(torch.Tensor, torch.Tensor.cpu, arguments))
    return tree_map_only(torch.Tensor, lambda x: x.to(arguments[0].device), result)
