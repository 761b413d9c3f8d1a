"""Records what a rank's engines and links did, by the host's wall clock."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from mc2emu.files._trace import Slice
from mc2emu.formats._dtypes import Array


class HostTimeline:
    """One rank's trace slices and, optionally, the Cube's accumulators with their row indices."""

    def __init__(self, keeps_products: bool = False, keeps_links: bool = True) -> None:
        self.slices: list[Slice] = []
        self.products: list[tuple[slice | Array, Array]] = []
        self._keeps_products, self._keeps_links = keeps_products, keeps_links
        self._epoch = time.time() - time.perf_counter()
        self._links: dict[int, tuple[float, float, int]] = {}
        self._moving: set[int] = set()

    @contextmanager
    def engine(self, track: str, name: str, turn: int | None = None) -> Iterator[None]:
        """Time an engine's job. A job on `comm` also gets a slice for each link that it used."""
        start = self._now()
        yield
        self.slices.append(Slice(track, name, turn, start, self._now()))
        if track == "comm":
            for to, use in sorted(self._links.items()):
                self.slices.append(Slice(f"link to rank {to}", name, turn, *use))
            self._links.clear()

    def sending(self, to: int, size: int) -> None:
        """Record the start of a send."""
        if not self._keeps_links:
            return
        start, stop, total = self._links.get(to) or (self._now(), 0.0, 0)
        self._links[to] = start, stop, total + size
        self._moving.add(to)

    def delivered(self) -> None:
        """Record that all sends so far have completed."""
        while self._moving:
            start, _, total = self._links[to := self._moving.pop()]
            self._links[to] = start, self._now(), total

    def multiplied(self, rows: slice | Array, accumulator: Array) -> None:
        """Record a matmul's accumulator, if products are kept."""
        if self._keeps_products:
            self.products.append((rows, accumulator))

    def _now(self) -> float:
        return 1e6 * (self._epoch + time.perf_counter())
