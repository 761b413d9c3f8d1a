"""One operator on real ranks, from the input files to the output files."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mc2emu.formats._tensor import Tensor
from mc2emu.runtime._communicator import Communicator, links_of
from mc2emu.runtime._control import exchange_objects
from mc2emu.runtime._recorder import Recorder
from mc2emu.study import _rankfiles
from mc2emu.study._atomic import check_writable
from mc2emu.study._blame import InputError, blaming_input, together
from mc2emu.study._files import suffix_of
from mc2emu.study._inputs import Source
from mc2emu.study._report import Report
from mc2emu.study._trace import write_trace


class Outcome(NamedTuple):
    """What happened on one rank."""

    inputs: Mapping[str, Any]
    result: Tensor
    bytes_sent: int
    host_seconds: float
    recorder: Recorder


@dataclass(frozen=True)
class Experiment(ABC):
    """An operator with its keyword options, on what its sources provide."""

    op: str
    sources: Mapping[str, Source]
    options: Mapping[str, Any]
    output: str | None
    trace: str | None

    @abstractmethod
    def arguments(self, inputs: Mapping[str, Any], ranks: int) -> dict[str, Any]:
        """Return a rank's arguments, having checked them and their schedule."""

    @abstractmethod
    def judge(self, outcomes: Sequence[Outcome]) -> Report:
        """Report on every rank's outcome."""

    def ranks(self) -> int:
        """Return the number of ranks to use if the user names none."""
        return next(iter(self.sources.values())).ranks()

    def check(self, ranks: int) -> None:
        """Raise what is wrong with the files or with rank 0's call, without starting any rank."""
        for source in self.sources.values():
            for rank in range(1, len(source.files(ranks))):
                source.read(rank, ranks)
        self._prepare({name: s.read(0, ranks)[0] for name, s in self.sources.items()}, 0, ranks)

    def run(self, comm: Communicator) -> list[Outcome]:
        """Take this rank's part. Rank 0 gets every rank's outcome, and the others none."""
        links, inputs = links_of(comm), {}
        for name, source in self.sources.items():
            provided = together(comm, partial(source.read, comm.rank, comm.size))
            [inputs[name]] = exchange_objects(links, provided).values()
        arguments = together(comm, partial(self._prepare, inputs, comm.rank, comm.size))

        links.recorder = recorder = Recorder(keeps_products=True)
        start = time.perf_counter()
        try:
            result = getattr(comm, self.op)(**arguments)
        except (ValueError, TypeError) as error:
            if links.closed:
                raise
            raise InputError(str(error)) from error
        seconds = time.perf_counter() - start
        result = np.stack(result) if isinstance(result, tuple) else result

        own = Outcome(inputs, result, comm.stats.bytes_sent, seconds, recorder)
        outcomes = list(exchange_objects(links, {0: own}).values())
        if self.output is not None and _rankfiles.per_rank(self.output):
            together(comm, partial(_rankfiles.write_own, self.output, comm.rank, result))
        if outcomes:
            with blaming_input():
                self._write(outcomes)
        return outcomes

    def _prepare(self, inputs: Mapping[str, Any], rank: int, ranks: int) -> dict[str, Any]:
        written = []
        if self.output is not None and (rank == 0 or _rankfiles.per_rank(self.output)):
            written.append(_rankfiles.path_of(self.output, rank))
            suffix_of(written[0])
        if self.trace is not None and rank == 0:
            written.append(_rankfiles.path_of(self.trace, rank))
        taken = {path.resolve() for s in self.sources.values() for path in s.files(ranks)}
        for path in written:
            check_writable(path)
            if path.resolve() in taken:
                raise ValueError(f"writing {path} would overwrite another file of this run")
            taken.add(path.resolve())
        return self.arguments(inputs, ranks)

    def _write(self, outcomes: Sequence[Outcome]) -> None:
        if self.output is not None and not _rankfiles.per_rank(self.output):
            _rankfiles.write_all(self.output, [outcome.result for outcome in outcomes])
        if self.trace is not None:
            slices = [outcome.recorder.slices for outcome in outcomes]
            write_trace(_rankfiles.path_of(self.trace, 0), slices)
