from . import algorithms, reference, testing, train
from .files._tensors import load, save
from .formats._format import Format
from .formats._quantize import quantize
from .formats._tensor import QuantizedTensor
from .machines._machine import Machine
from .npu._fixpipe_call import fixpipe
from .npu._fixpipe_layout import to_nz
from .npu._fixpipe_params import FixpipeParamsArch3510, FixpipeParamsV220
from .npu._scale_word import scale_word
from .npu._vector import dequant_sum
from .runtime._communicator import Communicator
from .runtime._errors import RankExitError, RankTimeoutError
from .runtime._spawn import spawn
from .study._recording import Recording, record
from .study.compare._compare import compare
from .tiling._structs import (
    MC2HcommCfg,
    MC2MatmulV3TilingData,
    Mc2Msg,
    MC2ServerCfg,
    RCSTiling,
    TileInfo,
    TileL2Tiling,
)
from .timing._plan import Plan, plan
from .timing._predict import predict_collective, predict_fused
from .timing._prediction import Prediction

__version__: str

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
