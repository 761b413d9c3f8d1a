"""Before any payload moves, the ranks check that all of them make the same, valid call.

Normally that costs one small record from each rank. Only after a mismatch do they exchange the
details, so that every rank raises the same error and the communicator stays usable.
"""

from __future__ import annotations

import hashlib
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

from mc2emu.collectives._collective import Collective
from mc2emu.formats._codec import fingerprints
from mc2emu.formats._format import distinct_name
from mc2emu.runtime._control import share_object, share_record
from mc2emu.runtime._errors import name_ranks
from mc2emu.runtime._links import Links

_RECORD = struct.Struct("<16sq?")
_REFUSAL = bytes(16)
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
    "hidden": ("bytes in a row",),
    "algorithm": ("gather_format",),
}


class Signature:
    """The fields of a call that must match on all ranks, named as error messages show them."""

    def __init__(self, fields: Mapping[str, object]) -> None:
        self.fields = fields = {name: str(value) for name, value in fields.items()}
        self.digest = hashlib.blake2b(repr(fields).encode(), digest_size=16).digest()


class _Refusal(NamedTuple):
    kind: type[Exception]
    message: str


@lru_cache(maxsize=64)
def signature_of(call: Collective) -> Signature:
    """Return the signature of a collective."""
    shape = "shape" if call.contract.reduces else "shape after axis 0"
    # A plain int8 array can be gathered too, so distinguish it from the format "int8".
    format = str(call.payload) if call.contract.reduces else distinct_name(call.payload)
    return Signature({shape: call.shape, **fields_of(call), "format": format})


def fields_of(call: Collective) -> dict[str, object]:
    """Return the signature fields of a collective, except its shape."""
    schedule = f"{call.algorithm.name} #{call.trace().fingerprint:08x}"
    own = {
        "schedule": schedule,
        "machine's order and rounding of a sum": call.chip_sum,
        "codec": fingerprints(*call.codecs),
    }
    return {"collective": call.op, **call.describe(), **own}


def agree(
    links: Links, signature: Signature, length: int = 0, flag: bool = False
) -> tuple[tuple[int, ...], bool]:
    """Raise unless all ranks have this signature.

    Return every rank's `length`, and whether any rank set `flag`.
    """
    records = share_record(links, _RECORD.pack(signature.digest, length, flag))
    digests, lengths, flags = zip(*map(_RECORD.unpack, records), strict=True)
    if len(set(digests)) == 1:
        return lengths, any(flags)
    answers = share_object(links, signature.fields)
    for refusal in answers:
        if isinstance(refusal, _Refusal):
            ranks = name_ranks(rank for rank, other in enumerate(answers) if other == refusal)
            raise refusal.kind(f"the call was refused on {ranks}: {refusal.message}")
    raise ValueError("the ranks disagree on " + "; and on ".join(_differences(answers)))


def refuse(links: Links, error: Exception) -> None:
    """Take part in the agreement as a rank whose arguments raised `error`."""
    records = share_record(links, _RECORD.pack(_REFUSAL, 0, False))
    if len(set(records)) > 1:
        kind = next((k for k in (TypeError, ValueError) if isinstance(error, k)), None)
        share_object(links, _Refusal(kind or RuntimeError, str(error) if kind else repr(error)))


@contextmanager
def refusing_together(links: Links) -> Iterator[None]:
    """If the block raises before the ranks have agreed, make the other ranks raise too."""
    lock, phases = links.lock_for_call(), links.phases
    try:
        yield
    except Exception as error:
        if links.phases == phases and not links.closed:
            refuse(links, error)
        raise
    finally:
        lock.release()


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
    if "collective" in found:
        return [found["collective"]]
    for field, dependents in _DEPENDENT_FIELDS.items():
        for dependent in dependents if field in found else ():
            found.pop(dependent, None)
    return [text for name, text in found.items() if name != "schedule" or len(found) == 1]
