"""Atomic file writes, and checks of output paths."""

from __future__ import annotations

import errno
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

Writer: TypeAlias = Callable[[BinaryIO], object]
_protected_sources: set[Path] = set()


def check_writable(path: Path) -> None:
    """Raise OSError now if creating or replacing `path` is certain to fail."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "its folder does not exist", str(path))
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file", str(path))
    if not all(os.access(part, os.W_OK) for part in (target.parent, target) if part.exists()):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


def protect(sources: Iterable[Path]) -> None:
    """Keep outputs from overwriting source files that were run without an import."""
    _protected_sources.update(path.resolve() for path in sources)


def check_no_overwrite(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Raise if an output would overwrite another output, an input, or source code in use."""
    if not (outputs := list(outputs)):
        return
    imported = (getattr(m, "__dict__", {}).get("__file__") for m in list(sys.modules.values()))
    taken = set(
        map(_file_identity, [*inputs, *_protected_sources, *(Path(x) for x in imported if x)])
    )
    for path in outputs:
        if _file_identity(path) in taken:
            raise ValueError(
                f"writing {path} would overwrite another file of this run; choose another name"
            )
        taken.add(_file_identity(path))


def write_atomically(path: Path, write: Writer) -> None:
    """Create or replace a file atomically."""
    with staged_write(path, write):
        pass


@contextmanager
def staged_write(path: Path, write: Writer) -> Iterator[None]:
    """Write a temporary file now, and rename it to `path` if the `with` body does not raise."""
    check_writable(path)
    target = path.resolve()
    draft = target.with_name(f".mc2emu-{os.urandom(6).hex()}.tmp")
    with ExitStack() as cleanup:
        cleanup.callback(draft.unlink, missing_ok=True)
        with _errors_name_path(path):
            descriptor = _create(draft)
            cleanup.callback(os.close, descriptor)
            with open(descriptor, "wb", closefd=False) as file:
                write(file)
            if target.exists():
                os.fchmod(descriptor, stat.S_IMODE(target.stat().st_mode))
            os.fsync(descriptor)
        yield
        with _errors_name_path(path):
            if not draft.exists():
                # Any src_dir_fd makes Python call linkat, which follows this link.
                os.link(f"/proc/self/fd/{descriptor}", draft, src_dir_fd=descriptor)
            draft.replace(target)


def _file_identity(path: Path) -> object:
    """Return a key that is equal for all names of a file, even on a case-insensitive disk."""
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return path.resolve()


def _create(draft: Path) -> int:
    """Open an unnamed file, so that a killed process leaves nothing behind.

    Where O_TMPFILE is unsupported, as on NFS, create `draft` instead.
    """
    with suppress(OSError, AttributeError):
        return os.open(draft.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return os.open(draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666)


@contextmanager
def _errors_name_path(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
