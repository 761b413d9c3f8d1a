"""Lets the tensors that a child process puts on a queue outlive it.

torch has the parent fetch them from the child. Ascend's tests count on the child still being there,
as it is while a real NPU shuts down. Others join the child first, so the bytes cannot go down the
queue's pipe either. They wait in a file. An NPU tensor always goes as a copy.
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
from torch.multiprocessing.reductions import reduce_storage

from mc2emu.formats._dtypes import Array

_FOLDER = "MC2EMU_HANDOVER"


def install() -> None:
    """Change how torch pickles for other processes. The first process owns the folder."""
    if _FOLDER not in os.environ:
        os.environ[_FOLDER] = tempfile.mkdtemp(prefix="mc2emu-")
        atexit.register(shutil.rmtree, os.environ[_FOLDER], ignore_errors=True)
    reduction.register(torch.UntypedStorage, _leave)


def _leave(storage: Any) -> Any:
    device = str(storage.device)
    if device == "cpu" and (storage.is_shared() or parent_process() is None):
        return reduce_storage(storage)
    data = torch.empty(0, dtype=torch.uint8, device=device).set_(storage).cpu().numpy()
    if parent_process() is None:
        return _storage, (data, device)
    with tempfile.NamedTemporaryFile(dir=os.environ[_FOLDER], delete=False) as file:
        file.write(data)
    return _fetch, (Path(file.name), device)


def _fetch(path: Path, device: str) -> Any:
    data = np.fromfile(path, np.uint8)
    path.unlink()
    return _storage(data, device)


def _storage(data: Array, device: str) -> Any:
    return torch.tensor(data).to(device).untyped_storage()
