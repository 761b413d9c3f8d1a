"""The process group's primitives on a Communicator: sums, and collectives of bytes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
import torch

from mc2emu._operators import EVERY_COLLECTIVE
from mc2emu._plugins import load_algorithm
from mc2emu.algorithms._algorithm import Algorithm, offers
from mc2emu.algorithms._builtin import is_auto, parse_algorithm
from mc2emu.algorithms._contracts import ALL_REDUCE
from mc2emu.calls._call import Call, bind
from mc2emu.formats._dtypes import BFLOAT16, FLOAT16, FLOAT32, Array
from mc2emu.formats._tensor import Spec, decoded
from mc2emu.job._ledger import Energies, Ledger, Pace
from mc2emu.job._settings import ALL_TO_ALLS, JOINED, SUMS, JobSettings
from mc2emu.machines._machine import AIV
from mc2emu.machines._setting import fixed_order, usual_machine
from mc2emu.runtime._agreement import Purpose
from mc2emu.runtime._communicator import Communicator, perform, target_on
from mc2emu.torch_npu._tensors import Tensor
from mc2emu.torch_npu.c10d._arrays import bytes_of, fill, words_of
from mc2emu.torch_npu.c10d._job_format import JobFormat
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


class Reducer(NamedTuple):
    """How the tensors of a call are combined."""

    name: str
    factor: float | None  # of PREMUL_SUM
    of_floats: bool

    @staticmethod
    def checked(opts: Any, x: Tensor, scatters: bool) -> Reducer:
        """Read a call's options, or a ReduceOp, and check it for a tensor."""
        op = getattr(opts, "reduceOp", opts)
        name, factor = "SUM" if op is None else getattr(op, "op", op).name, None
        if not x.is_cpu:
            check_reduction(name, x.dtype, scatters)
        if name[0] == "B" and x.is_floating_point():
            raise ValueError(f"ReduceOp.{name} takes integers, got {x.dtype}")
        if name == "PREMUL_SUM":
            factor = float(torch.as_tensor(op.__getstate__()[1], dtype=torch.float64))
        return Reducer(name, factor, x.is_floating_point())


