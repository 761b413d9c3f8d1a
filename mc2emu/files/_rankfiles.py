"""How files hold one tensor for each rank.

A single file holds either tensors rank0, rank1, ..., or one tensor whose first axis is the rank.
A name that contains {rank} stands for one file per rank.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mc2emu._limits import RANKS
from mc2emu.files._tensors import CONTAINERS, encode, load, suffix_of
from mc2emu.formats._codec import Codec
from mc2emu.formats._rows import row_arrays
from mc2emu.formats._tensor import QuantizedTensor, Tensor

Shape = tuple[int, ...]


def per_rank(name: str) -> bool:
    """Tell whether a name stands for one file per rank."""
    return "{rank}" in name


def path_of(name: str, rank: int) -> Path:
    """Return the file that holds a rank's tensor."""
    return Path(os.path.expanduser(name.replace("{rank}", str(rank))))  # noqa: PTH111


def count_files(name: str) -> int:
    """Count the files that a name with {rank} stands for.

    Rank 0's file counts even if it is missing.
    """
    return next(rank for rank in count(1) if not per_rank(name) or not path_of(name, rank).exists())


def read_own(
    name: str, rank: int, shape: Shape | None, dtype: str | None, codecs: Sequence[Codec] = ()
) -> Tensor:
    """Read a rank's own file."""
    path = path_of(name, rank)
    found = load(
        path, shape=shape if suffix_of(path) == ".bin" else None, dtype=dtype, codecs=codecs
    )
    found = _without_extras(found)
    if isinstance(found, dict) and len(found) != 1:
        raise ValueError(f"{path} must hold one tensor, but has {_list_names(found)}")
    return _checked(next(iter(found.values())) if isinstance(found, dict) else found, shape, path)


def read_all(
    name: str,
    ranks: int | None,
    shape: Shape | None,
    dtype: str | None,
    codecs: Sequence[Codec] = (),
) -> list[Tensor]:
    """Read a file that holds every rank's tensor. `shape` is one rank's."""
    path = path_of(name, 0)
    if suffix_of(path) == ".bin":
        found = load(path, shape=shape and (-1, *shape), dtype=dtype)
        if shape and len(found) == 1 and len(shape) > 1 and shape[0] > 1:
            if ranks is None:
                raise ValueError(
                    f"{path} is one tensor of shape {shape}; give --ranks {shape[0]} if its first "
                    "axis is the rank, or else --ranks 1"
                )
            if ranks == shape[0]:
                found, shape = found[0], shape[1:]
    else:
        found = _without_extras(load(path, dtype=dtype, codecs=codecs))

    if isinstance(found, dict) and found and set(found) == set(_names(len(found))):
        tensors = [found[key] for key in _names(len(found))]
    elif isinstance(found, dict) and len(found) != 1:
        raise ValueError(
            f"{path} must hold one tensor whose first axis is the rank, or tensors rank0, rank1, "
            f"...; it has {_list_names(found)}"
        )
    else:
        tensors = _unstack(next(iter(found.values())) if isinstance(found, dict) else found, path)
    if ranks not in (None, len(tensors)):
        raise ValueError(f"{path} holds tensors for {len(tensors)} ranks, but the job has {ranks}")
    return [_checked(x, shape, path) for x in tensors]


def write_own(name: str, rank: int, x: Tensor, file: BinaryIO) -> None:
    """Write a rank's own file."""
    path = path_of(name, rank)
    encode(path, {f"rank{rank}": x} if suffix_of(path) in CONTAINERS else x, file)


def check_holds(name: str, quantized: bool, uneven: bool) -> None:
    """Raise unless a file can hold results that are quantized, or of different shapes."""
    if suffix_of(path_of(name, 0)) in CONTAINERS:
        return
    if quantized:
        raise ValueError(f"{name} cannot hold a quantized result; use .safetensors or .npz")
    if uneven and not per_rank(name):
        raise ValueError(
            f"{name} can hold one array, but the ranks' results differ in shape; "
            "put {rank} in the name, or use .safetensors"
        )


def write_all(name: str, tensors: Sequence[Tensor], file: BinaryIO) -> None:
    """Write every rank's tensor to one file."""
    path = path_of(name, 0)
    if suffix_of(path) in CONTAINERS:
        encode(path, dict(zip(_names(len(tensors)), tensors, strict=True)), file)
    else:
        check_holds(name, quantized=False, uneven=len({x.shape for x in tensors}) > 1)
        encode(path, np.array(tensors), file)


def _without_extras(found: Any) -> Any:
    """Drop the other entries of a dump, such as token ids or a step number."""
    if not isinstance(found, dict):
        return found
    ranks = {name: x for name, x in found.items() if re.fullmatch(r"rank\d+", name)}
    floats = {n: x for n, x in found.items() if not hasattr(x, "dtype") or "float" in x.dtype.name}
    return ranks or (floats if len(floats) == 1 else found)


def _names(ranks: int) -> list[str]:
    return [f"rank{rank}" for rank in range(ranks)]


def _list_names(found: Mapping[str, Tensor]) -> str:
    names = ", ".join(map(repr, list(found)[:8])) or "none"
    return f"{names}, ..." if len(found) > 8 else names


def _unstack(x: Tensor, path: Path) -> list[Tensor]:
    if len(x.shape) < 2 or x.shape[0] == 0:
        raise ValueError(
            f"{path} has shape {x.shape}; it needs an axis of ranks and at least one more"
        )
    if x.shape[0] > RANKS:
        raise ValueError(
            f"{path} has shape {x.shape}, but its first axis is the rank: at most {RANKS}"
        )
    if isinstance(x, np.ndarray):
        return list(x)
    return [
        QuantizedTensor(data, scales, x.format, x.shape[1:], x.scale_rule, x.seed, *tensor_scale)
        for data, scales, *tensor_scale in zip(*row_arrays(x), strict=True)
    ]


def _checked(x: Tensor, shape: Shape | None, path: Path) -> Tensor:
    if isinstance(x, np.ndarray) and not np.can_cast(x.dtype, "float64", "same_kind"):
        raise ValueError(f"{path} must hold real numbers, but holds {x.dtype}")
    if shape not in (None, x.shape):
        raise ValueError(f"{path} gives a rank the shape {x.shape}, but the flags say {shape}")
    return x
