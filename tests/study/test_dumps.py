"""Faults are planted with plain NumPy, in a kernel that shares nothing with the diagnosis."""

import re

import numpy as np
import pytest

import mc2emu
from mc2emu import QuantizedTensor, reference
from mc2emu.calls._workload import generated
from mc2emu.formats._tensor import Spec
from mc2emu.study.goldens._patterns import PATTERNS
from mc2emu.testing import assert_matches

from support import BF16, SIGN, payloads

QAR, QRS, W, SHAPE = "quant_all_reduce", "quant_reduce_scatter", 8, (16, 1024)


def inputs_of(pattern, format):
    format = reference.quantize([0], format).format
    spec = Spec(SHAPE, np.dtype("float32"))
    if pattern == "normal":
        return [reference.quantize(generated(spec, 0, rank), format) for rank in range(W)]
    source = PATTERNS[pattern](*spec[:2], 0, payload=format)
    return [reference.quantize(source.read(rank, W)[rank], format) for rank in range(W)]


@np.errstate(over="ignore")
def kernel(op, inputs, out=BF16, order=None, slice_of=None):
    terms, results = [reference.dequantize(q) for q in inputs], []
    for rank in range(len(inputs)):
        total = np.zeros(terms[0].shape, np.float32)
        for source in (order or (lambda r: np.roll(range(len(inputs)), -r)))(rank):
            total = total + terms[source]
        share = np.split(total, len(inputs))[(slice_of or int)(rank)]
        results.append((share if op == QRS else total).astype(out))
    return results


def complaint(dumps, op, inputs, **options):
    with pytest.raises(AssertionError) as caught:
        assert_matches(dumps, op, inputs, **options)
    return dict(line.split(": ", 1) for line in str(caught.value).splitlines())


def causes(*arguments, **options):
    return [text for label, text in complaint(*arguments, **options).items() if "cause " in label]


def changed(q, data=lambda x: x, scales=lambda x: x):
    return QuantizedTensor(data(q.data), scales(q.scales), q.format)


@pytest.mark.parametrize("op", [QAR, QRS])
def test_a_sound_kernel_matches_in_every_form_of_dump(op):
    inputs = inputs_of("order", "fp8_e4m3")
    dumps = kernel(op, inputs)
    assert assert_matches(dumps, op, inputs) is None
    assert_matches({5: dumps[5].view(np.uint16).ravel()}, op, inputs)
    for bad, message in [
        (dumps[1:], "7 dumps for 8 inputs"),
        ({}, "nothing to compare"),
        ({8: dumps[0]}, "at most 7"),
        ({0: dumps[0].T}, "has shape"),
        ({0: dumps[0].astype("f")}, "is float32, but its result is bfloat16"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            assert_matches(bad, op, inputs)


@pytest.mark.parametrize("format", ["mxfp8", "int8"])
@pytest.mark.parametrize(("out", "bit"), [("bfloat16", 0), ("bfloat16", 5), ("float32", 0)])
def test_one_flipped_bit_is_located_and_blamed_on_nothing(format, out, bit):
    inputs = inputs_of("normal", format)
    dumps = kernel(QRS, inputs, out)
    dumps[5].view(f"u{dumps[5].itemsize}")[1, 700] ^= 1 << bit
    lines = complaint(dumps, QRS, inputs, out_dtype=out)
    assert lines["dump"] == f"MISMATCH in 1 of 16,384 elements, on rank 5: by up to {1 << bit} ulp"
    group = 700 // inputs[0].format.group
    assert lines["first"].startswith(f"rank 5, row 1, group {group}, column 700: got ")
    terms = [np.float32(term) for term in lines["terms"].split("row 11: ")[1].split(", ")]
    assert terms == [reference.dequantize(q)[11, 700] for q in inputs]
    assert ("passes" in lines["tolerance"]) == (out == "float32")
    assert lines["cause"] == "none of the usual faults explains it"


def all_but(rank, twice=None):
    return {
        "order": lambda r: [
            *(x for x in np.roll(range(W), -r) if x != rank),
            *[twice] * (twice is not None),
        ]
    }


def each(inputs, only=None, **change):
    return [changed(q, **change) if only in (None, r) else q for r, q in enumerate(inputs)]


@pytest.mark.parametrize(
    ("op", "format", "pattern"),
    [(QAR, "mxfp8", "normal"), (QRS, "hif8", "normal"), (QRS, "mxfp8", "position")],
)
@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (lambda op, x: kernel(op, x, **all_but(3)), "rank 3 is missing;"),
        (lambda op, x: kernel(op, x, **all_but(None, 6)), "rank 6 is added twice;"),
        (lambda op, x: kernel(op, x, **all_but(2, 5)), "2 is missing, and rank 5 is added twice"),
        (
            lambda op, x: kernel(op, each(x, scales=lambda s: np.roll(s, -1))),
            "shifted scales: every rank's tensor has its scales read 1 group later",
        ),
        (
            lambda op, x: kernel(op, each(x, 4, scales=lambda s: np.roll(s, 1, axis=1))),
            "shifted scales: rank 4's tensor has its scales read 1 group earlier",
        ),
        (
            lambda op, x: kernel(op, each(x, 1, data=rows_later, scales=rows_later)),
            "the wrong slice: rank 1's tensor is read (2 rows later|14 rows earlier)",
        ),
    ],
)
def test_a_planted_fault_is_named(op, format, pattern, fault, named):
    inputs = inputs_of(pattern, format)
    cause, *alternatives = causes(fault(op, inputs), op, inputs)
    assert re.search(f"{named}.* ranks 0-7", cause)
    # Position-coded ranks differ in their scales alone.
    assert not alternatives or pattern == "position"


