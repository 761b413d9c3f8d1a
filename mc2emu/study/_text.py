"""Wording that reports share."""


def counted(count: int, noun: str) -> str:
    """Return "1 rank" or "8 ranks"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def as_share(share: float) -> str:
    """Write a share above 0 as a percentage that does not round to 0."""
    return f"{share:.0%}" if share >= 0.01 else "under 1%"
