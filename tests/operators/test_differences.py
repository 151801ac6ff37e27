"""Joins and totals that take only what changes."""

import random

import pytest
from support import append, every, folded, in_any_order, oracle, query, refusal, rows_of
from support.jobs import OutTable

import ubik_duck
from ubik_duck.runtime import batches, pacing

QUERIES = [
    "SELECT a.id, b.id, c.id FROM a, b, c WHERE a.k = b.k AND b.v = c.v",
    "SELECT a.id, b.id, c.id FROM a JOIN b ON a.k = b.k AND a.v <= b.v JOIN c ON c.k IS NOT DISTINCT FROM a.k",
    "SELECT a.k, count(*), count(b.v), sum(b.v), avg(a.v) FILTER (b.v > 1) FROM a JOIN b USING (k) GROUP BY 1",
    "SELECT count(*), sum(v * 0.5::DECIMAL(3, 1)), sum(v) FILTER (k = 9) FROM a",
    "SELECT k, sum(v) AS s FROM a GROUP BY k HAVING count(*) > 1 ORDER BY s DESC, k LIMIT 2",
    "SELECT DISTINCT k FROM a",
    "SELECT x.id, y.id, z.id FROM a x JOIN a y ON x.v = y.k JOIN a z ON y.v = z.k",
    "SELECT a.id, b.id, c.id FROM a JOIN b ON a.k = b.k AND a.v < b.v LEFT JOIN c ON c.k = b.v",
    "SELECT a.id, b.id, c.id FROM a JOIN b ON a.k = b.k AND a.v < b.v RIGHT JOIN c ON c.k = b.v",
    "SELECT b.k, sum(a.v) FROM a LEFT JOIN b ON a.k = b.id GROUP BY 1",
    "SELECT a.id FROM a ANTI JOIN b ON a.k = b.k AND a.v > b.v",
    "SELECT a.id, c.id FROM a, b, c WHERE a.k = b.k AND b.v = c.k AND a.v IN (SELECT k FROM c GROUP BY k HAVING count(*) > 1)",
    "SELECT a.id, b.id FROM a, b, (SELECT max(v) AS most FROM c) m WHERE a.k = b.k AND b.v = m.most",
    "SELECT k, sum(v / 4), avg(v * 0.5::DOUBLE) FILTER (v > 1), count(*) FROM a GROUP BY k",
    "SELECT sum(a.v / 2) FROM a JOIN b USING (k)",
]
CHANGING = ["abc", "a", "b", ""]


def change(rng, table, changes):
    if changes and table and rng.random() < 0.35:
        return {"_op": "delete"} | table.pop(rng.randrange(len(table)))
    table.append({"id": rng.randrange(99), "k": rng.choice([0, 1, 2, None]), "v": rng.choice([0, 1, 2, 3, None])})
    return {"_op": "insert"} | table[-1] if changes else table[-1]


@pytest.mark.slow
@pytest.mark.parametrize(("sql", "changing"), every(9, [(sql, each) for sql in QUERIES for each in CHANGING]))
def test_each_run_gives_duckdbs_answer(tmp_path, sql, changing):
    rng, sink, con = random.Random(sql + changing), OutTable(tmp_path / "out.duckdb"), oracle()
    tables, streams = {name: [] for name in "abc"}, {name: tmp_path / f"{name}.ndjson" for name in "abc"}
    options = {"checkpoint": tmp_path / "job.duckdb", "to": sink.to, "schema": "id BIGINT, k BIGINT, v BIGINT"}
    for follows in (False, False, True, True):
        for name, table in tables.items():
            append(streams[name], [change(rng, table, name in changing) for _ in range(rng.choice([2, 7]))])
            con.execute(f"CREATE OR REPLACE TABLE {name} (id BIGINT, k BIGINT, v BIGINT)")
            con.executemany(f"INSERT INTO {name} VALUES ($id, $k, $v)", table) if table else None
        with ubik_duck.stream(sql, streams=streams, follow=follows, batch_rows=rng.choice([3, 20]), **options) as job:
            steps = job._live()
            while next(steps, None) or job.stats.backlog or (not follows and steps.gi_frame):
                pass
        assert in_any_order(sink.rows()) == in_any_order(query(con, sql))