class Calls:
    """One rank's primitives. The ranks agree on the program's call, whichever call carries it."""

    def __init__(
        self, comm: Communicator, places: Sequence[int], variables: Mapping[str, str]
    ) -> None:
        self._comm, self._variables, self._job = comm, variables, JobSettings.from_environment()
        self.ledger = Ledger(self._job, comm.rank, places)
        self.pace = Pace("", 1)  # of the program's call that is running
        self.format = JobFormat(self._job, self.ledger)
        self._job.mark(JOINED)

    def barrier(self) -> None:
        """Wait for all ranks, in an empty all-gather."""
        call, _, _ = self._exchange("all_gather", [np.empty(0)], (("collective", "barrier"),))
        self._note(call, kind="barrier")

    def move(
        self, op: str, parts: Sequence[Array], targets: Sequence[Array], root: int | None = None
    ) -> None:
        """Send this rank's blocks as bytes, and write the blocks that it ends with."""
        call, data, lengths = self._exchange(op, parts, _purpose(op, parts[0], root), root)
        self._note(call)
        fill(targets, data, lengths)

    def all_to_all(self, parts: Sequence[Array], targets: Sequence[Array]) -> None:
        """Move blocks as bytes, or as rows in the job's format."""
        op, like = "all_to_all", parts[0]
        if not (width := self._quantized_width(like)):
            return self.move(op, parts, targets)
        rows = bytes_of(*parts).view(like.dtype).reshape(-1, width)
        plain = {"x": rows, "send_counts": [part.size // width for part in parts]}
        arguments = plain | self.format.options(EVERY_COLLECTIVE[op], None, self._comm.rank)
        purpose = _purpose(op, like, None)
        call, (got, counts) = self._perform(op, arguments | {"return_counts": True}, purpose)
        got = decoded(got).astype(like.dtype)
        error = self.format.error(self._comm, got, self._bound(op, plain), plain)
        self._note(call, error=error, size=rows.nbytes)
        return fill(targets, bytes_of(got), [count * width * like.itemsize for count in counts])

    def broadcast(self, x: Array, root: int) -> None:
        """Write the root's bytes. They are divided among the ranks in whole elements."""
        arguments = {"x": bytes_of(x).view(words_of(x)), "root": root}
        call, result = self._perform("broadcast", arguments, _purpose("broadcast", x, root))
        self._note(call)
        if root != self._comm.rank:
            fill([x], bytes_of(result), ())

    def reduce_scatter(self, x: Array, out: Array, reduction: Reducer) -> None:
        """Reduce the ranks' tensors, and write this rank's equal share."""
        width = out.shape[-1] if out.ndim else 1
        rows = x.reshape(x.size // width if width else self._comm.size, width)
        self.reduce("reduce_scatter", rows, out, reduction)

    def reduce_scatter_parts(self, parts: Sequence[Array], out: Array, reduction: Reducer) -> None:
        """Reduce a part for each rank. Shorter parts are padded to the longest.

        As torch_npu does, it joins any number of equal parts, and cuts or pads that to fit.
        """
        if len({part.size for part in parts}) == 1:
            joined, size = bytes_of(*parts).view(parts[0].dtype), self._comm.size * out.size
            if len(joined) < size:
                joined = np.concatenate([joined, np.zeros(size - len(joined), joined.dtype)])
            return self.reduce_scatter(joined[:size], out, reduction)
        padded = np.zeros((len(parts), max(part.size for part in parts)), parts[0].dtype)
        for row, part in zip(padded, parts, strict=True):
            row[: part.size] = part.reshape(-1)
        return self.reduce("reduce_scatter", padded, out, reduction)

    def reduce(
        self, op: str, x: Array, out: Array, reduction: Reducer, root: int | None = None
    ) -> None:
        """Reduce the ranks' tensors into `out`. A reduce_scatter divides axis 0."""
        name, factor, _ = reduction
        purpose = (*_purpose(op, x, root), ("reduction", name), ("number of elements", x.size))
        if factor is not None:
            x = np.asarray((x.astype(FLOAT32) if x.itemsize < 4 else x) * factor).astype(x.dtype)
        arguments, details = self._sum_of(op, x, reduction, root)
        if "dtype" in details:
            total = self._fold(op, x, reduction, purpose)
            self._note(self._bound(op, arguments), **details)
        else:
            values = x.astype(arguments["x"].encoding, copy=False).reshape(arguments["x"].shape)
            is_plain = "comm_format" not in arguments
            in_place = (
                is_plain
                and EVERY_COLLECTIVE[op].contract is ALL_REDUCE
                and x is out
                and x.flags.c_contiguous
            )
            tensors = {"x": values, "out": values if in_place else None}
            call, total = self._perform(op, arguments | tensors, purpose)
            error = None if is_plain else self._error(op, values, total, root)
            self._note(call, error=error, **details)
            if in_place and name != "AVG":
                return
        if root in (None, self._comm.rank):
            with np.errstate(all="ignore"):
                total = _mean(total, self._comm.size) if name == "AVG" else total
                out[...] = total.reshape(-1)[: out.size].reshape(out.shape)

    def _sum_of(
        self, op: str, x: Array, reduction: Reducer, root: int | None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the arguments of the call that a reduction is, and what the ledger adds to it."""
        adds = _FOLDS[reduction.name] is np.add
        asked = adds and reduction.of_floats and self.format.applies_to(SUMS)
        too_small = asked and self._job.stays_plain(x.size, x.nbytes)
        details = {"kind": op, "size": x.nbytes, "too_small": too_small}
        if asked and not too_small:
            dtype = x.dtype if x.dtype in _SUMMED else FLOAT32
            options = self.format.options(EVERY_COLLECTIVE[op], dtype, self._comm.rank)
            arguments = {"x": Spec(x.shape or (1,), dtype), "out_dtype": dtype, **options}
        elif adds and x.dtype in _SUMMED:
            shape = (
                (x.size,) if EVERY_COLLECTIVE[op].contract is ALL_REDUCE or not x.ndim else x.shape
            )
            arguments = {"x": Spec(shape, x.dtype)}
        else:  # it is timed as a sum of as many bytes, which is how the device would move them
            arguments = {"x": Spec((math.ceil(x.nbytes / 4),), FLOAT32)}
            details["dtype"] = str(x.dtype)
        return arguments | {"root": root}, details

    def _error(self, op: str, x: Array, total: Array, root: int | None) -> Energies | None:
        wide = {"x": x, "comm_format": FLOAT32, "root": root}
        exact = bind(EVERY_COLLECTIVE[op], self._comm.size, wide, target_on(self._comm, None))
        return self.format.error(self._comm, total, exact, wide)

    def _quantized_width(self, x: Array) -> int:
        """Return the length of a row if an all-to-all takes the format, and else 0.

        The ranks' blocks differ in size, so that length decides whether they are too small.
        """
        width = x.shape[-1] if x.ndim > 1 and x.dtype in _SUMMED else 0
        is_asked = self._job.format and self.format.applies_to(ALL_TO_ALLS)
        return width if is_asked and not self._job.stays_plain(width, width * x.itemsize) else 0

    def _note(self, call: Call, **details: Any) -> None:
        self.ledger.note(call, self.pace, **details)

    @np.errstate(all="ignore")
    def _fold(self, op: str, x: Array, reduction: Reducer, purpose: Purpose) -> Array:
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
        # Any other algorithm adds in one order on every run as it is, unless the chip has another.
        is_ruled = order == "strict" or any(rule.is_deterministic for rule in machine.auto)
        if order and (call.turn.algorithm.reorderable or (is_ruled and not algorithm)):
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
def _algorithm(spec: str | None) -> Algorithm | None:
    return parse_algorithm(load_algorithm(spec)) if spec and not is_auto(spec) else None
