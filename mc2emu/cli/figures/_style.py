"""What all figures share: files, fonts and ticks, and the look of a format or an algorithm."""

from __future__ import annotations

import colorsys
import math
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mc2emu._extras import require_extra
from mc2emu.algorithms import BUILTIN
from mc2emu.cli._columns import wrapped
from mc2emu.cli._flags import writable
from mc2emu.cli._output import visible
from mc2emu.files._atomic import write_atomically

if TYPE_CHECKING:
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

TIME = "predicted time (µs)"
SQNR = "measured SQNR of the median row (dB)"
INK = "0.25"

_SETTINGS: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "figure.titlesize": 10,
    "figure.labelsize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "0.9",
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 5.5,
    "pdf.fonttype": 42,  # TrueType; publishers refuse the default, Type 3
    "svg.hashsalt": "mc2emu",
    "text.parse_math": False,  # a $ in a user's name must not start a formula
}
# Without a date, the same figure is the same file.
_METADATA = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
# The default formats have Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = {
    "bfloat16": "#000000",
    "float16": "#666666",
    "float32": "#a0a0a0",
    "int8": "#0072b2",
    "fp8_e4m3": "#009e73",
    "hif8": "#cc79a7",
    "mxfp8_e4m3": "#e69f00",
    "mxfp4_e2m1": "#d55e00",
    "int4": "#56b4e9",
    "fp8_e5m2": "#117733",
    "mxfp8_e5m2": "#8c6d1f",
    "mxint8": "#332288",
    "nvfp4": "#882255",
    "token_int8": "#6a3d9a",
    "combine_int8": "#b15fd6",
}
_MARKERS = "so^DvPX<>ph*"


def target(name: str | None, flag: str = "--plot") -> Path | None:
    """Return a figure's path, having checked that it is writable and Matplotlib is installed."""
    if name is not None:
        require_extra("matplotlib", "plot", flag)
    return writable(name, flag, ".png", ".svg", ".pdf")


@contextmanager
def drawing(path: Path) -> Iterator[Figure]:
    """Yield a figure to draw on, and then write it to a file."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    kind = path.suffix[1:].lower()
    with rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a user's name may have letters the font lacks
        yield (figure := Figure(layout="constrained", dpi=150))
        metadata = _METADATA.get(kind)
        write_atomically(path, lambda file: figure.savefig(file, format=kind, metadata=metadata))


def caption(*lines: str, width: int = 100) -> str:
    """Join lines that may hold a user's names, and break those that are too long."""
    return "\n".join(part for line in lines for part in wrapped(visible(line), width))


def colour_of(format: str) -> str:
    """Return a format's colour, which depends on its name alone."""
    if format in _COLOURS:
        return _COLOURS[format]
    shade, hue = divmod(zlib.crc32(format.encode(errors="replace")), 360)
    channels = colorsys.hls_to_rgb(hue / 360, (0.3, 0.42, 0.54)[shade % 3], 0.7)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def markers_of(algorithms: Iterable[str]) -> dict[str, str]:
    """Give each algorithm a marker. A built-in one has the same in every figure."""
    used = sorted(set(algorithms))
    fixed = {name: x for name, x in zip(BUILTIN, _MARKERS, strict=False) if name in used}
    free = cycle(marker for marker in _MARKERS if marker not in fixed.values())
    return fixed | {name: next(free) for name in used if name not in fixed}


def key(label: str, **style: Any) -> Line2D:
    """Make an entry for a legend."""
    from matplotlib.lines import Line2D

    return Line2D([], [], label=caption(label, width=32), **{"color": INK, "ls": "", **style})


def number(value: float, _position: object = None) -> str:
    """Format a tick: in digits, with thousands separated, and never as a power."""
    return f"{value:,.10g}".replace("-", "\N{MINUS SIGN}")


def linear_ticks(axis: Axis) -> None:
    """Tick a linear axis."""
    axis.set_major_formatter(number)
    axis.grid(True)


def log_ticks(axis: Axis, at: Sequence[float] = ()) -> None:
    """Tick a logarithmic axis: at some of `at`, or else at round numbers."""
    from matplotlib.ticker import Locator, NullLocator

    class Ticks(Locator):
        """Chooses the ticks when the figure is drawn, as limits may change until then."""

        def __call__(self) -> list[float]:
            low, high = axis.get_view_interval()
            ticks = sorted(x for x in at or _round_numbers(low, high) if low <= x <= high)
            return _thinned(ticks, high / low, axis.get_tick_space(), axis is axis.axes.xaxis)

    axis.set_major_locator(Ticks())
    axis.set_minor_locator(NullLocator())
    linear_ticks(axis)


def _round_numbers(low: float, high: float) -> Sequence[float]:
    from matplotlib.ticker import MaxNLocator

    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in (1,), (1, 2, 5), (1, 1.5, 2, 3, 5, 7):
        inside = [x for power in decades for s in steps if low <= (x := s * 10.0**power) <= high]
        if len(inside) >= 3:
            return inside
    return list(MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high))


def _thinned(ticks: list[float], span: float, room: int, across: bool) -> list[float]:
    """Keep every n-th tick, so that no labels touch. A unit of `room` holds four digits."""

    def apart(low: float, high: float) -> bool:
        need = (len(number(low)) + len(number(high)) + 2) / 9 if across else 0.7
        return bool(high / low > span ** (need / max(room, 1)))

    choices = (ticks[::n] for n in range(1, len(ticks) + 1))
    return next((x for x in choices if all(apart(*pair) for pair in pairwise(x))), [])
