"""A DuckDB table mirrors the result under every emit, and shows whole commits only."""

import duckdb
import pytest
from support import append, at, every, in_any_order, oracle, query, refusal
from support.thaw import thaw

import ubik_duck
from ubik_duck.connectors.table_sink import DuckTable

UNPAID = "SELECT k, sum(v) AS due FROM e GROUP BY k HAVING due > 0"
TOP_TWO = "SELECT k, sum(v) AS s FROM e GROUP BY k ORDER BY s DESC, k LIMIT 2"
LAST = "SELECT k, v FROM e QUALIFY row_number() OVER (PARTITION BY k ORDER BY ts DESC) = 1"
UNKEYED = "SELECT nullif(sum(v), 1) AS s FROM e GROUP BY k"
MINUTES = "(SELECT {minute} AS w, k, sum(v) AS s FROM e GROUP BY ALL)"


class Job:
    def __init__(self, folder, sql, file="out.duckdb", **options):
        self.source, self.path, self.sql, self.count = folder / "e.ndjson", folder / file, sql, 0
        self.options = {"checkpoint": folder / "job.duckdb", "to": f"duckdb://{self.path}/out"} | options

    def stream(self, *pairs, **options):
        append(self.source, [at(20 * i, k=k, v=v) for i, (k, v) in enumerate(pairs, self.count)])
        self.count += len(pairs)
        sql = self.sql.format(minute="TUMBLE(ts, INTERVAL 1 MINUTE)")
        return ubik_duck.stream(sql, self.source, **self.options | options)

    def run(self, *pairs, **options):
        self.stream(*pairs, **options).run()
        return self.table()

    def follow(self, *pairs):
        with self.stream(*pairs, follow=True) as stream:
            steps = stream._live()
            while next(steps) or stream.stats.rows_in < self.count:
                pass
        return self.table()

    def execute(self, sql):
        with duckdb.connect(self.path) as con:
            return con.execute(sql).fetchall()

    def table(self):
        return in_any_order(self.execute("FROM out"))

    def answer(self):
        sql = self.sql.format(minute="time_bucket(INTERVAL 1 MINUTE, ts)")
        return in_any_order(oracle().execute(f"WITH e AS (FROM '{self.source}') FROM ({sql})").fetchall())


@pytest.fixture
def small_deliveries(monkeypatch):
    monkeypatch.setattr("ubik_duck.checkpoint.outbox.DELIVERY_ROWS", 2)


@pytest.mark.parametrize(
    ("sql", "emit"),
    every(
        8,
        [
            *((UNPAID, emit) for emit in ("updates", "final", "changes")),
            *((sql, "changes") for sql in (UNKEYED, TOP_TWO, LAST)),
            (TOP_TWO, "final"),
            ("SELECT sum(v) AS s FROM e HAVING s > 5", "updates"),
        ],
    ),
)
def test_a_table_is_the_result_after_each_run(tmp_path, sql, emit, small_deliveries):
    job = Job(tmp_path, sql, emit=emit, batch_rows=3)
    assert job.run(("a", 1), ("b", 1), (None, 5), ("c", 1)) == job.answer()
    assert job.run(("a", -1), (None, -5), ("b", 3), ("d", -2)) == job.answer()
    assert job.run(("a", 9), ("b", -4), ("c", -1)) == job.answer()


@pytest.mark.parametrize("sql", [UNKEYED, UNPAID])
@pytest.mark.long
def test_one_delivery_may_span_commits(tmp_path, sql):
    job = Job(tmp_path, sql, "job.duckdb", emit="changes", batch_rows=1)
    job.run(("a", 1), ("b", 1), ("c", 1))
    changes = job.stream(("a", -1), ("a", 2), ("b", 1), ("b", -2), ("d", 4), ("d", -4)).rows()
    assert len(changes) >= 7 and job.table() == job.answer()


@pytest.mark.parametrize(
    ("sql", "emit"),
    every(2, [(TOP_TWO, "changes"), ("SELECT k, unnest([min(v), max(v), sum(v)]) FROM e GROUP BY k", "updates")]),
)
def test_no_part_of_a_commit_is_shown(tmp_path, monkeypatch, sql, emit, small_deliveries):
    job, shown = Job(tmp_path, sql, emit=emit), []
    before = job.run(("a", 1), ("b", 2))
    deliver = DuckTable.deliver
    monkeypatch.setattr(DuckTable, "deliver", lambda *args: [deliver(*args), shown.append(job.table())][0])
    job.run(("a", 5), ("b", 7))
    assert len(shown) > 1 and shown == [before] * (len(shown) - 1) + [job.answer()]
    assert job.execute("SELECT table_name FROM duckdb_tables() ORDER BY 1") == [("deliveries",), ("out",)]


