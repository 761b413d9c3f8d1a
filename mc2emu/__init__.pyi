from . import algorithms as algorithms, reference as reference, testing as testing, train as train
from .files._tensors import load as load, save as save
from .formats._codec import Codec as Codec
from .formats._feedback import ErrorFeedback as ErrorFeedback
from .formats._format import Format as Format
from .formats._quantize import quantize as quantize
from .formats._tensor import QuantizedTensor as QuantizedTensor
from .machines._machine import Machine as Machine
from .moe._dispatch import Dispatched as Dispatched
from .moe._grouped import GroupedResult as GroupedResult
from .npu._fixpipe_call import fixpipe as fixpipe
from .npu._fixpipe_layout import to_nz as to_nz
from .npu._fixpipe_params import (
    FixpipeParamsArch3510 as FixpipeParamsArch3510,
    FixpipeParamsV220 as FixpipeParamsV220,
)
from .npu._scale_word import scale_word as scale_word
from .npu._vector import dequant_sum as dequant_sum
from .runtime._communicator import Communicator as Communicator
from .runtime._errors import RankExitError as RankExitError, RankTimeoutError as RankTimeoutError
from .runtime._spawn import spawn as spawn
from .study._recording import Recording as Recording, record as record
from .study.compare._compare import compare as compare
from .tiling._structs import (
    MC2HcommCfg as MC2HcommCfg,
    MC2MatmulV3TilingData as MC2MatmulV3TilingData,
    Mc2Msg as Mc2Msg,
    MC2ServerCfg as MC2ServerCfg,
    RCSTiling as RCSTiling,
    TileInfo as TileInfo,
    TileL2Tiling as TileL2Tiling,
)
from .timing._plan import Plan as Plan, plan as plan
from .timing._prediction import Prediction as Prediction
from .timing._ways_in import (
    predict_collective as predict_collective,
    predict_fused as predict_fused,
    predict_moe as predict_moe,
)

__version__: str
