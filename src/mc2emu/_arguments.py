"""Checks of simple arguments, with errors that name them."""

import math
import numbers
import re

import numpy as np

# Three zeros after a point may be thousands.
_WHOLE = re.compile(r"([+-]?\d{1,30}|[1-9]\d{0,2}(?:,\d{3}){1,9})(?:\.00?)?", re.ASCII)


def whole_number(value: object, argument: str, least: int, most: float = math.inf) -> int:
    """Return a Python or NumPy integer from `least` to `most`."""
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{argument} must be a whole number, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{argument} must be at least {least}, got {value}")
    if int(value) > most:
        raise ValueError(f"{argument} must be at most {most}, got {value}")
    return int(value)


def as_typed(value: object) -> object:
    """Read 2.0 or "1,024", from a file or a flag, as a whole number. Leave anything else."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    if isinstance(value, str) and (match := _WHOLE.fullmatch(value.strip())):
        return int(match[1].replace(",", ""))
    return value


def check_bool(value: object, argument: str) -> bool:
    """Return a Python or NumPy boolean."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{argument} must be True or False, got {value!r}")
    return bool(value)


def number_above(value: object, argument: str, bound: float, most: float = math.inf) -> float:
    """Return a real number above `bound`, and at most `most`."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{argument} must be a number, got {value!r}")
    if not bound < float(value) <= most:
        limit = f" and at most {most:g}" if most < math.inf else ""
        raise ValueError(f"{argument} must be above {bound:g}{limit}, got {value!r}")
    return float(value)
