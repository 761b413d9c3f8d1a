"""Sets of calls: those that a vendor's operator accepts, and those that measurements cover."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# A format is "plain" if nothing is quantized on the way.
NAMES = ("algorithm", "dtype", "format")
# h is a row's length in a collective, and bytes the size of the whole tensor that travels.
NUMBERS = ("ranks", "m", "k", "n", "h", "bytes")
PLAIN = "plain"


class CallFacts(NamedTuple):
    """An operator, with those of NAMES and NUMBERS that it has."""

    op: str
    facts: Mapping[str, str | int]


class Range(NamedTuple):
    """Whole numbers from `min` to `max`, both included."""

    min: int
    max: int
    multiple_of: int = 1

    def admits(self, value: int) -> bool:
        """Tell whether a number is one of them."""
        return self.min <= value <= self.max and value % self.multiple_of == 0

    def __str__(self) -> str:
        span = f"{self.min:,}" + f" to {self.max:,}" * (self.max > self.min)
        return span + f" in steps of {self.multiple_of}" * (self.multiple_of > 1)


Allowed = Range | tuple[str | int, ...]


@dataclass(frozen=True)
class Scope:
    """Some calls of an operator. A fact that it does not limit may be anything."""

    op: str
    limits: tuple[tuple[str, Allowed], ...]

    def misses(self, call: CallFacts) -> Iterator[tuple[str, str, str]]:
        """Yield each fact that is outside: its name, its value, and the values that are inside."""
        for name, allowed in self.limits:
            if (value := call.facts.get(name)) is None:
                continue
            if isinstance(allowed, Range):
                if not allowed.admits(int(value)):
                    yield name, f"{value:,}", str(allowed)
            elif str(value).lower() not in (str(item).lower() for item in allowed):
                yield name, str(value), either_of(allowed)


def scopes_around(calls: Iterable[CallFacts]) -> tuple[Scope, ...]:
    """Return, for each operator, the smallest scope that holds its calls."""
    seen: dict[str, dict[str, set[str | int]]] = {}
    for op, facts in calls:
        for name, value in facts.items():
            seen.setdefault(op, {}).setdefault(name, set()).add(value)

    def hull(name: str, values: set[str | int]) -> Allowed:
        ordered = tuple(sorted(values))
        return ordered if name in NAMES else Range(int(ordered[0]), int(ordered[-1]))

    return tuple(
        Scope(op, tuple((name, hull(name, values)) for name, values in facts.items()))
        for op, facts in seen.items()
    )


def either_of(values: Sequence[object]) -> str:
    """List some choices in words."""
    *others, last = map(str, values)
    return f"{', '.join(others)} or {last}" if others else last
