"""Bugs of fused and expert-parallel kernels, planted with plain NumPy, are located and named."""

import re

import ml_dtypes
import numpy as np
import pytest

import mc2emu
from mc2emu import QuantizedTensor, reference
from mc2emu.testing import assert_matches

from support import BF16

W, T, K, N, TILE = 4, 56, 80, 96, 16  # three turns of 16 rows, and a tail of 8
AR, RS, AG = "matmul_all_reduce", "matmul_reduce_scatter", "all_gather_matmul"
MA, AM = "matmul_all_to_all", "all_to_all_matmul"
FUSED = [AR, RS, AG, MA, AM]
E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)


def operands(op, dtype="float16"):
    rng, a = np.random.default_rng(1), {RS: (W * T, K), AM: (W * T, K // W)}.get(op, (T, K))
    return [[rng.standard_normal(x).astype(dtype) for _ in range(W)] for x in (a, (K, N))]


@np.errstate(all="ignore")
def kernel(op, a, b, out="float16", scale=1):
    """It rounds unlike the emulator, as a real kernel may, so many last bits differ too."""
    a, b = ([x.astype("f") for x in each] for each in (a, b))
    if op == AG:
        results = [np.vstack(a) @ own for own in b]
    elif op == AM:
        results = [np.hstack([x[r * T : (r + 1) * T] for x in a]) @ b[r] for r in range(W)]
    elif op == MA:
        results = np.hsplit(np.vstack([x @ own for x, own in zip(a, b, strict=True)]), W)
    else:
        total = sum(x @ own for x, own in zip(a, b, strict=True))
        results = np.split(total, W) if op == RS else [total] * W
    return [(x * scale).astype(out) for x in results]


def assert_like(text, pattern):
    assert re.fullmatch(pattern, text), text


def complaint(dumps, op, inputs, **options):
    with pytest.raises(AssertionError) as caught:
        assert_matches(dumps, op, inputs, **options)
    lines = [line.split(": ", 1) for line in str(caught.value).splitlines()]
    return [
        " | ".join(text for label, text in lines if label.startswith(word))
        for word in ("where", "cause")
    ]


def diagnosis(dumps, op, a, b, **options):
    return complaint(dumps, op, list(zip(a, b, strict=True)), tile_m=TILE, **options)


def nz(x):
    return x.reshape(len(x), -1, 16).swapaxes(0, 1).reshape(x.shape)


def swap(y):
    y[:, 0:16], y[:, 32:48] = y[:, 32:48].copy(), y[:, 0:16].copy()


def put(rows, values, columns=slice(None)):
    def plant(y):
        y[:, rows, columns] = values(y) if callable(values) else values

    return plant


def uncleared(y):
    for first in 16, 32, 48:
        y[:, first : first + 16] += y[:, first - 16 : first][:, : T - first]


TURN_2, TAIL = slice(32, 48), slice(48, 56)


@pytest.mark.parametrize("op", FUSED)
@pytest.mark.parametrize(
    ("plant", "where", "why"),
    [
        (swap, "turns 0, 2, rows 0-15, 32-47", "turns swapped: the rows of turns 0 and 2"),
        (put(TURN_2, lambda y: y[:, 16:32]), "turn 2, rows 32-47", "a stale turn: .* in turn 2"),
        (put(TAIL, lambda y: y[:, 32:40]), r"turn 3 \(the tail\), rows 48-55", "stale.*the tail"),
        (put(TAIL, 0), "turn 3 .*rows 48-55", "missing tail: .*every element is 0"),
        (put(TAIL, np.nan), "turn 3 .*rows 48-55", "missing tail: .*every element is nan"),
        (put(TAIL, lambda y: y[:, 24:32]), "turn 3", "missing tail: .*24 rows earlier"),
        (put(TAIL, lambda y: 1 / y[:, :8]), "turn 3", "missing tail: only the tail is wrong"),
        (put(slice(None), 0, slice(-5, None)), "columns (91-95|19-23)", "missing tail"),
        (uncleared, "turns 1-3, rows 16-55", "accumulator not cleared: .* previous turn's"),
        (put(slice(None), lambda y: 2 * y), "turns 0-3", "accumulator not cleared: .*twice"),
    ],
    ids=lambda x: x if isinstance(x, str) and ":" in x else "",
)
def test_a_bug_in_the_turns_of_one_rank(op, plant, where, why):
    a, b = operands(op)
    dumps = kernel(op, a, b)
    plant(dumps[2].reshape(-1, T, dumps[2].shape[1]))
    place, cause = diagnosis({2: dumps[2]}, op, a, b)
    assert_like(place, f"rank 2, [^|]*{where}[^|]*")
    assert_like(cause, f"[^|]*{why}[^|]*; it explains rank 2")


@pytest.mark.parametrize("op", FUSED)
@pytest.mark.parametrize("stale", [False, True])
def test_a_ranks_rows_arrive_late(op, stale):
    a, b = operands(op)
    late = [x.copy() for x in a]
    blocks = late[1].reshape(-1, T, late[1].shape[1])
    blocks[:, TURN_2] = blocks[:, 16:32] if stale else 0
    place, cause = diagnosis({3: kernel(op, late, b)[3]}, op, a, b)
    rows = r"88-103 \(from rank 1\)" if op in (AG, MA) else "32-47"
    assert_like(place, rf"rank 3, turn 2, rows {rows}, columns 0-\d+")
    how = "stale" if stale else "missing"
    assert_like(cause, f"a rank's rows arrive late: the rows from rank 1 are {how}[^|]*")


def test_one_ranks_accumulator_is_never_cleared():
    a, b = operands(RS)
    never = [x.astype("f") for x in a]
    uncleared(never[2].reshape(W, T, K))
    cause = diagnosis({1: kernel(RS, never, b)[1]}, RS, a, b)[1]
    assert_like(cause, "an accumulator not cleared: rank 2's product starts [^|]* explains rank 1")


@pytest.mark.parametrize("op", [AR, AG, AM])
@pytest.mark.parametrize(
    ("bug", "why"),
    [
        (lambda k, a, b: k(a, list(map(nz, b))), "NZ read as ND: b is in NZ order"),
        (lambda k, a, b: k(a, b, "bfloat16"), "the result is written as bfloat16, but"),
        (lambda k, a, b: k([x.view(BF16) for x in a], b), "a is float16, but is read as bfloat16"),
        (lambda k, a, b: k(a, [np.vstack([x[:64], 0 * x[64:]]) for x in b]), "last 16 of the 80"),
    ],
)
def test_a_bug_in_reading_or_writing(op, bug, why):
    a, b = operands(op)
    dumps = [x.view("f2") for x in bug(lambda *given: kernel(op, *given), a, b)]
    assert_like(diagnosis(dumps, op, a, b)[1], f"[^|]*{why}[^|]*; it explains ranks 0-3")


def test_a_turn_is_left_in_nz_order():
    a, b = operands(RS)
    dumps = kernel(RS, a, b)
    dumps[0][TURN_2] = nz(dumps[0][TURN_2])
    place, cause = diagnosis({0: dumps[0]}, RS, a, b)
    assert place == "rank 0, turn 2, rows 32-47, columns 0-95"
    assert cause.startswith("NZ read as ND: each turn is in NZ order, but is read as ND, in turn 2")


def test_two_bugs_at_once():
    a, b = operands(AR)
    dumps = kernel(AR, a, b)
    swap(dumps[1][None])
    dumps[1][TAIL, 40:] = 0
    place, cause = diagnosis({1: dumps[1]}, AR, a, b)
    assert place.split(" | ") == [
        "rank 1, turns 0, 2, rows 0-15, 32-47, columns 0-95",
        "rank 1, turn 3 (the tail), rows 48-55, columns 40-95",
    ]
    assert sorted(re.findall(r"(?:^|\| )([^:]*):", cause)) == [
        "a wrong or missing tail",
        "turns swapped",
    ]


def test_noise_is_blamed_on_nothing():
    a, b = operands(AG)
    dumps = kernel(AG, a, b)
    dumps[0][3:150, 10:70] += np.random.default_rng(0).standard_normal((147, 60)).astype("f2") * 4
    place, cause = diagnosis({0: dumps[0]}, AG, a, b)
    assert "rows 3-149 (from ranks 0-2), columns 10-69" in place
    assert cause == "none of the usual faults explains it"


def test_eight_bit_operands_and_their_scales():
    a, b = operands(AR, E4M3)
    dumps = kernel(AR, [x.view(E5M2) for x in a], [x.view(E5M2) for x in b], BF16)
    assert (
        "each of a and b is float8_e4m3fn, but is read as float8_e5m2"
        in diagnosis(dumps, AR, a, b)[1]
    )

    rng = np.random.default_rng(0)
    a, b = ([(x * 30).astype("i1") for x in each] for each in operands(RS))
    columns, tokens = (rng.uniform(0.01, 0.1, n).astype("f") for n in (N, W * T))
    dumps = kernel(RS, a, b, BF16, scale=columns)
    cause = diagnosis(dumps, RS, a, b, dequant_scale=columns, pertoken_scale=[tokens] * W)[1]
    assert cause == "scales left out: pertoken_scale is not applied; it explains ranks 0-3"


def codes(q):
    return q.data.astype("f")


def test_the_scales_of_a_format_are_left_out():
    a, b = operands(AG)
    sent = [reference.quantize(x, "int8") for x in a]
    cause = diagnosis(kernel(AG, list(map(codes, sent)), b), AG, a, b, comm_format="int8")[1]
    assert cause == "scales left out: a is read without its scales; it explains ranks 0-3"

    a, b = operands(RS)
    sent = [
        reference.quantize(x.astype("f") @ own.astype("f"), "int8")
        for x, own in zip(a, b, strict=True)
    ]
    dumps = np.split(sum(map(codes, sent)).astype("f2"), W)
    cause = diagnosis(dumps, RS, a, b, comm_format="int8")[1]
    assert cause.startswith("scales left out: every rank's tensor is read without its scales")


def test_the_elements_of_a_sum_are_misread():
    inputs = [reference.quantize(x, "mxfp8_e5m2") for x in operands(AR)[0]]
    misread = [QuantizedTensor(q.data.view("u1") & 0xFE, q.scales, "mxfp8_e4m3") for q in inputs]
    inputs = [QuantizedTensor(q.data.view("u1"), q.scales, "mxfp8_e5m2") for q in misread]
    cause = complaint(reference.all_reduce(misread), "all_reduce", inputs)[1]
    assert "every rank's tensor is float8_e5m2, but is read as float8_e4m3fn" in cause


def test_the_second_result_is_checked_too():
    a, b = operands(AR, BF16)
    residual, gamma, op = np.ones((T, N), BF16), np.ones(N, BF16), "matmul_all_reduce_add_rms_norm"
    dumps = reference.matmul_all_reduce_add_rms_norm(a, b, residual, gamma, tile_m=TILE)
    assert_matches(dumps, op, a, b=b, residual=residual, gamma=gamma, tile_m=TILE)
    dumps[1][1][TAIL] = 0
    place, cause = diagnosis(dumps, op, a, b, residual=residual, gamma=gamma)
    assert place == "in norm, rank 1, turn 3 (the tail), rows 48-55, columns 0-95"
    assert cause.startswith("in norm, a wrong or missing tail")


def test_blocks_of_a_gather_change_places():
    inputs = operands(AR)[0]
    dump = np.vstack([inputs[r] for r in (0, 2, 1, 3)])
    place, cause = complaint({0: dump}, "all_gather", inputs)
    assert place == "rank 0, rows 56-167 (from ranks 1-2), columns 0-79"
    assert cause.startswith("ranks swapped: the rows of ranks 1 and 2")


def test_expert_parallel_kernels():
    rng = np.random.default_rng(0)
    x = [rng.standard_normal((24, 64)).astype(BF16) for _ in range(W)]
    ids = [rng.random((24, 8)).argsort(1)[:, :2] for _ in range(W)]
    got = [mc2emu.Dispatched(*own) for own in reference.moe_dispatch(x, ids, 8)]
    rows = [own.x.copy() for own in got]
    assert_matches(got, "moe_dispatch", list(zip(x, ids, strict=True)), experts=8)
    got[2].x[got[2].sources[:, 0] == 1] = 0
    place, cause = complaint(got, "moe_dispatch", x, expert_ids=ids, experts=8)
    assert re.match(r"in x, rank 2, rows .* \(from rank 1\), columns 0-63$", place)
    assert "arrive late: the rows from rank 1 are missing" in cause

    weights = [rng.uniform(0.1, 0.6, (24, 2)).astype("f") for _ in range(W)]
    options = {"expert_ids": ids, "weights": weights, "experts": 8}
    dumps = reference.moe_combine(rows, ids, [np.ones_like(own) for own in weights], 8)
    assert complaint(dumps, "moe_combine", rows, **options)[1] == (
        "scales left out: weights are not applied; it explains ranks 0-3"
    )
    dumps = reference.moe_combine([*rows[:3], 0 * rows[3]], ids, weights, 8)
    assert "the rows from rank 3 are missing" in complaint(dumps, "moe_combine", rows, **options)[1]


def on_arrival(terms, owner, rng, each_element=False):
    """Add the other ranks' terms to the owner's, in a random order."""
    others = np.delete(np.array(terms), owner, 0)
    total = terms[owner]
    for term in rng.permuted(others, axis=0) if each_element else rng.permutation(others):
        total = total + term
    return total


@pytest.mark.parametrize(("ranks", "dtype"), [(8, BF16), (5, "float16"), (4, "float32")])
def test_any_order_of_arrival_passes(ranks, dtype):
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal((2 * ranks, 128)).astype(dtype) for _ in range(ranks)]
    blocks = [[x[2 * r : 2 * r + 2] for x in inputs] for r in range(ranks)]
    dumps = [on_arrival(own, r, rng, each_element=True) for r, own in enumerate(blocks)]
    assert_matches(dumps, "reduce_scatter", inputs, machine="atlas-a2")
    for fixed in {}, {"machine": "atlas-a3"}, {"machine": "atlas-a2", "deterministic": True}:
        complaint({0: dumps[0]}, "reduce_scatter", inputs, **fixed)
    # The owner's term comes first, and each sum is rounded.
    last = [on_arrival(own[:r] + own[r + 1 :], 0, rng) + own[r] for r, own in enumerate(blocks)]
    complaint({2: last[2]}, "reduce_scatter", inputs, machine="atlas-a2")
    dumps[1][1, 64:128] = 0
    place, _ = complaint(dumps, "reduce_scatter", inputs, machine="atlas-a2")
    assert place == "rank 1, row 1, columns 64-127"


def test_an_all_reduce_has_owners_and_one_sum_for_all_ranks():
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal((256, 1024)).astype("f2") for _ in range(W)]
    slices = [[x[64 * r : 64 * r + 64] for x in inputs] for r in range(W)]
    first, second = (
        np.vstack([on_arrival(own, r, rng, True) for r, own in enumerate(slices)]) for _ in "12"
    )
    assert_matches([first] * W, "all_reduce", inputs, machine="atlas-a2")
    assert_matches({3: second}, "all_reduce", inputs, machine="atlas-a2")
    assert complaint([first] * 3 + [second], "all_reduce", inputs, machine="atlas-a2")[
        0
    ].startswith("rank 3,")
    # In AIV mode, each rank adds a small tensor onto its own.
    small = [x[:2] for x in inputs]
    dumps = [on_arrival(small, r, rng) for r in range(W)]
    assert_matches(dumps, "all_reduce", small, machine="atlas-a3-aiv")
    complaint(dumps, "all_reduce", small, machine="atlas-a2")


