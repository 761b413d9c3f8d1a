"""The base classes of the expert-parallel operators: a call, and one rank's work for it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mc2emu.algorithms._contracts import ALL_TO_ALL
from mc2emu.collectives._collective import Collective, collective
from mc2emu.formats._codec import Codec, fingerprints
from mc2emu.formats._dtypes import Array, DType
from mc2emu.fused._jobs import Job
from mc2emu.moe._carrier import Carrier
from mc2emu.moe._wire import RowWire
from mc2emu.moe._workload import Maker, RoutedLoad

Arguments = Mapping[str, Any]

# A router is unbalanced if its busiest rank gets this many times the mean.
_UNBALANCED = 1.5
_NAMES_IN_ERRORS = {"row_bytes": "bytes in a row", "extras": "optional tensors"}


class ChipTraits(NamedTuple):
    """The differences between chips that change a result's bits."""

    own_quantizers: bool = False  # whether dispatch has its own kernels for block and MX formats
    sums_by_slot: bool = False  # whether a server adds its rows in slot order, not expert order


@dataclass(frozen=True, kw_only=True)
class Routed:
    """An expert-parallel call: all that determines its traffic and its time, but no tensors."""

    overlaps: ClassVar[bool] = False  # whether communication overlaps computation
    # The fields that the ranks do not compare. They may differ by rank, or are known only after the
    # ranks have exchanged their tables.
    private: ClassVar[tuple[str, ...]] = ("tokens", "balanced", "jobs", "converts")

    op: str
    turn: Collective  # an all-to-all of bytes; exchange() fills in its shape
    dtype: str
    hidden: int  # the elements in a row that travels
    format: str
    codec: Codec | None
    scale_rule: str
    row_bytes: int
    converts: bool  # whether the call quantizes or casts the rows
    experts: int
    comm_mode: str | None = None
    tokens: int = 0  # the largest number on any rank
    balanced: bool = True
    jobs: tuple[Job, ...] = ()  # each has the row count of its busiest rank

    def agreed(self) -> dict[str, Any]:
        """Return what must be the same on all ranks."""
        names = (key.name for key in fields(self) if key.name not in (*self.private, "op", "turn"))
        agreed = {_NAMES_IN_ERRORS.get(name, name): getattr(self, name) for name in names}
        return agreed | {"codec": fingerprints(self.codec)}

    def describe(self) -> dict[str, Any]:
        """Return the options as text, as Collective.describe does."""
        return self.turn.describe() | {"format": self.format, "scale_rule": self.scale_rule}

    def sizes(self) -> dict[str, int]:
        """Return the call's dimensions, under the names that machine files use."""
        return {"h": self.hidden, "experts": self.experts, "tokens": self.tokens}

    def exchange(self, counts: Array, row_bytes: int | None = None) -> Collective:
        """Return the all-to-all in which rank s sends counts[s, d] rows to rank d."""
        width = self.row_bytes if row_bytes is None else row_bytes
        return replace(self.turn, shape=(width,), lengths=tuple(counts.ravel().tolist()))


class RoutedWork(ABC):
    """One rank's checked arguments. The ranks exchange `table`, which says where rows go."""

    call: Routed
    table: Any
    keeps_format: ClassVar[bool] = False  # whether the result stays in the comm_format
    npu_int8: ClassVar[str] = "int8"  # the format in which the NPU sends int8
    multiplies: ClassVar[bool] = False  # whether it has a matmul, and so uses a workload's `n`
    x_axes: ClassVar[dict[str, int]] = {"hidden": 1}  # the axis of x for each workload size

    @abstractmethod
    def __init__(
        self, op: str, rank: int, ranks: int, given: Arguments, traits: ChipTraits
    ) -> None: ...

    @classmethod
    @abstractmethod
    def sample(cls, load: RoutedLoad, rank: int, make: Maker) -> dict[str, Any]:
        """Generate a rank's arguments for a workload."""

    @abstractmethod
    def route(self, tables: Sequence[Any]) -> Routed:
        """Return the call with its jobs, given all ranks' tables. Errors raise on every rank."""

    @abstractmethod
    def do(self, job: Job, carrier: Carrier) -> None:
        """Run one job."""

    @abstractmethod
    def result(self) -> Any:
        """Return what the operator returns, once all jobs are done."""


def wire_fields(
    op: str, ranks: int, dtype: DType | str, hidden: int, wire: RowWire, rule: str, given: Arguments
) -> dict[str, Any]:
    """Return the fields of a call that say how its rows travel."""
    options = {"algorithm": given.get("algorithm")}
    return {
        "op": op,
        "turn": collective(ALL_TO_ALL, ranks, (0, 0), np.dtype(np.uint8), "floor", options),
        "dtype": str(dtype),
        "hidden": hidden,
        "format": wire.name,
        "codec": wire.codec,
        "scale_rule": rule,
        "row_bytes": wire.row_bytes,
        "converts": wire.converts,
    }


def is_balanced(received: Array) -> bool:
    """Tell whether ranks with these numbers of rows have about the same work."""
    return bool(received.max() <= _UNBALANCED * received.mean())