def stopped_with_staged_rows(tmp_path):
    job = Job(tmp_path, UNKEYED, emit="changes", schema="v BIGINT")
    job.run(("a", 2), ("b", 3))
    with job.stream(("a", 2), ("b", 3), ("c", 7), ("d", 8), ("e", 9)) as stream:
        next(stream), next(stream)
    return job


@pytest.mark.long
def test_staged_rows_follow_a_wider_type(tmp_path, small_deliveries):
    job = stopped_with_staged_rows(tmp_path)
    assert job.run(("a", 0.5), schema="v DOUBLE") == [(4.5,), (6,), (7,), (8,), (9,)]


@pytest.mark.long
def test_staged_rows_that_are_lost_are_noticed(tmp_path, small_deliveries):
    job = stopped_with_staged_rows(tmp_path)
    job.execute("DROP TABLE ubik.staged_out")
    assert "no longer has" in refusal("SINK_ERROR", job.run).message


@pytest.mark.long
def test_a_delete_finds_its_row_in_a_wider_column_after_the_type_has_changed(tmp_path):
    job = Job(tmp_path, "SELECT max(v) AS top FROM e GROUP BY k", emit="changes")
    job.execute("CREATE TABLE out (top VARCHAR, note VARCHAR DEFAULT 'mine')")
    job.run(("a", 2), ("b", 2))
    assert job.run(("a", 2.5), schema="v DOUBLE") == [("2", "mine"), ("2.5", "mine")]


@pytest.mark.parametrize("sql", every(5, [TOP_TWO, LAST, UNKEYED, UNPAID, "SELECT k, v FROM e ORDER BY v"]))
def test_a_backfill_can_be_followed(tmp_path, sql):
    job = Job(tmp_path, sql)
    assert job.run(("a", 1), ("b", 2), ("c", 3)) == job.answer()
    assert job.follow(("a", 6), ("b", -2)) == job.answer()
    assert job.run(("c", 9)) == job.answer()


@pytest.mark.parametrize("cut", ["LIMIT 2", ""])
@pytest.mark.long
def test_a_backfill_over_windows_can_be_followed(tmp_path, cut):
    job = Job(tmp_path, f"FROM {MINUTES} ORDER BY s DESC {cut}")
    before = job.run(("a", 1), ("b", 2), ("c", 3))
    assert job.follow() == before == job.answer()
    assert job.run(("a", 6), ("b", -2)) == job.answer()


@pytest.mark.long
def test_a_followed_backfill_that_is_now_empty_empties_the_table(tmp_path):
    job = Job(tmp_path, f"{UNPAID} ORDER BY due LIMIT 1")
    job.run(("a", 1))
    assert job.run(("a", -1), flush=False) == [("a", 1)]
    assert job.follow() == []


@pytest.mark.parametrize("emit", every(2, ["final", "updates"]))
def test_a_job_that_did_not_retract_loses_its_stale_groups(tmp_path, monkeypatch, emit):
    job = Job(tmp_path, UNPAID, emit=emit)
    with monkeypatch.context() as as_version_1:
        as_version_1.setattr("ubik_duck.planner.plan.Plan.drops_groups", False)
        job.run(("a", 1), ("b", 2), ("c", 3))
        assert ("a", 1) in job.run(("a", -1))
    assert job.run(("b", 1)) == [("b", 3), ("c", 3)]


@pytest.mark.long
def test_an_open_window_from_before_a_job_retracted_loses_its_group(tmp_path, monkeypatch):
    job = Job(tmp_path, f"FROM {MINUTES} WHERE s > 0", emit="updates", flush=False)
    with monkeypatch.context() as as_version_1:
        as_version_1.setattr("ubik_duck.planner.plan.Plan.drops_groups", False)
        job.run(("a", 1), ("b", 2), ("c", 3), ("a", 4))
    assert job.run(("a", -4)) == job.answer()


@pytest.mark.long
def test_a_version_1_backfill_can_be_followed(tmp_path, monkeypatch):
    options = thaw("v1", "whole_result_into_a_table", tmp_path)
    monkeypatch.chdir(tmp_path)
    with ubik_duck.stream(**options | {"follow": True}) as stream:
        steps = stream._live()
        while next(steps) or stream.stats.rows_in < 100:
            pass
    fresh = ubik_duck.stream(**options | {"to": None, "checkpoint": None}).arrow().to_pylist()
    with duckdb.connect("out.duckdb") as con:
        assert sorted(query(con, "FROM results")) == sorted(tuple(row.values()) for row in fresh)


def test_a_column_that_hides_rowid_is_refused(tmp_path):
    job = Job(tmp_path, "SELECT sum(v) AS rowid FROM e GROUP BY k", emit="changes")
    assert "rowid" in refusal("BIND_ERROR", job.stream, ("a", 1)).message
