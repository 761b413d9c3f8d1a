"""Arrays in .npy and .npz files.

The .npy format cannot name an ml_dtypes type. Such an array is written as raw records with one
field, named after the type. mc2emu restores the type on load, and other readers can view the bytes.
"""

from __future__ import annotations

import io
import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import IO, BinaryIO

import ml_dtypes
import numpy as np

from mc2emu._limits import NOTES_BYTES, NPY_HEADER_BYTES
from mc2emu._memory import require_memory
from mc2emu.formats._dtypes import Array

_NOTES = "mc2emu.json"


def read_array(file: IO[bytes], size: int) -> Array:
    """Read the one array that fills `size` bytes. Nothing is unpickled."""
    head = file.read(32)
    if b"'<f1'" in head:  # np.save gives float8_e5m2 a type that NumPy cannot read back
        file = io.BytesIO(head.replace(b"'<f1'", b"'|V1'") + file.read())
    file.seek(0)
    _check_header(file, size)
    file.seek(0)
    array = np.lib.format.read_array(file, allow_pickle=False)
    names = array.dtype.names or ()
    if len(names) == 1 and _is_ml_dtype(names[0]):
        dtype = np.dtype(names[0])
        if array.dtype[0] == np.dtype(f"V{dtype.itemsize}"):
            return array.view(dtype)
    return array


def write_array(file: IO[bytes], array: Array) -> None:
    """Write one contiguous array."""
    if _is_ml_dtype(array.dtype.name):
        array = array.view([(array.dtype.name, f"V{array.itemsize}")])
    # Hide the file: NumPy would write to it in C, and report a full disk only as an item count.
    np.lib.format.write_array(SimpleNamespace(write=file.write), array, allow_pickle=False)


def read(path: Path) -> tuple[dict[str, Array], str | None]:
    """Return an archive's arrays, and mc2emu's JSON notes if it has any."""
    arrays: dict[str, Array] = {}
    notes = None
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        require_memory(sum(member.file_size for member in members), f"the arrays in {path}")
        for member in members:
            with archive.open(member) as file:
                if member.filename == _NOTES:
                    _check_length(_NOTES, member.file_size, NOTES_BYTES)
                    notes = file.read().decode()
                elif (name := member.filename.removesuffix(".npy")) in arrays:
                    raise ValueError(f"it has two members named {name!r}")
                else:
                    arrays[name] = read_array(file, member.file_size)
    return arrays, notes


def write(file: BinaryIO, arrays: Mapping[str, Array], notes: str | None) -> None:
    """Write arrays and their JSON notes as an archive."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            if "\0" in name:  # a zip file would truncate the name at the NUL
                raise ValueError(f".npz cannot hold the name {name!r}; use .safetensors")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_array(member, array)
        if notes:
            archive.writestr(zipfile.ZipInfo(_NOTES), notes)


def _check_header(file: IO[bytes], size: int) -> None:
    """Check the header against the file's size, as NumPy allocates whatever the header claims."""
    first_version = np.lib.format.read_magic(file) == (1, 0)
    start = file.tell()
    length = int.from_bytes(file.read(2 if first_version else 4), "little")
    _check_length("its header", length, NPY_HEADER_BYTES)
    file.seek(start)
    # Version 3 is version 2 with field names in UTF-8, which do not affect the size.
    npy = np.lib.format
    reader = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    shape, _, dtype = reader(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled Python objects, which are never loaded")
    if (wanted := math.prod(shape) * dtype.itemsize) != (found := size - file.tell()):
        raise ValueError(f"{dtype} {shape} takes {wanted:,} bytes, but {found:,} follow its header")


def _check_length(part: str, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"{part} has {size:,} bytes, and the limit is {limit:,}")


def _is_ml_dtype(name: str) -> bool:
    return name in ml_dtypes.__all__ and name in np.sctypeDict
