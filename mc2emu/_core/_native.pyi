from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

class Encoding:
    @staticmethod
    def plain(dtype: str, /) -> Encoding: ...
    @staticmethod
    def scaled(
        element: str,
        scale: str,
        group: int,
        limit: float,
        tensor_scale: float,
        ceil: bool,
        stochastic: bool,
        /,
    ) -> Encoding: ...
    @staticmethod
    def combine(dtype: str, rounds: bool, /) -> Encoding: ...
    def times(self, tensor_scale: float, /) -> Encoding: ...

_Buffers = tuple[Encoding, Sequence[NDArray[np.uint8]]]

def add(
    terms: Sequence[_Buffers],
    outs: Sequence[_Buffers],
    width: int,
    start: int,
    count: int,
    from_zero: bool,
    rounding: Encoding | None,
    key: int,
) -> None:
    """Decode the terms, add them in order and encode the sum into each out, without the GIL."""

def add_rows(
    sources: Sequence[_Buffers],
    out: _Buffers,
    width: int,
    picks: NDArray[np.int64],
    weights: NDArray[np.float32] | None,
) -> None:
    """Do that for each row of `out`, with the weighted rows that it picks. Planes are 2-D.

    A third plane has each row's tensor scale.
    """

def largest(dtype: Encoding, rows: NDArray[np.uint8], out: NDArray[np.float32]) -> None:
    """Find the largest finite magnitude in each row of a plain dtype, or 0."""

_Bits = tuple[str, NDArray[np.unsignedinteger]]

def add_products(a: _Bits, b: _Bits, sums: NDArray[np.float32], block: int, threads: int) -> None:
    """Add a @ b to the sums in the Cube's order, without the GIL. Operands have any strides."""

MULTIPLY: int  # the address of the same for C++; see product.h

def paths() -> list[str]:
    """List the kernel paths that this CPU can run, slowest first."""

def path() -> str:
    """Name the kernel path in use: the fastest, unless use_path() was called."""

def use_path(name: str, /) -> None:
    """Switch kernel path, for tests and benchmarks."""
