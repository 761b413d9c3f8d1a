"""Ten thousand mixed calls on MPI ranks leave nothing behind. Each rank runs this file."""

import contextlib
import gc
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import mc2emu
from mc2emu.runtime.transports._mpi_transport import MpiTransport

pytestmark = pytest.mark.launches


@pytest.mark.soak
def test_ten_thousand_calls_leak_nothing():
    from support import mpiexec, run

    done = run(*mpiexec(2), sys.executable, __file__, timeout=300)
    assert done.returncode == 0, done.stderr
    reports = list(map(json.loads, done.stdout.splitlines()))
    assert len(reports) == 2
    for early, late in reports:
        assert late["requests"] - early["requests"] > 100_000
        for count in "unfinished requests", "threads", "files":
            assert late[count] == early[count], count
        # One object or 400 bytes lost in each call would break these.
        assert late["objects"] - early["objects"] < 2000
        assert late["resident bytes"] - early["resident bytes"] < 3 << 20


def call(comm, index):
    """Make one call. Its shape is new often enough to turn every cache over."""
    algorithm = ["fullmesh", "doublering", "switchwing"][index % 3]
    x = np.ones((2 * (index % 37), 64 + index % 101), np.float32)
    kind = index % 10
    if kind < 3:
        q = mc2emu.quantize(x, ["mxfp8", "int4", "hif8"][kind])
        comm.all_reduce(q, algorithm=algorithm, gather_format="int8")
    elif kind == 3:
        comm.reduce_scatter(x, algorithm=algorithm)
    elif kind == 4:
        comm.all_gather(x[comm.rank :], algorithm=algorithm)
    elif kind < 8:
        op = [comm.matmul_all_reduce, comm.matmul_reduce_scatter, comm.all_gather_matmul][kind - 5]
        op(x, x.T, algorithm=algorithm, tile_m=16, comm_format="mxfp8")
    elif kind == 8:
        with contextlib.suppress(ValueError):
            comm.all_reduce(
                x, out_dtype=["float32", "float16", "no such dtype"][index % 2 + comm.rank]
            )
    else:
        with mc2emu.Communicator(timeout=60) as other, other.split(0) as part:
            part.all_to_all(x[comm.rank :])


class Census:
    """Counts what this process holds, and the MPI requests that its transports start."""

    def __init__(self):
        self.started, self.unfinished = 0, []
        for name in "send", "receive":
            setattr(MpiTransport, name, self._counting(getattr(MpiTransport, name)))

    def _counting(self, post):
        def counted(*args):
            self.started += 1
            # MPI frees a request when a test completes it, and makes its handle null.
            self.unfinished = [*filter(None, self.unfinished), post(*args)]
            return self.unfinished[-1]

        return counted

    def take(self):
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return {
            "requests": self.started,
            "unfinished requests": sum(map(bool, self.unfinished)),
            "threads": len(list(Path("/proc/self/task").iterdir())),
            "files": len(list(Path("/proc/self/fd").iterdir())),
            "objects": sys.getallocatedblocks(),
            "resident bytes": pages * os.sysconf("SC_PAGE_SIZE"),
        }


if __name__ == "__main__":
    census, counts = Census(), []
    with mc2emu.Communicator(timeout=60) as world:
        for calls in range(2000), range(-8000, 2000):
            for number in calls:
                call(world, number)
            counts.append(census.take())
    os.write(1, f"{json.dumps(counts)}\n".encode())
