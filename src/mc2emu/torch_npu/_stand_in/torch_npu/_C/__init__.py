"""The vendor's native module, of which programs name the process group."""

from functools import partial

from .._missing import within
from . import _distributed_c10d  # noqa: F401

__getattr__ = partial(within, __name__)
