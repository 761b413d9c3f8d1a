"""Converts tiling structures to and from JSON and their C layout."""

from __future__ import annotations

import json
import operator
import struct
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, Self

import numpy as np

from mc2emu._arguments import parse_int

U8, U16, U32, U64 = "B", "H", "I", "Q"


def c_field(code: str, default: int | str = 0, **notes: object) -> Any:
    """Declare a field by its `struct` code. A byte array is text if its default is a string.

    With `saturates=True`, a value that is too large is packed as the C type's maximum.
    `header_name` gives the C header's name if it differs by more than case and underscores.
    """
    return field(default=default, metadata={"code": code, **notes})


@dataclass(frozen=True, kw_only=True)
class FieldSet:
    """A record of integers and strings that converts to and from a flat JSON object."""

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if isinstance(spec.default, str):
                if not isinstance(value, str):
                    raise TypeError(f"{self._name(spec)} must be a string, got {value!r}")
            elif hasattr(value, "__index__") or isinstance(value, np.bool_):
                whole = int(value) if isinstance(value, np.bool_) else int(operator.index(value))
                object.__setattr__(self, spec.name, whole)
            else:
                raise TypeError(f"{self._name(spec)} must be a whole number, got {value!r}")

    def to_json(self) -> str:
        """Return a JSON object of all fields."""
        return json.dumps({spec.name: getattr(self, spec.name) for spec in fields(self)}, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes | Mapping[str, Any]) -> Self:
        """Read a JSON object with our names or the header's. A field left out takes its default."""
        parsed = (
            json.loads(text, object_pairs_hook=tuple) if isinstance(text, str | bytes) else text
        )
        pairs = tuple(parsed.items()) if isinstance(parsed, Mapping) else parsed
        if not isinstance(pairs, tuple):
            raise ValueError(f"{cls.__name__} must be a JSON object, got {type(parsed).__name__}")
        specs = {
            _normalized_name(name): spec
            for spec in fields(cls)
            for name in (spec.name, spec.metadata.get("header_name", spec.name))
        }
        values = {}
        for key, value in pairs:
            spec = specs.get(_normalized_name(key))
            if spec is None:
                raise ValueError(f"{cls.__name__} has no field {key!r}")
            if spec.name in values:
                raise ValueError(f"{cls._name(spec)} is given twice")
            if isinstance(value, list) and spec.metadata["code"].endswith("s"):
                if not all(type(byte) is int and 0 <= byte < 256 for byte in value):
                    raise ValueError(f"{cls._name(spec)} as an array must hold bytes, got {value}")
                value = _from_array(spec, bytes(value))
            values[spec.name] = value if isinstance(spec.default, str) else parse_int(value)
        try:
            return cls(**values)
        except TypeError as error:
            raise ValueError(str(error)) from None

    @classmethod
    def _name(cls, spec: Field[Any]) -> str:
        return f"{cls.__name__}.{spec.name}"


class Struct(FieldSet):
    """A record that also has the header's C layout: little-endian, and naturally aligned."""

    def to_bytes(self) -> bytes:
        """Return the bytes of the C structure. Raises ValueError if a field does not fit."""
        return self._layout().pack(*map(self._packed, fields(self)))

    @classmethod
    def from_bytes(cls, raw: bytes | bytearray | memoryview) -> Self:
        """Read the bytes of the C structure, such as a dump from a device."""
        layout, size = cls._layout(), memoryview(raw).nbytes
        if size != layout.size:
            raise ValueError(f"{cls.__name__} takes {layout.size} bytes, got {size}")
        values = {
            spec.name: _from_array(spec, value) if isinstance(value, bytes) else value
            for spec, value in zip(fields(cls), layout.unpack(raw), strict=True)
        }
        return cls(**values)

    @classmethod
    def _layout(cls) -> struct.Struct:
        codes, strictest = "<", 1
        for spec in fields(cls):
            code = spec.metadata["code"]
            alignment = struct.calcsize("<" + code[-1])
            codes += "x" * (-struct.calcsize(codes) % alignment) + code
            strictest = max(strictest, alignment)
        return struct.Struct(codes + "x" * (-struct.calcsize(codes) % strictest))

    def _packed(self, spec: Field[Any]) -> int | bytes:
        code, value = spec.metadata["code"], getattr(self, spec.name)
        size = struct.calcsize("<" + code)
        if isinstance(value, str):
            text = value.encode(errors="surrogateescape")
            if len(text) > size or b"\0" in text:
                raise ValueError(f"{self._name(spec)} must be at most {size} bytes, without NUL")
            return text
        number: int = min(value, 256**size - 1) if spec.metadata.get("saturates") else value
        if not 0 <= number < 256**size:
            raise ValueError(f"{self._name(spec)} is {number}, outside 0 to {256**size - 1}")
        return number.to_bytes(size, "little") if code.endswith("s") else number


def _normalized_name(name: str) -> str:
    return name.replace("_", "").lower()


def _from_array(spec: Field[Any], raw: bytes) -> int | str:
    if isinstance(spec.default, str):
        return raw.partition(b"\0")[0].decode(errors="surrogateescape")
    return int.from_bytes(raw, "little")
