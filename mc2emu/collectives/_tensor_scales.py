"""The tensor scales of one collective: those of the ranks' payloads, and of the sums in flight."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mc2emu.collectives._collective import Collective
from mc2emu.formats._dtypes import FLOAT32, Array
from mc2emu.formats._format import has_tensor_scale
from mc2emu.formats._kernel import largest_magnitude
from mc2emu.formats._layout import Span, Stored, byte_ranges, ceil_div, scale_bytes
from mc2emu.formats._tensor import QuantizedTensor, Tensor, by_group
from mc2emu.formats._tensor_scale import reach, tensor_scale_of_sum


def announced(x: Tensor) -> Array:
    """Return what a rank tells the others: its tensor scale, or else its largest magnitude."""
    if not isinstance(x, QuantizedTensor):
        return largest_magnitude(x)
    own = x.tensor_scale
    return largest_magnitude(x.dequantize()) if own is None else np.asarray(own)


class TensorScales:
    """Built from what every rank has announced."""

    def __init__(self, call: Collective, announcements: Sequence[Array]) -> None:
        self._call, self._announcements = call, announcements
        factor = float(reach(call.payload)) if has_tensor_scale(call.payload) else 1
        bounds = [float(own.max()) * factor for own in announcements]
        # One scale serves every sum, so that none waits for another's data, and none saturates.
        self._of_sums = {
            format: tensor_scale_of_sum(format, bounds)
            for format in call.made_formats
            if has_tensor_scale(format)
        }
        self._of_payloads: dict[int, float | Array] = {}

    def applied(self, x: Stored, span: Span, source: int | None = None) -> Stored:
        """Give a value its tensor scale. It is the rank `source`'s contribution, or else a sum."""
        if not has_tensor_scale(format := x.encoding):
            return x
        if source is None or self._call.wire is not None:
            return x._replace(tensor_scale=self._of_sums[format])
        if (own := self._of_payloads.get(source)) is None:
            own = by_group(self._announcements[source], format, self._call.shape)
            self._of_payloads[source] = own
        if isinstance(own, np.ndarray):
            own = own[slice(*(at // scale_bytes(format) for at in byte_ranges(format, span)[1]))]
        return x._replace(tensor_scale=own)

    def joined(self, rank: int) -> Array:
        """Return the tensor scales of a rank's result, where blocks only move."""
        call, parts = self._call, []
        source = call.contract.root if call.contract.from_root else None
        if source is not None and call.contract.keeps_shape:
            return self._announcements[source]
        step = 1 if call.shape else call.unit
        each = call.blocks // (call.ranks if source is None else 1)
        for block in call.holdings(rank)[1]:
            own = self._announcements[source or block // each]
            count = ceil_div(call.lengths[block], step)
            if own.ndim:
                start = sum(call.lengths[block - block % each : block]) // step
                own = own[start : start + count]
            parts.append(np.full(count, own, FLOAT32))
        return np.concatenate([np.empty(0, FLOAT32), *parts])  # a rank may end with no block
