"""What a run may also do: save a golden test case, and check a device's dump."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mc2emu._arguments import either_of
from mc2emu._limits import file_size
from mc2emu.calls._call import Call
from mc2emu.files import _rankfiles
from mc2emu.files._atomic import Writer
from mc2emu.files._rankfiles import path_of
from mc2emu.files._tensors import load, suffix_of
from mc2emu.formats._codec import Codec
from mc2emu.formats._dtypes import Array
from mc2emu.formats._tensor import QuantizedTensor, Tensor
from mc2emu.study.goldens._case_folder import CaseFolder, file_of
from mc2emu.study.goldens._dumps import DECODED, compare_dumps, viewed_as
from mc2emu.study.goldens._golden import Golden
from mc2emu.study.goldens._saving import case_writers, earlier_files, golden_stems


class Goldens(NamedTuple):
    """The flags of that name, and the case that is run."""

    save_case: str | None
    expect: str | None
    expect_rank: int | None
    expect_result: str | None
    plot: str | None
    case: CaseFolder | None

    def files(self, ranks: int) -> tuple[list[Path], list[Path]]:
        """Check the flags, and list the files that they replace and read."""
        if self.expect_rank is not None and self.expect_rank >= ranks:
            raise ValueError(f"--expect-rank is {self.expect_rank}, but there are {ranks} ranks")
        dumps = [path_of(self.expect, rank) for rank in self._ranks(ranks)] if self.expect else []
        for path in dumps:
            suffix_of(path)
            file_size(path)
        replaced = [] if self.save_case is None else sorted(earlier_files(self.save_case))
        return replaced + ([] if self.plot is None else [path_of(self.plot, 0)]), dumps

    def fields(self, golden: Golden, asked: Call, origin: str) -> dict[str, Any]:
        """Compare any dumps or stored goldens with the results, and return the report's fields."""
        fields: dict[str, Any] = {"saved_case": self.save_case, "expect": None}
        if self.expect:
            dumps = self._dumps(self.expect, golden)
        elif not self.case:
            return fields
        elif not (dumps := _stored_goldens(self.case, golden, asked)):
            if self.plot is not None:
                raise ValueError(
                    f"{self.case} has no goldens for these options, so --plot needs --expect"
                )
            return fields | {"input": f"{origin}, which has no goldens for these options"}
        return fields | {"expect": compare_dumps(golden, dumps, self.plot is not None)}

    def writers(self, golden: Golden, asked: Call) -> tuple[dict[Path, Writer], set[Path]]:
        """Return the files of the case to save, and those of an earlier one that must go."""
        if self.save_case is None:
            return {}, set()
        writers = case_writers(self.save_case, golden, asked)
        obsolete = earlier_files(self.save_case) - writers.keys()
        path_of(self.save_case, 0).mkdir(exist_ok=True)
        return writers, obsolete

    def _ranks(self, ranks: int) -> list[int]:
        return list(range(ranks)) if self.expect_rank is None else [self.expect_rank]

    def _dumps(self, name: str, golden: Golden) -> dict[int, dict[str, Array]]:
        """Read one of the results, or else all that --output writes."""
        ranks, call = self._ranks(golden.call.ranks), golden.call
        arrays = {rank: golden.arrays(golden.results[rank]) for rank in ranks}
        names = list(arrays[ranks[0]])
        if (result := self.expect_result or names[0]) not in names:
            raise ValueError(f"--expect-result must be {either_of(names)} here, got {result!r}")
        wanted = {rank: own[result] for rank, own in arrays.items()}
        single = self.expect_rank is not None or _rankfiles.per_rank(name)
        try:
            read = _read(name, wanted, single, call.codecs)
        except ValueError as error:
            if self.expect_result or not isinstance(golden.results[0], tuple):
                raise
            return _as_output(name, golden, ranks, single, error)
        return {
            rank: golden.arrays(x) if isinstance(x, QuantizedTensor) else {result: x}
            for rank, x in read.items()
        }


def _stored_goldens(case: CaseFolder, golden: Golden, asked: Call) -> dict[int, dict[str, Array]]:
    """Read those of a case's goldens that it has, if they are this call's."""
    dumps: dict[int, dict[str, Array]] = {}
    arrays = [golden.arrays(result) for result in golden.results]
    applies = case.describes(asked, golden.arguments[0])
    for name, stem in golden_stems(list(arrays[0]) * applies).items():
        files = file_of(case.folder, stem)
        if any(path_of(files, rank).exists() for rank in range(len(arrays))):
            wanted = {rank: own[name] for rank, own in enumerate(arrays)}
            for rank, x in _read(files, wanted, True, []).items():
                dumps.setdefault(rank, {})[name] = np.asarray(x)
    return dumps


def _as_output(
    name: str, golden: Golden, ranks: list[int], single: bool, failure: ValueError
) -> dict[int, dict[str, Array]]:
    """--output stacks a sum and its norm, and decodes rows that have scales."""
    outputs: dict[int, Any] = {
        rank: golden.call.main_result(golden.results[rank]) for rank in ranks
    }
    try:
        if outputs[ranks[0]] is golden.results[ranks[0]][0]:
            raise failure
        read = _read(name, outputs, single, [])
    except ValueError:
        raise failure from None
    if outputs[ranks[0]].shape == golden.results[ranks[0]][0].shape:
        return {rank: {DECODED: np.asarray(x)} for rank, x in read.items()}
    return {rank: golden.arrays(tuple(np.asarray(x))) for rank, x in read.items()}


def _read(
    name: str, wanted: Mapping[int, Array], single: bool, codecs: list[Codec]
) -> dict[int, Tensor]:
    """Read arrays like `wanted`: each from a file of its own if `single`, and else all from one."""
    dtype, raw = next(iter(wanted.values())).dtype, suffix_of(path_of(name, 0)) == ".bin"
    if not raw and single:
        read = {rank: _rankfiles.read_own(name, rank, None, dtype.name, codecs) for rank in wanted}
    elif not raw:
        read = dict(enumerate(_rankfiles.read_all(name, len(wanted), None, dtype.name, codecs)))
    else:
        read = {}
        for ranks in [[rank] for rank in wanted] if single else [list(wanted)]:
            path, ends = path_of(name, ranks[0]), np.cumsum([wanted[rank].size for rank in ranks])
            if (size := file_size(path)) != (expected := ends[-1] * dtype.itemsize):
                whose = f"rank {ranks[0]}'s {dtype} result {wanted[ranks[0]].shape} takes"
                whose = whose if single else f"all ranks' {dtype} results take"
                hint = "" if single else "; for one rank's, give --expect-rank"
                raise ValueError(f"{path} has {size:,} bytes, but {whose} {expected:,}{hint}")
            parts = np.split(load(path, shape=-1, dtype=dtype), ends[:-1])
            read |= {r: x.reshape(wanted[r].shape) for r, x in zip(ranks, parts, strict=True)}
    for rank, x in read.items():
        if not isinstance(x, QuantizedTensor):
            read[rank] = viewed_as(wanted[rank], x, rank)
    return read
