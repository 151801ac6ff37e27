"""A row on which an expression fails after the workers is a reject, or is named, and never stops a job for good."""

import json
import threading
import warnings

import pytest
from support import append, at, every, folded, oracle, query, read_ndjson, refusal, rows_of
from support.jobs import Job

import ubik_duck
from ubik_duck.duck import spool

pytestmark = pytest.mark.filterwarnings("ignore:.*(skipped|left out)")
BIG = 2**62
A = [at(i, k=i, v=BIG if i == 3 else i, t="x" if i == 3 else str(i)) for i in range(1, 7)]
B = [at(i, k=i, v=10 + i) for i in range(1, 6)]
BOUND = "b.ts BETWEEN a.ts AND a.ts + INTERVAL 1 SECOND"
PAIR = {"a.k": 3, "a.v": BIG, "b.v": 13}
# Each has the query, the same for DuckDB without the row that fails, and some of what the reject says of that row.
CASES = {
    "after a join": (
        "SELECT a.k, a.v * b.v FROM a JOIN b USING (k)",
        "SELECT a.k, a.v * b.v FROM a JOIN b USING (k) WHERE k <> 3",
        PAIR,
    ),
    "under an aggregate after a join": (
        "SELECT sum(a.v * b.v)::BIGINT, count(a.k) FROM a JOIN b USING (k)",
        "SELECT sum(a.v * b.v)::BIGINT, count(a.k) FROM a JOIN b USING (k) WHERE k <> 3",
        PAIR,
    ),
    "after a changing join": (
        "SELECT a.k, a.v * b.v FROM a LEFT JOIN b USING (k)",
        "SELECT a.k, a.v * b.v FROM a LEFT JOIN b USING (k) WHERE k <> 3",
        PAIR,
    ),
    "in a condition": (
        "SELECT a.k FROM a JOIN b ON a.k = b.k AND a.v * b.v > 20",
        "SELECT a.k FROM a JOIN b ON a.k = b.k AND TRY(a.v * b.v > 20)",
        PAIR,
    ),
    "in the condition of an interval join": (
        f"SELECT a.k, b.k FROM a LEFT JOIN b ON a.k = b.k AND {BOUND} AND a.v * b.v > 20",
        f"SELECT a.k, b.k FROM a LEFT JOIN b ON a.k = b.k AND {BOUND} AND TRY(a.v * b.v > 20)",
        PAIR,
    ),
    "in the condition of a changing join": (
        "SELECT a.k, b.k FROM a FULL JOIN b ON a.k = b.k AND a.v * b.v > 20",
        "SELECT a.k, b.k FROM a FULL JOIN b ON a.k = b.k AND TRY(a.v * b.v > 20)",
        PAIR,
    ),
    "in the cast of a key": (
        "SELECT a.k, b.v FROM a JOIN b ON a.t = b.k",
        "SELECT a.k, b.v FROM a JOIN b ON TRY(a.t::BIGINT) = b.k",
        {"a.k": 3, "a.t": "x"},
    ),
    "over groups": (
        "SELECT k, max(v) * 4, NULL FROM a GROUP BY k",
        "SELECT k, max(v) * 4, NULL FROM a WHERE k <> 3 GROUP BY k",
        {"k": 3, "max(v)": BIG},
    ),
    "in HAVING over windows": (
        "SELECT second(window_start) FROM a GROUP BY TUMBLE(ts, INTERVAL 1 SECOND) HAVING max(v) * min(v) > 1",
        "SELECT second(ts) FROM a WHERE k NOT IN (1, 3)",
        {"window_start": "2026-01-01 00:00:03", "max(v)": BIG},
    ),
    "over an OVER by event time": (
        "SELECT k, lag(v) OVER (ORDER BY ts) * 4 FROM a",
        "SELECT k, p * 4 FROM (SELECT k, lag(v) OVER (ORDER BY ts) AS p FROM a) WHERE k <> 4",
        {"k": 4},
    ),
    "over an OVER of groups": (
        "SELECT k, lag(max(v)) OVER (ORDER BY k) * 4 FROM a GROUP BY k",
        "SELECT k, p * 4 FROM (SELECT k, lag(v) OVER (ORDER BY k) AS p FROM a) WHERE k <> 4",
        {"k": 4},
    ),
    "in the operand of an OVER": (
        "FROM (SELECT k, rank() OVER (ORDER BY max(v) * 4) AS r FROM a GROUP BY k ORDER BY k LIMIT 4) WHERE r > 1",
        "FROM (SELECT k, rank() OVER (ORDER BY v) AS r FROM a WHERE k <> 3 ORDER BY k LIMIT 4) WHERE r > 1",
        {"k": 3, "max(v)": BIG},
    ),
    "after a LIMIT": (
        "SELECT k, m * 4 FROM (SELECT k, max(v) AS m FROM a GROUP BY k ORDER BY m DESC LIMIT 2)",
        "SELECT 6, 24",
        {"k": 3, "m": BIG},
    ),
}
IN_PASSING = "SELECT a.k, (a.v / coalesce(b.v, 0))::INT FROM a LEFT JOIN b USING (k)"


