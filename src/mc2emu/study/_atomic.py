"""Writes files whole or not at all."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

Writer: TypeAlias = Callable[[BinaryIO], object]


def check_writable(path: Path) -> None:
    """Raise the OSError that replacing `path` is sure to end in, if there is one."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "its folder does not exist", str(path))
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file", str(path))
    if not all(os.access(part, os.W_OK) for part in (target.parent, target) if part.exists()):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


def check_apart(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Raise if a file that is to be written is another output too, or an input."""
    taken = {path.resolve() for path in inputs}
    for path in outputs:
        if path.resolve() in taken:
            raise ValueError(f"writing {path} would overwrite another file of this run")
        taken.add(path.resolve())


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
