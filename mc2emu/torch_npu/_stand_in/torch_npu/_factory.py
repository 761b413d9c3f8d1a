"""An alternative constructor for a torch class that a subclass cannot replace."""

from collections.abc import Callable
from typing import Any


def class_for(real: type, make: Callable[..., Any]) -> type:
    """Return a class that calls `make`, and for which isinstance accepts instances of `real`."""

    class Factory(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

    return Factory(real.__name__, (), {"__doc__": make.__doc__})
