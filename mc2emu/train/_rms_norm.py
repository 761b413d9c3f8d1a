"""RmsNormBackward."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import FLOAT32, PLAIN_DTYPES, Array, contiguous, new_array
from mc2emu.train._tensors import bands, check_shape, tensor, wide


@np.errstate(all="ignore")
def rms_norm_backward(
    dy: ArrayLike, x: ArrayLike, rstd: ArrayLike, gamma: ArrayLike
) -> tuple[Array, Array]:
    """Return dx and dgamma of y = x * rstd * gamma, where rstd = 1 / sqrt(mean(x^2) + epsilon).

    The mean is over the last axes of x, as many as gamma has, and rstd is float32 with an element
    for each row that remains. dy, gamma and dx have the dtype of x, and dgamma is float32.

    >>> rms_norm_backward(*map(np.float32, ([[1, 0]], [[2, 2]], [0.5], [1, 1])))
    (array([[ 0.25, -0.25]], dtype=float32), array([1., 0.], dtype=float32))
    """
    x = contiguous(tensor(x, "x", *PLAIN_DTYPES))
    dy, gamma = tensor(dy, "dy", x.dtype), tensor(gamma, "gamma", x.dtype)
    rstd = tensor(rstd, "rstd", FLOAT32)
    check_shape(dy, "dy", "shaped like x", *x.shape)
    if not gamma.size or gamma.shape != x.shape[-gamma.ndim :] or not gamma.ndim:
        raise ValueError(f"gamma must match the last axes of x, {x.shape}; got {gamma.shape}")
    rows, leading = x.size // gamma.size, x.shape[: -gamma.ndim]
    if [n for n in rstd.shape if n != 1] not in ([n for n in leading if n != 1], [rows]):
        raise ValueError(
            f"rstd must be flat, or have the leading axes of x, {leading}; got {rstd.shape}"
        )

    dx = new_array(x.shape, x.dtype)
    x, dy, out = (t.reshape(rows, gamma.size) for t in (x, contiguous(dy), dx))
    factors, weights = wide(rstd).reshape(rows, 1), wide(gamma).ravel()
    # The NPU does not fix the order of this long sum, so accumulate in float64 and round once.
    dgamma = np.zeros(gamma.size, np.float64)
    for band in bands(*x.shape):
        unit, grad = wide(x[band]) * factors[band], wide(dy[band])
        dgamma += (grad * unit).sum(axis=0, dtype=np.float64)
        grad = grad * weights
        along = (grad * unit).mean(axis=1, keepdims=True)
        out[band] = convert((grad - unit * along) * factors[band], x.dtype)
    return dx, dgamma.astype(FLOAT32).reshape(gamma.shape)
