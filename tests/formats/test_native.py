"""The core's own guards, which no public call should ever reach."""

import sys
import threading

import numpy as np
import pytest

from mc2emu._core import _native

FLOAT32 = _native.Encoding.plain("float32")
MXINT8 = _native.Encoding.scaled("int8", "e8m0", 32, 127, False)


def buffers(encoding, *sizes):
    return encoding, [np.zeros(size, np.uint8) for size in sizes]


@pytest.mark.parametrize(
    ("term", "out", "column", "message"),
    [
        (buffers(MXINT8, 63, 2), buffers(FLOAT32, 256), 0, "size does not match"),
        (buffers(MXINT8, 64, 1), buffers(FLOAT32, 256), 0, "size does not match"),
        (buffers(FLOAT32, 256), buffers(MXINT8, 64, 1), 0, "size does not match"),
        (buffers(MXINT8, 64, 2), buffers(FLOAT32, 256), 8, "cuts a group"),
        (buffers(MXINT8, 64, 2), buffers(FLOAT32, 256), 128, "within the row"),
    ],
)
def test_buffers_must_fit(term, out, column, message):
    with pytest.raises(ValueError, match=message):
        _native.add([term], out, 128, column, 64, False, None)


def test_other_threads_run_during_a_kernel():
    count = 1 << 20
    terms, out = [buffers(MXINT8, count, count // 32)] * 8, buffers(FLOAT32, 4 * count)
    go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: go.wait() and ran.append(True))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so the other thread runs only if this one lets go of the GIL
    try:
        other.start()
        go.set()
        for _ in range(2000):
            if not ran:
                _native.add(terms, out, count, 0, count, True, None)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()
