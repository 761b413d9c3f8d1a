"""Writes files whole or not at all."""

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
_sources: set[Path] = set()


def check_writable(path: Path) -> None:
    """Raise the OSError that replacing `path` is sure to end in, if there is one."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "its folder does not exist", str(path))
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file", str(path))
    if not all(os.access(part, os.W_OK) for part in (target.parent, target) if part.exists()):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


def protect(sources: Iterable[Path]) -> None:
    """Note a user's code that has run, for check_apart. What is imported needs no note."""
    _sources.update(path.resolve() for path in sources)


def check_apart(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Raise if a file that is to be written is another output too, an input, or code in use."""
    if not (outputs := list(outputs)):
        return
    imported = (getattr(m, "__dict__", {}).get("__file__") for m in list(sys.modules.values()))
    taken = set(map(_identity, [*inputs, *_sources, *(Path(x) for x in imported if x)]))
    for path in outputs:
        if _identity(path) in taken:
            raise ValueError(f"writing {path} would overwrite another file of this run")
        taken.add(_identity(path))


def write_whole(path: Path, write: Writer) -> None:
    """Make or replace a file."""
    with drafted(path, write):
        pass


@contextmanager
def drafted(path: Path, write: Writer) -> Iterator[None]:
    """Write a draft to the disk now. It takes the place of `path` if the block ends well."""
    check_writable(path)
    target = path.resolve()
    draft = target.with_name(f".mc2emu-{os.urandom(6).hex()}.tmp")
    with ExitStack() as cleanup:
        cleanup.callback(draft.unlink, missing_ok=True)
        with _naming(path):
            descriptor = _create(draft)
            cleanup.callback(os.close, descriptor)
            with open(descriptor, "wb", closefd=False) as file:
                write(file)
            if target.exists():
                os.fchmod(descriptor, stat.S_IMODE(target.stat().st_mode))
            os.fsync(descriptor)
        yield
        with _naming(path):
            if not draft.exists():
                # Any src_dir_fd makes Python call linkat, which follows this link.
                os.link(f"/proc/self/fd/{descriptor}", draft, src_dir_fd=descriptor)
            draft.replace(target)


def _identity(path: Path) -> object:
    """Return what is the same under all names of a file, as on a disk that ignores case."""
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return path.resolve()


def _create(draft: Path) -> int:
    """Open a file that has no name yet, so that a killed process leaves nothing. NFS cannot."""
    with suppress(OSError, AttributeError):
        return os.open(draft.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return os.open(draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
