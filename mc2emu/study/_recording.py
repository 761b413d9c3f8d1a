"""Predicts the time of the calls that a program has really made."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from mc2emu._operators import AnyCall
from mc2emu.files._atomic import write_atomically
from mc2emu.files._trace import write_trace
from mc2emu.machines._auto import with_places
from mc2emu.machines._files import MachineLike, parse_machine
from mc2emu.runtime._communicator import Communicator, links_of
from mc2emu.timing._predict import predict
from mc2emu.timing._prediction import Prediction, one_after_another


class Recording:
    """Calls on a communicator, without their data. `record` makes one."""

    def __init__(self, ranks: int, places: Iterable[int] | None = None) -> None:
        self._ranks, self._places = ranks, places
        self._calls: list[AnyCall] = []

    @property
    def ops(self) -> tuple[str, ...]:
        """The operator of each call, in order."""
        return tuple(call.op for call in self._calls)

    def predict_each(self, machine: MachineLike = "atlas-a2") -> list[Prediction]:
        """Predict each call. The time to quantize a payload beforehand is not included."""
        parsed = with_places(parse_machine(machine), self._places)
        known = {call: predict(call, parsed) for call in dict.fromkeys(self._calls)}
        return [known[call] for call in self._calls]

    def predict(self, machine: MachineLike = "atlas-a2") -> Prediction:
        """Predict all the calls, one after another. The program's own work is not included."""
        return one_after_another(self.predict_each(machine), self._ranks)

    def save_trace(self, path: str | os.PathLike[str], machine: MachineLike = "atlas-a2") -> None:
        """Write the timeline of `predict` as JSON for Perfetto."""
        parsed = parse_machine(machine)
        clock = f"predicted for {parsed.name}"
        write_atomically(Path(path), partial(write_trace, [self.predict(parsed).timeline], clock))


@contextmanager
def record(comm: Communicator) -> Iterator[Recording]:
    """Record this rank's calls within a `with` block. One rank is enough, as all make the same.

    >>> import numpy as np
    >>> from mc2emu import spawn
    >>> def layer(comm):
    ...     with record(comm) as recording:
    ...         comm.all_reduce(np.ones((4, 256), np.float32))
    ...     return recording
    >>> recording = spawn(layer, ranks=2)[0]
    >>> recording.ops, recording.predict("atlas-a3").wire_bytes
    (('all_reduce',), 8192)
    """
    if not isinstance(comm, Communicator):
        raise TypeError(f"comm must be a Communicator, got {type(comm).__name__}")
    recording, journals = Recording(comm.size, links_of(comm).places), links_of(comm).journals
    journals.append(note := recording._calls.append)
    try:
        yield recording
    finally:
        journals.remove(note)
