"""Results that change: random compositions of steps, and the state that they keep."""

import random

import duckdb
import pytest
from support import append, every, query, refusal
from support.suites.changes import LAYERS, check_commits, random_rows

import ubik_duck

TOTALS = "(SELECT k, g, count(*) AS n, sum(v) AS total, sum(x) AS real FROM e GROUP BY k, g)"


@pytest.mark.parametrize("seed", every(60, range(60)))
def test_changing_steps_compose(seed, tmp_path):
    rng, sql = random.Random(seed), "SELECT k, g, v FROM e"
    for layer in rng.sample(LAYERS, rng.randint(2, 5)):
        sql = layer.format(sql)
    check_commits(sql, seed, tmp_path)


def test_arrival_order_over_retractions_is_refused(tmp_path):
    source = append(tmp_path / "e.ndjson", random_rows(random.Random(0), 3))
    error = refusal("NOT_SUPPORTED", ubik_duck.stream, f"SELECT first(n) FROM {TOTALS}", source, follow=True)
    assert "ORDER BY" in error.hint


@pytest.mark.parametrize(
    ("sql", "most"),
    [
        ("FROM e QUALIFY row_number() OVER (PARTITION BY k ORDER BY ts DESC) = 1", 5),
        ("FROM (SELECT id, k, row_number() OVER (PARTITION BY k ORDER BY v DESC) AS r FROM e) WHERE r <= 2", 10),
        ("SELECT DISTINCT ON (k) k, id FROM e ORDER BY k, v DESC", 5),
        ("SELECT id, v FROM e ORDER BY v DESC LIMIT 3 OFFSET 2", 5),
    ],
)
def test_rows_that_cannot_come_back_are_not_kept(sql, most, tmp_path):
    source, job = append(tmp_path / "e.ndjson", random_rows(random.Random(0), 200)), tmp_path / "job.duckdb"
    ubik_duck.stream(sql, source, checkpoint=job, emit="changes", batch_rows=100).arrow()
    assert query(duckdb.connect(job), "SELECT count(*) FROM ubik.arrange_1_rows") == [(most,)]


@pytest.mark.parametrize(
    ("sql", "state"),
    [
        (
            "SELECT count(*) FROM e GROUP BY TUMBLE(ts, INTERVAL 1 MINUTE)",
            "bounded: it is freed as the watermark moves",
        ),
        (
            "SELECT count(*) FROM (SELECT DISTINCT ON (id) * FROM e) GROUP BY TUMBLE(ts, INTERVAL 1 MINUTE)",
            "unbounded, in deduplicate_1",
        ),
        ("FROM e ORDER BY v LIMIT 3", "bounded"),
        ("SELECT max(unbounded) FROM (SELECT v AS unbounded FROM e)", "bounded"),
        (
            "SELECT k, count(*) AS n FROM e GROUP BY k ORDER BY n DESC, k LIMIT 2",
            "unbounded, in aggregate_1, arrange_1",
        ),
    ],
)
def test_explain_names_the_steps_whose_state_grows(sql, state, tmp_path):
    source = append(tmp_path / "e.ndjson", random_rows(random.Random(0), 3))
    with ubik_duck.stream(sql, source, follow=True) as stream:
        assert f"\nstate         {state}\n" in stream.explain()
