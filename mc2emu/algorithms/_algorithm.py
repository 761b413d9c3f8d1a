"""The Algorithm record, and the cached checking of its schedules."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

from mc2emu._arguments import whole_number
from mc2emu._limits import PIECES, PIECES_OF_ALL_RANKS, rank_count
from mc2emu.algorithms._checker import Piece, Trace, trace
from mc2emu.algorithms._contracts import CONTRACTS, REDUCE_SCATTER, SCHEDULED, Contract
from mc2emu.algorithms._orders import FixedOrder, reordered
from mc2emu.algorithms._rooted import rooted_steps
from mc2emu.algorithms._schedule import (
    ScheduleError,
    ScheduleFunction,
    Step,
    SumTree,
    checked_steps,
)
from mc2emu.algorithms._symmetric import Rotation, rotation_of


class Slicing(NamedTuple):
    """How HCCL cuts an unquantized all-reduce into blocks. Each level cuts the last one's."""

    rule: str  # the top level's: "rounded" up to 128 bytes, that and "permuted", or "floor"
    widths: tuple[int, ...] = ()  # the ranks of each level below it, from a server's on
    in_server: int = 1  # the lanes of a server's slices, or 0 if a server does not cut


@dataclass(frozen=True)
class Algorithm:
    """A name, and for each collective a pure function from (rank, size) to that rank's steps.

    Rank b owns block b; in `all_to_all`, block s * size + d goes from rank s to rank d. Without its
    own `all_reduce`, an algorithm reduce-scatters and then all-gathers. Every schedule is checked
    before it first runs.

    Attributes:
        lanes: How many pieces a block is cut into. Its units are split as by np.array_split.
        blocks: How many blocks the `all_reduce` schedule uses; by default one per rank.
        gathers: False if the `all_reduce` schedule has no all-gather phase, so that
            `gather_format` does not apply.
        reorderable: True if each sum adds all contributions at once, so that `deterministic=True`
            may choose the order.
        comm_alg: The algorithm's code in the NPU's tiling, if it has one.
        slices: For HCCL's own algorithms, the cut that replaces near-equal blocks.
        for_servers: If its servers are a named machine's, returns it for so many ranks in each.
    """

    name: str
    _: KW_ONLY
    reduce_scatter: ScheduleFunction | None = None
    all_gather: ScheduleFunction | None = None
    all_reduce: ScheduleFunction | None = None
    all_to_all: ScheduleFunction | None = None
    lanes: int = 1
    blocks: int | None = None
    gathers: bool = True
    reorderable: bool = False
    comm_alg: int | None = None
    slices: Slicing | None = None
    for_servers: Callable[[int], Algorithm] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"name must be a non-empty string, got {self.name!r}")
        for op in SCHEDULED:
            if not callable(function := getattr(self, op)) and function is not None:
                raise TypeError(f"{op} must be a function of (rank, size), got {function!r}")
        if not self.ops:
            raise ValueError(f"{self.name} needs a schedule for one of {', '.join(SCHEDULED)}")
        whole_number(self.lanes, "lanes", 1, PIECES)
        cut = self.slices
        if cut is not None and not (
            isinstance(cut, Slicing) and self.lanes == (cut.in_server or 1)
        ):
            raise ValueError(
                f"slices must be None, or a built-in algorithm's with its lanes; got {cut!r}"
            )
        if self.blocks is not None:
            whole_number(self.blocks, "blocks", 1, PIECES)
        if self.blocks is not None and self.all_reduce is None:
            raise ValueError(
                f"blocks={self.blocks} applies only to an algorithm's own all_reduce schedule, and "
                f"{self.name} has none; pass all_reduce or omit blocks"
            )

    @property
    def ops(self) -> tuple[str, ...]:
        """The collectives that this algorithm implements."""
        return tuple(op for op, contract in SCHEDULED.items() if self._phases(contract))

    def schedule(self, op: str, rank: int, size: int) -> Iterator[Step]:
        """Yield the steps of one rank out of `size`."""
        return self._steps(require_offered(self, op), rank, size)

    def check(self, op: str, size: int) -> list[dict[tuple[int, int], int | SumTree]]:
        """Run the schedules of `size` ranks symbolically, and return how each result is computed.

        Returns a dict for each rank, from (block, lane) to that piece's SumTree, or to its source
        rank if the collective does not reduce.
        Raises ScheduleError on a deadlock, or unless every contribution arrives exactly once.
        """
        contract, size = require_offered(self, op), rank_count(size, "size")
        with _tracing:
            results = _traced(self, contract, size, None, None).results
        return [{(v.piece.block, v.piece.lane): v.origin for v in values} for values in results]

    def _steps(self, contract: Contract, rank: int, size: int) -> Iterator[Step]:
        return (x for phase in self._phases(contract) for x in checked_steps(phase(rank, size)))

    def _phases(self, contract: Contract) -> tuple[ScheduleFunction, ...]:
        """Return the schedule functions that make up a collective; none if it lacks one."""
        phases: list[Any] = [getattr(self, phase.name) for phase in contract.phases]
        if contract.root is not None and contract.reduces:
            phases = [self.reduce_scatter, partial(_sums_to_root, self, contract)]
        elif contract.root is not None:
            phases = [partial(rooted_steps, contract, self.lanes)]
        elif whole := getattr(self, contract.name):
            phases = [whole]
        return tuple(phases) if all(phases) else ()


