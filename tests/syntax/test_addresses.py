"""A path or an address in FROM is a stream."""

import json

import pytest
from support import append, every, in_any_order, oracle, query, refusal, rows_of, ubik

import ubik_duck


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Orders").mkdir()
    append("Orders/a.ndjson", [{"k": "x", "v": 1}, {"k": "y", "v": 2}])
    append("Orders/b.ndjson", [{"k": "x", "v": 4}])
    append("names.csv", ["k,name", "x,ex"])
    append("it's.txt", ["1;007", "2;008"])
    oracle().sql("FROM 'names.csv'").write_parquet("names.parquet")


@pytest.mark.parametrize(
    "sql",
    every(
        2,
        [
            "SELECT k, sum(v) FROM 'Orders/*.ndjson' GROUP BY k",
            "SELECT names.name, o.v FROM 'Orders/*.ndjson' o JOIN 'names.csv' USING (k)",
            "FROM read_json('Orders/a.ndjson') WHERE k IN (SELECT k FROM read_parquet('names.parquet'))",
            "FROM read_json_auto(['Orders/a.ndjson', 'Orders/b.ndjson'], format = 'newline_delimited')",
            "FROM read_json('Orders/a.ndjson', columns = {'v': 'DOUBLE'})",
            "FROM read_csv('it''s.txt', sep := ';', header = false, columns = {'n': 'INT', 'code': 'VARCHAR'})",
            "SELECT read_csv.name FROM read_csv('names.csv', header = true)",
            "PIVOT 'Orders/*.ndjson' ON k IN ('x', 'y') USING sum(v)",
        ],
    ),
)
def test_a_path_is_read_as_duckdb_reads_it(sql):
    assert in_any_order(rows_of(ubik_duck.stream(sql).arrow())) == in_any_order(query(oracle(), sql))


@pytest.mark.slow
def test_the_command_needs_no_source_and_resumes():
    arguments = ["--checkpoint", "job.duckdb", "SELECT v FROM 'Orders/*.ndjson'"]
    assert len(ubik(*arguments).stdout.splitlines()) == 3
    append("Orders/c.ndjson", [{"k": "z", "v": 8}])
    assert json.loads(ubik(*arguments).stdout) == {"v": 8}
    assert ubik_duck.connect().sql("FROM ubik_state('job.duckdb')").fetchall() == []


def test_the_plugin_needs_no_source():
    assert ubik_duck.connect().execute("FROM ubik_stream(?)", ["SELECT name FROM 'names.csv'"]).fetchall() == [("ex",)]


def test_a_name_that_is_given_wins():
    assert ubik_duck.stream("FROM 'names.csv'", streams={"names.csv": [{"n": 1}]}).rows() == [{"n": 1}]
    assert len(ubik_duck.stream("FROM 'names.csv'", "names.csv").rows()) == 1
    assert ubik_duck.stream("SELECT name FROM e JOIN 'names.csv' USING (k)", [{"k": "x"}]).rows() == [{"name": "ex"}]


@pytest.mark.parametrize(
    ("code", "sql", "words"),
    [
        ("USAGE", "FROM orders", "FROM 'orders.ndjson'"),
        ("USAGE", "FROM 'kafka://me:hunter2@127.0.0.1:1/t'", "password"),
        ("SOURCE_ERROR", "FROM 'gone.csv'", "gone.csv"),
        ("NOT_SUPPORTED", "FROM read_csv('names.csv', filename = true)", "_file"),
        ("BIND_ERROR", "FROM 'names.csv', read_csv(name)", "constants"),
    ],
)
def test_refusals(code, sql, words):
    error = str(refusal(code, ubik_duck.stream, sql))
    assert words in error
    assert "hunter2" not in error
