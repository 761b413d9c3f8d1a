"""MSCCL files as algorithms."""

import json
import re

import numpy as np
import pytest

import mc2emu
from mc2emu import reference
from mc2emu.algorithms import ScheduleError, Send
from mc2emu.algorithms._builtin import parse_algorithm

from support import MC2EMU, TORCHRUN, assert_same, bound, payloads, run

STEP = (
    '<step s="{}" type="{}" srcbuf="{}" srcoff="{}" dstbuf="{}" dstoff="{}" cnt="{}" depid="{}" '
    'deps="{}" hasdep="0"/>'
)


def step(kind, src, dst=None, count=1, after=(-1, -1)):
    return kind, *src, *(dst or src), count, *after


def xml(collective, ranks, chunks, threads, in_place=1):
    """Write a file. `threads(rank)` gives each thread block as (send, recv, steps)."""
    lines = [
        f'<algo coll="{collective}" ngpus="{ranks}" nchunksperloop="{chunks}" inplace="{in_place}">'
    ]
    for rank in range(ranks):
        lines.append(f'<gpu id="{rank}" s_chunks="4">')
        for number, (send, recv, steps) in enumerate(threads(rank)):
            lines.append(f'<tb id="{number}" send="{send}" recv="{recv}" chan="0">')
            lines += [*(STEP.format(index, *own) for index, own in enumerate(steps)), "</tb>"]
        lines.append("</gpu>")
    return "\n".join([*lines, "</algo>"])


def ring(rank):
    """Chunk c starts on rank c. Every rank sends before it receives, so sends must be buffered."""
    kinds = enumerate(["s", "rrs", "rrcs", "rcs", "r"])
    return [((rank + 1) % 3, (rank - 1) % 3, [step(x, ("i", (rank - i) % 3)) for i, x in kinds])]


def pairs(rank):
    """Two chunks for each owner land in scratch. It adds those first, and its own to their sum."""
    peers = [(rank + 1) % 3, (rank + 2) % 3]
    links = [
        (peer, peer, [step("s", ("i", 2 * peer), count=2), step("r", ("s", 2 * i), count=2)])
        for i, peer in enumerate(peers)
    ]
    sums = [
        step("nop", ("i", -1), count=0, after=(0, 1)),
        step("re", ("s", 2), ("s", 0), 2, after=(1, 1)),
        step("cpy", ("i", 2 * rank), ("o", 0), 2),
        step("re", ("s", 0), ("o", 0), 2),
    ]
    return [*links, (-1, -1, sums)]


def gathering(rank):
    kinds = [
        step("s", ("i", 0)),
        step("rcs", ("o", (rank - 1) % 3)),
        step("r", ("o", (rank - 2) % 3)),
    ]
    return [((rank + 1) % 3, (rank - 1) % 3, kinds)]


def relayed(rank):
    """An all-to-all on a ring: the block for the rank before passes through the rank after."""
    after, before = (rank + 1) % 3, (rank - 1) % 3
    steps = [
        step("cpy", ("i", rank), ("o", rank)),
        step("s", ("i", after)),
        step("s", ("i", before)),
    ]
    steps += [step("r", ("o", before)), step("rcs", ("s", 0)), step("r", ("o", after))]
    return [(after, before, steps)]


def swap(rank):
    return [(1 - rank, 1 - rank, [step("s", ("i", 0)), step("rrc", ("i", 0))])]


RING, PAIRS = xml("allreduce", 3, 3, ring), xml("reduce_scatter", 3, 6, pairs, in_place=0)


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (path := tmp_path / "Mine.xml").write_text(text, encoding)
        return path

    return save


def on_ranks(op, inputs, **options):
    def job(comm):
        return getattr(comm, op)(inputs[comm.rank], **options), comm.stats.bytes_sent

    got, sent = zip(*mc2emu.spawn(job, len(inputs)), strict=True)
    assert_same(list(got), getattr(reference, op)(inputs, **options))
    return got, sent


