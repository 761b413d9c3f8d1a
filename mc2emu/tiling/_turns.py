"""Writes the turns of a fused operator into an Mc2Msg, and reads them out of one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from mc2emu._limits import TURNS
from mc2emu.algorithms._contracts import Contract
from mc2emu.formats._format import Encoding, Format, element_dtype_name
from mc2emu.formats._layout import ceil_div, round_up
from mc2emu.tiling._structs import Mc2Msg

CUBE_ONLY, COMMUNICATION_ONLY = 1, 4  # the values of debug_mode that have an effect

# HCCL's codes. It has none for elements of fewer than 8 bits, which we count as one uint8 each.
_DATA_TYPES = {"int8": 0, "float16": 3, "float32": 4, "bfloat16": 11, "hifloat8": 14}
_DATA_TYPES |= {"float8_e4m3fn": 15, "float8_e5m2": 16}
_UINT8 = 7
# The largest code that the vendor's server defines, and what the codes mean.
_CODES = {
    "prepare_position": (1, "0 if the host prepares the turns, or 1 if the kernel does"),
    "use_buffer_type": (6, "a buffer type from 0 to 6"),
    "task_type": (6, "a task type from 0 to 6, usually 4"),
    "comm_order": (1, "0 if the communication comes first, or 1 if the matmul does"),
}


def data_type_of(encoding: Encoding) -> int:
    """Return HCCL's code for the elements of a format or dtype."""
    return _DATA_TYPES.get(element_dtype_name(encoding), _UINT8)


def element_bytes(encoding: Encoding) -> int:
    """Return the size of the type that data_type_of names."""
    return 1 if isinstance(encoding, Format) else encoding.itemsize


class MessageError(ValueError):
    """An Mc2Msg does not fit the call."""


class Cut(NamedTuple):
    """`tiles` main turns of `tile_m` rows, and then `tails` tail turns of `tail_m` rows."""

    tiles: int
    tile_m: int
    tails: int = 0
    tail_m: int = 0

    def padded_rows(self, ranks: int) -> int:
        """Count all rows, with each turn padded to a multiple of `ranks`."""
        return self.tiles * round_up(self.tile_m, ranks) + self.tails * round_up(self.tail_m, ranks)

    def __str__(self) -> str:
        tails = f" + {self.tails} x {self.tail_m}" if self.tails else ""
        return f"{self.tiles} x {self.tile_m}{tails} rows"


@dataclass(frozen=True)
class Problem:
    """The shapes that an Mc2Msg must match: a collective and one rank's (m, k) @ (k, n)."""

    contract: Contract
    sends_a: bool  # True: a is sent before the matmul; False: its product after
    ranks: int
    m: int
    k: int
    n: int
    elements: Encoding  # the element type of the message's counts
    lanes: int  # the algorithm's lanes; 2 for a double ring
    whole_rings: bool = False  # whether each turn is a whole double ring, as on Atlas A3

    @property
    def slices(self) -> int:
        """The number of row slices that each turn takes from: one per rank in reduce-scatter."""
        return self.ranks if self.contract.scatters else 1

    @property
    def slice_rows(self) -> int:
        """The rows in one slice, which the turns cover."""
        return self.m // self.slices

    @property
    def on_two_rings(self) -> bool:
        """Whether a message may count rows either per ring or in whole double rings."""
        return self.lanes == 2 and not self.contract.regathers

    @property
    def two_way(self) -> bool:
        """Whether the message counts per ring: each turn takes rows from the front and the back."""
        return self.on_two_rings and not self.whole_rings

    @property
    def rows(self) -> int:
        """The rows that the message's counts add up to."""
        return ceil_div(self.slice_rows, 2) if self.two_way else self.slice_rows

    @property
    def width(self) -> int:
        """The elements in a row that travels."""
        return self.k if self.sends_a else self.n

    @property
    def multiplied_rows(self) -> int:
        """The rows of a that a rank multiplies, those of other ranks included."""
        return self.m * round(self.contract.growth(self.ranks)) if self.sends_a else self.m

    def per_row(self) -> dict[str, int]:
        """Return what each row of a turn adds to the counts and offsets."""
        wide, size = self.width * self.ranks, self.width * element_bytes(self.elements)
        return {
            "send_cnt": wide if self.contract.scatters else self.width,
            "recv_cnt": self.width * max(round(self.contract.growth(self.ranks)), 1),
            "send_off": size,
            "recv_off": size,
        }

    @property
    def stride(self) -> int:
        """The distance in elements between consecutive ranks' rows."""
        return 0 if self.contract.regathers else self.slice_rows * self.width


