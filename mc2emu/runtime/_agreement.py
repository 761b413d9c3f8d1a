"""Before any payload moves, the ranks check that all of them make the same, valid call.

Normally that costs one small record from each rank. Only after a mismatch do they exchange the
details, so that every rank raises the same error and the communicator stays usable.
"""

from __future__ import annotations

import hashlib
import pickle
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mc2emu.runtime._control import share_bytes, share_object, share_record
from mc2emu.runtime._errors import name_ranks
from mc2emu.runtime._links import Links

_INLINE = 40  # a table of up to this many bytes travels in the record
_RECORD = struct.Struct(f"<16sqq{_INLINE}s")
# A program's own call, as fields of the signature of the call that carries it.
Purpose = tuple[tuple[str, object], ...]
# If one of these differs, anything else may.
_DECISIVE_FIELDS = "collective", "tensors' dtype", "reduction", "root", "number of elements"
# For a field, the others whose defaults depend on it. An error names only the first.
_DEPENDENT_FIELDS = {
    "format": (
        "out_dtype",
        "partial_format",
        "gather_format",
        "scale_rule",
        "bytes in a row",
        "codec",
    ),
    "wire_format": ("partial_format", "gather_format", "codec"),
    "hidden": ("bytes in a row",),
    "machine": ("machine's rules",),
    "algorithm": ("gather_format",),
}


class Signature:
    """The fields of a call that must match on all ranks, named as error messages show them."""

    def __init__(self, fields: Mapping[str, object]) -> None:
        self.fields = fields = {name: str(value) for name, value in fields.items()}
        self.digest = hashlib.blake2b(repr(fields).encode(), digest_size=16).digest()


class _Failure(NamedTuple):
    kind: type[Exception]
    message: str


def agree(links: Links, signature: Signature, table: object = None) -> list[Any]:
    """Raise unless all ranks have this signature, and return every rank's `table`."""
    data = pickle.dumps(table)
    record = _RECORD.pack(signature.digest, links.arrival_ns, len(data), data)
    records = share_record(links, record)
    if len(data) <= _INLINE and records.count(record) == links.size:
        return [table] * links.size
    digests, arrivals, sizes, tables = zip(*map(_RECORD.unpack, records), strict=True)
    links.arrival_ns = max(arrivals)
    if len(set(digests)) == 1:
        inline = max(sizes) <= _INLINE
        return list(map(pickle.loads, tables if inline else share_bytes(links, data, sizes)))
    answers = share_object(links, signature.fields)
    for refusal in answers:
        if isinstance(refusal, _Failure):
            ranks = name_ranks(rank for rank, other in enumerate(answers) if other == refusal)
            raise refusal.kind(f"the call was refused on {ranks}: {refusal.message}")
    raise ValueError("the ranks disagree on " + "; and on ".join(_differences(answers)))


def refuse(links: Links, error: Exception) -> None:
    """Take part in the agreement as a rank whose arguments raised `error`."""
    records = share_record(links, bytes(_RECORD.size))
    if len(set(records)) > 1:
        kind = next((k for k in (TypeError, ValueError) if isinstance(error, k)), None)
        share_object(links, _Failure(kind or RuntimeError, str(error) if kind else repr(error)))


class RefusingTogether:
    """If its block raises before the ranks have agreed, it makes the other ranks raise too."""

    def __init__(self, links: Links) -> None:
        self._links = links

    def __enter__(self) -> None:
        self._lock, self._phases = self._links.lock_for_call(), self._links.phases

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        links = self._links
        try:
            if isinstance(error, Exception) and links.phases == self._phases and not links.closed:
                refuse(links, error)
        finally:
            self._lock.release()


def _differences(answers: Sequence[Mapping[str, str]]) -> list[str]:
    found = {}
    for name in answers[0]:
        ranks = defaultdict(list)
        for rank, fields in enumerate(answers):
            ranks[fields.get(name)].append(rank)
        if len(ranks) > 1 and None not in ranks:
            sides = ", ".join(f"{value} on {name_ranks(ranks[value])}" for value in ranks)
            found[name] = f"the {name}: {sides}"
    # Leave out what merely follows from another difference.
    for field in _DECISIVE_FIELDS:
        if field in found:
            return [found[field]]
    for field, dependents in _DEPENDENT_FIELDS.items():
        for dependent in dependents if field in found else ():
            found.pop(dependent, None)
    return [text for name, text in found.items() if name != "schedule" or len(found) == 1]
