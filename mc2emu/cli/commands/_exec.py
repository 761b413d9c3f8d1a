"""mc2emu exec"""

import os
import re
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from mc2emu._arguments import number_above, one_of
from mc2emu._extras import require_extra
from mc2emu._limits import rank_count
from mc2emu._plugins import load_algorithm, load_format
from mc2emu.algorithms._builtin import is_auto, parse_algorithm
from mc2emu.algorithms._msccl import is_msccl
from mc2emu.cli import _job_output, _output
from mc2emu.cli._flags import writable
from mc2emu.cli.commands._options import MACHINES, flag, panels
from mc2emu.cli.launch._child import become, wait_for
from mc2emu.files._atomic import check_no_overwrite, write_atomically
from mc2emu.files._rankfiles import path_of
from mc2emu.files._trace import write_trace
from mc2emu.formats._codec import fingerprints
from mc2emu.formats._format import parse_encoding
from mc2emu.job._ledger import read_ledger
from mc2emu.job._report import summary
from mc2emu.job._settings import (
    CALL_KINDS,
    FEWEST_QUANTIZED,
    JOINED,
    NPUS,
    QUANTIZED,
    JobSettings,
    device_variables,
)
from mc2emu.job._timeline import device_figures, timelines
from mc2emu.machines._files import machine_files
from mc2emu.machines._setting import ANY, RELAXED, VARIABLE, as_setting, usual_machine
from mc2emu.moe._router import checked_skew
from mc2emu.study._input_errors import as_input_error

_sums, _dry, _out = panels("Sending floats in a format", "A dry run", "Output")
_LAUNCHERS = "torchrun", "deepspeed", "mpiexec", "mpirun"
_MOST_NPUS = 127  # torch's limit
_UNUSED = "no sum took the format, so this job does not show what it costs"
_NOT_JOINED = (
    "no sum took the format or the algorithm: no process of the command made mc2emu's process "
    "group. It must use torch.distributed in this Python environment, keep MC2EMU_JOB, and not "
    "set TORCH_DEVICE_BACKEND_AUTOLOAD=0"
)


