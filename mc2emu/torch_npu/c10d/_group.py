"""The process group, which maps each c10d call to a few primitives on a Communicator."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import distributed

from mc2emu.formats._dtypes import Array
from mc2emu.runtime._communicator import Communicator, from_transport, journals_of, links_of
from mc2emu.runtime.transports._gloo import GlooTransport
from mc2emu.torch_npu._tensors import Tensor
from mc2emu.torch_npu.c10d._bytes import bytes_of, fill, snapshot
from mc2emu.torch_npu.c10d._calls import Calls
from mc2emu.torch_npu.c10d._point_to_point import PendingMessage
from mc2emu.torch_npu.c10d._work import PendingCollective, Worker

Tensors = Sequence[Tensor]
_NOTHING = np.empty(0, np.uint8)


class ProcessGroup(distributed.ProcessGroup):
    """The backend "mc2emu". The group is also its own backend object for every device."""

    supports_splitting = supports_coalescing = supports_time_estimate = False
    _backend_name = "mc2emu"

    def __init__(self, settings: Any) -> None:
        self._store, rank, size = settings.store, settings.group_rank, settings.group_size
        super().__init__(rank, size)
        self._timeout = settings.timeout.total_seconds()
        self._places = settings.global_ranks_in_group or range(size)
        self._comm = self._connect("collectives")
        self._hcom: Communicator | None = None
        self._calls = Calls(self._comm, self._places)
        self._worker = Worker(links_of(self._comm).interrupt)
        # Gloo carries sends and receives. It is also the default backend, which torch queries for
        # properties such as the name.
        self._gloo = distributed.ProcessGroupGloo(self._store, rank, size, settings.timeout)
        self._set_default_backend(self.BackendType.GLOO)
        for device in {"cpu", torch._C._get_accelerator().type}:
            self._register_backend(torch.device(device), self.BackendType.GLOO, self._gloo)

    def getBackendName(self) -> str:
        return self._backend_name

    def get_group_store(self) -> Any:
        return self._store

    def _get_backend(self, device: Any) -> ProcessGroup:
        return self

    def get_hccl_comm_name(self, rankid: int, init_comm: bool = True) -> str:
        """Return `hcom`. As on the device, the first call waits for all ranks of the group.

        Without `init_comm` it does not wait, and returns "" if there is no communicator yet.
        """
        if self._hcom is None and init_comm:
            self._hcom = self._connect("operators")
            journals_of(self._hcom).append(self._calls.ledger.note)
        return self._hcom.name if self._hcom else ""

    def shutdown(self) -> None:
        self._worker.finish()
        for comm in filter(None, [self._comm, self._hcom]):
            comm.close()

    abort = shutdown

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> PendingCollective:
        return self._run(opts, [], lambda: self._calls.move("all_gather", [_NOTHING], "barrier"))

    def allreduce(
        self, tensors: Any, opts: Any = None, timeout: timedelta | None = None
    ) -> PendingCollective:
        tensors = _listed(tensors)
        return self._reduce("all_reduce", tensors, list(map(snapshot, tensors)), opts)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> PendingCollective:
        return self._reduce("reduce", tensors, list(map(snapshot, tensors)), opts, opts.rootRank)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> PendingCollective:
        rows = []
        for out, x in zip(outputs, inputs, strict=True):
            if x.numel() != self.size() * out.numel():
                raise ValueError(
                    f"the input must have {self.size()} times the output's {out.numel()} elements, "
                    f"got {x.numel()}"
                )
            width = out.shape[-1] if out.dim() else 1
            rows.append(snapshot(x).view(x.numel() // width if width else self.size(), width))
        return self._reduce("reduce_scatter", outputs, rows, opts)

    def reduce_scatter_single(
        self, output: Tensor, input: Tensor, opts: Any = None
    ) -> PendingCollective:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter(
        self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None
    ) -> PendingCollective:
        [out], [parts] = outputs, inputs
        self._check_list(parts, "input_list")
        copies = list(map(snapshot, parts))
        if copies[self.rank()].numel() != out.numel():
            raise ValueError(f"the output must be the size of input_list[{self.rank()}]")
        if len({x.shape for x in copies}) == 1:
            return self.reduce_scatter_single(out, torch.stack(copies), opts)
        padded = torch.nn.utils.rnn.pad_sequence([x.view(-1) for x in copies], batch_first=True)
        return self._reduce("reduce_scatter", outputs, [padded], opts)

    def broadcast(self, tensors: Tensors, opts: Any) -> PendingCollective:
        send = partial(
            self._calls.broadcast, bytes_of(tensors[0]), tensors[0].itemsize, opts.rootRank
        )
        return self._receive_into(opts, tensors, lambda: [send()])

    def allgather(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> PendingCollective:
        return self.allgather_coalesced([[x] for x in outputs[0]], inputs, opts)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> PendingCollective:
        self._check_list(outputs, "the output list")
        gathered = self._gathering(inputs)
        targets = [x for own in zip(*outputs, strict=True) for x in own]
        return self._receive_into(opts, targets, lambda: [x for own in gathered for x in own])

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> PendingCollective:
        gathered = self._gathering(inputs)
        return self._receive_into(opts, outputs, lambda: list(map(np.concatenate, gathered)))

    def all_gather_single(
        self, output: Tensor, input: Tensor, opts: Any = None
    ) -> PendingCollective:
        return self.all_gather_single_coalesced([output], [input], opts)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> PendingCollective:
        root, parts = opts.rootRank, list(map(bytes_of, inputs))
        targets = outputs[0] if root == self.rank() else []
        return self._receive_into(
            opts, targets, lambda: self._calls.move("gather", parts, root=root)
        )

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> PendingCollective:
        root = opts.rootRank
        parts = list(map(bytes_of, inputs[0])) if root == self.rank() else [_NOTHING] * self.size()
        self._check_list(parts, "scatter_list")
        return self._receive_into(
            opts, outputs, lambda: self._calls.move("scatter", parts, root=root)
        )

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> PendingCollective:
        self._check_list(parts := list(map(bytes_of, inputs)), "input_tensor_list")
        self._check_list(outputs, "output_tensor_list")
        return self._receive_into(opts, outputs, lambda: self._calls.move("all_to_all", parts))

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: Any, input_sizes: Any, opts: Any = None
    ) -> PendingCollective:
        parts = list(map(bytes_of, self._split(input, input_sizes)))
        targets = self._split(output.data, output_sizes)
        return self._receive_into(
            opts, targets, lambda: self._calls.move("all_to_all", parts), [output]
        )

    # The names of older releases of torch, which frameworks still call.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def send(self, tensors: Tensors, peer: int, tag: int) -> PendingMessage:
        self._calls.ledger.note_message(peer, tensors[0].nbytes, sends=True)
        return PendingMessage(self._gloo, tensors[0], peer, tag, sends=True)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> PendingMessage:
        self._calls.ledger.note_message(peer, tensors[0].nbytes, sends=False)
        return PendingMessage(self._gloo, tensors[0], peer, tag, sends=False)

    def recv_anysource(self, tensors: Tensors, tag: int) -> PendingMessage:
        return PendingMessage(self._gloo, tensors[0], None, tag, sends=False)

    def _start_coalescing(self, device: Any) -> None:
        """Nothing is saved by joining calls, so each runs by itself."""

    def _end_coalescing(self, device: Any) -> PendingCollective:
        return self._worker.submit(list, in_background=True)

    def _connect(self, name: str) -> Communicator:
        def transport(timeout: float) -> GlooTransport:
            store = distributed.PrefixStore(name, self._store)
            made = GlooTransport(store, self.rank(), self.size(), timeout)
            made.places = self._places
            return made

        return from_transport(transport, self._timeout, None)

    def _gathering(self, inputs: Tensors) -> Iterator[list[Array]]:
        """Copy the tensors now, and return an iterator that gathers each when it is reached."""
        return map(partial(self._calls.move, "all_gather"), [[bytes_of(x)] for x in inputs])

    def _run(self, opts: Any, results: Tensors, task: Callable[[], object]) -> PendingCollective:
        def finished() -> list[Tensor]:
            task()
            return list(results)

        return self._worker.submit(finished, getattr(opts, "asyncOp", False))

    def _receive_into(
        self, opts: Any, targets: Tensors, receive: Callable[[], list[Array]], results: Tensors = ()
    ) -> PendingCollective:
        def task() -> None:
            for x, data in zip(targets, receive(), strict=True):
                fill(x, data)

        return self._run(opts, results or targets, task)

    def _reduce(
        self, name: str, outputs: Tensors, inputs: Tensors, opts: Any, root: int | None = None
    ) -> PendingCollective:
        op = distributed.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)

        def task() -> None:
            for out, x in zip(outputs, inputs, strict=True):
                total = self._calls.reduce(name, x, op, root)
                if root in (None, self.rank()):
                    out.data.copy_(total.reshape(-1)[: out.numel()].view(out.shape))

        return self._run(opts, outputs, task)

    def _split(self, x: Tensor, sizes: Sequence[int]) -> Tensors:
        if not sizes and len(x) % self.size():
            raise ValueError(f"without split sizes, {self.size()} ranks must divide {len(x)} rows")
        parts = x.split(sizes or [len(x) // self.size()] * self.size())
        self._check_list(parts, "the split sizes")
        return list(parts)

    def _check_list(self, items: Sequence[object], name: str) -> None:
        if len(items) != self.size():
            raise ValueError(
                f"{name} must have an entry for each of {self.size()} ranks, got {len(items)}"
            )


class ProcessGroupHCCL(ProcessGroup):
    """The backend "hccl"."""

    _backend_name = "hccl"

    class Options:
        """The vendor's settings for a group. They change nothing here."""

        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream = is_high_priority_stream
            self.hccl_config: dict[str, Any] = {}

    def __init__(self, settings: Any, options: Options | None = None) -> None:
        super().__init__(settings)
        self.options = options or self.Options()


def _listed(tensors: Any) -> Tensors:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