def rows_later(x):
    return np.roll(x, -2, axis=0)


def test_every_rank_takes_the_first_slice():
    inputs = inputs_of("normal", "mxfp8")
    assert causes(kernel(QRS, inputs, slice_of=lambda rank: 0), QRS, inputs) == [
        "the wrong slice: every rank's tensor is read from rank 0's slice; it explains ranks 1-7"
    ]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda sums, terms: sums[:-1], "the sum stops after 7 ranks, starting with its own"),
        (lambda sums, terms: [np.zeros(terms[0].shape)], "nothing is added or written"),
        (lambda sums, terms: [(sums[-1].view("u4") & 0xFFFF0000).view("f4")], "bfloat16 truncates"),
        (lambda sums, terms: [np.cumsum(np.array(terms[:-1]), 0)[-1] + 2 * terms[-1]], "twice"),
    ],
)
def test_faults_of_the_loop_and_of_the_cast(change, named):
    inputs, dumps = inputs_of("normal", "int8"), []
    for rank in range(W):
        terms = [reference.dequantize(q) for q in np.roll(inputs, -rank)]
        dumps.append(change(np.cumsum(terms, 0), terms)[-1].astype(BF16))
    found = causes(dumps, QAR, inputs)
    assert all(named in cause for cause in found)
    assert len(found) == (W if named == "twice" else 1)


def test_a_fused_multiply_add_is_not_taken_for_an_order():
    inputs = inputs_of("normal", "int8")
    total = np.zeros(SHAPE, np.float32)
    for q in inputs:
        total = (total + q.data * q.scales.astype(float).repeat(128, 1)).astype(np.float32)
    [cause] = causes({0: total}, QAR, inputs, out_dtype="float32")
    assert cause.startswith("another rounding: the multiply and the add are fused")


def test_a_fault_in_a_few_rows_of_one_rank_beside_a_flipped_bit():
    inputs = inputs_of("normal", "int8")
    dumps = kernel(QAR, inputs)
    dumps[2][4:6] = kernel(QAR, inputs, **all_but(7))[2][4:6]
    dumps[2].view(np.uint16)[0, 0] ^= 4
    lines = complaint(dumps, QAR, inputs)
    assert lines["where"] == "rank 2, rows 4-5, columns 0-1023"
    assert lines["elsewhere"].startswith("1 element")
    assert lines["cause 1"].endswith("rank 7 is missing or late; it explains rank 2")


