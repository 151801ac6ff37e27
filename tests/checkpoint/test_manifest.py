"""Stored state is found by its ids, and an older format is migrated whole or not at all."""

import json
import subprocess
import sys

import duckdb
import pytest
from support import ROOT, append, assert_close, every, flags, query, refusal, run_rows
from support.thaw import expected, finish, thaw

import ubik_duck
from ubik_duck.api.inspection import describe_job
from ubik_duck.checkpoint.records import FORMAT_VERSION

EXTREMES = "SELECT k, min(v) AS lo, max(v) AS hi FROM e GROUP BY k"


def edit_manifest(path, change, *statements):
    with duckdb.connect(path) as con:
        manifest = json.loads(query(con, "SELECT manifest FROM job.ubik.job")[0][0])
        change({column["name"]: column for column in manifest[0]["columns"]})
        con.execute("; ".join([*statements, "UPDATE job.ubik.job SET manifest = ?"]), [json.dumps(manifest)]).fetchall()


@pytest.fixture
def job(tmp_path):
    source = append(tmp_path / "e.ndjson", [{"k": "a", "v": 1}, {"k": "a", "v": 9}])
    run_rows(EXTREMES, source, checkpoint=tmp_path / "job.duckdb")
    append(source, [{"k": "a", "v": 5}])
    return {"sql": EXTREMES, "source": source, "checkpoint": tmp_path / "job.duckdb"}


def test_columns_that_another_planner_numbered_otherwise_are_found(job):
    def swap(columns):
        columns["__c0"]["id"], columns["__c1"]["id"] = columns["__c1"]["id"], columns["__c0"]["id"]

    edit_manifest(job["checkpoint"], swap, "UPDATE job.ubik.aggregate_1_0 SET __c0 = __c1, __c1 = __c0")
    assert run_rows(**job) == [("a", 1, 9)]


def test_state_of_something_else_is_refused(job):
    edit_manifest(job["checkpoint"], lambda columns: columns["__c1"].update(id="of another call"))
    before = job["checkpoint"].read_bytes()
    assert "max(v)" in refusal("CHECKPOINT_JOB_MISMATCH", run_rows, **job).message
    assert job["checkpoint"].read_bytes() == before


def test_the_letter_case_of_a_type_may_change_and_that_of_a_json_key_may_not(tmp_path):
    source, job = append(tmp_path / "e.ndjson", [{"v": 1, "j": {"A": 1, "a": 100}}]), tmp_path / "job.duckdb"
    sql = "SELECT sum(v::DOUBLE), max(j.A::INT) FROM e HAVING sum(v::double) > 0"
    assert run_rows(sql, source, checkpoint=job, schema="j JSON") == [(1, 1)]
    append(source, [{"v": 2}])
    assert run_rows(sql.replace("DOUBLE", "double"), source, checkpoint=job, schema="j JSON") == [(3, 1)]
    refusal("CHECKPOINT_JOB_MISMATCH", run_rows, sql.lower(), source, checkpoint=job, schema="j JSON")


def version(path):
    with duckdb.connect(path, read_only=True) as con:
        return query(con, "SELECT format_version FROM job.ubik.job")[0][0]


def stored_files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(("old", "name"), every(4, [(1, "plain"), (1, "hop"), (2, "hop"), (2, "sharded_windows")]))
@pytest.mark.slow
def test_reading_or_refusing_an_older_version_leaves_it_as_it_is(old, name, tmp_path, monkeypatch):
    job = thaw(f"v{old}", name, tmp_path)
    monkeypatch.chdir(tmp_path)
    before = stored_files(tmp_path)
    assert describe_job("job.duckdb")["format_version"] == old
    with ubik_duck.stream(**job) as stream:
        open_groups = stream.snapshot()
    assert len(open_groups) and open_groups == ubik_duck.connect().sql("FROM ubik_state('job.duckdb')").to_arrow_table()
    refusal("CHECKPOINT_JOB_MISMATCH", run_rows, **job | {"emit": "updates"})
    assert stored_files(tmp_path) == before


@pytest.mark.parametrize("old", every(2, range(1, FORMAT_VERSION)))
@pytest.mark.slow
def test_a_kill_during_the_migration_loses_nothing(old, tmp_path, monkeypatch):
    job, right = thaw(f"v{old}", "hop", tmp_path), expected(f"v{old}", "hop")
    monkeypatch.chdir(tmp_path)
    options = list(flags({name: value for name, value in job.items() if name not in ("sql", "source")}))
    versions = []
    for step in (5, 6):  # just before the migration's commit, and just after
        command = [
            sys.executable,
            ROOT / "tests/crash/victim.py",
            str(step),
            "--from",
            job["source"],
            job["sql"],
            *options,
        ]
        assert subprocess.run(command).returncode == -9
        versions.append(version("job.duckdb"))
    assert versions == [old, FORMAT_VERSION]
    assert_close(finish(job), right["outcome"])
