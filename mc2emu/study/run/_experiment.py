"""One operator on real ranks, from the input files to the output files."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from mc2emu._memory import require_memory, within_free_memory
from mc2emu._operators import AnyCall
from mc2emu.files import _rankfiles
from mc2emu.files._atomic import Writer, check_no_overwrite, check_writable, staged_write
from mc2emu.files._rankfiles import Shape, path_of
from mc2emu.files._tensors import suffix_of
from mc2emu.files._trace import write_trace
from mc2emu.formats._codec import Codec
from mc2emu.formats._tensor import Tensor
from mc2emu.machines._chips import parse_device
from mc2emu.machines._files import machine_file, parse_machine
from mc2emu.machines._machine import Machine
from mc2emu.runtime._communicator import Communicator, links_of, perform
from mc2emu.runtime._control import exchange_objects
from mc2emu.runtime._timeline import HostTimeline
from mc2emu.study._input_errors import InputError, on_all_ranks, on_rank_0
from mc2emu.study._inputs import Source
from mc2emu.study._measures import CHECKED_BYTES, share_differing
from mc2emu.study._text import counted
from mc2emu.study._wire_bytes import bfloat16_bytes
from mc2emu.study.run._report import Report
from mc2emu.timing._predict import predict

Call = TypeVar("Call", bound=AnyCall)


class Outcome(NamedTuple):
    """What happened on one rank."""

    inputs: Mapping[str, Any]
    result: Any
    bytes_sent: int
    host_seconds: float
    timeline: HostTimeline


@dataclass(frozen=True)
class Experiment(ABC, Generic[Call]):
    """An operator with its keyword options, and the sources of its inputs."""

    op: str
    sources: Mapping[str, Source]
    options: Mapping[str, Any]
    output: str | None
    trace: str | None
    machine: str
    as_device: bool

    @property
    def device(self) -> Machine | None:
        """The machine that supplies the defaults under --as-device, or else None."""
        return parse_device(self.machine if self.as_device else None)

    @property
    def codecs(self) -> list[Codec]:
        """The user's codecs that inputs or results may be encoded with."""
        return [x for x in [self.options.get("comm_format")] if isinstance(x, Codec)]

    @abstractmethod
    def bind(self, inputs: Mapping[str, Any], ranks: int) -> tuple[Call, Any]:
        """Return a rank's call and its operands, having checked them and the schedule."""

    @abstractmethod
    def assess(self, call: Call, operands: Any, outcomes: Sequence[Outcome]) -> Report:
        """Check all ranks' outcomes against the reference. `call` and `operands` are rank 0's."""

    @abstractmethod
    def elements(self, shapes: Mapping[str, Shape], ranks: int) -> int:
        """Count the elements of all ranks' inputs and results, from one rank's input shapes."""

    def ranks(self) -> int:
        """Return the number of ranks to use if the user names none."""
        return next(iter(self.sources.values())).ranks()

    def check(self, ranks: int) -> None:
        """Raise if the files or rank 0's call are invalid, without starting any rank."""
        self._check_generated_size(ranks)
        for source in self.sources.values():
            for rank in range(1, min(ranks, len(source.files(ranks)))):
                source.read(rank, ranks)
        inputs: dict[str, Any] = {}
        for name, source in self.sources.items():
            inputs[name] = source.after(inputs).read(0, ranks)[0]
        self._prepare(inputs, 0, ranks)

    def run(self, comm: Communicator) -> list[Report]:
        """Run on this rank. Return [report] on rank 0, and [] on the others."""
        links = links_of(comm)
        inputs: dict[str, Any] = {}
        on_rank_0(comm, partial(self._check_generated_size, comm.size))
        for name, source in self.sources.items():
            provided = on_all_ranks(comm, partial(source.after(inputs).read, comm.rank, comm.size))
            [inputs[name]] = exchange_objects(links, provided, self.codecs).values()
        call, operands = on_all_ranks(comm, partial(self._prepare, inputs, comm.rank, comm.size))

        timeline = HostTimeline(keeps_products=True, keeps_links=self.trace is not None)
        links.timeline = timeline
        start = time.perf_counter()
        try:
            call, result = perform(comm, call, operands, inputs.get("seed"))
        except (ValueError, TypeError) as error:
            if links.closed:
                raise
            raise InputError(str(error)) from error
        seconds = time.perf_counter() - start

        own = Outcome(inputs, result, comm.stats.bytes_sent, seconds, timeline)
        outcomes = list(exchange_objects(links, {0: own}, self.codecs).values())
        with links.longer_timeout() if comm.rank else within_free_memory():
            report = on_rank_0(comm, partial(self.assess, call, operands, outcomes))
        # No file is replaced until all of them are on the disk.
        with ExitStack() as drafts:
            files = self._writers(call, comm.rank, result, outcomes)
            on_all_ranks(
                comm, lambda: [drafts.enter_context(staged_write(*file)) for file in files]
            )
            on_all_ranks(comm, drafts.close)
        on_rank_0(comm, self._remove_obsolete)
        return [report] if report else []

    def _report(self, call: Call, outcomes: Sequence[Outcome], **fields: Any) -> Report:
        turn, machine = call.turn, parse_machine(self.machine)
        return Report(
            op=self.op,
            input=" and ".join(dict.fromkeys(map(str, self.sources.values()))),
            shape=self._shape(outcomes[0].inputs),
            ranks=turn.ranks,
            **call.describe(),
            rounds_partial_sums=turn.rounds_partial_sums,
            ranks_differ=share_differing(x.result for x in outcomes)
            if turn.contract.regathers
            else None,
            wire_bytes=sum(outcome.bytes_sent for outcome in outcomes),
            wire_bytes_bfloat16=bfloat16_bytes(call),
            host_time_ms=1000 * max(outcome.host_seconds for outcome in outcomes),
            output=self.output,
            machine=machine,
            as_device=self.as_device,
            predicted=predict(call, machine),
            **fields,
        )

    def _shape(self, inputs: Mapping[str, Any]) -> Shape:
        """Return the shape of a rank's main input."""
        return tuple(next(iter(inputs.values())).shape)

    def _stored(self, result: Any) -> Tensor:
        """Return what --output holds of a rank's result."""
        return np.stack(result) if isinstance(result, tuple) else result

    def _check_generated_size(self, ranks: int) -> None:
        shapes = {name: source.generated_shape() for name, source in self.sources.items()}
        if known := {name: shape for name, shape in shapes.items() if shape}:
            self._require_room(known, ranks)

    def _require_room(self, shapes: Mapping[str, Shape], ranks: int) -> None:
        tensors = " and ".join(map(str, shapes.values()))
        purpose = f"checking {self.op} of {tensors} on {counted(ranks, 'rank')}"
        require_memory(CHECKED_BYTES * self.elements(shapes, ranks), purpose)

    def _prepare(self, inputs: Mapping[str, Any], rank: int, ranks: int) -> tuple[Call, Any]:
        if rank == 0:
            parse_machine(self.machine)
            shapes = {name: x.shape for name, x in inputs.items() if hasattr(x, "shape")}
            self._require_room(shapes, ranks)
        bound = self.bind(inputs, ranks)
        if self.output is not None and (rank == 0 or _rankfiles.per_rank(self.output)):
            suffix_of(path_of(self.output, rank))
            check_writable(path_of(self.output, rank))
        if rank == 0:
            check_no_overwrite(self._outputs(ranks), self._inputs(ranks))
        return bound

    def _remove_obsolete(self) -> None:
        """Remove what the files that were just written have made obsolete."""

    def _outputs(self, ranks: int) -> list[Path]:
        """List the files that the run will write, having checked those of rank 0."""
        traces = [] if self.trace is None else [path_of(self.trace, 0)]
        for path in traces:
            check_writable(path)
        return [*{path_of(self.output, rank) for rank in range(ranks) if self.output}, *traces]

    def _inputs(self, ranks: int) -> list[Path]:
        """List the files that the run reads."""
        read = (path for source in self.sources.values() for path in source.files(ranks))
        return [*read, machine_file(self.machine)]

    def _writers(
        self, call: Call, rank: int, result: Any, outcomes: Sequence[Outcome]
    ) -> Iterator[tuple[Path, Writer]]:
        output, trace = self.output, self.trace
        if output is not None and _rankfiles.per_rank(output):
            yield (
                path_of(output, rank),
                partial(_rankfiles.write_own, output, rank, self._stored(result)),
            )
        elif output is not None and outcomes:
            results = [self._stored(outcome.result) for outcome in outcomes]
            yield path_of(output, 0), partial(_rankfiles.write_all, output, results)
        if trace is not None and outcomes:
            slices = [outcome.timeline.slices for outcome in outcomes]
            yield path_of(trace, 0), partial(write_trace, slices, "host time")
