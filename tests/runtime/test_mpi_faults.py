"""Users' scripts that go wrong, on real MPI processes."""

import re
import sys
import textwrap

import pytest

from mc2emu.runtime.transports._mpi import library

from support import assert_gone, mpiexec, python, run, sabotage, with_tmpfs

pytestmark = pytest.mark.launches

PRELUDE = """\
import os, sys, time
import numpy as np
import mc2emu
rank = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
x = np.ones(1 << 18, np.float32)
say = lambda text: os.write(1, f"{text}\\n".encode())
say(f"pid {os.getpid()}")
def shorten(constant, seconds):
    [module] = [m for n, m in sys.modules.items() if "mc2emu." in n and constant in vars(m)]
    setattr(module, constant, seconds)
"""


def job(script, ranks=3, wrapper=(), rank_wrapper=(), runner=()):
    """Run a script on ranks, and check that none of them is left."""
    program = PRELUDE + textwrap.dedent(script)
    done = run(*wrapper, *mpiexec(ranks), *rank_wrapper, sys.executable, *runner, "-c", program)
    pids = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("pid ")]
    assert pids
    assert_gone(pids)
    return done


FAIL = "1 / (rank - 1)"


@pytest.mark.parametrize(
    "script",
    [
        f"{FAIL}; mc2emu.Communicator()",
        f"from mpi4py import MPI; {FAIL}; mc2emu.Communicator()",
        f"comm = mc2emu.Communicator(); {FAIL}; comm.all_reduce(x)",
        f"with mc2emu.Communicator() as comm: {FAIL}; comm.all_reduce(x)",
    ],
    ids=["before MPI", "before the communicator", "before a call", "within with"],
)
def test_an_exception_ends_the_job_with_one_traceback(script):
    done = job(script)
    assert done.returncode != 0
    assert done.stderr.count("Traceback") == 1
    assert "on rank 1 of 3" in done.stderr
    assert "ZeroDivisionError" in done.stderr


@pytest.mark.parametrize(
    ("leave", "cause"),
    [
        ("sys.exit(1)", "exited"),
        ("sys.exit(0)", "exited"),
        ("from mpi4py import MPI; MPI.Finalize(); sys.exit()", "finalized MPI"),
        ("del comm; time.sleep(600)", "dropped its communicator"),
    ],
)
def test_a_rank_that_leaves_early_is_noticed(leave, cause):
    done = job(f"""
        comm = mc2emu.Communicator()
        comm.all_reduce(x)
        if rank == 1:
            {leave}
        comm.all_reduce(x)
    """)
    assert done.returncode != 0
    assert f"was waiting for it: rank 1 {cause}" in done.stderr


@pytest.mark.parametrize(
    ("call", "turn"),
    [("all_reduce(x", 0), ("matmul_all_reduce(x[:512, None], x[None, :512], tile_m=64", 2)],
    ids=["collective", "fused turn"],
)
@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "signal 9"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "rank 1 never answered"),
        ("sys.exit()", "rank 1 raised SystemExit"),
    ],
    ids=["killed", "stopped", "exits"],
)
def test_a_rank_fails_in_the_middle_of_a_call(call, turn, action, cause):
    script = f"mc2emu.Communicator(timeout=3).{call}, algorithm='doublering'); say('finished')"
    done = job(sabotage(action, turn=turn) + script)
    assert done.returncode != 0
    assert "finished" not in done.stdout
    assert cause in done.stderr + done.stdout  # the launcher tells of a signal
    assert done.stderr.count("Traceback") <= 1


def test_a_rank_dies_with_its_message_on_the_way():
    # A large message is read from its sender's memory. The shell hides the death from the launcher.
    script = """
        comm = mc2emu.Communicator(timeout=3)
        if rank == 1:
            comm._links.send(x.view(np.uint8), 0, 0)
            os._exit(0)
        time.sleep(1)
        comm._links.receive(x.view(np.uint8), 1, 0)
        comm._links.receive(x.view(np.uint8).copy(), 1, 0)
        comm._links.wait()
    """
    done = job(script, ranks=2, rank_wrapper=["sh", "-c", '"$@"; exec sleep 60', "sh"])
    assert done.returncode != 0
    # Whether MPI reports the failed read or stays silent depends on the library.
    assert re.search(r"RankExitError: .* when a rank has died|RankTimeoutError", done.stderr)


@pytest.mark.parametrize("runner", ["mpi4py", "mpi4py.run"])
@pytest.mark.parametrize(
    "opening", ["comm = mc2emu.Communicator()", "mc2emu.Communicator().close()"]
)
def test_mpi4pys_own_abort_at_exit_ends_the_job(runner, opening):
    script = f"""
        from mpi4py import MPI
        {opening}
        if rank == 0:
            sys.exit(3)
        MPI.COMM_WORLD.Barrier()
    """
    done = job(script, ranks=2, runner=["-m", runner])
    assert (done.returncode, "Traceback" in done.stderr) == (3, False)