def exec_(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="Such as: python their_test.py")
    ],
    machine: str | None = flag(
        None,
        f"The machine whose algorithms, bits, times and refusals apply: {MACHINES}. "
        f"`{ANY}` (the default) accepts a call if any built-in machine does, and `{RELAXED}` "
        "lifts the limits.",
    ),
    npus: int | None = flag(
        None, "Number of NPUs that the program sees; by default one server's.", min=1
    ),
    no_race_check: bool = flag(
        False, "Do not raise at accesses that no stream orders.", "--no-race-check"
    ),
    host_launch_us: float | None = flag(
        None, "The host's predicted time to launch an operator; by default 0, as from a graph."
    ),
    format: str | None = _sums(
        None, "Such as mxfp8 or file.py:name; by default a tensor's own dtype."
    ),
    gather_format: str | None = _sums(None, "Format of the all-gather phase; by default --format."),
    apply_to: str | None = _sums(
        None,
        f"The calls that take it, with commas: {', '.join(CALL_KINDS)} or all; by default sums.",
    ),
    group: list[str] | None = _sums(
        None,
        "A group that takes it: its description, with * for any text, or its ranks, as 0,1. Repeat "
        "it for several; by default all.",
    ),
    algorithm: str | None = _sums(None, "A name, auto or file.py:name; by default the machine's."),
    plain_below: int | None = _sums(
        None,
        "Do not quantize tensors of fewer bytes than this; by default those of fewer than "
        f"{FEWEST_QUANTIZED} elements.",
        min=0,
    ),
    dry_run: bool = _dry(
        False, "Skip large kernels, and let one process stand for the job.", "--dry-run"
    ),
    ranks: int | None = _dry(None, "How many ranks the job has; by default 1.", min=1),
    skew: float | None = _dry(
        None, "Draw the i-th most popular expert in proportion to 1 / i^skew; by default 0."
    ),
    drift: bool = _dry(
        False, "Add the gaps and the waits of a running model, as `step` does.", "--drift"
    ),
    report: str | None = _out(
        None,
        "Write bytes, predicted time, memory and error to a .json or text file; - prints them.",
    ),
    trace: str | None = _out(None, "Write the predicted timeline, as JSON for Perfetto."),
    range: str | None = _out(
        None, "Limit both to the work within any record_function or mstx range of this name."
    ),
    as_json: bool = _out(
        False, "Print the command and its environment variables, and do not run it.", "--json"
    ),
) -> int:
    """Run a PyTorch program unchanged, on emulated NPUs. The exit status is the program's."""
    with as_input_error():
        require_extra("torch", "torch", "mc2emu exec")
        if npus and npus > _MOST_NPUS:
            raise ValueError(f"--npus must be at most {_MOST_NPUS}, got {npus}")
        # Within another `exec`, that one's settings hold unless a flag replaces them.
        job = JobSettings.from_environment()
        flags: dict[str, Any] = {
            "format": format and format_spec(format, "--format"),
            "gather_format": gather_format and format_spec(gather_format, "--gather-format"),
            "algorithm": _algorithm(algorithm, gather_format),
            "plain_below": plain_below,
            "apply_to": apply_to and call_kinds(apply_to),
            "groups": tuple(group) if group else None,
            "ignores_races": no_race_check or None,
            "host_launch_us": host_launch_us
            and number_above(host_launch_us, "--host-launch-us", 0, 1e6),
            "range": range,
            "dry_ranks": rank_count(ranks or 1, "--ranks") if dry_run else None,
            "drifts": drift or None,
            "skew": skew and checked_skew(skew, "--skew"),
        }
        job = job._replace(**{name: value for name, value in flags.items() if value is not None})
        if (apply_to or group) and not job.has_format:
            raise ValueError("--apply-to and --group say where --format applies, so they need it")
        if (ranks or drift or skew is not None) and not dry_run:
            raise ValueError(
                "--drift, --ranks and --skew describe a dry run, so they need --dry-run"
            )
        report = report or ("-" if dry_run and not trace else None)
        if range and not (report or trace):
            raise ValueError("--range limits --report and --trace, so it needs one of them")
        variables = {
            VARIABLE: as_setting(machine or os.environ.get(VARIABLE) or ANY),
            **device_variables(),
        } | ({NPUS: str(npus)} if npus else {})
        os.environ.update(variables)
        server = npus or usual_machine().ranks_per_server  # this also checks HCCL's variables
        variables |= _first_rank(job.dry_ranks, command, server) if dry_run else {}
        file = None if report == "-" else report
        targets = writable(file, "--report"), writable(trace, "--trace")
        inputs = *machine_files(variables[VARIABLE]), *_named(command)
        check_no_overwrite(filter(None, targets), inputs)
        if as_json:
            _output.print_json({"command": command, "environment": variables | job.variables()})
            return 0
        os.environ.update(variables)
        changes_sums = bool(format or gather_format or algorithm)
        if not (changes_sums or report or trace):
            become(command, job.variables())
        with tempfile.TemporaryDirectory(prefix="mc2emu-", ignore_cleanup_errors=True) as folder:
            (ledger := Path(folder, "ledger")).mkdir()
            ledgers = (*job.ledgers, str(ledger)) if report or trace else job.ledgers
            job = job._replace(ledgers=ledgers, watchers=(*job.watchers, folder))
            status = wait_for(command, job.variables())
            unused = job.has_format and not Path(folder, QUANTIZED).exists()
            _write(ledger, job, status, unused, report, *targets)
            if changes_sums and not status and not Path(folder, JOINED).exists():
                raise ValueError(_NOT_JOINED)
        if unused and not status:
            print(f"mc2emu: {_UNUSED}", file=sys.stderr)
        return status


