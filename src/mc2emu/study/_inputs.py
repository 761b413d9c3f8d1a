"""Where an experiment's tensors come from: the user's files, a seed, or the built-in sample."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from mc2emu.formats._dtypes import plain_dtype
from mc2emu.formats._tensor import Tensor
from mc2emu.study import _rankfiles
from mc2emu.study._rankfiles import Shape

_SAMPLE = Path(__file__).parent / "sample" / "gpt2_partial_sums.safetensors"
_DEFAULT_RANKS = 8
_DEFAULT_SHAPE = (128, 1024)


class Source(Protocol):
    """One tensor for each rank. Its str says where they are from."""

    def ranks(self) -> int:
        """Return the number of ranks to use if the user names none."""

    def read(self, rank: int, size: int) -> dict[int, Tensor]:
        """Return the tensors that this rank provides, by the rank that they are for."""


def source_of(name: str | None, shape: Shape | None, dtype: str | None, seed: int | None) -> Source:
    """Choose the source that the flags ask for."""
    if name is not None:
        if seed is not None:
            raise ValueError("--seed is for generated data, so it cannot go with --input")
        return _Files(name, shape, dtype)
    if shape is None and dtype is None and seed is None:
        return _Sample()
    return _Generated(shape or _DEFAULT_SHAPE, dtype or "float32", seed or 0)


@dataclass(frozen=True)
class _Files:
    name: str
    shape: Shape | None
    dtype: str | None

    def ranks(self) -> int:
        if _rankfiles.per_rank(self.name):
            return _rankfiles.count_files(self.name)
        return len(_rankfiles.read_all(self.name, None, self.shape, self.dtype))

    def read(self, rank: int, size: int) -> dict[int, Tensor]:
        if _rankfiles.per_rank(self.name):
            return {rank: _rankfiles.read_own(self.name, rank, self.shape, self.dtype)}
        if rank:
            return {}  # on a cluster, only rank 0 need see the file
        return dict(enumerate(_rankfiles.read_all(self.name, size, self.shape, self.dtype)))

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class _Generated:
    shape: Shape
    dtype: str
    seed: int

    def ranks(self) -> int:
        return _DEFAULT_RANKS

    def read(self, rank: int, size: int) -> dict[int, Tensor]:
        dtype = plain_dtype(self.dtype, "--dtype of generated data")
        values = np.random.default_rng([self.seed, rank]).standard_normal(self.shape, np.float32)
        return {rank: values.astype(dtype, copy=False)}

    def __str__(self) -> str:
        return f"standard normal {self.dtype}, seed {self.seed}"


class _Sample:
    def ranks(self) -> int:
        return _DEFAULT_RANKS

    def read(self, rank: int, size: int) -> dict[int, Tensor]:
        tensors = _rankfiles.read_all(str(_SAMPLE), None, None, None)
        return {rank: tensors[rank % len(tensors)]}

    def __str__(self) -> str:
        return "built-in GPT-2 sample"
