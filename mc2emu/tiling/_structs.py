"""The structures that the NPU's host code hands to an MC2 kernel and its communication server.

Fields are in the order of the C layout. Only the Mc2Msg controls an operator.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from mc2emu.tiling._field_set import U8, U16, U32, U64, FieldSet, Struct, c_field

_ALG_CONFIG = re.compile(r"(\w+)=level0:(\w+)(?:;level1:([\w-]+))?(?:;level2:[\w-]+)?")


@dataclass(frozen=True, kw_only=True)
class Mc2Msg(Struct):
    """The turns of a fused operator: `turn_num` in all, of which the last `tail_num` are tails.

    Counts are elements in one turn, and offsets are bytes from one turn to the next.

    Attributes:
        comm_alg: 1 is fullmesh, 2 doublering and 3 switchwing. 0 leaves it to `algorithm`, which
            Atlas A3 refuses in a gather or a scatter [NPU].
        debug_mode: 1 runs the cube only, and a sum is this rank's own product. 4 runs the
            communication only. The disabled engine's output counts as zeros.
        comm_type, data_type, reduce_op: HCCL's codes, which must be those of the call.
        has_comm_out: With 0, a rank's own block of the gathered rows is not written [NPU].

    A plan gives the other fields the vendor's values, but they have no effect here. Atlas A2 and A3
    only log or ignore `reuse_mode`, `step_size` and the three policies too [NPU]; the rest place
    buffers and handshakes there.

    `to_bytes` saturates `reuse_mode` and the notify counts, and raises if another does not fit.
    """

    prepare_position: int = c_field(U32)
    send_off: int = c_field(U64)
    recv_off: int = c_field(U64)
    tail_send_off: int = c_field(U64)
    tail_recv_off: int = c_field(U64)
    send_cnt: int = c_field(U64)
    recv_cnt: int = c_field(U64)
    tail_send_cnt: int = c_field(U64)
    tail_recv_cnt: int = c_field(U64)
    total_cnt: int = c_field(U64)
    turn_num: int = c_field(U32)
    tail_num: int = c_field(U32)
    stride: int = c_field(U32)
    workspace_off: int = c_field(U32)
    notify_off: int = c_field(U32)
    notify_begin_cnt: int = c_field(U16, saturates=True)
    notify_end_cnt: int = c_field(U16, saturates=True)
    use_buffer_type: int = c_field(U8)
    fun_id: int = c_field(U8)
    data_type: int = c_field(U8)
    group_num: int = c_field(U8)
    reuse_mode: int = c_field(U8, saturates=True)
    comm_type: int = c_field(U8)
    reduce_op: int = c_field(U8)
    comm_order: int = c_field(U8)
    wait_policy: int = c_field(U8)
    rsp_policy: int = c_field(U8)
    exit_policy: int = c_field(U8)
    comm_alg: int = c_field(U8)
    task_type: int = c_field(U8)
    debug_mode: int = c_field(U8)
    step_size: int = c_field(U8)
    send_arg_index: int = c_field(U8)
    recv_arg_index: int = c_field(U8)
    comm_out_arg_index: int = c_field(U8)
    has_comm_out: int = c_field(U8)
    reserve: int = c_field(U8)
    reserve2: int = c_field(U32)


@dataclass(frozen=True, kw_only=True)
class RCSTiling(Struct):
    """One rank's matmul, its cut into tiles, and its workspace.

    A plan reports the cut, the call and the machine in it, and the workspace's sizes by the
    vendor's formulas. It leaves these 0: rank_id, gather_index, workspace_addr4, need_ub_buffer,
    add_x3_ub_cnt, comm_work_space_size and dynamic_quant_temp_buff_size.
    """

    rank_dim: int = c_field(U32)
    rank_id: int = c_field(U32)
    commtype: int = c_field(U32)
    subtype: int = c_field(U32)
    tile_cnt: int = c_field(U32)
    tail_m: int = c_field(U32)
    tail_cnt: int = c_field(U32)
    bias_len: int = c_field(U32)
    is_add: int = c_field(U32)
    rank_m: int = c_field(U32)
    rank_n: int = c_field(U32)
    rank_k: int = c_field(U32)
    gather_index: int = c_field(U32)
    is_transpose_a: int = c_field(U32)
    is_transpose_b: int = c_field(U32)
    storage_gather: int = c_field(U32)
    nd2nz_work_len: int = c_field(U64)
    c_to_float_len: int = c_field(U64)
    gather_len: int = c_field(U64)
    workspace_addr4: int = c_field(U32)
    aic_core_num: int = c_field(U32)
    need_ub_buffer: int = c_field(U32)
    add_x3_ub_cnt: int = c_field(U32)
    comm_work_space_size: int = c_field(U32)
    is_input_comm_quant_scale: int = c_field(U32)
    data_type: int = c_field(U32)
    comm_int8_work_space: int = c_field(U32)
    dynamic_quant_temp_buff_size: int = c_field(U32)


@dataclass(frozen=True, kw_only=True)
class MC2ServerCfg(Struct):
    """The communication server's settings: version 2, and copies from the message."""

    version: int = c_field(U32, header_name="verseion")
    debug_mode: int = c_field(U8)
    send_arg_index: int = c_field(U8)
    recv_arg_index: int = c_field(U8)
    comm_out_arg_index: int = c_field(U8)
    reserved: int = c_field("8s")


