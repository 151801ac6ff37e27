"""A DuckDB table mirrors the result under every emit, and shows whole commits only."""

from dataclasses import replace

import duckdb
import pytest
from support import every, query, refusal
from support.jobs import LAST, TOP_TWO, UNKEYED, UNPAID, OutTable, TableJob, follow_until
from support.thaw import thaw

import ubik_duck
from ubik_duck.connectors.duckdb.sink import DuckTable
from ubik_duck.job.emission import Emission

MINUTES = "(SELECT TUMBLE(ts, INTERVAL 1 MINUTE) AS w, k, sum(v) AS s FROM e GROUP BY ALL)"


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
@pytest.mark.slow
def test_a_table_is_the_result_after_each_run(tmp_path, sql, emit, small_deliveries):
    job = TableJob(tmp_path, sql, emit=emit, batch_rows=3)
    assert job.run(("a", 1), ("b", 1), (None, 5), ("c", 1)) == job.answer()
    assert job.run(("a", -1), (None, -5), ("b", 3), ("d", -2)) == job.answer()
    assert job.run(("a", 9), ("b", -4), ("c", -1)) == job.answer()


@pytest.mark.parametrize("sql", [UNKEYED, UNPAID])
@pytest.mark.long
def test_one_delivery_may_span_commits(tmp_path, sql):
    job = TableJob(tmp_path, sql, OutTable(tmp_path / "job.duckdb"), emit="changes", batch_rows=1)
    job.run(("a", 1), ("b", 1), ("c", 1))
    changes = job.stream(("a", -1), ("a", 2), ("b", 1), ("b", -2), ("d", 4), ("d", -4)).rows()
    assert len(changes) >= 7 and job.rows() == job.answer()


@pytest.mark.parametrize(
    ("sql", "emit"),
    every(2, [(TOP_TWO, "changes"), ("SELECT k, unnest([min(v), max(v), sum(v)]) FROM e GROUP BY k", "updates")]),
)
def test_no_part_of_a_commit_is_shown(tmp_path, monkeypatch, sql, emit, small_deliveries):
    job, shown = TableJob(tmp_path, sql, emit=emit), []
    before = job.run(("a", 1), ("b", 2))
    deliver = DuckTable.deliver
    monkeypatch.setattr(DuckTable, "deliver", lambda *args: [deliver(*args), shown.append(job.rows())][0])
    job.run(("a", 5), ("b", 7))
    assert len(shown) > 1 and shown == [before] * (len(shown) - 1) + [job.answer()]
    assert job.execute("SELECT table_name FROM duckdb_tables() ORDER BY 1") == [("deliveries",), ("out",)]


def stopped_with_staged_rows(tmp_path):
    job = TableJob(tmp_path, UNKEYED, emit="changes", schema="v BIGINT")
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
    job = TableJob(tmp_path, "SELECT max(v) AS top FROM e GROUP BY k", emit="changes")
    job.execute("CREATE TABLE out (top VARCHAR, note VARCHAR DEFAULT 'mine')")
    job.run(("a", 2), ("b", 2))
    assert job.run(("a", 2.5), schema="v DOUBLE") == [("2", "mine"), ("2.5", "mine")]


@pytest.mark.parametrize("sql", every(5, [TOP_TWO, LAST, UNKEYED, UNPAID, "SELECT k, v FROM e ORDER BY v"]))
def test_a_backfill_can_be_followed(tmp_path, sql):
    job = TableJob(tmp_path, sql)
    assert job.run(("a", 1), ("b", 2), ("c", 3)) == job.answer()
    assert job.follow(("a", 6), ("b", -2)) == job.answer()
    assert job.run(("c", 9)) == job.answer()


@pytest.mark.parametrize("cut", ["LIMIT 2", ""])
@pytest.mark.long
def test_a_backfill_over_windows_can_be_followed(tmp_path, cut):
    job = TableJob(tmp_path, f"FROM {MINUTES} ORDER BY s DESC {cut}")
    before = job.run(("a", 1), ("b", 2), ("c", 3), flush=True)
    assert job.follow() == before == job.answer()
    assert job.run(("a", 6), ("b", -2)) == job.answer()


@pytest.mark.long
def test_a_followed_backfill_that_is_now_empty_empties_the_table(tmp_path):
    job = TableJob(tmp_path, f"{UNPAID} ORDER BY due LIMIT 1")
    job.run(("a", 1))
    assert job.run(("a", -1), flush=False) == [("a", 1)]
    assert job.follow() == []


@pytest.mark.parametrize("emit", every(2, ["final", "updates"]))
def test_a_job_that_did_not_retract_loses_its_stale_groups(tmp_path, monkeypatch, emit):
    job = TableJob(tmp_path, UNPAID, emit=emit)
    with monkeypatch.context() as as_version_1:
        as_version_1.setattr(Emission, "_mode", lambda self, mode=Emission._mode: replace(mode(self), retracts=False))
        job.run(("a", 1), ("b", 2), ("c", 3))
        assert ("a", 1) in job.run(("a", -1))
    assert job.run(("b", 1)) == [("b", 3), ("c", 3)]


@pytest.mark.long
def test_an_open_window_from_before_a_job_retracted_loses_its_group(tmp_path, monkeypatch):
    job = TableJob(tmp_path, f"FROM {MINUTES} WHERE s > 0", emit="updates", flush=False)
    with monkeypatch.context() as as_version_1:
        as_version_1.setattr(Emission, "_mode", lambda self, mode=Emission._mode: replace(mode(self), retracts=False))
        job.run(("a", 1), ("b", 2), ("c", 3), ("a", 4))
    assert job.run(("a", -4)) == job.answer()


@pytest.mark.long
def test_a_version_1_backfill_can_be_followed(tmp_path, monkeypatch):
    options = thaw("v1", "whole_result_into_a_table", tmp_path)
    monkeypatch.chdir(tmp_path)
    with ubik_duck.stream(**options | {"follow": True}) as stream:
        follow_until(stream, 100)
    fresh = ubik_duck.stream(**options | {"to": None, "checkpoint": None}).arrow().to_pylist()
    with duckdb.connect("out.duckdb") as con:
        assert sorted(query(con, "FROM results")) == sorted(tuple(row.values()) for row in fresh)


def test_a_column_that_hides_rowid_is_refused(tmp_path):
    job = TableJob(tmp_path, "SELECT sum(v) AS rowid FROM e GROUP BY k", emit="changes")
    assert "rowid" in refusal("BIND_ERROR", job.stream, ("a", 1)).message
