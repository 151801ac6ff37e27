"""A materialized view of a connection's own table, against running its query."""

import tempfile

import ubik_duck

from . import data
from .measure import clocked

QUERIES = {
    "a sum by 1,000 keys": "SELECT k, sum(v) FROM t GROUP BY k",
    "the same over a Python function of about 5 µs a row": "SELECT k, sum(score(v)) FROM t GROUP BY k",
}
CHANGES = ["SELECT 1", "INSERT INTO t FROM t LIMIT 10", "UPDATE t SET v = v + 1 WHERE rowid < 10"]


def refresh(args):
    function = "score", lambda v: sum(range(v % 1000)), [int], int
    ubik_duck.register_function(*function)
    print("| Query | DuckDB | First read | After ten new rows | After ten updated |\n|---|---|---|---|---|")
    for name, sql in QUERIES.items():
        with (
            ubik_duck.connect().create_function(*function) as con,
            tempfile.TemporaryDirectory(dir=data.CACHE) as folder,
        ):
            con.execute(f"CREATE TABLE t AS SELECT i % 1000 AS k, i AS v FROM range({args.rows // 10}) r(i)")
            view, rows, times = f"FROM ubik_stream('{sql}', checkpoint := '{folder}/view.duckdb')", [], []
            for change in CHANGES:
                con.execute(change).fetchall()
                times.append(clocked(lambda view=view, rows=rows: rows.append(con.sql(view).fetchall())))
                whole = clocked(lambda sql=sql, rows=rows: rows.append(con.sql(sql).fetchall()))
                assert sorted(rows[-1]) == sorted(rows[-2])
            print(f"| {name} | {' | '.join(f'{each:.3f} s' for each in (whole, *times))} |")
