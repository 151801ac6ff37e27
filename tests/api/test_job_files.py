import json
import os

import pytest
from support import append, at, read_ndjson, refusal, ubik

from ubik_duck.api.job_file import read_job
from ubik_duck.connectors.secrets import Secrets


@pytest.fixture
def read(tmp_path):
    def settings(text, **flags):
        (tmp_path / "job.toml").write_text(text)
        return read_job(str(tmp_path / "job.toml"), flags, Secrets())

    return settings


def test_a_job_runs_from_any_folder(tmp_path):
    home = tmp_path / "a [job]"
    (home / "in").mkdir(parents=True)
    append(home / "in" / "1.ndjson", [at(1, k=1, v=5), at(2, k=1, v=6), "{broken"])
    (home / "names.csv").write_text("k,name\n1,one\n")
    (home / "q.sql").write_text("SELECT name, sum(v) AS total FROM e JOIN names USING (k) GROUP BY name")
    lines = [
        'query_file = "q.sql"', 'checkpoint = "job.duckdb"', 'to = "${UNSET}"', 'rejects = "bad.ndjson"', "stats = true",
        "[tables]", 'names = "names.csv"', "[streams.e]", 'source = "${FOLDER}/*.ndjson"', 'on_error = "skip"',
    ]  # fmt: skip
    (home / "job.toml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    done = ubik("--job", "a [job]/job.toml", "--to", "out.ndjson", cwd=tmp_path, env=os.environ | {"FOLDER": "in"})
    assert json.loads(done.stderr.splitlines()[-1])["rows_in"] == 3
    assert read_ndjson(tmp_path / "out.ndjson") == [{"name": "one", "total": 11}]
    assert (home / "job.duckdb").exists() and (home / "bad.ndjson").exists()


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("to", "out.csv", "HERE/out.csv"),
        ("to", "file://out.csv", "file://HERE/out.csv"),
        ("to", "parquet://out", "parquet://HERE/out"),
        ("to", "duckdb://out.duckdb/t", "duckdb://HERE/out.duckdb/t"),
        ("to", "duckdb:///data/out.duckdb/t", "duckdb:///data/out.duckdb/t"),
        ("to", "kafka://127.0.0.1:1/t", "kafka://127.0.0.1:1/t"),
        ("source", "-", "-"),
        ("source", "~/e.csv", os.path.expanduser("~/e.csv")),
        ("kafka_config", "client.properties", "HERE/client.properties"),
        ("query", "SELECT '$${A}', $1", "SELECT '${A}', $1"),
    ],
)
def test_paths_are_the_files(read, tmp_path, key, written, meant):
    assert read(f'{key} = "{written}"')[key] == meant.replace("HERE", str(tmp_path))


def test_flags_overrule_only_what_they_name(read):
    text = 'query_file = "q.sql"\nfollow = true\n[streams]\na = "/a"\nb = {source = "${UNSET}", max_skew = "1h"}'
    assert read(text, query="FROM a", follow=False, streams={"b": "b.csv"}) == {
        "query": "FROM a",
        "follow": False,
        "streams": {"a": {"source": "/a"}, "b": {"source": "b.csv", "max_skew": "1h"}},
        "tables": {},
    }


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('watermark-delay = "1s"', "Did you mean watermark_delay"),
        ('[streams.a]\nsorce = "a"', "Did you mean source"),
        ('[streams.a]\ncheckpoint = "a"', "above the first"),
        ('source = "${UNSET}"', "no variable UNSET"),
        ('source = ["a", "b"]', "must be a string"),
        ("streams.a = 1", "must be a string"),
        ('query = "a"\nquery_file = "b"', "both"),
        ("source = e.csv", "line 1"),
    ],
)
def test_a_mistake_is_named(read, text, words):
    error = refusal("USAGE", read, text)
    assert words in str(error) and "job.toml" in error.message


def test_a_checkpoint_gets_no_secret(read, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "hunter2")
    error = refusal("USAGE", read, "query = \"SELECT '${DB_PASSWORD}'\"", checkpoint="job.duckdb")
    assert "DB_PASSWORD" in error.message and "hunter2" not in str(error)
    settings = read('checkpoint = "j"\n[streams.a.kafka_config]\n"sasl.password" = "${DB_PASSWORD}"')
    assert settings["streams"]["a"]["kafka_config"] == {"sasl.password": "hunter2"}


def test_an_error_shows_no_secret(tmp_path):
    (tmp_path / "job.toml").write_text('query = "FROM e"\nsource = "e.csv"\nthreads = "${A_TOKEN}"')
    done = ubik("--job", tmp_path / "job.toml", env=os.environ | {"A_TOKEN": "hunter\\2"})
    assert done.returncode == 2 and "${A_TOKEN}" in done.stderr and "hunter" not in done.stderr
