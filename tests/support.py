"""What the tests share: data, bit comparison, and jobs that cannot hang."""

import contextlib
import dataclasses
import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from mc2emu import Machine, QuantizedTensor, reference
from mc2emu._operators import OPERATORS
from mc2emu.calls._call import bind
from mc2emu.cli.launch._mpiexec import find_mpiexec, launch_environment
from mc2emu.formats._format import parse_encoding
from mc2emu.formats._tensor import Spec
from mc2emu.machines._machine import CONSTANTS
from mc2emu.machines._target import target_of

ROOT = Path(__file__).parent.parent
MC2EMU = Path(sys.executable).with_name("mc2emu")
TORCHRUN = (
    MC2EMU.with_name("torchrun"),
    "--standalone",
    "--local-addr",
    "127.0.0.1",
    "--nproc-per-node",
)
BF16 = np.dtype(ml_dtypes.bfloat16)
PLAIN = ["float32", "float16", "bfloat16"]
ELEMENTS = ["int8", "fp8_e4m3", "fp8_e5m2", "hif8", "fp4_e2m1", "fp4_e1m2", "int4"]
OTHER_ELEMENTS = [*(f"int{n}" for n in (2, 3, 5, 6, 7)), *(f"uint{n}" for n in range(2, 9))]
OTHER_ELEMENTS += ["uint2min", "uint5min", "uint8min"]
SIGN = runpy.run_path(str(ROOT / "scripts" / "formats" / "sign.py"))["sign"]
FORMATS = [*ELEMENTS, *(f"mx{element}" for element in ELEMENTS)]
GATHERING = ["fullmesh", "doublering", "switchwing"]
ALGORITHMS = [*GATHERING, "oneshot"]

# Only two things take time on it: links of 1 GB/s, and one cube core at 1 GHz.
BARE = Machine(
    name="bare",
    cube_cores=1,
    l2_mib=1,
    **{c.name: 0 if c.metadata["cost"] else c.metadata["most"] for c in CONSTANTS}
    | dict.fromkeys(
        ["link_gb_per_s", "clock_ghz", "cube_efficiency", "link_share", "fused_link_share"], 1
    ),
)


def example(name):
    """Return what scripts/algorithms/NAME.py defines under that name."""
    return runpy.run_path(str(ROOT / "scripts" / "algorithms" / f"{name}.py"))[name]


def by_sign(x):
    """What SIGN makes of float32 rows, without its functions."""
    y = np.empty_like(x)
    for start in range(0, x.shape[-1], 64):
        part = x[..., start : start + 64]
        padded = np.pad(part, [(0, 0)] * (x.ndim - 1) + [(0, 64 - part.shape[-1])])
        size = np.abs(padded).sum(axis=-1, keepdims=True) / np.float32(64)
        y[..., start : start + 64] = np.where(part < 0, -size, size)
    return y


def assert_same(got, wanted):
    """Compare type, shape and bits. Only a NaN's sign and payload are free."""
    __tracebackhide__ = True
    if isinstance(wanted, list | tuple):
        assert len(got) == len(wanted)
        for pair in zip(got, wanted, strict=True):
            assert_same(*pair)
    elif isinstance(wanted, QuantizedTensor):
        assert (got.format, got.shape) == (wanted.format, wanted.shape)
        assert got.scale_rule == wanted.scale_rule
        assert_same(got.scales, wanted.scales)
        assert_same(got.data, wanted.data)
        np.testing.assert_array_equal(got.tensor_scale, wanted.tensor_scale, strict=True)
    else:
        assert (type(got), got.dtype, got.shape) == (np.ndarray, wanted.dtype, wanted.shape)
        if got.tobytes() != wanted.tobytes():
            with np.errstate(invalid="ignore"):
                nan = np.isnan(got) & np.isnan(wanted)
            bits = f"u{got.itemsize}"
            np.testing.assert_array_equal(got.view(bits)[~nan], wanted.view(bits)[~nan])


