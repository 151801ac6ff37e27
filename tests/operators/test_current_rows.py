"""Inputs that change: the query sees the table that they describe."""

import random

import pyarrow as pa
import pytest
from support import append, at, every, folded, in_any_order, oracle, query, refusal, rows_of
from support.jobs import OutTable

import ubik_duck

pytestmark = pytest.mark.slow

QUERIES = [
    "SELECT id, k, v FROM e",
    "SELECT count(*) FROM e",
    "SELECT k FROM e WHERE v > 1",
    "SELECT k, sum(v)::BIGINT, max(v) FROM e GROUP BY k",
    "SELECT a.id, b.id FROM e a LEFT JOIN e b ON a.v = b.id",
    "SELECT id, rank() OVER (PARTITION BY k ORDER BY v) FROM e",
    "SELECT id FROM e a WHERE v >= (SELECT avg(v) FROM e b WHERE b.k = a.k)",
    "SELECT TUMBLE(ts, INTERVAL 1 MINUTE), count(*) FROM e GROUP BY 1",
    "SELECT k FROM e EXCEPT SELECT k FROM e WHERE v = 0",
    "SELECT DISTINCT v FROM e ORDER BY v LIMIT 2",
]


def random_row(rng):
    return at(rng.choice([0, 70]), id=rng.randrange(6), k=rng.choice(["a", "b", None]), v=rng.randrange(4))


def as_upserts(rng, table):
    row = random_row(rng)
    table[:] = [*(each for each in table if each["id"] != row["id"]), row]
    return row


def as_ops(rng, table):
    if table and rng.random() < 0.4:
        return {"_op": "delete"} | table.pop(rng.randrange(len(table)))
    table.append(row := rng.choice([random_row(rng), *table[:1]]))
    return {"_op": "insert"} | row


def as_keyed_ops(rng, table):
    if rng.random() < 0.3:
        number = rng.randrange(6)
        table[:] = [each for each in table if each["id"] != number]
        return {"_op": "delete", "id": number}
    return {"_op": "insert"} | as_upserts(rng, table)


FORMS = {as_upserts: {"changelog": "upsert", "key": "id"}, as_ops: {}, as_keyed_ops: {"changelog": "op", "key": "id"}}


@pytest.mark.parametrize(("sql", "form"), every(11, [(sql, form) for sql in QUERIES for form in FORMS]))
def test_each_run_gives_duckdbs_answer_over_the_table(tmp_path, sql, form):
    rng, table, sink, con = random.Random(sql), [], OutTable(tmp_path / "out.duckdb"), oracle()
    options = FORMS[form] | {"checkpoint": tmp_path / "job.duckdb", "to": sink.to}
    for emit_changes in (False, False, True, True):
        source = append(tmp_path / "e.ndjson", [form(rng, table) for _ in range(14)])
        with ubik_duck.stream(sql, source, follow=emit_changes, batch_rows=rng.choice([3, 20]), **options) as stream:
            follow_to_the_end(stream) if emit_changes else stream.run()
        con.execute("CREATE OR REPLACE TABLE e (ts TIMESTAMP, id BIGINT, k VARCHAR, v BIGINT)")
        con.executemany("INSERT INTO e VALUES ($ts, $id, $k, $v)", table) if table else None
        expected = query(con, sql.replace("TUMBLE(ts, INTERVAL 1 MINUTE)", "time_bucket(INTERVAL 1 MINUTE, ts)"))
        assert in_any_order(sink.rows()) == in_any_order(expected)


def follow_to_the_end(stream):
    steps = stream._live()
    while next(steps) or stream.stats.backlog:
        pass


@pytest.mark.parametrize("name", ["changes.ndjson", "changes.csv"])
def test_one_job_feeds_another(tmp_path, name):
    top = "SELECT k, sum(v) AS s FROM e GROUP BY k ORDER BY s DESC LIMIT 2"
    for rows, expected in (([("a", 1), ("b", 2)], 3), ([("c", 9), ("a", 4)], 14)):
        source = append(tmp_path / "e.ndjson", [{"k": k, "v": v} for k, v in rows])
        ubik_duck.stream(top, source, emit="changes", checkpoint=tmp_path / "first.duckdb", to=tmp_path / name).run()
        second = ubik_duck.stream(
            "SELECT sum(s) AS total FROM top", tmp_path / name, checkpoint=tmp_path / "second.duckdb"
        )
        assert second.rows() == [{"total": expected}]


