"""Reads what nccl-tests and hccl_test print, into the cells of our own table."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from mc2emu._operators import COLLECTIVES
from mc2emu.calibration._launch_line import LAUNCHER, Launch

Cells = dict[str, str]

# Both name a program after its collective, with or without the underscores.
_OPS = {op.replace("_", ""): op for op in COLLECTIVES}
_OPS |= dict.fromkeys(["alltoallv", "alltoallvc"], "all_to_all")
_OP_IN_NAME = re.compile(f"({'|'.join(_OPS)})(?!v)")
# A program is named after some collective, or is followed by its flags.
_PROGRAM = re.compile(r"(?<![\w-])(\w+?)_(perf|perf_mpi|test)(?!\S)")
_COLLECTIVE_WORD = re.compile("reduce|gather|scatter|all_?to_?all|cast|send|recv|cube")
# What Open MPI, Slurm, MPICH or a log put before a line; Open MPI also within one.
_TAG = re.compile(r"\[\S*,\d+\]<std(?:out|err)>:|^\s*(?:\d+:|\[\d+\]|\d{4}-\d\d-\d\dT\S+)\s")
# NCCL's log may begin in the middle of a row, with no space before the host's name. That
# starts with a letter, or is a container's 12 hexadecimal digits.
_NCCL_LOG = re.compile(
    r"(?:(?<=N/A)|(?<![A-Za-z/]))(?:[A-Za-z][\w.-]{0,99}|[\da-f]{12})"
    r":\d+:\d+ \[\d+\] .{0,99}NCCL [A-Z]+ .*"
)
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d$")
_FAILURE = re.compile(r"check result failed|Out of bounds values\s*:\s*0*[1-9]", re.IGNORECASE)
_CHECK_FAILED = "the benchmark's own check failed, so its times are not valid"
_BANNER = re.compile(r"#\s+nThread (\d{1,9}) nGpus (\d{1,9})")
_RANK = re.compile(r"#\s+Rank\s+(\d+)\s+Group\s+(\d+).* on\s+(\S+)|#\s+Rank\s+(\d+).* on\s+(\S+)")
_NCCL_HEADER = re.compile(r"#\s+size\s+count\s")
_HCCL_HEADER = re.compile(r"data_size\(Bytes\).*time\(us\)")
# An operator for any other type is timed as for float32 of the same bytes.
_TYPES = {"half": "float16", "fp16": "float16", "bfloat16": "bfloat16", "bfp16": "bfloat16"}
_SIMULATED_US = "1000.00"


@dataclass
class _Printout:
    """The output of one run of a benchmark program, as far as it has been read."""

    common: Cells = field(default_factory=dict)  # the op and the dtype, which apply to all rows
    launch: Launch = field(default_factory=Launch)
    hosts: dict[int, str] = field(default_factory=dict)  # of the ranks of the first group
    has_groups: bool = False
    columns: list[str] = field(default_factory=list)
    rows: dict[int, Cells] = field(default_factory=dict)


def is_printed(lines: Sequence[str]) -> bool:
    """Tell whether some line is the table header of nccl-tests or hccl_test."""
    return any(_NCCL_HEADER.search(line) or _HCCL_HEADER.search(line) for line in lines)


def printed_rows(lines: Sequence[str], ranks: str | None) -> dict[int, Cells]:
    """Return the rows of every run, by line number, with only the cells that the output gives.

    `ranks` is the user's number of ranks, for the runs that do not give theirs.
    """
    runs, start, interrupted = [_Printout()], "", False
    for number, text in enumerate(lines, 1):
        text, logs = _NCCL_LOG.subn("", _TAG.sub(" ", text))
        interrupted |= bool(logs)
        if not (line := f"{start} {text}".strip()):
            continue
        follows_log = number < len(lines) and _NCCL_LOG.search(lines[number])
        is_cut = (interrupted or follows_log) and _is_part_of_a_row(line, runs[-1].columns)
        if start := line.removesuffix("\\") if is_cut or line.endswith("\\") else "":
            continue
        interrupted = False
        try:
            _read_line(line, number, runs)
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
    if start:
        raise ValueError(f"line {len(lines)}: the output ends in the middle of a line")
    users_ranks = None if ranks is None else int(ranks)
    return {number: cells for run in runs for number, cells in _finished(run, users_ranks)}


def op_in(name: str) -> Cells:
    """Return the collective that a file is named after, if any."""
    found = _OP_IN_NAME.search(re.sub(r"[_-]", "", name.lower()))
    return {"op": _OPS[found[1]]} if found else {}


def _read_line(line: str, number: int, runs: list[_Printout]) -> None:
    if "host time, on this CPU" in line:
        raise ValueError("this table is from mc2emu bench, which measured no NPU; give NPU times")
    if _FAILURE.search(line):
        raise ValueError(_CHECK_FAILED)
    program = next(filter(_is_benchmark, _PROGRAM.finditer(line)), None)
    rank, banner = _RANK.search(line), _BANNER.search(line)
    header = _NCCL_HEADER.search(line) or _HCCL_HEADER.search(line)
    is_new = rank or banner or LAUNCHER.search(line) or (program and "concluded" not in line)
    if runs[-1].rows and (header or is_new):
        # hccl_test's output may follow again, under one pasted command.
        runs.append(_Printout() if is_new else _Printout(dict(runs[-1].common), runs[-1].launch))
    run = runs[-1]
    if program:
        run.common["op"] = _OPS.get(program[1].replace("_", ""), program[1])
        if "Collective test" not in line:
            flags = line[program.end() :]
            run.launch = Launch.read(line[: program.start()], flags, program[2] == "test")
            if dtype := re.search(r"\s(?:-d|--datatype)[\s=]+(\w+)", flags):
                run.common["dtype"] = _TYPES.get(dtype[1], "float32")
    elif banner:
        run.launch.per_process = int(banner[1]) * int(banner[2])
    elif rank:
        run.has_groups |= rank[2] not in (None, "0")
        if rank[2] in (None, "0"):
            run.hosts[int(rank[1] or rank[4])] = rank[3] or rank[5]
    elif header:
        run.columns = [x for x in _fields(line[header.start() :].lstrip("#")) if x != "timestamp"]
        if "cputime" in run.columns:
            raise ValueError("cputime is the host's time to launch; run the benchmark without -C 1")
    elif run.columns and (cells := _row(_fields(_TIMESTAMP.sub("", line)), run.columns)):
        run.rows[number] = cells


def _is_benchmark(program: re.Match[str]) -> bool:
    return bool(
        _COLLECTIVE_WORD.search(program[1])
        or re.match(r"\s+--?[a-z]", program.string[program.end() :])
    )


def _is_part_of_a_row(line: str, columns: list[str]) -> bool:
    return _is_row(fields := _fields(line)) and len(fields) < len(columns) - 1


def _is_row(fields: list[str]) -> bool:
    return len(fields) > 1 and all(re.fullmatch(r"\d[\d.e+]*", x) for x in fields[:2])


def _fields(line: str) -> list[str]:
    return line.replace("|", " ").replace(":", " ").split()


def _row(fields: list[str], columns: list[str]) -> Cells | None:
    """Parse a table row. Return None for any other line."""
    if not _is_row(fields):
        return None
    # Old versions print no redop for a gather, and hccl_test may print no check_result.
    missing = len(columns) - len(fields)
    if missing == 1 and "redop" in columns:
        columns = [name for name in columns if name != "redop"]
    elif missing and not (missing == 1 and columns[-1] == "check_result"):
        raise ValueError(f"the row has {len(fields)} fields, and its header {len(columns)}")
    named = list(zip(columns, fields, strict=False))
    for name, value in named:
        if (name == "#wrong" and value not in ("0", "N/A")) or value.lower() == "failed":
            raise ValueError(_CHECK_FAILED)
    # nccl-tests prints the out-of-place time first.
    time = next(value for name, value in named if "time" in name)
    dtype = {"dtype": _TYPES.get(dict(named)["type"], "float32")} if "type" in columns else {}
    return {"bytes": fields[0], "time_us": time, **dtype} if fields[0] != "0" else None


def _finished(run: _Printout, ranks: int | None) -> Iterator[tuple[int, Cells]]:
    if len(run.rows) > 1 and all(row["time_us"] == _SIMULATED_US for row in run.rows.values()):
        raise ValueError(f"every time is {_SIMULATED_US} us, as HCCL's simulator prints it")
    common = run.common | run.launch.cells(ranks)
    if run.rows and (listed := len(run.hosts)):
        started = max(run.launch.ranks() or 0, max(run.hosts) + 1)
        if listed < started and not run.has_groups:
            raise ValueError(f"a run has {started} ranks, but only {listed} of its Rank lines")
        common |= {"ranks": str(listed), "servers": str(len(set(run.hosts.values())))}
    return ((number, common | cells) for number, cells in run.rows.items())
