"""Where Fixpipe reads and writes each element. Offsets count elements."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mc2emu._memory import require_memory
from mc2emu.formats._dtypes import Array, contiguous
from mc2emu.formats._layout import round_up
from mc2emu.npu._fixpipe_move import Move

# The columns in a strip of L0C, and the rows in a fractal.
C0 = 16
# A call's working memory per element, for offsets, values and temporaries.
_WORKING_BYTES = 64


class _Matrices(NamedTuple):
    number: int
    src_stride: int
    dst_stride: int


def to_nz(matrix: ArrayLike) -> Array:
    """Lay (..., m, n) out as the Cube leaves it in L0C: (..., strips, rows, 16).

    Rows and columns are padded with zeros to multiples of 16. `src_stride` is then `rows`.

    >>> to_nz(np.ones((24, 40), np.float32)).shape
    (3, 32, 16)
    """
    array = contiguous(matrix)
    if array.ndim < 2:
        raise ValueError(f"matrix must be (..., m, n), got shape {array.shape}")
    *leading, m, n = array.shape
    rows, columns = round_up(m, C0), round_up(n, C0)
    require_memory(2 * math.prod(leading) * rows * columns * array.itemsize, "matrix in NZ order")
    padded = np.zeros((*leading, rows, columns), array.dtype)
    padded[..., :m, :n] = array
    return padded.reshape(*leading, rows, columns // C0, C0).swapaxes(-3, -2).copy()


def source_offsets(move: Move, available: int) -> Array:
    """Return the offset of each (matrix, row, column) in a source of `available` elements."""
    p, matrices = move.params, _matrices(move)
    shape = matrices.number, p.m_size, p.n_size
    if 0 in shape:
        return np.empty((0, 0, p.n_size), np.intp)
    matrix, row, column = np.indices(shape, sparse=True)
    terms = (
        matrix * matrices.src_stride,
        row * C0 * (p.src_nz_c0_stride if move.layout == "COLUMN_MAJOR" else 1),
        column // C0 * p.src_stride * C0 + column % C0,
    )
    reach = 1 + sum(int(term.max()) for term in terms)
    kib = 128 if move.v220 else 256
    if reach * move.source.itemsize > kib * 1024:
        raise ValueError(f"params read {reach} elements of 4 bytes, but L0C holds {kib} KiB")
    if reach > available:
        raise ValueError(f"params read {reach} elements, but src has {available}")
    if matrices.number > 1 and not matrices.dst_stride:
        raise ValueError(
            f"writes must not overlap, but {matrices.number} matrices have a stride of 0"
        )
    require_memory(math.prod(shape) * _WORKING_BYTES, f"a Fixpipe of shape {shape}")
    offsets: Array = terms[0] + terms[1] + terms[2]
    return offsets


def destination_offsets(move: Move, shape: tuple[int, ...]) -> Array:
    """Return the offset of each (matrix, row, column) that goes to one destination."""
    p, matrix_stride = move.params, _matrices(move).dst_stride
    matrix, row, column = np.indices(shape, sparse=True)
    offsets: Array = matrix * matrix_stride
    if move.layout == "ROW_MAJOR":
        offsets = offsets + row * p.dst_stride + column
    elif move.layout == "COLUMN_MAJOR":
        offsets = offsets + column * p.dst_stride + row
    else:
        # For 8-bit results, strips are merged in pairs; an unpaired last strip stays 16 wide.
        width = C0 // 2 if p.is_channel_split else 2 * C0 if move.dtype.itemsize == 1 else C0
        strip, within = np.divmod(column, width)
        pitch = np.minimum(width, shape[2] - strip * width)
        strip_stride = p.dst_stride * (32 // move.dtype.itemsize if move.v220 else 1)
        offsets = offsets + strip * strip_stride + row * pitch + within

    ordered = np.sort(offsets, axis=None)
    if len(twice := ordered[1:][ordered[1:] == ordered[:-1]]):
        strides = f"dst_stride {p.dst_stride}"
        if shape[0] > 1:
            strides += f" and {matrix_stride} between matrices"
        raise ValueError(f"writes must not overlap, but with {strides} two meet at {twice[0]}")
    return offsets


def _matrices(move: Move) -> _Matrices:
    p = move.params
    if move.layout == "COLUMN_MAJOR":
        return _Matrices(p.dn_num, p.src_nz_matrix_stride * C0, p.dst_dn_matrix_stride)
    return _Matrices(p.nd_num, p.src_nd_stride * (C0 * C0 if move.v220 else C0), p.dst_nd_stride)
