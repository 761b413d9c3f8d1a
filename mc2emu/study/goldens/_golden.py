"""A call that has run on all ranks: its arguments, and its results as named arrays."""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self, cast, runtime_checkable

import numpy as np

from mc2emu.calls._call import Arguments, Call, Operator, bind
from mc2emu.formats._dtypes import Array
from mc2emu.formats._tensor import as_tensor
from mc2emu.fused._call import Fused
from mc2emu.machines._target import Target
from mc2emu.runtime._communicator import Communicator, perform
from mc2emu.runtime._spawn import spawn
from mc2emu.study.goldens._planes import device_arrays

# The results whose rows are not those of the first result.
_TABLES = "counts", "ordinals", "mm"


@runtime_checkable
class _NamesItsRows(Protocol):
    """What the fused and the expert-parallel calls tell of their results."""

    @property
    def result_names(self) -> tuple[str, ...]: ...

    def row_origins(self, rank: int, result: Any) -> tuple[Array | None, Array | None]: ...


class Golden(NamedTuple):
    """The call as the ranks agreed on it, and each rank's arguments, options included."""

    call: Call
    arguments: Sequence[Arguments]
    results: Sequence[Any]

    @classmethod
    def of(cls, operator: Operator, arguments: Sequence[Arguments], target: Target) -> Self:
        """Run a call on threads."""
        calls = [bind(operator, len(arguments), own, target) for own in arguments]
        done = spawn(lambda c: perform(c, calls[c.rank], arguments[c.rank]), len(arguments))
        return cls(done[0][0], arguments, [result for _, result in done])

    @property
    def fused(self) -> Fused | None:
        """The call, if an Mc2Msg can describe it."""
        return cast(Fused, self.call) if "msg" in self.call.request.operator.options else None

    @property
    def sums_its_input(self) -> bool:
        """Whether the result is the sum of the ranks' `x`."""
        return is_collective(self.call.request.operator) and self.call.turn.contract.reduces

    @property
    def names(self) -> tuple[str, ...]:
        """The names of what the operator returns, in order."""
        usual = self.call.result_names if isinstance(self.call, _NamesItsRows) else ("y",)
        return getattr(self.results[0], "_fields", usual)

    def arrays(self, result: Any) -> dict[str, Array]:
        """Name the arrays of a rank's result, or of a dump in the same form, the first first."""
        arrays: dict[str, Array] = {}
        parts = result if isinstance(result, tuple) else (result,)
        if len(parts) > len(self.names):
            raise ValueError(f"a dump has {len(parts)} parts, but the results are {self.names}")
        for name, x in zip(self.names, parts, strict=False):
            for suffix, array in device_arrays(as_tensor(x)).items() if x is not None else ():
                is_first = name == self.names[0] and suffix
                arrays.setdefault(suffix[1:] if is_first else name + suffix, array)
        return arrays

    def row_count(self, rank: int, name: str) -> int | None:
        """Count the rows of the first result, if the array of that name has the same rows."""
        result = self.results[rank]
        first = result[0] if isinstance(result, tuple) else result
        return (
            None
            if name in _TABLES or name.endswith("tensor_scale")
            else math.prod(first.shape[:-1])
        )

    def row_origins(self, rank: int) -> tuple[Array | None, Array | None]:
        """Return the turn of each row of a rank's result, and the rank that it comes from."""
        if isinstance(self.call, _NamesItsRows):
            return self.call.row_origins(rank, self.results[rank])
        turn = self.call.turn
        if not (self.call.uneven and turn.shape) or len(blocks := turn.holdings(rank)[1]) < 2:
            return None, None
        rows = [turn.lengths[block] * math.prod(turn.shape[:-1]) for block in blocks]
        return None, np.arange(len(blocks)).repeat(rows)


def is_collective(operator: Operator) -> bool:
    """Tell whether an operator takes one tensor, which is its payload."""
    return len(operator.family.operands) == 1


def parameters(operator: Operator) -> tuple[list[str], list[str], set[str]]:
    """Name an operator's positional arguments, those that it needs, and all that it takes."""
    positional = needed = list(operator.family.operands)
    if is_collective(operator):
        return positional, needed, {*positional, *operator.options, "seed"}
    if method := getattr(Communicator, operator.name, None):
        _, *own = inspect.signature(method).parameters.values()
        positional = [x.name for x in own if x.kind is x.POSITIONAL_OR_KEYWORD]
        needed = [x.name for x in own if x.default is x.empty and x.kind is not x.VAR_KEYWORD]
    return positional, needed, {*positional, *needed, *operator.options}