@dataclass(frozen=True, kw_only=True)
class MC2HcommCfg(Struct):
    """One communicator's settings. A plan has the vendor's values, which have no effect here.

    It leaves `group_name` empty, and `alg_config` too if the NPU has no string for the algorithm.
    """

    skip_local_rank_copy: int = c_field(U8)
    skip_buffer_window_copy: int = c_field(U8)
    step_size: int = c_field(U8)
    reserved: int = c_field("13s")
    group_name: str = c_field("128s", "")
    alg_config: str = c_field("128s", "")
    op_type: int = c_field(U32)
    reduce_type: int = c_field(U32)
    src_data_type: int = c_field(U32)
    dst_data_type: int = c_field(U32)

    def parse_alg_config(self) -> tuple[str, str, str | None]:
        """Return the collective, its algorithm within a server, and that between servers if any.

        >>> MC2HcommCfg(alg_config="AllGather=level0:doublering").parse_alg_config()
        ('AllGather', 'doublering', None)
        """
        match = _ALG_CONFIG.fullmatch(self.alg_config)
        if not match:
            raise ValueError(
                f"alg_config must read Op=level0:name[;level1:name], got {self.alg_config!r}"
            )
        return match[1], match[2], match[3]


@dataclass(frozen=True, kw_only=True)
class TileL2Tiling(Struct):
    """How one turn's 128 x 256 blocks are grouped to fit the L2 cache; all 0 if they are not.

    The vendor's thresholds are for 192 MiB, and we scale them to the machine.
    """

    m_l2_tile_cnt: int = c_field(U32)
    n_l2_tile_cnt: int = c_field(U32)
    m_tile_blocks: int = c_field(U32)
    n_tile_blocks: int = c_field(U32)
    m_tail_blocks: int = c_field(U32)
    n_tail_blocks: int = c_field(U32)
    rank_tile_num: int = c_field(U32)
    calc_order: int = c_field(U32)
    enable_l2_tile: int = c_field(U32)


@dataclass(frozen=True, kw_only=True)
class TileInfo(Struct):
    """How many ways each block of the cores' last round is split, to occupy idle cores.

    The rule is ours. K is never split, and `is_hf32` is 0.
    """

    m_tail_cnt: int = c_field(U32)
    n_tail_cnt: int = c_field(U32)
    k_tail_cnt: int = c_field(U32)
    is_hf32: int = c_field(U32)


@dataclass(frozen=True, kw_only=True)
class MC2MatmulV3TilingData(FieldSet):
    """The Ascend 950 matmul's tiling. It omits the nested TCubeTiling, and so has no C layout.

    It has TileInfo's splits, with no rebalancing of edges, and `asw_window_len` from the cores.
    """

    m_tail_cnt: int = c_field(U32)
    n_tail_cnt: int = c_field(U32)
    k_tail_cnt: int = c_field(U32)
    m_base_tail_split_cnt: int = c_field(U32)
    n_base_tail_split_cnt: int = c_field(U32)
    m_tail_main: int = c_field(U32)
    n_tail_main: int = c_field(U32)
    is_hf32: int = c_field(U32)
    asw_window_len: int = c_field(U32)