@pytest.mark.parametrize("first", every(2, [1, None]))
def test_a_sum_can_widen_to_one_that_is_not_exact(tmp_path, first):
    sink, source = OutTable(tmp_path / "out.duckdb"), tmp_path / "a.ndjson"
    options = {"checkpoint": tmp_path / "job.duckdb", "to": sink.to, "changelog": "upsert", "key": "id", "follow": True}
    append(source, [{"id": 1, "k": 1, "v": first}, {"id": 2, "k": 2, "v": first}, {"id": 3, "k": 1, "v": first}])
    with ubik_duck.stream("SELECT k, sum(v) FROM a GROUP BY k", source, **options).start() as job:
        job.wait()
        for key, value in (1, 1e30), (1, 0.5), (3, 0.25):
            append(source, [{"id": key, "k": 1, "v": value}, {"id": 2, "k": 3, "v": 2}])
            job.wait()
    assert in_any_order(sink.rows()) == [(1, 0.75), (3, 2.0)]


def test_a_final_join_cannot_take_another_condition(tmp_path):
    streams = {name: append(tmp_path / f"{name}.ndjson", [{"k": 1, "v": None}]) for name in "abc"}
    sql = "SELECT a.k FROM a JOIN b ON a.k = b.k JOIN c ON c.k = b.k"
    options = {"streams": streams, "checkpoint": tmp_path / "job.duckdb", "evolve": True}
    ubik_duck.stream(sql, **options).rows()
    refusal("CHECKPOINT_JOB_MISMATCH", ubik_duck.stream, sql.replace("c.k =", "c.k IS NOT DISTINCT FROM"), **options)


def test_a_join_of_several_streams_keeps_each_row_once_and_no_pairs(tmp_path):
    rows = [{"k": 1, "v": number} for number in range(20)]
    streams = {name: append(tmp_path / f"{name}.ndjson", rows) for name in "abc"}
    sql = "SELECT a.v + b.v + c.v AS v FROM a JOIN b USING (k) JOIN c USING (k) WHERE c.v < 5"
    stats = ubik_duck.stream(sql, streams=streams, checkpoint=tmp_path / "job.duckdb", to=tmp_path / "out.csv").run()
    assert (stats.rows_out, stats.state_rows) == (20 * 20 * 5, 45)


@pytest.mark.parametrize(
    ("call", "is_kept"), [("sum(v)", True), ("avg(v)", True), ("sum(v / 3)", False), ("max(v)", False)]
)
def test_only_exact_sums_are_taken_out_again(call, is_kept):
    stream = ubik_duck.stream(f"SELECT {call} FROM e", [{"_op": "insert", "v": 1}], emit="changes")
    assert ("reads no other row" in stream.explain()) == is_kept


def test_a_sum_of_doubles_does_not_keep_the_error_of_a_row_that_has_gone():
    rows = [{"id": 1, "v": 0.25}, {"id": 2, "v": 1e30}, {"id": 2, "v": 0.5}]
    changes = ubik_duck.stream("SELECT sum(v) FROM e", rows, changelog="upsert", key="id", emit="changes", batch_rows=1)
    assert folded(rows_of(changes.arrow())) == [(0.75,)]


def test_a_result_lags_within_a_backlog_and_is_whole_at_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "_COMMIT_BYTES", 0)
    monkeypatch.setattr(pacing, "_RESTING", 1e9)
    (folder := tmp_path / "in").mkdir()
    for number in range(12):
        oracle().sql("FROM range(140000) r(v)").write_parquet(str(folder / f"{number:02}.parquet"))
    changes = ubik_duck.stream("SELECT count(*) AS n FROM e", folder, emit="changes").rows()
    counts = [row["n"] for row in changes if row["_op"] == "insert"]
    assert counts[-1] == 12 * 140_000 > counts[0]
    assert len(counts) < 8