def test_a_rank_that_exits_without_finalizing_does_not_wait():
    done = job("""
        import mpi4py
        mpi4py.rc.finalize = False
        from mpi4py import MPI
        comm = mc2emu.Communicator()
        if rank == 0:
            say("leaving")
            sys.exit(3)
        MPI.COMM_WORLD.Barrier()
    """)
    assert (done.returncode != 0, "leaving" in done.stdout) == (True, True)


def test_after_finalize_everything_raises():
    done = job("""
        from mpi4py import MPI
        comm = mc2emu.Communicator()
        MPI.Finalize()
        for late in mc2emu.Communicator, lambda: comm.all_reduce(x):
            try:
                late()
            except (RuntimeError, ValueError) as error:
                say(error)
    """)
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("has been finalized"), done.stdout.count("is closed")) == (3, 3)


def test_a_rank_may_go_on_long_after_the_others():
    done = job("""
        mc2emu.Communicator().close()
        shorten("_EXIT_WAIT_SECONDS", 0.1)
        time.sleep(rank == 1)
    """)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_timeout_names_the_rank_and_every_later_call_raises_it():
    done = job("""
        from mpi4py import MPI
        comm = mc2emu.Communicator(timeout=2)
        if rank == 2:
            MPI.COMM_WORLD.Barrier()
        for _ in range(2):
            try:
                comm.all_reduce(x)
            except TimeoutError as error:
                say(error)
        if rank != 2:
            MPI.COMM_WORLD.Barrier()
    """)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("timed out after 2 s waiting for rank 2\n") == 6


def test_a_stuck_rank_cannot_hang_ranks_that_caught_the_timeout():
    done = job("""
        comm = mc2emu.Communicator(timeout=2)
        shorten("_EXIT_WAIT_SECONDS", 0.5)
        time.sleep(600 * (rank == 2))
        try:
            comm.all_reduce(x)
        except TimeoutError:
            pass
    """)
    assert done.returncode != 0
    assert "rank 2 never answered" in done.stderr


def test_a_rank_that_never_makes_its_communicator_is_named():
    done = job("""
        from mpi4py import MPI
        time.sleep(600 if rank == 2 else rank / 2)
        mc2emu.Communicator(timeout=2)
    """)
    assert done.returncode != 0
    assert "waiting for rank 2 to create the Communicator" in done.stderr


def test_a_rank_that_quits_before_mpi_starts_cannot_hang_the_job():
    done = job("""
        from mc2emu import Communicator
        shorten("_SHORTEST_START", 2)
        if rank == 1:
            sys.exit("no input file")
        mc2emu.Communicator(timeout=1)
    """)
    assert done.returncode != 0
    assert "no input file" in done.stderr


def test_a_bad_setting_on_one_rank_raises_on_all():
    done = job("""
        try:
            mc2emu.Communicator(timeout=-1 if rank == 1 else 60)
        except ValueError as error:
            say(error)
        assert mc2emu.Communicator().all_reduce(x)[0] == 3
    """)
    assert (done.returncode, done.stdout.count("timeout must be above 0")) == (0, 3)


def test_fused_operators_say_what_thread_level_they_need():
    done = job("""
        import mpi4py
        mpi4py.rc.thread_level = "funneled"
        comm = mc2emu.Communicator()
        try:
            comm.matmul_all_reduce(x[None, :4], x[:4, None])
        except RuntimeError as error:
            say(error)
        assert comm.all_reduce(x)[0] == 3
    """)
    assert (done.returncode, done.stdout.count("MPI_THREAD_SERIALIZED")) == (0, 3)


@pytest.mark.soak
def test_communicators_are_freed_whether_closed_or_dropped():
    script = """
        for index in range(4400):
            comm = mc2emu.Communicator()
            assert comm.all_reduce(x[:2])[0] == 2
            if index % 2:
                comm.close()
        say("done")
    """
    done = job(script, ranks=2)
    assert (done.returncode, done.stderr, done.stdout.count("done")) == (0, "", 2)


def test_a_users_own_messages_and_finalize_are_left_alone():
    done = job("""
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        anything = world.irecv()
        comm = mc2emu.Communicator()
        assert comm.all_reduce(x)[0] == 3
        world.send("mine", (rank + 1) % 3)
        assert anything.wait() == "mine"
        for wrong in MPI.COMM_NULL, 8:
            try:
                mc2emu.Communicator(wrong)
            except TypeError as error:
                say(error)
        MPI.Finalize()
    """)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("mpi_comm must be") == 6


