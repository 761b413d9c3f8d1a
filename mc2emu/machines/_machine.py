"""A machine: the constants of the timing model, and what its vendor's operators accept."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, NamedTuple, Self

import numpy as np

from mc2emu._arguments import number_above, one_of, parse_int, whole_number
from mc2emu.machines._network import SlowLink, Tier, check_tiers
from mc2emu.machines._scope import CallFacts, Scope

AIV = "aiv"
CHOICES = {"topology": ("mesh", "switch", "torus"), "mode": ("default", AIV)}
COUNTS = "cube_cores", "dies_per_package", "ranks_per_server"
# Far beyond any hardware, and far enough within a float's range that no time overflows.
_LEAST, _MOST = 1e-9, 1e12
# A ratio above this was probably meant as a percentage.
_FRACTION = 10


class Unbounded(float):
    """A ratio that was fitted with no upper limit, and so is no percentage typed by mistake."""


class Engine(NamedTuple):
    """Hardware that runs a call's transfers, and the machine's constants that it overrides."""

    name: str
    constants: tuple[tuple[str, float], ...]


class AutoRule(NamedTuple):
    """The engine, the algorithm or both that a machine selects for some calls."""

    scopes: tuple[Scope, ...]  # one for each operator, all with the same limits
    engine: str | None = None
    algorithm: str | None = None
    slices: str | None = None  # how that algorithm divides a sum among the ranks: see BYTE_CUTS
    mode: str | None = None  # the rule applies only in this mode
    order: str | None = None  # of that algorithm's additions: see ORDERS

    @property
    def is_deterministic(self) -> bool:
        """Whether it names `deterministic` "true". Its algorithm then has that order as it is."""
        return "true" in dict(self.scopes[0].limits).get("deterministic", ())


def _rate(default: float, fitted_by: str = "", cause: str = "", most: float = _MOST) -> Any:
    """Declare a positive constant for which a larger value is faster.

    `fitted_by` is the kind of measurement that calibrates it. `cause` is what a prediction's
    `bound` reports when this constant limits the time.
    """
    about = {"fitted_by": fitted_by, "cause": cause, "cost": False, "most": most}
    return field(default=default, metadata=about)


def _cost(default: float, fitted_by: str = "", cause: str = "", most: float = _MOST) -> Any:
    """Declare a cost, which may be 0. The arguments are those of `_rate`."""
    about = {"fitted_by": fitted_by, "cause": cause, "cost": True, "most": most}
    return field(default=default, metadata=about)


@dataclass(frozen=True, kw_only=True)
class Machine:
    """One NPU die, and its links to the others. The manual's page on timing explains each field.

    Rates are in one direction, and GB are 10^9 bytes. The defaults are round figures for Atlas A2.
    """

    name: str
    cube_cores: int
    l2_mib: float
    soc: str = ""  # the name by which torch_npu knows the chip
    memory_gib: float = 64

    clock_ghz: float = _rate(1.8, cause="cube")
    memory_gb_per_s: float = _rate(1300, "matmul", "memory")
    cube_efficiency: float = _rate(0.9, "matmul", most=1)
    launch_us: float = _cost(10, "matmul", "latency")
    block_us: float = _cost(0.5, "matmul", "cube")
    unaligned_penalty: float = _cost(0.4, "matmul", most=_FRACTION)
    l2_penalty: float = _cost(0.3, "matmul", most=_FRACTION)
    mixed_launch_us: float = _cost(0, "mixed", "latency")
    grouped_launch_us: float = _cost(8, "grouped", "latency")

    attention_launch_us: float = _cost(20, "attention", "latency")
    attention_efficiency: float = _rate(0.7, "attention", most=1)
    attention_wide_penalty: float = _cost(0, "attention", most=_FRACTION)
    attention_task_us: float = _cost(1, "attention", "cube")
    attention_split_us: float = _cost(15, "attention", "latency")
    attention_mask_us: float = _cost(4, "attention", "vector")
    attention_memory_share: float = _rate(0.8, "attention", most=_FRACTION)
    attention_l2_share: float = _cost(0, "attention", most=1)

    vector_launch_us: float = _cost(1.5, "vector", "latency")
    vector_spread_us: float = _cost(6, "vector", "latency")
    vector_row_us: float = _cost(0.004, "vector", "vector")
    vector_efficiency: float = _rate(1, "vector", most=_FRACTION)
    vector_memory_share: float = _rate(0.9, "vector", most=_FRACTION)
    vector_l2_share: float = _cost(0.2, "vector", most=1)
    vector_gops: float = _rate(4608, "quantized", "vector")
    task_us: float = _cost(1, cause="latency")

    topology: str = "mesh"
    dimensions: tuple[int, ...] = ()  # of a torus; its dies count along the last one first
    link_gb_per_s: float = _rate(19, "collective", "links")
    dies_per_package: int = 1
    package_gb_per_s: float = _rate(127, "package", "links")
    ranks_per_server: int = 8
    network_gb_per_s: float = _rate(20, "network", "links")
    network_step_us: float = _cost(8.5, "network", "latency")

    network: tuple[Tier, ...] = ()  # innermost first; with none, one tier joins all servers
    slow: tuple[SlowLink, ...] = ()

    engine: str | None = None  # the name of the engine that these constants describe
    link_share: float = _rate(1, most=_FRACTION)
    reduce_gb_per_s: float = _rate(1600, "collective", "vector")
    collective_launch_us: float = _cost(10, "collective", "latency")
    step_us: float = _cost(1.5, "collective", "latency")
    message_us: float = _cost(0.6, cause="latency")
    fan_us: float = _cost(0, "collective", "latency")
    stage_us_per_mb: float = _cost(0, "collective", "vector")
    copy_us_per_mb: float = _cost(0, "collective", "memory")
    issue_us: float = _cost(0, "collective", "latency")
    issue_step_us: float = _cost(0, "collective", "latency")
    issue_peer_us: float = _cost(0, "collective", "latency")
    issue_overlap: float = _cost(1, "collective", most=1)
    unaligned_link_penalty: float = _cost(0, "unaligned", most=_FRACTION)
    unaligned_sum_us_per_mb: float = _cost(0, "unaligned", "vector")
    window_mib: float = _rate(200)

    turn_us: float = _cost(3, "fused", "latency")
    fused_link_share: float = _rate(1, "fused", most=_FRACTION)
    row_overhead_bytes: float = _cost(64, "fused")
    stride_penalty: float = _cost(0.1, "fused", most=_FRACTION)
    contention: float = _cost(0.05, "fused", most=1)

    row_us: float = _cost(0.01, "routed", "vector")
    route_us: float = _cost(0.02, "routed", "vector")
    supernode_penalty: float = _cost(0, "routed", most=_FRACTION)
    count_exchange_us: float = _cost(0, "routed", "latency")

    # What a running model adds to kernels and calls that were measured alone.
    gap_us: float = _cost(0)
    wait_us: float = _cost(0)

    mode: str = "default"  # HCCL's, as HCCL_OP_EXPANSION_MODE sets it
    engines: tuple[Engine, ...] = ()  # the other engines
    auto: tuple[AutoRule, ...] = ()  # the first matching rule applies
    # None if nothing is known of the machine's operators.
    accepts: tuple[Scope, ...] | None = None
    measured: tuple[Scope, ...] = ()
    # Each rank's die, numbered across all servers. None puts rank r on die r.
    places: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        for key, text in ("name", self.name), ("soc", self.soc), ("engine", self.engine or ""):
            if not isinstance(text, str):
                raise TypeError(f"{key} must be a string, got {text!r}")
        for key in COUNTS:
            whole_number(getattr(self, key), key, 1, 2**30)
        for key in "l2_mib", "memory_gib":
            number_above(getattr(self, key), key, 0, most=2**30)
        for key, choices in CHOICES.items():
            object.__setattr__(self, key, one_of(getattr(self, key), key, choices))
        object.__setattr__(self, "engine", self.engine and self.engine.lower())
        for name, value in constants_of(self).items():
            _check_constant(name, value)
        self._check_links()
        known = [name for name in (self.engine, *dict(self.engines)) if name]
        for rule in self.auto:
            if rule.engine not in (None, *known):
                names = ", ".join(known) or "none"
                raise ValueError(f"there is no engine {rule.engine!r}; the machine names {names}")

    def _check_links(self) -> None:
        check_tiers(self.network)
        object.__setattr__(self, "dimensions", sides := torus_sides(self.dimensions))
        if (self.topology == "torus") != bool(sides):
            raise ValueError('dimensions and topology = "torus" must be given together')
        if sides and math.prod(sides) != self.ranks_per_server:
            raise ValueError(
                f"a torus of {list(sides)} has {math.prod(sides)} dies, but ranks_per_server is "
                f"{self.ranks_per_server}"
            )
        for slow in self.slow if sides else ():
            (server, *a), (other, *b) = (
                np.unravel_index(x, (2**30 + 1, *sides)) for x in (slow.dies * 2)[:2]
            )
            gaps = [abs(x - y) for x, y in zip(a, b, strict=True)]
            if server == other and sum(map(min, gaps, np.subtract(sides, gaps))) > 1:
                raise ValueError(
                    f"slow.dies must be neighbours on the torus, got {list(slow.dies)}"
                )

    @property
    def supernode_ranks(self) -> int:
        """The ranks that reach each other's memory."""
        first = (*self.network, Tier())[0]
        return self.ranks_per_server * (first.size or 2**30 if first.supernode else 1)

    def __hash__(self) -> int:
        # Every cache of calls hashes its machine, and the tables are slow to hash.
        return hash((self.name, self.places))

    def _with(self, values: Mapping[str, Any]) -> Self:
        """Like dataclasses.replace, but skip the checks, which take longer than a prediction."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), **values)
        return other


CONSTANTS: tuple[Field[Any], ...] = tuple(key for key in fields(Machine) if key.metadata)
_ABOUT = {key.name: key.metadata for key in CONSTANTS}


def torus_sides(dimensions: object) -> tuple[int, ...]:
    """Check a torus's dimensions."""
    if not isinstance(dimensions, list | tuple) or len(dimensions) > 10:
        raise TypeError(f"dimensions must be a list of at most 10 numbers, got {dimensions!r}")
    return tuple(whole_number(parse_int(x), "each of dimensions", 1, 1024) for x in dimensions)


