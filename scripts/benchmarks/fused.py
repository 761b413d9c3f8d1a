"""The fused operators: how much they overlap, and what they add to the matmul."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import mc2emu
from benchmarks.harness import Figures, Row, on_ranks, race

OVERLAPS = {"matmul_all_reduce": 0.7, "matmul_reduce_scatter": 0.7, "all_gather_matmul": 0.8}
DTYPES = {"bfloat16": 1.2, "int8": 1.5}
BLAS: dict[str, Any] = {"accumulate": "float32"}  # like the peer


def rows(other_mpis: Sequence[str]) -> Iterator[Row]:
    ms = on_ranks(overlap, 2)
    for op, target in OVERLAPS.items():
        yield Row(f"`{op}`, paced, 8 turns", ms[f"{op} 8"], "1 turn", ms[f"{op} 1"], target)
    ms = on_ranks(matmul, 2)
    for dtype, target in DTYPES.items():
        work = f"`matmul_all_reduce`, 4096 cubed, {dtype}, by BLAS"
        yield Row(work, ms[dtype], "NumPy's float32 matmul", ms["NumPy"], target)


def overlap(comm: mc2emu.Communicator) -> Figures:
    """Pace the link so that the bytes take as long as the operator's matmul alone does."""
    rng = np.random.default_rng(comm.rank)
    figures: Figures = {}
    m, k, n = 8192, 2048, 2048
    for op in OVERLAPS:
        own_rows = m // comm.size if op == "all_gather_matmul" else m
        cut_rows = m if op == "matmul_all_reduce" else m // comm.size
        a, b = (rng.standard_normal(shape).astype("bfloat16") for shape in [(own_rows, k), (k, n)])
        before = comm.stats.bytes_sent
        getattr(comm, op)(a, b)
        sent = comm.stats.bytes_sent - before
        product = partial(np.matmul, np.resize(a, (m, k)).astype("f4"), b.astype("f4"))
        alone_ms = race({"": product}, comm, rounds=5)[""]
        with mc2emu.Communicator(link_gb_per_s=sent / alone_ms / 1e6) as paced:
            cuts = {
                f"{op} {t}": partial(getattr(paced, op), a, b, tile_m=cut_rows // t, **BLAS)
                for t in (8, 1)
            }
            figures |= race(cuts, comm, rounds=5)
    return figures


def matmul(comm: mc2emu.Communicator) -> Figures:
    values = np.random.default_rng(comm.rank).integers(-127, 128, (2, 4096, 4096))
    works = {
        dtype: partial(comm.matmul_all_reduce, *values.astype(dtype), **BLAS) for dtype in DTYPES
    }
    return race(works | {"NumPy": partial(np.matmul, *values.astype(np.float32))}, comm, rounds=5)
