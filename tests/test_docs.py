"""The examples in the README and the manual work, and their links lead somewhere."""

import re
import shlex
import sys

import pytest

from support import ROOT, mpiexec, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith("mc2emu ")]


@pytest.mark.parametrize(
    "code", [code for page in PAGES for code in blocks(page, "python")], ids=len
)
def test_python_examples_print_what_their_comments_say(code, capsys):
    if "import torch" in code:
        pytest.importorskip("torch")
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^print\(.*\)  # (.*)", code, re.M)


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_commands_succeed(page, tmp_path):
    (tmp_path / "scripts").symlink_to(ROOT / "scripts")
    for command in commands(page):
        if command[1] == "exec":
            pytest.importorskip("torch")
        done = run(sys.executable, "-m", *command, cwd=tmp_path)
        assert done.returncode == 0, done.stderr


def sessions():
    """Yield each distinct command of the console blocks, with the lines that any page shows."""
    shown = {}
    for block in (block for page in PAGES for block in blocks(page, "console")):
        command, *lines = block.splitlines()
        shown.setdefault(command.removeprefix("$ "), set()).update(lines)
    for command, lines in shown.items():
        marks = [pytest.mark.torch] if re.search(" (exec|step) ", command) else []
        yield pytest.param(command, lines - {"...", ""}, marks=marks, id=command[:30])


@pytest.mark.parametrize(("command", "lines"), list(sessions()))
def test_the_output_shown_is_real(command, lines):
    if re.search(" (exec|step) ", command):
        pytest.importorskip("transformers" if "llama" in command else "torch")
    words = shlex.split(command)
    if words[0] == "mpiexec":
        words = [*mpiexec(words[2]), sys.executable, *words[4:]]
    else:
        words = [sys.executable, "-P", "-m", *words]
    if "--standalone" in words:
        words.insert(words.index("--standalone"), "--local-addr=127.0.0.1")
    done = run(*words, cwd=ROOT, timeout=300, env={"COLUMNS": "80"})
    assert done.returncode == 0, done.stderr
    assert not lines - {*done.stdout.splitlines(), *done.stderr.splitlines()}, done.stdout


def test_links():
    for page in *PAGES, ROOT / "CHANGELOG.md":
        for file, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists()
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                slugs = (re.sub(r"[^\w -]", "", heading.lower()) for heading in headings)
                assert anchor in [slug.replace(" ", "-") for slug in slugs]
