"""`reset` removes a job, and nothing else."""

import json
import os
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pytest
from support import append, every, read_ndjson, refusal, thaw, ubik
from support.delta import Delta
from support.jobs import SUMS, OutTable, TableJob
from support.postgres import PostgresTable
from support.s3 import ParquetOnS3

import ubik_duck
from ubik_duck.connectors.files.text_sink import TextFile

long = pytest.mark.long
PAIRS = ("a", 1), ("b", 2)


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.fixture(params=["duckdb", pytest.param("postgres", marks=long), pytest.param("delta", marks=long)])
def table(request, tmp_path):
    if request.param == "postgres":
        server = request.getfixturevalue("postgres")
        table = PostgresTable(server)
        if password := urlsplit(table.to).password:
            request.getfixturevalue("monkeypatch").setenv("PGPASSWORD", unquote(password))
        return table
    return Delta(tmp_path / "out") if request.param == "delta" else OutTable(tmp_path / "out.duckdb")


def test_removes_the_jobs_files_and_keeps_its_sink(tmp_path):
    job = TableJob(tmp_path, SUMS)
    rows = job.run(*PAIRS)
    (tmp_path / "job.duckdb.shards" / "1").mkdir(parents=True)
    for name in ("lock", "sock", "shards/1/0.duckdb"):
        (tmp_path / f"job.duckdb.{name}").touch()
    assert str(job.checkpoint) in ubik_duck.reset(job.checkpoint)["removed"]
    assert sorted(os.listdir(tmp_path)) == ["e.ndjson", "out.duckdb"]
    assert job.rows() == rows
    assert ubik_duck.reset(job.checkpoint) == {"removed": [], "left": []}


def test_refuses_a_running_job_and_other_files(tmp_path):
    job = TableJob(tmp_path, SUMS)
    with job.stream(*PAIRS, follow=True) as stream:
        next(filter(None, steps := stream._live()))
        refusal("STATE_LOCKED", ubik_duck.reset, job.checkpoint, sinks=True)
        steps.close()
    (tmp_path / "e.ndjson.lock").write_text("another program's")
    before = {name: (tmp_path / name).read_bytes() for name in files_in(tmp_path)}
    for path in (job.source, job.table.path, tmp_path):
        refusal("CHECKPOINT_READ_FAILED", ubik_duck.reset, path)
    assert {name: (tmp_path / name).read_bytes() for name in files_in(tmp_path)} == before


def test_a_table_that_the_job_made_is_dropped(tmp_path, table):
    job = TableJob(tmp_path, SUMS, table)
    job.check(*PAIRS)
    job.check(("a", 5))
    if isinstance(table, Delta):
        table.open().optimize.compact()
        (table.path / "_notes.txt").touch()
    assert not ubik_duck.reset(job.checkpoint, sinks=True)["left"]
    if isinstance(table, Delta):
        assert os.listdir(table.path) == ["_notes.txt"]
    elif isinstance(table, OutTable):
        assert not table.run("FROM duckdb_tables()")
    else:
        assert table.run("SELECT to_regclass('out'), count(*) FROM ubik_deliveries") == [(None, 0)]
    TableJob(tmp_path, "SELECT v, k, 1 AS one FROM e", table).check()


@long
def test_a_users_table_is_only_emptied(tmp_path, table):
    if isinstance(table, Delta):
        table.deltalake.DeltaTable.create(table.uri, pa.schema({"k": pa.string(), "v": pa.int64()}))
    else:
        table.run("CREATE TABLE out (k VARCHAR, v BIGINT)")
    job = TableJob(tmp_path, "SELECT k, v FROM e", table)
    job.check(*PAIRS)
    ubik_duck.reset(job.checkpoint, sinks=True)
    assert table.rows() == []
    job.check()


@long
def test_a_table_with_others_rows_is_left(tmp_path, table):
    job = TableJob(tmp_path, "SELECT k, v FROM e", table)
    job.check(*PAIRS)
    if isinstance(table, Delta):
        table.open().update({"v": "v + 1"})
    else:
        table.run("INSERT INTO out VALUES ('mine', 0)")
    rows = job.rows()
    assert len(ubik_duck.reset(job.checkpoint, sinks=True)["left"]) == 1
    assert job.rows() == rows


@long
def test_a_table_in_the_checkpoint_goes_only_with_sinks(tmp_path):
    job = TableJob(tmp_path, SUMS, OutTable(tmp_path / "job.duckdb"))
    job.check(*PAIRS)
    assert "main.out" in refusal("USAGE", ubik_duck.reset, job.checkpoint).message
    job.execute("CREATE TABLE mine (n INT)")
    assert "main.mine" in refusal("USAGE", ubik_duck.reset, job.checkpoint, sinks=True).message
    job.execute("DROP TABLE mine")
    ubik_duck.reset(job.checkpoint, sinks=True)
    assert files_in(tmp_path) == ["e.ndjson"]