class FailingJob(Job):
    def __init__(self, folder, sql, a=A, b=B, **options):
        self.rejects, self.given = folder / "rejects.ndjson", []
        self.streams = {"a": append(folder / "a.ndjson", a), "b": append(folder / "b.ndjson", b)}
        if " b " not in sql:
            del self.streams["b"]
        super().__init__(folder, sql, **{"streams": self.streams, "rejects": self.rejects} | options)
        self.source = None

    def run(self, **options):
        with self.stream(**options) as stream:
            for batch in stream:
                self.given += rows_of(batch)
        return stream.stats

    @property
    def result(self):
        return folded(self.given) if self.options.get("emit") else sorted(self.given, key=repr)

    def duckdbs(self, sql):
        con = oracle()
        for name, path in self.streams.items():
            con.read_json(path).create(name)
        return sorted(query(con, sql), key=repr)


@pytest.fixture
def options(request, way):
    if "shards" in way:
        request.getfixturevalue("inline_ray")
    changes = {"emit": "changes", "batch_rows": 2} if "changes" in way else {}
    return changes | ({"executor": "ray", "shards": 2} if "shards" in way else {})


WAYS = ("plain", "changes", "shards", "changes in shards")


@pytest.mark.parametrize(("name", "way"), every(52, [(name, way) for name in CASES for way in WAYS]))
def test_the_row_is_named_and_then_skipped(tmp_path, name, options):
    sql, without, shown = CASES[name]
    job = FailingJob(tmp_path, sql, **options)
    error = refusal("BAD_ROW", job.run)
    stats = job.run(on_error="skip")
    assert job.result == job.duckdbs(without)
    (reject,) = read_ndjson(job.rejects)
    assert (reject["reason"], stats.bad_row, stats.rejected) == ("bad_row", 1, 1)
    assert json.loads(reject["raw"]).items() >= shown.items()
    assert f"{reject['position']} fails on the row {reject['raw']}" in error.message
    assert "Overflow" in error.message or "Could not convert" in error.message


def test_only_what_duckdb_evaluates_can_fail(tmp_path):
    inner = "SELECT a.k, a.v * b.v AS unused, (10 / (b.v - 12))::INT AS q FROM a JOIN b USING (k)"
    job = FailingJob(tmp_path, f"SELECT k, q FROM ({inner})")
    assert job.run(on_error="skip").bad_row == 1
    assert job.result == [(1, -10), (3, 10), (4, 5), (5, 3)]


def test_many_rows_that_fail_alike_are_not_searched_for_one_by_one(tmp_path):
    rows = [{"k": i, "v": BIG if i % 2 else i} for i in range(40_000)]
    job = FailingJob(tmp_path, CASES["after a join"][0], rows, rows)
    assert job.run(on_error="skip").bad_row == len(job.given) == 20_000


