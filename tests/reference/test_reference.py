"""The reference against results worked out by hand, and its independence."""

import numpy as np
import pytest

from mc2emu import QuantizedTensor, reference
from mc2emu._core import _native
from mc2emu.algorithms import BUILTIN, Algorithm

from support import ALGORITHMS, BF16, assert_same, payloads


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_it_needs_no_kernel_and_no_schedule(monkeypatch, algorithm):
    inputs = payloads(3, (4, 70), "mxfp4")
    wanted = reference.all_reduce(inputs, algorithm=BUILTIN[algorithm])
    monkeypatch.delattr(_native, "add")
    monkeypatch.delattr(Algorithm, "check")
    monkeypatch.delattr(Algorithm, "schedule")
    assert_same(reference.all_reduce(payloads(3, (4, 70), "mxfp4"), algorithm=algorithm), wanted)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"algorithm": "fullmesh"}, [256, 256, 258, 258, 256, 256]),
        ({"algorithm": "switchwing"}, [258, 258, 256, 256, 256, 256]),
        ({"algorithm": "doublering"}, [258, 258, 256, 256, 256, 256]),
        ({"partial_format": "float32"}, [258] * 6),
        ({"deterministic": True}, [256] * 6),
    ],
)
def test_bfloat16_loses_the_ones_that_meet_256_singly(options, wanted):
    # 256 + 1 is a tie in bfloat16, and stays 256; so only (1 + 1) + 256 gives 258.
    inputs = [np.full(6, value, BF16) for value in (256, 1, 1)]
    assert reference.all_reduce(inputs, **options)[0].tolist() == wanted


def test_ones_stall_at_five_on_an_mxfp4_ring():
    inputs = [reference.quantize(np.ones((8, 64)), "mxfp4")] * 8
    assert (reference.all_reduce(inputs, algorithm="doublering")[0] == 5).all()
    assert (reference.all_reduce(inputs, algorithm="switchwing")[0] == 8).all()


def test_oneshot_ranks_differ_unless_deterministic():
    inputs = [
        QuantizedTensor(np.int8([value]), np.float32([scale]), "int8")
        for value, scale in [(1, 2**25), (1, 1), (-1, 2**25)]
    ]
    assert np.ravel(reference.all_reduce(inputs, algorithm="oneshot")).tolist() == [0, 0, 1]
    same = reference.all_reduce(inputs, algorithm="oneshot", deterministic=True)
    assert np.ravel(same).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([], {}, "got none"),
        ([np.ones(2, "f4"), np.ones(3, "f4")], {}, r"rank 1 has float32 \(3,\)"),
        ([np.ones(2)], {}, "float64"),
        ([np.ones(2, "f4")], {"algorithm": "star"}, "'star'"),
        ([np.ones(2, "f4")], {"algorithm": "switchwing", "deterministic": True}, "deterministic"),
        ([np.ones(2, "f4")], {"algorithm": "oneshot", "gather_format": "fp8"}, "gather_format"),
    ],
)
def test_it_refuses_what_the_communicator_refuses(inputs, options, message):
    with pytest.raises(ValueError, match=message):
        reference.all_reduce(inputs, **options)