def test_another_mpis_launcher_is_an_error():
    # What a process sees under a launcher whose protocol its library does not speak.
    foreign = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4"}
    done = python("-c", "import mc2emu; mc2emu.Communicator()", env=foreign)
    assert done.returncode != 0
    assert "srun started 4 processes, but each is rank 0 of 1" in done.stderr


def test_mpich_under_open_mpis_launcher_is_an_error():
    if library().vendor != "MPICH":
        pytest.skip("needs MPICH")
    foreign = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "4"}
    done = python("-m", "mc2emu", "run", "all_reduce", env=foreign)
    assert done.returncode == 2
    assert "does not belong to the MPICH library" in done.stderr


def test_one_process_needs_no_launcher():
    done = python("-c", "import mc2emu; print(mc2emu.Communicator().size); 1 / 0")
    assert (done.returncode, done.stdout) == (1, "1\n")
    assert done.stderr.startswith("Traceback")


def test_64_mb_of_shared_memory_is_enough():
    script = """
        total = mc2emu.Communicator().all_reduce(np.ones(16 << 20, np.float32))
        say(f"sum {total.min()} {total.max()}")
    """
    done = job(script, ranks=8, wrapper=with_tmpfs("/dev/shm", "64m"))
    assert (done.returncode, done.stdout.count("sum 8.0 8.0")) == (0, 8), done.stderr


def test_buffers_that_overflow_shared_memory_are_ordinary_ones():
    script = """
        comm = mc2emu.Communicator()
        buffers = [comm.empty(4 << 20, "float32") for _ in range(8)]
        for buffer in buffers:
            buffer.fill(1)
            assert comm.all_reduce(buffer, out=buffer).min() == 2
        say(f"shared {sum(comm._runner.executor.sharing.holds(x) for x in buffers)}")
    """
    done = job(script, ranks=2, wrapper=with_tmpfs("/dev/shm", "200m"))
    assert len(re.findall(r"shared [12]\n", done.stdout)) == 2, done.stderr + done.stdout


def test_a_buffer_outlives_its_communicator_its_peers_and_mpi():
    script = """
        import gc, shutil
        from mpi4py import MPI
        with mc2emu.Communicator() as comm:
            total = comm.all_reduce(x, out=comm.empty(x.shape, "float32"))
            used = shutil.disk_usage("/dev/shm").used
            large = comm.empty(16 << 20, "float32")
            comm.all_gather([0])
            assert shutil.disk_usage("/dev/shm").used > used + (64 << 20)
            comm.all_gather([0])
            del large
            comm.all_gather([0])
            assert shutil.disk_usage("/dev/shm").used < used + (16 << 20)
        del comm
        gc.collect()
        MPI.Finalize()
        time.sleep(0.5 * rank)
        say(f"sum {total.min()} {total.max()}")
    """
    done = job(script, ranks=2, wrapper=with_tmpfs("/dev/shm", "1g", "ls /dev/shm | wc -l"))
    assert (done.returncode, done.stdout.count("sum 2.0 2.0")) == (0, 2), done.stderr
    assert done.stdout.endswith("\n0\n")


def test_a_rank_dies_while_another_reads_its_buffer():
    # The shell hides the death from the launcher.
    script = """
        from mc2emu.formats import _kernel
        def late(*arguments, add=_kernel.add, **options):
            if rank == 1:
                os.kill(os.getpid(), 9)
            time.sleep(1)
            add(*arguments, **options)
            say(f"read {arguments[1].planes[0].view(np.float32).min()}")
        comm = mc2emu.Communicator(timeout=2)
        shorten("_NOTICE_SECONDS", 0.1)
        own, out = (comm.empty(x.shape, "float32") for _ in range(2))
        own[:] = x
        _kernel.add = late
        comm.all_reduce(own, out=out)
    """
    done = job(script, ranks=2, rank_wrapper=["sh", "-c", '"$@"; exec sleep 60', "sh"])
    assert done.returncode != 0
    assert "read 2.0" in done.stdout
    assert re.search(r"RankExitError|RankTimeoutError", done.stderr)


def test_buffers_on_two_hosts():
    if library().vendor != "MPICH":
        pytest.skip("only MPICH can treat the ranks of one host as two")
    script = """
        comm = mc2emu.Communicator()
        own, out = (comm.empty(1 << 20, "float32") for _ in range(2))
        own[:] = np.arange(own.size) + rank
        right = (comm.all_reduce(own, out=out) == 3 * np.arange(own.size) + 3).all()
        say(f"right {right}, shared {comm._runner.executor.sharing.holds(own)}")
    """
    done = job(script, wrapper=["env", "MPIR_CVAR_NUM_CLIQUES=2"])
    counts = [done.stdout.count(f"right True, shared {shared}") for shared in (True, False)]
    assert counts == [2, 1], done.stderr
