"""Runs any call on one rank: the agreement with the other ranks, and then its jobs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any

from mc2emu._arguments import whole_number
from mc2emu._cores import shared_among
from mc2emu._memory import LARGE
from mc2emu.calls._call import Arguments, Call, Device
from mc2emu.calls._jobs import JobGraph
from mc2emu.formats._codec import fingerprints
from mc2emu.formats._format import Encoding, Format
from mc2emu.formats._layout import byte_count, whole
from mc2emu.formats._tensor import Tensor, empty
from mc2emu.runtime._agreement import Purpose, RefusingTogether, Signature, agree
from mc2emu.runtime._executor import Executor
from mc2emu.runtime._overlap import run_overlapped
from mc2emu.runtime._shared_rows import SharedRowExchange


class Runner:
    """One rank's calls on one communicator."""

    def __init__(self, executor: Executor) -> None:
        self.executor, self._links = executor, (links := executor.links)
        self.journals: list[Callable[[Call], None]] = []  # each gets every call that is agreed
        self._rows = SharedRowExchange(executor)
        self._device = Device(
            links.rank, executor.run, executor.sharing.holds, links.multiplied, self._rows
        )
        self._graph = lru_cache(64)(partial(_prepared_graph, executor))

    def run(self, call: Call, arguments: Arguments, purpose: Purpose = ()) -> tuple[Call, Any]:
        """Run a call on its tensors. Return the call as agreed, and this rank's result."""
        links, executor, signature = self._links, self.executor, _signature_of(call, purpose)
        allocates = arguments.get("out") is None
        if uneven := call.uneven:
            executor.routine(call.turn.shapeless)
        else:
            executor.neighbours.require_room(allocates * call.footprint())
            graph = self._graph(call)
        work = call.start(arguments, self._device)
        if work.agreed:
            signature = Signature({**signature.fields, **work.agreed})
        call = work.settle(call, agree(links, signature, work.table))
        if uneven:
            # The sizes are known only now. If one rank alone could fail, the ranks agree again.
            again = work.checks_late or call.footprint() * links.size >= LARGE
            with RefusingTogether(links) if again else nullcontext():
                executor.neighbours.require_room(allocates * call.footprint())
                work.prepare()
                graph = self._graph(call)
                if again:
                    agree(links, signature)
        for journal in self.journals:
            journal(call)
        if graph.overlaps:
            executor.open_for(dict.fromkeys(graph.collectives))
        with links, self._rows:
            if graph.overlaps:
                with shared_among(executor.neighbours.on_cores):
                    run_overlapped(graph.jobs, work.do, links)
            else:
                for job in graph.jobs:
                    with links.timed(job.engine, job.kind, job.turn):
                        work.do(job)
            result = work.result()
        if call.codecs:  # a user's code may have failed on one rank, and all must raise
            agree(links, signature)
        return call, result

    def empty(self, shape: Any, encoding: Encoding, scale_rule: str) -> Tensor:
        """Allocate a tensor in shared memory. This is collective, as it may open that memory."""
        lengths, executor = shape if isinstance(shape, Iterable) else [shape], self.executor
        shape = tuple(whole_number(length, "each length of shape", 0) for length in lengths)
        if not shape and isinstance(encoding, Format):
            raise ValueError(f"shape must have an axis for {encoding}, got ()")
        executor.neighbours.require_room(byte_count(encoding, whole(shape)))
        agree(self._links, Signature({"collective": "empty"}))
        executor.sharing.open()
        return empty(shape, encoding, scale_rule, executor.sharing.new_array)


@lru_cache(maxsize=256)
def _signature_of(call: Call, purpose: Purpose) -> Signature:
    return Signature(call.agreed() | {"codec": fingerprints(*call.codecs)} | dict(purpose))


def _prepared_graph(executor: Executor, call: Call) -> JobGraph:
    """Return a rank's jobs, having made every check that can fail before data moves."""
    graph = call.graph(executor.links.rank)
    if graph.overlaps:
        executor.links.require_threads()
    # Plain rows can be cut anywhere, and they may be shared with no program.
    for collective in set(graph.collectives) if call.turn.unit > 1 or not call.uneven else ():
        executor.prepare(collective)
    return graph
