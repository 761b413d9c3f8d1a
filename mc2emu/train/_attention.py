"""LaserAttention and its gradient: checks the vendor's limits, and converts its layouts."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from mc2emu._arguments import number_above, whole_number
from mc2emu.formats._convert import convert
from mc2emu.formats._dtypes import BFLOAT16, FLOAT32, Array, contiguous
from mc2emu.train._masks import check_mask
from mc2emu.train._passes import backward, forward
from mc2emu.train._schedule import AttentionSchedule
from mc2emu.train._schedulers import MOST_HEADS, attention_schedule, token_count
from mc2emu.train._tensors import INT32_MAX, check_shape, tensor, wide

_SCALE = 0.08838834764831843  # 1 / sqrt(128)
_VALUE_SIZE = 128
# The key's head size for each head size of the query. The key's extra channels are padding.
_KEY_SIZES = {128: 128, 192: 256}


@np.errstate(all="ignore")
def laser_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    atten_mask: ArrayLike | None = None,
    *,
    head_num: int = 0,
    input_layout: str = "BNSD",
    scale_value: float = _SCALE,
    keep_prob: float = 1.0,
    pre_tokens: int = INT32_MAX,
    next_tokens: int = 1,
    sparse_mode: int = 0,
    inner_precise: int = 1,
) -> tuple[Array, Array, Array]:
    """Return softmax_max and softmax_sum, float32 (B, N, S), and softmax(scale * q @ k.T) @ v.

    The tensors are bfloat16. In BNSD, query is (B, N, S, 128 or 192), key (B, G, Skv, 128 or 256)
    and value (B, G, Skv, 128); only 192 of 256 key channels are used. SBH takes only the larger
    sizes, as (S, B, heads * size). G divides N, and S and Skv are multiples of 256.

    `atten_mask` must be None or equal `causal_mask(S)`. With the mask, query i sees keys
    i - pre_tokens to i, and by default all up to i. `keep_prob`, `next_tokens` and `sparse_mode`
    have no effect, as on the NPU.

    Its other limits are the NPU's too. `head_num` is N, from 1 to 512, and head n reads key head
    n // (N / G). A mask needs S = Skv. `pre_tokens` is a multiple of 256 up to S, and at head size
    192 equals S. `scale_value` is above 0 and at most 1, and by default 1 / sqrt(128) at either
    head size. `inner_precise` is 1.
    """
    call = _AttentionCall(query, key, value, head_num, input_layout, scale_value, inner_precise)
    schedule = call.schedule(atten_mask, pre_tokens, gradient=False)
    peak, total, out = forward(schedule, call.scale, *call.operands())
    return peak.reshape(call.rows), total.reshape(call.rows), call.stored(out, call.heads)


@np.errstate(all="ignore")
def laser_attention_grad(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    out_grad: ArrayLike,
    softmax_max: ArrayLike,
    softmax_sum: ArrayLike,
    out: ArrayLike,
    atten_mask: ArrayLike | None = None,
    *,
    head_num: int = 0,
    input_layout: str = "BNSD",
    scale_value: float = _SCALE,
    keep_prob: float = 1.0,
    pre_tokens: int = INT32_MAX,
    next_tokens: int = 1,
    sparse_mode: int = 0,
    inner_precise: int = 1,
) -> tuple[Array, Array, Array]:
    """Return dq, dk and dv, given the arguments and results of `laser_attention`.

    Each is bfloat16 and shaped like its operand. The key's padding gets zeros.
    """
    call = _AttentionCall(query, key, value, head_num, input_layout, scale_value, inner_precise)
    schedule = call.schedule(atten_mask, pre_tokens, gradient=True)
    saved = (
        call.output(out_grad, "out_grad"),
        call.statistic(softmax_max, "softmax_max"),
        call.statistic(softmax_sum, "softmax_sum"),
        call.output(out, "out"),
    )
    dq, dk, dv = backward(schedule, call.scale, *call.operands(), *saved)
    dk = np.pad(dk, [(0, 0), (0, _KEY_SIZES[call.size] - call.size)])
    return call.stored(dq, call.heads), call.stored(dk, call.groups), call.stored(dv, call.groups)


class _AttentionCall:
    """Checks the arguments of both operators, and converts their layout to and from lines.

    A line is one token of one head: a row of a BNSD tensor flattened to 2-D.
    """

    def __init__(
        self,
        query: ArrayLike,
        key: ArrayLike,
        value: ArrayLike,
        head_num: int,
        layout: str,
        scale_value: float,
        inner_precise: int,
    ) -> None:
        if layout not in ("BNSD", "SBH"):
            raise ValueError(f"input_layout must be 'BNSD' or 'SBH', got {layout!r}")
        if inner_precise != 1:
            raise ValueError(f"inner_precise must be 1, the NPU's only mode, got {inner_precise!r}")
        self._sbh = layout == "SBH"
        self.scale = np.float32(number_above(scale_value, "scale_value", 0, most=1))
        self.heads = whole_number(head_num, "head_num", 1, MOST_HEADS)

        q = self._by_head(query, "query", None, self.heads, None, 192 if self._sbh else None)
        self.batch, _, self.seq, self.size = q.shape
        self.rows = q.shape[:3]
        if self.size not in _KEY_SIZES:
            raise ValueError(f"the head size of query must be 128 or 192, got {self.size}")
        k = self._by_head(key, "key", self.batch, None, None, _KEY_SIZES[self.size])
        _, self.groups, self.kv_seq, _ = k.shape
        v = self._by_head(value, "value", *k.shape[:3], _VALUE_SIZE)
        token_count(self.seq, "the sequence length of query")
        token_count(self.kv_seq, "the sequence length of key")
        if self.heads % self.groups:
            raise ValueError(f"key's heads must divide head_num, {self.heads}; got {self.groups}")
        self._operands = q, k[..., : self.size], v

    def schedule(
        self, mask: ArrayLike | None, pre_tokens: int, gradient: bool
    ) -> AttentionSchedule:
        """Return the schedule of one pass. Without a mask, `pre_tokens` is only checked."""
        reach = self.seq
        if pre_tokens != INT32_MAX:
            reach = token_count(pre_tokens, "pre_tokens", self.seq)
        if self.size == 192 and reach != self.seq:
            raise ValueError(f"pre_tokens must be S, {self.seq}, at head size 192; got {reach}")
        if mask is not None and self.kv_seq != self.seq:
            raise ValueError(f"atten_mask needs S = Skv, got {self.seq} and {self.kv_seq}")
        window = None if mask is None else reach
        schedule = attention_schedule(
            "backward" if gradient else "online" if window in (None, self.seq) else "row_group",
            seq=self.seq,
            kv_seq=self.kv_seq,
            heads=self.heads,
            kv_heads=self.groups,
            batch=self.batch,
            window=window,
        )
        if mask is not None:
            check_mask(mask, self.seq)
        return schedule

    def operands(self) -> tuple[Array, Array, Array]:
        """Return the lines of query, key and value."""
        q, k, v = (wide(x).reshape(-1, x.shape[3]) for x in self._operands)
        return q, k, v

    def output(self, x: ArrayLike, argument: str) -> Array:
        """Return the lines of a tensor that is shaped like the output."""
        return wide(self._by_head(x, argument, *self.rows, _VALUE_SIZE)).reshape(-1, _VALUE_SIZE)

    def statistic(self, x: ArrayLike, argument: str) -> Array:
        """Check softmax_max or softmax_sum, and return it flat, with one value per line."""
        x = tensor(x, argument, FLOAT32)
        check_shape(x, argument, "(B, N, S)", *self.rows)
        return wide(x).ravel()

    def stored(self, lines: Array, heads: int) -> Array:
        """Return lines as bfloat16, in the call's layout."""
        x = convert(lines, BFLOAT16).reshape(self.batch, heads, -1, lines.shape[1])
        if not self._sbh:
            return x
        return contiguous(x.transpose(2, 0, 1, 3)).reshape(x.shape[2], self.batch, -1)

    def _by_head(self, x: ArrayLike, argument: str, *shape: int | None) -> Array:
        """View a tensor as BNSD, and check that it then has `shape`."""
        x = tensor(x, argument, BFLOAT16)
        if not self._sbh:
            check_shape(x, argument, "(batch, heads, tokens, head size)", *shape)
            return x
        batch, heads, tokens, size = shape
        assert size, "SBH has one size for each tensor's heads"
        rule = f"(tokens, batch, heads * {size})"
        check_shape(x, argument, rule, tokens, batch, heads and heads * size)
        if x.shape[2] % size:
            raise ValueError(f"{argument} must be {rule}, got shape {x.shape}")
        return x.reshape(*x.shape[:2], -1, size).transpose(1, 2, 0, 3)
