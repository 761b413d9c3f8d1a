"""The vendor's marks for ranges of work. Each is a record_function of torch's."""

from __future__ import annotations

from itertools import count
from typing import Any

from torch.autograd.profiler import record_function

_open: dict[int, Any] = {}
_numbers = count(1)


class mstx:
    @staticmethod
    def mark(message: str, stream: Any = None, domain: str = "default") -> None:
        """Do nothing, as an instant has no work."""

    @staticmethod
    def range_start(message: str, stream: Any = None, domain: str = "default") -> int:
        _open[number := next(_numbers)] = record_function(message).__enter__()
        return number

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        if marked := _open.pop(range_id, None):
            marked.__exit__(None, None, None)

    @staticmethod
    def mstx_range(message: str, stream: Any = None, domain: str = "default") -> Any:
        return record_function(message)