@pytest.mark.parametrize(
    ("text", "op", "ranks", "thirds", "steps"),
    [
        (RING, "all_reduce", 3, 4, 4),
        (PAIRS, "reduce_scatter", 3, 2, 1),
        (xml("allgather", 3, 3, gathering), "all_gather", 3, 6, 2),
        (xml("alltoall", 3, 3, relayed, in_place=0), "all_to_all", 3, 3, 2),
        (xml("allreduce", 2, 1, swap), "all_reduce", 2, 3, 1),
    ],
    ids=["ring", "pairs", "gather", "relay", "swap"],
)
def test_a_file_runs_in_any_format_with_its_bytes_and_overlap(
    saved, text, op, ranks, thirds, steps
):
    path = saved(text)
    on_ranks(op, payloads(ranks, (7, 100), "mxfp4"), algorithm=path)
    _, sent = on_ranks(op, payloads(ranks, (6, 100), "float32"), algorithm=str(path))
    predicted = mc2emu.predict_collective(
        op, shape=(6, 100), format="float32", ranks=ranks, algorithm=path
    )
    assert sent == predicted.bytes_sent == (800 * thirds,) * ranks
    schedule = parse_algorithm(path).schedule(op, 0, ranks)
    assert sum(any(isinstance(x, Send) for x in own) for own in schedule) == steps


def test_sums_have_the_files_order(saved):
    x = np.random.default_rng(0).standard_normal((3, 3, 200)).astype(np.float16)
    by_owner = [[x[(b + i) % 3, b] for i in range(3)] for b in range(3)]
    got, _ = on_ranks("all_reduce", list(x), algorithm=saved(RING))
    assert_same(got[1], np.array([(a + b) + c for a, b, c in by_owner]))
    got, _ = on_ranks("reduce_scatter", list(x), algorithm=saved(PAIRS))
    assert_same(np.concatenate(got), np.array([a + (b + c) for a, b, c in by_owner]))


def test_only_a_file_with_an_all_gather_takes_its_format(saved):
    assert parse_algorithm(saved(RING)).gathers
    assert not parse_algorithm(saved(xml("allreduce", 2, 1, swap))).gathers


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(saved, encoding):
    wanted = parse_algorithm(saved(RING)).check("all_reduce", 3)
    text = f"<!-- mine -->\n{RING}".replace("\n", "\r\n").replace('"', "'")
    assert parse_algorithm(saved(text, encoding)).check("all_reduce", 3) == wanted


def test_an_edited_file_is_read_again(saved):
    bound("all_reduce", 3, (6,), "float32", algorithm=saved(RING)).agreed()
    with pytest.raises(ScheduleError, match="on 3 ranks: the file is written for 2 ranks"):
        bound(
            "all_reduce", 3, (6,), "float32", algorithm=saved(xml("allreduce", 2, 1, swap))
        ).agreed()


def two_sums(rank):
    """Rank 0 adds its term to rank 1's, sends that, and then sends the term by itself."""
    steps = [step("rrs", ("i", 0)), step("s", ("i", 0))]
    return [[(2, 1, steps)], [(0, -1, [step("s", ("i", 0))])], []][rank]


