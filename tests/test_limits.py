"""What is too large is refused at once, with nothing allocated."""

import dataclasses
import itertools
import resource
import tracemalloc

import numpy as np
import pytest

import mc2emu
from mc2emu import _memory
from mc2emu.algorithms import BUILTIN, Algorithm
from mc2emu.cli.commands._app import run_command

from support import MC2EMU, run

MIB = 1 << 20


@pytest.fixture
def free(monkeypatch):
    """Pretend that 256 MiB are free, and check that the test takes far less."""
    monkeypatch.setattr(_memory, "free_memory", lambda: 256 * MIB)
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * MIB


def test_ranks():
    with pytest.raises(ValueError, match="ranks must be at most 1024, got 1025"):
        mc2emu.spawn(id, 1025)
    with pytest.raises(ValueError, match="at most 1024"):
        BUILTIN["fullmesh"].check("all_reduce", 10**9)


def test_the_reference_follows_a_ring_of_the_most_ranks():
    tree = mc2emu.reference._orders._order("doublering", range(1024), 1023, 0, 0)

    class Ring:
        slices = None
        lanes, gathers, reorderable = 1, True, False

        def check(self, op, size):
            return [{(0, 0): tree}] * size

    ones = [np.ones(1, np.float32)] * 1024
    assert mc2emu.reference.all_reduce(ones, algorithm=Ring())[0] == 1024


def test_turns():
    problem = {"m": 10**9, "k": 1, "n": 1, "ranks": 2, "dtype": "bf16"}
    with pytest.raises(
        ValueError, match=r"1,000,000,000 turns.*131,072; use a tile_m of 7630 or more"
    ):
        mc2emu.plan("matmul_all_reduce", **problem, tile_m=1)
    unit = mc2emu.plan("matmul_all_reduce", **{**problem, "m": 1}).msg
    msg = dataclasses.replace(unit, turn_num=10**9, total_cnt=10**9)
    with pytest.raises(ValueError, match="turn_num is 1000000000, and the limit is 131,072"):
        mc2emu.plan("matmul_all_reduce", **problem, msg=msg)


def test_pieces_and_steps(free):
    def nothing(rank, size):
        return []

    for keyword in "blocks", "lanes":
        with pytest.raises(ValueError, match=f"{keyword} must be at most 31999"):
            Algorithm("big", all_reduce=nothing, **{keyword: 10**8})
    with pytest.raises(ValueError, match="on 2 ranks the limit is 31,999 pieces"):
        Algorithm("big", all_reduce=nothing, blocks=30_000, lanes=30_000).check("all_reduce", 2)
    with pytest.raises(ValueError, match="on 1024 ranks the limit is 4,096 pieces"):
        Algorithm("big", all_reduce=nothing, lanes=30).check("all_reduce", 1024)
    with pytest.raises(ValueError, match="at most 262,144 steps"):
        Algorithm("endless", all_reduce=lambda *_: itertools.repeat([])).check("all_reduce", 2)


def test_the_reference_does_not_pad_short_rows(free):
    q = mc2emu.reference.quantize(np.ones((1 << 18, 4), np.float32), "int8")
    assert mc2emu.reference.all_reduce([q, q])[0][0, 0] == 2


def test_a_check_that_outgrows_the_free_memory_writes_nothing(monkeypatch, capsys, tmp_path):
    # The operands and results fit, but not what the reference makes of them.
    monkeypatch.setattr(_memory, "free_memory", lambda: 300 * MIB)
    line = (
        "run matmul_all_reduce_add_rms_norm --ranks 2 --m 4096 --k 8 --n 2048 --transport threads"
    )
    before = resource.getrlimit(resource.RLIMIT_DATA)
    assert run_command([*line.split(), "--output", str(tmp_path / "y.npy")]) == 2
    assert "Unable to allocate" in (err := capsys.readouterr().err)
    assert (err.count("\n"), list(tmp_path.iterdir())) == (1, [])
    assert resource.getrlimit(resource.RLIMIT_DATA) == before


@pytest.mark.launches
@pytest.mark.parametrize(
    "line",
    [
        "run all_reduce --ranks 2 --shape 8192,8192",
        "run all_reduce --ranks 2 --shape 8192,3000 --format int8",
        "run all_reduce --ranks 200 --shape 4,64 --transport threads",
        "bench all_reduce --ranks 2 -b 1G -c 0",
    ],
)
def test_under_ulimit(line):
    done = run(
        "sh", "-c", 'ulimit -s 8192; ulimit -v 1200000; exec "$@"', "sh", MC2EMU, *line.split()
    )
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr


def test_a_tensor_beyond_the_real_memory():
    with pytest.raises(MemoryError, match=r"would take 4,194,304.0 GiB of memory, but [\d.,]+ .iB"):
        mc2emu.quantize(np.broadcast_to(np.float32(1), (1 << 50,)), "mxfp8")


X = np.zeros(10 * MIB, np.float32)  # 8 results of 40 MiB do not fit, though each would
COLUMN = np.zeros((4096, 1), np.float32)


@pytest.mark.parametrize(
    "call",
    [
        lambda comm: comm.all_reduce(X),
        lambda comm: comm.all_gather(X[: X.size * (comm.rank == 3)]),
        lambda comm: comm.matmul_all_reduce(COLUMN, COLUMN.T),
        lambda comm: comm.all_gather_matmul(COLUMN[:512], COLUMN.T),
        lambda comm: comm.all_reduce(np.broadcast_to(X[0], 1 << 30 if comm.rank == 3 else 1)),
    ],
    ids=["all_reduce", "all_gather", "matmul_all_reduce", "all_gather_matmul", "one rank's copy"],
)
def test_every_rank_refuses_what_the_host_cannot_hold_and_goes_on(free, call):
    def rank_main(comm):
        with pytest.raises(ValueError, match="of memory, but 256 MiB is free"):
            call(comm)
        return comm.all_reduce(np.float32([1])).item()

    assert mc2emu.spawn(rank_main, 8, timeout=60) == [8] * 8


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "all_reduce --ranks 2 --shape 8192,8192",
            "all_reduce of (8192, 8192) on 2 ranks would take",
        ),
        ("all_gather --ranks 256 --transport threads", "all_gather of (48, 768) on 256 ranks"),
        ("matmul_all_reduce --ranks 2 --m 9000 --k 1 --n 9000", "(9000, 1) and (1, 9000) on 2"),
        (f"all_reduce --ranks 2 --shape {'9' * 400}", "beyond the limit of 2^40"),
        ("all_reduce --ranks 9 --shape 1", "9 MPI processes would take 288 MiB"),
        ("all_reduce --ranks 1025 --transport threads", "ranks must be at most 1024"),
    ],
    ids=range(6),
)
def test_the_command_refuses_before_it_starts_a_rank(free, capsys, line, message):
    assert run_command(["run", *line.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("files", "mib"),
    [
        ({}, 1000),
        ({"0::/": {"memory.max": "max", "memory.current": 900 * MIB}}, 1000),
        # A container, whose file cache can be dropped.
        (
            {
                "0::/": {
                    "memory.max": 500 * MIB,
                    "memory.current": 400 * MIB,
                    "memory.stat": f"file 9\ninactive_file {30 * MIB}\nactive_file {20 * MIB}",
                }
            },
            150,
        ),
        # A Slurm task, whose limit is the job's.
        ({"0::/job/step": {"job/memory.max": 300 * MIB, "job/memory.current": 100 * MIB}}, 200),
        # Version 1 in a container, where the process's own group is mounted as the root.
        (
            {
                "4:memory:/docker/a:b": {
                    "memory/memory.limit_in_bytes": 500 * MIB,
                    "memory/memory.usage_in_bytes": 450 * MIB,
                    "memory/memory.stat": f"active_file 1\ntotal_active_file {10 * MIB}",
                }
            },
            60,
        ),
        *(
            ({"4:cpu,memory:/job": {f"{mount}/job/memory.limit_in_bytes": 70 * MIB}}, 70)
            for mount in ("memory", "cpu,memory")
        ),
    ],
)
def test_free_memory_is_the_least_of_host_and_cgroups(tmp_path, monkeypatch, files, mib):
    tree = {"proc/meminfo": "MemFree: 1 kB\nMemAvailable:  921600 kB\nSwapFree:  102400 kB"}
    for line, group in files.items():
        tree |= {"proc/self/cgroup": line} | {f"sys/fs/cgroup/{n}": v for n, v in group.items()}
    for name, value in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(_memory, "_ROOT", tmp_path)
    assert _memory.free_memory() == mib * MIB