def even_cut(problem: Problem, tile_m: int | None) -> Cut:
    """Cut the rows into equal tiles and a remainder.

    The cut affects the result's bits, so the default depends only on the number of rows.
    """
    rows = problem.rows
    tile_m = tile_m or round_up(ceil_div(rows, 8), 128)
    if tile_m >= rows or not problem.width:
        return Cut(1, rows)
    tiles, rest = divmod(rows, tile_m)
    if (turns := tiles + (rest > 0)) > TURNS:
        raise ValueError(
            f"tile_m {tile_m} makes {turns:,} turns, and the limit is {TURNS:,}; "
            f"use a tile_m of {ceil_div(rows, TURNS)} or more"
        )
    return Cut(tiles, tile_m, int(rest > 0), rest)


def turn_rows(problem: Problem, cut: Cut) -> list[tuple[range, ...]]:
    """List the rows of each turn, within a slice: one range, or one for each ring."""
    turns: list[tuple[range, ...]] = []
    start, end = 0, problem.slice_rows
    for height in [cut.tile_m] * cut.tiles + [cut.tail_m] * cut.tails:
        front = range(start, start + height)
        back = range(max(end - front.stop, problem.rows), end - start)
        turns.append((front, back) if problem.two_way else (front,))
        start = front.stop
    return turns


def write_msg(problem: Problem, cut: Cut, own_fields: Mapping[str, int]) -> Mc2Msg:
    """Build the message for a cut. Fields with no effect here get the vendor's values."""
    turns, total = cut.tiles + cut.tails, problem.m * problem.width
    fields = {"notify_begin_cnt": min(turns, 0xFFFF), "workspace_off": 16 << 20, **own_fields}
    for name, step in problem.per_row().items():
        fields.update({name: cut.tile_m * step, f"tail_{name}": cut.tail_m * step})
    return Mc2Msg(
        turn_num=turns,
        tail_num=cut.tails,
        total_cnt=total,
        stride=problem.stride,
        data_type=data_type_of(problem.elements),
        comm_type=problem.contract.hccl_code,
        comm_order=int(not problem.sends_a),
        reuse_mode=min(turns, 0xFF),
        notify_off=524288,
        notify_end_cnt=1,
        group_num=1,
        wait_policy=1,
        rsp_policy=1,
        task_type=4,
        **fields,
    )


def read_msg(problem: Problem, msg: Mc2Msg) -> tuple[Cut, bool]:
    """Return a message's cut, and whether it counts whole double rings.

    Raises MessageError if the message does not match the problem.
    """
    _expect(msg, "comm_type", problem.contract.hccl_code, f"for {problem.contract.name}")
    _check_codes(problem, msg)
    _expect(msg, "data_type", data_type_of(problem.elements), f"for {problem.elements}")
    _expect(msg, "total_cnt", problem.m * problem.width, f"for {problem.m} x {problem.width}")
    if not 0 <= msg.tail_num <= msg.turn_num:
        raise MessageError(
            f"msg.tail_num is {msg.tail_num}, expected 0 to turn_num, {msg.turn_num}"
        )
    # Stride 0 means packed, which the vendor writes for reduce-scatter whatever the turns.
    if msg.stride or (problem.sends_a and msg.turn_num > 1):
        _expect(msg, "stride", problem.stride, "between the rows of two ranks")
    if not problem.m * problem.width:
        return Cut(1, problem.rows), problem.whole_rings  # all counts are 0

    tiles, tails = msg.turn_num - msg.tail_num, msg.tail_num
    tile_m = _turn_height(problem, msg, "") if tiles else 0
    tail_m = _turn_height(problem, msg, "tail_") if tails else 0
    cut = Cut(tiles, tile_m, tails, tail_m)
    covered, other = tiles * tile_m + tails * tail_m, not problem.whole_rings
    if covered != problem.rows and covered == replace(problem, whole_rings=other).rows:
        problem = replace(problem, whole_rings=other)
    if covered != problem.rows:
        hint = " on each ring" if problem.two_way else ""
        if tile_m and (left := problem.rows - tails * tail_m) > 0 and left % tile_m == 0:
            hint += f"; these counts need turn_num {left // tile_m + tails}"
        raise MessageError(
            f"msg.turn_num {msg.turn_num} and tail_num {tails} cover {cut}, which is {covered}; "
            f"expected {problem.rows}{hint}"
        )
    if msg.turn_num > TURNS:
        raise MessageError(f"msg.turn_num is {msg.turn_num}, and the limit is {TURNS:,}")
    return cut, problem.whole_rings


