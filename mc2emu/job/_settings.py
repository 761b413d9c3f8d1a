"""The settings that `mc2emu exec` passes to its command's processes, in the environment."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from _mc2emu_torch import STAND_IN

NPUS = "MC2EMU_NPUS"
# By default a sum of fewer elements stays plain: a loss and a count must not share a scale.
FEWEST_QUANTIZED = 128
# The files that ranks leave: once they have made a process group, and once a sum took the format.
JOINED, QUANTIZED = "joined", "quantized"
# The kinds of call that can take the format.
CALL_KINDS = SUMS, FUSED_CALLS, ALL_TO_ALLS, COMBINES = "sums", "fused", "all_to_all", "combine"
_VARIABLE = "MC2EMU_JOB"


class JobSettings(NamedTuple):
    """How floating-point tensors are sent, how the device runs, and where its work is logged."""

    # Each of the first three is a name, or file.py:name with an absolute path.
    format: str | None = None
    gather_format: str | None = None
    algorithm: str | None = None
    plain_below: int | None = None  # in bytes
    apply_to: tuple[str, ...] = (SUMS,)
    groups: tuple[str, ...] = ()  # patterns for descriptions, or lists of ranks; by default all
    ignores_races: bool = False
    ignores_refusals: bool = False  # the ledger still has them
    host_launch_us: float = 0.0
    range: str | None = None  # the name of the record_function that the ledger is limited to
    dry_ranks: int = 0  # in a dry run, how many ranks the process stands for
    skew: float = 0.0  # of a dry run's routers
    expert_ranks: int = 0  # that divide their experts, if not all do
    drifts: bool = False  # whether a dry run has its machine's gap_us and wait_us
    # An `exec` within another adds its own folders to these.
    ledgers: tuple[str, ...] = ()
    watchers: tuple[str, ...] = ()  # for JOINED and QUANTIZED

    @staticmethod
    def from_environment() -> JobSettings:
        """Read the settings that this process was started with."""
        fields = json.loads(os.environ.get(_VARIABLE) or "{}").items()
        own: dict[str, Any] = {name: tuple(x) if isinstance(x, list) else x for name, x in fields}
        return JobSettings(**own)

    def variables(self) -> dict[str, str]:
        """Return the environment variables that pass these settings to a child process."""
        return {_VARIABLE: json.dumps(self._asdict())}

    @property
    def has_format(self) -> bool:
        """Whether sums are to be sent in a format."""
        return bool(self.format or self.gather_format)

    @property
    def sees_every_call(self) -> bool:
        """Whether our process group also replaces Gloo, so that the settings apply to it."""
        return bool(self.has_format or self.algorithm or self.ledgers)

    def changes(self, kind: str | None, ranks: Sequence[int], description: str) -> bool:
        """Tell whether a group's calls of a kind take the format. A group of one sends nothing."""
        if not (self.has_format and kind in self.apply_to and len(ranks) > 1):
            return False
        names = description.lower(), ",".join(map(str, ranks))
        return any(fnmatchcase(x, own.lower()) for x in names for own in self.groups or ["*"])

    def stays_plain(self, elements: int, size: int) -> bool:
        """Tell whether a tensor of this many elements and bytes is too small for the format."""
        return elements < FEWEST_QUANTIZED if self.plain_below is None else size < self.plain_below

    def mark(self, name: str) -> None:
        """Tell each waiting `exec` that something has happened."""
        for folder in self.watchers:
            with suppress(OSError):  # it is on another host, or has ended
                Path(folder, name).touch()


def device_variables() -> dict[str, str]:
    """Return the environment variables with which a job's `import torch` makes the device."""

    def prepended(folder: Path, variable: str) -> str:
        return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))

    return {
        "PYTHONPATH": prepended(STAND_IN, "PYTHONPATH"),
        # `python` and `torchrun` must be this environment's, even if it is not activated.
        "PATH": prepended(Path(sys.executable).parent, "PATH"),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "1",
        # Frameworks need this to be set, and look there for a compiler that they do not find.
        "ASCEND_HOME_PATH": os.environ.get("ASCEND_HOME_PATH") or str(STAND_IN),
    }
