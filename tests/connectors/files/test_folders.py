"""Folders of files that differ from one another."""

import duckdb
from support import oracle, query, refusal, run_rows


def test_parquet_has_the_columns_and_types_that_duckdb_finds(tmp_path):
    rows = """SELECT i, CASE WHEN i > 0 THEN i % 3 END AS n, DATE '2026-01-01' + (i % 2)::INT AS day, 'a/b ' || i % 2 AS k,
        CASE WHEN i <> 4 THEN to_months(i::INT) + to_days(2) + to_milliseconds(4_000_000 * i) END AS span FROM range(9) t(i)"""
    duckdb.connect().execute(f"COPY ({rows}) TO ? (FORMAT parquet, PARTITION_BY (n, day, k))", [str(tmp_path / "t")])
    sql = "SELECT i, n, day, k, span FROM t ORDER BY i"
    assert run_rows(sql, tmp_path / "t") == query(oracle(), f"WITH t AS ({rows}) {sql}")


def test_a_csv_file_without_the_others_header_is_refused(tmp_path):
    (tmp_path / "1.csv").write_text("k,amount\na,1\n")
    (tmp_path / "2.csv").write_text("b,5\nc,6\n")
    assert "2.csv" in refusal("SOURCE_ERROR", run_rows, "SELECT sum(amount) FROM t", tmp_path).message
