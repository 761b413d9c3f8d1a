"""The errors that a rank raises when a peer fails or stalls."""

from collections.abc import Iterable


class RankTimeoutError(TimeoutError):
    """A rank waited for others for the whole timeout without progress."""


class RankExitError(RuntimeError):
    """A rank that this one needs has exited, failed or closed its communicator."""


def name_ranks(ranks: Iterable[int]) -> str:
    """Format a set of ranks, such as "rank 3" or "ranks 0-2, 5"."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    text = ", ".join(f"{r[0]}-{r[-1]}" if len(r) > 2 else ", ".join(map(str, r)) for r in runs)
    return f"ranks {text}" if len(ordered) > 1 else f"rank {text}"
