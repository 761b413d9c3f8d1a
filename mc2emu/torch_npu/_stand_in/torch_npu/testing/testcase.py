"""The vendor's TestCase and its comparisons."""

from __future__ import annotations

import random
import unittest
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch


def run_tests() -> None:
    unittest.main()


class TestCase(unittest.TestCase):
    precision = 1e-5

    def setUp(self) -> None:
        torch.manual_seed(666)
        random.seed(666)

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """Fail if more than a fraction `prec` of the elements differ by more than `prec`.

        It fails only if that holds for both the absolute and the relative error. float16 uses
        `prec16` instead.
        """
        if isinstance(x, Sequence) and isinstance(y, Sequence):
            super().assertEqual(len(x), len(y), message)
            for pair in zip(x, y, strict=True):
                self.assertRtolEqual(*pair, prec, prec16, auto_trans_dtype, message)
            return
        x, y = _tensor(x), _tensor(y)
        super().assertEqual(x.shape, y.shape, message)
        if not auto_trans_dtype:
            super().assertEqual(x.dtype, y.dtype, message)
        bound = prec16 if y.dtype == torch.float16 else prec
        x, y = x.to(y.dtype).double(), y.double()
        if not torch.equal(x.isnan(), y.isnan()):
            self.fail(message or "the NaNs are not in the same places")
        differ = (x != y) & ~x.isnan()
        gap, size = (x - y)[differ].abs(), torch.maximum(x.abs(), y.abs())[differ].nan_to_num()
        off = min(int((gap > allowed).sum()) for allowed in (bound, bound * size))
        if off > bound * x.numel():
            self.fail(message or f"{off} of {x.numel()} elements are off by more than {bound}")

    def assertEqual(
        self, x: Any, y: Any, prec: Any = None, message: str = "", allow_inf: bool = False
    ) -> None:
        """Compare numbers and tensors to within `prec`, and anything else as unittest does."""
        if isinstance(prec, str):
            prec, message = None, prec
        prec = self.precision if prec is None else prec
        if all(isinstance(z, torch.Tensor | np.ndarray | Number) for z in (x, y)):
            pair = _tensor(x), _tensor(y)
            common = torch.float64 if any(map(torch.is_floating_point, pair)) else torch.int64
            pair = pair[0].to(common), pair[1].to(common)
            if not allow_inf and pair[0].isinf().any():
                self.fail(message or "there is an infinity")
            if common == torch.int64 and prec < 1:  # assert_close would round them
                super().assertTrue(torch.equal(*map(torch.flatten, pair)), message or f"{x} != {y}")
            if isinstance(x, Number) or isinstance(y, Number):
                pair = pair[0].squeeze(), pair[1].squeeze()
            torch.testing.assert_close(
                *pair, rtol=0, atol=prec, equal_nan=True, msg=lambda text: f"{text}\n{message}"
            )
        elif isinstance(x, Mapping) and isinstance(y, Mapping) and x.keys() == y.keys():
            self.assertEqual([x[key] for key in x], [y[key] for key in x], prec, message, allow_inf)
        elif isinstance(x, list | tuple) and isinstance(y, list | tuple) and len(x) == len(y):
            for first, second in zip(x, y, strict=True):
                self.assertEqual(first, second, prec, message, allow_inf)
        else:
            super().assertEqual(x, y, message)


def _tensor(x: Any) -> torch.Tensor:
    return (x if isinstance(x, torch.Tensor) else torch.from_numpy(np.array(x))).detach().cpu()