@pytest.mark.parametrize("op", [AR, RS, "matmul_all_reduce_add_rms_norm"])
def test_a_fused_sum_passes_in_any_order_of_arrival(op):
    (a, b), rng = operands(op), np.random.default_rng(0)
    products = [reference.matmul_all_reduce([x], [own])[0] for x, own in zip(a, b, strict=True)]
    dumps, more = [on_arrival(products, 0, rng, True)] * W, {}
    if op == RS:
        dumps = [on_arrival([np.split(x, W)[r] for x in products], r, rng, True) for r in range(W)]
    elif op != AR:
        more = {"residual": a[0] @ b[1], "gamma": np.ones(N, "f2")}
        y = (dumps[0] + more["residual"]).astype("f")
        dumps = [(y.astype("f2"), (y / np.sqrt((y * y).mean(1, keepdims=True))).astype("f2"))] * W
    assert_matches(dumps, op, a, b=b, tile_m=TILE, machine="atlas-a2", **more)
    if op == RS:
        once = np.split(sum(x.astype("f") for x in products).astype("f2"), W)
        cause = diagnosis(once, op, a, b, machine="atlas-a2")[1]
        assert cause.startswith("another rounding: partial sums are kept in float32")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda y, a, b: assert_matches(y, AR, a), "needs b, in each rank's entry"),
        (lambda y, a, b: assert_matches(y, AR, [a, b]), r"4 dumps for 2 inputs; .* zip\(a, b\)"),
        (lambda y, a, b: assert_matches(y, AR, a, b=b[1:]), "a tensor for each of 4 ranks"),
        (lambda y, a, b: assert_matches(y, AR, a, b=b, tile_n=3), "has no option 'tile_n'"),
        (lambda y, a, b: assert_matches([(y[0], y[0])] * W, AR, a, b=b), "its results are y$"),
        (
            lambda y, a, b: assert_matches({1: y[1][1:]}, AR, a, b=b),
            "10,560 bytes, .* 10,752 bytes",
        ),
        (lambda y, a, b: assert_matches({1: None}, AR, a, b=b), "nothing to compare"),
    ],
)
def test_bad_arguments(call, message):
    a, b = operands(AR)
    with pytest.raises((ValueError, TypeError), match=message):
        call(kernel(AR, a, b), a, b)


def test_has_comm_out_0_leaves_the_own_block_unwritten():
    a, b = operands(AG)
    msg = mc2emu.plan(AG, m=T, k=K, n=N, ranks=W, dtype="float16", tile_m=TILE).msg
    options = {"msg": msg, "return_gathered": True}
    results = mc2emu.spawn(lambda c: c.all_gather_matmul(a[c.rank], b[c.rank], **options), W)
    for rank, (y, gathered) in enumerate(results):
        assert np.array_equal(gathered, np.vstack([x * (r != rank) for r, x in enumerate(a)]))
        assert np.array_equal(y, reference.all_gather_matmul(a, b)[rank])
        gathered[rank * T : (rank + 1) * T] = 7
    assert_matches(results, AG, a, b=b, **options)
    results[0][1][T] = 7
    assert complaint(results, AG, a, b=b, **options)[0].startswith(
        "in gathered, rank 0, turn 0, row 56"
    )
