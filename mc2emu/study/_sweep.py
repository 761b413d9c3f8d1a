"""A collective over a range of sizes, measured and reported as nccl-tests does."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mc2emu import reference
from mc2emu._memory import require_memory, within_free_memory
from mc2emu._operators import COLLECTIVES
from mc2emu.collectives._collective import Collective
from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import DType
from mc2emu.formats._format import Encoding, Format
from mc2emu.formats._tensor import QuantizedTensor, Tensor
from mc2emu.machines._files import parse_machine
from mc2emu.runtime._communicator import Communicator, links_of
from mc2emu.runtime._control import exchange_objects, share_object
from mc2emu.study._input_errors import on_rank_0
from mc2emu.study._inputs import Generated
from mc2emu.study._measures import CHECKED_BYTES, count_mismatches
from mc2emu.timing._predict import collective_of, predict

Row = dict[str, Any]

_ROW = 1024
_NOTES = "algorithm", "engine", "refusals", "uncalibrated", "typical_error"


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """A benchmark. A size is the whole tensor's. Times include converting to `format` and back."""

    op: str
    sizes: Sequence[int]
    element_bytes: int  # what an element counts for in a size
    usual_ranks: int
    dtype: DType
    format: Encoding
    options: Mapping[str, Any]
    machine: str
    warmups: int
    iterations: int
    checks: bool
    report: Callable[[Row], None]  # is given each row on rank 0

    def ranks(self) -> int:
        """Return the number of ranks to use if the user names none."""
        return self.usual_ranks

    def check(self, ranks: int) -> None:
        """Raise if the call is invalid or memory is too small, without starting any rank."""
        size = max(self.sizes)
        (call := self._call(size, ranks)).trace()
        each = (
            (1 + call.contract.growth(ranks))
            * math.prod(call.largest_shapes[0])
            * (CHECKED_BYTES if self.checks else 4)
        )
        hint = " and checking them (-c 0 does not)" if self.checks else ""
        require_memory(each * ranks, f"{ranks} tensors of {size:,} bytes{hint}", self.checks)

    def run(self, comm: Communicator) -> list[Row]:
        """Run on this rank. Return the rows on rank 0, and [] on the others."""
        on_rank_0(comm, lambda: self.check(comm.size))
        rows = []
        for size in self.sizes:
            call = self._call(size, comm.size)
            source = Generated(call.largest_shapes[0], self.dtype, seed=0)
            seconds, result = self._time(comm, call, source.read(comm.rank, comm.size)[comm.rank])
            own = seconds, result if self.checks else None
            if outcomes := exchange_objects(links_of(comm), {0: own}):
                times, results = zip(*outcomes.values(), strict=True)
                with within_free_memory():
                    wrong = self._wrong(call, source, results) if self.checks else None
                rows.append(self._row(call, 1e6 * max(times), wrong))
                self.report(rows[-1])
        return rows

    def _call(self, size: int, ranks: int) -> Collective:
        contract = COLLECTIVES[self.op].contract
        count = size // self.element_bytes // (1 if contract.regathers else ranks)
        # Rows that the NPU's quantized operators take, where the size allows.
        rows, width = (count // _ROW, _ROW) if count and count % _ROW == 0 else (1, count)
        shape = rows * (1 if contract.regathers else len(contract.holdings(0, ranks)[0])), width
        machine = parse_machine(self.machine)
        return collective_of(self.op, shape, self.format, ranks, machine, **self.options)

    def _options(self, call: Collective) -> Mapping[str, Any]:
        return {**self.options, "algorithm": call.algorithm}

    def _time(self, comm: Communicator, call: Collective, x: Any) -> tuple[float, Tensor]:
        options = self._options(call)

        def once() -> Tensor:
            result: Tensor = getattr(comm, self.op)(
                convert(x, self.format, seed=comm.rank), **options
            )
            return result.dequantize(self.dtype) if isinstance(result, QuantizedTensor) else result

        for _ in range(self.warmups):
            once()
        share_object(links_of(comm), None)  # a barrier, so that all ranks start together
        start = time.perf_counter()
        for _ in range(self.iterations):
            result = once()
        return (time.perf_counter() - start) / self.iterations, result

    def _wrong(self, call: Collective, source: Generated, results: Sequence[Tensor]) -> int:
        inputs: list[Any] = [source.read(rank, 0)[rank] for rank in range(len(results))]
        if isinstance(self.format, Format):
            inputs = [
                reference.quantize(x, self.format, seed=rank) for rank, x in enumerate(inputs)
            ]
            if not call.contract.reduces:
                inputs = [reference.dequantize(q).astype(self.dtype) for q in inputs]
        wanted = getattr(reference, self.op)(inputs, **self._options(call))
        return sum(map(count_mismatches, results, wanted))

    def _row(self, call: Collective, host_us: float, wrong: int | None) -> Row:
        elements, ranks, twice = math.prod(call.size_shape), call.ranks, call.contract.regathers
        count, size = elements // (1 if twice else ranks), elements * self.element_bytes
        # What each rank's link would carry, for each byte, under the best algorithm.
        bus_factor = (2 if twice else 1) * (ranks - 1) / ranks
        prediction = predict(call, parse_machine(self.machine), self.dtype)

        def rates(us: float) -> Row:
            rate = size / us / 1e3 if us else 0.0
            return {"time_us": us, "algbw_gb_per_s": rate, "busbw_gb_per_s": rate * bus_factor}

        notes = {name: getattr(prediction, name) for name in _NOTES}
        return {
            "size": size,
            "count": count,
            "type": str(self.format),
            "ranks": ranks,
            "host": rates(host_us),
            "wrong": wrong,
            "predicted": rates(prediction.time_us) | notes,
        }
