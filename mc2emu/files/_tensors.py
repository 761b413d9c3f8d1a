"""Loading and saving tensors."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from mc2emu._limits import file_size
from mc2emu._memory import TooLargeError, require_memory
from mc2emu.files import _notes, _npy, _safetensors
from mc2emu.files._atomic import write_atomically
from mc2emu.formats._codec import Codec
from mc2emu.formats._dtypes import (
    Array,
    DType,
    as_array,
    bytes_of,
    contiguous,
    describe,
    parse_dtype,
)
from mc2emu.formats._layout import as_shape
from mc2emu.formats._tensor import QuantizedTensor, Tensor

CONTAINERS = {".safetensors": _safetensors, ".npz": _npy}
_SUFFIXES = (*CONTAINERS, ".npy", ".bin")


def load(
    path: str | os.PathLike[str],
    *,
    shape: Sequence[int] | int | None = None,
    dtype: DTypeLike | None = None,
    codecs: Codec | Iterable[Codec] = (),
) -> Any:
    """Read a .safetensors, .npz, .npy or raw .bin file, and return what `save` was given.

    A .safetensors or .npz file from another program gives a dict by name; .npy and .bin give an
    array. A .bin is little-endian and needs `dtype` and `shape`, in which one length may be -1.
    In other files, `dtype` reinterprets raw records, or integers that hold bit patterns, which is
    how programs save bfloat16 with NumPy. The file's other arrays keep their types.
    A file stores only the name and sizes of a `Codec`, so pass each one that it uses in `codecs`.
    A file that cannot be understood raises ValueError. Nothing is ever unpickled or run.
    """
    path, wanted = Path(path), parse_dtype(dtype)
    suffix = suffix_of(path)
    if dtype is not None and (wanted is None or wanted.hasobject or not wanted.itemsize):
        raise ValueError(f"dtype must be a type such as float32 or bfloat16, got {dtype!r}")
    codecs = list(codecs) if isinstance(codecs, Iterable) else [codecs]
    if not all(isinstance(codec, Codec) for codec in codecs):
        raise TypeError(f"codecs must be a Codec or a list of them, got {codecs!r}")
    size = file_size(path)
    # The safetensors library copies the tensors out of the file's bytes.
    require_memory(size * (2 if suffix == ".safetensors" else 1), f"reading {path}")
    if suffix == ".bin":
        return _read_raw(path, size, None if shape is None else as_shape(shape), wanted)
    if shape is not None:
        raise ValueError(f"{path} states its own shapes; shape is only for raw .bin files")

    with path.open("rb") as file:
        try:
            if suffix == ".npy":
                found: Tensor | dict[str, Tensor] = _npy.read_array(file, size)
            else:
                arrays, note = CONTAINERS[suffix].read(path)
                found = _notes.restore(arrays, note, codecs)
        except TooLargeError:
            raise
        except _notes.MissingCodecError as error:
            raise ValueError(f"{path} {error}") from None
        except Exception as error:  # the parsers raise many exception types for a damaged file
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is not a readable {suffix} file: {cause}") from error
    if isinstance(found, dict):
        # Apply the dtype to the arrays that match it best, and leave the others unchanged.
        best = max((_match_score(x, wanted) for x in found.values()), default=0)
        dtypes = {name: wanted for name, x in found.items() if _match_score(x, wanted) == best}
        return {n: _view_as(x, dtypes.get(n), f"{n!r} in {path}") for n, x in found.items()}
    return _view_as(found, wanted, str(path))


def save(path: str | os.PathLike[str], tensors: Tensor | Mapping[str, Tensor]) -> None:
    """Write a tensor, or a dict of them by name. An existing file is replaced atomically.

    .safetensors and .npz hold any number of plain and quantized tensors. .npy holds one array, and
    .bin only its bytes.
    """
    write_atomically(Path(path), partial(encode, Path(path), tensors))


def encode(path: Path, tensors: Tensor | Mapping[str, Tensor], file: BinaryIO) -> None:
    """Serialize tensors into `file`, in the format that the suffix of `path` selects."""
    suffix = suffix_of(path)
    if isinstance(tensors, Mapping):
        if not all(isinstance(name, str) for name in tensors):
            raise TypeError(f"tensor names must be strings, got {list(tensors)}")
        tensors = {name: _storable(x) for name, x in tensors.items()}
    else:
        tensors = _storable(tensors)

    if suffix in CONTAINERS:
        CONTAINERS[suffix].write(file, *_notes.flatten(tensors))
    elif not isinstance(tensors, np.ndarray):
        raise ValueError(
            f"{path}: a {suffix} file holds one plain array; "
            "use .safetensors or .npz for named or quantized tensors"
        )
    elif suffix == ".npy":
        _npy.write_array(file, tensors)
    else:
        file.write(bytes_of(tensors).data)


def suffix_of(path: Path) -> str:
    """Return a tensor file's suffix in lower case, or raise if it is not supported."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"{path}: a tensor file's name must end in {', '.join(_SUFFIXES)}")
    return path.suffix.lower()


def _storable(x: Tensor) -> Tensor:
    if isinstance(x, QuantizedTensor):
        return x
    if not hasattr(x, "dtype") or as_array(x).dtype.hasobject:
        raise TypeError(f"only arrays and QuantizedTensors can be saved, got {describe(x)}")
    return contiguous(x)


def _read_raw(path: Path, size: int, shape: Sequence[int] | None, dtype: DType | None) -> Array:
    if shape is None or dtype is None:
        raise ValueError(f"{path} is raw bytes; give its shape and dtype (--shape, --dtype)")
    known = [length for length in shape if length != -1]
    step = math.prod(known) * dtype.itemsize
    fits = size == step if len(known) == len(shape) else step and size % step == 0
    if not fits:
        raise ValueError(f"{path} has {size} bytes, but {dtype} {tuple(known)} takes {step}")
    return np.fromfile(path, dtype).reshape(shape)


def _is_raw(x: Array) -> bool:
    return x.dtype.type is np.void and x.dtype.names is None


def _match_score(x: Tensor, dtype: DType | None) -> int:
    """Score how well `x` matches `dtype`: 2 for certain, 1 if it may hold its bits, else 0."""
    if dtype is None or isinstance(x, QuantizedTensor) or x.itemsize != dtype.itemsize:
        return 0
    if _is_raw(x) or x.dtype.name == dtype.name:
        return 2
    # torch users save small floats as signed integers. An int32 is far more likely real data.
    small_float = "float" in dtype.name and dtype.itemsize <= 2
    return int(x.dtype.kind == "u" or (x.dtype.kind == "i" and small_float))


def _view_as(x: Tensor, dtype: DType | None, place: str) -> Tensor:
    if isinstance(x, QuantizedTensor):
        return x
    x = contiguous(x)
    raw = _is_raw(x)
    if dtype is None:
        if raw:
            raise ValueError(
                f"{place} holds raw {x.itemsize}-byte records, as np.save writes for bfloat16 and "
                "fp8; give their dtype (--dtype)"
            )
        return x
    if not _match_score(x, dtype):
        held = f"raw {x.itemsize}-byte records" if raw else x.dtype
        raise ValueError(f"{place} holds {held}, not the {dtype} that was given as its dtype")
    return x.view(dtype)
