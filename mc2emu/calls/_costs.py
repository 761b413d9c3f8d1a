"""What a job costs, described without any machine. The predictor prices these records."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from mc2emu.collectives._collective import Collective
from mc2emu.formats._format import Encoding
from mc2emu.formats._layout import element_size

# Vector instructions per element. To decode: widen and scale. To encode: magnitude, maximum, divide
# and narrow. For an RMS norm: add, square, sum, scale, and gamma, with the casts between them.
DECODE, ENCODE, NORM = 2, 4, 9


class Product(NamedTuple):
    """A matmul's k and n, and the element size in bytes of a, b and the output."""

    k: int
    n: int
    a: float
    b: float
    out: float
    transposed: bool  # whether b is (n, k)


def product_of(
    k: int, n: int, a: Encoding, b: Encoding, out: Encoding, transposed: bool
) -> Product:
    """Build a Product from the encodings of a matmul's tensors."""
    return Product(k, n, element_size(a), element_size(b), element_size(out), transposed)


class Cost:
    """A part of a job's work. Its measurements calibrate the constants that are `fitted_by` it."""

    fitted_by: ClassVar[str] = ""


@dataclass(frozen=True)
class Latency(Cost):
    """A wait as long as one of the machine's constants."""

    track: str
    name: str
    constant: str


class MixedLaunch(Latency):
    """What a matmul's launch takes longer if its kernel also runs on the vector cores."""

    fitted_by = "mixed"


LAUNCH = Latency("launch", "launch", "launch_us")
GROUPED_LAUNCH = Latency("launch", "launch", "grouped_launch_us")
MIXED_LAUNCH = MixedLaunch("launch", "launch", "mixed_launch_us")
COLLECTIVE_LAUNCH = Latency("launch", "launch", "collective_launch_us")
HANDSHAKE = Latency("links", "handshake", "turn_us")
COUNT_EXCHANGE = Latency("launch", "counts", "count_exchange_us")


def mixed_launch(product: Product, out_dtype: str) -> tuple[Cost, ...]:
    """Return the extra launch of a matmul whose weights or sums the vector cores dequantize.

    Fixpipe dequantizes sums to float16 by itself, but not to bfloat16.
    """
    mixed = product.b < 2 and (product.a >= 2 or out_dtype == "bfloat16")
    return (MIXED_LAUNCH,) if mixed else ()


@dataclass(frozen=True)
class Multiply(Cost):
    """Matmuls in sequence. Each has row ranges of some heights, which are tiled separately."""

    fitted_by = "matmul"
    product: Product
    heights: tuple[tuple[int, ...], ...]
    name: str = "multiply"


@dataclass(frozen=True)
class Relayout(Cost):
    """The copy of the weights that a kernel makes if their rows are not aligned."""

    product: Product


@dataclass(frozen=True)
class VectorPass(Cost):
    """A pass of the vector cores. Bytes and instructions are per element."""

    name: str
    memory_bytes: float
    instructions: float
    elements: int
    rows: int = 0  # if it takes them one by one
    routes: bool = False  # whether it also finds each row's destination
    track: str = "vector"


@dataclass(frozen=True)
class Standalone(Cost):
    """A collective that HCCL launches by itself, on tensors that ranks hold as `local`."""

    fitted_by = "collective"
    collective: Collective
    local: Encoding
    engine: str | None


@dataclass(frozen=True)
class InKernel(Cost):
    """A collective within a fused kernel, which may copy its tiles row by row."""

    fitted_by = "fused"
    collective: Collective
    local: Encoding
    by_rows: bool


@dataclass(frozen=True)
class Pushed(Cost):
    """An all-to-all whose rows the pass before it writes straight to their peers."""

    fitted_by = "routed"
    collective: Collective
    behind: VectorPass


@dataclass(frozen=True)
class Issue(Cost):
    """Issuing a collective's tasks, which other costs partly hide."""

    collective: Collective
    behind: tuple[Cost, ...]


@dataclass(frozen=True)
class GroupedMultiply(Cost):
    """Matmuls in one kernel, as (count, rows) pairs. Each group has a weight of its own."""

    fitted_by = "grouped"
    product: Product
    groups: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Attend(Cost):
    """A fused attention kernel."""

    fitted_by = "attention"
    sequences: tuple[tuple[int, int, int], ...]  # (count, q_len, kv_len)
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    size: float  # of an element, in bytes
    causal: bool
    backward: bool
    shares_cache: bool  # whether the value is a part of the key, as in MLA


@dataclass(frozen=True)
class VectorStream(Cost):
    """A kernel of the vector cores alone. The bytes and the instructions are its totals."""

    fitted_by = "vector"
    read: int
    written: int
    instructions: float
    rows: int  # that it divides among the cores; 0 if it takes its tensors as flat
    row_by_row: bool  # whether each row needs instructions of its own
