"""The command for a person: tables, plain messages, and help with mistakes."""

import contextlib
import json
import os
import pty
import subprocess

import pytest
from support import UBIK, append, every, refusal, ubik, wait_until

import ubik_duck
from ubik_duck.api.command import arguments
from ubik_duck.options import DECLARED

pytestmark = pytest.mark.slow

TOTALS = "SELECT route, sum(latency_ms) AS ms FROM 'e.ndjson' GROUP BY route"


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    append("e.ndjson", [{"ts": "2026-01-01 00:00:00", "route": "\x1b[31m[red]", "latency_ms": 7}])


@contextlib.contextmanager
def on_terminal(*args):
    """Yield the process, and a function that returns all that it has shown."""
    (ours, theirs), shown = pty.openpty(), bytearray()
    os.set_blocking(ours, False)

    def read():
        with contextlib.suppress(OSError):
            while piece := os.read(ours, 65536):
                shown.extend(piece)
        return shown.decode()

    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "1"}
    with subprocess.Popen([*UBIK, *args], stdout=theirs, stderr=theirs, env=environment) as process:
        try:
            yield process, read
        finally:
            process.kill()


def shown_by(*args):
    with on_terminal(*args) as (process, read):
        process.wait()
        return read()


def test_a_followed_result_is_redrawn_in_place_and_text_stays_text():
    with on_terminal(TOTALS, "--follow") as (_, read):
        wait_until(lambda: "1 of 1 rows, from 1 read" in read())
        append("e.ndjson", [{"route": "b", "latency_ms": 5}])
        wait_until(lambda: "2 of 2 rows" in read())
        assert r"\x1b[31m[red]   7" in read() and "\x1b[31m" not in read() and "\x1b[1A" in read()


def test_no_output_brings_an_escape_code_to_the_terminal():
    assert "\\u001b[31m[red],7" in shown_by(TOTALS, "--output", "csv")


def test_an_error_marks_its_place():
    shown = shown_by("SELECT 1,\n rout FROM 'e.ndjson'")
    assert "    2 |  rout FROM 'e.ndjson'\r\n         ^^^^\r\n" in shown and "Did you mean route?" in shown


def test_a_run_into_a_sink_says_what_it_did():
    job = TOTALS, "--checkpoint", "job.duckdb", "--to", "duckdb://out.duckdb/t"
    assert "Read 1 row(s) and wrote 1 result(s)" in shown_by(*job)
    append("e.ndjson", [{"route": "b", "latency_ms": 5}] * 2)
    resumed, ended = map(json.loads, ubik(*job, "--verbose").stderr.splitlines())
    assert (resumed["event"], resumed["rows_in"], ended["event"], ended["read"]) == ("resumed", 1, "finished", 2)
    assert ubik("SELECT sum(ms) AS ms FROM ubik_view('job.duckdb')").stdout == '{"ms":17}\n'


def test_a_job_file_serves_python_and_the_commands(tmp_path):
    (tmp_path / "job.toml").write_text(
        'query = "SELECT count(*) AS n FROM e"\nsource = "e.ndjson"\ncheckpoint = "job.duckdb"'
    )
    assert ubik_duck.from_job("job.toml", threads=1).rows() == [{"n": 1}]
    assert json.loads(ubik("inspect", "job.toml").stdout)["rows_in"] == 1


@pytest.mark.parametrize(
    ("args", "said"),
    every(
        3,
        [
            ([TOTALS, "--folow"], "Did you mean --follow?"),
            (["inspct", "job.duckdb"], "Did you mean inspect?"),
            (["inspect", "jbo.duckdb"], "There is no checkpoint at"),
            (["SELECT latncy_ms, ts FROM 'e.ndjson'"], "Did you mean latency_ms?"),
        ],
    ),
)
def test_a_mistake_gets_its_own_hint(args, said):
    assert said in ubik(*args).stderr


def test_help_and_completion_have_every_flag():
    shown, script = arguments.for_job().format_help(), ubik("completion", "bash").stdout
    for flag in (f"--{name.replace('_', '-')}" for name in DECLARED):
        assert flag in shown and flag in script
    assert "(default: fail)" in shown and "exit status" in shown
    refusal("USAGE", arguments.command_of, ["hlp"])


def test_a_followed_glob_says_that_its_folder_is_missing():
    with pytest.warns(UserWarning, match="/lgos does not exist"):
        ubik_duck.stream("SELECT v FROM e", "lgos/*.ndjson", follow=True, schema="v INT").start().close()
