"""A process group in a dry run. It connects to nobody, and every peer echoes this rank."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from torch import distributed

from mc2emu._operators import EVERY_COLLECTIVE
from mc2emu.calls._call import Call
from mc2emu.calls._collective import CollectiveCall
from mc2emu.formats._dtypes import UINT8, Array
from mc2emu.formats._tensor import Spec
from mc2emu.runtime._communicator import Communicator
from mc2emu.runtime.transports._socket_transport import SocketTransport
from mc2emu.torch_npu.c10d._arrays import words_of
from mc2emu.torch_npu.c10d._calls import Calls, Reducer
from mc2emu.torch_npu.c10d._messages import Post

# The largest results that are written. Integers may be counts or a pickle.
_MOST_FLOATS, _MOST_BYTES = 1 << 16, 1 << 25


def meet_nobody(ranks: int) -> None:
    """Give init_process_group a store of its own, whatever address it names."""

    def store(host: str, port: int, rank: int, size: int, *others: Any, **options: Any) -> Any:
        if size != ranks:
            raise ValueError(f"the program asks for {size} ranks, but the dry run has {ranks}")
        return distributed.HashStore()

    vars(sys.modules["torch.distributed.rendezvous"])["_create_c10d_store"] = store


class DryCommunicator(Communicator):
    """It has a rank and places for binding calls, and links to no one."""

    def __init__(self, rank: int, places: Sequence[int]) -> None:
        def transport(timeout: float) -> SocketTransport:
            made = SocketTransport(distributed.HashStore(), 0, 1, timeout)
            made.places = places
            return made

        if places[rank]:
            raise ValueError(f"a dry run is one process, rank 0, but this is rank {places[rank]}")
        self._rank, self._size = rank, len(places)
        self._open(transport, 60, None, None)

    rank = property(lambda self: self._rank)
    size = property(lambda self: self._size)


class DryMessages:
    """A send goes nowhere, and a receive leaves its tensor as it is."""

    def post(self, post: Post) -> None:
        post.work.source = post.peer or 0
        post.work.run(list)

    def drain(self, seconds: float) -> None:
        pass

    def close(self) -> None:
        pass


class DryCalls(Calls):
    """Each primitive binds the call that real ranks would, and reads no large tensor."""

    def barrier(self) -> None:
        self._note(self._uneven("all_gather", (0,) * self._comm.size), kind="barrier")

    def move(
        self, op: str, parts: Sequence[Array], targets: Sequence[Array], root: int | None = None
    ) -> None:
        ranks = self._comm.size
        if len(parts) == 1:  # it gathers
            blocks = targets if len(targets) == ranks else [*parts] * ranks
            lengths = tuple(x.nbytes for x in blocks)
        elif root is None:
            lengths = self._table(parts, targets, 1)
        else:
            lengths = (targets[0].nbytes,) * ranks
        self._note(self._uneven(op, lengths, root))
        if len(parts) == 1 or root in (None, self._comm.rank):
            _echo(parts[self._comm.rank % len(parts)], targets)

    def all_to_all(self, parts: Sequence[Array], targets: Sequence[Array]) -> None:
        if not (width := self._quantized_width(like := parts[0])):
            return self.move("all_to_all", parts, targets)
        rows, lengths = (
            sum(x.size for x in parts) // width,
            self._table(parts, targets, width * like.itemsize),
        )
        options = self.format.options(EVERY_COLLECTIVE["all_to_all"], None, self._comm.rank)
        call = self._bound("all_to_all", {"x": Spec((rows, width), like.dtype), **options})
        call = cast(CollectiveCall, call).with_lengths(lengths)
        return self._note(call, size=sum(part.nbytes for part in parts))

    def broadcast(self, x: Array, root: int) -> None:
        words = Spec((x.nbytes // words_of(x).itemsize,), words_of(x))
        self._note(self._bound("broadcast", {"x": words, "root": root}))

    def reduce_scatter_parts(self, parts: Sequence[Array], out: Array, reduction: Reducer) -> None:
        if len({part.size for part in parts}) == 1:
            shape: tuple[int, ...] = (self._comm.size * math.prod(out.shape[:-1]), *out.shape[-1:])
        else:
            shape = len(parts), max(part.size for part in parts)
        self._noted_sum(
            "reduce_scatter", np.broadcast_to(np.zeros((), out.dtype), shape), reduction
        )
        self._echo_sum(parts[self._comm.rank % len(parts)], out, reduction)

    def reduce(
        self, op: str, x: Array, out: Array, reduction: Reducer, root: int | None = None
    ) -> None:
        self._noted_sum(op, x, reduction, root)
        if root in (None, self._comm.rank) and _is_small(out):
            start = (x.size > out.size) * self._comm.rank * out.size
            self._echo_sum(x.flat[start : start + out.size], out, reduction)

    def _table(
        self, parts: Sequence[Array], targets: Sequence[Array], unit: int
    ) -> tuple[int, ...]:
        """Return an all-to-all's lengths. The peers send each other what this rank does."""
        table = np.tile([x.nbytes for x in parts], (self._comm.size, 1))
        table[:, self._comm.rank] = [x.nbytes for x in targets]
        return tuple((table // unit).ravel().tolist())

    def _noted_sum(self, op: str, x: Array, reduction: Reducer, root: int | None = None) -> None:
        arguments, details = self._sum_of(op, x, reduction, root)
        self._note(self._bound(op, arguments), **details)

    @np.errstate(all="ignore")
    def _echo_sum(self, own: Array, out: Array, reduction: Reducer) -> None:
        adds = reduction.name in ("SUM", "PREMUL_SUM") and out.dtype != bool
        if _is_small(out):
            _echo(own * self._comm.size * (reduction.factor or 1) if adds else own, [out])

    def _uneven(self, op: str, lengths: tuple[int, ...], root: int | None = None) -> Call:
        own = sum(lengths[: self._comm.size]) if len(lengths) > self._comm.size else lengths[0]
        call = self._bound(op, {"x": Spec((own,), UINT8), "root": root})
        return cast(CollectiveCall, call).with_lengths(lengths)


def _is_small(*arrays: Array) -> bool:
    floats = sum(x.size for x in arrays if x.dtype.kind not in "biu")
    return floats <= _MOST_FLOATS and sum(x.nbytes for x in arrays) <= _MOST_BYTES


def _echo(own: Array, targets: Sequence[Array]) -> None:
    for x in targets if _is_small(*targets) and _is_small(own) else ():
        x[...] = np.resize(own, x.shape)
