"""An experiment with a sum, which can also save a golden test case and check a device's dump."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mc2emu._limits import file_size
from mc2emu._operators import OPERATORS
from mc2emu.collectives._collective import ChipSum, Collective
from mc2emu.files import _rankfiles
from mc2emu.files._atomic import Writer
from mc2emu.files._rankfiles import path_of
from mc2emu.files._tensors import load, suffix_of
from mc2emu.formats._dtypes import Array
from mc2emu.formats._format import Format
from mc2emu.formats._quantize import quantize
from mc2emu.formats._tensor import Tensor
from mc2emu.machines._files import parse_machine
from mc2emu.machines._rules import refusals
from mc2emu.study.goldens._case_folder import (
    CaseFolder,
    case_files,
    case_writers,
    check_formats,
    check_saveable,
    remove_leftovers,
)
from mc2emu.study.goldens._dumps import compare_dumps
from mc2emu.study.run._alternative import alternative_to
from mc2emu.study.run._collective import CollectiveExperiment
from mc2emu.study.run._experiment import Outcome
from mc2emu.study.run._report import Report


@dataclass(frozen=True, kw_only=True)
class SumExperiment(CollectiveExperiment):
    """An all-reduce or a reduce-scatter. Under its quant_ name, the vendor's limits apply."""

    save_case: str | None
    expect: str | None
    expect_rank: int | None

    def bind(self, inputs: Mapping[str, Any], ranks: int) -> tuple[Collective, Tensor]:
        call, x = super().bind(inputs, ranks)
        if self.expect_rank is not None and self.expect_rank >= ranks:
            raise ValueError(f"--expect-rank is {self.expect_rank}, but there are {ranks} ranks")
        if self.save_case or self.expect or isinstance(self.sources["x"], CaseFolder):
            check_formats(call)
        if self.save_case is not None and call.chip_sum != ChipSum():
            raise ValueError(
                "a case folder cannot hold a chip's own order of a plain sum; leave out "
                "--as-device, or write the results with --output"
            )
        if OPERATORS[self.op].vendor_algorithm:
            if not isinstance(call.payload, Format):
                raise ValueError(f"{self.op} takes a quantized --format, not {call.payload}")
            if reasons := refusals(call, parse_machine(self.machine)):
                raise ValueError(f"{'; '.join(reasons)} (the operator {call.op} has no such limit)")
        return call, x

    def assess(self, call: Collective, operands: Tensor, outcomes: Sequence[Outcome]) -> Report:
        report = replace(super().assess(call, operands, outcomes), saved_case=self.save_case)
        if report.predicted.refusals:
            report = replace(report, alternative=alternative_to(call, report.machine))
        source, name = self.sources["x"], self.expect
        if name is None and isinstance(source, CaseFolder) and not (name := source.goldens(call)):
            return replace(report, input=f"{source}, which has no goldens for these options")
        if name is None:
            return report
        payloads, goldens = self._tensors(outcomes)
        comparison = compare_dumps(call, payloads, goldens, self._dumps(name, goldens))
        return replace(report, expect=comparison)

    def _remove_obsolete(self) -> None:
        if self.save_case is not None:
            remove_leftovers(self.save_case)

    def _outputs(self, ranks: int) -> list[Path]:
        if self.save_case is None:
            return super()._outputs(ranks)
        check_saveable(self.save_case, ranks)
        return super()._outputs(ranks) + case_files(self.save_case, ranks)

    def _inputs(self, ranks: int) -> list[Path]:
        compared = range(ranks) if self.expect_rank is None else [self.expect_rank]
        dumps = [path_of(self.expect, rank) for rank in compared] if self.expect else []
        for path in dumps:
            suffix_of(path)
            file_size(path)
        return super()._inputs(ranks) + dumps

    def _writers(
        self, call: Collective, rank: int, result: Tensor, outcomes: Sequence[Outcome]
    ) -> Iterator[tuple[Path, Writer]]:
        yield from super()._writers(call, rank, result, outcomes)
        if self.save_case is not None and outcomes:
            yield from case_writers(self.save_case, self.op, call, *self._tensors(outcomes))

    def _tensors(self, outcomes: Sequence[Outcome]) -> tuple[list[Tensor], list[Array]]:
        payloads = [self._payload(outcome.inputs, quantize) for outcome in outcomes]
        return payloads, [np.asarray(outcome.result) for outcome in outcomes]

    def _dumps(self, name: str, goldens: Sequence[Array]) -> dict[int, Any]:
        dtype, raw = goldens[0].dtype.name, suffix_of(path_of(name, 0)) == ".bin"
        if self.expect_rank is not None or _rankfiles.per_rank(name):
            ranks = range(len(goldens)) if self.expect_rank is None else [self.expect_rank]
            shapes = [golden.shape if raw else None for golden in goldens]
            return {rank: _rankfiles.read_own(name, rank, shapes[rank], dtype) for rank in ranks}
        if not raw:
            return dict(enumerate(_rankfiles.read_all(name, len(goldens), None, dtype)))
        ends = np.cumsum([golden.size for golden in goldens])
        if (size := file_size(path := path_of(name, 0))) != ends[-1] * goldens[0].itemsize:
            raise ValueError(
                f"{path} has {size:,} bytes, but all ranks' {dtype} results take "
                f"{ends[-1] * goldens[0].itemsize:,}; for one rank's, give --expect-rank"
            )
        return dict(enumerate(np.split(load(path, shape=-1, dtype=dtype), ends[:-1])))
