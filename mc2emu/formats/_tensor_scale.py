"""The tensor scale of a format with e4m3 scales, which come nowhere near float32's range."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mc2emu.formats._dtypes import FLOAT32, Array
from mc2emu.formats._format import ELEMENTS, Format

# The quantizer multiplies by 1 / tensor scale / scale, and an e4m3 scale is at least 2^-6.
LEAST = np.float32(2.0**-121)


def reach(format: Format) -> np.float32:
    """Return the largest magnitude that a format holds under the tensor scale 1."""
    # An asymmetric group may span twice its largest magnitude. A zero point may cost it a step, and
    # a minimum is itself e4m3.
    limit = format.limit
    steps = {None: limit, "zero point": max(limit - 1, 1) / 2, "minimum": min(limit / 2, 1)}
    return np.float32(448 * steps[ELEMENTS[format.element].offset])


def tensor_scale_for(format: Format, amax: Array) -> Array:
    """Return the tensor scales at which these finite float32 magnitudes just fit."""
    return np.asarray(np.maximum(amax / reach(format), LEAST))


def tensor_scale_of_sum(format: Format, bounds: Sequence[float]) -> float:
    """Return the tensor scale at which any sum of terms up to these magnitudes fits."""
    total = min(math.fsum(bounds), float(np.finfo(FLOAT32).max))
    return float(tensor_scale_for(format, np.array(total, FLOAT32)))
