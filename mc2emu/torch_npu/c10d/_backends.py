"""Register mc2emu's process group under the backend names that it serves."""

from __future__ import annotations

from functools import cache
from typing import Any

from torch import distributed
from torch.distributed import distributed_c10d

from mc2emu.job._settings import JobSettings
from mc2emu.torch_npu.c10d._dry_group import meet_nobody
from mc2emu.torch_npu.c10d._hccl import ProcessGroupHCCL


def install_hccl() -> None:
    """Register the backend "hccl", for NPU tensors."""

    def make(settings: Any, options: Any) -> ProcessGroupHCCL:
        return ProcessGroupHCCL(settings, options)

    distributed.Backend.register_backend("hccl", make, True, devices=["npu"])
    take_over_gloo()
    if ranks := JobSettings.from_environment().dry_ranks:
        meet_nobody(ranks)


@cache
def take_over_gloo() -> None:
    """Replace Gloo with our process group, if the job records or changes the program's calls."""
    if not JobSettings.from_environment().sees_every_call:
        return
    configure = distributed_c10d.BackendConfig.__init__

    def with_ours(self: Any, backend: str) -> None:
        configure(self, backend)
        ours = distributed.Backend("hccl" if "HCCL" in distributed.Backend._plugins else "mc2emu")
        own = self.device_backend_map
        own.update({device: ours for device, name in own.items() if name == "gloo"})

    distributed_c10d.BackendConfig.__init__ = with_ours
