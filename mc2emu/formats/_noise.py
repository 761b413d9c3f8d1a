"""The seeds of stochastic rounding."""

from __future__ import annotations

import hashlib
import struct

from mc2emu._arguments import whole_number


def parse_seed(seed: object, default: int = 0) -> int:
    """Check a seed. It must fit int64, in which the ranks exchange it."""
    return default if seed is None else whole_number(seed, "seed", 0, 2**63 - 1)


def derived(seed: int, *numbers: int) -> int:
    """Hash a seed and some numbers into an independent seed, which the kernels use as a key."""
    packed = struct.pack(f"<{1 + len(numbers)}Q", seed, *numbers)
    return int.from_bytes(hashlib.blake2b(packed, digest_size=8).digest(), "little") >> 1


def rounding_seed(seed: int, *stream: int) -> int:
    """Derive a seed for stochastic rounding from a command's, which may have any number of bits."""
    return derived(seed % 2**64, *stream)
