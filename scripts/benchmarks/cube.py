"""A matmul in the Cube's order, beside NumPy's BLAS, on one core."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

import mc2emu
from benchmarks.harness import Figures, Row, on_ranks, race, usage
from mc2emu.npu._matmul import Matmul

# m, k and n, whether b is stored as (n, k), the peer's dtype, and the target.
CASES = [
    (2048, 2048, 2048, False, "float64", 1.0),
    (1, 4096, 4096, False, "float32", 1.0),
    (1, 4096, 4096, True, "float32", None),
    (16, 4096, 4096, False, "float32", None),
]
PROGRAM = """
import mc2emu, ml_dtypes, numpy
a, b = numpy.ones((2, 4096, 4096), "bfloat16")
mc2emu.spawn(lambda comm: {}, 1)
"""


def rows(other_mpis: Sequence[str]) -> Iterator[Row]:
    ms = on_ranks(products, 1)
    for index, (m, k, n, transposed, dtype, target) in enumerate(CASES):
        work = f"bfloat16 matmul, {m} x {k} x {n}" + ", `b` transposed" * transposed
        ours, theirs = ms[f"ours {index}"], ms[f"peer {index}"]
        yield Row(work, ours, f"NumPy, {dtype}", theirs, target, in_manual=target is not None)
    calls = "comm.matmul_all_reduce(a, b)", "a.copy()"
    used, needed = (usage([sys.executable, "-c", PROGRAM.format(call)]).mib for call in calls)
    work = "Memory besides operands and result, 4096 cubed"
    yield Row(work, used - needed, "The allowance", 64, 1.0, "MiB")


def multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return Matmul(a, b, {}).whole(a.dtype)


def products(comm: mc2emu.Communicator) -> Figures:
    rng = np.random.default_rng(0)
    figures: Figures = {}
    for index, (m, k, n, transposed, dtype, _) in enumerate(CASES):
        a, b = rng.standard_normal((m, k)), rng.standard_normal((k, n))
        b = np.asfortranarray(b) if transposed else b
        ours = partial(multiply, a.astype("bfloat16"), b.astype("bfloat16"))
        peer = partial(np.matmul, a.astype(dtype), b.astype(dtype))
        figures |= race({f"ours {index}": ours, f"peer {index}": peer}, rounds=9 if m > 16 else 99)
    return figures
