"""The backend "hccl": the process group, with what torch_npu adds to torch's interface."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from mc2emu.runtime._communicator import Communicator
from mc2emu.runtime._registry import register
from mc2emu.torch_npu._rules import PROCESS_GROUPS, ProcessGroupHooks, RefusedError
from mc2emu.torch_npu._tensors import Tensor
from mc2emu.torch_npu.c10d._base import Arrays, Tasks, Tensors
from mc2emu.torch_npu.c10d._group import ProcessGroup, Sizes
from mc2emu.torch_npu.c10d._work import Handle

_MODES = {1: "host", 2: "ai_cpu", 3: "aiv", 4: "aiv_only"}  # 0 leaves it to the environment
_TEXTS = "group_name", "hccl_algo", "hccl_buffer_name", "hccl_retry_enable", "hccl_retry_params"
_NUMBERS = (
    *("hccl_buffer_size", "hccl_op_expansion_mode", "hccl_exec_timeout", "hccl_job_id"),
    *("hccl_sdma_qos", "hccl_world_rank_id", "qos_service_level", "qos_traffic_class"),
)
_LONGEST_NAME = 127


class ProcessGroupHCCL(ProcessGroup):
    """It is also what replaces Gloo under `exec`."""

    _backend_name = "hccl"

    class Options:
        """The vendor's settings for a group. Three keys of `hccl_config` have an effect here."""

        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream = is_high_priority_stream
            self.hccl_config: dict[str, Any] = {}

    def __init__(self, settings: Any, options: object = None) -> None:
        own = deepcopy(options) if isinstance(options, self.Options) else self.Options()
        super().__init__(settings, variables := _variables(own.hccl_config))
        self.options, self._variables, self._hcom_name = own, variables, ""
        self._calls.ledger.description = own.hccl_config.get("group_name", "")
        self._hcom: Communicator | None = None

    def get_hccl_comm_name(self, rankid: int, init_comm: bool = True) -> str:
        """Return `hcom`. As on the device, the first call waits for all ranks of the group.

        Without `init_comm` it does not wait, and returns "" if there is no communicator yet.
        """
        if self._hcom is None and init_comm:
            self._communicators.append(comm := self._connect())
            self._hcom, self._hcom_name = comm, self._hcom_name or comm.name
            PROCESS_GROUPS[comm] = ProcessGroupHooks(self._variables, self._calls.format.run)
            register(self._hcom_name, comm, is_thread=False)
        return self._hcom_name if self._hcom else ""

    def _set_hccl_comm_name(self, name: str) -> None:
        if not 0 < len(name) <= _LONGEST_NAME:
            raise RefusedError(f"the name must have 1 to {_LONGEST_NAME} characters, got {name!r}")
        if self._hcom_name not in ("", name):
            raise RefusedError(f"the group already has the name {self._hcom_name!r}")
        self._hcom_name = name

    def batch_isend_irecv(
        self, kinds: Sequence[str], tensors: Tensors, peers: Sequence[int]
    ) -> Handle:
        """Start messages together, on the group's own stream. A kind is "isend" or "irecv"."""
        self._start_coalescing(device := tensors[0].device)
        try:
            for kind, x, peer in zip(kinds, tensors, peers, strict=True):
                self._message(kind == "isend", [x], peer, 0)
        finally:
            work = self._end_coalescing(device)
        return work

    def reduce_scatter_tensor_uneven(
        self, output: Tensor, input: Tensor, sizes: Sizes, opts: Any = None
    ) -> Handle:
        name = "reduce_scatter_tensor_uneven"
        return self._summed_parts(name, output, [input], opts, lambda x: self._split(x[0], sizes))

    def all_gather_into_tensor_uneven(
        self, output: Tensor, input: Tensor, sizes: Sizes, opts: Any = None
    ) -> Handle:
        def tasks(own: Arrays, out: Arrays) -> Tasks:
            yield self._move("all_gather", own, self._split(out[0], sizes))

        return self._collective("all_gather_into_tensor_uneven", opts, [input], [output], tasks)


def _variables(config: dict[str, Any]) -> dict[str, str]:
    """Return the environment variables that a group's `hccl_config` replaces."""
    for key, value in config.items():
        if not isinstance(
            value, kind := str if key in _TEXTS else int if key in _NUMBERS else object
        ):
            wanted = "string" if kind is str else "int"  # programs match torch_npu's words
            raise RefusedError(f"Value type of {key} should be {wanted}. It is {value!r}")
    size, mode = config.get("hccl_buffer_size"), config.get("hccl_op_expansion_mode", 0)
    if size is not None and size < 1:
        raise RefusedError(f"hccl_buffer_size must be at least 1 MiB, got {size}")
    if mode not in (0, *_MODES):
        raise RefusedError(f"hccl_op_expansion_mode must be 0 to {max(_MODES)}, got {mode!r}")
    variables = {"HCCL_BUFFSIZE": size, "HCCL_OP_EXPANSION_MODE": _MODES.get(mode)}
    return {name: str(value) for name, value in variables.items() if value}
