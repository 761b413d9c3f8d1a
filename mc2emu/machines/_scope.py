"""Sets of calls: those that a vendor's operator accepts, and those that measurements cover.

A machine's `accepts`, `measured` and `auto` tables limit these facts. Names:

    algorithm, dtype, engine
    format: "plain", "static_int8" or a quantized one.
    gather_format, partial_format, b_dtype: In `measured`, by default "plain", "same" and "same".
    placement: "adjacent", which is the default there, or "scattered".
    input: "quantized" or "unquantized".
    comm_mode: "default" for a call that has none.
    router: "balanced", or "unbalanced" if the busiest rank gets over 1.5 times the mean.
    kernel: A vector kernel, with "elementwise" for all the elementwise ones.
    phase: Attention's "prefill", "decode" or "backward".
    deterministic: "false", "true" or "strict".

Numbers:

    ranks, servers, supernodes, m, k, n, tokens, top_k, experts, local_experts, groups, heads,
    head_dim, kv_len
    h: The length of a row that travels.
    bytes: Of a rank's input or result, whichever is larger; in a fused operator, its collective's.
    bytes_per_rank, bytes_per_rail: `bytes` divided by the ranks, and by a server's ranks.
    ranks_per_server: Each server's ranks, or 0 if they differ.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from mc2emu._arguments import either_of

# A format is "plain" if nothing is quantized for the transfer.
PLAIN, SAME, ADJACENT = "plain", "same", "adjacent"
# A `measured` table that omits one of these keys means this value.
USUAL = {"gather_format": PLAIN, "partial_format": SAME, "b_dtype": SAME, "placement": ADJACENT}
NAMES: tuple[str, ...] = (
    "algorithm",
    "dtype",
    "format",
    *USUAL,
    "input",
    "comm_mode",
    "engine",
    "router",
)
NAMES += ("kernel", "phase", "deterministic")
NUMBERS: tuple[str, ...] = ("ranks", "m", "k", "n", "h", "bytes", "bytes_per_rank", "servers")
NUMBERS += ("tokens", "top_k", "experts", "local_experts", "groups", "heads", "head_dim", "kv_len")
NUMBERS += ("ranks_per_server", "bytes_per_rail", "supernodes")
WINDOW = "HCCL_BUFFSIZE"  # the argument of a refusal for lack of room
ROOTED_OPS = "broadcast", "reduce", "gather", "scatter", "send"
# The operators that a machine file may name.
OPS = (
    *("reduce_scatter", "all_reduce", "all_gather", "all_to_all", *ROOTED_OPS),
    *("quant_all_reduce", "quant_reduce_scatter", "matmul", "matmul_all_reduce"),
    *("matmul_reduce_scatter", "all_gather_matmul", "matmul_all_reduce_add_rms_norm"),
    *("matmul_all_to_all", "all_to_all_matmul", "moe_dispatch", "moe_combine"),
    *("moe_combine_add_rms_norm", "alltoallv_gmm", "gmm_alltoallv"),
    *("grouped_matmul", "attention", "vector"),
)


class CallFacts(NamedTuple):
    """A call's operator, and its values for the keys in NAMES and NUMBERS that apply to it."""

    op: str
    facts: Mapping[str, str | int]


class Refusal(str):
    """Why a call is refused, or lies outside the measurements. It reads as its own sentence."""

    subject: str  # the operator or the machine
    argument: str
    rule: str  # what is allowed, such as "takes ranks 2, 4 or 8"
    value: str | None  # the call's, if the rule is a limit

    def __new__(cls, subject: str, argument: str, rule: str, value: object = None) -> Self:
        text = None if value is None else f"{value:,}" if type(value) is int else str(value)
        self = super().__new__(cls, f"{subject} {rule}" + (f", not {text}" if text else ""))
        self.subject, self.argument, self.rule, self.value = subject, argument, rule, text
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.subject, self.argument, self.rule, self.value


class Range(NamedTuple):
    """Whole numbers from `min` to `max`, both included."""

    min: int
    max: int
    multiple_of: int = 1

    def admits(self, value: int) -> bool:
        """Tell whether a number is in the range."""
        return self.min <= value <= self.max and value % self.multiple_of == 0

    def __str__(self) -> str:
        span = f"{self.min:,} to {self.max:,}" if self.max > self.min else f"{self.min:,}"
        return f"{span} in steps of {self.multiple_of}" if self.multiple_of > 1 else span


Allowed = Range | tuple[str | int, ...]


class FitError(NamedTuple):
    """How far predictions were from some measurements, as fractions of the time."""

    rows: int
    median_error: float
    p90_error: float


@dataclass(frozen=True)
class Scope:
    """A set of calls of one operator. A fact that is not in `limits` may have any value."""

    op: str
    limits: tuple[tuple[str, Allowed], ...]
    error: FitError | None = None  # the model's error, if these calls were measured

    def misses(self, call: CallFacts) -> Iterator[tuple[str, str, str]]:
        """Yield (name, value, allowed values) for each fact that is outside its limit."""
        for name, allowed in self.limits:
            if (value := call.facts.get(name)) is None:
                continue
            if isinstance(allowed, Range):
                if not allowed.admits(int(value)):
                    yield name, f"{value:,}", str(allowed)
            elif str(value).lower() not in (str(item).lower() for item in allowed):
                yield name, str(value), either_of(allowed)

    def refusals(self, call: CallFacts, verb: str = "takes") -> list[Refusal]:
        """Return a record of each fact that is outside its limit."""
        return [
            Refusal(self.op, x, f"{verb} {x} {inside}", own) for x, own, inside in self.misses(call)
        ]
