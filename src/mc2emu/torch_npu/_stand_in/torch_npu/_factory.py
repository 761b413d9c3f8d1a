"""A second constructor for one of torch's classes, which takes no subclass in its place."""

from collections.abc import Callable
from typing import Any


def class_for(real: type, make: Callable[..., Any]) -> type:
    """Return a class that calls `make`, and counts the instances of `real` as its own."""

    class Factory(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

    return Factory(real.__name__, (), {"__doc__": make.__doc__})
