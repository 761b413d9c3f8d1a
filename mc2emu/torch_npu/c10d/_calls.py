"""The process group's primitives on a Communicator: sums, and collectives of bytes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache, partial, reduce
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch

from mc2emu._limits import read_small
from mc2emu._operators import EVERY_COLLECTIVE
from mc2emu._plugins import load_algorithm, load_format
from mc2emu.algorithms._algorithm import Algorithm, offers
from mc2emu.algorithms._builtin import is_auto, parse_algorithm
from mc2emu.calls._call import Call, bind
from mc2emu.formats._dtypes import BFLOAT16, FLOAT16, FLOAT32, Array
from mc2emu.formats._format import Encoding, parse_encoding
from mc2emu.formats._noise import derived
from mc2emu.formats._tensor import Spec
from mc2emu.job._ledger import Energies, Ledger
from mc2emu.job._settings import JOINED, QUANTIZED, JobSettings
from mc2emu.machines._machine import AIV
from mc2emu.machines._setting import fixed_order, usual_machine
from mc2emu.runtime._agreement import Purpose
from mc2emu.runtime._communicator import Communicator, perform, target_on
from mc2emu.torch_npu._tensors import Tensor
from mc2emu.torch_npu.c10d._arrays import bytes_of, fill
from mc2emu.torch_npu.c10d._rules import check_reduction

_SUMMED = FLOAT32, FLOAT16, BFLOAT16
_FOLDS = {
    **dict.fromkeys(("SUM", "AVG", "PREMUL_SUM"), np.add),
    "PRODUCT": np.multiply,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "BAND": np.bitwise_and,
    "BOR": np.bitwise_or,
    "BXOR": np.bitwise_xor,
}


class Reduction(NamedTuple):
    """How the tensors of a call are combined."""

    name: str
    factor: float | None  # of PREMUL_SUM
    of_floats: bool

    @staticmethod
    def checked(opts: Any, x: Tensor, scatters: bool) -> Reduction:
        """Read a call's options, or a ReduceOp, and check it for a tensor."""
        op = getattr(opts, "reduceOp", opts)
        name, factor = "SUM" if op is None else getattr(op, "op", op).name, None
        if not x.is_cpu:
            check_reduction(name, x.dtype, scatters)
        if name[0] == "B" and x.is_floating_point():
            raise ValueError(f"ReduceOp.{name} takes integers, got {x.dtype}")
        if name == "PREMUL_SUM":
            factor = float(torch.as_tensor(op.__getstate__()[1], dtype=torch.float64))
        return Reduction(name, factor, x.is_floating_point())


