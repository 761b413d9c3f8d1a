"""Where an experiment's inputs come from: the user's files, a seed, or the built-in sample."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mc2emu._limits import read_small
from mc2emu.files import _rankfiles
from mc2emu.files._rankfiles import Shape
from mc2emu.formats._codec import Codec
from mc2emu.formats._dtypes import kernel_input
from mc2emu.formats._format import Encoding, Format
from mc2emu.formats._noise import derived
from mc2emu.formats._quantize import quantize
from mc2emu.formats._tensor import QuantizedTensor, Tensor
from mc2emu.npu._operands import is_integer
from mc2emu.tiling._structs import Mc2Msg

_SAMPLE = Path(__file__).parent / "sample" / "gpt2_partial_sums.safetensors"


class Source(ABC):
    """One input for each rank. Its str describes it in reports."""

    @abstractmethod
    def read(self, rank: int, size: int) -> dict[int, Any]:
        """Return the inputs that this rank provides, by the rank that they are for."""

    def ranks(self) -> int:
        """Return the number of ranks to use if the user names none."""
        return 8

    def after(self, inputs: Mapping[str, Any]) -> Source:
        """Return the source to read, given this rank's inputs from the earlier sources."""
        return self

    def generated_shape(self) -> Shape | None:
        """Return the shape of the tensor that it generates, to check memory beforehand."""
        return None

    def files(self, ranks: int) -> set[Path]:
        """Return the user's files that it reads."""
        return set()


@dataclass(frozen=True)
class Files(Source):
    """Tensors in a file, or in a file for each rank."""

    name: str
    shape: Shape | None
    dtype: str | None
    codecs: tuple[Codec, ...] = ()

    def read(self, rank: int, size: int) -> dict[int, Tensor]:
        if _rankfiles.per_rank(self.name):
            return {rank: _rankfiles.read_own(self.name, rank, self.shape, self.dtype, self.codecs)}
        if rank:
            return {}  # on a cluster, only rank 0 need see the file
        return dict(
            enumerate(_rankfiles.read_all(self.name, size, self.shape, self.dtype, self.codecs))
        )

    def ranks(self) -> int:
        if _rankfiles.per_rank(self.name):
            return _rankfiles.count_files(self.name)
        return len(_rankfiles.read_all(self.name, None, self.shape, self.dtype, self.codecs))

    def files(self, ranks: int) -> set[Path]:
        return {_rankfiles.path_of(self.name, rank) for rank in range(ranks)}

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Generated(Source):
    """Standard normal values, or uniform ones of an integer type. Each `stream` is independent."""

    shape: Shape
    kind: Encoding
    seed: int
    stream: int = 0

    def read(self, rank: int, size: int) -> dict[int, Tensor]:
        rng = np.random.default_rng([self.seed, rank, self.stream + 1])
        if isinstance(self.kind, Format):
            return {rank: quantize(rng.standard_normal(self.shape, np.float32), self.kind)}
        if is_integer(self.kind):
            limit = 128 if self.kind == np.int8 else 8
            return {rank: rng.integers(-limit, limit, self.shape, np.int8).astype(self.kind)}
        return {rank: rng.standard_normal(self.shape, np.float32).astype(self.kind, copy=False)}

    def generated_shape(self) -> Shape:
        return self.shape

    def __str__(self) -> str:
        spread = "uniform" if is_integer(self.kind) else "standard normal"
        return f"{spread} {self.kind}, seed {self.seed}"


@dataclass(frozen=True)
class RoundingSeeds(Source):
    """A seed for each rank's stochastic rounding."""

    seed: int

    def read(self, rank: int, size: int) -> dict[int, int]:
        return {rank: rounding_seed(self.seed, rank)}

    def __str__(self) -> str:
        return f"rounding seed {self.seed}"


class Gpt2Sample(Source):
    """Partial sums from a tensor-parallel GPT-2; see sample/README.md."""

    def read(self, rank: int, size: int) -> dict[int, Tensor]:
        tensors = _rankfiles.read_all(str(_SAMPLE), None, None, None)
        return {rank: tensors[rank % len(tensors)]}

    def files(self, ranks: int) -> set[Path]:
        return {_SAMPLE}

    def __str__(self) -> str:
        return "built-in GPT-2 sample"


@dataclass(frozen=True)
class MessageFile(Source):
    """One Mc2Msg for all ranks: the bytes of the C structure, or JSON."""

    name: str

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

    def files(self, ranks: int) -> set[Path]:
        return {_rankfiles.path_of(self.name, 0)}

    def __str__(self) -> str:
        return self.name


def rounding_seed(seed: int, *stream: int) -> int:
    """Derive a seed for stochastic rounding from --seed, which may have any number of bits."""
    return derived(seed % 2**64, *stream)


def as_operand(x: Tensor) -> Tensor:
    """Convert float64, NumPy's default, to float32, and leave other tensors as they are."""
    wide = not isinstance(x, QuantizedTensor) and x.dtype == np.float64
    return kernel_input(x, "an operand") if wide else x
