"""Reads and writes .safetensors, including the small float types that safetensors.numpy lacks."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import ml_dtypes
import numpy as np
import safetensors

from mc2emu.formats._dtypes import Array
from mc2emu.formats._layout import pack_nibbles

_NOTES = "mc2emu"
_F4 = np.dtype(ml_dtypes.float4_e2m1fn)
_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "C64": "complex64",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def read(path: Path) -> tuple[dict[str, Array], str | None]:
    """Return a file's arrays, and mc2emu's JSON notes if it has any."""
    arrays = {}
    for name, entry in safetensors.deserialize(path.read_bytes()):  # type: ignore[no-untyped-call]
        raw = np.frombuffer(entry["data"], np.uint8)
        if entry["dtype"] == "F4":
            flat = np.stack([raw & 0xF, raw >> 4], axis=-1).view(_F4)
        elif entry["dtype"] in _DTYPES:
            flat = raw.view(_DTYPES[entry["dtype"]])
        else:
            raise ValueError(f"tensor {name!r} has the unsupported type {entry['dtype']}")
        arrays[name] = flat.reshape(entry["shape"])
    with safetensors.safe_open(path, "numpy") as file:
        return arrays, (file.metadata() or {}).get(_NOTES)


def write(file: BinaryIO, arrays: Mapping[str, Array], notes: str | None) -> None:
    """Write contiguous arrays and their JSON notes."""
    specs, packed = {}, []
    for name, array in arrays.items():
        dtype = array.dtype.name
        if array.dtype == _F4 and array.ndim and array.shape[-1] % 2 == 0:
            array, dtype = pack_nibbles(array), "float4_e2m1fn_x2"
            packed.append(array)  # keep it alive: a TensorSpec holds only its address
        elif dtype not in _DTYPES.values() or name == "__metadata__":
            raise ValueError(f"safetensors cannot hold {name!r}, {dtype} {array.shape}; use .npz")
        specs[name] = safetensors.TensorSpec(
            dtype=dtype, shape=array.shape, data_ptr=array.ctypes.data, data_len=array.nbytes
        )
    file.write(safetensors.serialize(specs, {_NOTES: notes} if notes else None))
