"""One call of any operator: bound once, without data, and then run, timed, checked or logged."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, cast

from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.algorithms._builtin import BUILTIN, AlgorithmLike, is_auto, parse_algorithm
from mc2emu.algorithms._contracts import Contract
from mc2emu.algorithms._msccl import is_msccl
from mc2emu.calls._jobs import Job, JobGraph
from mc2emu.calls._row_exchange import RowExchange
from mc2emu.collectives._collective import Collective
from mc2emu.formats._codec import Codec
from mc2emu.formats._dtypes import BFLOAT16, Array
from mc2emu.formats._layout import bits_per_element
from mc2emu.formats._tensor import Spec, Tensor, spec_of
from mc2emu.machines._machine import AutoRule, Machine, accepted, matching_rules
from mc2emu.machines._scope import CallFacts, Refusal, Scope
from mc2emu.machines._target import Target, call_facts, placement_facts, ranks_in_a_server

if TYPE_CHECKING:
    from mc2emu.calls._workload import Workload

Arguments = Mapping[str, Any]
# A Refusal without its subject: the argument, what is allowed, and perhaps the call's value.
Rule = tuple[str, str] | tuple[str, str, object]


@dataclass(frozen=True, eq=False)
class Operator:
    """A row of the table of operators."""

    name: str
    family: type[Call]
    workload: type[Workload]
    contract: Contract  # of its collective
    options: Set[str]  # the keywords that users may give
    ranks: int | None = None  # if it takes only that many
    machine: str | None = None  # for an operator that is one machine's own, that machine

    def check_options(self, names: Iterable[str]) -> Self:
        """Return the operator, or raise unless it takes all these options."""
        if unknown := set(names) - self.options:
            known = ", ".join(sorted(self.options))
            raise TypeError(f"{self.name} has no option {min(unknown)!r}; it takes {known}")
        return self


class Request(NamedTuple):
    """What a call is bound from. Its `arguments` have a Spec for each tensor, and no None."""

    operator: Operator
    ranks: int
    arguments: Arguments
    target: Target


def bind(operator: Operator, ranks: int, arguments: Arguments, target: Target) -> Call:
    """Check one rank's arguments, and return its call. A tensor may be given as a Spec."""
    family = operator.family
    described: dict[str, Any] = {}
    for name, x in arguments.items():
        if name in family.operands or (x is not None and name in family.tensors):
            described[name] = spec_of(x)
        elif x is not None and name not in family.data:
            described[name] = tuple(x) if isinstance(x, list) else x
    if is_msccl(described.get("algorithm")):  # the cache must see the file's contents
        described["algorithm"] = parse_algorithm(described["algorithm"])
    try:
        return _cached(operator, ranks, target, **described)
    except TypeError:  # an option cannot be hashed; if the binding has failed, it fails again
        pass
    return _bound(operator, ranks, target, **described)


def _bound(operator: Operator, ranks: int, target: Target, /, **arguments: Any) -> Call:
    if operator.ranks not in (None, ranks):
        raise ValueError(f"ranks must be {operator.ranks} for {operator.name}, got {ranks}")
    return operator.family.bind(Request(operator, ranks, arguments, target))


_cached = lru_cache(maxsize=256, typed=True)(_bound)


def on_servers(spec: AlgorithmLike, machine: Machine, ranks: int) -> Algorithm:
    """Parse an algorithm, and give it the machine's servers if it leaves their size open."""
    if (algorithm := parse_algorithm(spec)).for_servers is None:
        return algorithm
    in_one = placement_facts(machine, ranks)["servers"] == 1
    return algorithm.for_servers(ranks if in_one else ranks_in_a_server(machine, ranks) or 1)


class Device(NamedTuple):
    """The runtime's services for a rank's calls."""

    rank: int
    communicate: Callable[..., Tensor]  # runs a Collective on a Tensor: Executor.run
    is_shared: Callable[..., bool]  # whether any of some tensors is in shared memory
    observe: Callable[[slice | Array, Array], None]  # called with rows and their accumulator
    rows: RowExchange

    @staticmethod
    def idle(rank: int) -> Device:
        """Return a device for work that is only started, to learn its table."""
        unused: Any = None
        return Device(rank, unused, unused, unused, unused)


