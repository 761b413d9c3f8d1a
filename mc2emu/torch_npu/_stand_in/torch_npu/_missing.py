"""Placeholders for the names that are not emulated. Frameworks import many that they never call."""

from __future__ import annotations

import sys
from functools import cache, partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

_MODULES = "_afd _inductor asd atb contrib dynamo onnx op_plugin optim profiler utils"
_OTHERS = """HiFloat8Tensor copy_memory_ empty_with_format empty_with_swapped_memory erase_stream
fast_gelu matmul_checksum one_ scatter_update scatter_update_"""


class _Placeholder(type):
    """The metaclass of placeholders. Calling one raises, and its attributes are placeholders."""

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{cls.__qualname__} is not emulated by mc2emu")

    def __getattr__(cls, name: str) -> type:
        return placeholder(cls.__qualname__, name)


@cache
def placeholder(owner: str, name: str) -> type:
    """Return the placeholder for an attribute of a module. Modules use this as __getattr__."""
    if name.startswith("__"):
        raise AttributeError(f"{owner} has no attribute {name!r}")
    return _Placeholder(name, (), {"__qualname__": f"{owner}.{name}", "__module__": "torch_npu"})


def top_level_getattr(name: str) -> Any:
    """The __getattr__ of torch_npu itself, which has placeholders only for the vendor's names."""
    if name in _MODULES.split():
        return __import__(f"torch_npu.{name}", fromlist=["__name__"])
    if name.lstrip("_").startswith("npu_") or name in _OTHERS.split():
        return placeholder("torch_npu", name)
    raise AttributeError(f"torch_npu.{name} is not in mc2emu's stand-in for torch_npu")


class _Finder:
    """Creates a placeholder module for each of the vendor's modules that the stand-in lacks."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        top, _, rest = name.partition(".")
        known = top == "torch_npu" and rest.partition(".")[0] in (
            *_MODULES.split(),
            "npu",
            "_C",
            "distributed",
        )
        return ModuleSpec(name, self, is_package=True) if known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(placeholder, module.__name__)


def install() -> None:
    """Install the finder last, so that real modules take precedence."""
    sys.meta_path.append(_Finder())
