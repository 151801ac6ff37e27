"""The changes of a result, folded after every commit, are DuckDB's answer over the rows so far."""

import collections
import random

import duckdb
import pyarrow as pa
import pytest
from support import ROOT, append, assert_close, at, every, in_any_order, oracle, query, refusal, rows_of
from support.cases import read_cases

import ubik_duck

SCHEMA = "ts TIMESTAMP, id BIGINT, k VARCHAR, g BIGINT, v BIGINT, x DOUBLE"
TOTALS = "(SELECT k, g, count(*) AS n, sum(v) AS total, sum(x) AS real FROM e GROUP BY k, g)"
# DuckDB leaves ties open. `{tie}` is nothing for the stream, and for the oracle what makes the first arrival win.
QUERIES = [
    "SELECT k, count(*) AS n FROM e GROUP BY k ORDER BY n DESC, k LIMIT 2",
    "SELECT g, sum(v) AS s FROM e GROUP BY g ORDER BY s, g LIMIT 2 OFFSET 1",
    "FROM e QUALIFY row_number() OVER (PARTITION BY k ORDER BY ts DESC{tie}) = 1",
    "FROM (SELECT id, k, row_number() OVER (PARTITION BY k ORDER BY v DESC{tie}) AS r FROM e) WHERE r <= 2",
    "SELECT id, g FROM e QUALIFY rank() OVER (PARTITION BY g % 2 ORDER BY v) < 3 AND id % 3 > 0",
    "SELECT DISTINCT ON (k) k, id FROM e ORDER BY k, v DESC{tie}",
    "SELECT id, v FROM e ORDER BY v DESC{tie} LIMIT 3 OFFSET 2",
    "SELECT id, v FROM e ORDER BY v",
    "SELECT k, g FROM e GROUP BY k, g HAVING sum(v) > 0",
    "SELECT sum(v) AS s FROM e GROUP BY k",
    "SELECT count(*), median(v), avg(x) FROM e WHERE g = 1",
    "SELECT k, g, sum(x) FROM e GROUP BY ROLLUP (k, g)",
    "SELECT DISTINCT k, v > 0 FROM e",
    f"SELECT DISTINCT n FROM {TOTALS}",
    f"SELECT sum(total), max(total), min(real), count(*) FROM {TOTALS} WHERE total > 0",
    f"SELECT n, count(*) AS c, list(k ORDER BY k) AS ks FROM {TOTALS} GROUP BY n",
    f"SELECT n, count(*) AS c FROM {TOTALS} GROUP BY n ORDER BY c DESC, n LIMIT 2",
    f"SELECT k, n % 2, max(real) FROM {TOTALS} GROUP BY k, CUBE (n % 2)",
    f"SELECT k, g, total FROM {TOTALS} QUALIFY dense_rank() OVER (PARTITION BY k ORDER BY total DESC) = 1",
    f"SELECT k, unnest(range(n % 3)) AS i FROM {TOTALS}",
    f"SELECT max(c) FROM (SELECT k, count(*) AS c FROM {TOTALS} WHERE total < 0 GROUP BY k)",
    f"SELECT DISTINCT ON (g) g, k FROM {TOTALS} ORDER BY g, total, k",
    "SELECT k, sum(v) / sum(sum(v) + 1000) OVER () AS share FROM e GROUP BY k",
    "SELECT id, count(*) OVER (PARTITION BY k) AS n, max(v) OVER (PARTITION BY k, g) AS m FROM e",
    "SELECT id, sum(v) OVER (PARTITION BY g ORDER BY v, id), ntile(3) OVER (PARTITION BY g ORDER BY id) FROM e",
    "SELECT g, sum(v) FROM (FROM e QUALIFY row_number() OVER (PARTITION BY k ORDER BY id DESC) = 1) GROUP BY g",
    "SELECT sum(v), count(*) FROM (FROM e ORDER BY v DESC, id LIMIT 4)",
    "SELECT k, count(*) FROM (SELECT DISTINCT k, g FROM e) GROUP BY k HAVING count(*) % 2 = 1",
    "PIVOT (SELECT k, g, v FROM e) ON k IN ('a', 'c'), g IN (0, 1) USING sum(v)",
    f"PIVOT {TOTALS} ON g IN (0, 1, NULL) USING max(n), sum(total) AS s GROUP BY k ORDER BY k LIMIT 3",
    "SELECT 2 AS two, id, v FROM e ORDER BY two, id DESC LIMIT 2",
    f"SELECT arg_max(k, real), max(a + 1) FROM (SELECT *, NULL AS a FROM {TOTALS})",
]
MINUTES = "(SELECT {window} AS w, k, count(*) AS n, sum(v) AS s FROM e GROUP BY ALL)"
OVER_WINDOWS = [
    f"FROM {MINUTES} ORDER BY s DESC, w, k LIMIT 3",
    f"SELECT k, max(n), sum(s) FROM {MINUTES} GROUP BY k",
    f"SELECT k, arg_max(w, s * 1000 - minute(w)) FROM {MINUTES} GROUP BY k",
    f"SELECT w, k, n - avg(n) OVER (PARTITION BY k) FROM {MINUTES}",
    f"SELECT w, count(*) FROM (FROM {MINUTES} QUALIFY rank() OVER (PARTITION BY k ORDER BY s) = 1) GROUP BY w",
]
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
OTHER_SEEDS = [pytest.param(seed, sql, marks=pytest.mark.long) for seed in (1, 2) for sql in QUERIES]


