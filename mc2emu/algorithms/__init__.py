"""Algorithms as data: write one, check it, and pass it to a collective as `algorithm`."""

from mc2emu.algorithms._algorithm import Algorithm
from mc2emu.algorithms._builtin import BUILTIN, hierarchical
from mc2emu.algorithms._schedule import Receive, ScheduleError, Send, Step, Sum, SumTree
from mc2emu.algorithms._symmetric import symmetric

__all__ = [
    "BUILTIN",
    "Algorithm",
    "Receive",
    "ScheduleError",
    "Send",
    "Step",
    "Sum",
    "SumTree",
    "hierarchical",
    "symmetric",
]
