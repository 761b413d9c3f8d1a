"""How errors become messages and exit statuses."""

from __future__ import annotations

import signal
from collections.abc import Callable

from mc2emu.cli._output import ClosedPipeError, error_line, print_error
from mc2emu.runtime._errors import RankExitError, RankTimeoutError
from mc2emu.runtime._excepthook import await_turn_to_report
from mc2emu.runtime.transports._mpi import MpiSetupError, abort, running_job
from mc2emu.study._input_errors import InputError


def _end_job(message: str, status: int) -> None:
    if world := running_job():
        abort(world, error_line(message), status)
    print_error(message)


def status_of(command: Callable[[], int], end_job: Callable[[str, int], None] = _end_job) -> int:
    """Run a command, and return its exit status.

    `end_job(message, status)` reports an error that only this rank may have seen, and ends the job.
    """
    try:
        return command()
    except ClosedPipeError:
        return 128 + signal.SIGPIPE
    except (InputError, MpiSetupError) as error:
        # Every rank meets the same error. A launcher may kill rank 0 as soon as another rank
        # fails, so rank 0 alone reports it, and its status becomes the job's.
        if (world := running_job()) and world.Get_rank():
            return 0
        print_error(str(error))
        return 2
    except MemoryError as error:
        end_job(f"out of memory: {error}".removesuffix(": "), 2)
        return 2
    except (RankTimeoutError, RankExitError) as error:
        await_turn_to_report(error)
        end_job("; ".join([str(error), *getattr(error, "__notes__", ())]), 1)
        return 1
