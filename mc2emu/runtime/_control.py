"""Control messages: small exchanges between all ranks, outside any schedule.

Up to 16 ranks send directly to each other. More go through rank 0, which doubles the latency but
needs two messages per rank instead of two per pair of ranks.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from mc2emu._memory import require_memory
from mc2emu.runtime._links import CONTROL, Links

_MOST_DIRECT = 16  # ranks
# MPI counts are C ints.
_LARGEST_MESSAGE = 1 << 30


def share_record(links: Links, record: bytes) -> list[bytes]:
    """All-gather one record from each rank. All records must have the same size."""
    if links.size > _MOST_DIRECT:
        return share_bytes(links, record, [len(record)] * links.size)
    # Every call begins with this, so it does as little as it can.
    own, records = np.frombuffer(record, np.uint8), [record] * links.size
    table = np.empty((links.size, own.size), np.uint8)
    with links:
        for peer in links.peers:
            links.receive(table[peer], peer, CONTROL)
            links.send(own, peer, CONTROL)
        links.wait()
    for peer in links.peers:
        records[peer] = table[peer].tobytes()
    return records


def exchange_objects(
    links: Links, outgoing: Mapping[int, object], common: Sequence[object] = ()
) -> dict[int, Any]:
    """Send `outgoing[rank]` to each rank in it, and return the received objects by sender.

    Every rank has its own copy of the objects in `common`. They are sent as indices, so they need
    not be picklable.
    """
    pickles = {rank: _dumps(x, common) for rank, x in outgoing.items() if rank != links.rank}
    sizes = _exchange_sizes(links, {rank: len(data) for rank, data in pickles.items()})
    require_memory(2 * sum(sizes.values()), f"what rank {links.rank} receives, pickled and loaded,")
    with links:
        incoming = _exchange(links, pickles, sizes)
    objects = {rank: _loads(data, common) for rank, data in incoming.items()}
    if links.rank in outgoing:
        objects[links.rank] = outgoing[links.rank]
    return dict(sorted(objects.items()))


def share_object(links: Links, item: object) -> list[Any]:
    """All-gather one picklable object from each rank."""
    return list(exchange_objects(links, dict.fromkeys(range(links.size), item)).values())


def share_bytes(links: Links, own: bytes, sizes: Sequence[int]) -> list[bytes]:
    """All-gather some bytes from each rank. All ranks must know all `sizes`."""
    if links.size <= _MOST_DIRECT:
        return _directly(links, [own] * links.size, sizes)
    joined = _through_rank_0(links, own, sizes, sum(sizes), lambda x: [x] * links.size)
    return [joined[start:stop] for start, stop in pairwise([0, *accumulate(sizes)])]


def _exchange_sizes(links: Links, sizes: Mapping[int, int]) -> dict[int, int]:
    """Send each rank the size of its message, and return the nonzero incoming sizes by rank."""
    row = np.zeros(links.size, np.int64)
    row[list(sizes)] = list(sizes.values())

    def columns(rows: bytes) -> list[bytes]:
        return [x.tobytes() for x in np.frombuffer(rows, row.dtype).reshape(links.size, -1).T]

    if links.size <= _MOST_DIRECT:
        column = b"".join(_directly(links, [x.tobytes() for x in row], [row.itemsize] * links.size))
    else:
        column = _through_rank_0(
            links, row.tobytes(), [row.nbytes] * links.size, row.nbytes, columns
        )
    coming = np.frombuffer(column, row.dtype)
    return {int(rank): int(coming[rank]) for rank in coming.nonzero()[0]}


def _directly(links: Links, outgoing: Sequence[bytes], sizes: Sequence[int]) -> list[bytes]:
    with links:
        peers = links.peers
        incoming = _exchange(links, {p: outgoing[p] for p in peers}, {p: sizes[p] for p in peers})
    return [bytes(incoming.get(rank, outgoing[rank])) for rank in range(links.size)]


def _through_rank_0(
    links: Links,
    own: bytes,
    sizes: Sequence[int],
    answer_size: int,
    answers: Callable[[bytes], Sequence[bytes]],
) -> bytes:
    """Gather all ranks' bytes on rank 0, which sends each rank its entry of `answers`."""
    with links:
        if links.rank:
            # Only rank 0 knows which rank is late, so let it time out first and tell the others.
            with links.longer_timeout(2):
                return bytes(_exchange(links, {0: own}, {0: answer_size})[0])
        incoming = _exchange(links, {}, {peer: sizes[peer] for peer in links.peers})
        first, *others = answers(b"".join([own, *incoming.values()]))
        _exchange(links, dict(enumerate(others, 1)), {})
        return first


def _exchange(
    links: Links, outgoing: Mapping[int, bytes], sizes: Mapping[int, int]
) -> dict[int, bytearray]:
    """Send to some peers and receive from some, within a phase."""
    incoming = {peer: bytearray(size) for peer, size in sizes.items()}
    for post, messages in (links.receive, incoming), (links.send, outgoing):
        for peer, data in messages.items():
            array = np.frombuffer(data, np.uint8)
            for start in range(0, len(data), _LARGEST_MESSAGE):
                post(array[start : start + _LARGEST_MESSAGE], peer, CONTROL)
    links.wait()
    return incoming


def _dumps(item: object, common: Sequence[object]) -> bytes:
    numbers, file = {id(each): number for number, each in enumerate(common)}, io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, obj: object) -> int | None:
            return numbers.get(id(obj))

    Pickler(file).dump(item)
    return file.getvalue()


def _loads(data: bytearray, common: Sequence[object]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: int) -> object:
            return common[pid]

    return Unpickler(io.BytesIO(data)).load()
