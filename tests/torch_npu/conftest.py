import os
import sys

import pytest


@pytest.fixture(autouse=True)
def default_rules(monkeypatch):
    """Start from the default rules, and undo set_machine afterwards."""
    for variable in "MC2EMU_MACHINE", "HCCL_BUFFSIZE", "HCCL_DETERMINISTIC":
        monkeypatch.setenv(variable, "")


@pytest.fixture(autouse=True)
def shape_rules_hold(monkeypatch):
    """Compare each call's results with those of its shape rule, on meta tensors."""
    if (registration := sys.modules.get("mc2emu.torch_npu._registration")) is None:
        return
    import torch
    from torch.utils._pytree import tree_map_only

    def on_meta(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    def described(results):
        results = tree_map_only(int, type, results)  # such as a dropout's seed
        return tree_map_only(torch.Tensor, lambda x: (tuple(x.shape), x.dtype), results)

    def checked(function, needs_npu, /, *args, **kwargs):
        results = run(function, needs_npu, *args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, on_meta, (args, kwargs))
        if os.environ["MC2EMU_MACHINE"] != "relaxed":
            assert described(function.empty_results(*args, **kwargs)) == described(results)
        return results

    run = registration.Function.run
    monkeypatch.setattr(registration.Function, "run", checked)
