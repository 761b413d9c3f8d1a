"""The schemes of a comparison: an algorithm, formats and options, perhaps under a name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from mc2emu.algorithms._schedule import ScheduleError

_T = TypeVar("_T")
SchemeOptions: TypeAlias = Mapping[str, Any]

EVERY_SCHEMES_OPTIONS = "algorithm", "format", "scale_rule"
# A scheme may have the further options only if its operator takes them.
SCHEME_OPTIONS = (
    *EVERY_SCHEMES_OPTIONS,
    *("wire_format", "partial_format", "gather_format"),
    *("out_dtype", "deterministic", "tile_m", "comm_mode"),
)


@dataclass(frozen=True, eq=False)
class Scheme:
    """One way to make a call. A combination of `algorithms` and `formats` has no name."""

    name: str | None
    options: SchemeOptions

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Prefix errors raised in the block with the scheme's name."""
        try:
            yield
        except (ValueError, TypeError) as error:
            if self.name and type(error) in (ValueError, TypeError, ScheduleError):
                error.args = (f"scheme {self.name!r}: {error}",)
            raise


def several(
    arguments: Mapping[str, Any], name: str, default: object, parse: Callable[[Any], _T]
) -> list[_T]:
    """Read an argument that is one value or a list, and drop repeats."""
    value = default if arguments[name] is None else arguments[name]
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not (values := list(dict.fromkeys(map(parse, items)))):
        raise ValueError(f"{name} is empty")
    return values


def named_schemes(arguments: Mapping[str, Any], offered: Set[str]) -> list[Scheme]:
    """Read the argument `schemes`, for an operator with these options."""
    if (schemes := arguments["schemes"]) is None:
        return []
    if not isinstance(schemes, Mapping):
        raise TypeError(
            "schemes must map each name to its options, as in "
            f"{{'ring': {{'algorithm': 'doublering', 'format': 'int8'}}}}; got {schemes!r}"
        )
    if not schemes:
        raise ValueError("schemes is empty")
    return [_scheme(name, options, offered) for name, options in schemes.items()]


def chosen_baseline(
    arguments: Mapping[str, Any], named: Iterable[Scheme], offered: Set[str], machine: str
) -> Scheme | None:
    """Read the argument `baseline`. None stands for what `machine` runs by itself."""
    known = {scheme.name: scheme for scheme in named if scheme.name}
    if not isinstance(baseline := arguments["baseline"], str):
        name = machine if baseline is None else "baseline"
        if name in known:
            raise ValueError(
                f"scheme {name!r} has the name of the baseline's row; rename it, or make it the "
                f"baseline with baseline={name!r}"
            )
        return None if baseline is None else _scheme(name, baseline, offered)
    if baseline not in known:
        names = f"one of the schemes {', '.join(known)}" if known else "a scheme's name"
        raise ValueError(
            f"baseline must be {names}, or options as in algorithm=fullmesh format=int8 (a dict in "
            f"Python); got {baseline!r}"
        )
    return known[baseline]


def _scheme(name: object, options: object, offered: Set[str]) -> Scheme:
    if not isinstance(name, str) or not name:
        raise ValueError(f"a scheme's name must be a non-empty string, got {name!r}")
    if not isinstance(options, Mapping):
        raise TypeError(
            f"scheme {name!r} must be a mapping such as {{'format': 'int8'}}, got {options!r}"
        )
    allowed = [key for key in SCHEME_OPTIONS if key in {*EVERY_SCHEMES_OPTIONS, *offered}]
    for key in options:
        if key not in allowed:
            raise ValueError(
                f"scheme {name!r} has the option {key!r}, but may have {', '.join(allowed)}"
            )
    return Scheme(name, {key: value for key, value in options.items() if value is not None})
