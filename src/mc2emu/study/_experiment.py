"""One collective on real ranks, from the input files to the output files."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mc2emu.collectives._collective import Collective, gathering, reduction
from mc2emu.formats._dtypes import kernel_input
from mc2emu.formats._format import Encoding, Format
from mc2emu.formats._quantize import quantize
from mc2emu.formats._tensor import QuantizedTensor, Tensor
from mc2emu.runtime._communicator import Communicator, links_of, payload_of
from mc2emu.runtime._control import exchange_objects, share_object
from mc2emu.runtime._errors import name_ranks
from mc2emu.study import _rankfiles
from mc2emu.study._atomic import check_writable
from mc2emu.study._files import suffix_of
from mc2emu.study._inputs import Source

_T = TypeVar("_T")


class InputError(Exception):
    """A file or a flag is at fault. In a job, every rank raises it."""


@contextmanager
def blaming_input() -> Iterator[None]:
    """Turn what a bad file or flag raises into InputError."""
    try:
        yield
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        raise InputError(f"{place}{error.strerror or error}") from error
    except (ValueError, TypeError, MemoryError) as error:
        raise InputError(str(error) or "out of memory") from error


def together(comm: Communicator, action: Callable[[], _T]) -> _T:
    """Let each rank act by itself, and raise InputError on all if any met a bad file or flag."""
    complaint = None
    try:
        with blaming_input():
            result = action()
    except InputError as error:
        complaint = str(error)
    complaints = share_object(links_of(comm), complaint)
    if first := next(filter(None, complaints), None):
        ranks = [rank for rank, other in enumerate(complaints) if other == first]
        raise InputError(first if ranks[0] == 0 else f"{name_ranks(ranks)}: {first}")
    return result


class Outcome(NamedTuple):
    """What happened on one rank."""

    original: Tensor
    result: Tensor
    bytes_sent: int
    host_seconds: float


@dataclass(frozen=True)
class Experiment:
    """A collective with its keyword options, on a source's tensors converted to `format`."""

    op: str
    source: Source
    format: Encoding | None
    scale_rule: str | None
    options: Mapping[str, Any]
    output: str | None

    def check(self, ranks: int) -> None:
        """Raise whatever rank 0 would find wrong, without starting any rank."""
        self._prepare(self.source.read(0, ranks)[0], 0, ranks)

    def run(self, comm: Communicator) -> list[Outcome]:
        """Take this rank's part. Rank 0 gets every rank's outcome, and the others none."""
        links = links_of(comm)
        provided = together(comm, lambda: self.source.read(comm.rank, comm.size))
        [original] = exchange_objects(links, provided).values()
        payload = together(comm, lambda: self._prepare(original, comm.rank, comm.size))

        start, sent = time.perf_counter(), comm.stats.bytes_sent
        try:
            result = getattr(comm, self.op)(payload, **self.options)
        except (ValueError, TypeError) as error:
            if links.closed:
                raise
            raise InputError(str(error)) from error
        own = Outcome(original, result, comm.stats.bytes_sent - sent, time.perf_counter() - start)

        outcomes = list(exchange_objects(links, {0: own}).values())
        if self.output is not None and _rankfiles.per_rank(name := self.output):
            together(comm, lambda: _rankfiles.write_own(name, comm.rank, result))
        elif self.output is not None and outcomes:
            with blaming_input():
                _rankfiles.write_all(self.output, [outcome.result for outcome in outcomes])
        return outcomes

    def payload(
        self, original: Tensor, quantizer: Callable[..., QuantizedTensor] = quantize
    ) -> Tensor:
        """Convert a rank's tensor to what it hands to the collective."""
        if isinstance(original, QuantizedTensor):
            if self.format is not None and self.format != original.format:
                raise ValueError(f"the input is already {original.format}; leave out --format")
            rule = self.scale_rule or original.scale_rule
            return QuantizedTensor(
                original.data, original.scales, original.format, original.shape, rule
            )
        values = kernel_input(original, "the input")
        if isinstance(self.format, Format):
            return quantizer(values, self.format, self.scale_rule or "floor")
        if self.scale_rule not in (None, "floor"):
            raise ValueError("--scale-rule is for a quantized payload; give a quantized --format")
        if self.format is None:
            return original if self.op == "all_gather" else values
        with np.errstate(over="ignore"):
            return values.astype(self.format)

    def call(self, payload: Tensor, ranks: int) -> Collective:
        """Return the call that a payload makes."""
        x, encoding, scale_rule = payload_of(payload)
        if self.op == "all_gather":
            return gathering(ranks, x.shape, encoding, scale_rule, **self.options)
        return reduction(self.op, ranks, x.shape, encoding, scale_rule, **self.options)

    def _prepare(self, original: Tensor, rank: int, ranks: int) -> Tensor:
        if self.output is not None and (rank == 0 or _rankfiles.per_rank(self.output)):
            path = _rankfiles.path_of(self.output, rank)
            suffix_of(path)
            check_writable(path)
        payload = self.payload(original)
        self.call(payload, ranks).trace()  # the checker's time is not the collective's
        return payload
