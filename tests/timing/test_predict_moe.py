"""The time of the expert-parallel operators, against closed forms."""

import dataclasses

import numpy as np
import pytest

from mc2emu import predict_moe
from mc2emu.machines._network import Tier

from support import BARE

RANKS, TOKENS, HIDDEN = 4, 16, 1024
ROW_US = 2 * HIDDEN / 1e3  # a bfloat16 row on a link of 1 GB/s
TO_ALL = [np.tile(np.arange(RANKS), (TOKENS, 1))] * RANKS  # each rank has one expert
TO_RANK_0 = [np.zeros((TOKENS, 1), int)] * RANKS


def time_us(op, ids, options=(), **constants):
    machine = dataclasses.replace(BARE, **constants)
    layer = {"expert_ids": ids, "experts": RANKS, "hidden": HIDDEN, **dict(options)}
    return predict_moe(op, machine=machine, **layer).time_us


@pytest.mark.parametrize("op", ["moe_dispatch", "moe_combine"])
@pytest.mark.parametrize("ids", [TO_ALL, TO_RANK_0])
@pytest.mark.parametrize(("topology", "rows"), [("mesh", TOKENS), ("switch", 3 * TOKENS)])
def test_the_busiest_link_or_port_sets_the_time(op, ids, topology, rows):
    assert time_us(op, ids, topology=topology) == pytest.approx(rows * ROW_US)


@pytest.mark.parametrize(("op", "extra_us"), [("moe_dispatch", 5), ("moe_combine", 0)])
def test_only_a_dispatch_exchanges_counts(op, extra_us):
    assert time_us(op, TO_ALL, count_exchange_us=5) == pytest.approx(TOKENS * ROW_US + extra_us)


@pytest.mark.parametrize(
    ("servers", "penalty", "rows"), [(1, 0, TOKENS), (2, 0, 3 * TOKENS), (2, 1, 4.5 * TOKENS)]
)
def test_a_rank_reaches_a_whole_supernode_by_one_port(servers, penalty, rows):
    layout = {
        "topology": "switch",
        "ranks_per_server": 2,
        "network": (Tier(servers, supernode=True), Tier()),
    }
    us = time_us("moe_combine", TO_ALL, **layout, supernode_penalty=penalty)
    assert us == pytest.approx(rows * ROW_US)


@pytest.mark.parametrize(
    ("op", "format", "row_bytes"),
    [
        ("moe_dispatch", "token_int8", HIDDEN + 4),
        ("moe_dispatch", "mxfp4", HIDDEN // 2 + HIDDEN // 32),
        ("moe_combine", "combine_int8", HIDDEN + 2 * HIDDEN // 8),
    ],
)
def test_a_format_shortens_the_rows(op, format, row_bytes):
    assert time_us(op, TO_ALL, {"comm_format": format}) == pytest.approx(TOKENS * row_bytes / 1e3)


@pytest.mark.parametrize("route_us", [0.1, 2])
def test_routing_hides_the_transfer_or_is_hidden_by_it(route_us):
    costs = {"collective_launch_us": 7, "step_us": 3, "row_us": 0.05, "route_us": route_us}
    rows = TOKENS * RANKS
    wanted = 7 + 3 + max(rows * (0.05 + route_us), TOKENS * ROW_US) + rows * 0.05
    assert time_us("moe_dispatch", TO_ALL, **costs) == pytest.approx(wanted)


def test_the_hierarchy_sends_a_token_to_another_server_once():
    servers = {"ranks_per_server": 2, "network_gb_per_s": 0.1}
    flat = time_us("moe_dispatch", TO_ALL, {"algorithm": "fullmesh"}, **servers)
    relayed = time_us("moe_dispatch", TO_ALL, {"server_ranks": 2}, **servers)
    assert flat == pytest.approx(2 * TOKENS * 10 * ROW_US)
    # The relay then passes on its own tokens and those of the other server.
    assert relayed == pytest.approx(TOKENS * 10 * ROW_US + 2 * TOKENS * ROW_US)


@pytest.mark.parametrize("op", ["alltoallv_gmm", "gmm_alltoallv"])
def test_a_grouped_matmul_is_a_pipeline_of_two_stages(op):
    ids = [np.tile(np.arange(3 * RANKS), (32, 1))] * RANKS  # three turns of 128 rows
    options = {"experts": 3 * RANKS, "experts_per_turn": 1}
    link, cube = 32 * ROW_US, 128 * 256 * HIDDEN / 4096 / 1e3
    assert time_us(op, ids, options) == pytest.approx(3 * max(link, cube) + min(link, cube))