@pytest.mark.slow
def test_a_row_that_is_computed_again_is_rejected_once(tmp_path):
    job = FailingJob(tmp_path, CASES["after a changing join"][0], emit="changes", on_error="skip")
    job.run()
    append(job.streams["a"], [at(9, k=3, v=2)])
    assert job.run().bad_row == 1
    assert (3, 26) in job.result
    assert sorted(rows_of(job.stream().snapshot()), key=repr) == job.result
    job.sql = job.sql.replace("a.k,", "-a.k,")
    assert job.run(evolve=True).bad_row == 1
    assert (-3, 26) in job.result


def test_a_failure_of_several_rows_is_no_reject(tmp_path):
    job = FailingJob(tmp_path, "SELECT sum(a.v::HUGEINT << 64) FROM a JOIN b USING (k)", [{"k": 1, "v": BIG}] * 2)
    assert "over several rows" in refusal("RUNTIME_ERROR", job.run, on_error="skip").hint


def numbered(keys):
    return [{"k": k, "v": k + 1} for k in keys]


@pytest.mark.parametrize("way", every(2, ["changes", "changes in shards"]))
def test_a_row_that_fails_in_passing_stops_nothing(tmp_path, monkeypatch, options):
    monkeypatch.setattr(spool, "_HELD_BYTES", 0)
    job = FailingJob(tmp_path, IN_PASSING, numbered(range(20)), numbered(reversed(range(30))), **options)
    assert job.run().bad_row == 0
    assert job.result == job.duckdbs(IN_PASSING)


@pytest.mark.slow
def test_a_batch_that_grows_is_read_again_for_wider_types(tmp_path):
    job = FailingJob(tmp_path, IN_PASSING, numbered([0]), numbered([0]), emit="changes", batch_rows=1)
    job.sql = IN_PASSING.replace("a.k,", "a.k, b.w,")
    append(job.streams["b"], [{"k": 99, "v": 1, "w": None}])
    job.run()
    append(job.streams["a"], numbered(range(1, 4)))
    append(job.streams["b"], [*numbered(range(4, 20)), *({**row, "w": 5} for row in numbered(range(1, 4)))])
    job.run()
    assert job.result == job.duckdbs(job.sql)


@pytest.mark.parametrize("follow", every(2, [False, True]))
def test_a_job_stops_where_its_input_has_no_answer_and_goes_on_once_it_has(tmp_path, follow):
    job = FailingJob(tmp_path, IN_PASSING, numbered(range(6)), numbered(range(5)), emit="changes", batch_rows=2)
    assert '"a.k":5' in refusal("BAD_ROW", job.run, follow=follow).message
    append(job.streams["b"], numbered([5]))
    job.run()
    assert job.result == job.duckdbs(IN_PASSING)


def test_a_quiet_iterable_is_waited_for():
    has_warned = threading.Event()

    def late():
        yield {"k": 0, "v": 1}
        assert has_warned.wait(20)
        yield {"k": 1, "v": 2}

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: "Results wait" in str(message) and has_warned.set()
        stream = ubik_duck.stream(IN_PASSING, streams={"a": numbered([0, 1]), "b": late()}, emit="changes")
        assert folded(row for batch in stream for row in rows_of(batch)) == [(0, 1), (1, 1)]


def test_a_snapshot_names_the_row_or_leaves_it_out(tmp_path):
    sql, without, _ = CASES["over groups"]
    job = FailingJob(tmp_path, sql, flush=False)
    with job.stream(on_error="skip", checkpoint=None) as stream, pytest.warns(match=r'1 row\(s\) as they stand.*"k":3'):
        stream.arrow()
        assert rows_of(stream.snapshot()) == job.duckdbs(without)
    with job.stream(checkpoint=None) as stream:
        stream.arrow()
        assert '"k":3' in refusal("BAD_ROW", stream.snapshot).message
