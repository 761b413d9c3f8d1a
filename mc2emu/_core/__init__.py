"""The native kernels."""

from importlib.util import find_spec
from pathlib import Path

if not find_spec(f"{__name__}._native"):
    raise ImportError(
        f"Python found mc2emu's source folder, {Path(__file__).parents[1]}, which has no compiled "
        "core, in place of an installed package. Start Python in another folder or with -P, or "
        "install the checkout itself with `pip install --editable .`"
    )
