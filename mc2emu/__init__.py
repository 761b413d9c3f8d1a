"""Ascend's MC2 collectives and fused matmuls, emulated bit for bit on CPU ranks.

The names in __init__.pyi, those in the modules among them, and those in `mc2emu.torch_npu` are the
public API. They load on first use, so importing the package is quick and starts no MPI.

PYTEST_DONT_REWRITE, or pytest would warn if a program imports this and then starts it.
"""

import lazy_loader as _lazy_loader

from mc2emu import _core  # noqa: F401  It fails early if this is only the source.
from mc2emu._version import __version__ as __version__
from mc2emu.runtime import _environment, _excepthook

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)

# A rank may fail before it makes its Communicator, and the others would wait for it.
if _environment.pmi_variables() or _environment.claimed_place():
    _excepthook.install()
