"""The vendor's native module. Programs import the process group from it."""

from functools import partial

from .._missing import placeholder
from . import _distributed_c10d  # noqa: F401

__getattr__ = partial(placeholder, __name__)
