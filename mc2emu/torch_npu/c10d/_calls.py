"""The process group's three primitives on a Communicator: reduce, all-gather and all-to-all."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, reduce
from itertools import count
from typing import Any

import numpy as np
import torch

from mc2emu._limits import read_small
from mc2emu._operators import COLLECTIVES
from mc2emu._plugins import load_algorithm, load_format
from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.algorithms._builtin import is_auto, parse_algorithm
from mc2emu.algorithms._contracts import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    REDUCE_SCATTER,
    Contract,
)
from mc2emu.collectives._collective import Collective
from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import FLOAT32, Array, as_array
from mc2emu.formats._format import Encoding, parse_encoding
from mc2emu.formats._noise import derived
from mc2emu.job._ledger import Entry, Ledger
from mc2emu.job._settings import JOINED, QUANTIZED, JobSettings
from mc2emu.machines._auto import collective_algorithm, with_places
from mc2emu.machines._device import collective_on
from mc2emu.machines._servers import ranks_in_a_server
from mc2emu.machines._setting import usual_machine, wants_fixed_order
from mc2emu.runtime._communicator import Communicator, perform
from mc2emu.torch_npu._tensors import Tensor, as_torch
from mc2emu.torch_npu.c10d._bytes import tensor_of

_SUMMED = torch.float32, torch.float16, torch.bfloat16
_FOLDS = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class Calls:
    """One rank's primitives. In each, `kind` names the program's call for the report."""

    def __init__(self, comm: Communicator, places: Sequence[int]) -> None:
        self._comm, self._job = comm, JobSettings.from_environment()
        self._placed = cache(lambda machine: with_places(machine, places))
        self._sums = count()  # gives each sum a new seed for stochastic rounding
        self.ledger = Ledger(self._job.ledgers, comm.rank, places)
        self._job.mark(JOINED)
        self._mark_once = cache(self._job.mark)

    def gather(self, kind: str, data: Array) -> list[Array]:
        """Return every rank's bytes."""
        call, joined = self._perform(ALL_GATHER, data, data.dtype, {})
        self.ledger.note(Entry(kind, call, joined.nbytes))
        return np.split(joined, np.cumsum(call.lengths[:-1]))

    def exchange(self, kind: str, parts: Sequence[Array]) -> list[Array]:
        """Send parts[r] to rank r, and return the bytes received from each rank."""
        data, counts = np.concatenate(parts), [len(part) for part in parts]
        call, joined = self._perform(ALL_TO_ALL, data, data.dtype, {"send_counts": counts})
        self.ledger.note(Entry(kind, call, max(data.nbytes, joined.nbytes)))
        lengths = [call.lengths[block] for block in call.holdings(self._comm.rank)[1]]
        return np.split(joined, np.cumsum(lengths[:-1]))

    def reduce(self, kind: str, x: Tensor, op: Any, scatters: bool = False) -> Tensor:
        """Reduce the ranks' CPU tensors. With `scatters`, return this rank's share of axis 0."""
        name = getattr(op, "op", op).name
        if name == "PREMUL_SUM":
            x = x * torch.as_tensor(op.__getstate__()[1]).cpu().reshape(()).item()
        adds = name in ("SUM", "AVG", "PREMUL_SUM")
        contract = REDUCE_SCATTER if scatters else ALL_REDUCE
        # Nothing leaves a group of one rank, so nothing is quantized.
        asked = adds and self._job.has_format and x.is_floating_point() and self._comm.size > 1
        too_small = asked and self._job.stays_plain(x.numel(), x.nbytes)
        if (quantizes := asked and not too_small) or (adds and x.dtype in _SUMMED):
            entry, total = self._sum(kind, x, contract, quantizes)
        else:
            entry, total = self._fold(kind, x, contract, _FOLDS["SUM" if adds else name])
        self.ledger.note(entry._replace(too_small=too_small))
        if name == "AVG":
            rounding = None if x.is_floating_point() else "trunc"
            total = total.div(self._comm.size, rounding_mode=rounding)
        return total.to(x.dtype)

    def _sum(
        self, kind: str, x: Tensor, contract: Contract, quantizes: bool
    ) -> tuple[Entry, Tensor]:
        values = as_array(torch.atleast_1d(x if x.dtype in _SUMMED else x.float()))
        options: dict[str, Any] = {"out_dtype": values.dtype}
        payload: Encoding = values.dtype
        if quantizes:
            self._mark_once(QUANTIZED)
            payload = _format(self._job.format or str(payload))
            options["gather_format"] = _format(self._job.gather_format or self._job.format)
        seed = derived(self._comm.rank, next(self._sums))
        call, total = self._perform(contract, convert(values, payload, seed=seed), payload, options)
        error = None
        if quantizes and self.ledger.is_kept:
            exact = getattr(self._comm, contract.name)(convert(values, FLOAT32))
            error = _error_statistics(total, exact)
        return Entry(kind, call, x.nbytes, values.dtype, error), as_torch(total)

    def _fold(self, kind: str, x: Tensor, contract: Contract, combine: Any) -> tuple[Entry, Tensor]:
        """Reduce in rank order, for the dtypes and reductions that the Communicator lacks."""
        comm, scatters = self._comm, contract.scatters
        data = x.view(-1).view(torch.uint8).numpy()
        like = x.chunk(comm.size)[comm.rank] if scatters and len(x) else x
        joined = comm.all_to_all(data) if scatters else comm.all_gather(data)
        terms = [tensor_of(part, like) for part in np.split(joined, comm.size)]
        # Record it as a sum of as many bytes, which is how the device would move them.
        call = self._bound(contract, (math.ceil(x.nbytes / 4),), FLOAT32, {})
        entry = Entry(kind, call, x.nbytes, dtype=str(x.dtype).removeprefix("torch."))
        narrow = x.is_floating_point() and x.itemsize == 1
        return entry, reduce(combine, [term.float() if narrow else term for term in terms])

    def _perform(
        self, contract: Contract, x: Any, payload: Encoding, options: dict[str, Any]
    ) -> tuple[Collective, Array]:
        return perform(self._comm, self._bound(contract, x.shape, payload, options), x)

    def _bound(
        self, contract: Contract, shape: tuple[int, ...], payload: Encoding, options: dict[str, Any]
    ) -> Collective:
        """Bind a call with the machine's defaults, and the job's algorithm if it has the op."""
        op, ranks, machine = contract.name, self._comm.size, self._placed(usual_machine())
        options = {name: x for name, x in options.items() if name in COLLECTIVES[op].options}
        algorithm = _algorithm(self._job.algorithm)
        if is_auto(self._job.algorithm):
            algorithm = collective_algorithm(machine, op, ranks, shape, payload, options)
        if algorithm and op in algorithm.ops:
            options["algorithm"] = algorithm
            if not algorithm.gathers:
                options.pop("gather_format", None)
        # The machine's two levels add in one order on every run as they are.
        has_levels = "algorithm" not in options and ranks_in_a_server(machine, ranks)
        if contract.reduces and wants_fixed_order(machine) and not has_levels:
            options["deterministic"] = parse_algorithm(options.get("algorithm")).reorderable
        return collective_on(machine, op, ranks, shape, payload, "floor", options)


@cache
def _format(spec: str) -> Encoding:
    return parse_encoding(load_format(spec, read_small), "format")


@cache
def _algorithm(spec: str | None) -> Algorithm | None:
    return (
        None if spec is None or is_auto(spec) else parse_algorithm(load_algorithm(spec, read_small))
    )


@np.errstate(all="ignore")
def _error_statistics(got: Array, exact: Array) -> tuple[float, float, float]:
    """Return the exact result's and the error's sums of squares, and the largest error."""
    finite = np.isfinite(exact)
    signal = exact[finite].astype(np.float64)
    error = np.abs(got[finite].astype(np.float64) - signal)
    return float(signal @ signal), float(error @ error), float(error.max(initial=0))
