"""Keep the tensors that a child process puts on a queue valid after the child exits.

Normally torch has the parent fetch them from the child. Ascend's tests rely on the child still
being alive then, as it is while a real NPU shuts down. Other programs join the child before they
read the queue, so sending the bytes through its pipe could block. They go through a temporary file
instead. An NPU tensor is always copied. A DataLoader's workers outlive their batches.
"""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
from multiprocessing import parent_process, reduction
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_storage, reduce_tensor

from mc2emu.formats._dtypes import Array

_FOLDER = "MC2EMU_HANDOVER"


def install() -> None:
    """Change how torch pickles tensors for other processes. The first process owns the folder."""
    if _FOLDER not in os.environ:
        folder = Path(tempfile.gettempdir(), f"mc2emu-{os.urandom(8).hex()}")
        os.environ[_FOLDER] = str(folder)
        atexit.register(_remove, folder, os.getpid())
    reduction.register(torch.UntypedStorage, _reduce_storage)
    reduction.register(torch.Tensor, _reduce_tensor)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child runs this too
        shutil.rmtree(folder, ignore_errors=True)


def _is_copied(storage: Any) -> bool:
    if storage.device.type != "cpu":
        return bool(storage.device.type == "npu")
    may_exit = parent_process() is not None and torch.utils.data.get_worker_info() is None
    return may_exit and not storage.is_shared()


def _reduce_tensor(x: Any) -> Any:
    """Copy only a view's own elements, as each of a tensor's rows may be sent by itself."""
    is_plain = x.layout == torch.strided and not x.is_nested and x.is_leaf
    if is_plain and _is_copied(storage := x.untyped_storage()) and x.nbytes < storage.nbytes():
        x = x.detach().clone().requires_grad_(x.requires_grad)
    return reduce_tensor(x)


def _reduce_storage(storage: Any) -> Any:
    if not _is_copied(storage):
        return reduce_storage(storage)
    device = str(storage.device)
    data = torch.empty(0, dtype=torch.uint8, device=device).set_(storage).cpu().numpy()
    if parent_process() is None:
        return _storage, (data, device)
    (folder := Path(os.environ[_FOLDER])).mkdir(0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        file.write(data)
    return _fetch, (Path(file.name), device)


def _fetch(path: Path, device: str) -> Any:
    data = np.fromfile(path, np.uint8)
    path.unlink()
    return _storage(data, device)


def _storage(data: Array, device: str) -> Any:
    return torch.tensor(data).to(device).untyped_storage()
