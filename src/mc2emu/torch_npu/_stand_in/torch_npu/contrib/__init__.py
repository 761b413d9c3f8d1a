"""Of the vendor's extras, only transfer_to_npu is here."""

from typing import Any

from .._missing import within


def __getattr__(name: str) -> Any:
    if name == "transfer_to_npu":  # so that `from ... import` goes on to import it
        raise AttributeError(name)
    return within(__name__, name)
