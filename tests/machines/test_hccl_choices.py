"""A machine chooses HCCL's algorithm, slices and order by size, ranks, mode and determinism."""

from dataclasses import replace

import numpy as np
import pytest

import mc2emu
from mc2emu import predict_collective, reference
from mc2emu.machines._files import parse_machine

from support import assert_same

K, M = 1 << 10, 1 << 20
AR, RS, AG = "all_reduce", "reduce_scatter", "all_gather"
A2, A2_AIV, A3, A3_AIV = "atlas-a2", "atlas-a2-aiv", "atlas-a3", "atlas-a3-aiv"
RINGS = "hierarchical:ranks_per_server=16:within=doublering:between="


@pytest.mark.parametrize(
    ("machine", "op", "ranks", "size", "up_to", "above"),
    [
        (A2, AR, 32, 512 * K - 64, "doubling", "hierarchical:between=nhr_oneshot"),
        (A2, AR, 32, 2 * M, "hierarchical:between=nhr_oneshot", "hierarchical:between=nhr"),
        (A2, AR, 24, 512 * K - 48, ":within=doubling:between=ring", "hierarchical:between=ring"),
        (A2, AR, 16, 16 * M - 32, "hierarchical:between=ring", "pipeline:ranks_per_server=8"),
        (
            A2,
            RS,
            32,
            512 * K - 64,
            "halvingdoubling:between=nhr:first=between",
            "l:between=nhr:first=between",
        ),
        (A2, AG, 16, 512 * K - 32, "between=ring:first=between", "pipeline:ranks_per_server=8"),
        (A2_AIV, AR, 32, 8 * 190 * K, "hierarchical:between=doubling", "hierarchical:between=nhr"),
        (A2_AIV, RS, 32, 8 * M, "between=halvingdoubling", "pipeline:ranks_per_server=8"),
        (A2_AIV, RS, 40, 5 * M, "hierarchical:between=ring", "pipeline:ranks_per_server=8"),
        (A3, AR, 8, 4 * M, "doubling", "doublering"),
        (A3, RS, 8, 4 * M, "fullmesh", "doublering"),
        (A3, AG, 8, 4 * M, "halvingdoubling", "doublering"),
        (A3, AR, 48, 16 * M - 16, "nhr", RINGS + "ring"),
        (A3, RS, 128, 16 * M, "halvingdoubling", RINGS + "nhr"),
        (A3, RS, 48, 12 * M, "halvingdoubling", RINGS + "ring"),
        (A3_AIV, AR, 32, 8 * M - 64, "fullmesh", "nhr"),
    ],
)
def test_the_algorithm_changes_at_hccls_sizes(machine, op, ranks, size, up_to, above):
    for elements, name in (size // 2, up_to), (size // 2 + ranks, above):
        shape = elements // ranks if op == AG else elements
        got = predict_collective(op, shape=shape, format="bf16", ranks=ranks, machine=machine)
        assert got.algorithm.endswith(name)
        assert (":" in got.algorithm) == ("=" in name)
        assert got.refusals == ()


def neighbours(*terms):
    pairs = [sum(terms[at + 1 : at + 2], terms[at]) for at in range(0, len(terms), 2)]
    return neighbours(*pairs) if pairs[1:] else pairs[0]


def halving(*terms):
    half = 1 << (len(terms) - 1).bit_length() - 1 if terms[1:] else 0
    folded = [sum(terms[at + half : at + half + 1], terms[at]) for at in range(half)]
    return halving(*folded) if half else terms[0]


def summed(op, machine, ranks, elements, **options):
    """Return the inputs, and the results on which the ranks and the reference agree."""
    x = list(np.random.default_rng(0).normal(size=(ranks, elements)).astype("f2"))
    run = lambda comm: getattr(comm, op)(x[comm.rank], **options)  # noqa: E731
    got = mc2emu.spawn(run, ranks, machine=machine)
    assert_same(got, getattr(reference, op)(x, machine=machine, **options))
    return x, got[-1] if op == AR else np.concatenate(got)


def test_a_deterministic_all_reduce_on_atlas_a2():
    for machine, ranks, elements in (A2, 8, 64 * K), (A2_AIV, 6, 100 * K):
        x, got = summed(AR, machine, ranks, elements, deterministic=True)
        assert_same(got, neighbours(*x))
    x, got = summed(AR, A2, 8, 128 * K, deterministic=True)
    first, last = ([each[at] for each in x] for at in (slice(16 * K), slice(112 * K, None)))
    assert_same(got[: 16 * K], halving(first[0] + first[1], *first[:1:-1]))
    assert_same(got[112 * K :], halving(*last[6:0:-1], last[7] + last[0]))
    x, got = summed(AR, A2, 8, 128 * K, deterministic="strict")
    assert_same(got, halving(*x))


@pytest.mark.parametrize(("machine", "options"), [(A2, {"deterministic": True}), (A3, {})])
def test_a_small_reduce_scatter_halves_from_its_owner_down(machine, options):
    x, got = summed(RS, machine, 6, 600, **options)
    for b, block in enumerate(np.split(np.arange(600), 6)):
        assert_same(got[block], halving(*(x[b - k][block] for k in range(6))))


def test_deterministic_sums_across_atlas_a2s_servers():
    machine = replace(parse_machine(A2), ranks_per_server=4)
    x, got = summed(RS, machine, 12, 12 * 128 * K, deterministic=True)
    assert_same(got, neighbours(*(neighbours(*x[at : at + 4]) for at in (0, 4, 8))))
    x, got = summed(AR, machine, 8, 300_000, deterministic=True)
    assert_same(got, halving(*x[:4]) + halving(*x[4:]))
    for op in AR, RS:
        fixed, usual = (summed(op, machine, 12, 1200, deterministic=x)[1] for x in (True, False))
        assert_same(fixed, usual)


@pytest.mark.parametrize(("elements", "each"), [(128 * K, 128 * K), (128 * K + 1, 32 * K)])
def test_atlas_a2s_rank_0_adds_a_small_all_reduce_and_larger_slices_are_pages(elements, each):
    x, got = summed(AR, A2, 5, elements)
    for owner, at in enumerate(range(0, elements, each)):
        own, *others = (x[(owner + k) % 5][at : at + each] for k in range(5))
        assert_same(got[at : at + each], sum(others, own))


@pytest.mark.parametrize("name", [A2, A2_AIV, A3, A3_AIV])
@pytest.mark.parametrize(("width", "servers"), [(4, 2), (3, 3), (4, 5)])
def test_ranks_and_the_reference_make_the_same_choices(name, width, servers):
    machine = replace(parse_machine(name), ranks_per_server=width, window_mib=0.25)
    for op, elements in (AR, 999), (AR, 300 * K), (RS, 60 * width * servers), (RS, 420 * K):
        x, got = summed(op, machine, width * servers, elements)
        assert np.allclose(got, np.sum(x, 0, np.float32), atol=0.05)
