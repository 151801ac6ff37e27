"""A query has one plan: its state does not depend on how results are emitted, and a shared step is stored once."""

import duckdb
import pytest
from support import append, at, every, oracle, query, rows_of
from support.jobs import LAST, SUMS, TOP_TWO, UNPAID, Job, TableJob

import ubik_duck
from ubik_duck.syntax.describe import Describer

pytestmark = pytest.mark.slow

RANKED = "(FROM e QUALIFY rank() OVER (PARTITION BY k ORDER BY v) = 1)"
CHANGING = [
    f"SELECT k, a.v, b.v AS other FROM {RANKED} a LEFT JOIN e b USING (k)",
    SUMS,
    "FROM e a LEFT JOIN (SELECT b.ts, b.v AS x, c.k AS y FROM e b LEFT JOIN e c USING (ts)) USING (ts)",
    UNPAID,
    TOP_TWO,
    LAST,
    f"SELECT s, count(*) AS n FROM ({SUMS}) GROUP BY s",
    f"{SUMS} EXCEPT SELECT k, v FROM e",
    "SELECT k, v, sum(v) OVER (PARTITION BY k) AS total FROM e",
]
FIRST, SECOND, THIRD = [("a", 3), ("b", 2), ("a", 5)], [("a", 1), ("b", -2), ("c", 9)], [("c", 4), ("d", 7)]


def answer(job):
    con = oracle()
    con.execute("CREATE TABLE e AS FROM read_json(?)", [str(job.source)])
    return sorted(query(con, job.sql), key=repr)


def state_tables(job):
    with duckdb.connect(job.checkpoint) as con:
        names = con.sql("SELECT table_name FROM duckdb_tables() WHERE schema_name = 'ubik'").fetchall()
    return {name for (name,) in names if name.startswith(("aggregate", "arrange", "join", "over", "deduplicate"))}


@pytest.mark.parametrize("sql", every(4, CHANGING))
def test_a_table_is_backfilled_and_then_followed(sql, tmp_path):
    job = TableJob(tmp_path, sql)
    assert sorted(job.run(*FIRST), key=repr) == answer(job)
    backfilled = state_tables(job)
    assert sorted(job.follow(*SECOND), key=repr) == answer(job)
    assert sorted(job.run(*THIRD), key=repr) == answer(job)
    assert state_tables(job) == backfilled


@pytest.mark.parametrize("sql", every(4, CHANGING))
def test_no_option_changes_the_steps(sql, tmp_path):
    source, steps = append(tmp_path / "e.ndjson", [at(0, k="a", v=1)]), []
    for options in ({}, {"emit": "changes"}, {"follow": True}, {"to": f"duckdb://{tmp_path}/out.duckdb/out"}):
        with ubik_duck.stream(sql, source, **options) as stream:
            steps.append(stream._job.plan.steps)
    assert steps[0] and steps == [steps[0]] * len(steps)


def test_a_cte_that_is_used_twice_is_stored_once(tmp_path):
    sql = f"WITH sums AS ({SUMS}) SELECT a.k, b.k AS other FROM sums a JOIN sums b ON a.s = b.s"
    job = Job(tmp_path, sql)
    append(job.source, [{"k": "a", "v": 1}, {"k": "b", "v": 1}, {"k": "c", "v": 2}])
    assert sorted(rows_of(job.stream().arrow()), key=repr) == answer(job)
    assert {name for name in state_tables(job) if name.startswith("aggregate")} == {"aggregate_1_0"}


STEPS = [
    "SELECT a.k, a.v + b.v AS v, a.ts FROM {0} a JOIN {0} b USING (k)",
    "FROM {0} UNION ALL FROM {0}",
    "SELECT k, v + v AS v, greatest(ts, ts) AS ts FROM {0}",
    "SELECT k, sum(v) AS v, max(ts) AS ts FROM {0} GROUP BY k",
    "FROM {0} QUALIFY row_number() OVER (PARTITION BY k ORDER BY v) <= 3",
]


@pytest.mark.parametrize("step", every(3, STEPS))
def test_planning_is_linear(step, tmp_path, monkeypatch):
    source, asked, columns = append(tmp_path / "e.ndjson", [at(0, k="a", v=1)]), [], Describer.columns
    monkeypatch.setattr(Describer, "columns", lambda self, select: asked.append(select) or columns(self, select))

    def work(count):
        asked.clear()
        ctes = "".join(f", c{i + 1} AS ({step.format(f'c{i}')})" for i in range(count))
        with ubik_duck.stream(f"WITH c0 AS (SELECT k, v, ts FROM e){ctes} FROM c{count}", source) as stream:
            return len(stream._job.plan.graph.operators), len(asked)

    (operators, questions), (more_operators, more_questions) = work(8), work(16)
    assert more_operators <= 2 * operators and more_questions <= 2 * questions + 2
