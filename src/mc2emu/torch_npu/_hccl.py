"""Gives torch.distributed the backend "hccl", which is Gloo with a Communicator beside it."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
from torch import distributed
from torch.distributed import distributed_c10d

from mc2emu.runtime._communicator import Communicator


class _Backend(distributed.ProcessGroupGloo):
    """torch's own collectives stay Gloo's, so their bits are not the device's."""

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(store, rank, size, timeout)
        self._timeout = timeout.total_seconds()
        self._comm: Communicator | None = None
        _alive.add(self)

    def get_hccl_comm_name(self, rankid: int, init_comm: bool = True) -> str:
        """Return `hcom`. As on the device, the first call waits for all ranks of the group.

        Without `init_comm` it does not, and returns "" if there is no communicator yet.
        """
        if self._comm is None and not init_comm:
            return ""
        if self._comm is None:
            [group] = (g for g in distributed_c10d._world.pg_map if _backend_of(g) is self)
            self._comm = Communicator.from_torch(group, self._timeout)
        return self._comm.name

    def release(self) -> None:
        """End with its group."""
        _alive.discard(self)
        if self._comm is not None:
            self._comm.close()


# torch keeps only the C++ part of a backend alive.
_alive: set[_Backend] = set()


def install() -> None:
    """Change torch.distributed, for good."""
    distributed.Backend.register_backend("hccl", _Backend, devices=["cpu", "npu"])
    distributed.is_hccl_available = lambda: True
    group, config = distributed.ProcessGroup, distributed_c10d.BackendConfig
    barrier, shutdown, configure = group.barrier, group.shutdown, config.__init__

    def barrier_on_cpu(self: Any, opts: Any = None, **timeout: Any) -> Any:
        if opts is None:
            return barrier(self, **timeout)
        opts.device = torch.device("cpu")
        return barrier(self, opts)

    def shutdown_and_release(self: Any) -> None:
        if isinstance(backend := _backend_of(self), _Backend):
            backend.release()
        shutdown(self)

    def configure_with_cpu(self: Any, backend: str) -> None:
        """Let hccl take our tensors, which are the CPU's, where it was meant for the NPU alone."""
        configure(self, backend)
        if self.device_backend_map.get("npu") == "hccl":
            self.device_backend_map.setdefault("cpu", "hccl")

    group.barrier, group.shutdown = barrier_on_cpu, shutdown_and_release
    config.__init__ = configure_with_cpu


def _backend_of(group: Any) -> Any:
    npu = torch.device("npu")
    return group._get_backend(npu) if npu in group._device_types else None
