"""The code under test: two ways to end a tensor-parallel MLP."""

from typing import Any

import mc2emu


def down_projection(comm: mc2emu.Communicator, x: Any, weight: Any) -> Any:
    """Multiply this rank's shard of the hidden columns, and sum over the ranks."""
    return comm.matmul_all_reduce(x, weight)


def sum_in_int8(comm: mc2emu.Communicator, product: Any) -> Any:
    """Sum products that are already computed, at half the bytes."""
    return comm.all_reduce(mc2emu.quantize(product, "int8"))
