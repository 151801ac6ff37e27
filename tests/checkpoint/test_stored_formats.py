"""Checkpoints and State values of every format version go on as if this release had written them."""

import importlib
import inspect
import itertools
import json
import pkgutil

import duckdb
import pyarrow as pa
import pytest
import support.kafka
from pyarrow import parquet
from support import append, assert_close, every, oracle, rows_of, run_rows
from support.jobs import follow_until
from support.thaw import FORMATS, STOPPED_AFTER, VERSIONS, arguments, expected, finish, names, server_for, thaw

import ubik_duck
from ubik_duck import operators
from ubik_duck.operators.base import Operator


@pytest.fixture(scope="module")
def cluster():
    with support.kafka.cluster(real=False) as stand_in:
        yield stand_in


@pytest.fixture
def server(name, request):
    return server_for(name) and request.getfixturevalue(server_for(name))


def test_the_version_that_this_release_writes_is_frozen(tmp_path):
    ubik_duck.stream("FROM e", append(tmp_path / "e.ndjson", [{"i": 1}]), checkpoint=tmp_path / "job.duckdb").rows()
    with duckdb.connect(tmp_path / "job.duckdb") as con:
        ((current,),) = con.sql("SELECT format_version FROM job.ubik.job").fetchall()
    assert set(VERSIONS) == {f"v{number}" for number in range(1, current + 1)}


JOBS = [[(version, name) for name in names(version)] for version in VERSIONS]


@pytest.mark.parametrize(("version", "name"), every(14, itertools.chain(*JOBS)))
def test_a_checkpoint_resumes(version, name, tmp_path, monkeypatch, server):
    job, right = thaw(version, name, tmp_path, server), expected(version, name)
    monkeypatch.chdir(tmp_path)
    outcome = finish(job, server, relation=right["relation"], stopped_after=right["stopped_after"])
    assert_close(outcome, right["outcome"])


def fills_a_table_by_default(name):
    job = arguments("v2", name)
    return "emit" not in job and job.get("to", "").startswith(("duckdb://", "postgresql://"))


@pytest.mark.parametrize("name", every(22, filter(fills_a_table_by_default, names("v2"))))
def test_a_backfilled_table_can_be_followed(name, tmp_path, monkeypatch, server):
    """Following turns a result that waited for a flush into changes. The last run closes the windows."""
    job, right = thaw("v2", name, tmp_path, server), expected("v2", name)
    monkeypatch.chdir(tmp_path)
    with ubik_duck.stream(**job | {"follow": True}) as stream:
        follow_until(stream, right["outcome"]["counts"]["rows_in"])
    assert_close(finish(job, server), right["outcome"])


def is_one_result(name):
    """Return whether a job's sink has just its result, however its runs end."""
    job = arguments("v2", name)
    return (
        "emit" not in job and job.get("to", "").endswith(("/results", ".csv", ".ndjson")) and "GROUP BY" in job["sql"]
    )


@pytest.mark.parametrize("name", every(22, filter(is_one_result, names("v2"))))
def test_a_released_job_goes_on_with_provisional_results(name, tmp_path, monkeypatch, server):
    job, right = thaw("v2", name, tmp_path, server), expected("v2", name)
    monkeypatch.chdir(tmp_path)
    assert_close(finish(job | {"flush": None}, server), right["outcome"])


@pytest.mark.parametrize(("version", "name"), every(5, (job for job in itertools.chain(*JOBS) if "sharded" in job[1])))
@pytest.mark.usefixtures("inline_ray")
def test_shards_resume_as_shards(version, name, tmp_path, monkeypatch):
    job, right = thaw(version, name, tmp_path), expected(version, name)
    monkeypatch.chdir(tmp_path)
    files = sorted(tmp_path.glob("job.duckdb.shards/*/*.duckdb"))
    assert_close(finish(job | {"executor": "ray", "shards": len(files)}), right["outcome"])


@pytest.mark.long
def test_every_operator_has_a_fixture(tmp_path, monkeypatch):
    version, planned = VERSIONS[-1], set()
    for name in (name for name in names(version) if not server_for(name)):
        job = thaw(version, name, tmp_path / name)
        monkeypatch.chdir(tmp_path / name)
        with ubik_duck.stream(**job | {"checkpoint": None, "to": None}) as stream:
            planned.update(*(type(operator).__mro__ for operator in stream._job.plan.graph.operators))
    modules = (
        importlib.import_module(each.name)
        for each in pkgutil.iter_modules(operators.__path__, f"{operators.__name__}.")
    )
    kinds = {kind for module in modules for _, kind in inspect.getmembers(module, inspect.isclass)}
    assert {kind for kind in kinds if issubclass(kind, Operator)} - planned == {
        operators.sharing.Stored
    }  # only evolve uses it


@pytest.mark.parametrize("version", every(3, VERSIONS))
def test_states_merge_with_new_ones(version, tmp_path):
    events = FORMATS / version / "events.ndjson"
    old, lines = parquet.read_table(FORMATS / version / "states.parquet"), events.read_text().splitlines()
    calls = old.column_names[1:]

    def grouped(items):
        return f"SELECT k, {', '.join(items)} FROM e GROUP BY k ORDER BY k"

    states = grouped(f'{call.replace("(", "State(", 1)} AS "{call}"' for call in calls)
    new = ubik_duck.stream(states, append(tmp_path / "e.ndjson", lines[STOPPED_AFTER:])).arrow()
    con = oracle()
    con.register("e", pa.concat_tables([old, new.cast(old.schema)]))
    merged = ubik_duck.sql(con, grouped(f'{call.split("(")[0]}Merge("{call}")' for call in calls)).to_arrow_table()
    assert_close(rows_of(merged), run_rows(grouped(calls), events, on_error="skip"))


@pytest.mark.parametrize("version", every(3, VERSIONS))
def test_a_hyperloglog_knows_its_values_again(version):
    """It hashes DuckDB's text of a value. If that text changed, the value would be counted twice."""
    home = FORMATS / version
    types, old = json.loads((home / "hyperloglogs.json").read_text()), parquet.read_table(home / "hyperloglogs.parquet")
    states = ", ".join(f"approx_count_distinctState({each['sql']}) AS c{i}" for i, each in enumerate(types.values()))
    new = ubik_duck.stream(f"SELECT {states} FROM e", home / "orderly.ndjson").arrow()
    con = oracle()
    con.register("e", pa.concat_tables([old, new.cast(old.schema)]))
    merges = ", ".join(f"approx_count_distinctMerge({name})" for name in old.column_names)
    (counts,) = ubik_duck.sql(con, f"SELECT {merges} FROM e").fetchall()
    assert dict(zip(types, counts, strict=True)) == {kind: each["distinct"] for kind, each in types.items()}
