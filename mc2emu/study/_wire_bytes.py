"""What a call sends, beside what it would send unquantized."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from mc2emu._operators import AnyCall
from mc2emu.formats._dtypes import BFLOAT16
from mc2emu.fused._call import Fused
from mc2emu.moe._call import Routed
from mc2emu.timing._traffic import bytes_sent


def bfloat16_bytes(call: AnyCall) -> int:
    """Count what all ranks would send if all of a call travelled in plain bfloat16."""
    if isinstance(call, Routed):
        calls = [replace(job.call, shape=(call.hidden,)) for job in call.jobs if job.call]
    else:
        calls = [job.call for job in call.jobs() if job.call] if isinstance(call, Fused) else [call]
    encodings: dict[str, Any] = dict.fromkeys(("payload", "partial", "gather", "out"), BFLOAT16)
    plain = (replace(each, **encodings, upper_partials=()) for each in calls)
    return sum(count * int(bytes_sent(call).sum()) for call, count in Counter(plain).items())
