"""The collectives, as one rank calls them."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial, wraps
from types import TracebackType
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, cast

from numpy.typing import DTypeLike

from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.collectives._collective import gathering, reduction
from mc2emu.formats._dtypes import Array, contiguous
from mc2emu.formats._format import Encoding, EncodingLike
from mc2emu.formats._tensor import QuantizedTensor, Tensor, stored
from mc2emu.runtime import _excepthook
from mc2emu.runtime._agreement import agree, refuse, terms_of
from mc2emu.runtime._control import exchange_records
from mc2emu.runtime._executor import Executable, Scratch
from mc2emu.runtime._links import Links, Stats, check_settings
from mc2emu.runtime._mpi import MpiComm, MpiTransport
from mc2emu.runtime._transport import Transport

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Gathered = TypeVar("_Gathered", QuantizedTensor, Array)


def _collective(
    method: Callable[Concatenate[Communicator, _P], _T],
) -> Callable[Concatenate[Communicator, _P], _T]:
    """Let the other ranks know of whatever a call raises before they have agreed on it."""

    @wraps(method)
    def call(self: Communicator, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        links = self._links
        phases = links.phases
        try:
            return method(self, *args, **kwargs)
        except Exception as error:
            if links.phases == phases and not links.closed:
                refuse(links, error)
            raise

    return call


class Communicator:
    """One rank's end of a group of emulated NPUs.

    Every rank of `mpi_comm`, by default COMM_WORLD, must create it and then make the same calls in
    the same order, one at a time. `spawn` makes communicators between threads instead.

    Bad or mismatched arguments raise ValueError or TypeError on every rank and leave it usable.
    After `timeout` seconds without progress a call raises RankTimeoutError, and if a rank that it
    needs has left, RankExitError; so does every later call. `link_gb_per_s` slows each link, in
    each direction, to that rate.
    """

    def __init__(
        self,
        mpi_comm: MpiComm | None = None,
        timeout: float = 300,
        link_gb_per_s: float | None = None,
    ) -> None:
        check_settings(timeout, link_gb_per_s)
        _excepthook.install()
        self._connect(MpiTransport(mpi_comm, timeout), timeout, link_gb_per_s)

    def _connect(
        self, transport: Transport[Any], timeout: float, link_gb_per_s: float | None
    ) -> None:
        self._links = Links(transport, timeout, link_gb_per_s)
        self._scratch = Scratch()
        self._terms = lru_cache(maxsize=64)(terms_of)
        self._executable = lru_cache(maxsize=64)(partial(Executable, rank=self.rank))
        self._name = "mc2emu_" + exchange_records(self._links, [os.urandom(8)] * self.size)[0].hex()

    @property
    def rank(self) -> int:
        """This rank's number, from 0."""
        return self._links.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._links.size

    @property
    def name(self) -> str:
        """A string that is the same on all ranks, and differs between communicators."""
        return self._name

    @property
    def stats(self) -> Stats:
        """This rank's running count of `bytes_sent`."""
        return self._links.stats

    @_collective
    def reduce_scatter(
        self,
        x: Tensor,
        *,
        algorithm: str | Algorithm = "fullmesh",
        out_dtype: DTypeLike | None = None,
        partial_format: EncodingLike | None = None,
        deterministic: bool = False,
    ) -> Array:
        """Sum `x` over the ranks, and return this rank's share of the rows.

        Leading axes are flattened to rows, which are dealt as by np.array_split, so the result is
        2-D; a 1-D tensor is dealt by groups and stays 1-D. The options are those of all_reduce.
        """
        return self._reduce(
            "reduce_scatter",
            x,
            algorithm=algorithm,
            out_dtype=out_dtype,
            partial_format=partial_format,
            deterministic=deterministic,
        )

    @_collective
    def all_reduce(
        self,
        x: Tensor,
        *,
        algorithm: str | Algorithm = "fullmesh",
        out_dtype: DTypeLike | None = None,
        partial_format: EncodingLike | None = None,
        deterministic: bool = False,
        gather_format: EncodingLike | None = None,
    ) -> Array:
        """Sum `x` over the ranks. All get the same bits, except under oneshot.

        Args:
            x: A QuantizedTensor, or a float32, float16 or bfloat16 array.
            algorithm: "fullmesh", "doublering", "switchwing", "oneshot" or an Algorithm.
            out_dtype: By default bfloat16 for a quantized `x`, else its dtype.
            partial_format: What partial sums pass through; by default the format of `x`. A plain
                one rounds after each addition, a quantized one when the sum crosses a link.
            deterministic: Add in one order for every block and rank; fullmesh and oneshot only.
            gather_format: What the finished sums travel in; by default `out_dtype`.
        """
        return self._reduce(
            "all_reduce",
            x,
            algorithm=algorithm,
            out_dtype=out_dtype,
            partial_format=partial_format,
            deterministic=deterministic,
            gather_format=gather_format,
        )

    @_collective
    def all_gather(self, x: _Gathered, *, algorithm: str | Algorithm = "fullmesh") -> _Gathered:
        """Join the ranks' tensors along axis 0, whose length may differ by rank.

        `x` is an array of any dtype, or a QuantizedTensor, which stays quantized.
        """
        own, payload, scale_rule = payload_of(x)
        call = gathering(self.size, own.shape, payload, scale_rule, algorithm=algorithm)
        lengths = agree(self._links, self._terms(call), own.shape[0])
        call = replace(call, lengths=lengths)
        executable = self._executable(call)
        with self._links.phase():
            result = call.empty_result(call.whole_shape)
            place = stored(result).cut(executable.ownership.block(self.rank))
            for target, source in zip(place.planes, stored(own).planes, strict=True):
                target[:] = source
            executable.run(self._links, stored(result), stored(result), self._scratch.of(0))
        return cast(_Gathered, result)

    def close(self) -> None:
        """Release the communicator, without waiting. A rank that still needs this one raises."""
        self._links.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._links.close(error)

    def __repr__(self) -> str:
        return f"<Communicator {self.name}, rank {self.rank} of {self.size}>"

    def _reduce(self, op: str, x: Tensor, **options: Any) -> Array:
        x, payload, scale_rule = payload_of(x)
        call = reduction(op, self.size, x.shape, payload, scale_rule, **options)
        executable = self._executable(call)
        result = call.empty_result(executable.ownership.result_shape(self.rank))
        scratch = self._scratch.of(executable.scratch_bytes)
        agree(self._links, self._terms(call))
        with self._links.phase():
            executable.run(self._links, stored(x), stored(result), scratch)
        return cast(Array, result)


def over(transport: Transport[Any], timeout: float, link_gb_per_s: float | None) -> Communicator:
    """Make a communicator on any transport."""
    comm = Communicator.__new__(Communicator)
    comm._connect(transport, timeout, link_gb_per_s)
    return comm


def links_of(comm: Communicator) -> Links:
    """Return a communicator's links, for control messages."""
    return comm._links


def payload_of(x: Tensor) -> tuple[Tensor, Encoding, str]:
    """Return an argument as a contiguous tensor, with its encoding and scale rule."""
    if isinstance(x, QuantizedTensor):
        return x, x.format, x.scale_rule
    array = contiguous(x)
    return array, array.dtype, "floor"
