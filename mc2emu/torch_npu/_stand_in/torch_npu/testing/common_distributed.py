"""Tests that need several NPUs."""

import unittest
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

from torch import distributed

from ..npu import device_count, manual_seed, set_device


class TestSkip(NamedTuple):
    exit_code: int
    message: str


TEST_SKIPS = {f"multi-npu-{count}": TestSkip(75, f"it needs {count} NPUs") for count in range(1, 9)}
TEST_SKIPS["multi-npu"] = TestSkip(75, "it needs several NPUs")


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Any:
    """Skip a test that needs more NPUs than a server of the machine has."""
    return unittest.skipIf(npu_number_needed > device_count(), f"it needs {npu_number_needed} NPUs")


def init_pg(
    backend: str = "hccl", world_size: int = 1, rank: int = 0, file_name: str = "file://"
) -> None:
    """Join the ranks that meet at a file, each on the NPU of its number."""
    if backend == "hccl":
        set_device(rank)
    distributed.init_process_group(backend, f"file://{file_name}", world_size=world_size, rank=rank)


def with_comms(test: Callable[..., None]) -> Callable[..., None]:
    """Run a method of torch's DTensorTestBase within a process group."""

    @wraps(test)
    def on_a_rank(case: Any, *args: Any, **kwargs: Any) -> None:
        backend = "hccl" if case.world_size <= device_count() else "gloo"
        init_pg(backend, case.world_size, case.rank, case.file_name)
        manual_seed(0)
        test(case, *args, **kwargs)
        case.destroy_pg()

    return on_a_rank