class Work(ABC):
    """A call in progress on one rank, which has checked the call's tensors."""

    agreed: Arguments = MappingProxyType({})  # values of its data that all ranks must share
    table: Any = None  # what the other ranks must learn before any job runs
    checks_late = False  # whether `prepare` may fail on some ranks only; the same on all ranks

    def settle(self, call: Call, tables: Sequence[Any]) -> Call:
        """Return the call with what all ranks' tables add. An error must raise on all ranks."""
        return call

    def prepare(self) -> None:  # noqa: B027
        """Check or allocate the results of an uneven call, once it is settled."""

    @abstractmethod
    def do(self, job: Job) -> None:
        """Run one job."""

    @abstractmethod
    def result(self) -> Any:
        """Return what the operator returns, once all jobs are done."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Call(ABC):
    """The shapes and options of a call, after its machine's defaults. A family is a subclass."""

    operands: ClassVar[tuple[str, ...]]  # the tensors that it needs, the main one first
    tensors: ClassVar[Set[str]] = frozenset()  # those that are optional
    data: ClassVar[Set[str]] = frozenset()  # other arguments that only `start` reads

    request: Request
    turn: Collective  # its collective; if it has several, the jobs fill in their shapes

    @classmethod
    @abstractmethod
    def bind(cls, request: Request) -> Self:
        """Check the arguments, and apply the defaults."""

    @abstractmethod
    def start(self, arguments: Arguments, device: Device) -> Work:
        """Check a rank's tensors, and prepare its work."""

    @abstractmethod
    def outputs(self, rank: int) -> tuple[Spec, ...]:
        """Describe the tensors that a rank computes, its main result first.

        An uneven call knows them only once it is settled.
        """

    @abstractmethod
    def footprint(self) -> int:
        """Count the bytes that a rank allocates. The count is the same on all ranks."""

    @abstractmethod
    def agreed(self) -> dict[str, Any]:
        """Return what must be the same on all ranks, named as error messages show it."""

    @abstractmethod
    def _graph(self, rank: int) -> JobGraph: ...

    @abstractmethod
    def _facts(self) -> dict[str, str | int]:
        """Return its values for the keys of a machine file's tables, `bytes` among them."""

    def _rules(self) -> Iterable[Rule]:
        """Yield the vendor's rules that it breaks, beyond those in the machine's file."""
        return ()

    def _limits(self, scope: Scope) -> list[Refusal]:
        return scope.refusals(self.facts)

    @property
    def op(self) -> str:
        """The operator's name."""
        return self.request.operator.name

    @property
    def ranks(self) -> int:
        """The number of ranks."""
        return self.request.ranks

    @property
    def machine(self) -> Machine:
        """The machine that times it."""
        return self.request.target.machine

    @property
    def uneven(self) -> bool:
        """Whether its sizes are known only once the ranks have shared their tables."""
        return False

    @property
    def codecs(self) -> list[Codec]:
        """The user-defined codecs among its formats."""
        return self.turn.codecs

    @property
    def payload_bits(self) -> float:
        """The bits for each element of what a rank contributes, scales included."""
        return bits_per_element(self.turn.sent, (1, *self.turn.size_shape)[-1])

    @cached_property
    def facts(self) -> CallFacts:
        """The vendor's name for the call, and its values for the keys of a machine's tables."""
        return CallFacts(self._vendor_op(), call_facts(self.machine, self.ranks, self._facts()))

    @cached_property
    def auto_rules(self) -> list[AutoRule]:
        """The machine's rules that match the call. They do not depend on its algorithm."""
        return [
            rule._replace(algorithm=on_servers(rule.algorithm, self.machine, self.ranks).name)
            if rule.algorithm
            else rule
            for rule in matching_rules(self.machine, self.facts, self.op)
        ]

    @cached_property
    def engine(self) -> str | None:
        """The name of the engine that drives its transfers."""
        return next((rule.engine for rule in self.auto_rules if rule.engine), self.machine.engine)

    @cached_property
    def refusals(self) -> tuple[Refusal, ...]:
        """Why the machine's own operator would refuse the call."""
        if self.machine.accepts is None:
            return ()
        if (scope := accepted(self.machine, op := self.facts.op)) is None:
            return (Refusal(self.machine.name, "op", f"has no {op}"),)
        return tuple(self._limits(scope) or (Refusal(op, *rule) for rule in self._rules()))

    def measured_facts(self) -> CallFacts:
        """Return the facts that decide which measurements cover the call."""
        facts, algorithm = dict(self.facts.facts), self.turn.algorithm
        if BUILTIN.get(algorithm.name.lower(), algorithm) != algorithm:
            facts["algorithm"] = f"your own {algorithm.name}"
        return CallFacts(self.facts.op, facts | ({"engine": self.engine} if self.engine else {}))

    def graph(self, rank: int = 0) -> JobGraph:
        """Return a rank's jobs, in an order that their dependencies allow."""
        return self._graph(rank).checked()

    def foreseen(self, arguments: Arguments, rank: int, skew: float) -> Call:
        """Settle a call with no other rank: all are like this one, and have a typical router."""
        return self

    def unfused(self) -> tuple[JobGraph, Call]:
        """Return its jobs with no overlap, and the call whose refusals and accuracy they have."""
        return self.graph()._replace(overlaps=False), self

    def describe(self) -> dict[str, Any]:
        """Return its options as text, by name. One that does not apply is None."""
        return self.turn.describe()

    def choices(self) -> dict[str, Any]:
        """Return options that spell out what "auto" and "vendor" have chosen."""
        asked = is_auto(self.request.arguments.get("algorithm"))
        return {"algorithm": self.turn.algorithm.name} if asked else {}

    def summary(self) -> dict[str, Any]:
        """Return its sizes for a report."""
        return {"shape": self.request.arguments[self.operands[0]].shape}

    def main_result(self, result: Any) -> Tensor:
        """Return the tensor that stands for a rank's result in a file, or in a measure of error."""
        return cast(Tensor, result)

    def alternatives(self) -> Iterable[Call]:
        """Yield calls that might do the same work, if the machine refuses this one."""
        return ()

    def window_mib(self) -> int | None:
        """Return the least HCCL_BUFFSIZE that the chip needs, if its sizes decide that."""
        return None

    def unquantized(self, collective: Collective) -> Collective:
        """Return one of its collectives as it would be if all of it travelled in bfloat16."""
        plain: dict[str, Any] = dict.fromkeys(("payload", "partial", "gather", "out"), BFLOAT16)
        return replace(collective, **plain, upper_partials=(), wire=None)

    def on(self, target: Target) -> Call:
        """Return the call that the same arguments give on another machine."""
        return bind(*self.request._replace(target=target))

    def _vendor_op(self) -> str:
        return self.op
