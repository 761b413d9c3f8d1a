"""Tokens and a router's choices, for the tests of expert parallelism."""

import numpy as np

from support import BF16, assert_same, payloads

# Two ranks, four experts, top-2. Expert e multiplies its rows by e + 1.
EXAMPLE_X = np.array([[(1, 2), (3, -4), (5, 6)], [(7, 8), (-9, 10), (11, 12)]], BF16)
EXAMPLE_IDS = np.array([[(0, 2), (3, 1), (2, 3)], [(1, 0), (2, 0), (0, 1)]], np.int32)
EXAMPLE_WEIGHTS = np.tile(np.float32([0.75, 0.25]), (3, 1))
EXAMPLE = {
    "rows": [
        [[1, 2], [7, 8], [-9, 10], [11, 12], [3, -4], [7, 8], [11, 12]],
        [[1, 2], [5, 6], [-9, 10], [3, -4], [5, 6]],
    ],
    "running counts": [[1, 4, 5, 7], [2, 3, 5, 5]],
    "ordinals": [[0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 2, 1]],
    "sources": [
        [[0, 0, 0], [1, 0, 1], [1, 1, 1], [1, 2, 0], [0, 1, 1], [1, 0, 0], [1, 2, 1]],
        [[0, 0, 1], [0, 2, 0], [1, 1, 0], [0, 1, 0], [0, 2, 1]],
    ],
    "weights": [[0.75, 0.25, 0.25, 0.75, 0.25, 0.75, 0.25], [0.25, 0.75, 0.75, 0.75, 0.25]],
    "combined": [[[1.5, 3], [10.5, -14], [16.25, 19.5]], [[12.25, 14], [-22.5, 25], [13.75, 15]]],
    "int8 rows": [
        [[64, 127], [111, 127], [-114, 127], [116, 127], [95, -127], [111, 127], [116, 127]],
        [[64, 127], [106, 127], [-114, 127], [95, -127], [106, 127]],
    ],
    "scale bits": [
        [0x3C810204, 0x3D810204, 0x3DA14285, 0x3DC18306, 0x3D010204, 0x3D810204, 0x3DC18306],
        [0x3C810204, 0x3D418306, 0x3DA14285, 0x3D010204, 0x3D418306],
    ],
}


def choices(tokens, among, top_k, seed=0):
    """Return each rank's expert ids and weights, for its number of tokens."""
    rng, among = np.random.default_rng(seed), np.array(among, np.int32)
    ids = [among[rng.random((n, len(among))).argsort()[:, :top_k]] for n in tokens]
    return ids, [rng.standard_normal(own.shape, np.float32) for own in ids]


def rows(counts, hidden, dtype="bfloat16", seed=0):
    """Return so many rows for each rank."""
    return [payloads(1, (n, hidden), dtype, seed + 100 * r)[0] for r, n in enumerate(counts)]


def results_for(dispatched, hidden, dtype="bfloat16"):
    """Make up what the experts make of the rows that they got."""
    return rows([own[2].sum() for own in dispatched], hidden, dtype, seed=7)


def call(world, op, *arguments, machine=None, **options):
    """Call a method on each rank. A list has one entry for each rank."""

    def rank_main(comm):
        def own(x):
            return x[comm.rank] if isinstance(x, list) else x

        return getattr(comm, op)(*map(own, arguments), **{k: own(x) for k, x in options.items()})

    return world.run(rank_main, machine=machine)


def assert_same_fields(got, wanted):
    """Compare each rank's array, or its tuple of arrays and Nones."""
    __tracebackhide__ = True
    for ours, theirs in zip(got, wanted, strict=True):
        if isinstance(theirs, tuple):
            assert [x is None for x in ours] == [x is None for x in theirs]
            ours, theirs = ([x for x in own if x is not None] for own in (ours, theirs))
        assert_same(ours, theirs)
