"""The entry points that `import torch` and vLLM call.

They are outside the package, so that programs that do not use mc2emu do not import that.
PYTEST_DONT_REWRITE, or pytest would warn if a program imports torch and then starts it.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

STAND_IN = Path(__file__).with_name("mc2emu") / "torch_npu" / "_stand_in"


def load() -> None:
    """Register the backend "mc2emu", and under `mc2emu exec` also the "npu" device."""
    distributed = sys.modules["torch"].distributed
    if not distributed.is_available():
        return
    distributed.Backend.register_backend("mc2emu", make_group, True, devices=["cpu"])
    if "MC2EMU_JOB" not in os.environ or "torch_npu" in sys.modules:
        return
    if str(STAND_IN) not in sys.path:  # the command has set a PYTHONPATH of its own
        sys.path.insert(0, str(STAND_IN))
    import_module("mc2emu.torch_npu.c10d._backends").take_over_gloo()
    library = import_module("mc2emu.torch_npu.device._library")
    is_first = library.BUILD_ERROR not in os.environ
    try:
        library.load()
    except ImportError as error:  # a program for the CPU still runs
        if import_module("mc2emu.job._settings").JobSettings.from_environment().dry_ranks:
            raise
        if is_first:
            print(f"mc2emu: {error}", file=sys.stderr)
    else:
        import_module("torch_npu")


def adapt_vllm() -> None:
    """Under `mc2emu exec`, supply vllm-ascend's own kernels."""
    if "MC2EMU_JOB" in os.environ and find_spec("vllm_ascend"):
        import_module("mc2emu.torch_npu._vllm_ascend").install()


def make_group(settings: Any, options: Any) -> Any:
    """Make a process group."""
    return import_module("mc2emu.torch_npu.c10d._group").ProcessGroup(settings)
