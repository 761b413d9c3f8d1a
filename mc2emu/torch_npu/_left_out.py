"""The vendor's communication operators that are not emulated. They raise when called."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from mc2emu.torch_npu._rules import NotEmulatedError

_NAMES = {
    "npu_all_to_all_quant_matmul",
    "npu_alltoallv_quant_gmm",
    "npu_mega_moe",
    "npu_quant_gmm_alltoallv",
    "npu_quant_matmul_all_to_all",
    *(
        f"npu_moe_distribute_{half}_{form}"
        for half in ("dispatch", "combine")
        for form in ("setup", "teardown", "v3")
    ),
}


def left_out(name: str) -> Callable[..., NoReturn]:
    """Return a function that raises NotEmulatedError. This is the package's __getattr__."""
    if name not in _NAMES:
        raise AttributeError(f"module 'mc2emu.torch_npu' has no attribute {name!r}")

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotEmulatedError(f"{name} is not emulated by mc2emu")

    return refuse