def test_op_is_a_plain_column_if_the_query_names_it_or_changelog_is_none():
    rows = [{"_op": "insert", "v": 1}, {"_op": "delete", "v": 1}]
    assert ubik_duck.stream("FROM e", rows).rows() == []
    assert ubik_duck.stream("SELECT _op, v FROM e", rows).rows() == rows
    assert ubik_duck.stream("FROM e", rows, changelog="none").rows() == rows


def test_a_source_that_is_empty_at_first_may_turn_out_to_have_changes(tmp_path):
    source, sink = append(tmp_path / "e.ndjson", []), OutTable(tmp_path / "out.duckdb")
    for rows in ([], [{"_op": "insert", "v": 1}, {"_op": "insert", "v": 2}], [{"_op": "delete", "v": 1}]):
        ubik_duck.stream("SELECT v FROM e", append(source, rows), checkpoint=tmp_path / "job.duckdb", to=sink.to).run()
    assert sink.rows() == [(2,)]


def test_a_row_that_comes_again_changes_nothing():
    rows = pa.table({"id": [1, 1, 1], "v": [5, 5, 6], "other": [1, 2, 3]})
    changes = ubik_duck.stream("SELECT id, v FROM e", rows, changelog="upsert", key="id", emit="changes", batch_rows=1)
    assert rows_of(changes.arrow()) == [("insert", 1, 5), ("delete", 1, 5), ("insert", 1, 6)]


def test_a_deleted_keys_state_is_freed():
    rows = [{"_op": op, "id": number} for number in range(50) for op in ("insert", "delete")]
    with ubik_duck.stream("SELECT id, count(*) FROM e GROUP BY id", rows, emit="changes", batch_rows=7) as stream:
        assert folded(rows_of(stream.arrow())) == []
        assert stream.stats.state_rows == 0


@pytest.mark.parametrize("batch_rows", [1, 9])
def test_a_delete_of_a_row_that_was_never_seen_is_a_bad_row(batch_rows):
    ops = [("insert", 1), ("delete", 2), ("insert", 2), ("delete", 1), ("delete", 1), ("insert", 1)]
    rows = pa.table({"_op": [op for op, _ in ops], "v": [v for _, v in ops]})
    error = refusal("BAD_ROW", ubik_duck.stream("FROM e", rows, batch_rows=batch_rows).rows)
    assert '{"v":2}' in error.message
    assert "key" in error.hint
    with ubik_duck.stream("FROM e ORDER BY v", rows, batch_rows=batch_rows, on_error="skip") as stream:
        assert (stream.rows(), stream.stats.bad_row) == ([{"v": 1}, {"v": 2}], 2)


@pytest.mark.parametrize(
    ("code", "words", "row", "options"),
    [
        ("BAD_ROW", "neither insert nor delete", {"_op": "update", "id": 1}, {}),
        ("BAD_ROW", "its key, id, is NULL", {"id": None}, {"changelog": "upsert", "key": "id"}),
        ("USAGE", "needs a key", {"id": 1}, {"changelog": "upsert"}),
        ("USAGE", "needs a changelog", {"id": 1}, {"key": "id"}),
        ("BIND_ERROR", "nope", {"id": 1}, {"changelog": "upsert", "key": "nope"}),
    ],
)
def test_bad_input_is_explained(code, words, row, options):
    assert words in refusal(code, lambda: ubik_duck.stream("SELECT id FROM e", [row], **options).rows()).message


def test_a_job_keeps_its_changelog(tmp_path):
    source, options = append(tmp_path / "e.ndjson", [{"id": 1, "v": 2}]), {"checkpoint": tmp_path / "job.duckdb"}
    ubik_duck.stream("FROM e", source, changelog="upsert", key="id", **options).rows()
    for others in ({}, {"changelog": "upsert", "key": "v"}):
        assert (
            "changelog"
            in refusal("CHECKPOINT_JOB_MISMATCH", ubik_duck.stream, "FROM e", source, **options, **others).message
        )


def test_an_update_to_a_value_that_compares_equal_counts():
    rows = [
        {"id": 1, "i": "1 month", "d": 0.0},
        {"id": 1, "i": "30 days", "d": 0.0},
        {"id": 1, "i": "30 days", "d": -0.0},
    ]
    options = {"changelog": "upsert", "key": "id", "schema": "i INTERVAL", "batch_rows": 1}
    for count in (2, 3):
        stream = ubik_duck.stream("SELECT i::VARCHAR AS i, signbit(d) AS d FROM e", rows[:count], **options)
        assert stream.rows() == [{"i": "30 days", "d": count == 3}]