def _first_rank(ranks: int, command: Sequence[str], server: int) -> dict[str, str]:
    """Return the variables that torchrun would give rank 0."""
    if Path(command[0]).name in _LAUNCHERS or "torch.distributed.run" in command:
        raise ValueError(
            f"a dry run is one process, so leave out the launcher: --ranks {ranks} -- python ..."
        )
    local = min(ranks, server)
    numbers = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": local}
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}  # which nothing opens
    return address | {name: str(number) for name, number in numbers.items()}


def _named(command: Sequence[str]) -> Iterator[Path]:
    """Yield whatever a command may name as a file, also within --flag=value or `sh -c`."""
    yield Path(shutil.which(command[0]) or command[0])
    for word in command:
        quoted = re.findall(r"'([^']*)'", word) + re.findall(r'"([^"]*)"', word)
        parts = word, word.partition("=")[2], *quoted, *re.split(r"[\s=,:;<>|&()'\"@]+", word)
        yield from map(Path, filter(None, parts))


def call_kinds(text: str) -> tuple[str, ...]:
    """Read --apply-to."""
    words = (x.strip().replace("-", "_") for x in text.split(","))
    kinds = tuple(one_of(word, "--apply-to", (*CALL_KINDS, "all")) for word in words)
    return CALL_KINDS if "all" in kinds else kinds


def _algorithm(spec: str | None, gather_format: str | None) -> str | None:
    """Check --algorithm, and return it with an absolute path, since the program may chdir."""
    if spec is None or is_auto(spec):
        return spec
    algorithm = parse_algorithm(load_algorithm(spec))
    if gather_format and not algorithm.gathers:
        raise ValueError(
            f"--gather-format does not apply: {algorithm.name} has no all-gather phase"
        )
    return _with_absolute_path(spec)


def format_spec(spec: str, flag: str) -> str:
    """Check a format, and return its name, or for a codec file.py:name with an absolute path."""
    encoding = parse_encoding(load_format(spec), flag)
    return _with_absolute_path(spec) if fingerprints(encoding) else str(encoding)


def _with_absolute_path(spec: str) -> str:
    if is_msccl(spec):
        return str(path_of(spec, 0).absolute())
    file, found, rest = spec.rpartition(".py:")
    return f"{path_of(f'{file}.py', 0).absolute()}:{rest}" if found else spec


def _write(
    ledger: Path,
    job: JobSettings,
    status: int,
    unused: bool,
    name: str | None,
    report: Path | None,
    trace: Path | None,
) -> None:
    figures = summary(logs := read_ledger(ledger))
    machines = dict.fromkeys(row["machine"] for row in figures["calls"])
    machine = " and ".join(machines) or usual_machine().name
    if name:
        unlisted = (
            "ledgers",
            "watchers",
            "ignores_races",
            "ignores_refusals",
            "dry_ranks",
            "expert_ranks",
        )
        settings = {name: x for name, x in job._asdict().items() if name not in unlisted}
        fields = {"machine": machine, **settings, "dry_run": bool(job.dry_ranks), "status": status}
        fields |= figures | {"ranks": job.dry_ranks or figures["ranks"]} | device_figures(logs)
        fields["capacity_bytes"] = int(usual_machine().memory_gib * 2**30)
        reads = sum((log.unknown_reads for log in logs), Counter[str]())
        fields["unknown_reads"] = dict(reads.most_common())
        fields["notes"] = [f"{_UNUSED.capitalize()}."] * unused + [*_job_output.notes(fields)]
        text = _job_output.as_text(fields, whole=bool(report))
        text = _output.as_json(fields) if name.lower().endswith(".json") else text
        if report:
            write_atomically(report, lambda file: file.write(text.encode()))
        else:
            _output.emit(text)
    if trace:
        write_atomically(trace, partial(write_trace, timelines(logs), f"predicted for {machine}"))
