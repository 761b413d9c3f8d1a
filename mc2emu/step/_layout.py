"""How a step's work is divided among the ranks, and what work that is."""

from __future__ import annotations

from typing import NamedTuple

from mc2emu._limits import RANKS
from mc2emu.calls._kernels import MOST_DECODED
from mc2emu.formats._layout import ceil_div, round_up
from mc2emu.machines._chips import A2, Chip
from mc2emu.step._model import Model

WEIGHTS = "bf16", "w8a8"
# How tokens reach their experts: every rank takes all of them, or each is sent to its own.
GATHER, DISPATCH, EXCHANGE = "all-gather", "dispatch", "all-to-all"
# The description of the groups that carry tokens, and so may take a format.
TOKENS = "tokens"
_MOST_TOKENS = 1 << 20


class Layout(NamedTuple):
    """One step of a server. Consecutive ranks share a tensor, and a set of experts."""

    tp: int = 1
    dp: int = 1
    ep: int = 1
    batch: int = 1  # the requests of one data-parallel rank
    tokens: int = 1  # the new ones of each request
    context: int = 0  # its cached ones
    weights: str = "bf16"
    sequence_parallel: bool = False
    fused: bool = False  # whether an MC2 operator takes the place of a matmul and its collective
    experts_by: str = GATHER

    @property
    def ranks(self) -> int:
        """The number of dies."""
        return self.tp * self.dp

    @property
    def decodes(self) -> bool:
        """Whether it is a decode step, in which every token has logits."""
        return self.tokens <= (MOST_DECODED if self.context else 1)

    @property
    def rows(self) -> int:
        """The tokens of a data-parallel rank, padded if its tensor-parallel ranks divide them."""
        divides = self.sequence_parallel or self.experts_by != GATHER
        return round_up(self.batch * self.tokens, self.tp if divides else 1)


def usual_route(layout: Layout, model: Model, chip: Chip | None) -> str:
    """Choose how tokens reach their experts, as vllm-ascend does."""
    if not model.mixture or layout.ep < max(layout.tp, 2):
        return GATHER
    most = 256 if chip is A2 else 512  # that a dispatch takes from a rank
    is_small = layout.decodes and ceil_div(layout.batch * layout.tokens, layout.tp) <= most
    if chip is A2:
        is_wide = layout.ep >= 16 and model.mixture.experts <= 24 * layout.ep
        return DISPATCH if is_small and is_wide else GATHER
    return DISPATCH if is_small else EXCHANGE


def check_layout(layout: Layout, model: Model) -> None:
    """Raise unless the decoder can divide a model in this way."""
    tp, ep, mixture = layout.tp, layout.ep, model.mixture
    if layout.ranks > RANKS:
        raise ValueError(f"--tp times --dp must be at most {RANKS}, got {layout.ranks}")
    if (tokens := layout.batch * layout.tokens) > _MOST_TOKENS:
        raise ValueError(f"--batch times --tokens must be at most {_MOST_TOKENS}, got {tokens}")
    if (cached := layout.batch * layout.context) > 256 * _MOST_TOKENS:
        most = 256 * _MOST_TOKENS
        raise ValueError(f"--batch times --context must be at most {most}, got {cached}")
    if ep > 1 and not mixture:
        raise ValueError(f"--ep must be 1, as {model.family} has no experts; got {ep}")
    if tp % ep and (ep % tp or layout.ranks % ep):
        raise ValueError(
            f"--ep must divide --tp, or be a multiple of it that divides --tp times --dp; got "
            f"--tp {tp} --dp {layout.dp} --ep {ep}"
        )
    divided = [("--tp", tp, model.heads, "attention heads")]
    if not model.latents and tp % model.kv_heads:  # or else several ranks hold the same one
        divided.append(("--tp", tp, model.kv_heads, "key-value heads"))
    if not all(model.sparse):
        divided.append(("--tp", tp, model.width, "columns of an MLP"))
    if mixture:
        divided.append(("--ep", ep, mixture.experts, "experts"))
        divided.append(("--tp over --ep", max(tp // ep, 1), mixture.width, "columns of an expert"))
        divided.append(("--tp", tp, mixture.shared_width, "columns of the shared experts"))
    for flag, parts, size, what in divided:
        if size % parts:
            raise ValueError(f"{flag} must divide the {size} {what}, got {parts}")
