"""Records the transfers and additions of a small sum, so that repeating it runs little Python."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

from mc2emu.formats._dtypes import Array
from mc2emu.formats._tensor import Tensor, stored


class Tape:
    """The actions use buffers of their own: copying costs less than finding each piece again."""

    def __init__(self, x: Tensor, out: Array) -> None:
        self._inputs, self._out = stored(x).planes, out
        self._actions: list[Callable[[], object]] = []

    def recorder(self, target: object) -> Any:
        """Return a stand-in for an object, whose method calls are recorded and not made."""
        actions = self._actions

        class Recorder:
            def __getattr__(self, name: str) -> Callable[..., None]:
                method = getattr(target, name)
                return lambda *args, **options: actions.append(partial(method, *args, **options))

        return Recorder()

    def play(self, x: Tensor, out: Any) -> Tensor:
        """Make the recorded calls on another input, and copy their result."""
        for buffer, plane in zip(self._inputs, stored(x).planes, strict=True):
            buffer[:] = plane
        for action in self._actions:
            action()
        if out is None:
            return self._out.copy()
        out[...] = self._out
        return cast(Array, out)