def differences(problem: Problem, msg: Mc2Msg, ours: Mc2Msg) -> dict[str, tuple[int, int]]:
    """Give a message's value and the vendor's host's for each field in which they differ.

    `ours` is what write_msg makes of the same cut. Where the host miscomputes a field, or its
    versions disagree, either value passes.
    """
    host = replace(ours, comm_alg=0 if problem.contract.regathers else 1)
    also = {"prepare_position": 1, "has_comm_out": msg.prepare_position or host.has_comm_out}
    for prefix in "", "tail_":
        rows = getattr(ours, prefix + "recv_cnt") // max(problem.per_row()["recv_cnt"], 1)
        for name in _miscomputed_fields(problem, msg):
            width = problem.n if problem.sends_a else problem.k
            count = rows * width * (problem.ranks if problem.contract.scatters else 1)
            size = element_bytes(problem.elements) if name.endswith("off") else 1
            also[prefix + name] = count * size
    if problem.contract.scatters:
        also["stride"] = 0
    elif problem.two_way:
        also["comm_alg"] = 2
    return {
        name: (value, getattr(host, name))
        for name, value in vars(msg).items()
        if value not in (getattr(host, name), also.get(name))
    }


def _check_codes(problem: Problem, msg: Mc2Msg) -> None:
    """Refuse what the server does not define. A field that it ignores may hold anything."""
    try:
        replace(msg, stride=0).to_bytes()  # a plan may have a stride that the device cannot
    except ValueError as error:
        raise MessageError(str(error)) from None
    for name, (most, meaning) in _CODES.items():
        if getattr(msg, name) > most and (name != "comm_order" or problem.contract.reduces):
            raise MessageError(f"msg.{name} is {getattr(msg, name)}, expected {meaning}")
    reason = "as the fused operators only sum"
    if not problem.contract.reduces:
        reason = "as nothing is reduced; has_comm_out 0 is what skips a rank's own block"
    _expect(msg, "reduce_op", 0, reason)


def _turn_height(problem: Problem, msg: Mc2Msg, prefix: str) -> int:
    """Return the rows of a main or a tail turn, on which all its counts and offsets must agree."""
    steps = {prefix + name: step for name, step in problem.per_row().items()}
    for name in _miscomputed_fields(problem, msg):
        del steps[prefix + name]
    heights = [getattr(msg, n) // step for n, step in steps.items() if getattr(msg, n) % step == 0]
    heights = [height for height in heights if height > 0]
    if not heights:
        name, step = next(iter(steps.items()))
        raise MessageError(
            f"msg.{name} is {getattr(msg, name)}, expected {step} for each of its rows"
        )
    # Take the height that most fields imply, so that the error names the field that disagrees.
    # In a tie, prefer a height whose turns fit within the rows.
    main = not prefix
    count = msg.turn_num - msg.tail_num if main else msg.tail_num
    height: int = max(heights, key=lambda h: (heights.count(h), h * count <= problem.rows, h))
    for name, step in steps.items():
        _expect(msg, name, height * step, f"for a turn of {height} rows")
    return height


def _miscomputed_fields(problem: Problem, msg: Mc2Msg) -> tuple[str, ...]:
    """List the fields that the vendor's host code computes with the wrong row width."""
    if problem.contract.scatters:
        return "send_cnt", "send_off"
    if msg.debug_mode != COMMUNICATION_ONLY:
        return ()
    return ("recv_cnt", "recv_off") if problem.contract.regathers else ("send_cnt", "recv_off")


def _expect(msg: Mc2Msg, name: str, value: int, reason: str) -> None:
    if getattr(msg, name) != value:
        raise MessageError(f"msg.{name} is {getattr(msg, name)}, expected {value} {reason}")
