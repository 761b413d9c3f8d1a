"""Algorithms as data: write one, check it, and pass it to a collective as `algorithm`."""

from ._algorithm import Algorithm as Algorithm
from ._builtin import BUILTIN as BUILTIN, hierarchical as hierarchical
from ._schedule import (
    Receive as Receive,
    ScheduleError as ScheduleError,
    Send as Send,
    Step as Step,
    Sum as Sum,
    SumTree as SumTree,
)
from ._symmetric import symmetric as symmetric
