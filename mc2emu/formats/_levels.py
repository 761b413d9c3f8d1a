"""An encoding for each level of a schedule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from mc2emu.formats._format import Encoding, EncodingLike, parse_encoding

LevelsLike: TypeAlias = EncodingLike | Sequence[EncodingLike]


def parse_levels(spec: LevelsLike, argument: str) -> tuple[Encoding, ...]:
    """Parse one encoding, a list of them, or a comma-separated string of names.

    The last entry applies to all higher levels, so trailing repeats are dropped.
    """
    listed: Any = spec
    if isinstance(spec, str):
        listed = [name.strip() for name in spec.split(",")]
    elif not isinstance(spec, list | tuple):
        listed = [spec]
    if not listed or any(each is None for each in listed):
        raise ValueError(f"{argument} must name a format for each level from 0 on, got {spec!r}")
    levels = [parse_encoding(each, argument) for each in listed]
    while len(levels) > 1 and levels[-1] == levels[-2]:
        levels.pop()
    return tuple(levels)
