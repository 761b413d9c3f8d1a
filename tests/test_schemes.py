"""The study of published schemes, its codecs, and the example of error feedback."""

import re
import runpy
import sys
from functools import reduce

import numpy as np
import pytest

from mc2emu import quantize

from support import ROOT, python

STUDY = ROOT / "scripts" / "studies" / "schemes.py"
PAGE = (ROOT / "docs" / "schemes.md").read_text()
HADAMARD = reduce(np.kron, [[[1, 1], [1, -1]]] * 5)
# The bits of an element in the reduce-scatter, from each source's layout, and in the all-gather.
BITS = {
    "bfloat16": (16, 16),
    "EQuARX": (8 + 32 / 64,) * 2,
    "Flash INT8": (8 + 32 / 128,) * 2,
    "Flash INT6": (4 + 32 / 128, 8 + 32 / 128),
    "Flash INT4": (4 + 32 / 128,) * 2,
    "QuickReduce Q8": (8 * 2176 / 2048,) * 2,
    "QuickReduce Q6": (8 * 1664 / 2048,) * 2,
    "QuickReduce Q4": (8 * 1152 / 2048,) * 2,
    "NVFP4": (4 + 8 / 16,) * 2,
    "ZeRO++ qgZ": (4 + 32 / 768, 16),
    "SDP4Bit": (8 + 32 / 128, 16),
}


@pytest.fixture(scope="module")
def study():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path])
        return runpy.run_path(str(STUDY))


@pytest.fixture(scope="module")
def rows(study):
    return {(row["op"], row["scheme"]): row for row in study["on_the_sample"]()}


def rounded(x, largest, group):
    """Quantize symmetrically and decode, in float64."""
    groups = x.reshape(-1, group).astype(float)
    step = np.abs(groups).max(axis=1, keepdims=True) / largest
    return (np.round(groups / step) * step).reshape(x.shape)


def rotated(x):
    return (x.reshape(-1, 32) @ HADAMARD).reshape(x.shape)


@pytest.mark.parametrize(("name", "largest"), [("hadamard8", 127), ("hadamard4", 7)])
def test_the_hadamard_codec_is_its_definition(study, name, largest):
    x = np.random.default_rng(0).integers(-999, 999, (5, 256)).astype("f")
    wanted = rotated(rounded(rotated(x), largest, 128)) / 32
    np.testing.assert_allclose(quantize(x, study[name]).dequantize(), wanted, atol=1e-3)


@pytest.mark.parametrize("bits", [8, 6, 4])
def test_the_quickreduce_codec_is_its_definition(study, bits):
    x = np.random.default_rng(1).standard_normal((6, 64)).astype(np.float16).astype("f")
    x[0] = 0
    got, half = quantize(x, study[f"q{bits}"]).dequantize(), 2 ** (bits - 1)
    assert not got[0].any()
    for row, first in np.ndindex(5, 2):
        block, own = x[1 + row, first::2], got[1 + row, first::2]
        values = block[np.abs(block).argmax()] * np.arange(1 - half, half + 1) / half
        error = np.abs(block[:, None] - values).min(axis=1)
        assert np.isin(own, values.astype("f")).all()
        np.testing.assert_allclose(np.abs(own - block), error, atol=1e-6)


def test_each_scheme_sends_the_bits_of_its_source(rows):
    for name, (scatter, gather) in BITS.items():
        row = rows["all_reduce", name]
        assert row["payload_bits_per_element"] == scatter
        assert row["gather_bits_per_element"] == gather
        # Of the 7 blocks that a rank sends, SDP4Bit's last goes between servers as int4.
        bits = 7 * (scatter + gather) - 4 * (name == "SDP4Bit")
        scales = 8 * 7 * 4 * (name == "NVFP4")  # each rank's tensor scale, to each peer
        assert row["wire_bytes"] == round(row["m"] * row["n"] * bits / 8) + scales


def test_sdp4bit_against_its_source_which_also_quantizes_the_sum_that_stays(study, rows):
    parts = np.array(study["SAMPLE"], float)
    exact, servers = parts.sum(axis=0), rounded(rotated(parts), 127, 128).reshape(2, 4, 48, 768)
    sums = servers.sum(axis=1)
    sent = rounded(sums, 7, 128)
    owned = (np.arange(48) // 24 == np.arange(2)[:, None])[..., None]

    def decibels(terms):
        noise = np.square(rotated(terms.sum(axis=0)) / 32 - exact).sum(axis=1)
        return np.median(10 * np.log10(np.square(exact).sum(axis=1) / noise))

    ours = rows["reduce_scatter", "SDP4Bit"]["median_row_sqnr_db"]
    assert ours == pytest.approx(decibels(np.where(owned, sums, sent)), abs=0.05)
    assert f"reduce-scatter to {decibels(sent):.1f} dB" in PAGE


def test_the_manual_has_the_errors_on_the_sample(rows):
    for (_, name), row in rows.items():
        line = rf"^\| {re.escape(name)} .*\| {row['median_row_sqnr_db']:.1f} \|"
        assert re.search(line, PAGE, re.M), line


def test_error_feedback_recovers_the_loss():
    done = python(ROOT / "scripts" / "error_feedback.py")
    assert done.returncode == 0, done.stderr
    cells = [line.replace(",", "").split()[-2:] for line in done.stdout.splitlines()[1:]]
    (exact, plain, fed), sent = np.array(cells, float).T
    assert plain > 1.15 * exact
    assert fed == pytest.approx(exact, rel=0.03)
    assert sent[1] == sent[2] == sent[0] * 2.25 / 32
