"""The way from any of a Communicator's operator methods to its runner."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from mc2emu._operators import OPERATORS
from mc2emu.calls._call import bind
from mc2emu.runtime._agreement import RefusingTogether

_Method = TypeVar("_Method", bound=Callable[..., Any])


def operator(declaration: _Method) -> _Method:
    """Make a method that calls the operator of its name. Any error raises on all ranks."""
    row, (_, *names) = OPERATORS[declaration.__name__], inspect.signature(declaration).parameters

    @wraps(declaration)
    def method(comm: Any, *args: Any, **arguments: Any) -> Any:
        with RefusingTogether(comm._links):
            declaration(comm, *args, **arguments)  # it has no body, so this only checks the names
            if arguments:
                row.check_options(arguments.keys() - names)
            arguments.update(zip(names, args, strict=False))
            call = bind(row, comm._links.size, arguments, comm._target)
            return comm._runner.run(call, arguments)[1]

    return cast(_Method, method)
