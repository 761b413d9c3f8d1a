"""Libraries that only some features need."""

from importlib.util import find_spec


class MissingExtraError(ImportError):
    """A feature's library is not installed."""


def require_extra(module: str, extra: str, feature: str) -> None:
    """Raise unless a module can be imported."""
    if find_spec(module) is None:
        raise MissingExtraError(
            f"{feature} needs {module}, which mc2emu's extra [{extra}] brings: pip install {module}"
        )
