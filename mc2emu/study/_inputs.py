"""Where an experiment's inputs come from: the user's files, a seed, or the built-in sample."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mc2emu._limits import rank_count, read_small
from mc2emu.files import _rankfiles
from mc2emu.files._rankfiles import Shape
from mc2emu.files._tensors import load
from mc2emu.formats._codec import Codec
from mc2emu.formats._dtypes import Array
from mc2emu.formats._tensor import Tensor
from mc2emu.tiling._structs import Mc2Msg

_SAMPLE = Path(__file__).parent / "sample" / "gpt2_partial_sums.safetensors"


class Source(ABC):
    """One input for each rank. Its str describes it in reports."""

    @abstractmethod
    def read(self, rank: int, size: int) -> dict[int, Any]:
        """Return the inputs that this rank provides, by the rank that they are for."""

    def ranks(self) -> int | None:
        """Return the number of ranks that it has data for, if that is fixed."""
        return None

    def files(self, ranks: int) -> set[Path]:
        """Return the user's files that it reads."""
        return set()


@dataclass(frozen=True)
class _Named(Source):
    name: str

    def files(self, ranks: int) -> set[Path]:
        return {_rankfiles.path_of(self.name, rank) for rank in range(ranks)}

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Files(_Named):
    """Tensors in a file, or in a file for each rank."""

    shape: Shape | None
    dtype: str | None
    codecs: tuple[Codec, ...] = ()

    def read(self, rank: int, size: int) -> dict[int, Tensor]:
        if _rankfiles.per_rank(self.name):
            return {rank: _rankfiles.read_own(self.name, rank, self.shape, self.dtype, self.codecs)}
        if rank:
            return {}  # on a cluster, only rank 0 need see the file
        return dict(enumerate(self._read_all(size)))

    def ranks(self) -> int:
        if _rankfiles.per_rank(self.name):
            return _rankfiles.count_files(self.name)
        return len(self._read_all(None))

    def _read_all(self, ranks: int | None) -> list[Tensor]:
        return _rankfiles.read_all(self.name, ranks, self.shape, self.dtype, self.codecs)


class ExpertIds(_Named):
    """All ranks' expert ids, for rank 0, which makes the workload."""

    def read(self, rank: int, size: int) -> dict[int, Any]:
        return {} if rank else dict.fromkeys(range(size)) | {0: read_expert_ids(self.name, size)}

    def ranks(self) -> int:
        return len(read_expert_ids(self.name, None))


class Gpt2Sample(Source):
    """Partial sums from a tensor-parallel GPT-2; see sample/README.md."""

    def read(self, rank: int, size: int) -> dict[int, Tensor]:
        tensors = gpt2_sample()
        return {rank: tensors[rank % len(tensors)]}

    def files(self, ranks: int) -> set[Path]:
        return {_SAMPLE}

    def __str__(self) -> str:
        return "built-in GPT-2 sample"


class MessageFile(_Named):
    """One Mc2Msg for all ranks: the bytes of the C structure, or JSON."""

    def read(self, rank: int, size: int) -> dict[int, Mc2Msg]:
        if rank:
            return {}
        [path] = self.files(1)
        raw, dump_size = read_small(path), len(Mc2Msg().to_bytes())
        dump = len(raw) == dump_size and path.suffix.lower() != ".json"
        try:
            msg = Mc2Msg.from_bytes(raw) if dump else Mc2Msg.from_json(raw)
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(
                f"{path} is neither the {dump_size} bytes of an Mc2Msg (it has {len(raw)}) nor its "
                f"JSON: {error}"
            ) from None
        return dict.fromkeys(range(size), msg)


def gpt2_sample(ranks: int = 8) -> list[Array]:
    """Return real partial sums of a tensor-parallel GPT-2: bfloat16 (48, 768) for each rank.

    They are what 8 ranks feed into the all-reduce after the third MLP. More ranks repeat them.
    """
    tensors = _rankfiles.read_all(str(_SAMPLE), None, None, None)
    return [np.array(tensors[rank % len(tensors)]) for rank in range(rank_count(ranks))]


def read_ranks(name: str, shape: Shape | None = None, dtype: str | None = None) -> list[Tensor]:
    """Read every rank's tensor, from one file or from a file for each."""
    count = (files := Files(name, shape, dtype)).ranks()
    return [x for rank in range(count) for x in files.read(rank, count).values()]


def read_expert_ids(source: Any, ranks: int | None) -> list[Any]:
    """Return each rank's ids, of shape (tokens, top_k). A single table is split among the ranks."""
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        source = None if _rankfiles.per_rank(name) else load(_rankfiles.path_of(name, 0))
        if isinstance(source, dict) and len(source) == 1 and "rank0" not in source:
            [source] = source.values()
        if not isinstance(source, np.ndarray):
            return read_ranks(name)
    if isinstance(source, np.ndarray) and source.ndim < 3:
        return np.array_split(np.atleast_1d(source), ranks or 8)
    return list(source)
