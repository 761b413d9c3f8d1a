"""The Python part of the native device."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import mc2emu
from mc2emu._core._native import MULTIPLY
from mc2emu.job._settings import JobSettings
from mc2emu.machines._setting import chosen_machines
from mc2emu.torch_npu._registration import require_one_npu
from mc2emu.torch_npu.c10d._work import finish

# On any accelerator, torch's composite kernels for these call fused cells that we lack.
_RECURRENT = "lstm.input", "lstm.data", "lstm_cell", "gru.input", "gru.data", "gru_cell"
_LEAST_DEVICES = 16

# A torch Library's kernels are unregistered when it is collected, so keep a reference.
_libraries: list[Any] = []


def install(npu: ModuleType) -> None:
    """Register the device permanently, with `npu` as torch.npu. The library must be loaded."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    devices = max(_LEAST_DEVICES, npu.device_count(), ranks)
    checks = not JobSettings.from_environment().ignores_races
    # A race is reported at the innermost line that is in none of these.
    folders = [str(Path(module.__file__ or "").parent) + os.sep for module in (torch, mc2emu)]
    torch.ops.mc2emu.start(devices, MULTIPLY, checks, [*folders, contextlib.__file__])
    _libraries.append(own := torch.library.Library("mc2emu", "IMPL"))
    own.impl("is_relaxed", lambda: not chosen_machines(), "CPU")
    own.impl("admit", npu._admit, "CPU")
    own.impl("finish", finish, "CPU")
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

    _bypass_inductor()


def _bypass_inductor() -> None:
    """Have torch.compile run a graph with NPU tensors as traced: Inductor has no code for them."""
    generate = torch._TorchCompileInductorWrapper.__call__

    def compiled(self: Any, module: Any, inputs: Any, **options: Any) -> Any:
        values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
        if any(isinstance(x, torch.Tensor) and x.is_npu for x in values):
            return module.forward
        return generate(self, module, inputs, **options)

    torch._TorchCompileInductorWrapper.__call__ = compiled


def _run_on_cpu(op: Callable[..., Any], *arguments: Any) -> Any:
    # A packed sequence's batch sizes stay on the CPU.
    tensors = (x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor))
    require_one_npu(str(op), [x for x in tensors if x.dtype != torch.int64])
    result = op(*tree_map_only(torch.Tensor, torch.Tensor.cpu, arguments))
    return tree_map_only(torch.Tensor, lambda x: x.to(arguments[0].device), result)
