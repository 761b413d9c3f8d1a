"""Gives torch an "npu" device, whose tensors are CPU tensors of a class of their own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from multiprocessing import parent_process, reduction
from types import ModuleType
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage
from torch.overrides import TorchFunctionMode

_MATMULS = {"matmul", "__matmul__", "mm", "bmm", "linear"}
_HALVES = torch.float16, torch.bfloat16


class NpuTensor(torch.Tensor):
    """A tensor that the program has put on the NPU, or has made from one that it has."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        call = super().__torch_function__
        if func.__name__ in _MATMULS and not kwargs and _one_half_type(args):
            # On the device a matmul gives the bits of a fused one, and programs test for that.
            wide = [x if x is None else x.double() for x in args]
            return call(func, types, wide).float().to(args[0].dtype)
        result = call(func, types, args, kwargs)
        target = _target(func, args, kwargs or {})
        return result.as_subclass(torch.Tensor).clone() if target == "cpu" else result

    def new_empty(self, *size: Any, **options: Any) -> Any:
        """Keep the class where torch has turned __torch_function__ off, as in a deep copy."""
        return _on_npu(super().new_empty(*size, **options))


class _Placing(TorchFunctionMode):
    """Makes on the CPU whatever is asked for on the NPU."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if _target(func, args, kwargs) != "npu":
            return func(*args, **kwargs)
        if "device" in kwargs:
            made = func(*args, **{**kwargs, "device": "cpu"})
        else:
            made = func(args[0], "cpu", *args[2:], **kwargs)
        # A move between devices is a copy.
        return _on_npu(made.clone() if args and made is args[0] and not made.is_npu else made)


def install(npu: ModuleType) -> None:
    """Change torch for good, with `npu` as torch.npu. Only this thread can use the device."""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("npu", npu)
    # torch has made its own, but a mode cannot see what they do within.
    torch.Tensor.npu = lambda self, device=None, non_blocking=False: self.to("npu")
    torch.Tensor.is_npu = property(lambda self: isinstance(self, NpuTensor))
    reduction.register(torch.UntypedStorage, _sent)
    _Placing().__enter__()


def giving_npu_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    """Put a function's results on the NPU."""
    return wraps(function)(lambda *args, **kwargs: _on_npu(function(*args, **kwargs)))


def _sent(storage: Any) -> Any:
    """Pickle a child's results by value, unless they are in shared memory already.

    torch has the parent fetch them from the child. Tests count on the child still being there, as
    it is while a real NPU shuts down.
    """
    if storage.is_shared() or parent_process() is None:
        return reduce_storage(storage)
    return _storage_of, (torch.empty(0, dtype=torch.uint8).set_(storage).numpy(),)


def _storage_of(data: Any) -> Any:
    return torch.from_numpy(data).clone().untyped_storage()


def _on_npu(x: Any) -> Any:
    if isinstance(x, tuple):
        return tuple(map(_on_npu, x))
    if isinstance(x, torch.Tensor):
        x.__class__ = NpuTensor  # as_subclass would make a leaf a view, which gets no gradient
    return x


def _target(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """Name the kind of device that a call asks for."""
    if func is torch.Tensor.cpu:
        return "cpu"
    device = kwargs.get("device", args[1] if func is torch.Tensor.to and args[1:] else None)
    if type(device) is int:
        return "npu"
    return str(device).partition(":")[0] if isinstance(device, str | torch.device) else None


def _one_half_type(args: Sequence[Any]) -> bool:
    dtypes = {getattr(x, "dtype", None) for x in args if x is not None}
    return len(dtypes) == 1 and dtypes.issubset(_HALVES)
