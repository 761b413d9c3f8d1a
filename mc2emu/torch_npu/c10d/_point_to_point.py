"""Sends and receives. They go through Gloo as bytes, so they take any dtype."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from mc2emu.torch_npu._tensors import Tensor
from mc2emu.torch_npu.c10d._bytes import bytes_of, fill


class PendingMessage(distributed.Work):
    """One message to or from `peer`. If `peer` is None, it is received from any rank."""

    def __init__(self, gloo: Any, x: Tensor, peer: int | None, tag: int, sends: bool) -> None:
        super().__init__()
        self._rank, self._peer, self._target = gloo.rank(), peer, None if sends else x
        self._bytes = torch.from_numpy(bytes_of(x))
        self._done = False
        with self._naming_the_peer():
            if peer is None:
                self._work = gloo.recv_anysource([self._bytes], tag)
            else:
                self._work = (gloo.send if sends else gloo.recv)([self._bytes], peer, tag)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Wait for the message. As with Gloo, it completes only in this call."""
        if not self._done:
            with self._naming_the_peer():
                self._work.wait(timeout or timedelta())
            if self._target is not None:
                fill(self._target, self._bytes.numpy())
            self._done = True
        return True

    def is_completed(self) -> bool:
        return self._done

    def _source_rank(self) -> int:
        return int(self._work._source_rank())

    source_rank = _source_rank

    @contextmanager
    def _naming_the_peer(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            peer = "any rank" if self._peer is None else f"rank {self._peer}"
            message = f"rank {self._rank} failed to reach {peer}: {error}"
            raise distributed.DistBackendError(message) from None
