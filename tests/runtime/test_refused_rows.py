"""A row that the sink cannot take is a reject, or is named, and every other is delivered once."""

import contextlib
import itertools
import json

import duckdb
import pytest
from support import append, every, folded, oracle, query, read_ndjson, refusal, rows_of
from support.jobs import Job

from ubik_duck.checkpoint import outbox
from ubik_duck.checkpoint.store import Store
from ubik_duck.connectors.retry import Unavailable
from ubik_duck.connectors.sink import Refused, Sink

pytestmark = pytest.mark.filterwarnings("ignore:.*skipped")
ROWS = [{"k": i % 5, "v": v} for i, v in enumerate([1, 2, 13, 4, 5, 13, 13, 13, 9, 10, 11, 20, 21, 13, 13])]
QUERIES = {
    "rows": ("SELECT k, v, [k] AS ks FROM e", {}),
    "groups": ("SELECT k, max(v) AS v FROM e GROUP BY k", {"emit": "changes", "batch_rows": 5}),
    "unkeyed": ("SELECT max(v) AS v FROM e GROUP BY k", {"emit": "changes", "batch_rows": 5}),
    "whole": ("SELECT k, v FROM e ORDER BY v = 13, v, k", {}),
}


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def offers(monkeypatch):
    """Makes each sink refuse a row whose v is 13, two at a time. Gives `has_refused` of each delivery of results."""
    deliver, seen = Sink.deliver, []

    def picky(self, delivery):
        if "v" in (names := list(delivery.results.names)):
            seen.append(delivery.has_refused)
            values = delivery.results.table.column(names.index("v")).to_pylist()
            if places := [place for place, value in enumerate(values) if value == 13]:
                raise Refused(dict.fromkeys(places[:2], "its v is unlucky"), "Add one to it.")
        return deliver(self, delivery)

    monkeypatch.setattr(Sink, "deliver", picky)
    monkeypatch.setattr(outbox, "DELIVERY_ROWS", 4)
    return seen


class RefusedJob(Job):
    def __init__(self, folder, name, sink):
        self.sink, (sql, options) = sink, QUERIES[name]
        to = f"duckdb://{folder}/out.duckdb/out" if sink == "table" else folder / "out.ndjson"
        super().__init__(folder, sql, **{"on_error": "skip", "rejects": folder / "rejects.ndjson", "to": to} | options)
        self.source = append(self.source, ROWS)

    def check(self):
        if self.sink == "table":
            with duckdb.connect(self.folder / "out.duckdb") as con:
                got = query(con, "FROM out")
        else:
            got = [tuple(row.values()) for row in read_ndjson(self.options["to"])]
            got = folded(got) if "emit" in self.options else got
        con = oracle()
        con.read_json(self.source).create("e")
        assert sorted(got) == sorted(query(con, f"FROM ({self.sql}) WHERE v <> 13"))
        rejects = [json.loads(reject["raw"]) for reject in read_ndjson(self.options["rejects"])]
        rejected = [tuple(row.values()) for row in rejects]
        if self.sql == QUERIES["groups"][0] and self.sink == "table":  # it takes a delete by the key alone
            assert set(rejected) >= {("insert", k, 13) for k in (0, 3, 4)}
            assert {(op, v) for op, _, v in rejected} == {("insert", 13)}
        else:
            rejected = folded(rejected) if "emit" in self.options else rejected
            assert sorted(rejected) == sorted(query(con, f"FROM ({self.sql}) WHERE v = 13"))
        return len(rejects)


JOBS = list(itertools.product(QUERIES, ("table", "file")))


@pytest.mark.parametrize(("name", "sink"), every(3, JOBS))
@pytest.mark.slow
def test_the_row_is_named_and_then_skipped(tmp_path, offers, name, sink):
    job = RefusedJob(tmp_path, name, sink)
    error = refusal("BAD_ROW", job.stream(on_error="fail").run)
    assert '"v":13' in error.message and error.message.endswith("}: its v is unlucky")
    assert error.hint.startswith("on_error='skip'") and error.hint.endswith("Add one to it.")
    assert job.stream().run().bad_row == job.check()
    assert offers == sorted(offers)
    assert offers[-1]


@pytest.mark.parametrize(
    ("name", "sink", "after"), every(16, [(*job, after) for job in JOBS for after in (True, False)])
)
@pytest.mark.slow
def test_a_kill_at_any_commit_loses_and_repeats_nothing(tmp_path, monkeypatch, name, sink, after):
    job, commit, made = RefusedJob(tmp_path, name, sink), Store.commit, []

    @contextlib.contextmanager
    def fatal(self):
        """Each run makes one commit that changes something, and dies after that or at the end of the next."""
        before = self.progress.dumps()
        with commit(self) as progress:
            yield progress
            if progress.dumps() != before:
                made.append(True)
            if len(made) > 1:
                raise Killed
        if made and after:
            raise Killed

    monkeypatch.setattr(Store, "commit", fatal)
    while True:
        made.clear()
        with contextlib.suppress(Killed):
            job.stream().run()
            break
    job.check()


def test_a_delivery_that_was_put_off_can_be_refused(tmp_path, monkeypatch):
    job, deliver = RefusedJob(tmp_path, "rows", "table"), Sink.deliver
    with monkeypatch.context() as patch, job.stream(follow=True) as stream:
        patch.setattr(Sink, "deliver", lambda *_: (_ for _ in ()).throw(Unavailable("SINK_ERROR", "It is away.")))
        steps = stream._live()
        while stream.stats.rows_in < len(ROWS):
            next(steps)
    assert Sink.deliver is deliver
    job.stream().run()
    job.check()


def test_a_reader_gets_what_the_sink_does(tmp_path):
    assert rows_of(RefusedJob(tmp_path, "rows", "file").stream().arrow()) == [
        (row["k"], row["v"], [row["k"]]) for row in ROWS if row["v"] != 13
    ]


def test_a_refused_row_counts_towards_a_limit(tmp_path):
    job = RefusedJob(tmp_path, "rows", "file")
    job.sql += " LIMIT 4"
    job.stream(follow=True).run()
    job.check()