def offers(algorithm: Algorithm, contract: Contract) -> bool:
    """Tell whether an algorithm implements a collective."""
    return bool(algorithm._phases(contract))


def require_offered(algorithm: Algorithm, op: str) -> Contract:
    """Return the contract of `op`, or raise if the algorithm does not implement it."""
    if op not in CONTRACTS or not offers(algorithm, CONTRACTS[op]):
        raise ValueError(f"algorithm {algorithm.name} offers {', '.join(algorithm.ops)}, not {op}")
    return CONTRACTS[op]


def block_count(algorithm: Algorithm, contract: Contract, size: int) -> int:
    """Count the blocks of a collective. Only in an all-reduce may the algorithm choose them."""
    chosen = contract.regathers and contract.root is None and algorithm.blocks
    return chosen or int(size**contract.block_axes)


# Thread ranks all ask for the same trace at once, and only one should compute it.
_tracing = threading.RLock()


def symmetry(algorithm: Algorithm, contract: Contract, size: int) -> Rotation | None:
    """Return the rotation from rank 0's steps to any rank's, or None if all must be checked."""
    require_offered(algorithm, contract.name)
    blocks, phases = block_count(algorithm, contract, size), algorithm._phases(contract)
    return rotation_of(phases, size, blocks, owned=not contract.regathers)


def traced(
    algorithm: Algorithm, contract: Contract, size: int, order: FixedOrder | None, rank: int = 0
) -> Trace:
    """Return the checker's trace of a collective, with its sums in a fixed order.

    A symmetric trace numbers ranks relative to the rank that runs it, while a fixed order names
    absolute ranks. With both, the trace is valid only for `rank`.
    """
    rotation = symmetry(algorithm, contract, size) if size > 1 else None
    if rotation and order and rank:
        return _trace(algorithm, contract, size, order, rotation, rank)
    with _tracing:
        return _traced(algorithm, contract, size, order, rotation)


def _trace(
    algorithm: Algorithm,
    contract: Contract,
    size: int,
    order: FixedOrder | None,
    rotation: Rotation | None,
    rank: int = 0,
) -> Trace:
    op, blocks = contract.name, block_count(algorithm, contract, size)
    require_offered(algorithm, op)
    held = max(map(len, contract.holdings(contract.root or 0, size, blocks)))
    if held * algorithm.lanes > (most := min(PIECES, PIECES_OF_ALL_RANKS // size)):
        raise ValueError(
            f"{algorithm.name} has {held:,} blocks of {algorithm.lanes:,} lanes, and on {size} "
            f"ranks the limit is {most:,} pieces; use fewer blocks or lanes"
        )
    schedules = [algorithm._steps(contract, each, size) for each in range(1 if rotation else size)]
    if order and rotation:
        terms = rotation.terms(order.terms(size, rank), rotation.back(rank))
        schedules = [reordered(schedules[0], terms)]
    elif order:
        schedules = [reordered(x, order.terms(size, owner)) for owner, x in enumerate(schedules)]
    try:
        return trace(contract, schedules, blocks, algorithm.lanes, rotation)
    except ScheduleError as error:
        raise ScheduleError(f"{algorithm.name} {op} on {size} ranks: {error}") from None


_traced = lru_cache(maxsize=32)(_trace)


def _sums_to_root(algorithm: Algorithm, contract: Contract, rank: int, size: int) -> Iterator[Step]:
    """End a reduce. The root lacks no sum that it has finished for another rank, or passed on."""
    held = _finished_on(algorithm, contract.root or 0, size)
    for step in rooted_steps(contract, algorithm.lanes, rank, size):
        yield [action for action in step if (action.block, action.lane) not in held]


@lru_cache(maxsize=32)
def _finished_on(algorithm: Algorithm, rank: int, size: int) -> set[Piece]:
    """Return the pieces whose complete sums a rank holds after a reduce-scatter."""
    found = traced(algorithm, REDUCE_SCATTER, size, None)
    rotation, steps = found.rotation, found.steps[0 if found.rotation else rank]
    values = (x for step in steps for x in (*step.sums, *(value for _, value in step.receives)))
    pieces = {value.piece for value in values if value.finished}
    return {Piece(rotation.block(x, rank), lane) for x, lane in pieces} if rotation else pieces
