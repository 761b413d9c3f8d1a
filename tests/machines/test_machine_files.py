import dataclasses
import re

import pytest

from mc2emu import Machine, predict_collective
from mc2emu.machines._files import BUILTIN_MACHINES, as_toml, parse_machine

from support import ROOT

SOC = '\U0001f680 "910\\B"\x7f\n'


@pytest.fixture
def machine_of(tmp_path):
    def read(text):
        (tmp_path / "mine.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return parse_machine(tmp_path / "mine.toml")

    return read


def test_a_file_of_the_first_layout_opens_and_claims_nothing():
    machine = parse_machine(ROOT / "tests" / "data" / "version1.toml")
    assert machine == Machine(name="version1", cube_cores=7, l2_mib=64.5)
    got = predict_collective("all_reduce", shape=8, format="int4", ranks=3, machine=machine)
    assert (got.refusals, len(got.uncalibrated)) == ((), 1)


def test_a_fit_with_no_limits_opens_whole_with_or_without_its_comments(machine_of):
    text = (ROOT / "tests" / "data" / "version1_fitted.toml").read_text()
    for machine in machine_of(text), machine_of(re.sub("#.*", "", text)):
        assert (machine.cube_efficiency, machine.fused_link_share) == (1.806, 14.35)
        assert [scope.op for scope in machine.measured] == ["all_gather_matmul"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cube_efficiency = 90.0  # fitted, from 0.9", "for 90%, write 0.9"),
        ("version = 2\n[measured.all_reduce]\nranks = [2]", r"begin each table with \[\[measured"),
        ("version = 3", "version 3; a later mc2emu may read it"),
    ],
)
def test_no_comment_lifts_a_limit_and_a_version_has_one_layout(machine_of, text, message):
    with pytest.raises(ValueError, match=message):
        machine_of(f'base = "atlas-a2"\n{text}')


def test_a_fit_with_engines_and_no_version_predicts_what_it_did(machine_of):
    machine = parse_machine(ROOT / "tests" / "data" / "version1_engines.toml")
    call = {"format": "bf16", "ranks": 16, "algorithm": "auto", "machine": machine}
    times = [predict_collective("all_gather", shape=n, **call).time_us for n in (1024, 1 << 22)]
    assert times == pytest.approx([6.375958416963158, 635.1040999567283], rel=1e-12)
    assert "\nversion = 2\n" in (text := as_toml(machine, "", {}))
    assert machine_of(text) == dataclasses.replace(machine, name="mine")


def test_numbers_and_names_as_people_type_them(machine_of):
    text = """
        base = "atlas-a2"
        cube_cores = "1,024"
        ranks_per_server = 2.0
        topology = "Switch"
        [accepts.all_reduce]
        ranks = [2.0]
        bytes = {min = 1.0, max = "1,048,576"}
    """
    machine = machine_of(text)
    assert (machine.cube_cores, machine.ranks_per_server, machine.topology) == (1024, 2, "switch")
    assert machine.accepts[0].limits == (("ranks", (2,)), ("bytes", (1, 1 << 20, 1)))


def test_a_bom_and_windows_line_ends(machine_of):
    assert machine_of(b"\xef\xbb\xbfcube_cores = 7\r\nl2_mib = 64 # MiB\r\n").l2_mib == 64


def test_a_base_gives_all_but_what_was_measured_on_it(machine_of):
    base = parse_machine("atlas-a3")
    wanted = dataclasses.replace(base, name="mine", l2_mib=1, measured=())
    assert machine_of('base = "Atlas-A3"\nl2_mib = 1') == wanted


def test_a_constant_over_a_base_holds_for_its_engines_unless_one_is_given_its_own(machine_of):
    def small_us(machine):
        call = {"shape": 64, "format": "bf16", "ranks": 8, "machine": machine}
        return predict_collective("all_gather", **call).time_us

    head = "base = 'atlas-a3-aiv'\ncollective_launch_us = 1000\n"
    rest = small_us(machine_of(head)) - 1000
    assert 0 < rest < small_us("atlas-a3-aiv")
    own = machine_of(head + "[engines.aiv]\ncollective_launch_us = 70")
    assert small_us(own) == pytest.approx(70 + rest)


