"""Tensors as named arrays plus a JSON note, which is how the containers hold quantized ones."""

from __future__ import annotations

import json
from collections.abc import Mapping

from mc2emu.formats._dtypes import Array
from mc2emu.formats._tensor import QuantizedTensor, Tensor

# Stored files must open in every later release: a change here needs a new version, and a reader
# for each old one.
_VERSION = 1
_SOLE = "tensor"


def flatten(tensors: Tensor | Mapping[str, Tensor]) -> tuple[dict[str, Array], str | None]:
    """Return the arrays to store, and the note if they do not speak for themselves."""
    arrays: dict[str, Array] = {}
    quantized = {}
    for name, x in (tensors if isinstance(tensors, Mapping) else {_SOLE: tensors}).items():
        if isinstance(x, QuantizedTensor):
            parts = {f"{name}.data": x.data, f"{name}.scales": x.scales}
            quantized[name] = {
                "format": x.format.name,
                "shape": x.shape,
                "scale_rule": x.scale_rule,
            }
        else:
            parts = {name: x}
        if taken := arrays.keys() & parts.keys():
            raise ValueError(f"{min(taken)!r} names both a tensor and a part of a quantized one")
        arrays |= parts
    sole = not isinstance(tensors, Mapping)
    notes = {"version": _VERSION, "sole": sole, "quantized": quantized}
    return arrays, json.dumps(notes) if sole or quantized else None


def restore(arrays: dict[str, Array], text: str | None) -> Tensor | dict[str, Tensor]:
    """Undo flatten."""
    if not text:
        return dict(sorted(arrays.items()))
    notes = json.loads(text)
    if notes["version"] != _VERSION:
        raise ValueError(f"its layout has version {notes['version']!r}; a later mc2emu may read it")
    quantized: dict[str, Tensor] = {
        name: QuantizedTensor(arrays.pop(f"{name}.data"), arrays.pop(f"{name}.scales"), **about)
        for name, about in notes["quantized"].items()
    }
    tensors = {**arrays, **quantized}
    return tensors[_SOLE] if notes["sole"] else dict(sorted(tensors.items()))
