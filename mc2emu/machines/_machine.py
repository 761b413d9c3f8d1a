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
    """One NPU die, and its links to the others. Each field is also a key of a machine's file.

    Rates are in one direction, and GB are 10^9 bytes. The defaults are round figures for Atlas A2.
    A share or a penalty is a fraction, not a percentage: a penalty of 0.4 makes work 40% slower.
    The two efficiencies of the Cube, the two shares of the L2 cache, `issue_overlap` and
    `contention` are at most 1, and the other fractions at most 10.

    The chip:
        cube_cores, clock_ghz, l2_mib, memory_gib, memory_gb_per_s: Those of one die.
        soc: Its name in torch_npu, such as Ascend910B3. It decides the chip's own choices.
        vector_gops: The rate of vector instructions, in 10^9 elements a second.
        task_us: The cost of starting any pass of additions or conversions.

    Matmuls:
        launch_us, grouped_launch_us: The launch of a matmul or fused operator; of a grouped one.
        mixed_launch_us: What dequantizing on the vector cores adds to a launch: with low-bit
            weights and 16-bit activations, or with low-bit operands and a bfloat16 result.
        cube_efficiency, block_us: The share of the peak rate that a block reaches; its fixed cost.
        unaligned_penalty: For blocks whose rows of b are not a multiple of 128 bytes.
        l2_penalty: For operands that fill the L2 cache. It scales with their size, and does not
            apply to copied weights.

    Attention:
        attention_launch_us, attention_split_us: Its launch; splitting the keys among the cores.
        attention_efficiency: The share of the Cube's peak rate that a task reaches.
        attention_wide_penalty: For each 256 by which a key's and a value's head exceed 256.
        attention_task_us, attention_mask_us: The fixed cost of a task with heads of 128, and of
            applying a causal mask to it.
        attention_memory_share: The share of `memory_gb_per_s` that it reaches.
        attention_l2_share: The share of the L2 cache that already holds its tensors.

    Vector kernels:
        vector_launch_us: The smallest one's launch. It is twice that from 256 KiB, and for a
            kernel that works on rows, such as a norm, softmax or a quantizer.
        vector_spread_us: What starting all cores adds to such a kernel, in full from 128 rows.
        vector_row_us: Each row that has a scale to find, or is not a multiple of 32 bytes.
        vector_efficiency, vector_memory_share: Its shares of `vector_gops` and `memory_gb_per_s`.
        vector_l2_share: The share of the L2 cache that its results may fill, unwritten to memory.

    Links:
        topology, dimensions: "mesh", "switch" or "torus", and the sides of a server's torus.
        link_gb_per_s: The rate of a link, or of a switch's port.
        dies_per_package, package_gb_per_s: The dies in a package, and the link between them.
        ranks_per_server: The dies in a server.
        network_gb_per_s, network_step_us: A rank's port, and a step's latency, between servers.
        network, slow: The tiers between servers, and any slow links.

    The engine that drives transfers, which `engine` names:
        collective_launch_us: A collective's launch.
        link_share: The share of every link's nominal rate that it reaches.
        reduce_gb_per_s: The rate at which the DMA engine adds.
        step_us, message_us, fan_us: A step's latency, what each of its messages adds, and what each
            doubling of the ranks that meet in it adds.
        stage_us_per_mb, copy_us_per_mb: Copying into HCCL's window before a step: with its
            messages copied in parallel, and one after another.
        issue_us, issue_step_us, issue_peer_us: The time to issue a collective: a fixed part, a part
            for each step, and a part for each peer of a rank.
        issue_overlap: How much issuing each microsecond of the collective hides.
        unaligned_link_penalty: For slices that do not begin at multiples of 128 bytes.
        unaligned_sum_us_per_mb: Adding those, for each MB read or written, at an alignment of 16
            bytes or less. It is 3/7 of that at 32, and 1/7 at 64.
        window_mib: HCCL_BUFFSIZE. A larger tensor pays the latencies again for each window [NPU].

    Fused operators:
        turn_us, fused_link_share: A turn's handshake; the share of a link's rate that they reach.
        row_overhead_bytes: What each row adds to a turn's transfer; four times that for a row that
            is not a multiple of 32 bytes.
        stride_penalty: For a turn's transfers, if rows are a multiple of 2 KiB.
        contention: What a turn's multiply and its transfers each lose to the other, as a share of
            the shorter.

    MoE:
        row_us, route_us: What each row adds to a pass, and what routing it adds in dispatch.
        count_exchange_us: What exchanging its counts adds to a dispatch.
        supernode_penalty: For its links, if nearly all peers are on other servers.

    A running model:
        gap_us, wait_us: What it adds to each kernel, and for each peer to a call.

    Choices and limits:
        mode: HCCL's, as HCCL_OP_EXPANSION_MODE sets it: "default" or "aiv".
        engines: Other engines, each with the constants that it overrides. dataclasses.replace does
            not change those. Quantizing before and after a collective uses the top-level ones.
        auto: Rules that choose an engine and an algorithm.
        accepts: The calls that the vendor's operators take, or None if that is not known.
        measured: The calls that the constants were fitted to.
        places: Each rank's die, numbered across all servers. None puts rank r on die r.
    """

    name: str
    cube_cores: int
    l2_mib: float
    soc: str = ""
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

    engine: str | None = None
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

    gap_us: float = _cost(0)
    wait_us: float = _cost(0)

    mode: str = "default"
    engines: tuple[Engine, ...] = ()
    auto: tuple[AutoRule, ...] = ()  # the first matching rule applies
    accepts: tuple[Scope, ...] | None = None
    measured: tuple[Scope, ...] = ()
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
