"""The tiers between a machine's servers, and its slow links."""

from __future__ import annotations

from dataclasses import dataclass

from mc2emu._arguments import check_bool, number_above, parse_int, whole_number

_MOST = 2**30


@dataclass(frozen=True)
class Tier:
    """Switches that join `size` units of the tier below, or for the first tier servers."""

    size: int | None = None  # None joins all
    # One rank's share of the way into it, and a step's latency. By default, those of the tier below
    # or, for the first tier, the machine's network_gb_per_s and network_step_us.
    gb_per_s: float | None = None
    step_us: float | None = None
    pooled: bool = True  # whether the ranks of a tier below pool their shares; a server's never do
    supernode: bool = False  # whether vector cores write across it, as they do within a server

    def __post_init__(self) -> None:
        if self.size is not None:
            size = whole_number(parse_int(self.size), "network.size", 1, _MOST)
            object.__setattr__(self, "size", size)
        if self.gb_per_s is not None:
            number_above(self.gb_per_s, "network.gb_per_s", 1e-9, 1e12)
        if self.step_us not in (None, 0):
            number_above(self.step_us, "network.step_us", 0, 1e12)
        check_bool(self.pooled, "network.pooled")
        check_bool(self.supernode, "network.supernode")


@dataclass(frozen=True)
class SlowLink:
    """All links of one die, or the link between two, at a share of their rate."""

    dies: tuple[int, ...] = ()
    share: float = 0

    def __post_init__(self) -> None:
        if not isinstance(self.dies, list | tuple) or len(self.dies) not in (1, 2):
            raise TypeError(f"slow.dies must be a list of one die or two, got {self.dies!r}")
        dies = tuple(whole_number(parse_int(x), "each of slow.dies", 0, _MOST) for x in self.dies)
        if len(set(dies)) < len(dies):
            raise ValueError(f"slow.dies must be two different dies, got {list(dies)}")
        object.__setattr__(self, "dies", dies)
        number_above(self.share, "slow.share", 1e-9, 1)


def check_tiers(tiers: tuple[Tier, ...]) -> None:
    """Raise unless tiers can be in this order."""
    if len(tiers) > 8:
        raise ValueError(f"network may have at most 8 tiers, got {len(tiers)}")
    if any(tier.size is None for tier in tiers[:-1]):
        raise ValueError("network.size may be left out only in the last tier")
    if any(tier.supernode for tier in tiers[1:]):
        raise ValueError("network.supernode may be true only in the first tier")
