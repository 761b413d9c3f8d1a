"""Checks a kernel's output from a device, as `mc2emu run --expect` does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mc2emu._arguments import one_of, whole_number
from mc2emu._operators import SUMS
from mc2emu.calls._call import bind
from mc2emu.calls._collective import payload_of
from mc2emu.formats._dtypes import Array
from mc2emu.formats._tensor import Tensor
from mc2emu.machines._files import MachineLike
from mc2emu.machines._target import target_of
from mc2emu.runtime._communicator import perform
from mc2emu.runtime._spawn import spawn
from mc2emu.study.goldens._case_folder import check_formats
from mc2emu.study.goldens._dumps import compare_dumps

__all__ = ["assert_matches"]


def assert_matches(
    dumps: Sequence[Array] | Mapping[int, Array],
    op: str,
    inputs: Sequence[Tensor],
    *,
    machine: MachineLike | None = None,
    **options: Any,
) -> None:
    """Raise AssertionError unless the dumps match the result of `op` on `inputs`, bit for bit.

    `dumps` is a list with one array per rank, or a dict from rank to array for a subset of ranks.
    `op` is quant_all_reduce, quant_reduce_scatter, all_reduce or reduce_scatter, and `options` are
    passed to it. With a `machine`, the result has that machine's bits. The message locates the
    first difference, and names any common kernel bugs that would explain the dumps.
    """
    __tracebackhide__ = True
    operator, target = SUMS[one_of(op, "op", SUMS)].check_options(options), target_of(machine)
    if not isinstance(dumps, Mapping) and len(dumps) != len(inputs):
        raise ValueError(
            f"there are {len(dumps)} dumps for {len(inputs)} inputs; "
            "to check a subset of ranks, pass a dict from rank to array"
        )
    by_rank = dumps if isinstance(dumps, Mapping) else dict(enumerate(dumps))
    if not by_rank or not len(inputs):
        raise ValueError("dumps or inputs is empty, so there is nothing to compare")
    for rank in by_rank:
        whole_number(rank, "a rank in dumps", 0, len(inputs) - 1)

    arguments = [{**options, "x": x} for x in inputs]
    calls = [bind(operator, len(inputs), own, target) for own in arguments]
    check_formats(turn := calls[0].turn)
    goldens = spawn(lambda c: perform(c, calls[c.rank], arguments[c.rank])[1], len(inputs))
    payloads = [payload_of(turn, own) for own in arguments]
    if (comparison := compare_dumps(turn, payloads, goldens, by_rank)).mismatches:
        raise AssertionError("\n".join(f"{label}: {x}" for label, x in comparison.lines().items()))