BOMB = '<!DOCTYPE a [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;&a;">]>\n'
BROKEN = {
    "no DOCTYPE": BOMB + RING,
    "not well-formed XML: .*line": RING[:-20],
    "<system> is out of place": "<system/>",
    "line 1: coll must be one of": RING.replace("allreduce", "custom"),
    "ngpus must be": RING.replace('ngpus="3"', 'ngpus="99999999"'),
    "multiple of 3, got 7": PAIRS.replace('loop="6"', 'loop="7"'),
    "line 4: <step> lacks the attribute cnt": RING.replace(' cnt="1"', "", 1),
    "line 5: type must be one of": RING.replace("rrs", "xor"),
    "line 4: src ends at chunk 4, but buffer i has 3": RING.replace('cnt="1"', 'cnt="4"', 1),
    "needs another rank as its thread block's send": RING.replace('send="1"', 'send="-1"'),
    "two thread blocks with id 0": PAIRS.replace('tb id="1"', 'tb id="0"'),
    "two thread blocks have send=1 and chan=0": PAIRS.replace('send="2"', 'send="1"', 1),
    "s must count": RING.replace('s="1" type', 's="7" type'),
    "cnt is 1, but the sender's is 2": RING.replace('cnt="1"', 'cnt="2"', 1),
    "deadlock: 3 thread blocks .* line 4, 13, 22": RING.replace('type="s"', 'type="r"'),
    "deadlock: 3 thread blocks .* line 12, ": PAIRS.replace('depid="0"', 'depid="9"'),
    "no step receives": RING.replace('type="r"', 'type="nop"'),
    "races with line .* for s": PAIRS.replace('depid="1"', 'depid="-1"'),
    r"o\[0\] is read before": PAIRS.replace("cpy", "nop"),
    "adds block . lane 0 to block": RING.replace('srcoff="0"', 'srcoff="1"', 1),
    "more terms": RING.replace('"rcs"', '"rrcs"'),
    "only 1 of 2 terms in o": xml("allreduce", 2, 1, lambda _: []),
    r"ends with block 0 lane 0 in o\[1\]": xml(
        "alltoall", 2, 2, lambda _: [(-1, -1, [step("cpy", ("i", 0), ("o", 1))])]
    ),
    "rank 0 keeps two values of block 0": xml("allreduce", 3, 1, two_sums),
    "at most 65,536 steps": RING.replace("</algo>", '<gpu id="0"/>' * 70_000 + "</algo>"),
    "at most 262,144 chunks": xml(
        "allreduce", 1, 30_000, lambda _: [(-1, -1, [step("cpy", ("i", 0), count=30_000)] * 9)]
    ),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_file_is_refused_with_the_cause(saved, message):
    path = saved(BROKEN[message])
    with pytest.raises(ScheduleError, match=f"^{re.escape(str(path))}: .*{message}"):
        parse_algorithm(path)


def test_a_huge_file_is_not_read(saved):
    with (path := saved(RING)).open("ab") as file:
        file.truncate(1 << 30)
    with pytest.raises(ValueError, match="1,073,741,824 bytes; the limit"):
        parse_algorithm(path)


RULE = 'base = "atlas-a2"\n[[auto]]\nops = ["all_reduce"]\nalgorithm = "{}"\n'


def test_in_a_comparison_a_machines_rule_and_a_command(saved, tmp_path):
    path = saved(RING)
    (machine := tmp_path / "mine.toml").write_text(RULE.format(path.name))
    sizes = {"shape": (3, 64), "ranks": 3, "formats": "bfloat16"}
    rows = mc2emu.compare("all_reduce", **sizes, machine=machine)
    assert [row["algorithm"] for row in rows if row["is_baseline"]] == [str(path)]
    flags = "--ranks 3 --shape 3,64 --wire-format int4 --transport threads --json --algorithm"
    done = run(MC2EMU, "run", "all_reduce", *flags.split(), path)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["wire_bytes"] == 12 * (32 + 4)


@pytest.mark.parametrize("flag", ["--algorithm mine.xml", "--machine mine.toml"])
def test_a_case_holds_its_file(report, tmp_path, flag):
    (path := tmp_path / "mine.xml").write_text(RING)
    path.with_suffix(".toml").write_text(RULE.format(path.name) + 'slices = "paged"')
    first = report(f"all_reduce --ranks 3 --shape 6,640 {flag} --save-case case")
    path.unlink()
    done = report("all_reduce --case case")
    assert (done["algorithm"], done["expect"]["mismatches"]) == ("case/algorithm.xml", 0)
    assert done["predicted"]["time_us"] == first["predicted"]["time_us"]
    assert len(done["predicted"]["refusals"]) == flag.endswith("xml")


PROGRAM = """
import os, sys, numpy as np, torch, torch.distributed as dist
x = torch.from_numpy(np.load("in.npy")[rank := int(os.environ["RANK"])])
os.chdir("..")
dist.init_process_group()
dist.all_reduce(x)
np.save(f"{sys.argv[1]}/{rank}.npy", x)
"""


@pytest.mark.torch
def test_a_program_under_exec_sums_in_a_files_order(saved, tmp_path):
    path, xs = saved(RING), payloads(3, (6, 64), "float32")
    np.save(tmp_path / "in.npy", np.stack(xs))
    (tmp_path / "sum.py").write_text(PROGRAM)
    command = MC2EMU, "exec", "--algorithm", path.name, "--", *TORCHRUN, 3, "sum.py", tmp_path
    done = run(*command, cwd=tmp_path, timeout=200)
    assert done.returncode == 0, done.stderr
    assert_same(np.load(tmp_path / "1.npy"), reference.all_reduce(xs, algorithm=path)[1])
