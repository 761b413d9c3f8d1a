"""Stores quantized tensors in .npz and .safetensors, as plain arrays plus JSON notes."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mc2emu.formats._codec import Codec
from mc2emu.formats._dtypes import Array
from mc2emu.formats._format import ELEMENTS, Format, has_tensor_scale, parse_format
from mc2emu.formats._tensor import QuantizedTensor, Tensor

# Stored files must open in every later release: a change here needs a new version, and a reader
# for each old one. Version 2 added seeds and codecs, and version 3 a tensor's own tensor scale.
_VERSION = 3
_SINGLE_NAME = "tensor"


class MissingCodecError(ValueError):
    """A file names a codec that the caller did not pass."""


def flatten(tensors: Tensor | Mapping[str, Tensor]) -> tuple[dict[str, Array], str | None]:
    """Return the arrays to store, and the JSON notes; a dict of plain arrays needs none."""
    arrays: dict[str, Array] = {}
    quantized: dict[str, dict[str, Any]] = {}
    for name, x in (tensors if isinstance(tensors, Mapping) else {_SINGLE_NAME: tensors}).items():
        if isinstance(x, QuantizedTensor):
            parts = {f"{name}.data": x.data, f"{name}.scales": x.scales}
            if x.tensor_scale is not None:
                parts[f"{name}.tensor_scale"] = np.atleast_1d(x.tensor_scale)
            quantized[name] = {
                "format": format_to_json(x.format),
                "shape": x.shape,
                "scale_rule": x.scale_rule,
                "seed": x.seed,
            }
        else:
            parts = {name: x}
        if taken := arrays.keys() & parts.keys():
            raise ValueError(f"{min(taken)!r} names both a tensor and a part of a quantized one")
        arrays |= parts
    sole = not isinstance(tensors, Mapping)
    notes = {"version": _VERSION, "sole": sole, "quantized": quantized}
    return arrays, json.dumps(notes) if sole or quantized else None


def restore(
    arrays: dict[str, Array], text: str | None, codecs: Sequence[Codec]
) -> Tensor | dict[str, Tensor]:
    """Rebuild the tensors from the arrays and notes that `flatten` returned."""
    if not text:
        return dict(sorted(arrays.items()))
    notes = json.loads(text)
    if notes["version"] not in range(1, _VERSION + 1):
        raise ValueError(f"its layout has version {notes['version']!r}; a later mc2emu may read it")
    for name, entry in notes["quantized"].items():
        if isinstance(entry["format"], dict):
            entry["format"] = find_codec(entry["format"], codecs)
        elif notes["version"] < 3:
            entry["format"] = _as_in_version_2(parse_format(entry["format"]))
        elif has_tensor_scale(parse_format(entry["format"])):
            entry["tensor_scale"] = arrays.pop(f"{name}.tensor_scale")
    quantized: dict[str, Tensor] = {
        name: QuantizedTensor(arrays.pop(f"{name}.data"), arrays.pop(f"{name}.scales"), **entry)
        for name, entry in notes["quantized"].items()
    }
    tensors = {**arrays, **quantized}
    return tensors[_SINGLE_NAME] if notes["sole"] else dict(sorted(tensors.items()))


def _as_in_version_2(format: Format) -> Format:
    """Return what a format's name meant up to version 2: a minimum, and the tensor scale 1."""
    element = format.element + "min" * (ELEMENTS[format.element].offset == "zero point")
    return replace(format, element=element, tensor_scale=format.tensor_scale or 1)


def format_to_json(format: Format) -> str | dict[str, object]:
    """Return a format's name, or a codec's name and sizes."""
    if isinstance(format, Codec):
        return {"codec": format.name, "group": format.group, "nbytes": format.nbytes}
    return format.name


def find_codec(entry: dict[str, object], codecs: Sequence[Codec]) -> Codec:
    """Return the codec that `format_to_json` describes as `entry`."""
    for codec in codecs:
        if format_to_json(codec) == entry:
            return codec
    raise MissingCodecError(
        f"holds a tensor in the codec {entry['codec']!r} ({entry['group']} elements in "
        f"{entry['nbytes']} bytes); pass that Codec as codecs= (--format file.py:name)"
        + (f", not {', '.join(map(repr, codecs))}" if codecs else "")
    )
