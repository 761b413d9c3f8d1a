"""Checks of scalar arguments. Each error names the argument."""

import math
import numbers
import re
from collections.abc import Collection, Sequence

import numpy as np

# "2.0" and "2.00" match, but not "2.000", whose point may be a thousands separator.
_WHOLE = re.compile(r"([+-]?\d{1,30}|[1-9]\d{0,2}(?:,\d{3}){1,9})(?:\.00?)?", re.ASCII)


def whole_number(value: object, argument: str, least: int, most: float = math.inf) -> int:
    """Check that `value` is an integer from `least` to `most`, and return it as an int."""
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{argument} must be a whole number, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{argument} must be at least {least}, got {value}")
    if int(value) > most:
        raise ValueError(f"{argument} must be at most {most}, got {value}")
    return int(value)


def parse_int(value: object) -> object:
    """Convert 2.0 or "1,024", from a file or a flag, to an int. Return other values unchanged."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    if isinstance(value, str) and (match := _WHOLE.fullmatch(value.strip())):
        return int(match[1].replace(",", ""))
    return value


def check_given(**values: object) -> None:
    """Raise if any of these arguments is None."""
    for name, value in values.items():
        if value is None:
            raise TypeError(f"{name} must be given, got None")


def check_bool(value: object, argument: str) -> bool:
    """Check that `value` is a Python or NumPy boolean, and return it as a bool."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{argument} must be True or False, got {value!r}")
    return bool(value)


def number_above(value: object, argument: str, bound: float, most: float = math.inf) -> float:
    """Check that `bound` < `value` <= `most`, and return the value as a float."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{argument} must be a number, got {value!r}")
    if not bound < float(value) <= most:
        limit = f" and at most {most:g}" if most < math.inf else ""
        raise ValueError(f"{argument} must be above {bound:g}{limit}, got {value!r}")
    return float(value)


def one_of(value: object, argument: str, names: Collection[str]) -> str:
    """Check that `value` is one of some names, in either case, and return that name."""
    for name in names:
        if name.lower() == str(value).lower():
            return name
    choices = either_of([*map(repr, names)]) if len(names) < 3 else f"one of {', '.join(names)}"
    raise ValueError(f"{argument} must be {choices}, got {value!r}")


def either_of(values: Sequence[object]) -> str:
    """Join values as "a, b or c"."""
    *others, last = map(str, values)
    return f"{', '.join(others)} or {last}" if others else last


def parse_deterministic(value: object, argument: str) -> bool | str:
    """Check one of HCCL's levels of determinism."""
    if not isinstance(value, str):
        return check_bool(value, argument)
    if value != "strict":
        raise TypeError(f'{argument} must be True or False, or "strict"; got {value!r}')
    return value
