"""Predicts the time of the calls that a program has really made."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from mc2emu.calls._call import Call
from mc2emu.files._atomic import write_atomically
from mc2emu.files._trace import write_trace
from mc2emu.machines._files import MachineLike
from mc2emu.machines._target import target_of
from mc2emu.runtime._communicator import Communicator, journals_of, links_of
from mc2emu.timing._predict import predict
from mc2emu.timing._prediction import Prediction, one_after_another


class Recording:
    """Calls on a communicator, without their data. `record` makes one.

    They are predicted as they were made, on the communicator's machine, or on atlas-a2 if it has
    none. With a `machine`, they are predicted as a communicator with that machine would make them.
    """

    def __init__(self, places: Sequence[int]) -> None:
        self._places, self._calls = places, list[Call]()

    @property
    def ops(self) -> tuple[str, ...]:
        """The operator of each call, in order."""
        return tuple(call.op for call in self._calls)

    def predict_each(self, machine: MachineLike | None = None) -> list[Prediction]:
        """Predict each call. The time to quantize a payload beforehand is not included."""
        target = None if machine is None else target_of(machine, self._places)
        known = {x: predict(x.on(target) if target else x) for x in dict.fromkeys(self._calls)}
        return [known[call] for call in self._calls]

    def predict(self, machine: MachineLike | None = None) -> Prediction:
        """Predict all the calls, one after another. The program's own work is not included."""
        return one_after_another(self.predict_each(machine), len(self._places))

    def save_trace(self, path: str | os.PathLike[str], machine: MachineLike | None = None) -> None:
        """Write the timeline of `predict` as JSON for Perfetto."""
        prediction = self.predict(machine)
        clock = f"predicted for {prediction.machine or target_of(machine).machine.name}"
        write_atomically(Path(path), partial(write_trace, [prediction.timeline], clock))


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
    recording, journals = Recording(links_of(comm).places), journals_of(comm)
    journals.append(note := recording._calls.append)
    try:
        yield recording
    finally:
        journals.remove(note)
