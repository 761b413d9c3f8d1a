"""For tests: a check of a kernel's output, the measure of error, real data and the machines."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mc2emu._arguments import one_of, whole_number
from mc2emu._operators import OPERATORS
from mc2emu.calls._call import Operator
from mc2emu.formats._tensor import Tensor, as_tensor, decoded
from mc2emu.machines._files import BUILTIN_MACHINES, MachineLike, parse_machine
from mc2emu.machines._machine import Machine
from mc2emu.machines._target import target_of
from mc2emu.study._inputs import gpt2_sample
from mc2emu.study._measures import Errors, measure
from mc2emu.study.goldens._dumps import compare_dumps
from mc2emu.study.goldens._golden import Golden, parameters

__all__ = ["Errors", "assert_matches", "builtin_machines", "gpt2_sample", "measure_error"]


def assert_matches(
    dumps: Sequence[Any] | Mapping[int, Any],
    op: str,
    inputs: Sequence[Any],
    *,
    machine: MachineLike | None = None,
    **options: Any,
) -> None:
    """Raise AssertionError unless the dumps match the result of `op` on `inputs`, bit for bit.

    `inputs` has an entry for each rank: its tensor, a tuple of the method's positional arguments,
    or a dict of arguments by name. `options` are for all ranks, but a list of tensors has each
    rank's. `dumps` is a list with an entry for each rank, or a dict for some ranks: the first
    result, or a tuple of results in which None is skipped.

    With a `machine` the result has that machine's bits, and where it adds in order of arrival, any
    such order passes. The message says where the dumps are wrong, and names any common kernel bugs
    that would explain them.
    """
    __tracebackhide__ = True
    operator = OPERATORS[one_of(op, "op", OPERATORS)]
    if isinstance(inputs, Mapping):
        raise TypeError("inputs must be a list with an entry for each rank, got a dict")
    if not isinstance(dumps, Mapping) and len(dumps) != len(inputs):
        raise ValueError(
            f"there are {len(dumps)} dumps for {len(inputs)} inputs; inputs has an entry for each "
            "rank, such as zip(a, b) gives, and a dict of dumps checks only some ranks"
        )
    by_rank = dumps if isinstance(dumps, Mapping) else dict(enumerate(dumps))
    if not by_rank or not len(inputs):
        raise ValueError("dumps or inputs is empty, so there is nothing to compare")
    for rank in by_rank:
        whole_number(rank, "a rank in dumps", 0, len(inputs) - 1)

    arguments = [_arguments(operator, inputs, options, rank) for rank in range(len(inputs))]
    golden = Golden.of(operator, arguments, target_of(machine))
    verdict = compare_dumps(golden, {rank: golden.arrays(x) for rank, x in by_rank.items()})
    if verdict.mismatches:
        raise AssertionError("\n".join(f"{label}: {x}" for label, x in verdict.lines().items()))


def measure_error(result: Tensor | Sequence[Tensor], exact: Any) -> Errors:
    """Measure a result against its exact values, as `run` and `compare` do.

    `result` may be a list with each rank's, and `exact` is then one array for all, or such a list.

    >>> round(measure_error(np.float32([[3, 4.05]]), [[3, 4]]).sqnr_db)
    40
    """
    is_each = isinstance(result, list | tuple)
    results = [
        decoded(as_tensor(x)) for x in (result if isinstance(result, Sequence) else [result])
    ]
    each = exact if is_each and isinstance(exact, list | tuple) else [exact] * len(results)
    ideals = [np.asarray(decoded(as_tensor(x)), np.float64) for x in each]
    if (shapes := [x.shape for x in results]) != (
        wanted := [x.shape for x in ideals]
    ) or not shapes:
        raise ValueError(f"result and exact must have the same shapes, got {shapes} and {wanted}")
    return measure(results, ideals)


def builtin_machines() -> dict[str, Machine]:
    """Return the built-in machines by name."""
    return {name: parse_machine(name) for name in BUILTIN_MACHINES}


def _arguments(
    operator: Operator, inputs: Sequence[Any], options: Mapping[str, Any], rank: int
) -> dict[str, Any]:
    """Return one rank's arguments by name."""
    (positional, needed, known), own = parameters(operator), inputs[rank]
    if not isinstance(own, Mapping):
        own = own if isinstance(own, list | tuple) else [own]
        if len(own) > len(positional):
            raise TypeError(
                f"{operator.name} takes {', '.join(positional)}, but rank {rank}'s entry of inputs "
                f"has {len(own)} items"
            )
        own = dict(zip(positional, own, strict=False))
    if twice := own.keys() & options.keys():
        raise TypeError(f"{min(twice)} is both in inputs and an option")
    arguments = dict(own)
    for name, x in options.items():
        is_each = isinstance(x, list | tuple) and any(getattr(item, "shape", ()) for item in x)
        if is_each and len(x) != len(inputs):
            raise ValueError(f"{name} as a list must have a tensor for each of {len(inputs)} ranks")
        arguments[name] = x[rank] if is_each else x
    operator.check_options(arguments.keys() - known)
    if lacking := [name for name in needed if name not in arguments]:
        raise TypeError(
            f"{operator.name} needs {lacking[0]}, in each rank's entry of inputs or as an option"
        )
    return arguments
