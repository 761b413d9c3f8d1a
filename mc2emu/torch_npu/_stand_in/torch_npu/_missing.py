"""Placeholders for the names that are not emulated. Frameworks import many that they never call."""

from __future__ import annotations

import sys
from functools import cache, partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

_MODULES = "_afd _inductor asd atb contrib dynamo jit onnx op_plugin optim profiler utils"
_PACKAGES = "acl", "npugraph_ex", "torchair"  # they come with CANN and with torch_npu
_NAMES = Path(__file__).with_name("names.txt")  # of the vendor's functions, at 2026-08-21
_CANN = "9.1.0"  # the newest release that their manual names
# What frameworks call as they start, in modules that are otherwise placeholders.
_SUPPLIED: dict[str, dict[str, Any]] = {
    "torch_npu.op_plugin.atb._atb_ops": {"_register_atb_extensions": lambda: None},
    "torch_npu.utils": {"get_cann_version": lambda module="CANN": _CANN},
    "torch_npu.utils.collect_env": {"get_cann_version": lambda: _CANN},
    "torchair": {"register_fx_node_ge_converter": lambda operator: lambda converter: converter},
}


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
        return import_module(f"torch_npu.{name}")
    if name in _vendors_names():
        return placeholder("torch_npu", name)
    raise AttributeError(f"module 'torch_npu' has no attribute {name!r}")


@cache
def _vendors_names() -> frozenset[str]:
    return frozenset(_NAMES.read_text().split())


class _Finder:
    """Creates a placeholder module for each of the vendor's modules that the stand-in lacks."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        top, _, rest = name.partition(".")
        inner = *_MODULES.split(), "npu", "_C", "distributed"
        known = top in _PACKAGES or (top == "torch_npu" and rest.partition(".")[0] in inner)
        return ModuleSpec(name, self, is_package=True) if known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_SUPPLIED.get(module.__name__, {}))
        vars(module)["__getattr__"] = partial(_attribute, module.__name__)


def _attribute(owner: str, name: str) -> Any:
    path = f"{owner}.{name}"
    leads_on = any(f"{each}.".startswith(f"{path}.") for each in _SUPPLIED)
    return import_module(path) if leads_on else placeholder(owner, name)


def install() -> None:
    """Install the finder last, so that real modules take precedence."""
    sys.meta_path.append(_Finder())