class Calls:
    """One rank's primitives. The ranks agree on the program's call, whichever call carries it."""

    def __init__(
        self, comm: Communicator, places: Sequence[int], variables: Mapping[str, str]
    ) -> None:
        self._comm, self._variables, self._job = comm, variables, JobSettings.from_environment()
        self._sums = count()  # gives each sum a new seed for stochastic rounding
        self.ledger = Ledger(self._job.ledgers, comm.rank, places)
        self._job.mark(JOINED)
        self._mark_once = cache(self._job.mark)

    def barrier(self) -> None:
        """Wait for all ranks, in an empty all-gather."""
        call, _, _ = self._exchange("all_gather", [np.empty(0)], (("collective", "barrier"),))
        self.ledger.note(call, kind="barrier")

    def move(
        self, op: str, parts: Sequence[Array], targets: Sequence[Array], root: int | None = None
    ) -> None:
        """Send this rank's blocks as bytes, and write the blocks that it ends with."""
        call, data, lengths = self._exchange(op, parts, _purpose(op, parts[0], root), root)
        self.ledger.note(call)
        fill(targets, data, lengths)

    def broadcast(self, x: Array, root: int) -> None:
        """Write the root's bytes. They are divided among the ranks in whole elements."""
        arguments = {"x": bytes_of(x).view(f"u{min(x.itemsize, 8)}"), "root": root}
        call, result = self._perform("broadcast", arguments, _purpose("broadcast", x, root))
        self.ledger.note(call)
        if root != self._comm.rank:
            fill([x], bytes_of(result), ())

    def reduce_scatter(self, x: Array, out: Array, reduction: Reduction) -> None:
        """Reduce the ranks' tensors, and write this rank's equal share."""
        width = out.shape[-1] if out.ndim else 1
        rows = x.reshape(x.size // width if width else self._comm.size, width)
        self.reduce("reduce_scatter", rows, out, reduction)

    def reduce_scatter_parts(
        self, parts: Sequence[Array], out: Array, reduction: Reduction
    ) -> None:
        """Reduce a part for each rank. Shorter parts are padded to the longest."""
        padded = np.zeros((len(parts), max(part.size for part in parts)), parts[0].dtype)
        for row, part in zip(padded, parts, strict=True):
            row[: part.size] = part.reshape(-1)
        if len({part.size for part in parts}) == 1:
            self.reduce_scatter(padded, out, reduction)
        else:
            self.reduce("reduce_scatter", padded, out, reduction)

    def reduce(
        self, op: str, x: Array, out: Array, reduction: Reduction, root: int | None = None
    ) -> None:
        """Reduce the ranks' tensors into `out`. A reduce_scatter divides axis 0."""
        name, factor, of_floats = reduction
        purpose = (*_purpose(op, x, root), ("reduction", name), ("number of elements", x.size))
        if factor is not None:
            x = np.asarray((x.astype(FLOAT32) if x.itemsize < 4 else x) * factor).astype(x.dtype)
        adds = _FOLDS[name] is np.add
        # Nothing leaves a group of one rank, so nothing is quantized.
        asked = adds and self._job.has_format and of_floats and self._comm.size > 1
        too_small = asked and self._job.stays_plain(x.size, x.nbytes)
        note = partial(self.ledger.note, kind=op, size=x.nbytes, too_small=too_small)
        if asked and not too_small:
            call, total, error = self._quantized_sum(op, x, root, purpose)
            note(call, error=error)
        elif adds and x.dtype in _SUMMED:
            values = x.reshape(-1) if op == "all_reduce" or not x.ndim else x
            in_place = op == "all_reduce" and x is out and x.flags.c_contiguous
            arguments = {"x": values, "root": root, "out": values if in_place else None}
            call, total = self._perform(op, arguments, purpose)
            note(call)
            if in_place and name != "AVG":
                return
        else:
            total = self._fold(op, x, reduction, purpose)
            # Record it as a sum of as many bytes, which is how the device would move them.
            like = {"x": Spec((math.ceil(x.nbytes / 4),), FLOAT32), "root": root}
            note(self._bound(op, like), dtype=str(x.dtype))
        if root in (None, self._comm.rank):
            with np.errstate(all="ignore"):
                total = _mean(total, self._comm.size) if name == "AVG" else total
                out[...] = total.reshape(-1)[: out.size].reshape(out.shape)

    def _quantized_sum(
        self, op: str, x: Array, root: int | None, purpose: Purpose
    ) -> tuple[Call, Array, Energies | None]:
        values = np.atleast_1d(x if x.dtype in _SUMMED else x.astype(FLOAT32))
        arguments: dict[str, Any] = {"x": values, "out_dtype": values.dtype, "root": root}
        arguments["seed"] = derived(self._comm.rank, next(self._sums))
        self._mark_once(QUANTIZED)
        arguments["comm_format"] = _format(self._job.format or str(values.dtype))
        if "gather_format" in EVERY_COLLECTIVE[op].options:
            arguments["gather_format"] = _format(self._job.gather_format or self._job.format)
        call, total = self._perform(op, arguments, purpose)
        if not self.ledger.is_kept:
            return call, total, None
        wide = {"x": values, "comm_format": FLOAT32, "root": root}
        exact = bind(EVERY_COLLECTIVE[op], self._comm.size, wide, target_on(self._comm, None))
        return call, total, _error_statistics(total, perform(self._comm, exact, wide)[1])

    @np.errstate(all="ignore")
    def _fold(self, op: str, x: Array, reduction: Reduction, purpose: Purpose) -> Array:
        """Reduce in rank order, for the dtypes and reductions that the Communicator lacks."""
        size, scatters = self._comm.size, EVERY_COLLECTIVE[op].contract.scatters
        parts = np.split(x, size) if scatters else [x]
        _, data, _ = self._exchange("all_to_all" if scatters else "all_gather", parts, purpose)
        terms = data.view(x.dtype).reshape(size, parts[0].size)
        is_narrow = reduction.of_floats and x.itemsize == 1
        total: Array = reduce(_FOLDS[reduction.name], terms.astype(FLOAT32) if is_narrow else terms)
        return total

    def _exchange(
        self, op: str, parts: Sequence[Array], purpose: Purpose, root: int | None = None
    ) -> tuple[Call, Array, list[int]]:
        """Send blocks of bytes. Return the call, the bytes that came, and their lengths."""
        counts = [part.nbytes for part in parts]
        arguments = {"x": bytes_of(*parts), "send_counts": counts, "root": root}
        call, (data, lengths) = self._perform(op, arguments | {"return_counts": True}, purpose)
        return call, data, lengths

    def _perform(self, op: str, arguments: dict[str, Any], purpose: Purpose) -> tuple[Call, Any]:
        return perform(self._comm, self._bound(op, arguments), arguments, purpose)

    def _bound(self, op: str, arguments: dict[str, Any]) -> Call:
        """Bind a call with the machine's defaults, and the job's algorithm if it has the op."""
        operator, machine = EVERY_COLLECTIVE[op], usual_machine(self._variables)
        algorithm, target = _algorithm(self._job.algorithm), target_on(self._comm, machine)
        if algorithm and "algorithm" in operator.options and offers(algorithm, operator.contract):
            arguments = arguments | {"algorithm": algorithm}
            if not algorithm.gathers:
                arguments.pop("gather_format", None)
        call = bind(operator, self._comm.size, arguments, target)
        order = operator.contract.reduces and fixed_order(machine, machine.mode == AIV)
        # Any other algorithm adds in one order on every run as it is. "strict" replaces the chip's.
        if order and (call.turn.algorithm.reorderable or (order == "strict" and not algorithm)):
            return bind(operator, self._comm.size, arguments | {"deterministic": order}, target)
        return call


def _purpose(op: str, x: Array, root: int | None) -> Purpose:
    return ("collective", op), ("tensors' dtype", x.dtype), ("root", root)


def _mean(total: Array, count: int) -> Array:
    """Divide a sum. That of integers is rounded toward zero."""
    if total.dtype.kind not in "biu":
        return total / np.float32(count)
    wide = total.astype(np.int64) if total.itemsize < 8 else total
    quotient: Array = (wide - np.fmod(wide, count)) // count
    return quotient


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
