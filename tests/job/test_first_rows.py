"""Jobs that start before their source has a row, or a column has a value."""

import threading

import duckdb
import pyarrow as pa
import pytest
from pyarrow import parquet
from support import append, at, every, query, run_rows

import ubik_duck

ROW = at(1, k="a", p=1.5, tags=["x"])


def run(folder, sql, rows, to):
    source = append(folder / "e.ndjson", rows)
    return ubik_duck.stream(sql, source, checkpoint=folder / "job.duckdb", to=to).run()


def test_a_csv_sink_gets_the_header_of_the_first_rows(tmp_path):
    for rows in ([], [{"u": 9, "p": 1.5}]):
        run(tmp_path, "FROM e", rows, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == "u,p\n9,1.5\n"


@pytest.mark.parametrize("first", [[], [{"k": "a", "p": None}]], ids=["empty", "null"])
@pytest.mark.parametrize("select", every(4, ["p", "sum(p)", "max(p)", "avgMerge(avg)"]))
@pytest.mark.slow
def test_a_table_takes_the_type_of_the_first_value(tmp_path, first, select):
    sql = f"SELECT k, {select.replace('Merge(avg)', 'State(p)')} AS avg FROM e" + " GROUP BY k" * ("(" in select)
    for rows in (first, [{"k": "b", "p": 1.5}]):
        run(tmp_path, sql, rows, f"duckdb://{tmp_path}/out.duckdb/results")
    with duckdb.connect(tmp_path / "out.duckdb") as con:
        column = select if "Merge" in select else "avg"
        assert ubik_duck.sql(con, f"SELECT {column} FROM results WHERE k = 'b'").fetchall() == [(1.5,)]


def test_states_in_a_table_widen_with_their_argument(tmp_path):
    job = {"sql": "SELECT k, avgState(p) AS s FROM e GROUP BY k", "checkpoint": tmp_path / "job.duckdb"}
    for row, kind in (({"k": "a", "p": 1}, "BIGINT"), ({"k": "b", "p": 1.5}, "DOUBLE")):
        source = append(tmp_path / "e.ndjson", [row])
        ubik_duck.stream(source=source, schema={"p": kind}, to=f"duckdb://{tmp_path}/out.duckdb/results", **job).run()
    with duckdb.connect(tmp_path / "out.duckdb") as con:
        assert ubik_duck.sql(con, "SELECT avgMerge(s) FROM results").fetchall() == [(1.25,)]


def test_a_parquet_sink_warns_of_a_new_type(tmp_path):
    run(tmp_path, "SELECT p FROM e", [{"p": None}], f"parquet://{tmp_path}/out")
    with pytest.warns(UserWarning, match="union_by_name"):
        run(tmp_path, "SELECT p FROM e", [{"p": 1.5}], f"parquet://{tmp_path}/out")
    files = f"read_parquet('{tmp_path}/out/*.parquet', union_by_name := true)"
    assert query(duckdb.connect(), f"SELECT p::DOUBLE FROM {files}") == [(None,), (1.5,)]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT k FROM TUMBLE(e, ts, INTERVAL 1 MINUTE) QUALIFY row_number() OVER (PARTITION BY window_start ORDER BY p) = 1",
        "SELECT any_value(k) FROM e, unnest(tags) x(t) GROUP BY t, TUMBLE(ts, INTERVAL 2 MINUTE)",
    ],
)
def test_windows_over_an_empty_source(tmp_path, sql):
    job = {"sql": sql, "source": append(tmp_path / "e.ndjson", []), "checkpoint": tmp_path / "job.duckdb"}
    assert run_rows(**job) == []
    append(job["source"], [ROW])
    assert run_rows(**job) == [("a",)]


@pytest.mark.parametrize("sql", ["SELECT maxArray(tags) FROM e", "SELECT max(t) FROM e, unnest(tags) x(t)"])
def test_a_list_that_has_only_been_null(tmp_path, sql):
    job = {"sql": sql, "source": append(tmp_path / "e.ndjson", [{"tags": None}]), "checkpoint": tmp_path / "job.duckdb"}
    assert run_rows(**job) == [(None,)]
    append(job["source"], [ROW])
    assert run_rows(**job) == [("x",)]


@pytest.mark.parametrize("sql", ["FROM e", "SELECT a, b FROM e"])
def test_parquet_that_comes_into_an_empty_folder_keeps_all_its_columns(sql, tmp_path):
    with ubik_duck.stream(sql, tmp_path, follow=True) as stream:
        threading.Timer(0.2, write_parquet, [tmp_path]).start()
        assert next(iter(stream)).to_pylist() == [{"a": 1, "b": "x"}]


def write_parquet(folder):
    parquet.write_table(pa.table({"a": [1], "b": ["x"]}), folder / "e.tmp")
    (folder / "e.tmp").rename(folder / "e.parquet")


def test_nested_fields_of_a_file_that_is_still_empty(tmp_path):
    sql = "SELECT o.k, sum(o.inner.v) AS total FROM e GROUP BY o.k, TUMBLE(o.ts, INTERVAL 1 MINUTE)"
    source = append(tmp_path / "e.ndjson", [])
    assert run_rows(sql, source) == []
    with ubik_duck.stream(sql, source, follow=True) as stream:
        append(source, [{"o": at(second, k="a", inner={"v": 2})} for second in (1, 2, 61)])
        assert next(iter(stream)).to_pylist() == [{"k": "a", "total": 4}]
