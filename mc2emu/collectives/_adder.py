"""Runs the additions of a program with the native kernel."""

from __future__ import annotations

from collections.abc import Sequence

from mc2emu.collectives._collective import Collective
from mc2emu.collectives._program import Addition
from mc2emu.collectives._tensor_scales import TensorScales
from mc2emu.formats import _kernel
from mc2emu.formats._dtypes import FLOAT32
from mc2emu.formats._feedback import ErrorFeedback, keep_residual, with_residual
from mc2emu.formats._format import Format, is_stochastic
from mc2emu.formats._layout import Span, Stored
from mc2emu.formats._noise import derived


class Adder:
    """Runs one call's additions, with its seed, and any error feedback and tensor scales."""

    def __init__(
        self,
        call: Collective,
        seed: int = 0,
        feedback: ErrorFeedback | None = None,
        scales: TensorScales | None = None,
    ) -> None:
        self._rounding = None if call.accumulator == FLOAT32 else call.accumulator
        self._scale_rule, self._seed = call.scale_rule, seed
        self._feedback, self._scales = feedback, scales

    def add(
        self,
        addition: Addition,
        terms: Sequence[Stored],
        out: Stored,
        span: Span,
        copies: Sequence[Stored] = (),
    ) -> None:
        """Run an addition on the elements of `span`, and write it to `out` and to all `copies`."""
        if scales := self._scales:
            sourced = zip(terms, addition.sources, strict=True)
            terms = [scales.applied(term, span, source) for term, source in sourced]
            out = scales.applied(out, span)
        noise = derived(self._seed, *addition.sum_id) if is_stochastic(out.encoding) else 0
        from_zero, rounding, rule = addition.from_zero, self._rounding, self._scale_rule
        if self._feedback is None or not isinstance(out.encoding, Format):
            _kernel.add(terms, out, span, from_zero, rounding, rule, noise, copies)
            return
        place = addition.sum_id, str(out.encoding)
        total = with_residual(self._feedback, place, terms, span, from_zero, rounding)
        _kernel.add([_kernel.flat(total)], out, span, scale_rule=rule, noise=noise, copies=copies)
        keep_residual(self._feedback, place, total, out, span)