@pytest.mark.parametrize("algorithm", ["fullmesh", "switchwing"])
def test_swapped_nibbles(algorithm):
    inputs = inputs_of("normal", "mxfp4")
    dumps = reference.all_reduce(each(inputs, data=lambda x: x << 4 | x >> 4), algorithm=algorithm)
    [cause] = causes(dumps, "all_reduce", inputs, algorithm=algorithm)
    assert cause.startswith("swapped nibbles: every rank's tensor")


def test_saturation():
    x = np.ones((2, 1024), np.float32)
    x[0, 5], x[1, 40] = 40000, np.nan
    inputs = [reference.quantize(x, "fp8_e4m3")] * 2
    dumps = [np.nan_to_num(dump) for dump in kernel(QAR, inputs, "float16")]
    lines = complaint(dumps, QAR, inputs, out_dtype="float16")
    assert lines["dump"].endswith("by up to 1 ulp, 256 NaN on one side")
    assert lines["cause 1"].startswith(
        "saturation: the cast to float16 stops at 65504, and makes NaN"
    )
    assert "cause 2" not in lines


@pytest.mark.parametrize(
    ("pattern", "format", "out"), [("order", "mxfp8", BF16), ("normal", "int8", "float32")]
)
@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4, 5, 6, 7), (3, 6, 0, 7, 2, 5, 1, 4)])
def test_another_order(pattern, format, out, order):
    inputs = inputs_of(pattern, format)
    [cause] = causes(kernel(QRS, inputs, out, lambda _: order), QRS, inputs, out_dtype=out)
    assert cause.startswith(f"another order: the ranks are added as {str(order)[1:-1]};")


def test_plain_payloads_and_ragged_shapes():
    inputs = payloads(5, (7, 45), "bfloat16")
    dumps = reference.reduce_scatter(inputs, deterministic=True)
    found = causes(dumps, "reduce_scatter", inputs)
    assert found == ["another order: the ranks are added as a halving tree; it explains ranks 0-4"]
    inputs = payloads(3, (301,), "int4_g32")
    dumps = reference.reduce_scatter([inputs[0], inputs[1], inputs[1]])
    [cause] = causes(dumps, "reduce_scatter", inputs)
    assert cause.endswith("rank 2 is missing, and rank 1 is added twice; it explains ranks 0-2")


def test_the_patterns_do_what_they_are_for():
    def share_that_order_changes(pattern):
        inputs = inputs_of(pattern, "mxfp8")
        return np.mean(kernel(QAR, inputs)[0] != kernel(QAR, inputs)[4])

    assert share_that_order_changes("normal") < 0.001
    assert share_that_order_changes("order") > 0.5
    runs = kernel(QAR, inputs_of("position", "mxfp4"))[0].astype(float).reshape(-1, 32)
    assert ((runs < 0) @ 2 ** np.arange(32)).tolist() == list(range(len(runs)))
    assert set(255 / abs(runs.ravel())) == {2**b for b in range(8)}
    assert len(np.unique(abs(runs[:, 0]).reshape(SHAPE[0], -1), axis=0)) == SHAPE[0]


@pytest.mark.parametrize("format", ["uint4", "nvfp4", "int6_sr", SIGN])
def test_a_format_that_the_npu_lacks(format):
    inputs = [mc2emu.quantize(x, format) for x in payloads(3, (1, 256), "float32")]
    assert_matches(reference.all_reduce(inputs), "all_reduce", inputs)
    dumps = reference.all_reduce([inputs[0], inputs[1], inputs[1]])
    assert "rank 2 is missing, and rank 1 is added twice" in causes(dumps, "all_reduce", inputs)[0]
