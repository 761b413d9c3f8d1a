"""Gives torch.distributed the backend "hccl", which is Gloo with a Communicator beside it."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from mc2emu.runtime._communicator import Communicator


class _Backend(distributed.ProcessGroupGloo):
    """torch's own collectives stay Gloo's, so their bits are not the device's."""

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(store, rank, size, timeout)
        self._timeout = timeout.total_seconds()
        self._comm: Communicator | None = None

    def get_hccl_comm_name(self, rankid: int, init_comm: bool = True) -> str:
        """Return `hcom`. As on the device, the first call waits for all ranks of the group."""
        if self._comm is None:
            [group] = (group for group, backend in _backends() if backend is self)
            self._comm = Communicator.from_torch(group, self._timeout)
        return self._comm.name


def install() -> None:
    """Change torch.distributed, for good."""
    # torch keeps only the C++ part of a backend alive.
    made: list[_Backend] = []

    def create(store: Any, rank: int, size: int, timeout: timedelta) -> _Backend:
        made.append(_Backend(store, rank, size, timeout))
        return made[-1]

    distributed.Backend.register_backend("hccl", create, devices=["cpu", "npu"])
    distributed.is_hccl_available = lambda: True
    barrier = distributed.ProcessGroup.barrier

    def barrier_on_cpu(self: Any, opts: Any = None, **timeout: Any) -> Any:
        if opts is None:
            return barrier(self, **timeout)
        opts.device = torch.device("cpu")
        return barrier(self, opts)

    distributed.ProcessGroup.barrier = barrier_on_cpu


def _backends() -> list[tuple[Any, Any]]:
    groups, npu = distributed.distributed_c10d._world.pg_map, torch.device("npu")
    return [(group, group._get_backend(npu)) for group in groups if npu in group._device_types]