def test_names_in_a_table_may_be_spelt_as_anywhere_else(machine_of):
    table = "[accepts.all_reduce]\ndtype = ['BF16']\nalgorithm = ['FullMesh']\nformat = ['Plain']"
    machine = machine_of(f"base = 'atlas-a2'\n{table}")
    call = {"shape": 8, "ranks": 2, "machine": machine}
    verdicts = [
        predict_collective("all_reduce", format=f, **call).refusals for f in ("bf16", "fp16")
    ]
    assert verdicts == [(), ("all_reduce takes dtype bfloat16, not float16",)]


@pytest.mark.parametrize("name", BUILTIN_MACHINES)
@pytest.mark.parametrize("changes", [{}, {"accepts": ()}, {"accepts": None}])
def test_a_written_machine_reads_back(machine_of, name, changes):
    machine = dataclasses.replace(parse_machine(name), name="mine", soc=SOC, **changes)
    assert machine_of(as_toml(machine, "a note", {"step_us": "another"})) == machine


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cube_cores = 7", "missing key 'l2_mib'"),
        ("link_gbps = 7", "unknown key 'link_gbps'; did you mean link_gb_per_s"),
        ("cube_cores = 'seven'\nl2_mib = 1", "cube_cores must be a whole number"),
        ("cube_cores 7", "line 1"),
        ("base = 'a4'", "base must be one of"),
        (b"\xff\xfec\0", "is not UTF-8"),
        *(
            (f"base = 'atlas-a2'\n{text}", message)
            for text, message in [
                ("link_gb_per_s = 0", "link_gb_per_s must be above"),
                ("step_us = -1", "step_us must be above 0"),
                ("step_us = nan", "step_us must be above 0"),
                ("cube_efficiency = 90", "at most 1, got 90; for 90%, write 0.9"),
                ("cube_efficiency = 1.5 # fitted; was 0.9", "cube_efficiency is a fraction"),
                ("fused_link_share = 58", "fused_link_share is a fraction"),
                ("l2_penalty = 30", "l2_penalty is a fraction"),
                ("contention = 5", "contention is a fraction"),
                ("cube_cores = 2.5", "cube_cores must be a whole number"),
                ("cube_cores = '1.000'", "cube_cores must be a whole number"),
                ("cube_cores = true", "cube_cores cannot be true"),
                ("topology = 'cube'", "one of mesh, switch, torus"),
                ("[accepts.all_reduce]\ndtype = ['bf17']", "all_reduce.dtype: dtype 'bf17' is not"),
                ("[engines.x]\nstep_us = -1", "engines.x.step_us must be above 0"),
                ("[engines.x]\nstep_us = true", "engines.x.step_us cannot be true"),
                ("[engines.x]\ntopology = 'mesh'", "unknown key 'engines.x.topology'"),
                ("[auto]\nengine = 'host'", "begin each with"),
                ("[[auto]]\nengine = 'host'", "auto.ops must be a list"),
                ("[[auto]]\nops = ['allgather']", "did you mean all_gather"),
                ("[[auto]]\nops = ['all_gather']\nengine = 'x'", "there is no engine 'x'"),
                ("[[auto]]\nops = ['all_gather']\nalgorithm = 'x'", "algorithm must be one of"),
                ("[measured.all_reduce]\nrows = 3", "median_error must be a number"),
                ("accepts = 3", "accepts must be a table"),
                ("[accepts.allreduce]", "unknown key 'accepts.allreduce'; did you mean all_reduce"),
                ("[accepts.all_reduce]\nranks = 8", "accepts.all_reduce.ranks must be a list"),
                ("[measured.all_reduce]\nm = {min = 2, max = 1}", "all_reduce.m.max must be at"),
            ]
        ),
    ],
)
def test_a_bad_file_is_named_with_its_key(machine_of, text, message):
    with pytest.raises(ValueError, match=f"mine.toml.*{message}"):
        machine_of(text)


def test_a_version_1_file_that_tunes_the_aiv_engines_is_in_aiv_mode(machine_of):
    engines = "[engines.aiv]\nstep_us = 1"
    assert machine_of(f"base = 'atlas-a3'\n{engines}").mode == "aiv"
    assert machine_of(f"version = 2\nbase = 'atlas-a3'\n{engines}").mode == "default"
    assert machine_of("base = 'atlas-a3'").mode == "default"


def test_a_version_1_file_with_hccls_collectives_has_those_with_a_root(machine_of):
    machine = machine_of("cube_cores = 1\nl2_mib = 1\n[accepts.all_gather]\nranks = [2]")
    call = {"shape": 8, "format": "float16", "ranks": 2, "machine": machine}
    assert predict_collective("broadcast", **call).refusals == ()
