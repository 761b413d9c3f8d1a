"""How errors become messages and exit statuses."""

from __future__ import annotations

from collections.abc import Callable

from mc2emu.cli._output import complain, error_line
from mc2emu.runtime._environment import launched
from mc2emu.runtime._errors import RankExitError, RankTimeoutError
from mc2emu.runtime._excepthook import end_job
from mc2emu.runtime._mpi import MpiSetupError
from mc2emu.study._blame import InputError


def status_of(command: Callable[[], int]) -> int:
    """Run a command, and return its exit status."""
    try:
        return command()
    except (RankTimeoutError, RankExitError) as error:
        return _give_up(error)
    except MpiSetupError as error:
        complain(str(error))
        return 2
    except InputError as error:
        # Every rank meets the same error. A launcher may kill rank 0 as soon as another rank
        # fails, so rank 0 alone reports it, and its status becomes the job's.
        if (launch := launched()) and launch.rank:
            return 0
        complain(str(error))
        return 2


def _give_up(error: Exception) -> int:
    def cause() -> str:
        return "; ".join([str(error), *getattr(error, "__notes__", ())])

    end_job(error, lambda *_: error_line(cause()))
    complain(cause())
    return 1
