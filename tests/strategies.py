"""Hypothesis strategies for formats and tensors."""

import numpy as np
from hypothesis import strategies as st

from mc2emu import Format

from support import ELEMENTS, OTHER_ELEMENTS

groups = st.sampled_from([32, 64, 128, 256, 1024])
scales = st.sampled_from(["float32", "e8m0"])
formats = st.builds(Format, st.sampled_from(ELEMENTS), scales, groups)


@st.composite
def any_format(draw, element):
    """Formats of one element with every scale, group, limit and rounding."""
    asymmetric = element.startswith("u")
    scale = draw(
        st.sampled_from(["float32", "float16", "bfloat16", "e4m3", "e8m0"][: 5 - asymmetric])
    )
    return Format(
        element,
        scale,
        draw(st.sampled_from([8, 16, 32, 128, 1024])),
        draw(st.sampled_from([None, None, 1])),
        tensor_scale=draw(st.sampled_from([None, None, 1, 0.3, 2**-20, 1e25]))
        if scale == "e4m3"
        else 1,
        rounding=draw(st.sampled_from(["nearest", "stochastic"])),
    )


any_formats = st.sampled_from([*ELEMENTS, *OTHER_ELEMENTS]).flatmap(any_format)
seeds = st.integers(0, 2**32 - 1)
# Around the kernels' runs, groups and tiles.
widths = st.integers(0, 70) | st.sampled_from([127, 128, 129, 1025, 2047, 2048, 2049, 4200])
shapes = st.tuples(st.lists(st.integers(0, 3), max_size=2), widths).map(lambda s: (*s[0], s[1]))


@st.composite
def floats(draw, shape):
    """Float32 arrays from subnormal to overflowing, with ties, zeros, NaN and infinity."""
    rng = np.random.default_rng(draw(seeds))
    exponent = draw(st.integers(-155, 128) | st.sampled_from([-149, -127, -120, 0, 127]))
    values = rng.standard_normal(shape)
    if draw(st.booleans()):
        values = np.round(values * 16) / 16
    values = values * 2.0 ** (exponent - rng.integers(0, draw(st.integers(1, 30)), shape))
    specials = [0.0, -0.0, np.nan, np.inf, -np.inf, np.finfo(np.float32).max]
    rate = draw(st.sampled_from([0, 0, 0.002, 0.1]))
    values = np.where(rng.random(shape) < rate, rng.choice(specials, shape), values)
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


_JUNK = st.binary(max_size=4) | st.sampled_from(
    [
        b"9" * 30,
        b"-1",
        b"1e999",
        b"\xff" * 8,
        b"\n",
        b"\x1b[2J",
        b'"',
        b"[" * 3000,
        b"null",
        b"\\",
        b"L",
    ]
)
# Where to strike, as a share of the length; how many bytes to take out; what to put in.
BLOWS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 4) | st.none(), _JUNK), min_size=1, max_size=3
)


def garble(raw, blows):
    for share, taken, junk in blows:
        at = int(share * len(raw))
        raw = raw[:at] + junk + raw[at + (len(junk) if taken is None else taken) :]
    return raw
