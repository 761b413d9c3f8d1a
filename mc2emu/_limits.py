"""Size limits, checked up front so that an oversized call cannot exhaust memory or time."""

from __future__ import annotations

import errno
import math
import stat
from pathlib import Path

from mc2emu._arguments import whole_number

# Every process checks the schedules of all ranks, and that work is quadratic in their number.
RANKS = 1024
# Per rank's schedule. Each piece needs its own message tag, and MPI guarantees only 32,768 tags.
PIECES, STEPS = 31_999, 1 << 18
PIECES_OF_ALL_RANKS = 1 << 22
LEVELS = 16
TURNS = 1 << 17
# Per tensor in a prediction, so that byte counts summed over all ranks fit in 64 bits.
ELEMENTS = 1 << 40
NPY_HEADER_BYTES = 10_000  # as in np.load
NOTES_BYTES = 100_000_000  # as for the header of a safetensors file
TEXT_BYTES = 16 << 20


def rank_count(value: object, argument: str = "ranks") -> int:
    """Check a number of ranks to emulate, and return it as an int."""
    return whole_number(value, argument, 1, RANKS)


def check_size(*lengths: int) -> None:
    """Raise if a tensor of this shape is too large for the predictor."""
    if math.prod(max(length, 1) for length in lengths) > ELEMENTS:
        raise ValueError(f"a tensor of shape {lengths} is beyond the limit of 2^40 elements")


def file_size(path: Path) -> int:
    """Return the size of a regular file.

    Pipes and devices are rejected: they may never end, and cannot be read twice.
    """
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, "it is a folder", str(path))
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file", str(path))
    return status.st_size


def read_small(path: Path) -> bytes:
    """Read a settings file, such as JSON or TOML, of at most TEXT_BYTES."""
    if (size := file_size(path)) > TEXT_BYTES:
        raise ValueError(f"{path} has {size:,} bytes; the limit for such a file is {TEXT_BYTES:,}")
    return path.read_bytes()
