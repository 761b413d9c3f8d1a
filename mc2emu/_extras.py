"""Checks for optional dependencies."""

from importlib.util import find_spec


class MissingExtraError(ImportError):
    """An optional dependency is not installed."""


def require_extra(module: str, extra: str, feature: str) -> None:
    """Raise unless a module can be imported."""
    if find_spec(module) is None:
        raise MissingExtraError(
            f"{feature} needs {module}, from mc2emu's extra [{extra}]: pip install {module}"
        )