def matching_rules(machine: Machine, call: CallFacts, op: str) -> list[AutoRule]:
    """List the rules that match a call, under the vendor's name for it or under `op`."""
    return [
        rule
        for rule in machine.auto
        if rule.mode in (None, machine.mode)
        and any(s.op in (call.op, op) and not any(s.misses(call)) for s in rule.scopes)
    ]


def accepted(machine: Machine, op: str) -> Scope | None:
    """Return the calls that a machine's own operator takes, if it is known to have one."""
    return next((scope for scope in machine.accepts or () if scope.op == op), None)


def about(name: str) -> Mapping[str, Any]:
    """Return the metadata that `_rate` or `_cost` gave a constant."""
    return _ABOUT[name.rpartition(".")[2]]


def constant_name(machine: Machine, engine: str | None, key: str) -> str:
    """Return "engines.ENGINE.KEY" if the engine overrides the constant, and otherwise `key`."""
    own = key in dict(dict(machine.engines).get(engine or "", ()))
    return f"engines.{engine}.{key}" if own else key


def constants_of(machine: Machine) -> dict[str, float]:
    """Return all constants, named as by `constant_name`."""
    return {key: getattr(machine, key) for key in _ABOUT} | {
        f"engines.{name}.{key}": value for name, own in machine.engines for key, value in own
    }


def with_constants(machine: Machine, values: Mapping[str, float]) -> Machine:
    """Return a machine with some constants replaced. The new values are not checked."""
    engines = tuple(
        Engine(name, tuple((key, values.get(f"engines.{name}.{key}", x)) for key, x in own))
        for name, own in machine.engines
    )
    return machine._with({n: x for n, x in values.items() if n in _ABOUT} | {"engines": engines})


def driven_by(machine: Machine, engine: str | None) -> Machine:
    """Return a machine with an engine's constants in place of its own."""
    own = dict(machine.engines).get(engine or "")
    return machine._with(dict(own)) if own else machine


def _check_constant(name: str, value: float) -> None:
    cost, most = about(name)["cost"], about(name)["most"]
    if value != 0 or not cost:
        number_above(value, name, 0 if cost else _LEAST, _MOST)
    if value > most and not isinstance(value, Unbounded):
        raise ValueError(
            f"{name} is a fraction of at most {most}, got {value!r}; "
            f"for {value:g}%, write {value / 100:g}"
        )
