"""The process group's primitives on a Communicator: sums, and collectives of bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, partial, reduce
from itertools import count
from typing import Any

import numpy as np
import torch

from mc2emu._limits import read_small
from mc2emu._operators import EVERY_COLLECTIVE
from mc2emu._plugins import load_algorithm, load_format
from mc2emu.algorithms._algorithm import Algorithm, offers
from mc2emu.algorithms._builtin import is_auto, parse_algorithm
from mc2emu.calls._call import Call, bind
from mc2emu.formats._dtypes import FLOAT32, Array, as_array
from mc2emu.formats._format import Encoding, parse_encoding
from mc2emu.formats._noise import derived
from mc2emu.formats._tensor import Spec
from mc2emu.job._ledger import Energies, Ledger
from mc2emu.job._settings import JOINED, QUANTIZED, JobSettings
from mc2emu.machines._machine import AIV
from mc2emu.machines._setting import usual_machine, wants_fixed_order
from mc2emu.runtime._communicator import Communicator, perform, target_on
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
    """One rank's primitives, each under the name of its operator."""

    def __init__(self, comm: Communicator, places: Sequence[int]) -> None:
        self._comm, self._job = comm, JobSettings.from_environment()
        self._sums = count()  # gives each sum a new seed for stochastic rounding
        self.ledger = Ledger(self._job.ledgers, comm.rank, places)
        self._job.mark(JOINED)
        self._mark_once = cache(self._job.mark)

    def move(
        self, op: str, parts: Sequence[Array], kind: str | None = None, **options: Any
    ) -> list[Array]:
        """Send this rank's blocks of bytes, and return the blocks that it ends with."""
        options |= {"x": np.concatenate(parts), "send_counts": [len(part) for part in parts]}
        bound = self._bound(op, options)
        call, (joined, lengths) = perform(self._comm, bound, options | {"return_counts": True})
        self.ledger.note(call, kind=kind)
        return np.split(joined, np.cumsum(lengths[:-1], dtype=int))[: len(lengths)]

    def broadcast(self, data: Array, itemsize: int, root: int) -> Array:
        """Return the root's bytes. They are divided among the ranks in whole elements."""
        arguments = {"x": data.view(f"u{min(itemsize, 8)}"), "root": root}
        call, result = perform(self._comm, self._bound("broadcast", arguments), arguments)
        self.ledger.note(call)
        return as_array(result)

    def reduce(self, op: str, x: Tensor, reduction: Any, root: int | None = None) -> Tensor:
        """Reduce the ranks' CPU tensors. A reduce_scatter returns this rank's share of axis 0."""
        name = getattr(reduction, "op", reduction).name
        if name == "PREMUL_SUM":
            x = x * torch.as_tensor(reduction.__getstate__()[1]).cpu().reshape(()).item()
        adds = name in ("SUM", "AVG", "PREMUL_SUM")
        # Nothing leaves a group of one rank, so nothing is quantized.
        asked = adds and self._job.has_format and x.is_floating_point() and self._comm.size > 1
        too_small = asked and self._job.stays_plain(x.numel(), x.nbytes)
        note = partial(self.ledger.note, kind=op, size=x.nbytes, too_small=too_small)
        if (quantizes := asked and not too_small) or (adds and x.dtype in _SUMMED):
            call, total, error = self._sum(op, x, root, quantizes)
            note(call, error=error)
        else:
            total = self._fold(op, x, _FOLDS["SUM" if adds else name])
            # Record it as a sum of as many bytes, which is how the device would move them.
            like = {"x": Spec((math.ceil(x.nbytes / 4),), FLOAT32), "root": root}
            note(self._bound(op, like), dtype=str(x.dtype).removeprefix("torch."))
        if name == "AVG":
            rounding = None if x.is_floating_point() else "trunc"
            total = total.div(self._comm.size, rounding_mode=rounding)
        return total.to(x.dtype)

    def _sum(
        self, op: str, x: Tensor, root: int | None, quantizes: bool
    ) -> tuple[Call, Tensor, Energies | None]:
        values = as_array(torch.atleast_1d(x if x.dtype in _SUMMED else x.float()))
        arguments: dict[str, Any] = {"x": values, "out_dtype": values.dtype, "root": root}
        arguments["seed"] = derived(self._comm.rank, next(self._sums))
        if quantizes:
            self._mark_once(QUANTIZED)
            arguments["comm_format"] = _format(self._job.format or str(values.dtype))
            if "gather_format" in EVERY_COLLECTIVE[op].options:
                arguments["gather_format"] = _format(self._job.gather_format or self._job.format)
        call, total = perform(self._comm, self._bound(op, arguments), arguments)
        if not (quantizes and self.ledger.is_kept):
            return call, as_torch(total), None
        wide = {"x": values, "comm_format": FLOAT32, "root": root}
        exact = bind(EVERY_COLLECTIVE[op], self._comm.size, wide, target_on(self._comm, None))
        return call, as_torch(total), _error_statistics(total, perform(self._comm, exact, wide)[1])

    def _fold(self, op: str, x: Tensor, combine: Any) -> Tensor:
        """Reduce in rank order, for the dtypes and reductions that the Communicator lacks."""
        comm, scatters = self._comm, EVERY_COLLECTIVE[op].contract.scatters
        data = x.view(-1).view(torch.uint8).numpy()
        like = x.chunk(comm.size)[comm.rank] if scatters and len(x) else x
        joined = comm.all_to_all(data) if scatters else comm.all_gather(data)
        terms = [tensor_of(part, like) for part in np.split(joined, comm.size)]
        narrow = x.is_floating_point() and x.itemsize == 1
        return reduce(combine, [term.float() if narrow else term for term in terms])

    def _bound(self, op: str, arguments: dict[str, Any]) -> Call:
        """Bind a call with the machine's defaults, and the job's algorithm if it has the op."""
        operator, machine, arguments = EVERY_COLLECTIVE[op], usual_machine(), dict(arguments)
        algorithm, target = _algorithm(self._job.algorithm), target_on(self._comm, machine)
        if algorithm and "algorithm" in operator.options and offers(algorithm, operator.contract):
            arguments["algorithm"] = algorithm
            if not algorithm.gathers:
                arguments.pop("gather_format", None)
        call = bind(operator, self._comm.size, arguments, target)
        # Any other algorithm adds in one order on every run as it is.
        may_vary = operator.contract.reduces and call.turn.algorithm.reorderable
        if may_vary and wants_fixed_order(machine, in_aiv_mode=machine.mode == AIV):
            return bind(operator, self._comm.size, arguments | {"deterministic": True}, target)
        return call


@cache
def _format(spec: str) -> Encoding:
    return parse_encoding(load_format(spec, read_small), "format")


@cache
def _algorithm(spec: str | None) -> Algorithm | None:
    return parse_algorithm(load_algorithm(spec, read_small)) if spec and not is_auto(spec) else None


@np.errstate(all="ignore")
def _error_statistics(got: Array, exact: Array) -> Energies:
    """Return the exact result's and the error's sums of squares, and the largest error."""
    finite = np.isfinite(exact)
    signal = exact[finite].astype(np.float64)
    error = np.abs(got[finite].astype(np.float64) - signal)
    return float(signal @ signal), float(error @ error), float(error.max(initial=0))
