"""The collectives and fused operators, as one rank calls them."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, Self, TypeVar, Unpack
from zlib import crc32

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mc2emu._arguments import whole_number
from mc2emu.algorithms._builtin import AlgorithmLike
from mc2emu.calls._call import Arguments, Call
from mc2emu.formats._dtypes import Array
from mc2emu.formats._feedback import ErrorFeedback
from mc2emu.formats._format import EncodingLike, parse_encoding, parse_scale_rule
from mc2emu.formats._levels import LevelsLike
from mc2emu.formats._tensor import QuantizedTensor, Tensor
from mc2emu.fused._options import AllReduceOptions, MatmulOptions, ReduceScatterOptions
from mc2emu.machines._files import MachineLike, parse_machine
from mc2emu.machines._machine import Machine
from mc2emu.machines._target import Target, target_of
from mc2emu.npu._rms_norm import EPSILON
from mc2emu.runtime import _excepthook
from mc2emu.runtime._agreement import Purpose, RefusingTogether, Signature, agree, refuse
from mc2emu.runtime._executor import Executor
from mc2emu.runtime._expert_methods import ExpertMethods
from mc2emu.runtime._links import Links, Stats, check_settings
from mc2emu.runtime._methods import operator
from mc2emu.runtime._neighbours import find_neighbours
from mc2emu.runtime._registry import register
from mc2emu.runtime._runner import Runner
from mc2emu.runtime._sharing import Sharing, wants_shared_memory
from mc2emu.runtime.transports._mpi import MpiComm
from mc2emu.runtime.transports._mpi_transport import MpiTransport
from mc2emu.runtime.transports._transport import Transport

_TIMEOUT = 300

_Gathered = TypeVar("_Gathered", QuantizedTensor, Array)
Connect = Callable[[float], Transport[Any]]  # takes the timeout


class Communicator(ExpertMethods):
    """One rank's handle on a group of emulated NPUs.

    Every rank of `mpi_comm`, by default COMM_WORLD, must create it and then make the same calls in
    the same order, one at a time. `spawn` makes communicators between threads instead.

    Bad or mismatched arguments raise ValueError or TypeError on every rank and leave it usable.
    After `timeout` seconds without progress a call raises RankTimeoutError, and if a rank that it
    needs has left, RankExitError; so does every later call. `link_gb_per_s` slows each link, in
    each direction, to that rate. With a `machine`, a name or a TOML file, every default is that
    machine's own choice: the algorithm, the order and rounding of a sum, the turns and the kernel.
    """

    def __init__(
        self,
        mpi_comm: MpiComm | None = None,
        timeout: float = _TIMEOUT,
        link_gb_per_s: float | None = None,
        machine: MachineLike | None = None,
    ) -> None:
        _excepthook.install()
        self._open(partial(MpiTransport, mpi_comm), timeout, link_gb_per_s, machine)

    @staticmethod
    def from_torch(
        group: Any = None,
        timeout: float = _TIMEOUT,
        link_gb_per_s: float | None = None,
        machine: MachineLike | None = None,
    ) -> Communicator:
        """Create a communicator on a torch.distributed group, by default the world.

        All ranks of the group must call this. It opens connections of its own, whatever the
        group's backend, and needs no MPI.
        """
        from mc2emu.runtime.transports._socket_transport import transport_on

        return from_transport(partial(transport_on, group), timeout, link_gb_per_s, machine)

    def _open(
        self,
        connect: Connect,
        timeout: float,
        link_gb_per_s: float | None,
        spec: MachineLike | None,
    ) -> None:
        try:
            check_settings(timeout, link_gb_per_s)
            shares = wants_shared_memory()
            machine = None if spec is None else parse_machine(spec)
        except (TypeError, ValueError, OSError) as error:
            links = Links(connect(_TIMEOUT), _TIMEOUT, None)
            refuse(links, error)
            links.close()
            raise
        transport = connect(timeout)
        self._subgroup, self._settings = transport.subgroup, (timeout, link_gb_per_s, machine)
        self._links = links = Links(transport, timeout, link_gb_per_s)
        chip = machine and (machine.soc, machine.cube_cores, machine.l2_mib, machine.window_mib)
        rules = machine and (
            machine.mode,
            machine.ranks_per_server,
            machine.supernode_ranks,
            machine.auto,
        )
        fields = {"machine": chip, "machine's rules": f"#{crc32(repr(rules).encode()):08x}"}
        signature = Signature({"collective": "Communicator", **fields})
        self._name: str = "mc2emu_" + agree(links, signature, os.urandom(8))[0].hex()
        self._target = _placed(machine, links.places)
        self._runner = Runner(Executor(links, find_neighbours(links), Sharing(links, shares)))
        register(self._name, self, transport.shares_process)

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
        """This rank's traffic counter, with the field `bytes_sent`."""
        return self._links.stats

    def empty(
        self, shape: Sequence[int] | int, format: EncodingLike, *, scale_rule: str = "floor"
    ) -> Any:
        """Allocate an array or a QuantizedTensor that the host's other ranks access directly.

        Use it as this communicator's `x` or `out`, and fill it by assignment or by quantize's
        `out`. All ranks must call, but their arguments may differ. Where no memory is shared, it is
        an ordinary tensor. It stays valid after the communicator has closed.
        """
        with RefusingTogether(self._links):
            encoding, rule = parse_encoding(format, "format"), parse_scale_rule(scale_rule)
            return self._runner.empty(shape, encoding, rule)

    @operator
    def reduce_scatter(
        self,
        x: Tensor,
        *,
        algorithm: AlgorithmLike | None = None,
        out_dtype: DTypeLike | None = None,
        wire_format: EncodingLike | None = None,
        partial_format: LevelsLike | None = None,
        deterministic: bool | str = False,
        seed: int | None = None,
        feedback: ErrorFeedback | None = None,
        out: Array | None = None,
    ) -> Array:
        """Sum `x` over the ranks, and return this rank's share of the rows.

        Leading axes are flattened to rows, which are split as by np.array_split, so the result is
        2-D. A 1-D tensor is split between groups and stays 1-D. The options are as for all_reduce.
        """

    @operator
    def all_reduce(
        self,
        x: Tensor,
        *,
        algorithm: AlgorithmLike | None = None,
        out_dtype: DTypeLike | None = None,
        wire_format: EncodingLike | None = None,
        partial_format: LevelsLike | None = None,
        deterministic: bool | str = False,
        gather_format: EncodingLike | None = None,
        seed: int | None = None,
        feedback: ErrorFeedback | None = None,
        out: Array | None = None,
    ) -> Array:
        """Sum `x` over the ranks. All get the same bits, if the algorithm has an all-gather.

        Args:
            x: A QuantizedTensor, or a float32, float16 or bfloat16 array.
            algorithm: A name in `algorithms.BUILTIN`, such as "fullmesh" or "ring"; the path of
                an MSCCL .xml file; or an Algorithm.
            out_dtype: By default bfloat16 for a quantized `x`, else its dtype.
            wire_format: For a plain `x`, the format of what crosses a link, and so the default of
                `partial_format` and `gather_format`. A rank adds its own term as it is.
            partial_format: The format of partial sums; by default that of `x`. A plain dtype
                rounds after each addition, a quantized format when the sum crosses a link. A
                list gives the format that they are sent in at each level of the algorithm.
            deterministic: Add in one order for every block and rank; fullmesh and oneshot only.
                "strict" is the machine's order under HCCL_DETERMINISTIC=strict.
            gather_format: The format in which finished sums are sent; by default `out_dtype`.
            seed: For stochastic rounding; by default that of `x`. All ranks use rank 0's seed.
            feedback: Carries the quantization error of this rank's sums over to the next call.
            out: Receives the result, whose shape and dtype it must have. It may be `x`.
        """

    @operator
    def all_gather(
        self,
        x: _Gathered,
        *,
        algorithm: AlgorithmLike | None = None,
        out: _Gathered | None = None,
    ) -> _Gathered:
        """Concatenate the ranks' tensors along axis 0, whose length may differ by rank.

        `x` is an array of any dtype, or a QuantizedTensor, which stays quantized. `out` is as for
        all_reduce, and `x` may be a part of it.
        """

    @operator
    def all_to_all(
        self,
        x: Tensor,
        *,
        send_counts: ArrayLike | None = None,
        algorithm: AlgorithmLike | None = None,
        return_counts: bool = False,
        out: Tensor | None = None,
    ) -> Any:
        """Send each rank its rows of axis 0, and concatenate the rows received, in rank order.

        Args:
            x: An array of any dtype, or a QuantizedTensor, which stays quantized.
            send_counts: How many rows go to each rank; by default as np.array_split cuts them.
            algorithm: "fullmesh", "switchwing" (HCCL's pairwise), an .xml file or an Algorithm.
            return_counts: Return (result, a list of how many rows came from each rank).
            out: As for all_reduce.
        """

    @operator
    def matmul_all_reduce(self, a: Tensor, b: Tensor, **options: Unpack[AllReduceOptions]) -> Array:
        """Sum each rank's a @ b + bias over the ranks, overlapping communication with matmul.

        `a` is (m, k) or (b, s, k), and the result keeps its leading axes. `b` is (k, n), or (n, k)
        if it is a QuantizedTensor or `transpose_b` is set. As on the NPU, every rank adds its own
        bias and x3 before the sum: a bias that all N ranks pass counts N times, so pass it on one.

        Args:
            bias: (n,), added in the accumulator; integers are exact with int8 operands.
            x3: Shaped as the product, and added to it once that has been cast.
            out_dtype: By default a's dtype, or bfloat16 for quantized and int8 operands.
            tile_m: Rows in a turn. By default an eighth of all, rounded up to a multiple of 128;
                with a machine, "vendor": the tiling that the vendor's host code chooses.
            comm_mode: A machine's engine: "ai_cpu", the default, "aiv" or "ccu".
            msg: An Mc2Msg that gives the turns, such as plan(...).msg.
            comm_format: The format in which the float32 product is sent; by default `out_dtype`.
            scale_rule: For the scales of `comm_format`.
            seed: For stochastic rounding. All ranks pass the same, and derive their own from it.
            gather_format: As for all_reduce, but by default `comm_format`.
            algorithm, partial_format, deterministic: As for all_reduce.
            accumulate: "cube" sums along K as the NPU does. "float32" (faster) and "float64"
                (rounded once) use BLAS, whose order depends on the host.
            dequant_scale, pertoken_scale: Scale the accumulator by column and by row.
            late_bias: (n,), added in float32 after those scales.
            antiquant_scale, antiquant_offset, antiquant_group_size: Decode low-bit weights.
            comm_quant_scale_1, comm_quant_scale_2: (n,) scales for static int8 communication.
        """

    @operator
    def matmul_reduce_scatter(
        self, a: Tensor, b: Tensor, **options: Unpack[ReduceScatterOptions]
    ) -> Array:
        """Sum a @ b + bias over the ranks, and return this rank's equal share of the rows, as 2-D.

        The options are those of matmul_all_reduce, except `gather_format` and comm_quant_scale_*.
        """

    @operator
    def all_gather_matmul(
        self,
        a: Tensor,
        b: Tensor,
        *,
        return_gathered: bool = False,
        **options: Unpack[MatmulOptions],
    ) -> Any:
        """Stack all ranks' rows of `a`, and multiply them by this rank's `b`, its own rows first.

        Returns the 2-D product, or with `return_gathered` (product, stacked rows). The options are
        those of matmul_all_reduce that do not concern a sum. `comm_format` quantizes `a`, and every
        rank multiplies the decoded rows; `pertoken_scale` is for this rank's rows.
        """

    @operator
    def matmul_all_reduce_add_rms_norm(
        self,
        a: Tensor,
        b: Tensor,
        residual: Array,
        gamma: Array,
        *,
        epsilon: float = EPSILON,
        **options: Unpack[AllReduceOptions],
    ) -> tuple[Array, Array]:
        """Return y = matmul_all_reduce(a, b) + residual, and y / sqrt(mean(y^2) + epsilon) * gamma.

        Both have the shape of `residual`, which is added once, after the sum.
        """

    @operator
    def matmul_all_to_all(self, a: Tensor, b: Tensor, **options: Unpack[MatmulOptions]) -> Array:
        """Cut each rank's a @ b + bias into equal blocks of columns, and send rank r the r-th.

        The result is (ranks * m, n / ranks): the blocks from ranks 0, 1, ... stacked. The options
        are those of all_gather_matmul, but `comm_format` quantizes the blocks of the product.
        """

    @operator
    def all_to_all_matmul(
        self,
        a: Array,
        b: Tensor,
        *,
        return_gathered: bool = False,
        **options: Unpack[MatmulOptions],
    ) -> Any:
        """Send rank r the r-th equal block of rows of `a`, and multiply what arrives by `b`.

        For an `a` of (ranks * m, k / ranks), the blocks from ranks 0, 1, ... are concatenated along
        the columns into (m, k). Returns the product, or with `return_gathered` (product, that (m,
        k) operand). The options are those of all_gather_matmul; `tile_m` and `pertoken_scale` refer
        to the m rows.
        """

    def split(self, color: int | None, key: int | None = None) -> Communicator | None:
        """Return a new communicator of the ranks with this `color`, as MPI_Comm_split does.

        They are numbered by `key`, and then by their rank here. All ranks must call; one whose
        `color` is None joins no group, and gets None. The ranks keep their positions on the
        machine.
        """
        color = int(color) if isinstance(color, np.bool_) else color
        with RefusingTogether(self._links):
            own = (
                -1 if color is None else whole_number(color, "color", 0, 2**63 - 1),
                self.rank if key is None else whole_number(key, "key", -(2**63), 2**63 - 1),
            )
            records = agree(self._links, Signature({"collective": "split"}), own)
        if color is None:
            return None
        choices = sorted((*record, rank) for rank, record in enumerate(records))
        members = [rank for other, _, rank in choices if other == own[0]]
        name = f"{self.name}/{self._links.phases}/{own[0]}"

        def connect(timeout: float) -> Transport[Any]:
            transport = self._subgroup(members, name, timeout)
            transport.places = [self._links.places[member] for member in members]
            return transport

        comm = from_transport(connect, *self._settings)
        # The other groups still use the host.
        comm._runner.executor.neighbours = self._runner.executor.neighbours
        return comm

    def close(self) -> None:
        """Release the communicator without waiting. Ranks that still need this rank raise."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._links.close(error)
        self._runner.executor.sharing.close()

    def __repr__(self) -> str:
        return f"<Communicator {self.name}, rank {self.rank} of {self.size}>"


def from_transport(
    connect: Connect,
    timeout: float,
    link_gb_per_s: float | None,
    machine: MachineLike | None = None,
) -> Communicator:
    """Make a communicator on any transport."""
    comm = Communicator.__new__(Communicator)
    comm._open(connect, timeout, link_gb_per_s, machine)
    return comm


def perform(
    comm: Communicator, call: Call, arguments: Arguments, purpose: Purpose = ()
) -> tuple[Call, Any]:
    """Run a bound call on its tensors. Return the call as agreed, and this rank's result."""
    with RefusingTogether(comm._links):
        return comm._runner.run(call, arguments, purpose)


def links_of(comm: Communicator) -> Links:
    """Return a communicator's links, for control messages."""
    return comm._links


def journals_of(comm: Communicator) -> list[Callable[[Call], None]]:
    """Return the list of the functions that are given each of a communicator's calls."""
    return comm._runner.journals


def machine_of(comm: Communicator) -> Machine | None:
    """Return the machine whose choices are a communicator's defaults, if it was given one."""
    return comm._settings[2]


def target_on(comm: Communicator, machine: Machine | None) -> Target:
    """Return the target that a communicator would have with another machine."""
    return _placed(machine, links_of(comm).places)


_placed = lru_cache(maxsize=64)(target_of)
