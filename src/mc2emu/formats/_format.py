"""What a quantized format is, and the names that stand for one."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from mc2emu._arguments import number_above, whole_number
from mc2emu.formats._dtypes import FLOAT32, PLAIN_DTYPES, DType, parse_dtype


class Element(NamedTuple):
    """An element type."""

    bits: int
    limit: float  # what a group is scaled to by default
    largest: float
    storage: DType  # of QuantizedTensor.data
    dtype_name: str  # of an array that holds one element in each byte


class Scale(NamedTuple):
    """A scale type."""

    storage: DType
    prefix: str  # of the format's name
    group: int  # when the name gives none


_UINT8 = np.dtype(np.uint8)

ELEMENTS = {
    "int8": Element(8, 127, 127, np.dtype(np.int8), "int8"),
    "fp8_e4m3": Element(8, 448, 448, np.dtype(ml_dtypes.float8_e4m3fn), "float8_e4m3fn"),
    "fp8_e5m2": Element(8, 57344, 57344, np.dtype(ml_dtypes.float8_e5m2), "float8_e5m2"),
    # HiFloat8 keeps three mantissa bits only below 16.
    "hif8": Element(8, 15, 32768, _UINT8, "hifloat8"),
    "fp4_e2m1": Element(4, 6, 6, _UINT8, "float4_e2m1fn"),
    "fp4_e1m2": Element(4, 1.75, 1.75, _UINT8, "float4_e1m2"),
    "int4": Element(4, 7, 7, _UINT8, "int4"),
}
SCALES = {
    "float32": Scale(FLOAT32, "", 128),
    "e8m0": Scale(np.dtype(ml_dtypes.float8_e8m0fnu), "mx", 32),
}
FORMAT_NAMES = tuple(scale.prefix + name for scale in SCALES.values() for name in ELEMENTS)
GROUPS = (32, 64, 128, 256, 512, 1024)
SCALE_RULES = ("floor", "ceil")

_ELEMENT_NAMES = {
    **{name: name for name in ELEMENTS},
    **{name.partition("_")[2]: name for name in ELEMENTS if "_" in name},
    **{element.dtype_name: name for name, element in ELEMENTS.items()},
    "fp8": "fp8_e4m3",
    "e4m3fn": "fp8_e4m3",
    "fp4": "fp4_e2m1",
}
_SCALE_NAMES = {"float32": "float32", "fp32": "float32", "e8m0": "e8m0", "float8_e8m0fnu": "e8m0"}
_NAME = re.compile(r"(mx)?(\w+?)(?:_g(\d+))?(?:_max(\d+(?:\.\d+)?))?")


@dataclass(frozen=True, init=False, slots=True)
class Format:
    """Elements of one type, with one scale for each group of them along the last axis.

    `scale` is "float32" or "e8m0", and `group` a power of two from 32 to 1024. `limit` is the
    magnitude that a group is scaled to; by default the element's largest, but 15 for HiFloat8.

    >>> Format("int4", "float32", 64).name
    'int4_g64'
    >>> Format("hif8", "e8m0", 32, limit=224).name
    'mxhif8_max224'
    """

    element: str
    scale: str
    group: int
    limit: float

    def __init__(
        self, element: DTypeLike, scale: DTypeLike, group: int, limit: float | None = None
    ) -> None:
        element = _canonical(element, _ELEMENT_NAMES, "element")
        if whole_number(group, "group", GROUPS[0]) not in GROUPS:
            raise ValueError(f"group must be a power of two from 32 to 1024, got {group!r}")
        largest = ELEMENTS[element].largest
        if limit is None:
            limit = ELEMENTS[element].limit
        elif not 1 <= number_above(limit, "limit", 0) <= largest:
            raise ValueError(f"limit must be from 1 to {largest} for {element}, got {limit!r}")
        object.__setattr__(self, "element", element)
        object.__setattr__(self, "scale", _canonical(scale, _SCALE_NAMES, "scale"))
        object.__setattr__(self, "group", int(group))
        object.__setattr__(self, "limit", float(np.float32(limit)))

    @property
    def name(self) -> str:
        """The name that stands for this format wherever one is asked for."""
        name = SCALES[self.scale].prefix + self.element
        if self.group != SCALES[self.scale].group:
            name += f"_g{self.group}"
        if self.limit != ELEMENTS[self.element].limit:
            name += f"_max{np.format_float_positional(np.float32(self.limit), trim='-')}"
        return name

    def __str__(self) -> str:
        return self.name


# How a tensor is stored: in a quantized format, or as a plain dtype.
Encoding: TypeAlias = Format | DType
EncodingLike: TypeAlias = Format | DTypeLike


def parse_encoding(spec: EncodingLike, argument: str) -> Encoding:
    """Return the format or plain dtype that `spec` names, or raise an error about `argument`."""
    if isinstance(spec, Format):
        return spec
    dtype = parse_dtype(spec)
    if dtype is not None and dtype in PLAIN_DTYPES:
        return dtype
    if not isinstance(spec, str) and dtype is None:
        raise TypeError(f"{argument} must be a name, a Format or a dtype, got {spec!r}")
    try:
        return _parse_name(str(spec if dtype is None else dtype).lower())
    except ValueError as error:
        raise ValueError(f"{argument} {spec!r} is not a format: {error}") from None


def distinct_name(encoding: Encoding) -> str:
    """Name an encoding where it may be any dtype: the formats int8 and int4 get their group."""
    if isinstance(encoding, Format) and parse_dtype(encoding.name) is not None:
        return f"{encoding}_g{encoding.group}"
    return str(encoding)


def parse_format(spec: str | Format) -> Format:
    """Return the quantized format that `spec` names."""
    encoding = parse_encoding(spec, "format")
    if not isinstance(encoding, Format):
        raise ValueError(f"format {spec!r} is plain; use one of {', '.join(FORMAT_NAMES)}")
    return encoding


def parse_scale_rule(rule: str | None) -> str:
    """Return the MX scale rule that `rule` names."""
    if rule is None:
        return SCALE_RULES[0]
    if not isinstance(rule, str) or rule.lower() not in SCALE_RULES:
        raise ValueError(f"scale_rule must be 'floor' or 'ceil', got {rule!r}")
    return rule.lower()


@lru_cache(maxsize=256)
def _parse_name(name: str) -> Format:
    match = _NAME.fullmatch(name)
    if not match or match[2] not in _ELEMENT_NAMES:
        raise ValueError(f"use one of {', '.join(FORMAT_NAMES)}")
    mx, element, group, limit = match.groups()
    scale = "e8m0" if mx else "float32"
    group = int(group or SCALES[scale].group)
    return Format(element, scale, group, float(limit) if limit else None)


def _canonical(spec: DTypeLike, names: dict[str, str], argument: str) -> str:
    name = spec.lower() if isinstance(spec, str) else str(parse_dtype(spec))
    if name not in names:
        choices = ", ".join(dict.fromkeys(names.values()))
        raise ValueError(f"{argument} must be one of {choices}, got {spec!r}")
    return names[name]
