"""Sends a group's calls in the format of `mc2emu exec --format`, and measures what that costs."""

from __future__ import annotations

from functools import cache
from itertools import count
from typing import Any

import numpy as np

from mc2emu._plugins import load_format
from mc2emu.calls._call import Arguments, Call, Operator, bind
from mc2emu.formats._dtypes import Array
from mc2emu.formats._format import Encoding, parse_encoding
from mc2emu.formats._noise import derived
from mc2emu.formats._tensor import decoded
from mc2emu.job._ledger import Energies, Ledger
from mc2emu.job._settings import QUANTIZED, JobSettings
from mc2emu.runtime._communicator import Communicator, links_of, perform
from mc2emu.torch_npu import _clock
from mc2emu.torch_npu._dry import SkippedError

_PLAIN_BITS = 16  # a call that sends fewer for each element has a format of its own


class JobFormat:
    """The job's format, as one rank of one group applies it."""

    def __init__(self, job: JobSettings, ledger: Ledger) -> None:
        self._job, self._ledger = job, ledger
        self._seeds, self._mark_once = count(), cache(job.mark)

    def applies_to(self, kind: str | None) -> bool:
        """Tell whether the group's calls of a kind take the format."""
        return self._job.changes(kind, self._ledger.places, self._ledger.description)

    def options(self, operator: Operator, dtype: object, rank: int = 0) -> dict[str, Any]:
        """Return the options that put the next call in the format, with a seed of its own."""
        self._mark_once(QUANTIZED)
        options = {"comm_format": _parsed(self._job.format or str(dtype))}
        if "gather_format" in operator.options:
            options["gather_format"] = _parsed(self._job.gather_format or self._job.format)
        return options | {"seed": derived(rank, next(self._seeds))}

    def error(
        self, comm: Communicator, got: Any, exact: Call, tensors: Arguments
    ) -> Energies | None:
        """Make the exact call too if there is a report, and compare the main results."""
        if not self._job.ledgers:
            return None
        return _statistics(_values(got), _values(perform(comm, exact, tensors)[1]))

    def run(self, comm: Communicator, call: Call, arguments: Arguments, kind: str | None) -> Any:
        """Run and log one of the vendor's operators. It takes the format unless it has its own."""
        operator, ranks, _, target = call.request
        is_free = arguments.get("comm_format") is None and call.payload_bits >= _PLAIN_BITS
        exact, changed = call, arguments
        if is_free and self.applies_to(kind) and self._job.format:
            changed = {**arguments, **self.options(operator, None)}
            call = bind(operator, ranks, changed, target)
        with _clock.communicating(links_of(comm)) as pace:
            if self._job.dry_ranks:
                call, result = call.foreseen(changed, comm.rank, self._job.skew), None
            else:
                call, result = perform(comm, call, changed)
            is_measured = changed is not arguments and result is not None
            error = self.error(comm, result, exact, arguments) if is_measured else None
            self._ledger.note(call, pace, error=error)
        if result is None:
            raise SkippedError(call)
        return result


@cache
def _parsed(spec: str) -> Encoding:
    return parse_encoding(load_format(spec), "format")


def _values(result: Any) -> Array:
    return np.asarray(decoded(result[0] if isinstance(result, tuple) else result))


@np.errstate(all="ignore")
def _statistics(got: Array, exact: Array) -> Energies:
    """Return the exact result's and the error's sums of squares, and the largest error."""
    finite = np.isfinite(exact)
    signal = exact[finite].astype(np.float64)
    error = np.abs(got[finite].astype(np.float64) - signal)
    return float(signal @ signal), float(error @ error), float(error.max(initial=0))