def random_rows(rng, count):
    def maybe(value):
        return None if rng.random() < 0.1 else value

    return [
        at(i // 2 * 17, id=i, k=maybe(rng.choice("abcd")), g=maybe(rng.randrange(3)), v=maybe(rng.randint(-4, 4)))
        | {"x": rng.random()}
        for i in range(count)
    ]


def fold(result, batch):
    """A commit's changes are net, and its deletes come first and are exact."""
    changes = [(op, repr(row), tuple(row)) for op, *row in rows_of(batch)]
    assert [op for op, *_ in changes] == sorted(op for op, *_ in changes)
    deleted, inserted = ({text for op, text, _ in changes if op == wanted} for wanted in ("delete", "insert"))
    assert not deleted & inserted
    for op, text, row in changes:
        result[text].append(row) if op == "insert" else result[text].pop()


def check(sql, seed, tmp_path, *, kept="true"):
    rng, con, source = random.Random(seed), oracle(), tmp_path / "e.ndjson"
    rows, result, done = random_rows(rng, 36), collections.defaultdict(list), 0
    con.execute(f"CREATE TABLE every ({SCHEMA})").fetchall()
    con.from_arrow(pa.Table.from_pylist(rows)).insert_into("every")
    streaming = sql.format(tie="", window="TUMBLE(ts, INTERVAL 1 MINUTE)")
    one_shot = sql.format(tie=", id", window="time_bucket(INTERVAL 1 MINUTE, ts)")

    def compare(count):
        so_far = f"WITH e AS (FROM every WHERE id < {count} QUALIFY count(*) OVER () > 0 AND {kept}) FROM ({one_shot})"
        got = [row for copies in result.values() for row in copies]
        assert_close(in_any_order(got), in_any_order(query(con, so_far)), f"after {count} rows")

    for end in (rng.randint(1, 8), rng.randint(9, 25), len(rows)):
        append(source, rows[done:end])
        options = {"schema": SCHEMA, "emit": "changes", "flush": False, "batch_rows": rng.choice([2, 5, 11])}
        with ubik_duck.stream(streaming, source, checkpoint=tmp_path / "job.duckdb", **options) as stream:
            for batch in stream:
                fold(result, batch)
                compare(stream.stats.rows_in)
        compare(done := end)


@pytest.mark.parametrize(("seed", "sql"), [*every(8, [(0, sql) for sql in QUERIES]), *OTHER_SEEDS])
def test_folded_changes_are_duckdbs_answer(sql, seed, tmp_path, monkeypatch):
    monkeypatch.setattr("ubik_duck.operators.scopes._UNSORTED_ROWS", 6)
    check(sql, f"{seed} {sql}", tmp_path)


@pytest.mark.parametrize("seed", every(20, range(60)))
def test_changing_steps_compose(seed, tmp_path):
    rng, sql = random.Random(seed), "SELECT k, g, v FROM e"
    for layer in rng.sample(LAYERS, rng.randint(2, 5)):
        sql = layer.format(sql)
    check(sql, seed, tmp_path)


@pytest.mark.parametrize("sql", every(3, OVER_WINDOWS))
def test_changes_over_closed_windows(sql, tmp_path):
    check(sql, sql, tmp_path, kept="ts < date_trunc('minute', max(ts) OVER ())")


@pytest.mark.parametrize(
    "case", every(8, list(read_cases(ROOT / "sql" / "any_select.sql"))), ids=lambda case: case.name
)
def test_any_select_gives_duckdbs_answer_at_the_flush_and_live(case, tmp_path):
    rows, con, result = random_rows(random.Random(1), 30), oracle(), collections.defaultdict(list)
    con.execute(f"CREATE TABLE e ({SCHEMA})").fetchall()
    con.from_arrow(pa.Table.from_pylist(rows)).insert_into("e")
    source, options = append(tmp_path / "e.ndjson", rows), {"schema": SCHEMA, "batch_rows": 11}
    final, expected = ubik_duck.stream(case.sql, source, **options).arrow(), con.sql(case.sql).to_arrow_table()
    assert final.column_names == expected.column_names
    for batch in ubik_duck.stream(case.sql, source, emit="changes", **options):
        fold(result, batch)
    for got in (rows_of(final), [row for copies in result.values() for row in copies]):
        assert_close(in_any_order(got), in_any_order(rows_of(expected)))


def test_arrival_order_over_retractions_is_refused(tmp_path):
    source = append(tmp_path / "e.ndjson", random_rows(random.Random(0), 3))
    error = refusal("NOT_SUPPORTED", ubik_duck.stream, f"SELECT first(n) FROM {TOTALS}", source, follow=True)
    assert "ORDER BY" in error.hint


@pytest.mark.parametrize(("sql", "most"), [(QUERIES[2], 5), (QUERIES[3], 10), (QUERIES[5], 5), (QUERIES[6], 5)])
def test_rows_that_cannot_come_back_are_not_kept(sql, most, tmp_path):
    source, job = append(tmp_path / "e.ndjson", random_rows(random.Random(0), 200)), tmp_path / "job.duckdb"
    ubik_duck.stream(sql.format(tie=""), source, checkpoint=job, emit="changes", batch_rows=100).arrow()
    assert query(duckdb.connect(job), "SELECT count(*) FROM ubik.keep_1_rows") == [(most,)]


@pytest.mark.parametrize(
    ("sql", "state"),
    [
        (
            "SELECT count(*) FROM e GROUP BY TUMBLE(ts, INTERVAL 1 MINUTE)",
            "bounded: it is freed as the watermark moves",
        ),
        (
            "SELECT count(*) FROM (SELECT DISTINCT ON (id) * FROM e) GROUP BY TUMBLE(ts, INTERVAL 1 MINUTE)",
            "unbounded, in deduplication",
        ),
        ("FROM e ORDER BY v LIMIT 3", "bounded"),
        ("SELECT max(unbounded) FROM (SELECT v AS unbounded FROM e)", "bounded"),
        (QUERIES[0], "unbounded, in aggregate_1, keep_1"),
    ],
)
def test_explain_names_the_steps_whose_state_grows(sql, state, tmp_path):
    source = append(tmp_path / "e.ndjson", random_rows(random.Random(0), 3))
    with ubik_duck.stream(sql, source, follow=True) as stream:
        assert f"\nstate         {state}\n" in stream.explain()
