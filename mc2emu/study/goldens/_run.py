"""What a run of a sum may also do: save a golden test case, and check a device's dump."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mc2emu._limits import file_size
from mc2emu.calls._call import Arguments, Call
from mc2emu.calls._collective import payload_of
from mc2emu.files import _rankfiles
from mc2emu.files._atomic import Writer
from mc2emu.files._rankfiles import path_of
from mc2emu.files._tensors import load, suffix_of
from mc2emu.formats._dtypes import Array
from mc2emu.study.goldens._case_folder import (
    CaseFolder,
    case_files,
    case_writers,
    check_formats,
    check_saveable,
    remove_leftovers,
)
from mc2emu.study.goldens._dumps import compare_dumps


class Goldens(NamedTuple):
    """The flags of that name, and the case that is run."""

    save_case: str | None
    expect: str | None
    expect_rank: int | None
    case: CaseFolder | None

    def files(self, call: Call) -> tuple[list[Path], list[Path]]:
        """Check the flags against a call, and list the files that they write and read."""
        if self.expect_rank is not None and self.expect_rank >= call.ranks:
            raise ValueError(
                f"--expect-rank is {self.expect_rank}, but there are {call.ranks} ranks"
            )
        if any(self):
            check_formats(call.turn)
        compared = range(call.ranks) if self.expect_rank is None else [self.expect_rank]
        dumps = [path_of(self.expect, rank) for rank in compared] if self.expect else []
        for path in dumps:
            suffix_of(path)
            file_size(path)
        if self.save_case is None:
            return [], dumps
        check_saveable(self.save_case, call.ranks)
        return case_files(self.save_case, call.ranks), dumps

    def fields(
        self, call: Call, origin: str, arguments: Sequence[Arguments], results: Sequence[Array]
    ) -> dict[str, Any]:
        """Compare any dumps or stored goldens with the results, and return the report's fields."""
        fields: dict[str, Any] = {"saved_case": self.save_case, "expect": None}
        if name := self.expect or (self.case and self.case.goldens(call)):
            payloads = [payload_of(call.turn, own) for own in arguments]
            fields["expect"] = compare_dumps(
                call.turn, payloads, results, self._dumps(name, results)
            )
        elif self.case:
            fields["input"] = f"{origin}, which has no goldens for these options"
        return fields

    def writers(
        self, call: Call, arguments: Sequence[Arguments], results: Sequence[Array]
    ) -> Iterator[tuple[Path, Writer]]:
        """Yield the files of the case to save, if any."""
        if self.save_case is not None:
            payloads = [payload_of(call.turn, own) for own in arguments]
            yield from case_writers(self.save_case, call, payloads, results)

    def remove_obsolete(self) -> None:
        """Remove what the case that was just saved has made obsolete."""
        if self.save_case is not None:
            remove_leftovers(self.save_case)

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
