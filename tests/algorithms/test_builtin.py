"""The built-in schedules and the two-level example against their closed forms."""

from collections import Counter

import pytest

from mc2emu.algorithms import BUILTIN, Send, SumTree
from mc2emu.algorithms._orders import FixedOrder

from support import GATHERING, example

SIZES = [*range(1, 10), 16, 33]


def leaves(tree):
    return [tree] if isinstance(tree, int) else [r for term in tree.terms for r in leaves(term)]


def walk(first, way, size):
    return [(first + way * step) % size for step in range(size)]


def sends(algorithm, op, rank, size):
    steps = algorithm.schedule(op, rank, size)
    return [[action for action in step if isinstance(action, Send)] for step in steps]


@pytest.mark.parametrize("size", SIZES)
def test_orders_of_the_sums(size):
    def orders(name, op):
        return [{p: leaves(t) for p, t in own.items()} for own in BUILTIN[name].check(op, size)]

    blocks = range(size)
    wanted = {
        "fullmesh": [{(b, 0): walk(b, 1, size)} for b in blocks],
        "switchwing": [{(b, 0): walk(b - 1, -1, size)} for b in blocks],
        "doublering": [
            {(b, 0): walk(b + 1, 1, size), (b, 1): walk(b - 1, -1, size)} for b in blocks
        ],
    }
    for name, owned in wanted.items():
        everything = {piece: order for own in owned for piece, order in own.items()}
        assert orders(name, "reduce_scatter") == owned
        assert orders(name, "all_reduce") == [everything] * size
        assert orders(name, "all_gather") == [{p: [p[0]] for p in everything}] * size
    assert orders("oneshot", "all_reduce") == [{(0, 0): walk(r, 1, size)} for r in blocks]


def test_only_a_ring_sends_partial_sums():
    ring = SumTree((SumTree((SumTree((1, 2), sent=True), 3), sent=True), 0))
    assert BUILTIN["doublering"].check("reduce_scatter", 4)[0][0, 0] == ring
    assert BUILTIN["switchwing"].check("reduce_scatter", 4)[0][0, 0] == SumTree((3, 2, 1, 0))


@pytest.mark.parametrize("size", SIZES[1:])
@pytest.mark.parametrize("op", ["reduce_scatter", "all_gather"])
def test_messages_and_links(op, size):
    for rank in range(size):
        others = walk(rank, 1, size)[1:]
        to = {
            name: [[send.to for send in step] for step in sends(BUILTIN[name], op, rank, size)]
            for name in GATHERING
        }
        assert to["fullmesh"] == [others]
        assert to["switchwing"] == [[peer] for peer in others]
        assert to["doublering"] == [[others[0], others[-1]]] * (size - 1)
        assert sends(BUILTIN["oneshot"], "all_reduce", rank, size) == [[Send(p, 0) for p in others]]


def test_the_npus_codes():
    codes = {name: (algorithm.comm_alg, algorithm.lanes) for name, algorithm in BUILTIN.items()}
    assert codes == {
        "fullmesh": (1, 1),
        "doublering": (2, 2),
        "switchwing": (3, 1),
        "oneshot": (None, 1),
        "halvingdoubling": (None, 1),
        **dict.fromkeys(["hierarchical", "ring", "nhr", "nhr_oneshot"], (None, 1)),
        **dict.fromkeys(["doubling", "pipeline"], (None, 1)),
    }


@pytest.mark.parametrize(
    ("size", "tree"),
    [
        (3, ((0, 2), 1)),
        (4, ((0, 2), (1, 3))),
        (5, (((0, 4), 2), (1, 3))),
        (6, (((0, 4), 2), ((1, 5), 3))),
        (7, (((0, 4), (2, 6)), ((1, 5), 3))),
        (8, (((0, 4), (2, 6)), ((1, 5), (3, 7)))),
    ],
)
def test_the_npus_halving_tree(size, tree):
    assert FixedOrder("halving").terms(size, 0) == (tree,)


@pytest.mark.parametrize(("size", "per_server"), [(1, 1), (6, 1), (6, 2), (6, 6), (8, 4), (32, 8)])
def test_the_two_level_example_sends_little_between_servers(size, per_server):
    algorithm = example("two_level")(per_server)
    assert sorted(leaves(algorithm.check("all_reduce", size)[0][0, 0])) == list(range(size))
    steps = sends(algorithm, "all_reduce", 0, size)
    crossing = Counter(send.to >= per_server for step in steps for send in step)
    servers = size // per_server
    assert (crossing[True], crossing[False]) == (2 * (servers - 1), 2 * (size - servers))
