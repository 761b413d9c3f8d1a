"""Jobs across two hosts, over TCP, give the bytes that they give on one."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from mc2emu import save
from mc2emu.runtime.transports._mpi import library

from support import MC2EMU, ROOT, in_namespaces, mpiexec, payloads, run

pytestmark = pytest.mark.launches

RANKS = 4
JOBS = [
    "all_reduce --input own/x.npz --format mxfp8 --algorithm doublering",
    "all_reduce --input own/x.npz --format int4 --algorithm own/ring.py:ring",
    "reduce_scatter --input own/x.npz --format hif8 --algorithm switchwing",
    "all_gather --input x{rank}.npy",
    "matmul_all_reduce --a own/x.npz --b own/b.npy --tile-m 99 --format mxfp4",
]


@pytest.fixture
def on_two_hosts(tmp_path, monkeypatch):
    """Return the words that put a command on them. Only the first can see into the folder `own`."""
    if not shutil.which("ip") and not shutil.which("ip", path="/usr/sbin"):
        pytest.skip("needs iproute2")
    monkeypatch.chdir(tmp_path)
    own = tmp_path / "own"
    own.mkdir()
    xs = payloads(RANKS, (256, 1024), "bfloat16")
    save(own / "x.npz", np.stack(xs))
    save(own / "b.npy", np.stack(payloads(RANKS, (1024, 1024), "bfloat16", seed=1)))
    for rank, x in enumerate(xs):
        save(f"x{rank}.npy", x)
    shutil.copy(ROOT / "scripts" / "algorithms" / "ring.py", own)

    slots = ":2" if library().vendor == "MPICH" else " slots=2"
    Path("hosts").write_text(f"node-a{slots}\nnode-b{slots}\n")
    hosts = [*in_namespaces("mount", "net"), Path(__file__).with_name("two-hosts"), own]
    # MPICH's launcher has /usr/bin/ssh built in.
    ssh = f"HYDRA_LAUNCHER_EXEC={Path(__file__).with_name('ssh')}"
    # If it may oversubscribe, Open MPI 5 puts all ranks on the first host.
    return [
        *hosts,
        "env",
        "--unset=PRTE_MCA_rmaps_default_mapping_policy",
        ssh,
        *mpiexec(RANKS),
        "-hostfile",
        "hosts",
    ]


@pytest.mark.parametrize("job", JOBS)
def test_two_hosts_give_the_bytes_of_one(on_two_hosts, job):
    command = [MC2EMU, "run", *job.split(), "--json", "--timeout", 30, "--output"]
    one, two = run(*command, "own/one.bin"), run(*on_two_hosts, *command, "own/two.bin")
    assert (one.returncode, two.returncode) == (0, 0), one.stderr + two.stderr
    assert Path("own/one.bin").read_bytes() == Path("own/two.bin").read_bytes()
    # Of what all ranks send, a ring takes the least over the cable in one direction: a quarter.
    [received] = re.findall(r"node-b received (\d+)", two.stderr)
    assert int(received) > json.loads(two.stdout)["wire_bytes"] / 4


def test_a_ranks_own_file_must_be_on_its_host(on_two_hosts):
    for rank in range(RANKS):
        shutil.move(f"x{rank}.npy", "own")
    done = run(*on_two_hosts, MC2EMU, "run", "all_gather", "--input", "own/x{rank}.npy")
    assert done.returncode == 2
    assert "rank 2: own/x2.npy: No such file" in done.stderr
