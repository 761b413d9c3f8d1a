"""The version. A change of any default bits or predicted times raises its second number."""

__version__ = "0.2.0"

STAMP = {"mc2emu_version": __version__}  # a part of every report and saved case
