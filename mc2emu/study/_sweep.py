"""A collective over a range of sizes, measured and reported as nccl-tests does."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mc2emu._memory import require_memory, within_free_memory
from mc2emu.calls._call import Arguments, Call, Operator
from mc2emu.calls._workload import Workload
from mc2emu.formats._dtypes import DType
from mc2emu.formats._tensor import QuantizedTensor, Tensor
from mc2emu.reference._checks import reference_for
from mc2emu.reference._quantize import dequantize
from mc2emu.runtime._communicator import Communicator, links_of, perform
from mc2emu.runtime._control import exchange_objects, share_object
from mc2emu.study._input_errors import on_rank_0
from mc2emu.study._measures import CHECKED_BYTES, count_mismatches
from mc2emu.timing._predict import predict

Row = dict[str, Any]

_ROW = 1024
_NOTES = "machine", "algorithm", "engine", "refusals", "uncalibrated", "typical_error"


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """A benchmark. A size is the whole tensor's. Times include converting to a format and back."""

    operator: Operator
    sizes: Sequence[int]
    element_bytes: int  # what an element counts for in a size
    usual_ranks: int
    dtype: DType
    options: Mapping[str, Any]
    machine: str | None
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
        (call := self._call(size, ranks)[1].turn).trace()
        elements = (1 + call.contract.growth(ranks)) * math.prod(call.largest_shapes[0]) * ranks
        hint = " and checking them (-c 0 does not)" if self.checks else ""
        purpose = f"{ranks} tensors of {size:,} bytes{hint}"
        require_memory(elements * (CHECKED_BYTES if self.checks else 4), purpose, self.checks)

    def run(self, comm: Communicator) -> list[Row]:
        """Run on this rank. Return the rows on rank 0, and [] on the others."""
        on_rank_0(comm, lambda: self.check(comm.size))
        rows = []
        for size in self.sizes:
            workload, call = self._call(size, comm.size)
            seconds, result = self._time(comm, call, workload.arguments(comm.rank, 0, {}, {}))
            own = seconds, result if self.checks else None
            if outcomes := exchange_objects(links_of(comm), {0: own}):
                times, results = zip(*outcomes.values(), strict=True)
                with within_free_memory():
                    wrong = self._wrong(workload, call, results) if self.checks else None
                rows.append(self._row(call, 1e6 * max(times), wrong))
                self.report(rows[-1])
        return rows

    def _call(self, size: int, ranks: int) -> tuple[Workload, Call]:
        operator, contract = self.operator, self.operator.contract
        count = size // self.element_bytes // (1 if contract.regathers else ranks)
        # Rows that the NPU's quantized operators take, where the size allows.
        rows, width = (count // _ROW, _ROW) if count and count % _ROW == 0 else (1, count)
        shape = rows * (1 if contract.regathers else len(contract.holdings(0, ranks)[0])), width
        workload = operator.workload.of(operator, ranks, {"shape": shape, "dtype": self.dtype})
        return workload, workload.bound(self.options, self.machine)

    def _time(self, comm: Communicator, call: Call, arguments: Arguments) -> tuple[float, Tensor]:
        def once() -> Tensor:
            result: Tensor = perform(comm, call, arguments)[1]
            return result.dequantize(self.dtype) if isinstance(result, QuantizedTensor) else result

        for _ in range(self.warmups):
            once()
        share_object(links_of(comm), None)  # a barrier, so that all ranks start together
        start = time.perf_counter()
        for _ in range(self.iterations):
            result = once()
        return (time.perf_counter() - start) / self.iterations, result

    def _wrong(self, workload: Workload, call: Call, results: Sequence[Tensor]) -> int:
        arguments = [workload.arguments(rank, 0, {}, {}) for rank in range(len(results))]
        target = call.request.target
        options = {**workload.explicit(self.options, target), "machine": target.named_machine}
        wanted = (
            dequantize(x).astype(self.dtype) if isinstance(x, QuantizedTensor) else x
            for x in reference_for(self.operator.name, arguments, options).results()
        )
        return sum(map(count_mismatches, results, wanted))

    def _row(self, call: Call, host_us: float, wrong: int | None) -> Row:
        elements, ranks = math.prod(call.turn.size_shape), call.ranks
        twice = call.turn.contract.regathers
        count, size = elements // (1 if twice else ranks), elements * self.element_bytes
        # What each rank's link would carry, for each byte, under the best algorithm.
        bus_factor = (2 if twice else 1) * (ranks - 1) / ranks
        prediction = predict(call)

        def rates(us: float) -> Row:
            rate = size / us / 1e3 if us else 0.0
            return {"time_us": us, "algbw_gb_per_s": rate, "busbw_gb_per_s": rate * bus_factor}

        notes = {name: getattr(prediction, name) for name in _NOTES}
        return {
            "size": size,
            "count": count,
            "type": str(call.turn.payload),
            "ranks": ranks,
            "host": rates(host_us),
            "wrong": wrong,
            "predicted": rates(prediction.time_us) | notes,
        }
