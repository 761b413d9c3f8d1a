"""Checks a kernel's output from a device, as `mc2emu run --expect` does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mc2emu._arguments import whole_number
from mc2emu._operators import SUMS, bind_collective, operator_named
from mc2emu.formats._dtypes import Array
from mc2emu.formats._tensor import Tensor, payload_of
from mc2emu.runtime._communicator import perform
from mc2emu.runtime._spawn import spawn
from mc2emu.study.goldens._case_folder import check_formats
from mc2emu.study.goldens._dumps import compare_dumps

__all__ = ["assert_matches"]


def assert_matches(
    dumps: Sequence[Array] | Mapping[int, Array], op: str, inputs: Sequence[Tensor], **options: Any
) -> None:
    """Raise AssertionError unless the dumps match the result of `op` on `inputs`, bit for bit.

    `dumps` is a list with one array per rank, or a dict from rank to array for a subset of ranks.
    `op` is quant_all_reduce, quant_reduce_scatter, all_reduce or reduce_scatter, and `options` are
    passed to it. The message locates the first difference, and names any common kernel bugs that
    would explain the dumps.
    """
    __tracebackhide__ = True
    operator_named(op, SUMS, options)
    payloads = [payload_of(x) for x in inputs]
    if not isinstance(dumps, Mapping) and len(dumps) != len(inputs):
        raise ValueError(
            f"there are {len(dumps)} dumps for {len(inputs)} inputs; "
            "to check a subset of ranks, pass a dict from rank to array"
        )
    by_rank = dumps if isinstance(dumps, Mapping) else dict(enumerate(dumps))
    if not by_rank or not payloads:
        raise ValueError("dumps or inputs is empty, so there is nothing to compare")
    for rank in by_rank:
        whole_number(rank, "a rank in dumps", 0, len(inputs) - 1)

    tensors = [x for x, _, _ in payloads]
    calls = [
        bind_collective(op, len(inputs), x.shape, kind, rule, options, SUMS)
        for x, kind, rule in payloads
    ]
    check_formats(calls[0])
    goldens = spawn(lambda c: perform(c, calls[c.rank], tensors[c.rank])[1], len(inputs))
    if (comparison := compare_dumps(calls[0], tensors, goldens, by_rank)).mismatches:
        raise AssertionError("\n".join(f"{label}: {x}" for label, x in comparison.lines().items()))
