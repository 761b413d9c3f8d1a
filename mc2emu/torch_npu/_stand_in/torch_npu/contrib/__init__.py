"""Of the vendor's extras, only transfer_to_npu is here."""

from typing import Any

from .._missing import placeholder


def __getattr__(name: str) -> Any:
    if name == "transfer_to_npu":  # so that `from ... import` goes on to import it
        raise AttributeError(name)
    return placeholder(__name__, name)
