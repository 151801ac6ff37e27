"""The docs' examples run, and their lists are complete."""

import os
import pty
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, every, oracle, ubik

import ubik_duck
from ubik_duck.api import metrics
from ubik_duck.options import DECLARED
from ubik_duck.udaf import factory, registry

PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(language):
    found = ((name, re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)) for name, text in PAGES.items())
    return [pytest.param(block, id=name) for name, page in found for block in page]


@pytest.fixture
def folder(tmp_path):
    for name in ("examples", "sql"):
        (tmp_path / name).symlink_to(ROOT / name)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("block", every(4, blocks("python")))
def test_python_examples_run(block, folder):
    done = subprocess.run([sys.executable, "-c", block], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("block", every(7, blocks("sh")))
def test_commands_print_what_is_shown(block, folder):
    command, *shown = block.splitlines()
    assert ubik(*shlex.split(command)[1:], cwd=folder).stdout.splitlines() == [line[2:] for line in shown]


@pytest.mark.slow
@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if "```console\n$ " in text])
def test_a_session_on_a_terminal_shows_what_the_page_does(page, folder):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    session = "".join(re.findall(r"```console\n(.*?)```", PAGES[page], re.DOTALL))
    for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", session, re.MULTILINE):
        ours, theirs = pty.openpty()
        subprocess.run(command, shell=True, cwd=folder, stdout=theirs, env=environment, check=True)
        if shown:
            assert os.read(ours, 65536).decode().replace("\r", "") == shown, command


def test_alerts_name_only_metrics_that_exist():
    alerts = (ROOT / "examples" / "service" / "alerts.yml").read_text()
    names = set(re.findall(r"ubik_\w+", " ".join(re.findall(r"expr: .*", alerts))))
    assert names and names <= metrics._OF_EACH_STREAM.keys() | metrics._OF_THE_JOB.keys()


def test_each_suffix_has_a_true_example():
    con, page = oracle(), PAGES["combinators.md"]
    con.execute(re.search(r"```sql\n(.*?)```", page, re.DOTALL)[1]).fetchall()
    examples = re.findall(r"^\| (\w+) \|.*`(.+)` \| `(.+)` \|$", page, re.MULTILINE)
    assert [suffix for suffix, _, _ in examples] == list(factory.SUFFIXES)
    for _, call, result in examples:
        assert ubik_duck.sql(con, f"SELECT coalesce(({call})::VARCHAR, 'NULL') FROM t").fetchall()[0] == (result,)


def test_every_option_name_aggregate_and_code_is_listed():
    source = "".join(path.read_text() for path in ROOT.glob("ubik_duck/**/*.py"))
    for name in [*DECLARED, *ubik_duck.__all__, *re.findall(r'UbikError\(\s*"([A-Z_]+)"', source)]:
        assert f"`{name}" in PAGES["interface.md"]
    assert all(f"`{entry.name}`" in PAGES["aggregates.md"] for entry in registry.definitions() if entry.version is None)
