"""The suites `changes`, `closed windows` and `flushed`: results that change, over a stream e of random rows."""

import collections
import random
from unittest import mock

import pyarrow as pa

import ubik_duck

from .. import append, assert_close, at, in_any_order, oracle, query, rows_of
from ..cases import spellings

SCHEMA = "ts TIMESTAMP, id BIGINT, k VARCHAR, g BIGINT, v BIGINT, x DOUBLE"
# Each takes and gives the columns k, g and v, and leaves no tie between rows that differ.
LAYERS = [
    "SELECT k, g, sum(v)::BIGINT AS v FROM ({}) GROUP BY k, g",
    "SELECT k, min(g) AS g, count(*) AS v FROM ({}) GROUP BY k HAVING count(*) % 3 > 0",
    "SELECT max(k) AS k, v % 3 AS g, count(DISTINCT g) AS v FROM ({}) GROUP BY 2",
    "SELECT k, g, max(v) AS v FROM ({}) GROUP BY ROLLUP (k, g)",
    "SELECT min(k) AS k, count(*) AS g, sum(v)::BIGINT AS v FROM ({})",
    "FROM ({}) QUALIFY row_number() OVER (PARTITION BY g ORDER BY v DESC, k) <= 2",
    "FROM ({}) QUALIFY rank() OVER (PARTITION BY k ORDER BY v) = 1",
    "SELECT k, g, sum(v) OVER (PARTITION BY k)::BIGINT AS v FROM ({})",
    "SELECT k, dense_rank() OVER (ORDER BY v) AS g, v FROM ({})",
    "FROM ({}) ORDER BY v DESC, k, g LIMIT 5",
    "SELECT DISTINCT k, g, v // 2 AS v FROM ({})",
    "SELECT DISTINCT ON (k) * FROM ({}) ORDER BY k, v, g",
    "FROM ({}) WHERE v <> 1",
    "SELECT k, unnest([g, v]) AS g, v FROM ({})",
]


def random_rows(rng, count):
    def maybe(value):
        return None if rng.random() < 0.1 else value

    return [
        at(i // 2 * 17, id=i, k=maybe(rng.choice("abcd")), g=maybe(rng.randrange(3)), v=maybe(rng.randint(-4, 4)))
        | {"x": rng.random()}
        for i in range(count)
    ]


def fold(result, batch):
    """Apply a commit's changes. They must be net, and its deletes must come first and be exact."""
    changes = [(op, repr(row), tuple(row)) for op, *row in rows_of(batch)]
    assert [op for op, *_ in changes] == sorted(op for op, *_ in changes)
    deleted, inserted = ({text for op, text, _ in changes if op == wanted} for wanted in ("delete", "insert"))
    assert not deleted & inserted
    for op, text, row in changes:
        result[text].append(row) if op == "insert" else result[text].pop()


def check_commits(sql, seed, folder, *, kept="true"):
    """Compare the folded changes with DuckDB's answer after every commit of three runs."""
    rng, con, source = random.Random(seed), oracle(), folder / "e.ndjson"
    rows, result, done = random_rows(rng, 36), collections.defaultdict(list), 0
    con.execute(f"CREATE TABLE every ({SCHEMA})").fetchall()
    con.from_arrow(pa.Table.from_pylist(rows)).insert_into("every")
    streaming, one_shot = spellings(sql)

    def compare(count):
        so_far = f"WITH e AS (FROM every WHERE id < {count} QUALIFY count(*) OVER () > 0 AND {kept}) FROM ({one_shot})"
        got = [row for copies in result.values() for row in copies]
        assert_close(in_any_order(got), in_any_order(query(con, so_far)), f"after {count} rows")

    for end in (rng.randint(1, 8), rng.randint(9, 25), len(rows)):
        append(source, rows[done:end])
        options = {"schema": SCHEMA, "emit": "changes", "flush": False, "batch_rows": rng.choice([2, 5, 11])}
        with ubik_duck.stream(streaming, source, checkpoint=folder / "job.duckdb", **options) as stream:
            for batch in stream:
                fold(result, batch)
                compare(stream.stats.rows_in)
        compare(done := end)


def after_every_commit(case, folder):
    with mock.patch("ubik_duck.operators.state._UNSORTED_ROWS", 6):
        check_commits(case.text, f"{case.seed} {case.one_line}", folder)


def as_windows_close(case, folder):
    check_commits(case.text, case.one_line, folder, kept="ts < date_trunc('minute', max(ts) OVER ())")


def at_the_flush_and_live(case, folder):
    rows, con, result = random_rows(random.Random(1), 30), oracle(), collections.defaultdict(list)
    con.execute(f"CREATE TABLE e ({SCHEMA})").fetchall()
    con.from_arrow(pa.Table.from_pylist(rows)).insert_into("e")
    source, options = append(folder / "e.ndjson", rows), {"schema": SCHEMA, "batch_rows": 11}
    final, expected = ubik_duck.stream(case.sql, source, **options).arrow(), con.sql(case.oracle).to_arrow_table()
    assert final.column_names == expected.column_names
    for batch in ubik_duck.stream(case.sql, source, emit="changes", **options):
        fold(result, batch)
    for got in (rows_of(final), [row for copies in result.values() for row in copies]):
        assert_close(in_any_order(got), in_any_order(rows_of(expected)))
