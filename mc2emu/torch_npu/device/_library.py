"""Build the device's native library at first use, and cache it by source and torch version."""

from __future__ import annotations

import ctypes
import fcntl
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

_SOURCES = Path(__file__).with_name("native")
_CORE_HEADER = Path(__file__).parents[2] / "_core" / "product.h"
# Holds the error of a failed build, so that child processes do not try again.
BUILD_ERROR = "MC2EMU_DEVICE_BUILD_ERROR"
_LONGEST_BUILD = 900
_SEAL_BYTES = hashlib.sha256().digest_size


@cache
def load() -> None:
    """Load the library, or raise ImportError if it cannot be built."""
    if not os.environ.get(BUILD_ERROR):
        try:
            # This is the very file that was checked, whoever may write to its folder.
            ctypes.CDLL(f"/proc/self/fd/{open_built()}")
            return
        except (OSError, RuntimeError, subprocess.TimeoutExpired) as error:
            os.environ[BUILD_ERROR] = str(error)
    raise ImportError(
        f"the NPU device cannot be built: {os.environ[BUILD_ERROR]}. It needs a C++20 compiler, as "
        "c++ or $CXX. The container image has it built: EXTRAS=torch scripts/container build"
    )


def open_built() -> int:
    """Return a descriptor of the library. Compile it first, unless a sound one is cached."""
    key = hashlib.sha256(f"{torch.__version__} {torch.version.git_version}".encode())
    for source in *sorted(_SOURCES.iterdir()), _CORE_HEADER:
        key.update(source.read_bytes())
    library = _folder() / f"npu-{platform.machine()}-{key.hexdigest()[:16]}.so"
    if (descriptor := _open_sound(library)) is not None:
        return descriptor
    library.parent.mkdir(0o755, parents=True, exist_ok=True)
    # The kernel releases this lock if the process is killed.
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    with os.fdopen(os.open(library.with_suffix(".lock"), flags, 0o600)) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (descriptor := _open_sound(library)) is not None:
            return descriptor
        with tempfile.TemporaryDirectory() as private:
            _compile(made := Path(private, library.name))
            code = made.read_bytes()
        descriptor, draft = tempfile.mkstemp(".draft", dir=library.parent)
        with os.fdopen(descriptor, "wb", closefd=False) as file:
            file.write(code + _seal(library, code))
        os.fchmod(descriptor, 0o755)
        Path(draft).replace(library)
        return descriptor


def _open_sound(library: Path) -> int | None:
    """Open the library if it is whole, and only this user or root can have written it."""
    with suppress(OSError), os.fdopen(os.open(library, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022:
            data = file.read(status.st_size)
            if data[-_SEAL_BYTES:] == _seal(library, data[:-_SEAL_BYTES]):
                return os.dup(file.fileno())
    return None


def _seal(library: Path, code: bytes) -> bytes:
    """Return the digest that ends the file, where the loader ignores it."""
    return hashlib.sha256(library.name.encode() + code).digest()


def _folder() -> Path:
    if own := os.environ.get("MC2EMU_CACHE"):
        return Path(own)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mc2emu")


def _compile(target: Path) -> None:
    root = Path(torch.__file__).parent
    command = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *("-std=c++20", "-O2", "-DNDEBUG", "-ffp-contract=off"),
        *("-fPIC", "-shared", "-fvisibility=hidden", "-fno-plt"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *("-isystem", str(root / "include"), str(_SOURCES / "library.cpp")),
        *(f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-Wl,--no-undefined", "-o", str(target)),
    ]
    if sys.stderr.isatty():
        print("mc2emu: building the NPU device for this torch, once", file=sys.stderr)
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_LONGEST_BUILD
    )
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        cause = next((line for line in lines if "error" in line), f"status {done.returncode}")
        raise RuntimeError(f"{command[0]} failed with {cause[:500]}")
