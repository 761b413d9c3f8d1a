"""Arrays in .npy and .npz files.

NumPy's format cannot name an ml_dtypes type. We write such an array as raw records with one field,
named after the type, so that we read it back typed and anyone else can view it.
"""

from __future__ import annotations

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, BinaryIO

import ml_dtypes
import numpy as np

from mc2emu.formats._dtypes import Array

_NOTES = "mc2emu.json"


def read_array(file: IO[bytes]) -> Array:
    """Read one array. Nothing is unpickled."""
    head = file.read(32)
    if b"'<f1'" in head:  # np.save gives float8_e5m2 a type that NumPy cannot read back
        file = io.BytesIO(head.replace(b"'<f1'", b"'|V1'") + file.read())
    file.seek(0)
    array = np.lib.format.read_array(file, allow_pickle=False)
    names = array.dtype.names or ()
    if len(names) == 1 and _is_ml_dtype(names[0]):
        dtype = np.dtype(names[0])
        if array.dtype[0] == np.dtype(f"V{dtype.itemsize}"):
            return array.view(dtype)
    return array


def write_array(file: IO[bytes], array: Array) -> None:
    """Write one array."""
    if _is_ml_dtype(array.dtype.name):
        array = array.view([(array.dtype.name, f"V{array.itemsize}")])
    np.lib.format.write_array(file, array, allow_pickle=False)


def read(path: Path) -> tuple[dict[str, Array], str | None]:
    """Return an archive's arrays, and our notes on them if it has any."""
    arrays, notes = {}, None
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                if name == _NOTES:
                    notes = member.read().decode()
                else:
                    arrays[name.removesuffix(".npy")] = read_array(member)
    return arrays, notes


def write(file: BinaryIO, arrays: Mapping[str, Array], notes: str | None) -> None:
    """Write arrays as an archive, with notes on them."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_array(member, array)
        if notes:
            archive.writestr(zipfile.ZipInfo(_NOTES), notes)


def _is_ml_dtype(name: str) -> bool:
    return name in ml_dtypes.__all__ and name in np.sctypeDict
