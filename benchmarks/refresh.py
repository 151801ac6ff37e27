"""A materialized view of a connection's own table, against running its query."""

import itertools
import tempfile

import ubik_duck

from . import data
from .measure import clocked

QUERIES = {
    "a sum by 1,000 keys": "SELECT k, sum(v) FROM t GROUP BY k",
    "the same over a slow Python function": "SELECT k, sum(score(v)) FROM t GROUP BY k",
}
CHANGES = ["SELECT 1", "INSERT INTO t FROM t LIMIT 10", "UPDATE t SET v = v + 1 WHERE rowid < 10"]
SCORE = "score", lambda v: sum(range(v % 1000)), [int], int


def _as_relation(con, sql, checkpoint):
    return con.execute("FROM ubik_stream(?, checkpoint := ?)", [sql, checkpoint]).fetchall()


def _as_kept_table(con, sql, checkpoint):
    ubik_duck.stream(f"CREATE TABLE m AS {sql}", con=con, checkpoint=checkpoint).run()
    return con.execute("FROM ubik_view(?, 'm')", [checkpoint]).fetchall()


def refresh(args):
    ubik_duck.register_function(*SCORE)
    print("| Query | Kept as | DuckDB | First read | After ten new rows | After ten updated |\n" + "|---" * 6 + "|")
    ways = {"`ubik_stream`": _as_relation, "a script's table": _as_kept_table}
    for (name, sql), (way, read) in itertools.product(QUERIES.items(), ways.items()):
        print(f"| {name} | {way} | {' | '.join(f'{each:.2f} s' for each in _times(sql, read, args.rows // 10))} |")


def _times(sql, read, count):
    with ubik_duck.connect().create_function(*SCORE) as con, tempfile.TemporaryDirectory(dir=data.CACHE) as folder:
        con.execute(f"CREATE TABLE t AS SELECT i % 1000 AS k, i AS v FROM range({count}) r(i)")
        rows, times = [], []
        for change in CHANGES:
            con.execute(change).fetchall()
            times.append(clocked(lambda: rows.append(read(con, sql, f"{folder}/view.duckdb"))))
            whole = clocked(lambda: rows.append(con.sql(sql).fetchall()))
            assert sorted(rows[-1]) == sorted(rows[-2])
    return whole, *times
