"""Any operator on real ranks, checked against the reference, from input files to output files."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mc2emu._memory import require_memory, within_free_memory
from mc2emu.calls._call import Arguments, Call, Operator, bind
from mc2emu.calls._workload import Workload, as_operand
from mc2emu.files import _rankfiles
from mc2emu.files._atomic import Writer, check_no_overwrite, check_writable, staged_write
from mc2emu.files._rankfiles import check_holds, path_of
from mc2emu.files._tensors import suffix_of
from mc2emu.files._trace import write_trace
from mc2emu.formats._codec import Codec
from mc2emu.formats._format import Format
from mc2emu.formats._tensor import decoded, spec_of
from mc2emu.machines._files import MachineLike, machine_files
from mc2emu.reference._checks import reference_for
from mc2emu.runtime._communicator import Communicator, links_of, perform
from mc2emu.runtime._control import exchange_objects
from mc2emu.runtime._timeline import HostTimeline
from mc2emu.study._input_errors import InputError, on_all_ranks, on_rank_0
from mc2emu.study._inputs import Source
from mc2emu.study._measures import CHECKED_BYTES, count_mismatches, measure, share_differing
from mc2emu.study._text import counted
from mc2emu.study.goldens._case_folder import CaseWorkload
from mc2emu.study.goldens._golden import Golden
from mc2emu.study.goldens._run import Goldens
from mc2emu.tiling._turns import MessageError
from mc2emu.timing._predict import bfloat16_bytes, predict

Report = dict[str, Any]  # the keys of `mc2emu run --json`


class Outcome(NamedTuple):
    """What happened on one rank."""

    arguments: Arguments
    result: Any
    bytes_sent: int
    host_seconds: float
    timeline: HostTimeline


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """`sources` give some of an operator's tensors, its `msg`, its `expert_ids`, or a whole `case`.

    Without a case, its other tensors are generated, from `sizes` and `seed`.
    """

    operator: Operator
    sources: Mapping[str, Source]
    sizes: Arguments
    options: Arguments
    seed: int
    machine: MachineLike | None
    output: str | None
    trace: str | None
    goldens: Goldens

    def ranks(self) -> int:
        """Return the number of ranks to use if the user names none."""
        counts = filter(None, (source.ranks() for source in self.sources.values()))
        return self.operator.ranks or next(counts, 8)

    def check(self, ranks: int) -> None:
        """Raise if the files or rank 0's call are invalid, without starting any rank."""
        for source in self.sources.values():
            for rank in range(1, min(ranks, len(source.files(ranks)))):
                source.read(rank, ranks)
        inputs = {name: source.read(0, ranks)[0] for name, source in self.sources.items()}
        self._bound(self._workload(inputs, ranks), inputs, 0)

    def run(self, comm: Communicator) -> list[Report]:
        """Run on this rank. Return [report] on rank 0, and [] on the others."""
        links, inputs = links_of(comm), {}
        # Every rank has its own copy of these, which may not be picklable.
        common = [self.operator, *(x for x in self.options.values() if isinstance(x, Codec))]
        for name, source in self.sources.items():
            provided = on_all_ranks(comm, partial(source.read, comm.rank, comm.size))
            [inputs[name]] = exchange_objects(links, provided, common).values()
        made = on_rank_0(comm, partial(self._workload, inputs, comm.size))
        [workload] = exchange_objects(
            links, dict.fromkeys(range(comm.size), made) if made else {}, common
        ).values()
        asked, arguments = on_all_ranks(comm, partial(self._bound, workload, inputs, comm.rank))
        links.timeline = timeline = HostTimeline(True, keeps_links=self.trace is not None)
        start = time.perf_counter()
        try:
            call, result = perform(comm, asked, {**self._options(inputs), **arguments})
        except (ValueError, TypeError) as error:
            if links.closed:
                raise
            raise InputError(str(error)) from error
        own = Outcome(
            arguments, result, comm.stats.bytes_sent, time.perf_counter() - start, timeline
        )
        outcomes = list(exchange_objects(links, {0: own}, common).values())
        golden = Golden(
            call,
            [{**self._explicit(workload, inputs), **x.arguments} for x in outcomes],
            [x.result for x in outcomes],
        )
        with links.longer_timeout() if comm.rank else within_free_memory():
            report = on_rank_0(
                comm, partial(self._report, workload, golden, asked, inputs, outcomes)
            )
            saved = on_rank_0(comm, partial(self.goldens.writers, golden, asked))
        case, obsolete = saved or ({}, ())
        # No file is replaced until all of them are on the disk.
        with ExitStack() as drafts:
            files = [*self._writers(call, comm.rank, result, outcomes), *case.items()]
            on_rank_0(comm, partial(check_no_overwrite, [path for path, _ in files], ()))
            on_all_ranks(
                comm, lambda: [drafts.enter_context(staged_write(*file)) for file in files]
            )
            on_all_ranks(comm, drafts.close)
        on_rank_0(comm, lambda: list(map(Path.unlink, obsolete)))
        return [report] if report else []

    def _options(self, inputs: Arguments) -> Arguments:
        return {**self.options, "msg": inputs["msg"]} if "msg" in inputs else self.options

    def _explicit(self, workload: Workload, inputs: Arguments) -> Arguments:
        return workload.explicit(self._options(inputs), workload.target(self.machine))

    def _data(self, inputs: Arguments) -> Arguments:
        return inputs.get("case") or {name: x for name, x in inputs.items() if hasattr(x, "shape")}

    def _workload(self, inputs: Arguments, ranks: int) -> Workload:
        """Make the workload, and check the call, its memory and its files before any data."""
        sizes = {**self.sizes, "seed": self.seed, "expert_ids": inputs.get("expert_ids")}
        specs = {name: spec_of(as_operand(x)) for name, x in self._data(inputs).items()}
        if case := self.goldens.case:
            workload: Workload = CaseWorkload.of(self.operator, ranks, self.sizes, case.specs[0])
        else:
            workload = self.operator.workload.of(self.operator, ranks, sizes, specs)
        try:
            call = workload.bound(self._options(inputs), self.machine)
        except MessageError as error:
            if "msg" in self.sources:
                raise ValueError(f"{self.sources['msg']}: {error}") from None
            raise ValueError(f"{case}: {error}; --tile-m or --msg replaces its message") from None
        call.agreed()
        if self.operator.machine and call.refusals:
            reasons = "; ".join(call.refusals)
            raise ValueError(f"{reasons} (the operator {call.op} has no such limit)")
        operands = [call.request.arguments[name] for name in call.operands]
        # Only the ranks can settle an uneven call on a case's data.
        results = [] if case and call.uneven else [call.outputs(rank) for rank in range(ranks)]
        tensors = [*operands * ranks, *(x for own in results for x in own)]
        purpose = f"checking {self.operator.name} of {' and '.join(str(x.shape) for x in operands)}"
        size = CHECKED_BYTES * sum(math.prod(x.shape) for x in tensors)
        require_memory(size, f"{purpose} on {counted(ranks, 'rank')}")
        if self.output is not None and results:
            uneven = len({own[0].shape for own in results}) > 1
            check_holds(self.output, isinstance(results[0][0].encoding, Format), uneven)
        traces = [] if self.trace is None else [path_of(self.trace, 0)]
        for path in traces:
            check_writable(path)
        written, read = self.goldens.files(ranks)
        written += {path_of(self.output, rank) for rank in range(ranks) if self.output}
        read += (path for source in self.sources.values() for path in source.files(ranks))
        check_no_overwrite([*written, *traces], [*read, *machine_files(self.machine)])
        return workload

    def _bound(self, workload: Workload, inputs: Arguments, rank: int) -> tuple[Call, Arguments]:
        """Return a rank's call, and its own arguments."""
        if self.output is not None and (rank == 0 or _rankfiles.per_rank(self.output)):
            suffix_of(path_of(self.output, rank))
            check_writable(path_of(self.output, rank))
        options, target = self._explicit(workload, inputs), workload.target(self.machine)
        arguments = workload.arguments(rank, self.seed, self._data(inputs), options)
        return bind(self.operator, workload.ranks, {**options, **arguments}, target), arguments

    def _report(
        self,
        workload: Workload,
        golden: Golden,
        asked: Call,
        inputs: Arguments,
        outcomes: Sequence[Outcome],
    ) -> Report:
        (call, _, results), target = golden, asked.request.target
        options = {**self._explicit(workload, inputs), "machine": target.named_machine}
        reference = reference_for(self.operator.name, [x.arguments for x in outcomes], options)
        near = reference.adopt([outcome.timeline.products for outcome in outcomes])
        mismatches = sum(map(count_mismatches, results, reference.results()))
        values = [decoded(call.main_result(result)) for result in results]
        origins = [str(source) for source in self.sources.values()]
        origins += workload.origins(self.seed, inputs.keys())
        summary = workload.summary(call)
        if "matmul" in summary:
            summary["matmul"]["products_within_float32_error"] = near
        turn = call.turn
        replicates = turn.contract.regathers and turn.contract.root is None
        report = {
            "op": self.operator.name,
            "input": " and ".join(dict.fromkeys(origins)),
            **dict.fromkeys(("shape", "matmul", "routing")) | summary,
            "ranks": call.ranks,
            **call.describe(),
            "rounds_partial_sums": turn.rounds_partial_sums,
            "matches_reference": not mismatches and near is not False,
            "mismatches": mismatches,
            "ranks_differ": share_differing(values) if replicates else None,
            "error": measure(values, reference.exact()),
            "wire_bytes": sum(outcome.bytes_sent for outcome in outcomes),
            "wire_bytes_bfloat16": bfloat16_bytes(call),
            "host_time_ms": 1000 * max(outcome.host_seconds for outcome in outcomes),
            "output": self.output,
            "machine": call.machine,
            "as_device": target.named,
            "predicted": predict(call),
            "alternative": _alternative_to(call),
        }
        return report | self.goldens.fields(golden, asked, report["input"])

    def _writers(
        self, call: Call, rank: int, result: Any, outcomes: Sequence[Outcome]
    ) -> Iterator[tuple[Path, Writer]]:
        output, trace = self.output, self.trace
        if output is not None and _rankfiles.per_rank(output):
            own = call.main_result(result)
            yield path_of(output, rank), partial(_rankfiles.write_own, output, rank, own)
        elif output is not None and outcomes:
            results = [call.main_result(outcome.result) for outcome in outcomes]
            yield path_of(output, 0), partial(_rankfiles.write_all, output, results)
        if trace is not None and outcomes:
            slices = [outcome.timeline.slices for outcome in outcomes]
            yield path_of(trace, 0), partial(write_trace, slices, "host time")


def _alternative_to(call: Call) -> dict[str, Any] | None:
    """Describe the nearest call that the machine accepts, if it refuses this one."""
    for other in call.alternatives() if call.refusals else ():
        if not other.refusals:
            how, prediction = other.describe(), predict(other)
            figures = {"time_us": prediction.time_us, "wire_bytes": prediction.wire_bytes}
            return {name: how[name] for name in ("algorithm", "format")} | other.summary() | figures
    return None
