"""A Communicator's methods for expert parallelism."""

from __future__ import annotations

from typing import Unpack

from numpy.typing import ArrayLike

from mc2emu.formats._dtypes import Array
from mc2emu.formats._tensor import Tensor
from mc2emu.moe._dispatch import Dispatched
from mc2emu.moe._grouped import GroupedResult
from mc2emu.moe._options import CombineOptions, DispatchOptions, GroupedOptions
from mc2emu.npu._rms_norm import EPSILON
from mc2emu.runtime._methods import operator


class ExpertMethods:
    """Each rank holds the same number of consecutive experts, in rank order."""

    @operator
    def moe_dispatch(
        self, x: Tensor, expert_ids: ArrayLike, experts: int, **options: Unpack[DispatchOptions]
    ) -> Dispatched:
        """Send each token to its experts, and return the rows that this rank's experts get.

        Args:
            x: (tokens, hidden). The number of tokens may differ by rank.
            expert_ids: (tokens, top_k), in range and distinct within a token.
            experts: How many routed experts all ranks have together.
            comm_format: Any format, or the NPU's "token_int8", "token_fp8_e4m3" or
                "token_fp8_e5m2", which have one scale for a row. `scale_rule` is for an MX one.
            smooth_scales: (shared_experts + experts, hidden), which multiply a token before it is
                quantized for that expert.
            scales: The scales of an `x` that is already quantized. They are sent with its rows.
            weights: (tokens, top_k), to be delivered with the rows.
            mask: (tokens,) or (tokens, top_k). Tokens or slots marked False are not sent.
            shared_experts, shared_ranks: The first ranks hold only shared experts, which get every
                token. With `spread_shared` a rank spreads its tokens over those ranks, as
                version 1 of the vendor's operator does.
            zero_experts, copy_experts: The numbers of extra expert ids, in this order after the
                routed ones, that return 0 and the token itself. They cause no traffic.
            server_ranks: The ranks in a server. This selects hierarchical routing, which sends a
                token to each server at most once.
            algorithm: As for all_to_all.
        """

    @operator
    def moe_combine(
        self,
        x: Array,
        expert_ids: ArrayLike,
        weights: ArrayLike | None,
        experts: int,
        **options: Unpack[CombineOptions],
    ) -> Array:
        """Return each row to its token, and there add weight * row in float32, slot by slot.

        It needs no earlier dispatch. `expert_ids`, the mask and the options that place the experts
        must be the same as for dispatch. A token with no active slot gets zeros.

        Args:
            x: The experts' results, in the order of dispatch's rows. Any further rows are not read.
            weights: (tokens, top_k), or None for ones. A shared expert's row has no weight.
            comm_format: Any that dispatch takes, or the NPU's "combine_int8".
            original: The tokens, for copy experts.
            shared_output: (tokens, hidden), added last.
            server_ranks: Each server first adds its own rows, and rounds them. `row_weights` then
                gives one weight for each row of `x`, in place of `weights`.
            counts: As dispatch returns them. They are checked against the ids.
            ordinals, sources: As dispatch returns them; either can describe another order of rows.
        """

    @operator
    def moe_combine_add_rms_norm(
        self,
        x: Array,
        expert_ids: ArrayLike,
        weights: ArrayLike | None,
        experts: int,
        residual: Array,
        gamma: Array,
        *,
        epsilon: float = EPSILON,
        **options: Unpack[CombineOptions],
    ) -> tuple[Array, Array, Array]:
        """Return y = moe_combine(...) + residual, y * r * gamma, and r.

        r is 1 / sqrt(mean(y^2) + epsilon). The sum is not rounded before the residual is added,
        nor y before its norm is taken.
        """

    @operator
    def alltoallv_gmm(
        self,
        x: Array,
        weights: Array,
        send_counts: ArrayLike,
        *,
        return_permuted: bool = False,
        **options: Unpack[GroupedOptions],
    ) -> GroupedResult:
        """Send rows to their experts and multiply them there, overlapping the two in turns.

        Args:
            x: (rows, k), sorted by expert. The result's rows are by local expert, then source rank.
            weights: (local experts, k, n), or with `transpose_b` (local experts, n, k).
            send_counts: How many rows go to each (rank, local expert).
            recv_counts: How many rows come from each. If given, they are checked.
            mm_a, mm_b: An independent matmul, such as a shared expert's, to overlap a transfer.
            experts_per_turn: By default the vendor's choice. It does not change the result.
            comm_format, scale_rule, algorithm: As for moe_dispatch.
            accumulate, comm_mode: As for matmul_all_reduce.
        """

    @operator
    def gmm_alltoallv(
        self, x: Array, weights: Array, send_counts: ArrayLike, **options: Unpack[GroupedOptions]
    ) -> GroupedResult:
        """Multiply each expert's rows and send the products back, overlapping the two in turns.

        `x` is ordered as alltoallv_gmm's result, and the result as its `x`. To undo that call, pass
        its `counts` as `send_counts`. The options are the same.
        """
