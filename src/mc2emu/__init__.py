"""Ascend's MC2 collectives and fused matmuls, emulated bit for bit on CPU ranks.

The names here, those in the modules among them, and those in `mc2emu.torch_npu` are the public API.
They load on first use, so importing the package is quick and starts no MPI.
"""

import importlib as _importlib
import typing as _typing

from mc2emu.runtime import _environment, _excepthook

if _typing.TYPE_CHECKING:
    from mc2emu import algorithms, reference, testing, train
    from mc2emu.files._tensors import load, save
    from mc2emu.formats._format import Format
    from mc2emu.formats._quantize import quantize
    from mc2emu.formats._tensor import QuantizedTensor
    from mc2emu.machines._machine import Machine
    from mc2emu.npu._fixpipe_call import fixpipe
    from mc2emu.npu._fixpipe_layout import to_nz
    from mc2emu.npu._fixpipe_params import FixpipeParamsArch3510, FixpipeParamsV220
    from mc2emu.npu._scale_word import scale_word
    from mc2emu.npu._vector import dequant_sum
    from mc2emu.runtime._communicator import Communicator
    from mc2emu.runtime._errors import RankExitError, RankTimeoutError
    from mc2emu.runtime._spawn import spawn
    from mc2emu.study._recording import Recording, record
    from mc2emu.study.compare._compare import compare
    from mc2emu.tiling._structs import (
        MC2HcommCfg,
        MC2MatmulV3TilingData,
        Mc2Msg,
        MC2ServerCfg,
        RCSTiling,
        TileInfo,
        TileL2Tiling,
    )
    from mc2emu.timing._plan import Plan, plan
    from mc2emu.timing._predict import predict_collective, predict_fused
    from mc2emu.timing._prediction import Prediction

__version__ = "0.1.0"

__all__ = [
    "Communicator",
    "FixpipeParamsArch3510",
    "FixpipeParamsV220",
    "Format",
    "MC2HcommCfg",
    "MC2MatmulV3TilingData",
    "MC2ServerCfg",
    "Machine",
    "Mc2Msg",
    "Plan",
    "Prediction",
    "QuantizedTensor",
    "RCSTiling",
    "RankExitError",
    "RankTimeoutError",
    "Recording",
    "TileInfo",
    "TileL2Tiling",
    "algorithms",
    "compare",
    "dequant_sum",
    "fixpipe",
    "load",
    "plan",
    "predict_collective",
    "predict_fused",
    "quantize",
    "record",
    "reference",
    "save",
    "scale_word",
    "spawn",
    "testing",
    "to_nz",
    "train",
]

_HOMES = {
    "Communicator": "runtime._communicator",
    "Format": "formats._format",
    "QuantizedTensor": "formats._tensor",
    "RankExitError": "runtime._errors",
    "RankTimeoutError": "runtime._errors",
    "compare": "study.compare._compare",
    "dequant_sum": "npu._vector",
    "load": "files._tensors",
    "quantize": "formats._quantize",
    "Recording": "study._recording",
    "record": "study._recording",
    "save": "files._tensors",
    "spawn": "runtime._spawn",
    "MC2HcommCfg": "tiling._structs",
    "MC2MatmulV3TilingData": "tiling._structs",
    "MC2ServerCfg": "tiling._structs",
    "Mc2Msg": "tiling._structs",
    "RCSTiling": "tiling._structs",
    "TileInfo": "tiling._structs",
    "TileL2Tiling": "tiling._structs",
    "FixpipeParamsArch3510": "npu._fixpipe_params",
    "FixpipeParamsV220": "npu._fixpipe_params",
    "fixpipe": "npu._fixpipe_call",
    "scale_word": "npu._scale_word",
    "to_nz": "npu._fixpipe_layout",
    "Machine": "machines._machine",
    "Plan": "timing._plan",
    "plan": "timing._plan",
    "Prediction": "timing._prediction",
    "predict_collective": "timing._predict",
    "predict_fused": "timing._predict",
}

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'mc2emu' has no attribute {name!r}")
        module = _importlib.import_module(f"mc2emu.{_HOMES.get(name, name)}")
        globals()[name] = getattr(module, name) if name in _HOMES else module
        return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


# A rank may fail before it makes its Communicator, and the others would wait for it.
if _environment.pmi_variables() or _environment.claimed_place():
    _excepthook.install()