def payloads(ranks, shape, format, seed=0, scale_rule="floor"):
    """Make each rank's tensor, with magnitudes so far apart that the order of a sum shows."""
    rng = np.random.default_rng(seed)
    spread = 2.0 ** rng.integers(-9, 10, (ranks, *shape[:-1], 1)[: len(shape) + 1])
    values = rng.standard_normal((ranks, *shape)) * spread
    if format in PLAIN:
        return [np.asarray(x).astype(format) for x in values]
    return [reference.quantize(x, format, scale_rule) for x in values]


def mpiexec(ranks):
    """Return the words that put a command on MPI ranks."""
    return [find_mpiexec(), "-n", ranks]


@contextlib.contextmanager
def started(*command, env=None, stdout=subprocess.PIPE, **settings):
    """Start a command, and end it and its children if it outlives the block."""
    with subprocess.Popen(
        [str(word) for word in command],
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        env=launch_environment() | (env or {}),
        start_new_session=True,
        **settings,
    ) as job:
        try:
            yield job
        finally:
            # A launcher ends its ranks on SIGTERM; they are not in its process group.
            for ending in signal.SIGTERM, signal.SIGKILL:
                if job.poll() is None:
                    os.killpg(job.pid, ending)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        job.wait(5)


def run(*command, timeout=60, **settings):
    """Run a command to its end, or fail."""
    with started(*command, **settings) as job:
        out, err = job.communicate(timeout=timeout)
    return subprocess.CompletedProcess(command, job.returncode, out, err)


def in_namespaces(*kinds):
    """Return the words that run a command as root of new namespaces, or skip the test."""
    user = ["--map-root-user"] if os.geteuid() else []
    words = ["unshare", *user, *(f"--{kind}" for kind in kinds)]
    if run("env", *words, "true").returncode:
        pytest.skip(f"cannot make namespaces: {' '.join(kinds)}")
    return words


def with_tmpfs(folder, size, then=":"):
    """Return the words that run a command, and `then`, with a small file system on a folder."""
    script = (
        f'mount -t tmpfs -o size={size} tmpfs {folder} && "$@"; status=$?; {then}; exit $status'
    )
    return [*in_namespaces("mount"), "sh", "-c", script, "sh"]


def sabotage(action, rank=1, turn=0):
    """Return code that makes a rank act in the middle of a doublering all-reduce on three ranks.

    That has four sums. After two of them the rank has sent some messages, and owes others.
    """
    return f"""
import itertools, os, signal, sys, time
from mc2emu.formats import _kernel
from mc2emu.collectives import _adder
from mc2emu.runtime import _environment
if (place := _environment.claimed_place()) and place.rank == {rank}:
    sums, add = itertools.count(), _kernel.add
    class Kernel:
        def add(*args, **kwargs):
            if next(sums) == {4 * turn + 2}:
                {action}
            add(*args, **kwargs)
    _adder._kernel = Kernel
"""


def assert_gone(pids):
    """Check that processes end. Those that a launcher has just killed may take a moment."""

    def alive(pid):
        with contextlib.suppress(OSError):
            return Path(f"/proc/{pid}/cmdline").read_bytes()  # empty for a zombie

    give_up = time.monotonic() + 20
    while any(map(alive, pids)):
        assert time.monotonic() < give_up, f"still running: {list(filter(alive, pids))}"
        time.sleep(0.05)


def python(*arguments, **settings):
    """Run this interpreter."""
    return run(sys.executable, *arguments, **settings)


def bound(op, ranks, shape, format, machine=None, **options):
    """Bind a collective on a tensor that is already in `format`."""
    x = Spec(shape, parse_encoding(format, "format"))
    return bind(OPERATORS[op], ranks, {"x": x, **options}, target_of(machine))


def with_turns(unit, main, tail):
    """Give a message of one-row turns (count, rows) of main turns and of tail turns."""
    names = "send_cnt", "recv_cnt", "send_off", "recv_off"
    fields = {name: getattr(unit, name) * main[1] for name in names}
    fields |= {f"tail_{name}": getattr(unit, name) * tail[1] for name in names}
    return dataclasses.replace(unit, turn_num=main[0] + tail[0], tail_num=tail[0], **fields)
