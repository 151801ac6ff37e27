"""The docs' examples run, and their lists are complete."""

import re
import shlex
import subprocess
import sys

import pytest
from support import ROOT, every, oracle, ubik

import ubik_duck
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


@pytest.mark.parametrize("block", every(4, blocks("python")))
def test_python_examples_run(block, folder):
    done = subprocess.run([sys.executable, "-c", block], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("block", every(7, blocks("sh")))
def test_commands_print_what_is_shown(block, folder):
    command, *shown = block.splitlines()
    assert ubik(*shlex.split(command)[1:], cwd=folder).stdout.splitlines() == [line[2:] for line in shown]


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
