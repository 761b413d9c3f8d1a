"""Tests that need several NPUs."""

import unittest
from typing import Any

from ..npu import device_count


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Any:
    """Skip a test that needs more NPUs than a server of the machine has."""
    return unittest.skipIf(npu_number_needed > device_count(), f"it needs {npu_number_needed} NPUs")
