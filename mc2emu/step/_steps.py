"""Times steps, in a child process that has the device."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mc2emu._extras import require_extra
from mc2emu.job._settings import JobSettings, device_variables
from mc2emu.machines._chips import A3, chip_of
from mc2emu.machines._files import machine_files, parse_machine
from mc2emu.machines._setting import MODE, VARIABLE, as_setting
from mc2emu.step._layout import TOKENS, Layout, check_layout, usual_route
from mc2emu.step._model import Model
from mc2emu.step._row import StepTask

# No router is uniform. With this, the busiest of 16 ranks has about 1.4 times the mean of the rows.
USUAL_SKEW = 0.5
USUAL_JOB = JobSettings(ignores_refusals=True, drifts=True, skew=USUAL_SKEW, groups=(TOKENS,))


def step_task(
    model: Model, layout: Layout, machine: str, job: JobSettings = USUAL_JOB, drafts: int = 0
) -> StepTask:
    """Check a layout, and make the choices that a server would."""
    check_layout(layout, model)
    chip = chip_of(parse_machine(machine))
    layout = layout._replace(experts_by=usual_route(layout, model, chip))
    # vllm-ascend's guides set this for Atlas A3, whose measured steps seem to have had it.
    states_mode = "mode" in tomllib.loads(machine_files(machine)[0].read_text("utf-8-sig"))
    mode = os.environ.get(MODE) or "AIV" * (chip is A3 and not states_mode)
    return StepTask(model, layout, as_setting(machine), mode, job, drafts)


def time_steps(tasks: Sequence[StepTask]) -> list[dict[str, Any] | str]:
    """Return each step's row, or why the device could not run it."""
    require_extra("torch", "torch", "mc2emu step")
    variables = device_variables() | JobSettings(dry_ranks=1).variables()
    variables |= {VARIABLE: tasks[0].machine, "RANK": "0", "OMP_NUM_THREADS": "1"}
    variables["ASCEND_RT_VISIBLE_DEVICES"] = "0"
    with tempfile.TemporaryDirectory(prefix="mc2emu-") as folder:
        (path := Path(folder, "steps")).write_bytes(pickle.dumps(tasks))
        # torch 2.13 warns of the names for two collectives that its earlier releases need.
        command = sys.executable, "-P", "-Wignore::FutureWarning", "-m", "mc2emu.step._dry_runs"
        done = subprocess.run(
            [*command, path], env=os.environ | variables, capture_output=True, text=True
        )
        if done.returncode:
            why = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
            raise ValueError(f"the dry run failed: {why}")
        return list(pickle.loads(path.read_bytes()))