@long
def test_parquet_files_and_rejects_go_and_other_files_stay(tmp_path):
    options = {"partition_by": "k", "on_error": "skip", "rejects": tmp_path / "rejects.ndjson"}
    job = TableJob(tmp_path, SUMS, to=f"parquet://{tmp_path}/p", **options)
    append(job.source, ["{torn"])
    job.stream(*PAIRS).run()
    (tmp_path / "p" / "k=a" / "mine.parquet").write_text("mine")
    assert len(files_in(tmp_path)) == 6
    ubik_duck.reset(job.checkpoint, sinks=True)
    assert files_in(tmp_path) == ["e.ndjson", "p/k=a/mine.parquet"]
    assert os.listdir(tmp_path / "p") == ["k=a"]


@pytest.mark.parametrize("emit", ["final", pytest.param("changes", marks=long)])
def test_a_text_file_goes_with_a_delivery_that_was_not_recorded(tmp_path, monkeypatch, emit):
    job = TableJob(tmp_path, SUMS, to=str(out := tmp_path / "out.csv"), emit=emit)
    with monkeypatch.context() as patch:
        patch.setattr(TextFile, "receipt", lambda *_: os.close(-1))
        refusal("SINK_ERROR", job.stream(*PAIRS).run)
    assert out.read_text()
    assert str(out) in ubik_duck.reset(job.checkpoint, sinks=True)["removed"]
    job.stream().run()
    append(out, ["mine,1"])
    assert str(out) in ubik_duck.reset(job.checkpoint, sinks=True)["left"][0]
    assert out.read_text().endswith("mine,1\n")


def test_the_checkpoint_outlasts_a_failure(tmp_path, monkeypatch):
    (db := OutTable(tmp_path / "db.duckdb")).run("CREATE TABLE t AS SELECT 1 AS n")
    checkpoint, out, calls = tmp_path / "job.duckdb", tmp_path / "out.ndjson", []
    ubik_duck.stream("FROM t", f"duckdb://{db.path}/t", checkpoint=checkpoint, to=str(out)).run()

    def release(rest, job_id, position):
        calls.append((rest, len(job_id), "digest" in position))
        if len(calls) == 1:
            raise ubik_duck.UbikError("SOURCE_ERROR", "The server is away.")
        return ["the slot"]

    monkeypatch.setattr("ubik_duck.connectors.duckdb.source.release", release, raising=False)
    refusal("SOURCE_ERROR", ubik_duck.reset, checkpoint, sinks=True)
    assert read_ndjson(out) == [{"n": 1}]
    assert ubik_duck.reset(checkpoint, sinks=True)["removed"] == ["the slot", str(out), str(checkpoint)]
    assert calls == [(f"{db.path}/t", 32, True)] * 2


@long
def test_the_command(tmp_path):
    job = TableJob(tmp_path, SUMS, to=str(tmp_path / "out.ndjson"))
    job.stream(*PAIRS).run()
    done = ubik("reset", job.checkpoint, "--sinks")
    assert json.loads(done.stdout) == {"removed": [str(tmp_path / "out.ndjson"), str(job.checkpoint)], "left": []}


@long
@pytest.mark.parametrize("scheme", ["parquet", "delta"])
def test_on_s3(tmp_path, s3, scheme):
    job = TableJob(tmp_path, SUMS, to=f"{scheme}://s3://{(place := ParquetOnS3(s3)).prefix}")
    job.stream(*PAIRS).run()
    assert place.files()
    ubik_duck.reset(job.checkpoint, sinks=True)
    assert not place.files()
    job.stream().run()


@pytest.mark.parametrize(
    ("version", "name"),
    every(
        8,
        [
            ("v1", "csv_unacknowledged"),
            *(("v2", name) for name in ("ndjson_torn", "partitions_unacknowledged", "table_staged", "sharded_join")),
            *(("v2", name) for name in ("delta_unacknowledged", "own_table_undelivered")),
        ],
    ),
)
def test_older_formats(tmp_path, monkeypatch, version, name):
    job = thaw.thaw(version, name, tmp_path)
    monkeypatch.chdir(tmp_path)
    assert not ubik_duck.reset(job["checkpoint"], sinks=True)["left"]
    assert not list(tmp_path.glob("job.duckdb*"))
    if "shards" not in job:
        ubik_duck.stream(**job).run()


@long
def test_a_topic_is_left(tmp_path, cluster):
    job = thaw.thaw("v2", "kafka_undelivered", tmp_path, cluster)
    assert "topic" in ubik_duck.reset(tmp_path / job["checkpoint"], sinks=True)["left"][0]
